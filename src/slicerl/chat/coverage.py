"""Finds out which pieces of a conversation a chat template leaves out.

Searching the rendered text for the pieces themselves would mislead, since templates escape them and
a "4" is found anywhere. So each piece is replaced by a mark of its own, and that is searched for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from slicerl.chat.messages import THINKING_FIELDS, ConversationError
from slicerl.types import Message, MessageCall

type PieceKind = Literal["text", "thinking", "tool call", "tool call's arguments"]

USE_ANOTHER_TEMPLATE = "set model.chat_template to a file with another template."
_FIRST_MARKED_NUMBER = 70_605_000_000


@dataclass(frozen=True)
class GivenText:
    """One thing that a message holds, and that must reach the model."""

    kind: PieceKind
    index: int
    """The position of its message in the conversation."""
    role: str

    def refusal(self, messages: int) -> ConversationError:
        """Returns the error for losing this piece from a conversation of so many `messages`."""
        what = "" if self.kind == "text" else f"the {self.kind} of "
        if self.kind == "text" and self.role == "assistant" and self.index < messages - 1:
            what = "the text of "
        which = "the last message" if self.index == messages - 1 else f"message {self.index + 1}"
        return ConversationError(
            f"The chat template drops {what}{which}, whose role is {self.role!r}.",
            f"Take that out of the conversation, or {USE_ANOTHER_TEMPLATE}",
        )


class MarkedConversation:
    """A copy of a conversation in which a unique mark stands for each piece."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._pieces: dict[str, GivenText] = {}
        self.messages = [self._mark_message(*numbered) for numbered in enumerate(messages)]

    def missing_from(self, text: str) -> list[GivenText]:
        """Returns the pieces whose marks are not in `text`, which was rendered from `messages`."""
        return [piece for mark, piece in self._pieces.items() if mark not in text]

    def _mark_message(self, index: int, message: Message) -> Message:
        def piece(kind: PieceKind) -> GivenText:
            return GivenText(kind, index, message["role"])

        marked = message.copy()
        if message["content"].strip():
            marked["content"] = self._mark(piece("text"))
        if fields := [field for field in THINKING_FIELDS if message.get(field, "").strip()]:
            mark = self._mark(piece("thinking"))
            for field in fields:
                marked[field] = mark
        calls: list[MessageCall] = []
        for call in message.get("tool_calls", ()):
            name = self._mark(piece("tool call"))
            arguments = self._mark_value(
                call["function"]["arguments"], piece("tool call's arguments")
            )
            calls.append({**call, "function": {"name": name, "arguments": arguments}})
        return marked | {"tool_calls": calls} if calls else marked

    def _mark_value(self, value: object, piece: GivenText) -> Any:
        """Marks the keys, strings and numbers in a JSON value. Each keeps its type."""
        if isinstance(value, Mapping):
            return {self._mark(piece): self._mark_value(item, piece) for item in value.values()}
        if isinstance(value, list | tuple):
            return [self._mark_value(item, piece) for item in value]
        if not value or value is True:  # Left as they are, since a template may test for them.
            return value
        if isinstance(value, str):
            return self._mark(piece)
        number = _FIRST_MARKED_NUMBER + len(self._pieces)
        self._pieces[str(number)] = piece
        return number

    def _mark(self, piece: GivenText) -> str:
        mark = f"zqx{len(self._pieces)}xqz"  # Short, since a template may abridge a text.
        self._pieces[mark] = piece
        return mark
