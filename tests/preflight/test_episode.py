"""`check` plays a user's environment once. A fault that a reply may explain is only a warning."""

import asyncio
import itertools
import json
import random
import re
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import slicerl
from slicerl.preflight import episode
from slicerl.preflight.check import check
from tests import runs
from tests.rollout import plays

HI = [{"role": "user", "content": "hi"}]
ON_SLICES = {"cluster.mode": "attach"}

SCRIPT = """
import slicerl


class Task:
    def problems(self, split):
        return [slicerl.Problem(split, [{"role": "user", "content": split}], "7")]

    async def play(self, problem, policy):
        reply = await policy.reply(problem.messages)
        return float(reply == problem.anwser)


env = Task()
config = slicerl.Config()
"""


@dataclass
class Task:
    play: object

    def problems(self, split):
        return [slicerl.Problem(split, [{"role": "user", "content": split}], "seven")]


@pytest.fixture
def given(model, tmp_path):
    limits = {"sampling.max_prompt_tokens": 32, "env.grader_processes": 0}
    return {"model.name": model, "run_dir": str(tmp_path / "run"), **limits}


@pytest.fixture
def here(monkeypatch):
    """Plays in this process, which saves the seconds that another needs to start."""

    async def run(self, function, *args):
        if function is episode.trial_episode:
            return await asyncio.to_thread(function, *args)
        return await usual(self, function, *args)

    usual = episode.GradingPool.run
    monkeypatch.setattr(episode.GradingPool, "run", run)
    monkeypatch.setattr(episode, "has_threads", lambda: False)


def test_a_typo_in_play_stops_train_before_anything_starts(given, tmp_path):
    (tmp_path / "task.py").write_text(SCRIPT)
    _, err = runs.finish(runs.start("train", tmp_path / "task.py", *runs.flags(given)), 2)
    assert f"no attribute 'anwser' ({tmp_path}/task.py, line 11)" in err
    assert "Did you mean answer?" in err and "Traceback" not in err
    assert not (tmp_path / "run").exists()


def test_what_play_does_to_its_environment_does_not_reach_the_run(given, tmp_path):
    class Opening(slicerl.Dataset):
        async def play(self, problem, policy):
            type(self).client = threading.Lock()
            with open(tmp_path / "played", "a") as log:
                log.write(await policy.reply(problem.messages))
            return 1

    found = check(given, Opening(train=[{"question": "hi", "answer": 7}]))
    assert (found.errors, found.warnings) == ([], [])
    assert (tmp_path / "played").read_text() == "7"
    assert not hasattr(Opening, "client")


NOTES = {}


def set_state(value):
    return lambda env: setattr(env, "state", value)


async def score_by_notes(problem, outcomes, run):
    return [1] * len(outcomes)


@pytest.mark.parametrize(
    ("attributes", "act", "said"),
    [
        ({"state": []}, lambda env: env.state.append(1), "changes the attribute `state`"),
        ({"state": itertools.count()}, lambda env: next(env.state), "changes the attribute"),
        ({}, set_state(1), "changes the attribute `state`"),
        ({}, lambda env: NOTES.update(calls=NOTES.get("calls", 0) + 1), "the global `NOTES`"),
        ({"state": None, "score_group": score_by_notes}, set_state("a note"), "changes the"),
        ({"state": asyncio.Semaphore(2)}, id, "a Semaphore in the attribute `state` of Stateful"),
        ({"state": None}, lambda env: set_state(asyncio.Lock())(env), "a Lock in"),
        ({"state": random.Random(0)}, id, "a Random in"),
        ({"state": np.random.default_rng()}, id, "a Generator in"),
        ({"state": None}, set_state({"a": "cache"}), None),
        ({"state": [1, {"a": 2}]}, lambda env: (env.state[0], random.random()), None),
        ({"state": random.choice}, lambda env: env.state("ab"), None),
        ({"state": [], "shared_process": True}, lambda env: env.state.append(1), None),
        ({"state": [], "shared_process": False}, lambda env: env.state.append(1), None),
    ],
)
@pytest.mark.filterwarnings("ignore:Pickle, copy, and deepcopy support")
def test_episodes_that_share_state_share_a_process(given, here, attributes, act, said):
    class Stateful:
        problems = Task.problems

        async def play(self, problem, policy):
            act(self)
            return len(await policy.reply(problem.messages))

    env = Stateful()
    vars(env).update(attributes)
    found = check(given, env)
    assert [said in warning for warning in found.warnings] == [True] * bool(said)
    assert found.job.shared_lessons == ({""} if said else set())


