"""The whole product on pretend slices. The tests share one cluster, and the last ones damage it."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks.faults import Fault, Trial
from slicerl.cluster.connection import connect
from slicerl.config import ClusterConfig, Config
from slicerl.devices.hardware import SliceType
from slicerl.errors import LostError, RunError
from slicerl.rundir.history import History
from slicerl.rundir.records import read_record
from slicerl.weights import pieces
from slicerl.worker.tasks import until_done
from tests import tiny
from tests.cluster.pretend import pretend_cluster, wait_for

LETTERS = Path(__file__).with_name("letters.py")
SECRETS = {"HF_TOKEN": f"hf_{secrets.token_hex(16)}", "WANDB_API_KEY": secrets.token_hex(20)}
LEARNER, ROLLOUT = "v5litepod-4", "v6e-4"
STEPS = 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pod():
    with pretend_cluster(dashboard=True, head_variables=SECRETS) as pod:
        pod.add_slice("big", LEARNER, hosts=2)
        pod.add_slice("pair", ROLLOUT, hosts=2)
        pod.add_slice("single", ROLLOUT)
        yield pod


def flags(**settings):
    return [f"--{name.replace('__', '.')}={value}" for name, value in settings.items()]


@pytest.fixture(scope="module")
def job(pod, model, tmp_path_factory):
    """Asks for three rollout workers, and the cluster has slices for two."""
    files, meeting, run_dir = (
        tmp_path_factory.mktemp(name) for name in ("files", "meeting", "run")
    )
    shutil.copy(LETTERS, files)
    settings = flags(
        run_dir=run_dir,
        model__name=model,
        steps=STEPS,
        checkpoint_every=1,
        keep_checkpoints=STEPS,
        cluster__learner_slice=LEARNER,
        cluster__rollout_slice=ROLLOUT,
        cluster__rollout_workers=3,
    )
    variables = json.dumps({"env_vars": {"MEETING": str(meeting)}})
    submit = ["ray", "job", "submit", "--working-dir", ".", "--runtime-env-json", variables, "--"]
    done = subprocess.run(
        [*submit, "python", LETTERS.name, *settings],
        cwd=files,
        env=os.environ | {"RAY_ADDRESS": pod.dashboard},
        capture_output=True,
        text=True,
        timeout=600,
    )
    output = done.stdout + done.stderr
    print(output)
    assert done.returncode == 0
    return History.open(str(run_dir)), output


def test_a_submitted_job_learns_on_three_slices(pod, job):
    history, output = job
    rewards = [step["reward"] for step in history.steps()]
    assert len(rewards) == STEPS
    assert np.mean(rewards[:3]) < 0.1 and np.mean(rewards[-3:]) > 0.5
    assert "The learner is up on slice big (2 hosts)." in output
    assert "up on slice pair (2 hosts)" in output and "up on slice single (1 host)" in output
    assert f"Waiting for 1 {ROLLOUT} slice for rollout-2. The cluster has" in output
    assert f"Tickets: {4 * STEPS} trained, 0 failed, 0 redone. Restarts: 0." in output
    assert {name for row in history.rollouts() for name in row["metrics"]} == {
        "on pair",
        "on single",
        "secrets",
    }
    wait_for(lambda: not pod.groups() and not pod.actors(), "the job to leave nothing behind")


def test_weights_arrive_exactly_on_other_meshes(job):
    mismatches = [
        step["mismatch_by_lag"]["0"] for step in job[0].steps() if "0" in step["mismatch_by_lag"]
    ]
    assert mismatches and max(mismatches) < 1e-8


def test_two_hosts_compute_the_gradient_of_one(job, model, tmp_path):
    settings = flags(run_dir=tmp_path, model__name=model, steps=1, cluster__mode="debug")
    subprocess.run(
        [sys.executable, LETTERS, *settings],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        check=True,
    )
    runs = job[0], History.open(str(tmp_path))
    assert [row["tokens"] for row in runs[0].rollouts(0)] == [
        row["tokens"] for row in runs[1].rollouts(0)
    ]

    def first_moments(history):
        """After one step, AdamW's first moment is a tenth of the gradient."""
        folder = f"{history.run_dir}/checkpoints/step-00000001-000001"
        files = read_record(f"{folder}/checkpoint.json")["files"]
        saved = pieces.from_folder(folder, files)
        shapes = {name: shape for name, shape in saved.shapes().items() if "/mu/" in name}
        return len(files), {
            name: saved.read(name, pieces.whole(shape)) for name, shape in shapes.items()
        }

    (two_hosts, sharded), (one_host, whole) = map(first_moments, runs)
    assert (two_hosts, one_host) == (2, 1)
    assert sharded.keys() == whole.keys() and len(whole) == len(
        tiny.make_weights(tiny.make_config())
    )
    for name, expected in whole.items():
        np.testing.assert_allclose(
            sharded[name], expected, atol=1e-4 * np.abs(expected).max(), err_msg=name
        )
    assert runs[0].steps()[0]["grad_norm"] == pytest.approx(
        runs[1].steps()[0]["grad_norm"], rel=1e-4
    )


