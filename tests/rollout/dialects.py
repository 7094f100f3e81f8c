"""The three APIs behind one interface, each through its makers' client.

The clients check every response and event against their own schemas.
"""

import contextlib
import functools
import json
from typing import NamedTuple

import anthropic
import openai

from tests.chat.families import TOOLS

ADD = TOOLS[0]["function"]
SYSTEM = "Be brief."
QUESTION = {"role": "user", "content": "1 + 2?"}


class Said(NamedTuple):
    thinking: str | None
    text: str
    calls: list[tuple[str, dict]]
    prompt_tokens: int
    sampled_tokens: int


@contextlib.asynccontextmanager
async def clients(url, api_key="any"):
    """Yields an OpenAI client and an Anthropic one."""
    options = {"api_key": api_key, "max_retries": 0, "_strict_response_validation": True}
    async with (
        openai.DefaultAsyncHttpxClient(verify=False) as one,  # Certificates take long to load.
        anthropic.DefaultAsyncHttpxClient(verify=False) as other,
    ):
        yield (
            openai.AsyncOpenAI(base_url=url, http_client=one, **options),
            anthropic.AsyncAnthropic(
                base_url=url.removesuffix("/v1"), http_client=other, **options
            ),
        )


async def chat_round(client, _, stream):
    """Asks, answers the call and asks again. Returns what was said both times."""
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    tools = [{"type": "function", "function": {"strict": False, **ADD}}]
    said = []
    for _ in range(2):
        asked = {"model": "any", "messages": messages, "tools": tools}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"stream": True, "stream_options": {"include_usage": True}}
            async for chunk in await client.chat.completions.create(**asked, **usage):
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        else:
            response = await client.chat.completions.create(**asked)
        reply, usage = response.choices[0].message, response.usage
        calls = reply.tool_calls or []
        said.append(
            Said(
                getattr(reply, "reasoning_content", None),
                reply.content or "",
                [(call.function.name, json.loads(call.function.arguments)) for call in calls],
                usage.prompt_tokens,
                usage.completion_tokens,
            )
        )
        messages += [
            reply,
            *({"role": "tool", "tool_call_id": c.id, "content": "3"} for c in calls),
        ]
    return said


async def responses_round(client, _, stream, is_chained=False):
    tools = [{"parameters": ADD["parameters"], "strict": None, "type": "function", **ADD}]
    asked = {"model": "any", "instructions": SYSTEM, "tools": tools, "input": [QUESTION]}
    said = []
    for _ in range(2):
        counted = await client.responses.input_tokens.count(**asked)
        if stream:
            async with client.responses.stream(**asked) as events:
                response = await events.get_final_response()
        else:
            response = await client.responses.create(**asked)
        assert counted.input_tokens == response.usage.input_tokens
        thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
        calls = [item for item in response.output if item.type == "function_call"]
        said.append(
            Said(
                "".join(thoughts) or None,
                response.output_text,
                [(call.name, json.loads(call.arguments)) for call in calls],
                response.usage.input_tokens,
                response.usage.output_tokens,
            )
        )
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
            for call in calls
        ]
        if is_chained:
            asked |= {"previous_response_id": response.id, "input": results}
        else:
            asked["input"] += [*response.output, *results]
    return said


async def messages_round(_, client, stream):
    cached = {"cache_control": {"type": "ephemeral"}}
    tool = {"input_schema": ADD["parameters"], "name": "add", "description": "Adds.", **cached}
    system = [{"type": "text", "text": SYSTEM, **cached}]
    asked = {"model": "any", "system": system, "tools": [tool], "messages": [QUESTION]}
    said = []
    for _ in range(2):
        counted = await client.messages.count_tokens(**asked)
        if stream:
            async with client.messages.stream(max_tokens=999, **asked) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(max_tokens=999, **asked)
        assert counted.input_tokens == reply.usage.input_tokens
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        said.append(
            Said(
                "".join(getattr(block, "thinking", "") for block in reply.content) or None,
                "".join(getattr(block, "text", "") for block in reply.content),
                [(call.name, call.input) for call in calls],
                reply.usage.input_tokens,
                reply.usage.output_tokens,
            )
        )
        results = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": [{"type": "text", "text": "3"}],
            }
            for call in calls
        ]
        asked["messages"] += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    return said


ROUNDS = (
    chat_round,
    responses_round,
    functools.partial(responses_round, is_chained=True),
    messages_round,
)
