"""The values that pass between the parts of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

type Message = dict[str, Any]
type Split = Literal["train", "eval"]
type Finish = Literal["stop", "length", "turn_limit", "token_limit"]
type Box = tuple[tuple[int, int], ...]
"""A start and a stop for each dimension of a tensor."""


def well_formed(text: str) -> str:
    """With U+FFFD for each lone surrogate, which JSON allows and no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Version(NamedTuple):
    """Names one set of weights. After a rollback, two incarnations' step 43 differ."""

    incarnation: int
    step: int


@dataclass(frozen=True)
class Problem:
    """One thing to practise on. `id` is unique to it and the same in every run."""

    id: str
    messages: list[Message]
    answer: Any = None
    lesson: str = ""
    """Which part of a mixture it belongs to."""
    eval_set: str = ""
    """The name of its evaluation set, where there are several."""
    origin: str = field(default="", compare=False)
    """The row that it came from, as in "train.csv, line 3"."""
    row: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The row that it was made from. A dataset keeps it only for a grader that asks for it."""


class Example(NamedTuple):
    """A sequence to imitate, and which of its tokens."""

    tokens: np.ndarray
    trained: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Demonstration(Problem):
    """A problem with the replies to learn. Its `messages` are the prompt of the last one."""

    conversation: list[Message]
    examples: tuple[Example, ...] = field(compare=False, repr=False)
    """Several only if the template rewrites earlier turns."""


@dataclass(frozen=True)
class Score:
    """A reward with named parts, each averaged and logged. None means "could not be graded"."""

    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Ticket:
    """The order for one group. For an evaluation, `step` is the version that must play it."""

    split: Split
    step: int
    index: int
    problem: Problem

    @property
    def key(self) -> tuple[Split, int, int]:
        return self.split, self.step, self.index


@dataclass(frozen=True)
class Trace:
    """One sequence as the model saw it. The arrays have one length, and zeros where unsampled."""

    tokens: np.ndarray
    sampled: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    routing: tuple[np.ndarray, ...] | None = None
    """With experts, those of each token but the last, in parts of [token, layer, choice].

    A group's members hold one array for their prompt, so it travels once.
    """


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem. It has several traces only if the template rewrote a turn."""

    sample: int
    traces: tuple[Trace, ...]
    messages: list[Message]
    finish: Finish
    reward: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    prefilled_tokens: int = 0
    """What the sampler computed for it without sampling, since the cache did not have it."""
    preempted: int = 0
    advantage: float | None = None
    """Set by the learner, for the record. None if it had no part in the loss."""

    @property
    def sampled_tokens(self) -> int:
        return sum(int(trace.sampled.sum()) for trace in self.traces)

    @property
    def truncated(self) -> bool:
        return self.finish in ("length", "token_limit")

    @property
    def hit_a_limit(self) -> bool:
        return self.finish in ("turn_limit", "token_limit")


@dataclass(frozen=True)
class Group:
    """What a ticket ends as. A ticket that was lost too often has no episodes."""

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
    """At least one is true, and never the first."""
    weights: np.ndarray
    advantages: np.ndarray
    sampler_logprobs: np.ndarray
    lag: np.ndarray
    old_logprobs: np.ndarray | None = None
    """The learner's own before this step, if it has made an update since."""
    routing: tuple[np.ndarray, ...] | None = None
    """As in a `Trace`."""
    group: int
    """What the datums of one group begin with in common is computed once."""


class Lora(NamedTuple):
    rank: int
    alpha: float


class Piece(NamedTuple):
    """A rectangular part of a tensor, whose name and shape are those of Hugging Face."""

    name: str
    box: Box


class TPShard(NamedTuple):
    """The same one of so many equal parts of many tensors. A sampler's chip needs all or none."""

    part: int
    parts: int


@dataclass(frozen=True)
class Chunk:
    """A bounded batch of pieces. `handle` fetches their arrays, in order, from their store."""

    lane: TPShard
    pieces: tuple[Piece, ...]
    handle: Any


@dataclass(frozen=True)
class Manifest:
    """Where every piece of one version is. With no chunks, it is the model's own files."""

    version: Version
    chunks: tuple[Chunk, ...]
