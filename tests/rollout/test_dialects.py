"""The Responses and Messages APIs beside chat completions, and the fields that clients add."""

import asyncio
import functools
import json
from random import Random

import aiohttp
import anthropic
import openai
import pytest

from slicerl.rollout.apis.responses import ResponseStore, StoredResponse
from slicerl.rollout.server import EpisodeServer
from tests import tiny
from tests.chat import families
from tests.rollout.dialects import ADD, QUESTION, ROUNDS, SYSTEM, clients
from tests.rollout.scripted import OK, played_together

QWEN = families.FAMILIES["qwen3"]
ROOMY = {"sampling.max_prompt_tokens": 2000, "sampling.max_new_tokens": 200}
ASK = {"model": "any", "messages": [QUESTION], "max_tokens": 999}
"""A request that is right for both chat completions and messages."""
SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(name):
        return families.make_model(tmp_path_factory.mktemp("family"), families.FAMILIES[name])

    return make


def played(model, *agents, values=None, **options):
    """An episode of each `agent(openai_client, anthropic_client)`, and what each returned."""
    returned = {}

    async def play(agent, problem, policy):
        async with clients(policy.base_url) as both:
            # After a refusal, an error that left `play` would pass for running into a limit.
            returned[agent] = asyncio.ensure_future(agent(*both))
            await asyncio.wait([returned[agent]])
        return 1

    plays = [functools.partial(play, agent) for agent in agents]
    episodes, _ = played_together(model, plays, values, **options)
    return episodes, [returned[agent].result() for agent in agents]


def saying(family, *texts):
    """The first new request gets the first text, and so on. The last text is for all the rest."""
    replies = [families.ids(family, text) for text in texts]
    seen = {}
    return lambda request: replies[
        min(seen.setdefault(request.params.seed, len(seen)), len(texts) - 1)
    ]


def texts(family, episode):
    decode = families.make_tokenizer(family.end).decode
    return [decode(trace.tokens, skip_special_tokens=False) for trace in episode.traces]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("qwen3", "harmony") else pytest.param(name, marks=pytest.mark.slow)
        for name in families.FAMILIES
    ],
)
def test_a_tool_round_is_one_trace_with_the_same_tokens_in_every_api(model_of, name):
    family = families.FAMILIES[name]
    says = saying(
        family, family.call + (family.end_of_call or family.end), family.answer + family.end
    )
    agents = [functools.partial(ask, stream=stream) for ask in ROUNDS for stream in (False, True)]
    episodes, said = played(model_of(name), *agents, values=ROOMY, turns=2, says=says)

    call, answer = said[0]
    assert call[:3] == (family.thinking, "", [("add", {"a": 1, "b": 2})])
    assert (answer.text, answer.calls) == ("3", [])
    assert said == [said[0]] * len(agents)
    (trace,) = episodes[0].traces
    assert len(trace.tokens) == answer.prompt_tokens + answer.sampled_tokens
    assert trace.sampled.sum() == call.sampled_tokens + answer.sampled_tokens
    for episode in episodes:
        (same,) = episode.traces
        assert same.tokens.tolist() == trace.tokens.tolist()
        assert same.sampled.tolist() == trace.sampled.tolist()
        assert episode.messages == episodes[0].messages


def test_a_call_of_any_name_that_the_model_makes_up_can_be_sent_back(model_of):
    name = "a" * 201
    says = saying(QWEN, QWEN.call.replace("add", name) + QWEN.end, QWEN.answer + QWEN.end)
    agents = [functools.partial(ask, stream=False) for ask in ROUNDS]
    values = ROOMY | {"sampling.max_new_tokens": 400}
    episodes, said = played(model_of("qwen3"), *agents, values=values, turns=2, says=says)
    assert [(call.calls[0][0], answer.text) for call, answer in said] == [(name, "3")] * 4
    assert [len(episode.traces) for episode in episodes] == [1] * 4


