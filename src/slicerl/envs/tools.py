"""Python functions as tools. The model's own chat template shows them, and calls are read as JSON in any wrapping."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slicerl.envs.graders.calls import GradingTimeout, is_async
from slicerl.envs.protocol import Policy
from slicerl.errors import GradingError, InputError
from slicerl.types import Message

type Tool = Callable[..., Any]


@functools.lru_cache(256)
def tool_schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise InputError(
            f"The tool {getattr(tool, '__name__', tool)} cannot be described to the model: {error}",
            "Give it type hints, and a docstring with an `Args:` section that names each argument.",
        ) from error


async def reply_with_tools(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Tool]
) -> str:
    """Lets the model call tools until it gives a reply with no call in it, and returns that reply.

    A tool runs as a grader does. If it fails or hangs, the model is told so and the episode goes on.
    """
    by_name = {tool.__name__: tool for tool in tools}
    schemas = [tool_schema(tool) for tool in tools]
    messages = list(messages)
    while True:
        reply = await policy.reply(messages, schemas)
        calls = list(find_calls(reply))
        if not calls:
            return reply
        # The reply stays text, not a parsed call, so that the template gives back the very tokens that were sampled.
        messages.append({"role": "assistant", "content": reply})
        for name, arguments in calls:
            result = (
                await _call(policy, by_name[name], arguments)
                if name in by_name
                else f"Error: no tool {name}."
            )
            messages.append({"role": "tool", "name": name, "content": result})


def find_calls(reply: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each JSON object with a `name` and `arguments` or `parameters`, outside the model's thinking."""
    text, decoder = reply.rpartition("</think>")[2], json.JSONDecoder()
    start = text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            value, end = {}, start + 1
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(value.get("name"), str) and isinstance(arguments, dict):
            yield value["name"], arguments
        start = text.find("{", end)


async def _call(policy: Policy, tool: Tool, arguments: dict[str, Any]) -> str:
    try:
        return await policy.run(_awaited if is_async(tool) else _called, tool, arguments)
    except GradingTimeout:
        return "Error: the tool did not answer in time."
    except GradingError:
        return "Error: the tool crashed."


def _called(tool: Tool, arguments: dict[str, Any]) -> str:
    try:
        return str(tool(**arguments))
    except Exception as error:
        return f"Error: {error}"


async def _awaited(tool: Tool, arguments: dict[str, Any]) -> str:
    try:
        return str(await tool(**arguments))
    except Exception as error:
        return f"Error: {error}"
