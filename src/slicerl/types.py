"""The plain values that pass between the parts of a run.

They follow the life of a prompt. A `Problem` gets a `Ticket`, which a rollout worker plays into a
`Group` of `Episode`s. The learner makes `Datum`s of their `Trace`s, trains on those, and publishes
the next `Version` of the weights with a `Manifest`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np

type Split = Literal["train", "eval"]
type Finish = Literal["stop", "length", "turn_limit", "token_limit"]
type Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension of a tensor."""

SCALE_SUFFIX = "_scale"
"""Follows the name of a weight that is in 8 bits, to name its scales."""


def unscaled(name: str) -> str:
    """Returns the name of the weight whose scales have this name. Any other name stays."""
    return name.replace(f".weight{SCALE_SUFFIX}", ".weight")


def well_formed(text: str) -> str:
    """Replaces each lone surrogate, which JSON allows and no tokenizer takes, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class CalledFunction(TypedDict):
    """The function that a tool call names, and what to give it."""

    name: str
    arguments: dict[str, Any] | str
    """Text only if it is no JSON object, which a model may well write."""


class MessageCall(TypedDict):
    """A message's call of a tool, in OpenAI's shape."""

    type: Literal["function"]
    function: CalledFunction
    id: NotRequired[str]


class Message(TypedDict):
    """One message of a conversation, in the form that `chat.messages.make_messages` gives it.

    It may have other fields too, which are kept for the templates that read them.
    """

    role: str
    """One of "system", "user", "assistant" and "tool"."""
    content: str
    tool_calls: NotRequired[list[MessageCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    # Thinking stays in the field that it came in, and `thinking_of` reads it.
    reasoning_content: NotRequired[str]
    thinking: NotRequired[str]
    reasoning: NotRequired[str]
    weight: NotRequired[float]
    """0 marks a turn that fine-tuning must not learn."""
    chat_template_kwargs: NotRequired[dict[str, Any]]
    """In the first message, the conversation's own variables for the chat template."""


class Version(NamedTuple):
    """The name of one set of weights: how many steps made it, and in which incarnation.

    A rollback starts a new incarnation, so the same step can have had different weights before it.
    """

    incarnation: int
    step: int


