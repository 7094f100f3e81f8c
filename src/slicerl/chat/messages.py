"""Reads messages and the blocks of thinking in them, independently of any chat template.

Grader processes import this module, so it must stay quick to import.
"""

import re
from collections.abc import Mapping, Sequence

from slicerl.errors import InputError
from slicerl.types import Message

PART_SEPARATOR = "\n"
"""The text that joins two parts of a message, unless the chat template has its own."""

THINK = "<think>"
END_THINK = "</think>"
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The fields in which a message may hold its thinking apart from its content."""
OPENING = re.compile(r"<think(?:ing)?>|\[THINK\]")
"""Matches a tag that opens a block of thinking."""
CLOSING = re.compile(r"</think(?:ing)?>|\[/THINK\]")
"""Matches a tag that closes a block of thinking."""


def text_of(message: Message, separator: str = PART_SEPARATOR) -> str:
    """Returns a message's content as one string.

    A list of parts is joined here, since most templates would print it as a Python list.
    """
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list) and all(_has_string(part, "text") for part in content):
        return separator.join(part["text"] for part in content)
    raise InputError(
        f"A message's content is not text: {message!r:.200}",
        'Give each message a "content" of text.',
    )


def with_text_content(messages: Sequence[Message], separator: str) -> list[Message]:
    """Returns copies of the messages, each with one string as its content."""
    if not messages or not all(_has_string(message, "role") for message in messages):
        raise InputError(
            f"This is not a conversation: {messages!r:.200}",
            'Give a list such as [{"role": "user", "content": "Hi"}].',
        )
    return [{**message, "content": text_of(message, separator)} for message in messages]


def is_continued(messages: Sequence[Message]) -> bool:
    """Returns whether the model continues the last message instead of starting a new one.

    It continues a message of the assistant, unless that message calls tools.
    """
    last = messages[-1]
    return last["role"] == "assistant" and not last.get("tool_calls")


def prefill(messages: Sequence[Message]) -> str:
    """Returns the given start of the reply, or "" if the last message is not continued."""
    return text_of(messages[-1]) if is_continued(messages) else ""


def with_reply(messages: Sequence[Message], text: str) -> list[Message]:
    """Returns the conversation after the model has written `text`."""
    if is_continued(messages):
        return [*messages[:-1], {**messages[-1], "content": prefill(messages) + text}]
    return [*messages, {"role": "assistant", "content": text}]


def split_thinking(text: str) -> tuple[str | None, str]:
    """Returns the block of thinking that starts the text, or None, and the rest of the text."""
    opening = OPENING.match(text.lstrip())
    if opening is None:
        return None, text
    thinking, *rest = CLOSING.split(text.lstrip()[opening.end() :], maxsplit=1)
    return thinking.strip(), "".join(rest).lstrip()


def is_still_thinking(reply: str) -> bool:
    """Returns whether the reply ends inside a block of thinking."""
    return bool(OPENING.search(CLOSING.split(reply)[-1]))


def after_thinking(reply: str) -> str:
    """Returns the text after the last block of thinking, or "" if that block is still open."""
    return "" if is_still_thinking(reply) else CLOSING.split(reply)[-1]


def _has_string(value: object, key: str) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(key), str)