def test_a_history_that_was_not_sampled_here_is_shown_as_transformers_shows_it(model_of):
    from transformers import AutoTokenizer

    arguments = {"x": {"a": 1, "b": 2}, "y": {"a": 3, "b": 4}}
    calls = [
        {"id": key, "type": "function", "function": {"name": "add", "arguments": given}}
        for key, given in arguments.items()
    ]
    chat = [
        {"role": "system", "content": SYSTEM},
        QUESTION,
        {"role": "assistant", "reasoning_content": "hm", "content": "Wait.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": key, "content": key} for key in arguments),
    ]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": SYSTEM}]},
        QUESTION,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *(
            {"type": "function_call", "call_id": key, "name": "add", "arguments": json.dumps(given)}
            for key, given in arguments.items()
        ),
        *({"type": "function_call_output", "call_id": key, "output": key} for key in arguments),
    ]
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Wait."}]
    blocks += [
        {"type": "tool_use", "id": k, "name": "add", "input": v} for k, v in arguments.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": key, "content": key} for key in arguments]
    turns = [
        QUESTION,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": results},
    ]
    tool = {"name": "add", "description": "Adds.", "input_schema": ADD["parameters"]}

    episodes, _ = played(
        model_of("qwen3"),
        lambda one, _: one.chat.completions.create(model="", messages=chat, tools=families.TOOLS),
        lambda one, _: one.responses.create(input=items, tools=[{"type": "function", **ADD}]),
        lambda _, other: other.messages.create(
            **ASK | {"messages": turns}, system=SYSTEM, tools=[tool]
        ),
        values=ROOMY,
        says=saying(QWEN, QWEN.end),
    )
    expected = AutoTokenizer.from_pretrained(model_of("qwen3")).apply_chat_template(
        chat, tools=families.TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert [texts(QWEN, episode) for episode in episodes] == [[expected + QWEN.end]] * 3


def test_streams_bring_thinking_and_text_as_they_are_sampled(model_of):
    thinking, text = "a é b" * 9, "so, " * 9 + "3"

    async def responses(client, _):
        events = [event async for event in await client.responses.create(input="hi", stream=True)]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert (events[-1].type, events[-1].response.output) == ("response.completed", done)
        assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 54
        return [
            [event.delta for event in events if event.type == f"response.{kind}_text.delta"]
            for kind in ("reasoning", "output")
        ]

    async def messages(_, client):
        events = [event async for event in await client.messages.create(**ASK, stream=True)]
        assert events[0].message.usage.input_tokens == events[-2].usage.input_tokens > 0
        deltas = [event.delta for event in events if event.type == "content_block_delta"]
        return [
            [getattr(delta, kind) for delta in deltas if delta.type == f"{kind}_delta"]
            for kind in ("thinking", "text")
        ]

    says = saying(QWEN, f"<think>{thinking}</think>{text}{QWEN.end}")
    _, returned = played(model_of("qwen3"), responses, messages, values=ROOMY, says=says)
    for pieces in returned:
        assert list(map("".join, pieces)) == [thinking, text]
        assert min(map(len, pieces)) > 5


def test_each_api_says_in_its_own_way_why_a_reply_ended(model):
    async def agent(one, other):
        cut = await one.responses.create(input="hi", max_output_tokens=2)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (cut.output_text, cut.output[0].status) == ("ab", "incomplete")
        start = {"role": "assistant", "content": "x"}
        return [
            (reply.content[0].text, reply.stop_reason, reply.stop_sequence)
            for more in (
                {"max_tokens": 2},
                {"stop_sequences": ["d", "##"]},
                {"stop_sequences": ["a"]},
                {"messages": [QUESTION, start]},
            )
            for reply in [await other.messages.create(**ASK | more)]
        ]

    _, (endings,) = played(model, agent, turns=5, says=[*tiny.ids("ab ##cd"), tiny.END])
    assert endings == [
        ("ab", "max_tokens", None),
        ("ab ", "stop_sequence", "##"),
        ("", "stop_sequence", "a"),
        ("ab ##cd", "end_turn", None),
    ]


def test_a_response_can_be_named_only_in_its_own_episode_and_only_if_it_was_stored(model):
    made = asyncio.Queue()

    async def is_unknown(client, response_id):
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(response_id)
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.responses.create(input="go", previous_response_id=response_id)
        return refusal.value.code == "previous_response_not_found"

    async def owner(client, _):
        first = await client.responses.create(input="hi", instructions="say")
        made.put_nowait(first.id)
        assert await client.responses.retrieve(first.id) == first
        second = await client.responses.create(
            input="go", previous_response_id=first.id, store=False
        )
        await made.join()
        return await is_unknown(client, second.id)

    async def stranger(client, _):
        try:
            return await is_unknown(client, await made.get())
        finally:
            made.task_done()

    (episode, _), returned = played(model, owner, stranger, turns=2)
    assert returned == [True, True]
    assert [message["content"] for message in episode.messages] == ["hi", "ok", "go", "ok"]


def test_the_store_of_responses_forgets_the_least_recently_used():
    store = ResponseStore(most_characters=2500)
    for name in "abc":
        store.add(StoredResponse({"id": name}, ["x" * 1000]))
        assert store.get("a")
    assert [name for name in "abc" if store.get(name)] == ["a", "c"]


def test_a_forced_call_whose_arguments_are_no_json_still_continues_its_trace(model_of):
    async def agent(_, client):
        asked = ASK | {"tools": [{"name": "add", "input_schema": ADD["parameters"]}]}
        reply = await client.messages.create(**asked, tool_choice={"type": "any"})
        (call,) = reply.content
        result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True}
        more = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        await client.messages.create(**asked | {"messages": [QUESTION, *more]})
        return call.input

    says = saying(QWEN, f"one{QWEN.end}")
    (episode,), (given,) = played(model_of("qwen3"), agent, values=ROOMY, turns=2, says=says)
    assert (given, len(episode.traces)) == ({"INVALID_JSON": "one"}, 1)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "harmony"])
