"""Reward functions as TRL writes them, and an environment's own `score_group`."""

import json
import os

import datasets
import numpy as np
import pytest

import slicerl
from slicerl import Dataset, InputError, Score
from slicerl.config import settings
from slicerl.envs.graders import weighted_sum
from slicerl.envs.tasks import calculate, top_rewards
from tests import tiny
from tests.rollout.scripted import PROBLEM, played_group

ROWS = [{"prompt": "hi", "level": 3, "tags": ["a"]}]


def scored(model, env, values=None, texts=("a", "bb", "ccc", "dddd"), **options):
    order = {}

    def says(request):
        text = texts[order.setdefault(request.params.seed, len(order))]
        return [*(tiny.ids(text) if isinstance(text, str) else text), tiny.END]

    return played_group(model, env, range(len(texts)), values, says=says, **options)[0]


def length(completion_ids, **_):
    return np.array([len(ids) for ids in completion_ids])


async def longest(completions):
    return [None if len(text) == 1 else text == max(completions, key=len) for text in completions]


@pytest.mark.parametrize("rows", [list, iter, datasets.Dataset.from_list])
def test_each_function_is_called_once_for_a_group_and_the_parts_are_weighted(model, rows):
    calls = []

    def noting(**columns):
        calls.append(columns)
        return [None] * 4

    env = Dataset(
        train=rows(ROWS), reward_funcs=[length, longest, noting], reward_weights=[1, 0.5, 9]
    )
    episodes = scored(model, env)
    assert [episode.reward for episode in episodes] == [1, 2, 3, 4.5]
    assert [episode.error for episode in episodes] == [None] * 4
    assert (episodes[0].metrics, episodes[3].metrics) == (
        {"length": 1},
        {"length": 4, "longest": 1},
    )
    texts = ["a", "bb", "ccc", "dddd"]
    assert all(callable(calls[0].pop(name)) for name in ("log_metric", "log_extra"))
    assert calls[0].pop("trainer_state").global_step == 3
    assert calls == [
        {
            "prompts": ["hi"] * 4,
            "completions": texts,
            "completion_ids": list(map(tiny.ids, texts)),
            "level": [3] * 4,
            "tags": [["a"]] * 4,
        }
    ]


def test_messages_get_messages_with_special_tags_and_no_stop_token(tmp_path):
    model = tiny.make_model(tmp_path, special=["<answer>"])
    prompt = [{"role": "user", "content": "hi"}]

    def tagged(prompts, completions, **_):
        assert prompts == [prompt] * 2
        return [one == [{"role": "assistant", "content": "<answer>a"}] for one in completions]

    env = Dataset(train=[{"prompt": prompt}], reward_funcs=tagged)
    episodes = scored(model, env, texts=([tiny.TOKENS, *tiny.ids("a")], "a"))
    assert [episode.reward for episode in episodes] == [1, 0]


def test_a_reply_with_no_number_has_no_grade(model):
    episodes = scored(model, Dataset(train=ROWS, reward_funcs=[longest]))
    assert [episode.reward for episode in episodes] == [None, 0, 0, 1]


@pytest.mark.parametrize(
    ("result", "words"),
    [([1], "1 score for 4 replies"), (1.0, "1 value.* 4 replies"), (["a"] * 4, "not a number")],
)
def test_a_wrong_result_ends_the_run_and_names_the_function(model, result, words):
    def faulty(**_):
        return result

    with pytest.raises(InputError, match=f"faulty returned.*{words}"):
        scored(model, Dataset(train=ROWS, reward_funcs=[length, faulty]))


def test_a_function_runs_in_another_process_and_keeps_its_state(model):
    calls = []

    def counting(completions):
        calls.append(1)
        return [len(calls) + 10 * os.getpid()] * len(completions)

    env = Dataset(train=ROWS, reward_funcs=[counting])

    class Twice:
        problems = env.problems
        play = env.play

        async def score_group(self, *arguments):
            await env.score_group(*arguments)
            return await env.score_group(*arguments)

    (episode, *_) = scored(model, Twice(), {"env.grader_processes": 1})
    process, count = divmod(episode.reward, 10)
    assert (process != os.getpid(), count) == (True, 2)


def test_a_function_that_hangs_leaves_its_group_without_a_grade(model):
    def hanging(**_):
        while True:
            pass

    values = {"env.grader_processes": 1, "env.grader_timeout": 0.2}
    episodes = scored(model, Dataset(train=ROWS, reward_funcs=[hanging, longest]), values)
    assert {(one.reward, one.error) for one in episodes} == {
        (None, "hanging timed out after 0.2 s")
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"reward_funcs": [length], "reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"reward_weights": [1]}, "1 reward_weights for 0"),
        ({"reward_funcs": [length], "reward_weights": ["a"]}, "finite numbers"),
        ({"reward_funcs": ["owner/model"]}, "not a function"),
        ({"reward_funcs": [length], "grader": "math_answer"}, "Give one of them"),
    ],
)
def test_misuse_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        Dataset(train=ROWS, **arguments)


