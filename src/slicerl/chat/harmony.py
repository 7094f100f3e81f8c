"""Harmony, the format of gpt-oss, in which a reply is a run of messages on channels.

Its replies are put into the tags that other families write, so graders and agents meet one format.
"""

import json
import re

from slicerl.chat.thinking import split_thinking
from slicerl.chat.tool_calls import Schema
from slicerl.types import Message

STOP_TOKENS = ("<|return|>", "<|call|>")
BODY = "<|message|>"
FINAL_HEADER = "<|channel|>final" + BODY
_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def is_harmony(template: str | None) -> bool:
    return template is not None and "<|channel|>" in template and BODY in template


def as_tagged(reply: str) -> str:
    """With the analysis between <think> tags, and each call as JSON between <tool_call> tags."""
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


def with_thinking_apart(message: Message) -> Message:
    """A message as the template wants it. Beside a call, that takes thinking or text, not both."""
    if message["role"] != "assistant" or not isinstance(message["content"], str):
        return message
    inline, content = split_thinking(message["content"])
    thinking = inline or message.get("thinking") or message.get("reasoning_content")
    if not thinking:
        return {**message, "content": content}
    if message.get("tool_calls") and content:
        return {**message, "thinking": f"{thinking}\n{content}", "content": ""}
    return {**message, "thinking": thinking, "content": content}


def described(tool: Schema) -> Schema:
    """OpenAI's API lets a tool go without a description, and the template does not."""
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    return {**tool, "function": {"description": "", **function}}