def test_a_play_that_blocks_on_the_endpoint_is_played_once(given, here, tmp_path):
    found = check(given, plays.Blocking(tmp_path))
    assert (found.errors, found.warnings) == ([], [])
    (episode,) = slicerl.play_scripted(plays.Blocking(tmp_path), ["ok"], config=given)
    assert episode.reward == 3
    assert len(plays.noted(tmp_path / "played")) == 2


def after_a_reply(then):
    async def play(problem, policy):
        return then(await policy.reply(HI))

    return play


async def before_a_reply(problem, policy):
    return await policy.reply(problem.messages[0]["text"])


async def two_turns(problem, policy):
    return len(await policy.reply(HI) + await policy.reply(HI))


async def silent(problem, policy):
    return 1


async def endless(problem, policy):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("play", "said"),
    [
        (before_a_reply, "KeyError: 'text'"),
        (after_a_reply(lambda reply: reply.stirp()), "Did you mean strip?"),
        (after_a_reply(lambda reply: json.parse(reply)), "no attribute 'parse'"),
        (after_a_reply(lambda reply: replly), "'replly' is not defined"),  # noqa: F821
    ],
)
def test_what_no_reply_explains_is_an_error(given, here, play, said):
    found = check(given, Task(play))
    (error,) = found.errors
    assert said in str(error) and __file__ in str(error)
    assert found.warnings == []


def by_level(completions, level, **others):
    return [1] * len(completions)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (Task(after_a_reply(lambda reply: [1.0])), "[1.0], which is not a number"),
        (Task(after_a_reply(str)), "'seven', which is not a number"),
        (slicerl.Dataset(train=[{"prompt": "hi"}], reward_funcs=[by_level]), "needs level"),
        (slicerl.Dataset(train=[{"prompt": "hi"}], reward_funcs=[lambda: [1]]), "returned 1 score"),
    ],
)
def test_taking_or_returning_the_wrong_kind_of_thing_is_an_error(given, here, env, said):
    (error,) = check(given, env).errors
    assert said in str(error)


@pytest.mark.parametrize(
    ("play", "changes", "said"),
    [
        (after_a_reply(int), {}, "The canned reply 'seven' may be the cause"),
        (after_a_reply(lambda reply: re.search(r"\d", reply).group()), {}, "'NoneType' object"),
        (after_a_reply(lambda reply: None), {}, "got no grade"),
        (two_turns, {}, "attribute max_turns"),
        (silent, {}, "without a reply"),
        (endless, {"env.episode_timeout": 0.2}, "gave up on play after 0.2 s, while it waited at"),
        (before_a_reply, ON_SLICES, "unless workers have what this host lacks"),
    ],
)
def test_what_the_reply_or_this_host_may_explain_is_a_warning(given, here, play, changes, said):
    found = check(given | changes, Task(play))
    assert found.errors == []
    (warning,) = found.warnings
    assert said in warning


def test_each_lesson_is_played_and_reward_functions_get_a_whole_group(given, here):
    rows = [{"prompt": "hi"}]
    lessons = {
        "sound": Task(after_a_reply(len)),
        "short": slicerl.Dataset(train=rows, reward_funcs=[lambda completions: [1]]),
        "broken": Task(before_a_reply),
    }
    found = check(given, slicerl.Mixture({k: slicerl.Lesson(v) for k, v in lessons.items()}))
    short, broken = found.errors
    assert "1 score for 8 replies" in short.cause and "On problem broken/train" in broken.cause


def test_what_needs_a_pass_says_how_to_name_the_top_reward(given, here):
    env = Task(after_a_reply(len))
    given |= {"replay.drop_solved": 0.9, "keep_best": "eval_pass@1"}
    found = check(given, env)
    assert ["alarms.top_reward" in error.remedy for error in found.errors] == [True]
    assert ["retires no problem" in warning for warning in found.warnings] == [True]
    found = check(given | {"alarms.top_reward": 5}, env)
    assert (found.errors, found.warnings) == ([], [])


def test_an_evaluation_plays_a_held_out_problem(given, here):
    (error,) = check(given, Task(before_a_reply), trains=False).errors
    assert "On problem eval" in error.cause


def test_a_task_with_no_code_of_the_users_is_not_played(given, monkeypatch):
    monkeypatch.setattr(episode, "Ticket", None)
    assert check(given | {"env.type": "arithmetic"}).errors == []
