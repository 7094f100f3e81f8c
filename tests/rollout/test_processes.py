"""Whatever `play` does, it runs once, costs only its own episode, and leaves nothing behind."""

import dataclasses
import os
import signal
import time

import pytest

from slicerl import Dataset, RunError
from slicerl.rundir.history import History
from tests import engines, runs, tiny
from tests.rollout import plays
from tests.rollout.plays import noted
from tests.rollout.scripted import gone, play_groups, played_group, played_together

SHORT = {"env.episode_timeout": 0.5, "sampling.max_new_tokens": 40}
ROOMY = SHORT | {"env.episode_timeout": 60}
PLACES = ["own process", "shared process", "debug mode"]


def played(model, folder, groups, values=SHORT, place="own process", kind=None, after=None):
    """Plays groups one after another. Each episode runs the function of `plays` that is named."""
    names = [name for group in groups for name in group]

    def says(request):
        return [*tiny.ids(names[request.episode].replace("_", " ")), tiny.END]

    kind = kind or (plays.SharingPlays if place == "shared process" else plays.Plays)
    samples = [range(len(group)) for group in groups]
    options = {"says": says, "in_processes": place != "debug mode", "after": after}
    episodes, _ = play_groups(model, kind(folder), samples, values, **options)
    assert len(noted(folder / "played")) == len(names)
    return episodes


def programs_are_gone(folder, count):
    """A check to make while the worker still runs."""

    def check():
        pids = noted(folder / "programs")
        assert len(pids) == count
        assert all(map(gone, pids))

    return check


@pytest.mark.parametrize("place", PLACES)
def test_episodes_that_overrun_have_no_grade_and_the_others_keep_theirs(model, tmp_path, place):
    lines = {
        "waiting": "while it waited at .. in waiting: await asyncio.Event().wait()",
        "deaf": "while it waited at .. in deaf: await asyncio.sleep(1000)",
        "sleeping": "while it blocked the event loop, at .. in sleeping: time.sleep(1000)",
        "spinning": "while it blocked the event loop, at .. in spin: ",
    }
    episodes = played(model, tmp_path, [["prompt", *lines, "prompt"], ["prompt"]], place=place)
    assert [episode.reward for episode in episodes] == [1, None, None, None, None, 1, 1]
    for episode, line in zip(episodes[1:], lines.values(), strict=False):
        how, where = line.split("..")
        assert f"env.episode_timeout (0.5 s) {how}{plays.__file__}, line" in episode.error
        assert where in episode.error
    before = time.process_time()
    time.sleep(0.1)
    assert time.process_time() - before < 0.02  # No thread of this process spins on.
    if place == "own process":  # Elsewhere a neighbour may hold the loop that it cleans up on.
        assert (tmp_path / "cleaned up").exists()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "name", ["with_programs", "with_programs_in_a_thread", "with_system", "with_multiprocessing"]
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_time_out_ends_the_episode_s_programs(model, tmp_path, place, name):
    after = programs_are_gone(tmp_path, 2)
    episodes = played(model, tmp_path, [[name, "prompt"]], place=place, after=after)
    assert [episode.reward for episode in episodes] == [None, 1]


@pytest.mark.parametrize("place", PLACES)
def test_programs_end_with_an_episode_that_returns(model, tmp_path, place):
    after = programs_are_gone(tmp_path, 2)
    episodes = played(
        model, tmp_path, [["leaving_programs"], ["prompt"]], ROOMY, place, after=after
    )
    assert [episode.reward for episode in episodes] == [1, 1]


def test_threads_end_with_their_episode(model, tmp_path):
    after = programs_are_gone(tmp_path, 2)
    episodes = played(model, tmp_path, [["with_thread", "leaving_a_thread"]], after=after)
    assert [episode.reward for episode in episodes] == [None, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "groups"),
    [
        ("own process", [["backtracking", "prompt"]]),
        ("shared process", [["backtracking"], ["prompt"]]),
    ],
)
def test_native_code_that_never_lets_go_is_killed(model, tmp_path, place, groups):
    stuck, other = played(model, tmp_path, groups, place=place)
    assert (stuck.reward, other.reward) == (None, 1)
    assert "env.episode_timeout" in stuck.error