def test_a_response_format_shows_the_schema_and_begins_the_json(model_of, name):
    family = families.FAMILIES[name]
    named = {"name": "answer", "schema": SCHEMA, "strict": True}

    async def chat(client, _):
        wanted = {"type": "json_schema", "json_schema": named}
        response = await client.chat.completions.create(**ASK, response_format=wanted)
        return response.choices[0].message.content

    async def responses(client, _):
        wanted = {"format": {"type": "json_schema", **named}}
        events = await client.responses.create(input=[QUESTION], text=wanted, stream=True)
        return "".join([e.delta async for e in events if e.type == "response.output_text.delta"])

    async def messages(_, client):
        wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
        return (await client.messages.create(**ASK, output_config=wanted)).content[0].text

    rest = f'"total": 3}}{family.end}'
    agents = (chat, responses, messages)
    episodes, returned = played(model_of(name), *agents, values=ROOMY, says=saying(family, rest))
    assert returned == ['{"total": 3}'] * 3
    ((text,),) = {tuple(texts(family, episode)) for episode in episodes}
    assert json.dumps(SCHEMA) in text
    assert text.endswith("{" + rest)
    (trace,) = episodes[0].traces
    assert trace.tokens[trace.sampled].tolist() == families.ids(family, rest)


@pytest.mark.parametrize("first", ['"a": 1}', '{"a": 1}'])
def test_a_conversation_in_json_goes_on_from_the_begun_reply(model_of, first):
    family = families.FAMILIES["qwen2.5"]

    async def agent(client, _):
        ask = functools.partial(client.chat.completions.create, **ASK)
        reply = (await ask(response_format={"type": "json_object"})).choices[0].message
        await ask(response_format={"type": "json_object"}, messages=[QUESTION, reply, QUESTION])
        return reply.content

    says = saying(family, first + family.end)
    (episode,), (content,) = played(model_of("qwen2.5"), agent, values=ROOMY, turns=2, says=says)
    assert content == '{"a": 1}'
    # A second brace is no part of the history, so that differs from what was sampled.
    assert len(episode.traces) == 1 + first.startswith("{")
    assert "a JSON object" in texts(family, episode)[0]


_NO_THINKING = "<think>\n\n</think>\n\n"
_OFF = {"model.template_args": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("name", "values", "route", "fields", "shown", "overridden"),
    [
        ("harmony", {}, "chat/completions", {"reasoning_effort": "high"}, "Reasoning: high", None),
        ("harmony", {}, "responses", {"reasoning": {"effort": "low"}}, "Reasoning: low", None),
        ("harmony", {}, "messages", {"output_config": {"effort": "max"}}, "ing: medium", "effort"),
        ("mistral", {}, "chat/completions", {"reasoning_effort": "low"}, '"none"', "effort"),
        ("qwen3", {}, "chat/completions", {"reasoning_effort": "none"}, _NO_THINKING, None),
        ("qwen3", {}, "messages", {"thinking": {"type": "disabled"}}, _NO_THINKING, None),
        ("qwen3", _OFF, "chat/completions", {"reasoning_effort": "high"}, _NO_THINKING, "effort"),
        ("qwen3", _OFF, "messages", {"thinking": {"type": "adaptive"}}, _NO_THINKING, "thinking"),
        (
            "qwen3",
            {},
            "chat/completions",
            {"chat_template_kwargs": {"enable_thinking": False, "mood": 1}, "verbosity": "low"},
            _NO_THINKING,
            "verbosity='low', chat_template_kwargs=['mood']",
        ),
        (
            "qwen3",
            {},
            "chat/completions",
            {"modalities": ["text"], "prompt_cache_options": {"mode": "implicit"}},
            "1 + 2?",
            None,
        ),
    ],
)
def test_a_wish_is_honoured_by_the_template_or_overridden_with_one_warning(
    model_of, caplog, name, values, route, fields, shown, overridden
):
    family = families.FAMILIES[name]

    async def play(problem, policy):
        body = ({"input": [QUESTION]} if route == "responses" else ASK) | fields
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for _ in range(2):
                await session.post(f"{policy.base_url}/{route}", json=body)
        return 1

    says = saying(family, family.end)
    (episode,), _ = played_together(model_of(name), [play], ROOMY | values, turns=2, says=says)
    assert shown in texts(family, episode)[0]
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [overridden in warning for warning in warnings] == [True] * bool(overridden)


