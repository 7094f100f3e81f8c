"""Text from a model or a data file, made safe for a terminal."""

import re

from slicerl.types import Message

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def transcript(messages: list[Message]) -> str:
    lines = []
    for message in messages:
        content = message.get("content") or message.get("tool_calls") or ""
        lines.append(
            f"  {harmless(message.get('role'))}: {harmless(content)}".replace("\n", "\n    ")
        )
    return "\n".join(lines)


def shortened(text: object, limit: int) -> str:
    """Keeps both ends, since a reply's answer is at its end."""
    whole = str(text)
    return whole if len(whole) <= limit else f"{whole[: limit // 2]} [...] {whole[-limit // 2 :]}"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
