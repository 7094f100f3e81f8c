"""Agents and reward functions through the real worker, sampler and learner, and `slicerl serve`."""

import asyncio
import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

import slicerl
from slicerl.driver import serving
from tests import engines, oracle, runs, tiny
from tests.end_to_end.chatter import Chatter, settings

HI = [{"role": "user", "content": "hi"}]


class Agent(Chatter):
    """It streams, asks for other sampling than the run's, and branches."""

    async def play(self, problem, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            create = client.chat.completions.create
            chunks = await create(model="", messages=problem.messages, stream=True, temperature=0)
            said = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            messages = [*problem.messages, {"role": "assistant", "content": said}, *HI]
            await asyncio.gather(*(create(model="", messages=messages) for _ in range(2)))
        return len(set(said))


def test_an_agent_trains_on_the_ids_and_logprobs_that_were_sampled(model, tmp_path):
    history = runs.train(settings(model, tmp_path, steps=1, sampling__prompts_per_step=1), Agent())
    (step,) = history.steps()
    assert step["mismatch_kl"] < 1e-9 < step["grad_norm"]
    assert [row["part"] for row in history.rollouts()] == [0, 1] * 8


@pytest.mark.slow
def test_reward_functions_train_and_a_wrong_count_ends_the_run_before_any_update(model, tmp_path):
    def distinct(completions, **_):
        return [len(set(text)) for text in completions]

    rows = [{"prompt": f"hi {number}"} for number in range(4)]
    env = slicerl.Dataset(train=rows, reward_funcs=[distinct], reward_weights=[0.5])
    values = runs.values(model, tmp_path, steps=1, env__grader_processes=1)
    (step,) = runs.train(values, env).steps()
    assert step["reward"] == pytest.approx(step["env/distinct"] / 2)
    assert step["grad_norm"] > 0

    env = slicerl.Dataset(train=rows, reward_funcs=[lambda **_: [1]])
    with pytest.raises(slicerl.InputError, match="<lambda> returned 1 score for"):
        runs.train(runs.values(model, tmp_path / "wrong"), env)
    assert runs.steps_logged(tmp_path / "wrong/run") == 0


def test_serving_beyond_loopback_needs_a_key():
    with pytest.raises(slicerl.InputError, match="API key"):
        serving.serve({}, "0.0.0.0", 0, None, print)


def check_logprobs(model, client):
    """They are those of a plain NumPy pass, at the request's temperature."""
    job = engines.make_job(model)
    asked = {"prompt": [9, 10], "max_tokens": 6, "temperature": 0.7, "logprobs": 1, "seed": 1}
    got = client.completions.create(model="", **asked).choices[0].logprobs
    said = [[*tiny.SPECIAL, *tiny.CHARACTERS].index(token) for token in got.tokens]
    expected = oracle.logprobs(job, engines.file_weights(job), [9, 10], said, 0.7)
    assert got.token_logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "secret"])
def test_serve_batches_and_samples_as_each_request_asks(model, key):
    flags = ["--model.name", model, "--port", 0, *(["--api-key", key] if key else [])]
    server = runs.start("serve", *flags)
    try:
        url = server.stdout.readline().split()[-1]
        client = openai.OpenAI(base_url=url, api_key=key or "any")

        def ask(**more):
            more = {"max_tokens": 12, **more}
            return client.chat.completions.create(model="", messages=HI, **more)

        def text(**more):
            return ask(**more).choices[0].message.content

        with ThreadPoolExecutor(12) as threads:
            greedy = set(threads.map(lambda _: text(temperature=0), range(12)))
            sampled = list(threads.map(lambda number: text(seed=number % 6), range(12)))
        assert greedy == {text(extra_body={"top_k": 1})} == {text(temperature=2e-38)}
        assert sampled[:6] == sampled[6:]
        assert len(set(sampled)) > 3
        chunks = ask(seed=1, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == sampled[1]
        other = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=key or "any")
        more = {"model": "", "max_tokens": 12, "messages": HI, "extra_body": {"seed": 1}}
        assert other.messages.create(**more).content[0].text == sampled[1]
        respond = functools.partial(client.responses.create, input=HI, max_output_tokens=12)
        first = respond(extra_body={"seed": 1})
        assert first.output_text == sampled[1]
        history = [*HI, {"role": "assistant", "content": sampled[1]}, *HI]
        assert (
            respond(previous_response_id=first.id).usage.input_tokens
            == client.responses.input_tokens.count(input=history).input_tokens
            == other.messages.count_tokens(model="", messages=history).input_tokens
        )
        assert [listed.id for listed in other.models.list()] == [model]
        if key:
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                other.with_options(api_key="guess").messages.create(**more)
        check_logprobs(model, client)
        with pytest.raises(openai.BadRequestError, match="presence_penalty"):
            ask(presence_penalty=1)
        with pytest.raises(
            openai.BadRequestError, match=r"max_episode_tokens.*context_length_exceeded"
        ):
            client.completions.create(model="", prompt="a" * 600)
        wrong = {"Authorization": "Bearer guess", "Host": "example.invalid"}
        assert httpx.get(f"{url}/models", headers=wrong).status_code == (401 if key else 403)
        unread = httpx.post(f"{url}/chat/completions", headers=wrong, content=b"{")
        assert unread.status_code == (401 if key else 403)
        server.send_signal(signal.SIGINT)
        runs.finish(server)
    finally:
        server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_serve_answers_with_the_weights_of_a_run(model, tmp_path, rank):
    values = runs.values(model, tmp_path, steps=12, learner__lora_rank=rank)
    steps = runs.train(values | {"learner.learning_rate": 0.03}).steps()
    assert steps[0]["reward"] < 0.1 and steps[-1]["reward"] > 0.4
    server = runs.start("serve", "--model.name", values["run_dir"], "--port", 0)
    try:
        client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="any")
        messages = [{"role": "user", "content": "say a 3 times"}]
        response = client.chat.completions.create(model="", messages=messages, n=16, max_tokens=8)
        text = "".join(choice.message.content for choice in response.choices)
        assert text.count("a") > 0.3 * len(text)
        server.terminate()
        runs.finish(server)
    finally:
        server.kill()
