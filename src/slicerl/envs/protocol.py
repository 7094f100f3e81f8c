"""The interface between slicerl and a task: what an environment offers, and what it is given."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from slicerl.chat.tool_calls import CallSyntax
from slicerl.sandbox.box import Sandbox
from slicerl.types import Message, Problem, Score, Split


class EpisodeReply(NamedTuple):
    """One reply of an episode: the messages that the model was given, and the text it wrote."""

    messages: list[Message]
    text: str


class Policy(Protocol):
    """The model, for one episode. It records the tokens, so an environment sees only text."""

    @property
    def truncated(self) -> bool:
        """Whether the last reply was cut off at `sampling.max_new_tokens`."""

    @property
    def sampled_tokens(self) -> int:
        """How many tokens the model has sampled in this episode, stop tokens included."""

    @property
    def lead_in(self) -> str:
        """The start of the last reply's message, if the prompt had it and `reply` left it out."""

    @property
    def call_syntax(self) -> CallSyntax:
        """The forms of tool call that count in this model's replies."""

    @property
    def base_url(self) -> str:
        """This episode's OpenAI-compatible address. What is sampled through it is recorded too."""

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None = None
    ) -> str:
        """Returns the model's next message in this conversation.

        `tools` are JSON schemas for the chat template. Raises LimitError if the episode has no
        turn or token left. A last message of the assistant is continued, and only the new text is
        returned. Otherwise, if the template opened a <think> block, the reply starts with that tag.
        """

    async def replies(self) -> list[EpisodeReply]:
        """Returns the replies so far, the endpoint's too, in the order of a `Score`'s lists."""

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a grader in another process, where it can be killed and holds up nothing else.

        If it raises or runs out of time, this raises GradingError. Left uncaught, that marks the
        episode as not graded, which is different from a reward of 0.
        """

    def sandbox(self, image: str | None = None) -> AbstractAsyncContextManager[Sandbox]:
        """Opens a sandbox for what the model wrote, in a container if there is an `image`.

        Programs in it reach `base_url` and nothing else. All in it ends with the `async with`.
        """


def whole_reply(policy: Policy, reply: str) -> str:
    """Returns the last reply with the start of its message, if that was part of the prompt."""
    return policy.lead_in + reply


@dataclass(frozen=True)
class TrainerState:
    """How far the run has come when a group is trained on, under transformers' names."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """An episode whose `play` has returned, as `score_group` gets it."""

    messages: list[Message]
    """The conversation, up to and including the last reply."""
    reply: str
    """The last reply."""
    tokens: list[int]
    """The ids that the model sampled in all its replies, without their stop tokens."""
    truncated: bool
    score: Score
    """What `play` returned."""
    parsed_messages: list[Message] | None = None
    """The conversation with the model's calls as `tool_calls`, and not as the text it wrote."""
    trainer_state: TrainerState = TrainerState()
    replies: list[EpisodeReply] = field(default_factory=list)
    """Every reply, in the order of a `Score`'s lists."""


class Environment(Protocol):
    """A task. It is pickled to every rollout worker, so it should hold paths rather than data.

    One that asks for several replies in an episode says how many at most, in an attribute
    `max_turns`. One that scores the episodes of a group together has a method
    `async score_group(problem, outcomes, run)`, which returns what `play` does for each `Outcome`.
    `run` is as `Policy.run`.

    Each open episode runs in a process of its own, on a copy of the environment, unless episodes
    are seen to share state. The attribute `shared_process` settles it: with True, all episodes of a
    worker share one process and one event loop.
    """

    def problems(self, split: Split) -> Sequence[Problem]:
        """Returns the problems of a split, the same on every call.

        "eval" may be empty. Only the driver calls this.
        """

    async def play(self, problem: Problem, policy: Policy) -> float | Score | None:
        """Plays one episode and returns its reward, or None if it could not be graded."""
