"""Thinking that a request turns on or off, and stop tokens that open a tool's result."""

import asyncio
import dataclasses
import functools

import pytest

from slicerl import reply_with_tools
from slicerl.rollout.scripted import ScriptedSampler
from slicerl.types import Ticket
from tests import engines
from tests.chat import families
from tests.chat.families import FAMILIES, GEMMA, TOOLS
from tests.rollout.scripted import PROBLEM, Playing, played_together
from tests.rollout.test_malformed_replies import QUESTION, add, post

ROOMY = {"sampling.max_prompt_tokens": 3000, "sampling.max_new_tokens": 200}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda name: families.make_model(tmp_path_factory.mktemp("m"), FAMILIES[name])
    )


def seen_and_said(model, agent, *replies):
    """The text of an episode's only trace."""
    job = engines.make_job(model, ROOMY | {"env.grader_processes": 0}, len(replies))
    chat = job.chat()
    job = dataclasses.replace(job, stop_ids=chat.stop_ids)
    playing = ScriptedSampler(chat, [replies]).play(
        job, Playing(agent), Ticket("train", 0, 0, PROBLEM)
    )
    (episode,) = asyncio.run(playing)
    (trace,) = episode.traces
    assert episode.reward == 1
    return chat.tokenizer.decode(trace.tokens)


def test_gemma_thinks_again_after_a_result_and_its_text_is_not_repeated(model_of):
    async def agent(problem, policy):
        ask = functools.partial(post, policy, tools=TOOLS, reasoning_effort="high")
        call = await ask(messages=[QUESTION])
        answer = await ask(messages=[QUESTION, call, {"role": "tool", "content": "3"}])
        said = [(one["reasoning_content"], one["content"]) for one in (call, answer)]
        return float(said == [("hm", "Wait."), ("so", "3")])

    call = f"<|channel>thought\nhm<channel|>Wait.{GEMMA}<|tool_response>"
    text = seen_and_said(model_of("gemma4"), agent, call, "so<channel|>3")
    result = 'response:add{value:<|"|>3<|"|>}<tool_response|>'
    assert text.endswith(f"model\n{call}{result}<|channel>thought\nso<channel|>3<turn|>")


@pytest.mark.parametrize("name", ["gemma4", "glm4.5"])
def test_a_result_is_opened_though_the_call_ended_in_another_stop_token(model_of, name):
    async def agent(problem, policy):
        return float(await reply_with_tools(policy, [QUESTION], [add]) == "3")

    family = FAMILIES[name]
    text = seen_and_said(model_of(name), agent, family.call + family.end, "3")
    assert family.call + family.end + family.end_of_call in text


@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize("name", ["glm4.5", "glm4.7", "nemotron3", "gemma4", "deepseek3.1"])
def test_a_forced_call_follows_one_end_of_thinking_at_most(model_of, name, effort):
    async def agent(problem, policy):
        body = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": effort}
        await post(policy, messages=[QUESTION], **body)
        return 1

    reply = seen_and_said(model_of(name), agent, "").partition(QUESTION["content"])[2]
    is_open = (name, effort) == ("gemma4", "high")  # Its prompt leaves the thinking to the model.
    assert reply.count("</think>") + reply.count("<channel|>") == (not is_open)
    if name == "deepseek3.1":
        assert ("<think>" in reply) == (effort == "high")


def test_a_forced_call_of_a_tool_with_no_parameters_begins_none(model_of):
    async def agent(problem, policy):
        tools = [{"type": "function", "function": {"name": "now"}}]
        reply = await post(policy, messages=[QUESTION], tools=tools, tool_choice="required")
        return float(reply["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"})

    text = seen_and_said(model_of("glm4.7"), agent, "</tool_call>")
    assert text.endswith("<tool_call>now</tool_call><|user|>")


def test_the_budget_for_thinking_closes_gemma_s_channel(model_of):
    family = FAMILIES["gemma4_first"]
    replies = []

    async def agent(problem, policy):
        replies.append(await policy.reply([QUESTION]))
        return 1

    def says(request):
        is_first = request.tokens[-1] == families.ids(family, "\n")[0]
        return families.ids(family, "<|channel>thought\n" + "hm" * 9 if is_first else "3<turn|>")

    values = ROOMY | {"sampling.thinking_tokens": 20}
    played_together(model_of("gemma4_first"), [agent], values, says=says)
    assert replies[0].startswith("<|channel>thought\nhm\n")
    assert replies[0].endswith("answer now.\n<channel|>3")
