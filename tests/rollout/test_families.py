"""Each family's tool calls under its real template, through both fronts of the recorder."""

import functools
import json
import random

import pytest
from openai import AsyncOpenAI

from slicerl import reply_with_tools
from slicerl.chat import harmony
from slicerl.chat.demonstration import DemonstrationEncoder
from slicerl.chat.tool_calls import ToolCall, read_reply, read_unfinished
from tests import engines
from tests.chat import families
from tests.chat.families import FAMILIES, TOOLS
from tests.rollout.scripted import played_together

QUESTION = {"role": "user", "content": "1 + 2?"}
ROOMY = {"sampling.max_prompt_tokens": 3000, "sampling.max_new_tokens": 200}
each_family = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "granite")) for name in FAMILIES],
)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda name: families.make_model(tmp_path_factory.mktemp("m"), FAMILIES[name])
    )


@pytest.fixture(scope="module")
def chat_of(model_of):
    return functools.cache(lambda name: engines.make_job(model_of(name)).chat())


def play_out(model, play, replies):
    """The model gives `replies` in their order."""
    order = {}

    def says(request):
        return replies[order.setdefault(request.tokens, len(order))]

    (episode,), requests = played_together(model, [play], ROOMY, turns=len(replies), says=says)
    return episode, requests


def calling_twice(family):
    call = families.ids(family, family.call + (family.end_of_call or family.end))
    return [call, call, families.ids(family, family.answer + family.end)]


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"granite"}))
@pytest.mark.parametrize("text", ["plain", 'a "b" \\ {c}\nd é <e>', "007"])
def test_calls_that_the_template_renders_are_read_back(chat_of, name, text):
    chat = chat_of(name)
    types = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
    declared = {key: {"type": kind, "description": key} for key, kind in types.items()}
    function = {"name": "f", "description": "F.", "parameters": {"properties": declared}}
    tools = [{"type": "function", "function": function}]
    calls = [ToolCall("f", {"text": text, "count": n, "flag": True, "items": [1]}) for n in (1, 2)]
    calls = calls[: 1 if name in ("llama3", "harmony") else 2]
    written = [{"id": "abcdefghi", "type": "function", "function": vars(call)} for call in calls]
    message = {"role": "assistant", "content": "", "tool_calls": written}

    (example,) = DemonstrationEncoder(chat).encode_conversation([QUESTION, message], tools)
    reply = chat.opened_thinking([QUESTION], tools) + chat.decode(example.tokens[example.trained])
    reply = harmony.as_tagged(reply) if name == "harmony" else reply
    said = read_reply(reply, tools, chat.call_format.syntax)
    assert (said.calls, said.content, said.broken_calls) == (tuple(calls), "", 0)


@each_family
def test_an_agent_that_respells_the_calls_and_drops_the_thinking_extends_one_trace(model_of, name):
    family = FAMILIES[name]
    seen = []

    async def play(problem, policy):
        client = AsyncOpenAI(base_url=policy.base_url, api_key="any")
        messages = [QUESTION]
        while True:
            response = await client.chat.completions.create(
                model="", messages=messages, tools=TOOLS
            )
            seen.append(response)
            message = response.choices[0].message
            if not message.tool_calls:
                return float(message.content == "3")
            (call,) = message.tool_calls
            arguments = json.loads(call.function.arguments)
            function = {"name": "add", "arguments": json.dumps(arguments, indent=1, sort_keys=True)}
            again = {"id": call.id, "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [again]})
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": str(add(**arguments))}
            )

    replies = calling_twice(family)
    episode, requests = play_out(model_of(name), play, replies)
    assert [one.choices[0].finish_reason for one in seen] == ["tool_calls", "tool_calls", "stop"]
    first = seen[0].choices[0].message
    assert (first.content, getattr(first, "reasoning_content", None)) == (None, family.thinking)
    (trace,) = episode.traces
    assert trace.tokens[trace.sampled].tolist() == [token for one in replies for token in one]
    assert (episode.reward, episode.metrics) == (1, {"broken_calls": 0})
    assert episode.prefilled_tokens == (~trace.sampled).sum() - 1
    cached = seen[1].usage.prompt_tokens_details.cached_tokens
    assert cached == len(requests[0].tokens) + len(replies[0]) - 1

    # After the sampled call come the very tokens that the template has after its own.
    chat = engines.make_job(model_of(name)).chat()
    history = [chat.call_format.for_template(message) for message in episode.messages[:3]]
    added = list(requests[1].tokens[len(requests[0].tokens) + len(replies[0]) - 1 :])
    assert chat.encode(history, TOOLS)[-len(added) :] == added


