"""env.episode_timeout, whatever `play` does with its time."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slicerl.errors import GradingError
from slicerl.rollout import timekeeper
from tests import tiny
from tests.rollout.scripted import played_together

SHORT = {"env.episode_timeout": 0.5}


async def prompt(problem, policy):
    await policy.reply(problem.messages)
    await asyncio.sleep(0.01)
    return 1


async def waiting(problem, policy):
    await policy.reply(problem.messages)
    await asyncio.Event().wait()


async def deaf(problem, policy):
    await policy.reply(problem.messages)
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)


async def sleeping(problem, policy):
    await policy.reply(problem.messages)
    time.sleep(1000)


async def spinning(problem, policy):
    async def spin():
        while True:
            pass

    await policy.reply(problem.messages)
    await asyncio.gather(spin())


@pytest.mark.parametrize(
    ("play", "blocks", "line"),
    [
        (waiting, False, "in waiting: await asyncio.Event().wait()"),
        (deaf, False, "in deaf: await asyncio.sleep(1000)"),
        (sleeping, True, "in sleeping: time.sleep(1000)"),
        (spinning, True, "in spin: "),
    ],
)
def test_an_episode_that_overruns_has_no_grade_and_the_others_keep_theirs(
    model, caplog, play, blocks, line
):
    episodes, _ = played_together(model, [prompt, play, prompt], SHORT)
    assert [episode.reward for episode in episodes] == [1, None, 1]
    assert "env.episode_timeout" in episodes[1].error
    assert f"{__file__}, line" in episodes[1].error
    assert line in episodes[1].error
    assert ("blocks the event loop" in caplog.text) == blocks


def test_a_busy_loop_is_interrupted_off_the_main_thread_too(model):
    with ThreadPoolExecutor(1) as thread:
        episodes, _ = thread.submit(played_together, model, [spinning, prompt], SHORT).result()
    assert [episode.reward for episode in episodes] == [None, 1]


def test_what_cannot_be_interrupted_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(timekeeper, "BLOCKED_SECONDS", 0.2)
    given_up = threading.Event()
    manager = timekeeper.Timekeeper(0.2, on_stuck=given_up.set)

    async def play():
        given_up.wait(30)

    async def main():
        with manager.watching():
            await manager.run(play())

    with ThreadPoolExecutor(1) as thread, pytest.raises(GradingError, match="blocked"):
        thread.submit(asyncio.run, main()).result()
    assert given_up.is_set()
    assert "cannot be stopped at" in caplog.text


def test_waits_for_the_sampler_are_not_charged(model):
    values = {"env.episode_timeout": 0.3, "sampling.max_new_tokens": 400}
    began = time.monotonic()
    (episode,), _ = played_together(model, [prompt], values, says=tiny.ids("z") * 400)
    assert time.monotonic() - began > 0.6
    assert episode.reward == 1


def test_a_graders_own_time_is_charged_but_not_the_wait_for_its_process(model):
    def grading_for(seconds):
        async def play(problem, policy):
            await policy.reply(problem.messages)
            await policy.run(time.sleep, seconds)
            return 1

        return play

    plays = map(grading_for, [0.1] * 8 + [5])
    episodes, _ = played_together(model, plays, SHORT | {"env.grader_processes": 1})
    assert [episode.reward for episode in episodes] == [1] * 8 + [None]
