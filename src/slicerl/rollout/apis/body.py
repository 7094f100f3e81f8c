"""What the bodies of all protocols have in common, and how one becomes a `CompletionRequest`.

A body may have only the fields that its class declares, so that none is ignored in silence.
"""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, FailFast, Field

from slicerl.chat.arguments import Schema
from slicerl.chat.template import ChatTemplate
from slicerl.rollout.apis.transport import ApiError, read_json
from slicerl.rollout.completions import CompletionRequest

type Json = dict[str, Any]
type Items[Item] = Annotated[list[Item], FailFast()]
"""A list of which only the first fault is reported, since each report takes a kilobyte."""
type Count = Annotated[int, Field(ge=1)]
type Word = Annotated[str, Field(min_length=1, max_length=200)]
type Stop = Annotated[str, Field(min_length=1, max_length=256)]
type Stops = Annotated[list[Stop], Field(max_length=16, fail_fast=True)]

NEUTRAL: dict[str, object] = {
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}
"""The sampling fields that the sampler lacks, each with the value that asks for nothing."""
_ONLY_SAMPLED = "Only the sampled token's log-prob is known."
_ONLY_TEXT = "Only text, thinking and calls of functions are supported."
_REMEDIES = {
    "functions": "Use tools.",
    "conversation": "Use previous_response_id.",
    "logprobs": _ONLY_SAMPLED,
    "top_logprobs": _ONLY_SAMPLED,
    "modalities": _ONLY_TEXT,
}
_FOR_SERVERS = (
    "type",
    "strict",
    "cache_control",
    "defer_loading",
    "allowed_callers",
    "eager_input_streaming",
)
"""The fields of a tool that speak to the server, and not to the model."""


class BodyPart(BaseModel):
    """A part of a body. It may have other fields, since clients send back what they got."""

    model_config = ConfigDict(strict=True)


class Named(BodyPart):
    name: Word


class Function(Named):
    """A tool on offer."""

    model_config = ConfigDict(extra="allow")

    description: str | None = None
    parameters: Schema | None = None

    def as_tool(self) -> Schema:
        """Returns the tool in one spelling for all protocols, since templates print it."""
        fields = {name: value for name, value in self if name not in _FOR_SERVERS}
        return {"type": "function", "function": fields}


class OutputFormat(BodyPart):
    """The form that a reply should have."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    description: str | None = None
    shape: Schema | None = Field(default=None, alias="schema")

    def as_schema(self) -> Schema | None:
        """Returns the JSON schema: {} for any object, and None for plain text."""
        if self.type == "text":
            return None
        return ({"description": self.description} if self.description else {}) | (self.shape or {})


class SamplingFields(BaseModel):
    """The fields that would change the distribution that tokens are drawn from."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    seed: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None


class Body(SamplingFields):
    """The fields that all protocols take."""

    model: str = ""
    stream: bool = False
    chat_template_kwargs: Json = Field(default={}, max_length=64)
    # These change no reply.
    metadata: Any = None
    service_tier: Any = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Parses and checks the body of a request, or raises ApiError."""
        fields = read_json(data)
        known = cls.model_fields
        if (unknown := next((name[:80] for name in fields if name not in known), None)) is not None:
            message = f"The field {unknown} is not supported. {_REMEDIES.get(unknown, '')}"
            raise ApiError(message.rstrip(), param=unknown, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise _invalid(error) from None

    def hints(self) -> Json:
        """Returns what the body asks for beyond sampling, by the names that templates use."""
        return {}

    def template_variables(self, template: ChatTemplate) -> tuple[Json, Json]:
        """Returns the variables that honour the body's wishes, and the wishes that are not met.

        Clients send hints unasked, so `model.template_args` outranks those.
        """
        hints = {name: value for name, value in self.hints().items() if value is not None}
        switch = template.thinking_switch
        if "enable_thinking" in hints:
            hints[switch] = hints.pop("enable_thinking")
        variables = {name: value for name, value in hints.items() if template.takes(name, value)}
        unmet = {name: value for name, value in hints.items() if name not in variables}
        if (effort := hints.get("reasoning_effort")) and switch not in hints:
            thinks = effort != "none"
            if template.takes(switch, thinks):
                variables[switch] = thinks
                if not thinks:
                    unmet.pop("reasoning_effort", None)
        given = self.chat_template_kwargs
        variables |= {name: value for name, value in given.items() if template.reads(name)}
        if unread := [name for name in given if name not in variables]:
            unmet["chat_template_kwargs"] = unread
        return variables, unmet


class OpenAIBody(Body):
    """The fields that OpenAI's protocols take besides."""

    top_logprobs: Literal[0] = 0
    # These change no reply.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None


def conversation_request(
    messages: list[Any],
    functions: list[Function],
    choice: Literal["none", "auto", "required"] | Named,
    output: OutputFormat | None,
    **more: Any,
) -> CompletionRequest:
    """Returns the request for a conversation. `more` are its other fields."""
    names = [function.name for function in functions]
    forced = choice.name if isinstance(choice, Named) else None
    if choice == "required" and len(names) == 1:
        forced = names[0]
    must_call = choice not in ("none", "auto")
    if must_call and (not names or (forced and forced not in names)):
        raise ApiError("tool_choice asks for a tool that is not in tools.", param="tool_choice")
    return CompletionRequest(
        messages=messages,
        tools=[function.as_tool() for function in functions] or None,
        may_call=choice != "none",
        must_call=must_call,
        forced_name=forced,
        json_schema=output.as_schema() if output else None,
        **more,
    )


def _invalid(error: pydantic.ValidationError) -> ApiError:
    # Of a union's faults, the deepest is in the alternative that was meant.
    faults = error.errors(include_input=False, include_url=False)
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    # pydantic also puts in the name of the type that it tried, as list[int] or _NamedTool.
    path = [part for part in map(str, fault["loc"]) if re.fullmatch(r"[a-z0-9_]+", part)]
    param = ".".join(path)
    cause, remedy = fault["msg"], _REMEDIES.get(path[0], "")
    if fault["type"] == "union_tag_invalid":
        cause, remedy = f"The type {fault['ctx']['tag']!r:.80} is not supported", _ONLY_TEXT
    elif path[0] == "tools" and path[2:] == ["type"]:
        remedy = _ONLY_TEXT
    return ApiError(f"{param}: {cause}. {remedy}".rstrip(), param=param, code="invalid_value")
