"""OpenAI's wire format: the bodies of requests, their responses, streamed chunks and errors.

A request may have only the fields that are declared here, so that none is ignored in silence.
"""

import dataclasses
import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict, FailFast, Field

from slicerl.chat.arguments import parse_json
from slicerl.chat.tool_calls import ParsedReply
from slicerl.errors import InputError, LimitError
from slicerl.rollout.completions import Completion, CompletionRequest
from slicerl.rollout.policy import ContextError, LongPromptError
from slicerl.types import MessageCall, well_formed

MOST_CHOICES = 128
MOST_VALUES = 2**19
"""The most values in a body. Once it is parsed, each takes many times its size in the text."""
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_REMEDIES = {
    "response_format": "Replies are not constrained. Ask for the format in the prompt.",
    "reasoning_effort": "Set it for the whole run, in model.template_args.",
    "chat_template_kwargs": "Set them for the whole run, in model.template_args.",
    "functions": "Use tools.",
}
NEUTRAL: dict[str, object] = {
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}
"""The sampling fields that the sampler lacks, each with the value that asks for nothing."""

type Json = dict[str, Any]
type Stop = Annotated[str, Field(min_length=1, max_length=256)]
type Items[Item] = Annotated[list[Item], FailFast()]
"""A list of which only the first fault is reported, since each report takes a kilobyte."""
type Count = Annotated[int, Field(ge=1)]


class _Open(BaseModel):
    """A part of a body that may have other fields, since clients send back what they got."""

    model_config = ConfigDict(strict=True)


class _Closed(BaseModel):
    """A part of a body in which an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Named(_Open):
    name: str = Field(min_length=1, max_length=200)


class _ToolFunction(_Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _ToolPart(_Open):
    type: Literal["function"]
    function: _ToolFunction


class _NamedTool(_Open):
    function: _Named


class _StreamOptions(_Open):
    include_usage: bool | None = None


class _TextFormat(_Open):
    type: Literal["text"]


class SamplingFields(_Closed):
    """The fields that would change the distribution that tokens are drawn from."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    seed: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None


class Body(SamplingFields):
    """The fields that chat completions and plain completions have in common."""

    model: str = ""
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: Literal[False] = False
    # These change no reply.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None


class ChatBody(Body):
    """The body of POST chat/completions."""

    messages: list[Any] = Field(min_length=1)
    """The recorder checks them, as it does those of `policy.reply`."""
    max_completion_tokens: Count | None = None
    tools: Items[_ToolPart] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: _TextFormat | None = None


class CompletionBody(Body):
    """The body of POST completions."""

    prompt: Items[str] | Items[Items[int]] | Items[int] | str
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class ApiError(Exception):
    """An error in the shape that OpenAI's clients read, with a status that they do not retry."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {
                "message": message,
                "type": "invalid_request_error",
                "param": param,
                "code": code,
            }
        }

    @staticmethod
    def of(error: InputError | LimitError) -> "ApiError":
        message = f"{error.cause} {error.remedy}" if isinstance(error, InputError) else str(error)
        if isinstance(error, ContextError | LongPromptError):
            return ApiError(message, param="messages", code="context_length_exceeded")
        is_limit = isinstance(error, LimitError)
        return ApiError(message, code="turn_limit_exceeded" if is_limit else None)


class LargeBodyError(ApiError):
    """A body is too large to be read."""


@dataclass(frozen=True)
class ApiRequest:
    """A request's body, and what it asks of the model."""

    body: Body
    wanted: CompletionRequest

    @property
    def is_chat(self) -> bool:
        return self.wanted.raw is None


def read_request(data: bytes, headers: Mapping[str, str], *, is_chat: bool) -> ApiRequest:
    """Parses and checks the body of a request, or raises ApiError."""
    fields = _fields(data)
    kind: type[ChatBody | CompletionBody] = ChatBody if is_chat else CompletionBody
    known = kind.model_fields
    if (unknown := next((name[:80] for name in fields if name not in known), None)) is not None:
        message = f"The field {unknown} is not supported. {_REMEDIES.get(unknown, '')}"
        raise ApiError(message.rstrip(), param=unknown, code="unsupported_parameter")
    try:
        body = kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _invalid(error) from None
    request = _chat(body, fields) if isinstance(body, ChatBody) else _completion(body)
    request = dataclasses.replace(
        request,
        max_tokens=request.max_tokens or body.max_tokens,
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        count=body.n,
        is_parsed=True,
        session=headers.get("x-session-id", ""),
        is_retry=headers.get("x-stainless-retry-count", "0") != "0",
    )
    return ApiRequest(body, request)


