"""Nothing that the model writes ends a run, and every reply that is trained is shown."""

import asyncio
import dataclasses
import functools
import io
import json
import random
import re
import sys

import aiohttp
import pytest

from slicerl import InputError, reply_with_tools
from slicerl.chat import harmony
from slicerl.chat.tool_calls import ToolCall, read_reply
from slicerl.rollout.apis.transport import MOST_BODY_BYTES
from slicerl.rollout.scripted import ScriptedSampler
from slicerl.types import Ticket
from tests import engines
from tests.chat import families
from tests.chat.families import FAMILIES, JSON, TOOLS, TRL_TEMPLATES
from tests.rollout.scripted import PROBLEM, Playing

QUESTION = {"role": "user", "content": "1 + 2?"}
TURNS = 3
QUICK = ["gptoss", "llama3_1", "mistral_medium_3_5", "olmo3_instruct", "qwen3", "qwen3_5_think"]
QUICK += ["gemma4_v10", "kimi"]
SHIPPED = {path.stem for path in TRL_TEMPLATES.glob("*.jinja") if "training" not in path.stem}
# These are for images, and show no message of plain text. The first prompt is refused.
ALL = sorted(
    SHIPPED - {"idefics2", "idefics3", "llava_next", "smolvlm"} | families.IMITATIONS.keys()
)
DEBRIS = ["<think>", "</think>", "<tool_call>", "</parameter>", "<function= >", "[TOOL_CALLS]"]
DEBRIS += ["<|channel|>final<|message|>", "<|channel|>analysis<|message|>", "<|end|>", "<s>"]
DEBRIS += ['"', "{", "}", "(", "\\ud83d", "NaN", "1e999", "[" * 80 + "]" * 80, "9" * 30, "\0"]
DEBRIS += ['{"name": "", "arguments": {}}', "{{ 1 / 0 }}", "\n", '<|"|>', "<channel|>"]


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    return a + b


@pytest.fixture(scope="module")
def setup_of(tmp_path_factory):
    """The job and the chat for one of TRL's templates, with a token for each byte."""
    folder = tmp_path_factory.mktemp("models")

    @functools.cache
    def make(name):
        known = {family.file: family for family in FAMILIES.values()}
        family = known.get(name) or families.Family(name, "<|im_end|>", "")
        values = {"sampling.max_prompt_tokens": 3000, "sampling.max_new_tokens": 600}
        values["env.grader_processes"] = 0
        job = engines.make_job(families.make_model(folder / name, family), values, TURNS)
        chat = job.chat()
        return dataclasses.replace(job, stop_ids=chat.stop_ids), chat

    return make


def play(setup, agent, *scripts):
    job, chat = setup
    ticket = Ticket("train", 0, 0, PROBLEM)
    return asyncio.run(ScriptedSampler(chat, scripts).play(job, Playing(agent), ticket))


async def post(policy, **body):
    """The first choice's message. A refusal is raised, as clients do."""
    data = io.BytesIO(json.dumps(body).encode())
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{policy.base_url}/chat/completions", data=data) as response,
    ):
        answer = await response.json()
    if "error" in answer:
        raise RuntimeError(answer["error"]["message"])
    return answer["choices"][0]["message"]


async def with_tools(problem, policy):
    await reply_with_tools(policy, [QUESTION], [add])
    return 1


async def with_text(problem, policy):
    messages = [QUESTION]
    for _ in range(TURNS):
        messages += [{"role": "assistant", "content": await policy.reply(messages)}, QUESTION]
    return 1


def over_http(tool_choice, rewrites):
    """An agent that sends each reply back. One that `rewrites` its history continues no trace."""

    async def agent(problem, policy):
        messages = [QUESTION]
        for turn in range(TURNS):
            if rewrites:
                messages[0] = {"role": "user", "content": f"Turn {turn}."}
            reply = await post(policy, messages=messages, tools=TOOLS, tool_choice=tool_choice)
            calls = reply.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": c["id"], "content": "3"} for c in calls]
            messages += [reply, *(results or [QUESTION])]
        return 1

    return agent