def test_a_budget_for_thinking_ends_it_with_words_that_are_not_trained(model_of):
    async def agent(_, client):
        return await client.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 4})

    says = saying(QWEN, "<think>abcdefg", f"3{QWEN.end}")
    (episode,), (reply,) = played(model_of("qwen3"), agent, values=ROOMY, says=says)
    assert reply.content[0].thinking.startswith("abc\nOkay, time is up.")
    assert (reply.content[1].text, episode.traces[0].sampled.sum()) == ("3", 6)


def test_logprobs_are_the_sampler_s_with_each_token_s_bytes(model_of):
    async def agent(client, _):
        whole = await client.chat.completions.create(**ASK, logprobs=True)
        chunks = await client.chat.completions.create(**ASK, logprobs=True, stream=True)
        *_, last = [chunk.choices[0].logprobs async for chunk in chunks]
        assert last.to_dict() == whole.choices[0].logprobs.to_dict()
        response = await client.responses.create(
            input="a", include=["message.output_text.logprobs"]
        )
        assert list(map(dict, response.output[0].content[0].logprobs)) == list(
            map(dict, last.content)
        )
        plain = await client.completions.create(model="", prompt="a", logprobs=0)
        assert plain.choices[0].logprobs.token_logprobs == [one.logprob for one in last.content]
        return last.content

    reply = f"a é{QWEN.end}"
    _, (entries,) = played(
        model_of("qwen3"), agent, values=ROOMY, turns=4, says=saying(QWEN, reply)
    )
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == reply
    assert [entry.logprob for entry in entries] == [-i / 100 for i in families.ids(QWEN, reply)]


def test_bad_requests_are_refused_in_each_api_s_own_shape(model):
    def user(*blocks):
        return ASK | {"messages": [{"role": "user", "content": list(blocks)}]}

    image = {"type": "image", "source": {}}
    cases = [
        ("messages", {"messages": [QUESTION]}, "max_tokens: Field required"),
        ("messages", ASK | {"messages": []}, "messages"),
        ("messages", ASK | {"mcp_servers": []}, "mcp_servers is not supported"),
        ("messages", ASK | {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "Only text"),
        ("messages", ASK | {"tool_choice": {"type": "tool"}}, "names no tool"),
        ("messages", ASK | {"tool_choice": {"type": "tool", "name": "a"}}, "not in tools"),
        ("messages", user(image), "Only text"),
        ("messages", user({"type": "text"}), "messages.0.content.0.text"),
        ("messages", user({"type": "tool_result", "tool_use_id": "a", "content": [image]}), "text"),
        ("messages", user({"type": "tool_use", "id": "a", "name": "a", "input": {}}), "role user"),
        ("messages", user(*[{}] * 2**17), "messages.0.content.0"),
        ("messages", user({"type": "text", "text": "a" * 200}), "prompt is too long"),
        ("messages/count_tokens", user({"type": "text", "text": "a" * 10**6}), "is too long"),
        ("responses", {}, "The input is empty"),
        ("responses", {"input": [1]}, "input.0"),
        ("responses", {"input": [{"type": ["a"]}]}, "Only text"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "Only text"),
        ("responses", {"input": [{"type": "function_call", "name": "a"}]}, "call_id"),
        ("responses", {"input": [{"role": "user", "content": [image]}]}, "is not text"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "Only text"),
        ("responses", {"input": "a", "background": True}, "background"),
        ("responses", {"input": "a", "conversation": "b"}, "Use previous_response_id"),
        ("responses", {"input": "a", "chat_template_kwargs": {"messages": []}}, "the run itself"),
        ("responses", {"input": "a" * 200, "stream": True}, "context_length_exceeded"),
    ]

    async def agent(one, other):
        async with aiohttp.ClientSession() as session:
            for route, body, words in cases:
                async with session.post(f"{one.base_url}{route}", json=body) as got:
                    refusal = await got.json()
                assert (got.status, refusal["error"]["type"]) == (400, "invalid_request_error")
                assert words in str(refusal)
                assert (refusal.get("type") == "error") == route.startswith("messages")
        with pytest.raises(anthropic.NotFoundError, match="without /v1") as lost:
            await other.with_options(base_url=str(one.base_url)).messages.create(**ASK)
        assert lost.value.body["error"]["type"] == "not_found_error"
        assert (await one.responses.input_tokens.count(input="a" * 200)).input_tokens > 200
        await other.messages.create(**ASK)

    (episode,), _ = played(model, agent)
    (trace,) = episode.traces
    assert (trace.tokens[trace.sampled].tolist(), episode.finish) == (OK, "stop")


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_stream_that_outlasts_its_episode_ends_with_its_api_s_error(model, api):
    async def ending(self, exchange, listener):
        await self._record(exchange, listener)
        raise asyncio.CancelledError  # As when the episode ends.

    async def agent(one, other):
        create = functools.partial(one.responses.create, input="hi")
        create = create if api == "responses" else functools.partial(other.messages.create, **ASK)
        events = await create(stream=True)
        with pytest.raises((openai.APIError, anthropic.APIError), match="ends with its episode"):
            [event async for event in events]
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EpisodeServer, "complete", ending)
        assert played(model, agent)[1] == [True]


