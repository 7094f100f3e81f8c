"""Converts Harmony, the format of gpt-oss, in which a reply is several messages on channels.

Replies are rewritten with the tags that other families use, so graders and agents see one format.
"""

import json
import re

from slicerl.chat.arguments import Schema
from slicerl.chat.messages import END_THINK, OPENING, THINK, THINKING_TAGS, split_thinking
from slicerl.types import Message

STOP_TOKENS = ("<|return|>", "<|call|>")
BODY = "<|message|>"
"""The token between a message's header and its body."""
FINAL_HEADER = "<|channel|>final" + BODY
EFFORTS = ("low", "medium", "high")
"""The values of `reasoning_effort` that gpt-oss was trained with."""
_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def is_harmony(template: str | None) -> bool:
    """Returns whether this Jinja template writes the Harmony format."""
    return template is not None and "<|channel|>" in template and BODY in template


def as_tagged(reply: str) -> str:
    """Returns a reply with its analysis in <think> tags and its calls in <tool_call> tags."""
    if BODY not in reply:
        return reply
    thoughts: list[str] = []
    pieces: list[str] = []
    is_thinking = False
    for message in _END.split(reply):
        header, has_body, body = message.partition(BODY)
        recipient = _RECIPIENT.search(header)
        is_thinking = bool(has_body) and not recipient and "<|channel|>analysis" in header
        if is_thinking:
            thoughts.append(body)
        elif has_body and recipient:
            call = f'{{"name": {json.dumps(recipient[1])}, "arguments": {body}}}'
            pieces.append(f"<tool_call>{call}</tool_call>")
        elif has_body:
            pieces.append(body)
    rest = "".join(pieces)
    if not thoughts and not OPENING.match(rest.lstrip()):
        return rest
    return _in_tags("\n".join(thoughts), is_closed=bool(rest) or not is_thinking) + rest


def _in_tags(thinking: str, is_closed: bool) -> str:
    """Returns thinking in a pair of tags that it does not itself close."""
    for opening, closing in THINKING_TAGS.items():
        if closing not in thinking:
            return opening + thinking + closing * is_closed
    return THINK + thinking.replace(END_THINK, "</ think>") + END_THINK * is_closed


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
    """Returns a tool's schema as the template needs it.

    It needs a description, which OpenAI's API makes optional. It also adds the default of an `enum`
    or a `oneOf` to a string, so that must be text.
    """
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    function = {"description": "", **function}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(given := parameters.get("properties"), dict):
        properties = {name: _with_text_default(schema) for name, schema in given.items()}
        function["parameters"] = {**parameters, "properties": properties}
    return {**tool, "function": function}


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    if schema.get("enum") or schema.get("oneOf"):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
