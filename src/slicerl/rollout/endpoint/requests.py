"""Turns the body of a request into a question."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic

from slicerl.chat.tool_calls import parse_json
from slicerl.rollout.endpoint import bodies
from slicerl.rollout.endpoint.refusals import Refusal
from slicerl.rollout.questions import Question
from slicerl.types import Message, well_formed

MOST_LEVELS = 64
_REMEDIES = {
    "response_format": "Replies are not constrained. Ask for the format in the prompt.",
    "reasoning_effort": "Set it for the whole run, in model.template_args.",
    "chat_template_kwargs": "Set them for the whole run, in model.template_args.",
    "functions": "Use tools.",
    "content": "Only text is taken.",
}


@dataclass(frozen=True)
class ApiRequest:
    body: bodies.Body
    question: Question

    @property
    def is_chat(self) -> bool:
        return self.question.raw is None


def read_request(data: bytes, headers: Mapping[str, str], *, is_chat: bool) -> ApiRequest:
    fields = _fields(data)
    body: bodies.ChatBody | bodies.CompletionBody
    try:
        body = (bodies.ChatBody if is_chat else bodies.CompletionBody).model_validate(fields)
    except pydantic.ValidationError as error:
        raise _invalid(error) from None
    question = _chat(body, fields) if isinstance(body, bodies.ChatBody) else _completion(body)
    question = dataclasses.replace(
        question,
        max_tokens=question.max_tokens or body.max_tokens,
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        count=body.n,
        is_parsed=True,
        session=headers.get("x-session-id", ""),
        is_retry=headers.get("x-stainless-retry-count", "0") != "0",
    )
    return ApiRequest(body, question)


def _fields(data: bytes) -> dict[str, Any]:
    """A field that is null counts as left out."""
    try:
        fields = parse_json(data.decode())
    except ValueError as error:
        raise Refusal(f"The body cannot be read, because {error}.") from None
    if not isinstance(fields, dict):
        raise Refusal("The body is not a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MOST_LEVELS):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise Refusal(f"The body is nested more than {MOST_LEVELS} levels deep.")
    return {name: value for name, value in fields.items() if value is not None}


def _invalid(error: pydantic.ValidationError) -> Refusal:
    first = error.errors(include_input=False, include_url=False)[0]
    # pydantic also puts in the name of the type that it tried, as list[TextPart].
    path = [str(part)[:80] for part in first["loc"] if "[" not in str(part)]
    param = ".".join(path)
    remedy = next((f" {_REMEDIES[part]}" for part in path if part in _REMEDIES), "")
    if first["type"] == "extra_forbidden":
        message = f"The field {param} is not supported.{remedy}"
        return Refusal(message, param=param, code="unsupported_parameter")
    return Refusal(f"{param}: {first['msg']}.{remedy}", param=param, code="invalid_value")


def _chat(body: bodies.ChatBody, fields: dict[str, Any]) -> Question:
    names = [tool.function.name for tool in body.tools]
    choice = body.tool_choice
    forced = choice.function.name if isinstance(choice, bodies.NamedTool) else None
    if choice == "required" and len(names) == 1:
        forced = names[0]
    must_call = choice not in ("none", "auto")
    if must_call and (not names or (forced and forced not in names)):
        raise Refusal("tool_choice asks for a tool that is not in tools.", param="tool_choice")
    return Question(
        messages=[_message(message) for message in body.messages],
        tools=[_tool(tool) for tool in fields.get("tools", ())] or None,
        may_call=choice != "none",
        must_call=must_call,
        forced_name=forced,
        one_call=not body.parallel_tool_calls,
        max_tokens=body.max_completion_tokens,
    )


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """In the client's order of keys, since templates print it."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "function": function}


def _message(given: bodies.ChatMessage) -> Message:
    """The same for every way in which clients spell one message."""
    message: Message = {"role": "system" if given.role == "developer" else given.role}
    if isinstance(given.content, list):
        message["content"] = [part.model_dump() for part in given.content]
    elif given.content is None and given.role != "assistant":
        raise Refusal(f"A message of the role {given.role} has no content.", param="messages")
    else:
        message["content"] = given.content or ""
    optional = {
        "name": given.name,
        "tool_call_id": given.tool_call_id,
        "reasoning_content": given.reasoning_content or given.reasoning,
        "tool_calls": [_call(call) for call in given.tool_calls or ()],
    }
    return message | {key: value for key, value in optional.items() if value}


def _call(call: bodies.Call) -> Message:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            parsed = parse_json(arguments)
            arguments = parsed if isinstance(parsed, dict) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "call00000", "type": "function", "function": function}


def _completion(body: bodies.CompletionBody) -> Question:
    prompt: Any = body.prompt
    if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise Refusal("Send each prompt in a request of its own.", param="prompt")
        (prompt,) = prompt
    if not prompt:
        raise Refusal("The prompt is empty.", param="prompt")
    shown = well_formed(prompt) if isinstance(prompt, str) else json.dumps(prompt)
    return Question(messages=[{"role": "user", "content": shown}], raw=prompt)