@each_family
def test_reply_with_tools_runs_the_same_calls(model_of, name):
    async def play(problem, policy):
        return float((await reply_with_tools(policy, [QUESTION], [add])).endswith("3"))

    episode, _ = play_out(model_of(name), play, calling_twice(FAMILIES[name]))
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["3", "3"]
    assert episode.reward == 1
    assert len(episode.traces) == 1
    if name == "harmony":
        assert episode.messages[-1]["content"] == "<think>so</think>3"


@each_family
def test_a_forced_call_is_begun_in_the_prompt_and_only_its_rest_is_trained(model_of, name):
    family = FAMILIES[name]
    pair = "a</arg_key><arg_value>1</arg_value></tool_call>"
    rest = {
        **dict.fromkeys(("qwen3.5", "nemotron3"), "<parameter=a>1</parameter></function>"),
        **dict.fromkeys(("mistral", "harmony", "deepseek", "deepseek3.1"), '{"a": 1}'),
        **dict.fromkeys(("gemma4", "gemma4_first"), "a:1}<tool_call|>"),
        "kimi": '0<|tool_call_argument_begin|>{"a": 1}',
        "glm4.5": f"<arg_key>{pair}",
        "glm4.7": pair,
        "minimax": '<parameter name="a">1</parameter></invoke>',
    }.get(name, ' {"a": 1}}')
    replies = [families.ids(family, rest + (family.end_of_call or family.end))]
    replies.append(families.ids(family, family.answer + family.end))

    async def play(problem, policy):
        create = AsyncOpenAI(base_url=policy.base_url, api_key="any").chat.completions.create
        first = await create(model="", messages=[QUESTION], tools=TOOLS, tool_choice="required")
        message = first.choices[0].message
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "1"}
        await create(model="", messages=[QUESTION, message, result], tools=TOOLS)
        return float((call.function.name, call.function.arguments) == ("add", '{"a": 1}'))

    episode, _ = play_out(model_of(name), play, replies)
    (trace,) = episode.traces
    assert trace.tokens[trace.sampled].tolist() == replies[0] + replies[1]
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("name", "foreign"),
    [
        ("qwen2.5", families.JSON),
        ("qwen2.5", families.XML),
        ("qwen3.5", f"<tool_call>{families.JSON}</tool_call>"),
        ("mistral", f"<tool_call>{families.JSON}</tool_call>"),
        ("llama3", FAMILIES["mistral"].call),
        ("minimax", f"<tool_call>{families.XML}</tool_call>"),
        ("gemma4", f"<tool_call>{families.JSON}</tool_call>"),
        ("qwen3", families.GEMMA),
    ],
)
def test_a_call_in_another_family_s_form_is_text(chat_of, name, foreign):
    said = read_reply(foreign, TOOLS, chat_of(name).call_format.syntax)
    assert (said.calls, said.content) == ((), foreign)


@pytest.mark.parametrize("name", ["qwen3", "harmony"])
def test_a_template_that_drops_thinking_after_a_new_question_begins_a_new_trace(model_of, name):
    family = FAMILIES[name]

    async def play(problem, policy):
        said = await policy.reply([QUESTION])
        await policy.reply([QUESTION, {"role": "assistant", "content": said}, QUESTION])
        return 1

    episode, requests = play_out(model_of(name), play, calling_twice(family)[2:] * 2)
    assert len(episode.traces) == 2
    assert "so" not in families.make_tokenizer(family.end).decode(requests[1].tokens).split("?")[1]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3.5", "llama3", "mistral", "gemma4_first", "kimi", "minimax", "deepseek"]
)
def test_what_is_streamed_is_always_a_start_of_the_whole(chat_of, name):
    syntax = chat_of(name).call_format.syntax
    pieces = ["<think>", "</think>", " ", "\n", "a < b", "{x}", "[1]", "word " * 9, "{", "<"]
    pieces += [FAMILIES[name].call, families.JSON]
    generator = random.Random(0)
    for _ in range(30):
        text = "".join(generator.choices(pieces, k=6))
        whole = read_reply(text, TOOLS, syntax)
        for length in range(len(text)):
            part = read_unfinished(text[:length], TOOLS, syntax, ())
            assert whole.content.startswith(part.content), text
            assert (whole.thinking or "").startswith(part.thinking or ""), text
