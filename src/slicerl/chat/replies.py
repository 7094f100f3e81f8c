"""Takes a reply apart into thinking, text and tool calls, also while it is being written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from slicerl.chat.thinking import split_thinking
from slicerl.chat.tool_calls import Schema, Syntax, ToolCall, read_calls

_TAG_START = re.compile(r"[<\[{]")
_LONGEST_TAG = 32
# Llama 3 may write this before a call, though its template does not.
_PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class Said:
    """With calls, `content` is the text before the first. Broken calls alone stay text."""

    content: str
    thinking: str | None = None
    calls: tuple[ToolCall, ...] = ()
    broken_calls: int = 0


def read_reply(text: str, tools: Sequence[Schema] | None, syntax: Syntax) -> Said:
    thinking, content = split_thinking(text)
    if not tools:
        return Said(content, thinking)
    found = read_calls(content, tools, syntax)
    calls = tuple(call for call in found.calls if isinstance(call, ToolCall))
    if calls:
        content = content[: found.start].rstrip().removesuffix(_PYTHON_TAG).rstrip()
    return Said(content, thinking, calls, len(found.calls) - len(calls))


def read_unfinished(
    text: str,
    tools: Sequence[Schema] | None,
    syntax: Syntax,
    stops: Sequence[str],
    *,
    is_plain: bool = False,
) -> Said:
    """As much thinking and content as the whole reply will have too, however the text goes on."""
    text = text.rstrip("\ufffd")  # A character may take several tokens.
    text = text[: len(text) - max((_begun(text, stop) for stop in stops), default=0)].rstrip()
    if is_plain:
        return Said(text)
    if tag := _TAG_START.search(text, max(0, len(text) - _LONGEST_TAG)):
        text = text[: tag.start()]
    thinking, content = split_thinking(text)
    if tools:
        content = content[: syntax.first_hint(content)].partition(_PYTHON_TAG)[0]
    return Said(content.rstrip(), thinking)


def _begun(text: str, stop: str) -> int:
    """How many characters at the end of `text` could be the start of `stop`."""
    sizes = range(min(len(stop), len(text)), 0, -1)
    return next((size for size in sizes if text.endswith(stop[:size])), 0)
