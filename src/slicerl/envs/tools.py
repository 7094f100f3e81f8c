"""Python functions as tools. The chat template shows them, and a call is JSON in any wrapping."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.envs.graders.calls import GradingTimeout, is_async
from slicerl.envs.protocol import Policy
from slicerl.errors import GradingError, InputError
from slicerl.types import Message

type Tool = Callable[..., Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, object]


@functools.lru_cache(256)
def tool_schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        name = getattr(tool, "__name__", tool)
        raise InputError(
            f"The tool {name} cannot be described to the model: {error}",
            "Give it type hints, and a docstring with an `Args:` section that names each argument.",
        ) from error


async def reply_with_tools(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Tool]
) -> str:
    """Lets the model call tools until it gives a reply with no call in it, and returns that.

    A tool runs as a grader does. If it fails or hangs, the model is told so and plays on.
    """
    by_name = {tool.__name__: tool for tool in tools}
    schemas = [tool_schema(tool) for tool in tools]
    messages = list(messages)
    while True:
        reply = await policy.reply(messages, schemas)
        calls = list(find_calls(reply))
        if not calls:
            return reply
        # As text, not as a parsed call, so that the template gives back the sampled tokens.
        messages.append({"role": "assistant", "content": reply})
        for call in calls:
            if call.name in by_name:
                result = await _call(policy, by_name[call.name], call.arguments)
            else:
                result = f"Error: no tool {call.name}."
            messages.append({"role": "tool", "name": call.name, "content": result})


def find_calls(reply: str) -> Iterator[ToolCall]:
    """Each JSON object with a `name` and `arguments` or `parameters`, after any thinking."""
    for value in _json_objects(reply.rpartition("</think>")[2]):
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(name, str) and isinstance(arguments, dict):
            yield ToolCall(name, arguments)


def _json_objects(text: str) -> Iterator[dict[str, object]]:
    decoder = json.JSONDecoder()
    start = text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield value
        start = text.find("{", end)


async def _call(policy: Policy, tool: Tool, arguments: dict[str, object]) -> str:
    try:
        return await policy.run(_awaited if is_async(tool) else _called, tool, arguments)
    except GradingTimeout:
        return "Error: the tool did not answer in time."
    except GradingError:
        return "Error: the tool crashed."


def _called(tool: Tool, arguments: dict[str, object]) -> str:
    try:
        return str(tool(**arguments))
    except Exception as error:
        return f"Error: {error}"


async def _awaited(tool: Tool, arguments: dict[str, object]) -> str:
    try:
        return str(await tool(**arguments))
    except Exception as error:
        return f"Error: {error}"
