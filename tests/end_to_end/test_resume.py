"""Real processes, real signals, and a real Ray."""

import contextlib
import functools
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from slicerl.rundir.history import History
from tests import runs

STEPS = 30
TIMINGS = ("seconds", "time", "incarnation", "tokens_per_second")


def settings(model, folder):
    given = runs.values(model, folder, steps=STEPS, checkpoint_every=4, eval__every=8)
    return given | {"env.grader_processes": 1, "alarms.top_reward": 1}


def start(given):
    return runs.start("train", *runs.flags(given))


@dataclass
class Outcome:
    metrics: list
    rollouts: list
    state: dict

    @staticmethod
    def of(run_dir):
        history = History.open(run_dir)
        metrics = []
        for row in history.metrics():
            metrics.append({name: row[name] for name in row if not name.endswith(TIMINGS)})
        # Each run has its data in a folder of its own.
        rollouts = [one | {"row": Path(one["row"]).name} for one in history.rollouts()]
        return Outcome(metrics, rollouts, runs.final_state(run_dir))


@dataclass
class Undisturbed:
    outcome: Outcome
    out: str
    err: str


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    given = settings(model, tmp_path_factory.mktemp("undisturbed"))
    out, err = runs.finish(start(given))
    return Undisturbed(Outcome.of(given["run_dir"]), out, err)


def test_a_run_learns_and_says_so_with_no_noise(undisturbed):
    metrics = undisturbed.outcome.metrics
    assert metrics[0]["eval_reward"] < 0.2 < 0.8 < metrics[-1]["eval_reward"]
    for words in ("Before: reward", "After:  reward", "A reply before", "slicerl export"):
        assert words in undisturbed.out
    assert f"step {STEPS}/{STEPS}  reward" in undisturbed.err
    ours = (
        "Model",
        "Each step",
        "The first prompt",
        "  | ",
        "step",
        "Evaluation",
        "Warning: The task",
    )
    assert [line for line in undisturbed.err.splitlines() if not line.startswith(ours)] == []


@pytest.mark.slow
def test_a_run_that_is_interrupted_in_every_way_ends_with_the_same_bits(
    model, tmp_path, undisturbed, monkeypatch
):
    """One run meets them all, since each start costs an import of JAX in every process."""
    (tmp_path / "tpu_logs").mkdir()
    (tmp_path / "tpu_logs" / "tpu_driver.INFO").write_text("libtpu's chatter\n")
    monkeypatch.setenv("TPU_LOG_DIR", str(tmp_path / "tpu_logs"))
    given = settings(model, tmp_path)
    on_ray = given | {"cluster.mode": "local", "steps": 10_000, "checkpoint_every": 10_000}
    run = Path(given["run_dir"])

    kill_once_there_is(["incarnations"], given)
    press_ctrl_c(on_ray)
    # While that checkpoint is being written.
    kill_once_there_is(["incarnations/*/steps/00000009.json", "checkpoints/step-00000012-*"], given)
    kill_between_checkpoints(on_ray | {"steps": STEPS, "checkpoint_every": 4})

    half_written = run / "checkpoints" / "step-00000029-000001"
    half_written.mkdir()
    (half_written / "host-0000-0000.safetensors").write_bytes(b"cut short")
    runs.train(given)
    assert Outcome.of(given["run_dir"]) == undisturbed.outcome
    kept = [path.name[:13] for path in sorted((run / "checkpoints").iterdir())]
    assert kept == ["step-00000028", "step-00000030"]


def kill_once_there_is(patterns, given):
    """Only the last of the files is watched for closely, which takes a core."""
    process = start(given)
    for pattern in patterns:
        every = 0.005 if pattern == patterns[-1] else 0.05
        runs.wait_for(functools.partial(has_file, given, pattern), process, every=every)
    process.kill()
    runs.finish(process, -signal.SIGKILL)


def press_ctrl_c(given):
    """It saves, says so, and leaves no process. Until then Ray has kept to loopback."""
    process = start(given)
    runs.wait_for(lambda: runs.steps_logged(given["run_dir"]) >= 2, process)
    process.send_signal(signal.SIGSTOP)  # So that it gets no further while it is looked at.
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    addresses = set()
    with_jax = 0
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            for link in member.net_connections():
                ends = filter(None, (link.laddr, link.raddr))
                addresses.update(end.ip.removeprefix("::ffff:") for end in ends)
            with_jax += any("jaxlib" in area.path for area in member.memory_maps())
    os.killpg(process.pid, signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    _, err = runs.finish(process, 1)

    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert with_jax == 2
    assert f"checkpoint at step {runs.steps_logged(given['run_dir'])} is saved" in err
    assert "again to resume" in err
    assert "Traceback" not in err
    assert "chatter" not in err
    assert all(map(is_gone, family))


def kill_between_checkpoints(given):
    """SIGKILL leaves no Ray behind."""
    process = start(given)
    try:
        runs.wait_for(lambda: has_file(given, "incarnations/*/steps/00000018.json"), process)
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    runs.wait_for(lambda: all(map(is_gone, family)), seconds=90)
    runs.finish(process, -signal.SIGKILL)


def has_file(given, pattern):
    return any(Path(given["run_dir"]).glob(pattern))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