def test_a_prompt_field_that_is_written_wins_even_if_it_is_the_usual_default():
    env = Dataset(train=[{"question": "hi"}], prompt_field="question", reward_funcs=[length])
    assert env.problems("train")[0].messages == PROBLEM.messages


def test_an_environment_in_a_mixture_ranks_the_episodes_that_returned(model):
    class Ranked:
        def problems(self, split):
            return [PROBLEM]

        async def play(self, problem, policy):
            if (reply := await policy.reply(problem.messages)) == "bb":
                raise slicerl.GradingError("the tool is down")
            return Score(-len(reply), {"own": 1})

        async def score_group(self, problem, outcomes, run):
            assert problem == PROBLEM
            order = await run(sorted, [outcome.score.reward for outcome in outcomes])
            return [order.index(outcome.score.reward) for outcome in outcomes]

    episodes = scored(model, slicerl.Mixture({"only": slicerl.Lesson(Ranked())}))
    assert [episode.reward for episode in episodes] == [2, None, 1, 0]
    assert (episodes[0].metrics, episodes[1].error) == ({"own": 1}, "the tool is down")


@pytest.mark.parametrize("bad", [-np.inf, np.inf, np.nan, np.float32("nan")])
def test_only_none_leaves_a_part_out(model, bad):
    def penalty(completions):
        return [bad, -0.5, None, -0.5]

    episodes = scored(model, Dataset(train=ROWS, reward_funcs=[length, penalty]))
    assert [episode.reward for episode in episodes] == [None, 1.5, 3, 3.5]
    assert episodes[0].error == f"The reward function penalty returned {bad}."


@pytest.mark.parametrize("processes", [0, 1])
def test_a_function_can_follow_the_run_and_log_as_in_trl(model, processes):
    def annealed(completions, trainer_state, log_metric, log_extra):
        log_metric("seen", 1)
        log_metric("seen", 2)
        log_extra("upper", [text.upper() for text in completions])
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    env = Dataset(train=ROWS, reward_funcs=[annealed])
    episode = scored(model, env, {"steps": 6, "env.grader_processes": processes})[1]
    assert (episode.metrics, episode.extra) == ({"seen": 1.5, "annealed": 0.5}, {"upper": "BB"})


def own_grader(response, answer):
    return 1.0


@pytest.mark.parametrize(
    ("env", "top"),
    [
        (Dataset(), 1),
        (Dataset(grader="2*math_answer + 0.5*regex:boxed - 1*regex:sorry"), 2.5),
        (slicerl.make_env(slicerl.EnvConfig(type="guessing")), 1),
        (Dataset(grader=own_grader), None),
        (Dataset(grader=weighted_sum(own=(1, own_grader))), None),
        (Dataset(reward_funcs=[length]), None),
    ],
)
def test_only_built_in_graders_and_tasks_know_their_top_reward(env, top):
    mixture = slicerl.Mixture({"a": slicerl.Lesson(env), "b": slicerl.Lesson(env, top_reward=0)})
    assert top_rewards(settings.build({}), mixture) == {"a": top, "b": 0}
    assert top_rewards(settings.build({"alarms.top_reward": 7}), mixture) == {"a": 7, "b": 0}


def test_a_column_that_only_other_rows_have_is_none(model):
    def by_name(completions, tests):
        return [None if given is None else 9 for given in tests]

    def by_key(completions, **columns):
        return [float(given is None) for given in columns["tests"]]

    rows = [{"prompt": "hi"}, {"prompt": "ho", "tests": "assert True"}]
    episodes = scored(model, Dataset(train=rows, reward_funcs=[by_name, by_key]))
    assert [episode.reward for episode in episodes] == [1] * 4


def test_a_function_finds_the_calls_of_a_reply(tmp_path):
    seen = []

    def noting(completions):
        seen.extend(completions)
        return [0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    env = Dataset(train=rows, tools=[calculate], reward_funcs=[noting])
    call = {"name": "calculate", "arguments": {"expression": "2*3"}}
    written = f"<tool_call>{json.dumps(call)}</tool_call>"
    config = {"model.name": tiny.make_model(tmp_path, special=[written]), "env.grader_processes": 0}
    slicerl.play_scripted(env, [[written, "6"]], config=config)
    calling, result, final = seen[0]
    assert [one["function"] for one in calling["tool_calls"]] == [call]
    assert (result["role"], result["content"]) == ("tool", "6")
    assert final == {"role": "assistant", "content": "6"}