def _damaged(value, random):
    """A JSON value in which one part, at any depth, is missing or of another kind."""
    if not value or not isinstance(value, dict | list) or random.random() < 0.15:
        return random.choice([None, True, -1, 1.5, 10**30, "", "a", [], [[]], {}, {"type": {}}])
    copy = value.copy()
    place = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.15:
        del copy[place]
    else:
        copy[place] = _damaged(value[place], random)
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "harmony"])
def test_no_damage_to_a_body_is_an_error_of_the_server(model_of, name):
    text = {"type": "text", "text": "a"}
    shape = {"type": "json_schema", "schema": SCHEMA}
    common = {"chat_template_kwargs": {"enable_thinking": True}, "temperature": 1}
    call = {"name": "add", "arguments": '{"a": 1}'}
    chat = {
        "messages": [
            {"role": "user", "content": [text]},
            {"role": "assistant", "tool_calls": [{"id": "x", "function": call}]},
            {"role": "tool", "tool_call_id": "x", "content": "3"},
        ],
        "tools": families.TOOLS,
        "tool_choice": {"function": {"name": "add"}},
        "response_format": {"type": "json_schema", "json_schema": shape},
        "reasoning_effort": "low",
        "stop": ["a"],
        "logprobs": True,
    }
    responses = {
        "input": [
            {"role": "user", "content": [text]},
            {"type": "reasoning", "content": [text], "summary": [text]},
            {"type": "function_call", "call_id": "x", **call},
            {"type": "function_call_output", "call_id": "x", "output": [text]},
        ],
        "tools": [{"type": "function", **ADD}],
        "tool_choice": {"type": "function", "name": "add"},
        "text": {"format": shape},
        "reasoning": {"effort": "low"},
    }
    use = {"type": "tool_use", "id": "x", "name": "add", "input": {"INVALID_JSON": "a"}}
    result = {"type": "tool_result", "tool_use_id": "x", "content": [text]}
    messages = {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, text, use]},
            {"role": "user", "content": [result, text]},
        ],
        "system": [text],
        "max_tokens": 9,
        "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
        "tool_choice": {"type": "tool", "name": "add"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "low", "format": shape},
    }
    bodies = {"chat/completions": chat, "responses": responses, "messages": messages}
    random = Random(0)

    async def agent(client, _):
        statuses = set()
        async with aiohttp.ClientSession() as session:
            for route, whole in [*bodies.items()] * 200:
                body = _damaged(whole | common | {"stream": random.random() < 0.5}, random)
                async with session.post(f"{client.base_url}{route}", json=body) as got:
                    assert got.status in (200, 400), (route, body, await got.read())
                    statuses.add(got.status)
                    await got.read()
        return statuses

    family = families.FAMILIES[name]
    says = saying(family, family.end)
    assert played(model_of(name), agent, values=ROOMY, turns=600, says=says)[1] == [{200, 400}]