@dataclass(frozen=True)
class Problem:
    """One prompt of a task, with what its grader needs. `id` is unique, and stable across runs."""

    id: str
    messages: list[Message]
    answer: Any = None
    lesson: str = ""
    """Which part of a mixture it belongs to."""
    eval_set: str = ""
    """The name of its evaluation set, where there are several."""
    origin: str = field(default="", compare=False)
    """Where it came from, as in "train.csv, line 3"."""
    row: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The row that it was made from, if a grader asks for it or it says what not to learn."""
    tools: list[dict[str, Any]] | None = field(default=None, repr=False)
    """The schemas of the tools that its row offers."""


class Example(NamedTuple):
    """A sequence of tokens to imitate, with a mask of those that are trained on."""

    tokens: np.ndarray
    trained: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Demonstration(Problem):
    """A problem for supervised fine-tuning. Its `messages` are the prompt of its last reply."""

    conversation: list[Message]
    examples: tuple[Example, ...] = field(compare=False, repr=False)
    """There are several only if the template rewrites earlier turns."""


@dataclass(frozen=True)
class Score:
    """A reward, with named metrics that are each averaged and logged.

    A reward of None means that the episode could not be graded.

    The two lists have an entry for each reply, in the order in which the replies were asked for.
    With either, a reply's advantage comes from its own reward, among its group's replies of the
    same role. An entry of None leaves that reply untrained. `reward` is still what is logged and
    evaluated.
    """

    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    reply_rewards: Sequence[float | None] | None = None
    """Without them, each reply has `reward`."""
    roles: Sequence[str | int | None] | None = None
    """Without them, all replies have the same role."""
    error: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    """Why there is no reward."""
    extra: Mapping[str, str] = field(default_factory=dict, kw_only=True, repr=False)
    """Named texts that are stored with the transcript."""


@dataclass(frozen=True)
class Ticket:
    """An order to play one group of episodes of a problem.

    For training, `step` is the step that will train on the group. For an evaluation, it is the
    version of the weights that must play it.
    """

    split: Split
    step: int
    index: int
    problem: Problem
    epoch: float = field(default=0.0, compare=False)
    """How many passes over the training problems the steps before `step` amount to."""

    @property
    def key(self) -> tuple[Split, int, int]:
        return self.split, self.step, self.index


@dataclass(frozen=True)
class KeptRouting:
    """Stands for a trace's routing, which one of the learner's hosts keeps."""

    host: int
    key: str
    shape: tuple[int, int, int]
    """The numbers of tokens, layers and choices."""
    alike: int
    """How many tokens of its prompt were routed as in the first trace of its group."""


type Routing = tuple[np.ndarray, ...] | KeptRouting


@dataclass(frozen=True)
class Trace:
    """One sequence of tokens, exactly as the model saw it.

    The arrays have an entry for each token. `sampled` marks those that the model chose, and the
    log-probs and versions of the others are 0.
    """

    tokens: np.ndarray
    sampled: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    routing: Routing | None = None
    """The experts that computed each token but the last, or None for a dense model.

    It is a run of arrays of shape [token, layer, choice]. The members of a group share the array
    of their prompt, so that it travels once.
    """
    compressed: bytes | None = field(default=None, compare=False, repr=False)
    """The first four arrays as a transcript stores them, if the worker has done that work."""


class ReplyCredit(NamedTuple):
    """One reply of an episode: where it is, and what it earned."""

    part: int
    """The number of the trace that trains it."""
    start: int
    stop: int
    transcript: int
    """The conversation that shows it: 0 for `messages`, and from 1 on `other_transcripts`."""
    message: int
    truncated: bool
    reward: float | None = None
    """None if it is not to be trained."""
    role: str | None = ""
    """None if a limit ended the episode before `play` could name it."""
    advantage: float | None = None
    """As for an `Episode`."""


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem. It has several traces if the template rewrote an earlier turn."""

    sample: int
    traces: tuple[Trace, ...]
    messages: list[Message]
    finish: Finish
    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    prefilled_tokens: int = 0
    """How many of its tokens the sampler had to prefill, because the cache did not have them."""
    preempted: int = 0
    """How often its requests had to give up their pages."""
    advantage: float | None = None
    """The learner sets it for the transcript. It stays None if the episode is not trained on.

    Where the advantages of its tokens differ, this is their mean.
    """
    other_transcripts: tuple[list[Message], ...] = ()
    """The conversations of the trained replies that `messages` lacks, each ending in one."""
    extra: Mapping[str, str] = field(default_factory=dict)
    """The texts of its `Score`."""
    top_reward: float | None = None
    """The best reward that its task can give, if that is known."""
    is_ended_by_limit: bool = False
    """Whether `play` did not catch a limit's error, so that `env.limit_reward` is its reward."""
    takes_worst_reward: bool = False
    """Whether a limit ended it ungraded, so that its reward comes from the episodes that ended."""
    replies: tuple[ReplyCredit, ...] = ()
    """Empty unless the replies of its group have rewards or roles of their own."""
    token_advantages: tuple[np.ndarray, ...] = field(default=(), compare=False, repr=False)
    """In distillation, the learner sets an array for each trace, for the transcript."""

    @property
    def sampled_tokens(self) -> int:
        return sum(int(np.count_nonzero(trace.sampled)) for trace in self.traces)

    @property
    def truncated(self) -> bool:
        return self.finish in ("length", "token_limit")

    @property
    def hit_a_limit(self) -> bool:
        return self.finish in ("turn_limit", "token_limit")


@dataclass(frozen=True)
class Group:
    """The episodes that were played for a ticket. There are none if it was lost too often."""

    ticket: Ticket
    episodes: tuple[Episode, ...]
    idle_seconds: float = 0.0
    """How long its worker had no ticket to work on since its last group."""


@dataclass(frozen=True, kw_only=True)
class Datum:
    """One sequence to learn from. Each array has an entry for each token.

    The loss is the sum, over the `trained` tokens, of each one's weight times its own loss.
    """

    tokens: np.ndarray
    trained: np.ndarray
    """A mask, which is true for at least one token and never for the first."""
    weights: np.ndarray
    advantages: np.ndarray
    sampler_logprobs: np.ndarray
    lag: np.ndarray
    """By how many steps the weights that sampled each token are older than the learner's."""
    old_logprobs: np.ndarray | None = None
    """The learner's log-probs at the start of this step, if it has updated its weights since."""
    routing: Routing | None = None
    """The experts of each token, as in a `Trace`."""
    group: int
    """Datums with the same number are a group, whose common prefix is computed once."""


class Lora(NamedTuple):
    """The size of LoRA's adapters, whose output is scaled by `alpha / rank`."""

    rank: int
    alpha: float


class Piece(NamedTuple):
    """A rectangular part of a tensor. The name and the axes are those of Hugging Face."""

    name: str
    box: Box


class TPShard(NamedTuple):
    """One of `parts` equal tensor-parallel shards of a model's weights.

    A sampler's chip needs either all of a shard's pieces or none of them.
    """

    part: int
    parts: int


@dataclass(frozen=True)
class WeightChunk:
    """A batch of published pieces, of bounded size. `handle` fetches their arrays, in order."""

    tp_shard: TPShard
    pieces: tuple[Piece, ...]
    handle: Any


@dataclass(frozen=True)
class Manifest:
    """The list of one version's chunks. With no chunks, the weights are the model's own files."""

    version: Version
    chunks: tuple[WeightChunk, ...]
