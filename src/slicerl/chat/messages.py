"""What a list of messages says, whichever template renders it."""

from collections.abc import Mapping, Sequence

from slicerl.errors import InputError
from slicerl.types import Message

PART_SEPARATOR = "\n"
"""What stands between two parts of a message, unless the template says otherwise."""


def text_of(message: Message, separator: str = PART_SEPARATOR) -> str:
    """A message's text. Most templates would print a list of parts as Python prints a list."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list) and all(_has_text(part, "text") for part in content):
        return separator.join(part["text"] for part in content)
    raise InputError(
        f"A message's content is not text: {message!r:.200}",
        'Give each message a "content" of text.',
    )


def as_text(messages: Sequence[Message], separator: str) -> list[Message]:
    """Copies of the messages, each with a string for its content."""
    if not messages or not all(_has_text(message, "role") for message in messages):
        raise InputError(
            f"This is not a conversation: {messages!r:.200}",
            'Give a list such as [{"role": "user", "content": "Hi"}].',
        )
    return [{**message, "content": text_of(message, separator)} for message in messages]


def _has_text(value: object, key: str) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(key), str)


def is_continued(messages: Sequence[Message]) -> bool:
    """Whether the model is to go on with the last message. One that calls tools is complete."""
    last = messages[-1]
    return last["role"] == "assistant" and not last.get("tool_calls")


def prefill(messages: Sequence[Message]) -> str:
    """The start of the reply, where the last message is to be continued."""
    return text_of(messages[-1]) if is_continued(messages) else ""


def with_reply(messages: Sequence[Message], text: str) -> list[Message]:
    """The conversation once the model has written `text`."""
    if is_continued(messages):
        return [*messages[:-1], {**messages[-1], "content": prefill(messages) + text}]
    return [*messages, {"role": "assistant", "content": text}]