def spoiled(call, generator):
    """A call that is whole, doubled, cut off or strewn with debris."""
    text = call * generator.choice([0, 1, 1, 2])
    for _ in range(generator.randrange(3)):
        start = generator.randint(0, len(text))
        end = generator.choice([start, start + 1, len(text)])
        text = text[:start] + generator.choice(DEBRIS) + text[end:]
    return text


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ALL]
)
def test_no_reply_ends_the_run(setup_of, name):
    setup = _, chat = setup_of(name)
    generator = random.Random(name)
    agents = [with_text]
    call = JSON
    if chat.supports_tools and not chat.call_format.syntax.unknown_form:
        agents += [with_tools, over_http("auto", False), over_http("auto", True)]
        agents += [over_http("required", False), over_http("required", True)]
        call = own_call(chat, {"a": 1, "b": 2})
    for agent in agents:
        scripts = [[spoiled(call, generator) for _ in range(TURNS)] for _ in range(4)]
        for episode in play(setup, agent, *scripts):
            assert episode.reward == 1 or episode.hit_a_limit or "chat template" in episode.error
            assert episode.traces


def own_call(chat, arguments):
    """A call of `add` as the template writes it after its prompt, without the end of the turn."""
    form = chat.call_format
    if not form.is_written:
        return f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments})}</tool_call>"
    call = {"id": "abcdefghi", "type": "function", "function": vars(ToolCall("add", arguments))}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    whole = chat.render([QUESTION, message], TOOLS, open_reply=False)
    if form.before_name + "add" not in whole:
        whole = chat.render([QUESTION, message, {"role": "tool", "content": "3"}], TOOLS)
    written = whole[whole.rindex(form.before_name + "add") :]
    return re.split("|".join(map(re.escape, chat.stop_tokens)), written)[0]


@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize(
    ("name", "tool_choice", "reply"),
    [("qwen3_5_think", "required", "a is 1"), ("llama3_1", "auto", JSON + JSON)],
)
def test_an_episode_goes_on_from_calls_that_the_template_refuses(
    setup_of, name, tool_choice, reply, rewrites
):
    (episode,) = play(setup_of(name), over_http(tool_choice, rewrites), [reply] * TURNS)
    assert (episode.reward, len(episode.traces)) == (1, TURNS if rewrites else 1)


def test_a_history_that_cannot_be_shown_costs_its_episode_alone(setup_of):
    spoilt = "<|channel|>analysis<|end|><|channel|>final<|message|><|channel|>final<|message|>"
    bad, good = play(setup_of("gptoss"), with_text, [spoilt], ["3"] * TURNS)
    assert (bad.reward, good.reward) == (None, 1)
    assert "chat template" in bad.error


@pytest.mark.parametrize("fault", ["no content", "endless output"])
def test_an_agent_whose_error_hides_the_refusal_costs_its_episode_alone(setup_of, fault):
    async def agent(problem, policy):
        reply = await post(policy, messages=[QUESTION], tools=TOOLS)
        content = reply["content"] if fault == "no content" else "y" * MOST_BODY_BYTES
        try:
            await post(policy, messages=[{"role": "user", "content": content}])
        except RuntimeError:
            raise ChildProcessError("exit status 1") from None

    (episode,) = play(setup_of("qwen3"), agent, [f"<tool_call>{JSON}</tool_call>"])
    assert episode.hit_a_limit if fault == "endless output" else "not a message" in episode.error


async def trusting(problem, policy):
    reply = await post(policy, messages=[QUESTION], tools=TOOLS)
    function = reply["tool_calls"][0]["function"]
    return 1 / {"add": add}[function["name"]](**json.loads(function["arguments"]))


def test_an_agent_that_trips_over_a_malformed_call_costs_its_episode_alone(setup_of):
    calls = [JSON, JSON[:-3], JSON.replace("add", "sum"), JSON.replace('"b"', '"c"')]
    calls.append(JSON.replace("2", '"two"'))
    good, *bad = play(setup_of("qwen3"), trusting, *([f"<tool_call>{call}"] for call in calls))
    assert good.reward == 1 / 3
    assert all(one.reward is None and "malformed tool call" in one.error for one in bad)
    with pytest.raises(ZeroDivisionError):  # After a sound call, it is the agent's own bug.
        play(setup_of("qwen3"), trusting, [f"<tool_call>{JSON.replace('2', '-1')}"])