def _fields(data: bytes) -> dict[str, Any]:
    """Returns the fields of a JSON body. One that is null counts as left out."""
    if _has_too_many_values(data):
        raise LargeBodyError(f"The body holds more than {MOST_VALUES:,} values.")
    try:
        fields = parse_json(data.decode(), allow_nan=True)
    except ValueError as error:
        raise ApiError(f"The body cannot be read, because {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body is not a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _has_too_many_values(data: bytes) -> bool:
    """Counts the values of a JSON text without parsing it, by the marks that come before one."""
    if sum(map(data.count, b",[{")) <= MOST_VALUES:
        return False
    outside_strings = _STRING.sub(b"", data, count=2 * MOST_VALUES)
    return sum(map(outside_strings.count, b",[{")) > MOST_VALUES


def _invalid(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_input=False, include_url=False)[0]
    # pydantic also puts in the name of the type that it tried, as list[int].
    path = [str(part)[:80] for part in first["loc"] if "[" not in str(part)]
    param = ".".join(path)
    remedy = next((f" {_REMEDIES[part]}" for part in path if part in _REMEDIES), "")
    return ApiError(f"{param}: {first['msg']}.{remedy}", param=param, code="invalid_value")


def _chat(body: ChatBody, fields: dict[str, Any]) -> CompletionRequest:
    names = [tool.function.name for tool in body.tools]
    choice = body.tool_choice
    forced = choice.function.name if isinstance(choice, _NamedTool) else None
    if choice == "required" and len(names) == 1:
        forced = names[0]
    must_call = choice not in ("none", "auto")
    if must_call and (not names or (forced and forced not in names)):
        raise ApiError("tool_choice asks for a tool that is not in tools.", param="tool_choice")
    return CompletionRequest(
        messages=body.messages,
        tools=fields.get("tools"),
        may_call=choice != "none",
        must_call=must_call,
        forced_name=forced,
        one_call=not body.parallel_tool_calls,
        max_tokens=body.max_completion_tokens,
    )


def _completion(body: CompletionBody) -> CompletionRequest:
    prompt: Any = body.prompt
    if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise ApiError("Send each prompt in a request of its own.", param="prompt")
        (prompt,) = prompt
    if not prompt:
        raise ApiError("The prompt is empty.", param="prompt")
    shown = well_formed(prompt) if isinstance(prompt, str) else json.dumps(prompt)
    return CompletionRequest(messages=[{"role": "user", "content": shown}], raw=prompt)


class ApiResponse:
    """The response to one request, whole or in chunks."""

    def __init__(self, request: ApiRequest, model: str) -> None:
        self._api = request
        prefix = "chatcmpl" if request.is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._head["model"] = model
        self._sent: dict[int, ParsedReply] = {}

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = []
        for index, completion in enumerate(completions):
            choice = _choice(index, _finish_reason(completion))
            if self._api.is_chat:
                choices.append(choice | {"message": _reply_message(completion)})
            else:
                choices.append(choice | {"text": completion.said.content})
        kind = "chat.completion" if self._api.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": _usage(completions)}

    def next_chunks(self, index: int, said: ParsedReply) -> list[Json]:
        """Returns the chunks for what a choice has said since the last call."""
        is_first = index not in self._sent
        sent = self._sent.get(index, ParsedReply(""))
        content = said.content[len(sent.content) :]
        thinking = (said.thinking or "")[len(sent.thinking or "") :]
        self._sent[index] = ParsedReply(sent.content + content, (sent.thinking or "") + thinking)
        if not self._api.is_chat:
            return [self._chunk([_choice(index) | {"text": content}])] if content else []
        deltas = [{"role": "assistant", "content": ""}] * is_first
        deltas += [{"reasoning_content": thinking}] * bool(thinking)
        deltas += [{"content": content}] * bool(content)
        return [self._chunk([_choice(index) | {"delta": delta}]) for delta in deltas]

    def last_chunks(self, completions: Sequence[Completion]) -> list[Json]:
        """Returns the chunks that end a stream: the rest of the text, the calls and the usage."""
        chunks = []
        for index, completion in enumerate(completions):
            chunks += self.next_chunks(index, completion.said)
            for number, call in enumerate(_calls(completion)):
                delta = {"tool_calls": [{"index": number, **call}]}
                chunks.append(self._chunk([_choice(index) | {"delta": delta}]))
            nothing: Json = {"delta": {}} if self._api.is_chat else {"text": ""}
            chunks.append(self._chunk([_choice(index, _finish_reason(completion)) | nothing]))
        if self._api.body.stream_options.include_usage:
            chunks.append(self._chunk([]) | {"usage": _usage(completions)})
        return chunks

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._api.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}


def _choice(index: int, finish_reason: str | None = None) -> Json:
    return {"index": index, "finish_reason": finish_reason, "logprobs": None}


def _finish_reason(completion: Completion) -> str:
    if completion.turn.reply.finish == "length":
        return "length"
    return "tool_calls" if completion.said.calls else "stop"


def _reply_message(completion: Completion) -> Json:
    message: Json = dict(completion.message)
    if completion.said.calls:
        message |= {"content": message["content"] or None, "tool_calls": _calls(completion)}
    return message


def _calls(completion: Completion) -> list[MessageCall]:
    calls = completion.message.get("tool_calls", [])
    for call in calls:
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return calls


def _usage(completions: Sequence[Completion]) -> Json:
    prompt = len(completions[0].turn.prompt)
    sampled = sum(len(completion.turn.reply.tokens) for completion in completions)
    computed = sum(completion.turn.reply.prefilled_tokens for completion in completions)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        # The last token of a prompt is computed by the first step of decoding.
        "prompt_tokens_details": {"cached_tokens": max(0, prompt - 1 - computed)},
    }
