"""Converts Harmony, the format of gpt-oss, in which a reply is several messages on channels.

Replies are rewritten with the tags that other families use, so graders and agents see one format.
"""

import json
import re

from slicerl.chat.messages import split_thinking
from slicerl.chat.tool_calls import Schema
from slicerl.types import Message

STOP_TOKENS = ("<|return|>", "<|call|>")
BODY = "<|message|>"
"""The token between a message's header and its body."""
FINAL_HEADER = "<|channel|>final" + BODY
_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def is_harmony(template: str | None) -> bool:
    """Returns whether this Jinja template writes the Harmony format."""
    return template is not None and "<|channel|>" in template and BODY in template


def as_tagged(reply: str) -> str:
    """Returns a reply with its analysis in <think> tags and its calls in <tool_call> tags."""
    if BODY not in reply:
        return reply
    pieces: list[str] = []
    *ended, last = _END.split(reply)
    for number, message in enumerate([*ended, last]):
        header, has_body, body = message.partition(BODY)
        if not has_body:
            continue
        if recipient := _RECIPIENT.search(header):
            call = f'{{"name": {json.dumps(recipient[1])}, "arguments": {body}}}'
            pieces.append(f"<tool_call>{call}</tool_call>")
        elif "<|channel|>analysis" in header:
            closing = "</think>" if number < len(ended) else ""
            pieces.append(f"<think>{body}{closing}")
        else:
            pieces.append(body)
    return "".join(pieces).replace("</think><think>", "\n")


def with_thinking_field(message: Message) -> Message:
    """Returns a message with its thinking moved from its content to the `thinking` field.

    The template refuses a tool call that has both thinking and content, so there the content joins
    the thinking.
    """
    if message["role"] != "assistant" or not isinstance(message["content"], str):
        return message
    inline, content = split_thinking(message["content"])
    thinking = inline or message.get("thinking") or message.get("reasoning_content")
    if not thinking:
        return {**message, "content": content}
    if message.get("tool_calls") and content:
        return {**message, "thinking": f"{thinking}\n{content}", "content": ""}
    return {**message, "thinking": thinking, "content": content}


def with_description(tool: Schema) -> Schema:
    """Returns a tool's schema with a description, which may be empty.

    The template needs that field, while OpenAI's API makes it optional.
    """
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    return {**tool, "function": {"description": "", **function}}
