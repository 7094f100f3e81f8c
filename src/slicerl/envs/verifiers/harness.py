"""The plain loop of replies and tool calls, as a harness of verifiers that runs in this process.

Its own chat harness installs packages when it first runs, and starts a process for each turn.
"""

import contextlib
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult

from slicerl.envs.verifiers.runtime import SandboxRuntime
from slicerl.types import Message

__all__ = ["ChatHarness"]

_LIMITS = ("context_length_exceeded", "turn_limit_exceeded")


def _is_limit(text: str) -> bool:
    return any(code in text for code in _LIMITS)


# A limit is counted in the metrics, and verifiers would also warn of each as a failed call.
logging.getLogger("verifiers.v1.interception.server").addFilter(
    lambda record: not _is_limit(record.getMessage())
)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Asks for replies and runs their tool calls, until a reply has none."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> ProgramResult:
        """Plays the conversation. A limit of the run is no failure, so the task still scores it."""
        messages = _messages(*self.resolve_prompt(data))
        timeout = self.config.tool_timeout
        if isinstance(runtime, SandboxRuntime):
            mcp_urls = {name: await runtime.url_for_worker(mcp_urls[name]) for name in mcp_urls}
        specs = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        headers = {"Authorization": f"Bearer {secret}"}
        async with contextlib.AsyncExitStack() as stack:
            tools, owners, servers = await connect_mcp({"mcpServers": specs}, stack)
            session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())
            await stack.enter_async_context(session)

            async def call(name: str, arguments: dict[str, Any]) -> object:
                if name not in owners:
                    return f"Error: no tool {name}."
                return await call_mcp(servers, owners, name, arguments)

            while True:
                body = {"model": ctx.model, "messages": messages, "tools": tools or None}
                async with session.post(f"{endpoint}/chat/completions", json=body) as response:
                    text = await response.text()
                if not response.ok:
                    return ProgramResult(exit_code=int(not _is_limit(text)), stdout="", stderr=text)
                reply = json.loads(text)["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                messages += [reply, *[await _result(one, call) for one in reply["tool_calls"]]]


def _messages(system: str | None, prompt: Any) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    if isinstance(prompt, str):
        return [*messages, {"role": "user", "content": prompt}]
    return messages + [message_to_wire(message) for message in prompt or ()]


async def _result(
    wanted: dict[str, Any], call: Callable[[str, dict[str, Any]], Awaitable[Any]]
) -> Message:
    name = wanted["function"]["name"]
    content = await call(name, json.loads(wanted["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": wanted["id"], "name": name, "content": content}