def test_secrets_reach_the_workers_and_no_file(pod, job):
    history, output = job
    assert {row["metrics"]["secrets"] for row in history.rollouts()} == {
        len("".join(SECRETS.values()))
    }
    files = [
        path
        for folder in (pod.home, Path(history.run_dir))
        for path in folder.rglob("*")
        if path.is_file()
    ]
    assert any(path.name.startswith("runtime_env") for path in files)
    for where, content in [
        ("the output", output.encode()),
        *((path, path.read_bytes()) for path in files),
    ]:
        assert not any(secret.encode() in content for secret in SECRETS.values()), where


def test_a_run_survives_faults(pod, tmp_path):
    trial = Trial(pod, tmp_path, {"learner": LEARNER, "rollout": ROLLOUT}, watchdog=4, seed="0")
    faults = [
        Fault("kill", "buffer"),
        Fault("freeze", "rollout host"),
        Fault("kill", "learner host", "save"),
    ]
    history = trial.run(faults, print)
    print(trial.log)
    _, buffer, learner = (start["cause"] for start in history.starts.values())
    assert buffer.startswith("The replay buffer") and "of the learner (slice big) died" in learner
    (loss,) = history.failures()
    assert "of rollout-0" in loss["cause"] and "is frozen" in loss["cause"]
    assert f"restart: {learner}" in trial.log and f"replaced: {loss['cause']}" in trial.log


@pytest.fixture
def attached(pod):
    with connect(Config(cluster=ClusterConfig(mode="attach"))):
        yield


def test_the_watchdog_tells_a_busy_process_from_a_frozen_one(attached):
    from slicerl.cluster.watchdog import Watched, watch

    class Busy(Watched):
        def pid(self):
            return os.getpid()

        def hold_the_interpreter(self, seconds):
            began = time.monotonic()
            sys.setswitchinterval(1000)
            while time.monotonic() - began < seconds:
                pass
            sys.setswitchinterval(0.005)

    async def play():
        actor = Busy.spawn()
        pid = await actor.pid.remote()
        watching = asyncio.create_task(watch(actor, "the host", ClusterConfig(watchdog_seconds=2)))
        await asyncio.sleep(1.5)
        await actor.hold_the_interpreter.remote(8)
        assert not watching.done()
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(LostError, match=f"the host is frozen: process {pid}"):
            await watching

    asyncio.run(play())


def test_only_whole_slices_are_reserved_and_a_missing_one_is_asked_for(pod, attached, caplog):
    from slicerl.cluster.slices import Slices

    kind = SliceType.parse(ROLLOUT)

    def pending():
        return [group["bundles"] for group in pod.groups() if group["state"] == "PENDING"]

    async def name_of_next(slices, wanted=kind):
        async with slices.reserve("the test", wanted) as reservation:
            return reservation.slices[0].name

    async def play(slices):
        async with slices.reserve("one", kind) as first, slices.reserve("two", kind) as second:
            assert [held.slices[0].name for held in (first, second)] == ["pair", "single"]
            pod.remove_host("pair", 1)
            with pytest.raises(LostError, match="a host of slice pair has left"):
                await slices.watch(first)
        async with slices.reserve("three", kind) as third:
            assert third.slices[0].name == "single"
            waiting = asyncio.create_task(name_of_next(slices))
            # The broken slice still has its first host, which must not still the demand.
            asked = [{0: {f"TPU-{ROLLOUT}-head": 1.0}}]
            await asyncio.to_thread(
                wait_for, lambda: pending() == asked, "a request to the autoscaler"
            )
            pod.add_slice("new", ROLLOUT)
            assert await waiting == "new"

    async def main():
        slices, impatient = Slices(3), Slices(0.01)
        await until_done(play(slices), slices.run())
        with pytest.raises(
            RunError, match=r"Gave up waiting for 1 v5litepod-1 slice.* 1 v5litepod-4 free"
        ):
            await until_done(name_of_next(impatient, SliceType.parse("v5e-1")), impatient.run())

    with caplog.at_level(logging.INFO, "slicerl"):
        asyncio.run(main())
    assert (
        f"Waiting for 1 {ROLLOUT} slice for the test." in caplog.text
        and f"1 {ROLLOUT} broken" in caplog.text
    )
    wait_for(lambda: not pod.groups(), "every group to be removed")
