"""`slicerl.play_scripted`, as a user's own tests would call it."""

import contextlib

import openai
import pytest

import slicerl

HI = [{"role": "user", "content": "hi"}]


class Echo:
    """Says back each reply until one is "bye"."""

    max_turns = 3

    def problems(self, split):
        return [slicerl.Problem("first", HI, 1), slicerl.Problem("second", HI, 2)]

    async def play(self, problem, policy):
        messages = problem.messages
        while (reply := await self.ask(policy, messages)) != "bye":
            messages += [{"role": role, "content": reply} for role in ("assistant", "user")]
        return slicerl.Score(problem.answer, {"messages": len(messages)})

    async def ask(self, policy, messages):
        return await policy.reply(messages)


class Agent(Echo):
    async def ask(self, policy, messages):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            response = await client.chat.completions.create(model="any", messages=messages)
        return response.choices[0].message.content


class Forgiving(Echo):
    async def ask(self, policy, messages):
        with contextlib.suppress(Exception):
            return await policy.reply(messages)
        return "bye"


@pytest.fixture
def config(model):
    return {"model.name": model, "env.grader_processes": 0, "env.limit_reward": -1}


@pytest.mark.parametrize("env", [Echo(), Agent()], ids=["reply", "endpoint"])
def test_each_episode_gets_its_own_script_within_the_limits(config, env):
    scripts = ["bye", ["a", "bye"], ["a", "b", "c", "bye"]]
    short, longer, endless = slicerl.play_scripted(env, scripts, config=config)
    assert (short.reward, short.metrics) == (1, {"messages": 1})
    assert [message["content"] for message in longer.messages] == ["hi", "a", "a", "bye"]
    assert (endless.reward, endless.finish) == (-1, "turn_limit")


def test_a_problem_can_be_chosen(config):
    problem = Echo().problems("train")[1]
    assert slicerl.play_scripted(Echo(), ["bye"], config=config, problem=problem)[0].reward == 2


def test_replies_end_as_sampled_ones_do_and_are_scored_as_a_group(config):
    def excess(completions):
        return [len(text) - min(map(len, completions)) for text in completions]

    env = slicerl.Dataset(train=[{"prompt": "hi"}], reward_funcs=[excess])
    config |= {"sampling.max_new_tokens": 4, "sampling.stop": ["!"]}
    episodes = slicerl.play_scripted(env, ["abc", "abcdef", "a!bcdef"], config=config)
    found = [(one.messages[-1]["content"], one.finish, one.reward) for one in episodes]
    assert found == [("abc", "stop", 1), ("abcd", "length", 2), ("a!", "stop", 0)]


@pytest.mark.parametrize("env", [Echo(), Forgiving()])
def test_a_script_that_runs_out_is_refused(config, env):
    with pytest.raises(slicerl.InputError, match="script 1 asks for reply 2"):
        slicerl.play_scripted(env, ["bye", "a"], config=config)


@pytest.mark.parametrize("scripts", ["bye", [], [7], [["a", None]]])
def test_scripts_of_another_shape_are_refused(config, scripts):
    with pytest.raises(slicerl.InputError, match="an entry for each episode"):
        slicerl.play_scripted(Echo(), scripts, config=config)


def test_an_exception_in_play_keeps_its_traceback(config):
    class Broken(Echo):
        async def ask(self, policy, messages):
            return int(await policy.reply(messages))

    with pytest.raises(ValueError, match="bye") as raised:
        slicerl.play_scripted(Broken(), ["bye"], config=config)
    assert raised.traceback[-1].name == "ask"


def test_by_default_a_limit_is_no_better_than_the_worst_finished_episode(model):
    problem = slicerl.Problem("costly", HI, -2)
    config = {"model.name": model, "env.grader_processes": 0}
    episodes = slicerl.play_scripted(Echo(), ["bye", ["a"] * 4], config=config, problem=problem)
    assert [(one.finish, one.reward) for one in episodes] == [("stop", -2), ("turn_limit", -2)]
