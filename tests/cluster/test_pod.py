"""The whole product on pretend slices. The tests share one cluster, and leave it as it was."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import signal
import sys
import time
import types
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from benchmarks import faults_experiment
from benchmarks.faults import Fault, Trial
from slicerl.checkpoints import tensors
from slicerl.cluster.connection import connect
from slicerl.cluster.handshake import Handshake
from slicerl.concurrency import until_done
from slicerl.config import ClusterConfig, Config
from slicerl.devices.hardware import SliceType
from slicerl.driver import launch
from slicerl.driver.experiment import Experiment
from slicerl.errors import InputError, LostError, RunError
from slicerl.rundir.history import History
from slicerl.rundir.records import read_record
from slicerl.weights import pieces
from tests import runs, tiny
from tests.cluster.pretend import pretend_cluster, wait_for

SECRETS = {"HF_TOKEN": f"hf_{secrets.token_hex(16)}", "WANDB_API_KEY": secrets.token_hex(20)}
LEARNER = "v5litepod-4"
ROLLOUT = "v6e-4"
STEPS = 30
LEARNING = {"sampling.prompts_per_step": 4, "learner.learning_rate": 0.01}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pod():
    with pretend_cluster(dashboard=True, head_variables=SECRETS) as pod:
        pod.add_slice("big", LEARNER, hosts=2)
        pod.add_slice("pair", ROLLOUT, hosts=2)
        pod.add_slice("single", ROLLOUT)
        yield pod


@dataclass
class Finished:
    history: History
    output: str


@pytest.fixture(scope="module")
def job(pod, tmp_path_factory):
    """A submitted job that meets three faults. It asks for three rollout workers, and gets two."""
    folder = tmp_path_factory.mktemp("job")
    files = tmp_path_factory.mktemp("files")
    (files / "benchmarks").mkdir()
    shutil.copy(faults_experiment.__file__, files / "benchmarks")
    shutil.copy(Path(__file__).with_name("two_workers.py"), files)
    variables = json.dumps({"env_vars": {"FAULT_SIGNALS": str(folder / "signals")}})
    submit = ["env", f"RAY_ADDRESS={pod.dashboard}", "ray", "job", "submit"]
    submit += [f"--working-dir={files}", f"--runtime-env-json={variables}"]
    settings = LEARNING | {
        "steps": STEPS,
        "checkpoint_every": 1,
        "keep_checkpoints": STEPS,
        "env.max_open_episodes": 16,
        "cluster.mode": "auto",
        "cluster.learner_slice": LEARNER,
        "cluster.rollout_slice": ROLLOUT,
        "cluster.rollout_workers": 3,
        "cluster.watchdog_seconds": 4,
    }
    trial = Trial(pod, folder, settings, "0", command=[*submit, "--", "python", "two_workers.py"])
    faults = [
        Fault("kill", "buffer"),
        Fault("freeze", "rollout host"),
        Fault("kill", "learner host", "save"),
    ]
    history = trial.run(faults, print)
    print(trial.log)
    return Finished(history, trial.log)


def test_a_submitted_job_learns_on_three_slices(job):
    rewards = [step["reward"] for step in job.history.steps()]
    assert len(rewards) == STEPS
    assert np.mean(rewards[:3]) < 0.1 and np.mean(rewards[-3:]) > 0.5
    assert "The learner is up on slice big (2 hosts)." in job.output
    assert "up on slice pair (2 hosts)" in job.output
    assert "up on slice single (1 host)" in job.output
    assert f"Waiting for 1 {ROLLOUT} slice for rollout-2. The cluster has" in job.output
    parts = set().union(*(row["metrics"] for row in job.history.rollouts()))
    assert parts == {"on pair", "on single", "secrets"}


def test_each_fault_is_named_and_nothing_else_is_blamed(job):
    _, buffer, learner = (start["cause"] for start in job.history.starts.values())
    assert buffer.startswith("The replay buffer")
    assert "of the learner (slice big) died" in learner
    (failure,) = job.history.failures()
    assert "of rollout-0" in failure["cause"] and "is frozen" in failure["cause"]
    assert f"restart: {learner}" in job.output
    assert f"replaced: {failure['cause']}" in job.output
    redone = sum(step["redone_groups"] for step in job.history.steps())
    assert f"Tickets: {4 * STEPS} trained, 0 failed, {redone} redone. Restarts: 2." in job.output


def test_weights_arrive_exactly_on_other_meshes(job):
    by_lag = [step["mismatch_by_lag"] for step in job.history.steps()]
    mismatches = [mismatch["0"] for mismatch in by_lag if "0" in mismatch]
    assert mismatches and max(mismatches) < 1e-8


def first_moments(history, hosts):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    (folder,) = Path(history.run_dir).glob("checkpoints/step-00000001-*")
    files = read_record(f"{folder}/checkpoint.json")["files"]
    assert len(files) == hosts
    saved = tensors.from_folder(str(folder), files)
    shapes = {name: shape for name, shape in saved.shapes().items() if "/mu/" in name}
    return {name: saved.read(name, pieces.whole(shape)) for name, shape in shapes.items()}


def test_two_hosts_compute_the_gradient_of_one(job, model, tmp_path):
    changes = {"run_dir": str(tmp_path), "model.name": model, "steps": 1, "cluster.mode": "debug"}
    config = faults_experiment.make_config(tmp_path)
    launch.train(Experiment.of(config, faults_experiment.Letters(tmp_path), LEARNING | changes))
    alone = History.open(str(tmp_path))
    tokens = [row["tokens"] for row in alone.rollouts(0)]
    assert [row["tokens"] for row in job.history.rollouts(0)] == tokens

    sharded = first_moments(job.history, hosts=2)
    whole = first_moments(alone, hosts=1)
    assert sharded.keys() == whole.keys()
    assert len(whole) == len(tiny.make_weights(tiny.make_config()))
    for name, expected in whole.items():
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(sharded[name], expected, atol=tolerance, err_msg=name)
    norm = alone.steps()[0]["grad_norm"]
    assert job.history.steps()[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_secrets_reach_the_workers_and_no_file(pod, job):
    lengths = {row["metrics"]["secrets"] for row in job.history.rollouts()}
    assert lengths == {len("".join(SECRETS.values()))}
    files = runs.contents(pod.home) | runs.contents(job.history.run_dir)
    assert any(path.name.startswith("runtime_env") for path in files)
    for where, content in (files | {"the output": job.output.encode()}).items():
        assert not any(secret.encode() in content for secret in SECRETS.values()), where


@pytest.fixture
def attached(pod):
    with connect(Config(cluster=ClusterConfig(mode="attach"))):
        yield


def test_an_environment_that_a_worker_cannot_import_is_an_input_error(attached, monkeypatch):
    from slicerl.cluster.calls import outcome
    from slicerl.cluster.rollout_actor import Controller

    module = types.ModuleType("only_here")
    module.Task = type("Task", (), {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", module)
    env = cloudpickle.dumps(module.Task())
    handshake = Handshake.of_driver(compare_source=False)
    controller = Controller.spawn()
    starting = controller.start.remote("rollout-0", handshake, cloudpickle.dumps(None), env, [])
    named = "cannot be loaded by rollout-0: ModuleNotFoundError: No module named 'only_here'"
    with pytest.raises(InputError, match=named):
        asyncio.run(outcome(starting, "the controller"))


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
        try:
            with pytest.raises(LostError, match=f"the host is frozen: process {pid}"):
                await watching
        finally:
            os.kill(pid, signal.SIGKILL)

    asyncio.run(play())


def test_later_hosts_get_weights_from_earlier_ones_and_from_the_learner_if_those_are_lost(attached):
    import ray

    from slicerl.cluster.buffer import DriverBufferClient
    from slicerl.cluster.object_store import ObjectStore

    @ray.remote(num_cpus=0, max_concurrency=2)
    class Host:
        def fetch(self, handles):
            return [int(arrays[0].sum()) for arrays in ObjectStore().get(handles)]

    async def play():
        buffer = DriverBufferClient(Config())
        await buffer.reset(1)
        handles = [ObjectStore().put([np.full(2**18, value, np.int32)]) for value in (1, 2)]
        originals = [handle.ref for handle in handles]
        first, second = Host.remote(), Host.remote()
        assert await buffer.actor.sources.remote(first, originals) == originals
        copies = await buffer.actor.sources.remote(second, originals)
        assert not set(copies) & set(originals)
        assert [arrays[0][0] for arrays in await asyncio.gather(*copies)] == [1, 2]
        assert await buffer.actor.sources.remote(first, originals) == copies
        ray.kill(second)  # It would serve the next two.
        assert await first.fetch.remote(handles) == [2**18, 2**19]
        ray.kill(buffer.actor)
        assert await first.fetch.remote(handles) == [2**18, 2**19]

    asyncio.run(play())


@pytest.fixture
def mend_pair(pod):
    """Brings back the second host of the slice `pair`. It is also called after the test."""

    def mend():
        if ("pair", 1) not in pod.nodes:
            pod.add_host("pair", ROLLOUT, 1, hosts=2)

    yield mend
    mend()


@pytest.mark.filterwarnings("ignore:os.fork")  # Ray forks to start a node, and JAX may be loaded.
def test_only_whole_slices_are_reserved_and_a_missing_one_is_asked_for(
    pod, attached, mend_pair, caplog
):
    from slicerl.cluster.slices import SliceAllocator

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
            mend_pair()
            assert await waiting == "pair"

    async def main():
        slices = SliceAllocator(timeout_minutes=3)
        await until_done(play(slices), slices.run())
        impatient = SliceAllocator(timeout_minutes=0.01)
        with pytest.raises(
            RunError, match=r"Gave up waiting for 1 v5litepod-1 slice.* 1 v5litepod-4 free"
        ):
            await until_done(name_of_next(impatient, SliceType.parse("v5e-1")), impatient.run())

    with caplog.at_level(logging.INFO, "slicerl"):
        asyncio.run(main())
    assert f"Waiting for 1 {ROLLOUT} slice for the test." in caplog.text
    assert f"1 {ROLLOUT} broken" in caplog.text
    wait_for(lambda: not pod.groups(), "every group to be removed")
