"""Anthropic's Messages API, in which a message is a list of blocks."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from slicerl.chat.arguments import Schema
from slicerl.chat.conversation import Chat
from slicerl.chat.tool_calls import ParsedReply, ToolCall
from slicerl.rollout.apis.body import (
    Body,
    BodyPart,
    Count,
    Function,
    Items,
    Json,
    Named,
    OutputFormat,
    Stops,
    Word,
    conversation_request,
)
from slicerl.rollout.apis.front import Front, TextKind, Usage
from slicerl.rollout.apis.transport import ApiError
from slicerl.rollout.completions import Completion, CompletionRequest

_NO_JSON = "INVALID_JSON"
"""A call's input must be an object, so arguments that are no JSON stand under this key."""
_SIGNATURE = "unsigned"
"""Some clients drop a block of thinking whose signature is empty."""
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class _TextBlock(BodyPart):
    type: Literal["text"]
    text: str


class _ThinkingBlock(BodyPart):
    type: Literal["thinking"]
    thinking: str


class _ToolUseBlock(BodyPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResultBlock(BodyPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: list[Any] | str | None = None
    """The recorder checks the parts, as it does those of any message."""


type _Block = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock, Field(discriminator="type")
]


class _BlockMessage(BodyPart):
    role: Literal["user", "assistant", "system"]
    content: Items[_Block] | str


class _CustomTool(Function):
    type: Literal["custom"] | None = None
    parameters: Schema | None = Field(default=None, alias="input_schema")


class _ToolChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Word | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(BodyPart):
    type: Word
    budget_tokens: Count | None = None


class _OutputOptions(BodyPart):
    effort: Word | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    """The body of POST messages/count_tokens."""

    messages: Items[_BlockMessage] = Field(min_length=1)
    system: Items[_TextBlock] | str = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default=[])
    tools: Items[_CustomTool] = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    context_management: Any = None
    thread: Any = None
    # These change no reply.
    cache_control: Any = None
    inference_geo: Any = None
    speed: Any = None

    def hints(self) -> Json:
        return {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": self.output_config.effort,
            "context_management": self.context_management or None,
        }


class MessagesBody(CountTokensBody):
    """The body of POST messages."""

    max_tokens: Count


class MessagesFront(Front[CountTokensBody]):
    """The front of POST messages."""

    def __init__(self, body: CountTokensBody, chat: Chat, model: str) -> None:
        super().__init__(body, chat, model)
        self._index = 0
        """The place of the block that is being written, or else of the next one."""
        self._open: str | None = None
        """The type of the block that is being written."""

    def request(self) -> CompletionRequest:
        body = self.body
        if body.thread:
            # On this code, the client's tool runner asks again with the whole conversation.
            message = "Threads are not kept. Send the whole conversation."
            raise ApiError(message, code="thread_unsupported_request")
        system = body.system if isinstance(body.system, str) else list(map(dict, body.system))
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += [message for given in body.messages for message in _messages_of(given)]
        return conversation_request(
            messages,
            list(body.tools),
            _choice_of(body.tool_choice),
            body.output_config.format or body.output_format,
            one_call=bool(body.tool_choice.disable_parallel_tool_use),
            max_tokens=body.max_tokens,
            thinking_tokens=body.thinking.budget_tokens if body.thinking else None,
            stop=tuple(body.stop_sequences),
        )

    def whole(self, completions: Sequence[Completion]) -> Json:
        (completion,) = completions
        said = completion.said
        blocks = [_text_block("thinking", said.thinking)] if said.thinking else []
        blocks += [_text_block("text", said.content)] if said.content or not said.calls else []
        blocks += _call_blocks(completion)
        return self._message(blocks, _usage(completion)) | _ending(completion)

    def next_events(self, choice: int, said: ParsedReply) -> list[Json]:
        events = []
        if not self._sent:
            begun = self._message([], {"input_tokens": self.prompt_tokens, "output_tokens": 0})
            events.append({"type": "message_start", "message": begun})
        for kind, new in self._news(choice, said):
            if self._open != kind:
                events += self._begin_block(_text_block(kind, ""))
            events.append(self._event("delta", delta={"type": f"{kind}_delta", kind: new}))
        return events

    def last_events(self, completions: Sequence[Completion]) -> list[Json]:
        (completion,) = completions
        events = self.next_events(0, completion.said)
        if not completion.said.content and not completion.said.calls:
            events += self._begin_block(_text_block("text", ""))
        for block in _call_blocks(completion):
            events += self._begin_block(block | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            events.append(self._event("delta", delta=delta))
        ending = {"delta": _ending(completion), "usage": _usage(completion)}
        events += self._end_block()
        return [*events, {"type": "message_delta", **ending}, {"type": "message_stop"}]

    def error_event(self, error: ApiError) -> Json:
        return anthropic_error(error)

    def _begin_block(self, block: Json) -> list[Json]:
        events = self._end_block()
        self._open = block["type"]
        begun = block | {"signature": ""} if "signature" in block else block
        return [*events, self._event("start", content_block=begun)]

    def _end_block(self) -> list[Json]:
        if self._open is None:
            return []
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        events = [self._event("delta", delta=signature)] if self._open == "thinking" else []
        events.append(self._event("stop"))
        self._open = None
        self._index += 1
        return events

    def _event(self, step: str, **fields: object) -> Json:
        return {"type": f"content_block_{step}", "index": self._index, **fields}

    def _message(self, blocks: list[Json], usage: Json) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }


def anthropic_error(error: ApiError) -> Json:
    """Returns an error in the shape that Anthropic's clients read."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": error.message, **details}}


def _choice_of(choice: _ToolChoice) -> Literal["none", "auto", "required"] | Named:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise ApiError("tool_choice names no tool.", param="tool_choice")
    return Named(name=choice.name)


def _messages_of(given: _BlockMessage) -> list[Json]:
    """Returns a message for each tool's result in a message, and then one for all the rest."""
    if isinstance(given.content, str):
        return [dict(given)]
    results = []
    parts = []
    calls = []
    for block in given.content:
        match block:
            case _ToolResultBlock():
                result = {"tool_call_id": block.tool_use_id, "content": block.content or ""}
                results.append({"role": "tool", **result})
            case _ToolUseBlock():
                arguments = block.input[_NO_JSON] if set(block.input) == {_NO_JSON} else block.input
                calls.append(ToolCall(block.name, arguments).in_message(block.id))
            case _TextBlock(text=text) | _ThinkingBlock(thinking=text) if text:
                parts.append(dict(block))
    if results and not parts and not calls:
        return results
    return [*results, {"role": given.role, "content": parts, "tool_calls": calls}]


def _text_block(kind: TextKind, text: str) -> Json:
    block = {"type": kind, kind: text}
    return block | {"signature": _SIGNATURE} if kind == "thinking" else block


def _call_blocks(completion: Completion) -> list[Json]:
    blocks = []
    for call_id, call in zip(completion.call_ids, completion.said.calls, strict=True):
        given = call.arguments if isinstance(call.arguments, dict) else {_NO_JSON: call.arguments}
        blocks.append({"type": "tool_use", "id": call_id, "name": call.name, "input": given})
    return blocks


def _ending(completion: Completion) -> Json:
    if completion.turn.reply.finish == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if completion.said.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "stop_sequence" if completion.stopped_at else "end_turn"
    return {"stop_reason": reason, "stop_sequence": completion.stopped_at}


def _usage(completion: Completion) -> Json:
    usage = Usage.of([completion])
    return {"input_tokens": usage.prompt, "output_tokens": usage.sampled}
