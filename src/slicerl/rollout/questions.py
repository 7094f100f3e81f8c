"""What the model is asked, by `policy.reply` or through the endpoint, and what it answers."""

from dataclasses import dataclass, field

from slicerl.chat.replies import Said
from slicerl.chat.tool_calls import Schema
from slicerl.rollout.traces import Turn
from slicerl.types import Message


@dataclass(frozen=True, kw_only=True)
class Question:
    """Two are equal if one repeats the other."""

    messages: list[Message]
    raw: str | list[int] | None = None
    """A prompt that goes through no template. `messages` then only show it in a transcript."""
    tools: list[Schema] | None = None
    may_call: bool = True
    must_call: bool = False
    forced_name: str | None = None
    one_call: bool = False
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    """The client's own, which it is not shown."""
    count: int = 1
    is_parsed: bool = False
    """Whether the asker gets the reply taken apart, and sends messages of OpenAI's shape."""
    session: str = ""
    """Tells apart the agents of one episode."""
    is_retry: bool = field(default=False, compare=False)

    @property
    def callable_tools(self) -> list[Schema] | None:
        return self.tools if self.may_call else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    ids: list[int]
    messages: list[Message]
    """As the template got them."""
    parent: "Answer | None" = None
    """The reply that the question sends back."""
    opening: str = ""
    """Thinking that the template opened."""
    forced: str = ""
    """The start of a call, which the ids end with."""

    @property
    def earlier_turn(self) -> Turn | None:
        """The turn whose ids these continue."""
        if self.parent and self.parent.turn.is_continued_by(self.ids):
            return self.parent.turn
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Answer:
    question: Question
    prompt: Prompt
    turn: Turn
    text: str
    """The new text, after any thinking that the template opened for it."""
    lead_in: str
    """What the prompt had of the same message, and `text` does not."""
    said: Said
    call_ids: tuple[str, ...]

    @property
    def message(self) -> Message:
        """In OpenAI's shape, but with the arguments of calls as objects."""
        message: Message = {"role": "assistant", "content": self.said.content}
        if self.said.thinking:
            message["reasoning_content"] = self.said.thinking
        if self.said.calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": dict(vars(call))}
                for call_id, call in zip(self.call_ids, self.said.calls, strict=True)
            ]
        return message
