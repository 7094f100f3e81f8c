"""An episode's endpoint, with real clients and a scripted sampler."""

import asyncio
import contextlib
import io
import json
import sys
import urllib.request

import aiohttp
import openai
import pytest

from slicerl import InputError
from slicerl.concurrency import in_background
from slicerl.rollout.apis.transport import MOST_BODY_BYTES
from slicerl.types import Ticket
from tests import tiny
from tests.chat import families
from tests.rollout.scripted import OK, PROBLEM, Playing, played_group, played_together

HI = [{"role": "user", "content": "hi"}]
QWEN = families.FAMILIES["qwen3"]


def played(model, agent, values=None, **options):
    """The episode of `agent(client)`, what it returned, and the requests that it made."""
    returned = []

    async def play(problem, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            returned.append(await agent(client))
        return 1

    (episode,), requests = played_together(model, [play], values, **options)
    return episode, returned[0] if returned else None, requests


async def ask(client, messages=HI, **more):
    return await client.chat.completions.create(model="any", messages=messages, **more)


def going_on(response, question="go", choice=0):
    return [*HI, response.choices[choice].message, {"role": "user", "content": question}]


def sampled(episode):
    return [trace.tokens[trace.sampled].tolist() for trace in episode.traces]


def in_turn(*texts):
    """Each new request gets the next text."""
    order = {}
    return lambda request: [
        *tiny.ids(texts[order.setdefault(request.params.seed, len(order))]),
        tiny.END,
    ]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return families.make_model(tmp_path_factory.mktemp("qwen"), QWEN)


def test_a_request_is_sampled_and_recorded_as_policy_reply_is(model):
    async def direct(problem, policy):
        await policy.reply(HI)
        return 1

    (expected,), asked = played_together(model, [direct])
    episode, response, requests = played(model, ask)
    assert requests == asked
    for part in ("tokens", "sampled", "logprobs", "versions"):
        assert (
            getattr(episode.traces[0], part).tolist() == getattr(expected.traces[0], part).tolist()
        )
    assert episode.messages == expected.messages
    (choice,) = response.choices
    assert (choice.message.content, choice.finish_reason) == ("ok", "stop")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (7, 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "text", "finish", "tokens"),
    [
        ({"max_tokens": 4}, "ab #", "length", 4),
        ({"max_completion_tokens": 2}, "ab", "length", 2),
        ({"stop": "##"}, "ab ", "stop", 5),
        ({"stop": ["x", "#c"]}, "ab #", "stop", 6),
        ({"max_tokens": 10**9}, "ab ##cd", "stop", 8),
    ],
)
def test_limits_and_stops(model, stream, asked, text, finish, tokens):
    async def agent(client):
        if not stream:
            return await ask(client, **asked)
        chunks = await ask(client, stream=True, stream_options={"include_usage": True}, **asked)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in chunks:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    episode, response, _ = played(model, agent, says=in_turn("ab ##cd"))
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (
        text,
        finish,
    )
    assert response.usage.completion_tokens == episode.sampled_tokens == tokens
    assert episode.finish == finish


def test_a_stream_brings_thinking_and_text_as_they_are_sampled_and_then_the_calls(qwen):
    says = f"<think>a é b</think>Let me add. <tool_call>{families.JSON}</tool_call>{QWEN.end}"

    async def agent(client):
        stream = await ask(client, stream=True, tools=families.TOOLS)
        return [chunk.choices[0] async for chunk in stream]

    values = {"sampling.max_prompt_tokens": 900, "sampling.max_new_tokens": 200}
    says = says.replace("a é b", "a é b" * 9).replace("add. ", "add, " * 9)
    _, chunks, _ = played(qwen, agent, values, says=families.ids(QWEN, says))
    thinking = [getattr(chunk.delta, "reasoning_content", "") for chunk in chunks]
    content = [chunk.delta.content or "" for chunk in chunks]
    assert "".join(thinking) == "a é b" * 9
    assert "".join(content) == "Let me " + ("add, " * 9).rstrip()
    assert min(len(list(filter(None, parts))) for parts in (thinking, content)) > 5
    assert json.loads(chunks[-2].delta.tool_calls[0].function.arguments) == {"a": 1, "b": 2}
    assert chunks[-1].finish_reason == "tool_calls"