@pytest.mark.slow
def test_a_blocked_thread_that_wakes_after_its_time_out_runs_no_episode(model, tmp_path):
    groups = [["waking", "prompt"], *[["waiting", "prompt"]] * 5]
    episodes = played(model, tmp_path, groups, place="debug mode")
    assert [episode.reward for episode in episodes] == [None, 1] * 6
    assert not (tmp_path / "went on").exists()


def test_a_crash_costs_only_its_episode(model, tmp_path):
    groups = [["exiting", "prompt", "segfaulting"], ["prompt"]]
    episodes = played(model, tmp_path, groups, ROOMY, after=programs_are_gone(tmp_path, 2))
    assert [episode.reward for episode in episodes] == [None, 1, None, 1]
    assert episodes[0].error == "play did not return: its process died (exit status 3)"
    assert "Segmentation fault" in episodes[2].error


def test_a_shared_process_that_crashes_is_replaced(model, tmp_path):
    episodes = played(model, tmp_path, [["exiting"], ["prompt"]], ROOMY, "shared process")
    assert [episode.reward for episode in episodes] == [None, 1]


def test_an_exception_comes_back_with_its_traceback(model, tmp_path):
    with pytest.raises(RunError, match=r"(?s)plays.py\", line \d+, in raising.*KeyError: 'typo'"):
        played(model, tmp_path, [["raising"]], ROOMY)


def test_score_group_has_the_time_out_too(model, tmp_path):
    after = programs_are_gone(tmp_path, 2)
    episodes = played(model, tmp_path, [["prompt"] * 2], kind=plays.StuckScoring, after=after)
    assert [episode.reward for episode in episodes] == [None, None]
    assert episodes[0].error.startswith("score_group ran out of env.episode_timeout")


def test_processes_are_reused_and_differ_in_their_random_numbers(model, tmp_path, capfd):
    episodes = played(model, tmp_path, [["pid"]] * 3 + [["talking"] * 4], ROOMY)
    assert len({episode.reward for episode in episodes[:3]} - {os.getpid()}) == 1
    assert len({episode.reward for episode in episodes[3:]}) == 4
    out, err = capfd.readouterr()
    assert (out.count("printed"), err.count("logged")) == (4, 4)


def test_async_graders_share_one_process_that_is_not_the_worker_s(model):
    env = Dataset(train=[{"question": "hi", "answer": 1}], grader=plays.Judge())
    episodes, _ = played_group(model, env, range(4), in_processes=True)
    pids, calls = zip(*(divmod(episode.reward, 100) for episode in episodes), strict=True)
    assert sorted(calls) == [1, 2, 3, 4]
    assert len(set(pids) - {os.getpid()}) == 1


@pytest.mark.parametrize("count", [8, pytest.param(512, marks=pytest.mark.slow)])
def test_episodes_that_block_are_open_together_and_played_once(model, tmp_path, count):
    env = plays.Blocking(tmp_path, together=count)
    episodes, _ = played_group(model, env, range(count), {"sampling.slots": 8}, in_processes=True)
    assert [(episode.reward, episode.sampled_tokens) for episode in episodes] == [(3, 3)] * count
    assert len(noted(tmp_path / "played")) == count


def test_in_debug_mode_episodes_get_threads_once_one_has_blocked_on_a_reply(
    model, tmp_path, caplog
):
    env = plays.Blocking(tmp_path)
    values = {"env.episode_timeout": 2, "sampling.max_new_tokens": 300}

    def wait_for_each_other():
        env.together = 5

    options = {"says": tiny.ids("z") * 300, "after": wait_for_each_other}
    episodes, _ = play_groups(model, env, [[0], range(4)], values, **options)
    assert [episode.reward for episode in episodes] == [300] * 5
    assert len(noted(tmp_path / "played")) == 5
    assert caplog.text.count("a thread and an event loop of its own") == 1


@pytest.mark.slow
def test_episodes_that_share_state_get_threads_too(model, tmp_path, caplog, monkeypatch):
    make_job = engines.make_job

    def sharing(*given):
        return dataclasses.replace(make_job(*given), shared_lessons=frozenset({""}))

    monkeypatch.setattr(engines, "make_job", sharing)
    values = {"env.episode_timeout": 2, "sampling.max_new_tokens": 300}
    options = {"says": tiny.ids("z") * 300, "in_processes": True}
    episodes, _ = play_groups(model, plays.Blocking(tmp_path), [[0], range(4)], values, **options)
    assert [episode.reward for episode in episodes] == [300] * 5
    assert len(set(noted(tmp_path / "played")) - {os.getpid()}) == 1
    assert caplog.text.count("a thread and an event loop of its own") == 1


