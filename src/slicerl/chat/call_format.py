"""Finds out how a chat template writes tool calls, by rendering a made-up one."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass

from slicerl.chat import harmony
from slicerl.chat.messages import CLOSING
from slicerl.chat.template import ChatTemplate
from slicerl.chat.tool_calls import (
    ANY_SYNTAX,
    CALL_OPENINGS,
    SYNTAXES,
    CallSyntax,
    ToolCall,
    find_calls,
)
from slicerl.errors import InputError
from slicerl.types import Message, MessageCall

_PROBE_NAME = "probe0name"
_PROBE_KEY = "probe0key"
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {_PROBE_KEY: {"type": "string", "description": "A key."}},
}
_PROBE_DESCRIPTION = "A probe."
_PROBE_FUNCTION = {
    "name": _PROBE_NAME,
    "description": _PROBE_DESCRIPTION,
    "parameters": _PROBE_PARAMETERS,
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE_QUESTION: Message = {"role": "user", "content": "a"}
_PROBE_CALL = ToolCall(_PROBE_NAME, {_PROBE_KEY: "b"})

# Granite's template renders no calls. It only tells the model to start a list of them with this.
_GRANITE_MARKER = "<|tool_call|>"
# What follows a tool's name is the same in every call up to the arguments, or to Kimi's number.
_AFTER_NAME_END = re.compile(r"\{|<parameter[ =]|<arg_key>|(?<=:)0|\Z")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a chat template writes tool calls.

    The defaults describe a template that writes no calls.
    """

    syntax: CallSyntax = ANY_SYNTAX
    before_name: str = '<tool_call>\n{"name": "'
    """The text of a calling reply before the tool's name."""
    after_name: str = '", "arguments":'
    """The text between the tool's name and its arguments."""
    before_key: str = ""
    """The text before the first parameter's name, if nothing else marks the end of the tool's."""
    is_written: bool = False
    """Whether the template writes a message's `tool_calls`."""

    def start_of_call(self, name: str, has_parameters: bool) -> str:
        """Returns the text with which every reply that calls this tool begins."""
        return self.before_name + name + self.after_name + self.before_key * has_parameters

    def for_template(self, message: Message) -> Message:
        """Returns a message with its calls in its content, if the template would ignore them."""
        if self.is_written or not message.get("tool_calls"):
            return message
        shown = message.copy()
        shown["content"] += self._calls_as_text(shown.pop("tool_calls"))
        return shown

    def _calls_as_text(self, calls: list[MessageCall]) -> str:
        written = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
        if self.syntax.marker == _GRANITE_MARKER:
            return f"{_GRANITE_MARKER}[{', '.join(written)}]"
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def probe_call_format(template: ChatTemplate) -> CallFormat:
    """Finds a template's format for tool calls by rendering a made-up call."""
    try:
        prompt = template.render([_PROBE_QUESTION], _PROBE_TOOLS)
    except InputError:
        return CallFormat()
    reply = _render_probe_call(template, prompt, [])
    if _PROBE_NAME not in reply:  # Nemotron Nano 2 writes only calls that have their result.
        reply = _render_probe_call(template, prompt, [{"role": "tool", "content": "c"}])
    if _PROBE_NAME not in reply:
        if _GRANITE_MARKER in prompt:
            syntax = CallSyntax(ANY_SYNTAX.kinds, _GRANITE_MARKER)
            return CallFormat(syntax=syntax, before_name=_GRANITE_MARKER + '[{"name": "')
        return CallFormat()

    before_name, _, rest = reply.partition(_PROBE_NAME)
    between = rest.partition(_PROBE_KEY)[0] if _PROBE_KEY in rest else ""
    after_name = _AFTER_NAME_END.split(between)[0].rstrip(" ")
    return CallFormat(
        syntax=_syntax_of(harmony.as_tagged(reply) if template.is_harmony else reply),
        before_name=before_name,
        after_name=after_name,
        before_key="" if after_name else between,
        is_written=True,
    )


def _render_probe_call(template: ChatTemplate, prompt: str, results: list[Message]) -> str:
    """Returns what the template writes after `prompt` for the made-up call, or ""."""
    message: Message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [_PROBE_CALL.in_message("probe0000")],
    }
    with suppress(InputError):
        text = template.render([_PROBE_QUESTION, message, *results], _PROBE_TOOLS, open_reply=False)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (these are not paths)
        # The prompt may end with a tag of thinking, which begins as the call's first tag does.
        if start < len(prompt) and (tag := _UNFINISHED_TAG.search(text, 0, start)):
            start = tag.start()
        # Some templates show the tools only in a prompt, or move them.
        return text[max(start, text.find(_PROBE_DESCRIPTION)) :]
    return ""


def _syntax_of(reply: str) -> CallSyntax:
    """Returns the syntax that parses the made-up call out of `reply`."""
    content = CLOSING.split(reply)[-1].strip()
    for kind in SYNTAXES:
        if kind == "json":
            marker = content.partition("{")[0].strip().removesuffix("[").strip()
        else:
            marker = content.partition(CALL_OPENINGS.get(kind, _PROBE_NAME))[0]
            marker = marker.partition(_PROBE_NAME)[0].strip()
        syntax = CallSyntax(frozenset({kind}), marker)
        if find_calls(content, _PROBE_TOOLS, syntax) == [_PROBE_CALL]:
            return syntax
    if _PROBE_CALL in find_calls(content, _PROBE_TOOLS):
        return ANY_SYNTAX
    return CallSyntax(ANY_SYNTAX.kinds, unknown_form=content[:200])