def test_choices_and_overlapping_requests_and_sub_agents_are_traces_and_none_is_trained_twice(
    model,
):
    async def agent(client):
        first = await ask(client, n=2)
        await ask(client, [{"role": "user", "content": "aside"}])
        await asyncio.gather(*(ask(client, going_on(first, text, 1)) for text in "xy"))

    episode, _, _ = played(model, agent, turns=4, says=in_turn("a", "b", "c", "d", "d"))
    a, b, c, d = ([*tiny.ids(text), tiny.END] for text in "abcd")
    assert sampled(episode) == [a, b + d, c, d]


def test_an_edited_reply_or_other_tools_begin_a_new_trace(model):
    async def agent(client):
        first = await ask(client)
        await ask(client, [*HI, {"role": "assistant", "content": "no"}, *HI])
        await ask(client, going_on(first), tools=families.TOOLS)

    episode, _, requests = played(model, agent, turns=3)
    assert sampled(episode) == [OK] * 3
    assert requests[2].tokens[1] == tiny.TOOL


@pytest.mark.parametrize("retries", [0, 1])
def test_a_request_that_timed_out_is_cancelled_and_costs_no_turn(model, retries):
    async def agent(client):
        await client.models.list()
        with contextlib.suppress(openai.APITimeoutError):
            return await ask(client.with_options(timeout=0.4, max_retries=retries))
        return await ask(client)

    values = {"sampling.max_new_tokens": 300 * 9}
    episode, response, requests = played(model, agent, values, says=in_turn("z" * 2700, "ok"))
    assert (response.choices[0].message.content, len(requests)) == ("ok", 2)
    assert sampled(episode) == [OK]


@pytest.mark.parametrize("headers", [{}, {"x-stainless-retry-count": "1"}])
def test_a_reply_that_was_sent_and_asked_for_again_is_not_trained(model, headers):
    async def agent(client):
        await ask(client)
        await ask(client, going_on(await ask(client, extra_headers=headers)))

    episode, _, _ = played(model, agent, turns=2, says=in_turn("lost", "ok", "ok"))
    assert sampled(episode) == [OK + OK]


def test_equal_requests_whose_replies_are_all_used_are_all_trained(model):
    async def agent(client):
        first, second = await ask(client), await ask(client)
        await ask(client, going_on(second))
        await ask(client, going_on(first))

    episode, _, _ = played(model, agent, turns=4, says=in_turn("a", "b", "c", "d"))
    assert [len(tokens) for tokens in sampled(episode)] == [4, 4]


def test_the_run_s_sampling_holds_whatever_is_asked_with_one_warning(model, caplog):
    async def agent(client):
        await ask(client, top_p=1, frequency_penalty=0)
        for _ in range(2):
            await ask(client, temperature=0, top_p=0.5, extra_body={"top_k": 3})

    _, _, requests = played(model, agent, {"sampling.temperature": 0.7}, turns=3)
    assert {(r.params.temperature, r.params.top_p, r.params.top_k) for r in requests} == {
        (0.7, 1, None)
    }
    (warning,) = [record.getMessage() for record in caplog.records]
    assert "temperature=0.0, top_p=0.5, top_k=3" in warning


def test_completions_continue_their_ids_and_models_are_listed(model):
    async def agent(client):
        first = await client.completions.create(model="", prompt="a:")
        prompt = f"a:{first.choices[0].text} b:"
        chunks = await client.completions.create(model="", prompt=prompt, stream=True)
        text = "".join([chunk.choices[0].text async for chunk in chunks])
        await client.completions.create(model="", prompt=[9, 10])
        return text, [listed.id async for listed in client.models.list()]

    episode, returned, _ = played(model, agent, turns=3)
    assert returned == ("ok", [model])
    assert [trace.tokens.tolist() for trace in episode.traces] == [
        [tiny.BOS, *tiny.ids("a:"), *OK],
        [tiny.BOS, *tiny.ids("a:ok b:"), *OK],
        [9, 10, *OK],
    ]