def test_waits_for_the_sampler_are_not_charged(model):
    async def play(problem, policy):
        return len(await policy.reply(problem.messages))

    values = {"env.episode_timeout": 0.3, "sampling.max_new_tokens": 400}
    began = time.monotonic()
    (episode,), _ = played_together(model, [play], values, says=tiny.ids("z") * 400)
    assert time.monotonic() - began > 0.6
    assert episode.reward == 400


def test_a_graders_own_time_is_charged_but_not_the_wait_for_its_process(model):
    def grading_for(seconds):
        async def play(problem, policy):
            await policy.reply(problem.messages)
            await policy.run(time.sleep, seconds)
            return 1

        return play

    graded = map(grading_for, [0.1] * 8 + [5])
    episodes, _ = played_together(model, graded, SHORT | {"env.grader_processes": 1})
    assert [episode.reward for episode in episodes] == [1] * 8 + [None]


STUCK = """
import asyncio, pathlib, time
import slicerl
from tests.rollout import plays

class Stuck(plays.Plays):
    async def play(self, problem, policy):
        await policy.reply(problem.messages)
        if pathlib.Path({run_dir!r}).exists():  # The check plays before it does.
            plays.note(self.folder / "played", __import__("os").getpid())
            plays.start_programs(self.folder)
            await asyncio.to_thread(time.sleep, 1000)
        return 1

env = Stuck(pathlib.Path({folder!r}))
config = slicerl.Config()
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["local", "debug"])
@pytest.mark.parametrize("ending", ["time-out", "SIGTERM", "SIGINT", "SIGKILL"])
def test_nothing_outlives_the_run(model, tmp_path, mode, ending):
    values = runs.values(model, tmp_path, steps=1, cluster__mode=mode)
    values = {name: value for name, value in values.items() if not name.startswith("env.")}
    values |= {"sampling.prompts_per_step": 1, "sampling.group_size": 2, "eval.problems": 0}
    values["env.episode_timeout"] = 3 if ending == "time-out" else 1000
    script = tmp_path / "stuck.py"
    script.write_text(STUCK.format(run_dir=values["run_dir"], folder=str(tmp_path)))
    driver = runs.start("train", script, *runs.flags(values), cwd=runs.ROOT)
    try:
        runs.wait_for(lambda: len(noted(tmp_path / "programs")) == 4, driver)
        if ending != "time-out":
            driver.send_signal(getattr(signal, ending))
        # This also waits for every process that holds the driver's output open.
        _, err = driver.communicate(timeout=120)
    finally:
        driver.kill()
    assert driver.returncode == {"time-out": 0, "SIGKILL": -9}.get(ending, 1), err
    assert all(gone(pid, 30) for name in ("programs", "played") for pid in noted(tmp_path / name))


STATEFUL = """
import random
import jax.numpy as jnp
import slicerl

SCALE = jnp.ones(4)  # This starts JAX, which does not survive a fork.

class Notes:
    def __init__(self):
        self.random = random.Random(0)
        self.notes = []

    def problems(self, split):
        return [slicerl.Problem("p", [{"role": "user", "content": "hi"}])] * (split == "train")

    async def play(self, problem, policy):
        await policy.reply(problem.messages)
        self.notes.append(self.random.random())
        return float((SCALE @ jnp.ones((4, 4))).sum())

    async def score_group(self, problem, outcomes, run):
        return [one.score.reward + len(set(self.notes)) for one in outcomes]

env = Notes()
config = slicerl.Config()
"""


@pytest.mark.slow
def test_an_environment_with_state_and_jax_works_as_in_one_process(model, tmp_path):
    values = runs.values(model, tmp_path, steps=1, cluster__mode="local")
    values = {name: value for name, value in values.items() if not name.startswith("env.")}
    values |= {"sampling.prompts_per_step": 1, "sampling.group_size": 4, "eval.problems": 0}
    (tmp_path / "notes.py").write_text(STATEFUL)
    runs.finish(runs.start("train", tmp_path / "notes.py", *runs.flags(values)))
    rewards = [one["reward"] for one in History.open(values["run_dir"]).rollouts(0)]
    assert rewards == [16 + 4] * 4