def test_fields_that_a_client_adds_to_its_history_leave_it_one_trace(setup_of):
    async def agent(problem, policy):
        reply = await post(policy, messages=[QUESTION | {"cache_control": {}}], tools=TOOLS)
        reply["tool_calls"][0]["function"]["parsed_arguments"] = {}
        result = {"role": "tool", "content": "3"}
        await post(policy, messages=[QUESTION, reply, result], tools=TOOLS)
        return 1

    (episode,) = play(setup_of("qwen3"), agent, [f"<tool_call>{JSON}</tool_call>", "3"])
    assert len(episode.traces) == 1


@pytest.mark.parametrize("agent", [with_tools, over_http("auto", False)])
def test_tools_are_refused_if_the_model_s_calls_would_pass_for_answers(setup_of, agent):
    with pytest.raises(InputError, match="unknown form"):
        play(setup_of("muse_glimmer"), agent, ["3"])


def test_a_bad_conversation_in_which_the_model_had_no_part_ends_the_run(setup_of):
    async def agent(problem, policy):
        await policy.reply([{"role": "narrator", "content": "Hi"}])

    with pytest.raises(InputError, match="narrator"):
        play(setup_of("qwen3"), agent, ["3"])


def test_a_tool_that_exits_or_leaks_a_key_only_fails(setup_of):
    def leave() -> None:
        """Exits."""
        sys.exit("https://me:hunter2@host/")

    async def agent(problem, policy):
        return float(await reply_with_tools(policy, [QUESTION], [leave]) == "3")

    (episode,) = play(setup_of("qwen3"), agent, ['{"name": "leave", "arguments": {}}', "3"])
    result = episode.messages[2]["content"]
    assert (episode.reward, "host" in result, "hunter2" in result) == (1, True, False)


@pytest.mark.parametrize("name", ["olmo3_instruct", "lfm2_2_5_v4", "glm4moe", "glm5_1"])
def test_calls_in_python_s_form_or_in_pairs_of_tags_run(setup_of, name):
    setup = _, chat = setup_of(name)
    (episode,) = play(setup, with_tools, [own_call(chat, {"a": 1, "b": 2}), "So 3."])
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["3"]


@pytest.mark.parametrize("default", [2, None])
@pytest.mark.parametrize("choices", [{"enum": [1, 2]}, {"oneOf": [{"type": "integer"}]}])
def test_harmony_shows_a_default_that_is_not_text(setup_of, choices, default):
    parameters = {"type": "object", "properties": {"a": {**choices, "default": default}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    _, chat = setup_of("gptoss")
    assert f"// default: {json.dumps(default)}," in chat.render([QUESTION], tools)


@pytest.mark.parametrize("thinking", ["a </think> b", "</think></thinking>", "<think>", ""])
@pytest.mark.parametrize("final", ["3", "<think> is a tag"])
def test_tags_in_harmony_s_channels_are_text(setup_of, thinking, final):
    analysis = f"<|channel|>analysis<|message|>{thinking}<|end|><|start|>assistant"
    reply = analysis * bool(thinking) + harmony.FINAL_HEADER + final
    said = read_reply(harmony.as_tagged(reply), TOOLS, setup_of("gptoss")[1].call_format.syntax)
    assert (said.thinking or "", said.content) == (thinking, final)


def replies_shown(episode):
    return [
        [m.get("reasoning_content", "") + m["content"] for m in shown if m["role"] == "assistant"]
        for shown in (*episode.other_transcripts, episode.messages)
    ]


def test_replies_that_an_agent_drops_or_gives_to_another_role_are_shown(setup_of):
    async def drops(problem, policy):
        for _ in range(TURNS):
            await policy.reply([QUESTION])
        return 1

    async def has_two_roles(problem, policy):
        draft = await post(policy, messages=[QUESTION])
        critique = await post(policy, messages=[{"role": "user", "content": draft["content"]}])
        del draft["reasoning_content"]
        await post(policy, messages=[QUESTION, draft, critique | {"role": "user"}])
        return 1

    async def continues(problem, policy):
        text = await policy.reply([QUESTION])
        for _ in range(2):
            text += await policy.reply([QUESTION, {"role": "assistant", "content": text}])
        return 1

    def shown(agent, *script):
        return replies_shown(play(setup_of("qwen3"), agent, script)[0])

    assert shown(drops, "a", "a", "c") == [["a"], ["a"], ["c"]]
    assert shown(has_two_roles, "<think>t</think>a", "b", "c") == [["b"], ["ta", "c"]]
    assert shown(continues, "a", "b", "c") == [["abc"]]
    assert shown(with_text, "a", "b", "c") == [["a", "b", "c"]]