def test_bad_requests_are_refused_and_the_episode_goes_on(model):
    def chat(**fields):
        return json.dumps({"messages": HI} | fields).encode()

    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    cases = [
        (b"{", 400, "JSON"),
        (b"\xff", 400, "cannot be read"),
        (b"[]", 400, "not a JSON object"),
        (b"[" * 100_000, 400, "too deeply"),
        (chat(metadata=json.loads("[" * 70 + "]" * 70)), 400, "64 levels"),
        (chat(messages=[]), 400, "messages"),
        (chat(messages=[{"role": "user"}]), 400, "not a message"),
        (chat(messages=image), 400, "is not text"),
        (chat(max_tokens=0), 400, "max_tokens"),
        (chat(n=129), 400, "128"),
        (chat(stop=""), 400, "stop"),
        (chat(temperature=float("nan")), 400, "temperature"),
        (chat(temperature=1e300), 400, "temperature"),
        (chat(logprobs=True, top_logprobs=5), 400, "sampled token"),
        (chat(audio={}), 400, "unsupported_parameter"),
        (chat(response_format={"type": "grammar"}), 400, "response_format.type"),
        (chat(modalities=["audio"]), 400, "Only text"),
        (chat(tool_choice="required"), 400, "not in tools"),
        (chat(messages=[{"role": "user", "content": "a" * 200}]), 400, "context_length_exceeded"),
        (chat(messages=[{"role": "user", "content": "a" * 10**6}], stream=True), 400, "context"),
        (chat(messages=[{}] * 2**20), 400, "values"),
        (chat(messages=[{}] * 2**17), 400, "context"),
        (chat(tools=[{}] * 2**17), 400, "tools.0"),
        (b" " * (MOST_BODY_BYTES + 1), 413, "16 MiB"),
    ]

    async def agent(client):
        async with aiohttp.ClientSession() as session:
            for body, status, words in cases:
                url = f"{client.base_url}chat/completions"
                async with session.post(url, data=io.BytesIO(body)) as got:
                    assert got.status == status
                    assert words in str((await got.json())["error"])
            async with session.post(url, data=b"{}", headers={"Content-Encoding": "gzip"}) as got:
                assert (got.status, "not encoded" in await got.text()) == (400, True)
                assert got.headers["Connection"] == "close"
        with pytest.raises(openai.NotFoundError, match="The routes"):
            await client.embeddings.create(model="", input="hi")
        with pytest.raises(openai.BadRequestError, match="no token"):
            await client.completions.create(model="", prompt=[10**6])
        await ask(client, [{"role": "user", "content": "hi"}], user="me")

    episode, _, _ = played(model, agent)
    assert (sampled(episode), episode.finish, episode.reward) == ([OK], "stop", 1)


@pytest.mark.parametrize(
    ("question", "finish", "code"),
    [
        ("go", "turn_limit", "turn_limit_exceeded"),
        ("a" * 999, "token_limit", "context_length_exceeded"),
    ],
    ids=["turns", "tokens"],
)
def test_a_limit_that_the_agent_does_not_catch_gives_the_limit_s_reward(
    model, question, finish, code
):
    codes = []

    async def agent(client):
        try:
            while True:
                await ask(client, going_on(await ask(client), question))
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    episode, _, _ = played(model, agent, {"env.limit_reward": -1}, turns=2)
    assert (episode.finish, episode.reward, codes) == (finish, -1, [code])


def test_an_address_is_its_episode_s_alone_and_ends_with_it(model):
    urls = []
    left = []

    async def play(problem, policy):
        urls.append(policy.base_url)
        await policy.reply(HI)
        return 1

    def is_over():
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(f"{urls[0]}/models")

    played_together(model, [play] * 2, after=is_over)
    assert len(set(urls)) == 2
    assert urls[0].startswith("http://127.0.0.1:")
    assert urls[0].endswith("/v1")

    async def leaving(problem, policy):
        await policy.reply(HI)
        left.append(in_background("client", blocking_agent, policy.base_url))
        await asyncio.sleep(0.5)
        return 1

    values = {"sampling.max_new_tokens": 2000}
    (episode,), _ = played_together(
        model, [leaving], values, turns=2, says=in_turn("ok", "z" * 2000)
    )
    assert sampled(episode) == [OK]
    assert isinstance(left[0].exception(timeout=10), openai.NotFoundError)


