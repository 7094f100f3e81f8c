"""Python functions as tools: the chat template shows them, and the model's calls are run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.chat.arguments import Schema
from slicerl.chat.tool_calls import BrokenCall, ToolCall, find_calls
from slicerl.envs.graders.calls import GradingTimeout, is_async
from slicerl.envs.protocol import Policy, whole_reply
from slicerl.errors import GradingError, InputError
from slicerl.redaction import without_secrets
from slicerl.types import Message, well_formed

type Tool = Callable[..., Any]


@functools.lru_cache(256)
def tool_schema(tool: Tool) -> Schema:
    """Returns the JSON schema that the chat template shows for a function."""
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

    A tool runs as a grader does. If it fails or hangs, or a call is broken, the model is told so
    and plays on.
    """
    return await _ToolUse(policy, messages, tools).final_reply()


@dataclass(frozen=True)
class _ToolResult:
    """A tool call, and the text that the model gets back for it."""

    id: str
    call: ToolCall | BrokenCall
    text: str

    def message(self) -> Message:
        return {
            "role": "tool",
            "name": self.call.name,
            "tool_call_id": self.id,
            "content": self.text,
        }


@dataclass(frozen=True)
class _ToolTurn:
    """A reply that called tools, and what came of each call."""

    reply: str
    results: list[_ToolResult]

    def as_text(self) -> list[Message]:
        """Returns messages with the reply as written, so that the sampled tokens come back."""
        results = [result.message() for result in self.results]
        return [{"role": "assistant", "content": self.reply}, *results]

    def as_parsed_calls(self) -> list[Message]:
        """Returns messages with the reply as `tool_calls`, for templates that insist on those."""
        calls = []
        for result in self.results:
            if isinstance(result.call, ToolCall):
                calls.append(result.call.in_message(result.id))
        if not calls:
            faults = "\n".join(result.text for result in self.results)
            return [
                {"role": "assistant", "content": self.reply},
                {"role": "user", "content": faults},
            ]
        results = [result.message() for result in self.results]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


class _ToolUse:
    """One conversation with tools."""

    def __init__(self, policy: Policy, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        self._policy = policy
        self._prompt = list(messages)
        self._tools = {tool.__name__: tool for tool in tools}
        self._schemas = [tool_schema(tool) for tool in tools]
        self._syntax = policy.call_syntax
        self._syntax.require_known()
        self._turns: list[_ToolTurn] = []
        self._calls = 0

    async def final_reply(self) -> str:
        while True:
            reply = await self._next_reply()
            calls = find_calls(whole_reply(self._policy, reply), self._schemas, self._syntax)
            if not calls:
                return reply
            self._turns.append(_ToolTurn(reply, [await self._run(call) for call in calls]))

    async def _next_reply(self) -> str:
        try:
            return await self._ask(_ToolTurn.as_text)
        except InputError:
            if not self._turns:
                raise
        # Mistral's templates refuse two assistant turns in a row, unless they are marked as calls.
        # Harmony's refuses a result that follows no such call.
        return await self._ask(_ToolTurn.as_parsed_calls)

    async def _ask(self, write: Callable[[_ToolTurn], list[Message]]) -> str:
        messages = list(self._prompt)
        for turn in self._turns:
            messages += write(turn)
        return await self._policy.reply(messages, self._schemas)

    async def _run(self, call: ToolCall | BrokenCall) -> _ToolResult:
        if isinstance(call, BrokenCall):
            text = f"Error: the tool call was not run, because {call.fault}."
        elif call.name in self._tools:
            text = await _call(self._policy, self._tools[call.name], call.arguments)
        else:
            text = f"Error: no tool {call.name}."
        self._calls += 1
        # Some templates want an id of exactly nine letters and digits.
        return _ToolResult(f"call{self._calls:05d}", call, well_formed(text))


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
    except (Exception, SystemExit) as error:
        return _failure(error)


def _failure(error: BaseException) -> str:
    """Returns what the model is told of an exception. It is stored as the model saw it."""
    return f"Error: {without_secrets(str(error))}"


async def _awaited(tool: Tool, arguments: dict[str, object]) -> str:
    try:
        return str(await tool(**arguments))
    except (Exception, SystemExit) as error:
        return _failure(error)
