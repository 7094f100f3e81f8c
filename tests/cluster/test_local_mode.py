"""A private Ray, and a live run on one with two workers, which an error in `play` ends."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from slicerl import InputError
from slicerl.checkpoints import store
from slicerl.devices.backend import environment
from slicerl.rundir.history import History
from tests import runs

SCRIPT = """
import asyncio
import os

import slicerl


class Task(slicerl.Dataset):
    async def play(self, problem, policy):
        await asyncio.sleep(0.3)
        reward = await super().play(problem, policy)
        if os.path.exists("fail"):
            raise KeyError("no such tool")
        return reward


config = slicerl.Config()
env = Task(train="train.jsonl", grader={grader!r})
"""


@dataclass
class Ended:
    history: History
    err: str
    refusal: InputError
    """What a second run in the same directory got, while this one was live."""
    live_metrics: list
    """What `slicerl metrics` printed then."""


@pytest.fixture(scope="module")
def ended(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    (folder / "script.py").write_text(SCRIPT.format(grader=runs.GRADER))
    given = runs.values(model, folder, steps=10_000, replay__max_lag=2)
    given |= {"cluster.mode": "local", "cluster.rollout_workers": 2, "alarms.no_signal_steps": 0}
    flags = runs.flags({name: given[name] for name in given if not name.startswith("env.")})
    flags += ["--env.grader_processes", "1"]
    flags += ["--checkpoint_every", "10000"]
    with environment({"RAY_TMPDIR": str(folder)}):
        process = runs.start("train", "script.py", *flags, cwd=folder)
    try:
        runs.wait_for(lambda: runs.steps_logged(given["run_dir"]) >= 6, process)
        with pytest.raises(InputError) as refused:
            runs.train(given)
        printed, _ = runs.finish(runs.start("metrics", given["run_dir"]))
        (folder / "fail").touch()
        _, err = runs.finish(process, 1)
    finally:
        process.kill()
    live_metrics = [json.loads(line) for line in printed.splitlines()]
    return Ended(History.open(given["run_dir"]), err, refused.value, live_metrics)


def test_a_live_run_can_be_read_and_a_second_one_is_refused(ended):
    assert "Another run is live" in ended.refusal.cause
    assert len(ended.live_metrics) >= 6


def test_two_workers_keep_within_the_lag(ended):
    assert {row["max_lag"] for row in ended.history.steps()} <= {0, 1, 2}


def test_an_error_in_play_ends_the_run_with_its_line_and_is_not_tried_again(ended):
    assert "An error in rollout-" in ended.err
    assert 'script.py", line 13, in play' in ended.err
    assert "KeyError: 'no such tool'" in ended.err
    assert len(ended.history.starts) == 1
    assert ended.history.failures() == []


def test_the_finished_steps_are_saved_before_the_error_ends_the_run(ended):
    steps = len(ended.history.steps())
    assert store.newest(ended.history).step == steps
    assert f"The checkpoint at step {steps} is saved" in ended.err


def test_rays_logs_outlive_a_failure(ended):
    folder = Path(re.search(r"Ray's logs are in (.*)\.", ended.err)[1])
    assert any(folder.glob("session_2*/logs/raylet.out"))


BYSTANDERS = """
import subprocess, threading

from slicerl.cluster.connection import private_ray

children = []


def start_one():
    children.append(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL))


start_one()
threading.Timer(2, start_one).start()  # While Ray starts, as a tracker's thread would.
try:
    with private_ray():
        import ray

        start_one()
        print(ray.get(ray.remote(lambda: 6 * 7).remote()))
    print([child.poll() for child in children])
finally:
    for child in children:
        child.kill()
"""


def test_a_private_ray_takes_a_long_tmpdir_and_leaves_only_the_scripts_own_processes(tmp_path):
    long = tmp_path / ("t" * 78)
    long.mkdir()
    done = subprocess.run(
        [sys.executable, "-c", BYSTANDERS],
        env=os.environ | {"TMPDIR": str(long)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.stdout == "42\n[None, None, None]\n", done.stderr
    assert list(long.iterdir()) == []