def blocking_agent(url):
    with openai.OpenAI(base_url=url, api_key="any") as client:
        return client.chat.completions.create(model="", messages=HI).choices[0].message.content


def test_a_blocking_client_works_in_threads_a_child_process_and_play_itself(model):
    body = json.dumps({"messages": HI}).encode()
    script = "import sys, urllib.request as http;"
    script += f"print(http.urlopen(sys.argv[1] + '/chat/completions', {body}).read())"

    async def in_a_thread(problem, policy):
        return await asyncio.to_thread(lambda: blocking_agent(policy.base_url)) == "ok"

    async def in_a_process(problem, policy):
        command = (sys.executable, "-c", script, policy.base_url)
        child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return b'"ok"' in (await child.communicate())[0]

    async def in_play(problem, policy):
        return blocking_agent(policy.base_url) == "ok" and await policy.run(abs, -1)

    for play in (in_a_thread, in_a_process, in_play):
        env = Playing(play)
        found, _ = played_group(model, env, range(2), ticket=Ticket("train", 0, 0, PROBLEM))
        assert [(episode.reward, sampled(episode)) for episode in found] == [(1, [OK])] * 2


def test_waiting_for_the_endpoint_is_not_charged_to_the_episode(model):
    async def play(problem, policy):
        async with aiohttp.ClientSession() as session:
            await session.post(f"{policy.base_url}/chat/completions", json={"messages": HI})
        return 1

    values = {"sampling.max_new_tokens": 400, "env.episode_timeout": 0.5}
    (episode,), _ = played_together(model, [play], values, says=tiny.ids("z") * 400)
    assert (episode.reward, episode.sampled_tokens) == (1, 400)


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_agents_runs_a_tool_and_extends_one_trace(qwen, streamed):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        return a + b

    async def agent(client):
        model = agents.OpenAIChatCompletionsModel("any", client)
        adder = agents.Agent("adder", instructions="Add.", model=model, tools=[add])
        config = agents.RunConfig(tracing_disabled=True)
        if not streamed:
            return await agents.Runner.run(adder, "1 + 2?", run_config=config)
        result = agents.Runner.run_streamed(adder, "1 + 2?", run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    def says(request):
        has_result = "<tool_response>" in families.make_tokenizer(QWEN.end).decode(request.tokens)
        return families.ids(QWEN, (QWEN.answer if has_result else QWEN.call) + QWEN.end)

    values = {"sampling.max_prompt_tokens": 1500, "sampling.max_new_tokens": 100}
    episode, result, _ = played(qwen, agent, values, turns=2, says=says)
    assert (result.final_output, len(episode.traces)) == ("3", 1)
    assert episode.messages[-2]["content"] == "3"


def test_one_worker_holds_512_open_episodes(model):
    everybody = asyncio.Barrier(512)

    async def play(problem, policy):
        async with aiohttp.ClientSession() as session:
            messages = HI
            for _ in range(2):
                url = f"{policy.base_url}/chat/completions"
                async with session.post(url, json={"messages": messages}) as response:
                    messages = [*messages, (await response.json())["choices"][0]["message"], *HI]
                await everybody.wait()
        return 1

    found, _ = played_together(model, [play] * 512, {"sampling.slots": 128}, turns=2)
    assert [sampled(episode) for episode in found] == [[OK + OK]] * 512


def test_a_refusal_for_a_wrong_setting_ends_the_run_as_that_and_not_as_the_client_s_error(model):
    async def agent(client):
        await ask(client, going_on(await ask(client)))

    with pytest.raises(InputError, match="Give the environment an attribute max_turns"):
        played(model, agent)


def test_a_tool_needs_only_a_name_under_harmony_too(tmp_path):
    family = families.FAMILIES["harmony"]

    async def agent(client):
        return await ask(client, tools=[{"type": "function", "function": {"name": "add"}}])

    values = {"sampling.max_prompt_tokens": 900, "sampling.max_new_tokens": 200}
    says = families.ids(family, family.call + family.end_of_call)
    _, response, _ = played(families.make_model(tmp_path, family), agent, values, says=says)
    assert response.choices[0].message.tool_calls[0].function.name == "add"
