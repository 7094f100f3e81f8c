"""Real processes, real signals, and a real Ray."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from slicerl.rundir.history import History
from tests import runs

STEPS = 30
TIMINGS = ("seconds", "time", "incarnation", "tokens_per_second")


def settings(model, folder, **changes):
    return runs.values(model, folder, steps=STEPS, checkpoint_every=4, eval__every=8, **changes)


def outcome(run_dir):
    history = History.open(run_dir)
    rows = [
        {name: value for name, value in row.items() if not name.endswith(TIMINGS)}
        for row in history.metrics()
    ]
    return rows, list(history.rollouts()), runs.final_state(run_dir)


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    given = settings(model, tmp_path_factory.mktemp("undisturbed"))
    out, err = runs.finish(runs.start("train", *runs.flags(given)))
    return outcome(given["run_dir"]), out, err


def test_a_run_learns_and_says_so_with_no_noise(undisturbed):
    (rows, _, _), out, err = undisturbed
    assert rows[0]["eval_reward"] < 0.2 < 0.8 < rows[-1]["eval_reward"]
    assert all(
        word in out
        for word in ("Before: reward", "After:  reward", "A reply before", "slicerl export")
    )
    assert f"step {STEPS}/{STEPS}  reward" in err
    ours = (
        "Model",
        "Each step",
        "The first prompt",
        "  | ",
        "step",
        "Evaluation",
        "Warning: The task",
    )
    assert [line for line in err.splitlines() if not line.startswith(ours)] == []


def test_sigkill_at_any_moment_ends_with_the_same_bits(model, tmp_path, undisturbed):
    given = settings(model, tmp_path)
    run = Path(given["run_dir"])
    moments = [
        lambda: (run / "incarnations").exists(),
        lambda: any(run.glob("checkpoints/step-00000008-*")),  # While it is being written.
        lambda: any(run.glob("incarnations/*/steps/00000018.json")),
    ]
    for has_come in moments:
        process = runs.start("train", *runs.flags(given))
        runs.wait_for(has_come, process)
        process.kill()
        runs.finish(process, -signal.SIGKILL)

    half_written = run / "checkpoints" / "step-00000029-000001"
    half_written.mkdir()
    (half_written / "host-0000-0000.safetensors").write_bytes(b"cut short")
    runs.finish(runs.start("train", *runs.flags(given)))
    assert outcome(run.as_posix()) == undisturbed[0]
    assert [path.name[:13] for path in sorted((run / "checkpoints").iterdir())] == [
        "step-00000028",
        "step-00000030",
    ]


def test_on_ray_ctrl_c_saves_and_cleans_up_and_the_result_is_debug_modes(
    model, tmp_path, undisturbed, monkeypatch
):
    (tmp_path / "tpu_logs").mkdir()
    (tmp_path / "tpu_logs" / "tpu_driver.INFO").write_text("libtpu's chatter\n")
    monkeypatch.setenv("TPU_LOG_DIR", str(tmp_path / "tpu_logs"))
    given = settings(model, tmp_path, cluster__mode="local")
    process = runs.start(
        "train", *runs.flags(given | {"steps": 10_000, "checkpoint_every": 10_000})
    )
    runs.wait_for(lambda: runs.steps_logged(given["run_dir"]) >= 2, process)
    process.send_signal(
        signal.SIGSTOP
    )  # So that it cannot pass the step at which the other run ends.
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    addresses, with_jax = set(), 0
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {
                end.ip
                for link in member.net_connections()
                for end in (link.laddr, link.raddr)
                if end
            }
            with_jax += any("jaxlib" in area.path for area in member.memory_maps())
    os.killpg(process.pid, signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    _, err = runs.finish(process, 1)

    assert addresses and {address.removeprefix("::ffff:") for address in addresses} <= {
        "127.0.0.1",
        "::1",
    }
    assert with_jax == 2
    assert f"checkpoint at step {runs.steps_logged(given['run_dir'])} is saved" in err
    assert "again to resume" in err
    assert "Traceback" not in err
    assert "chatter" not in err
    assert not [
        member
        for member in family
        if member.is_running() and member.status() != psutil.STATUS_ZOMBIE
    ]

    runs.finish(runs.start("train", *runs.flags(given)))
    assert outcome(given["run_dir"]) == undisturbed[0]


def test_a_second_live_run_is_refused_and_sigkill_leaves_no_ray_behind(model, tmp_path):
    given = runs.values(
        model,
        tmp_path,
        steps=10_000,
        cluster__mode="local",
        cluster__rollout_workers=2,
        replay__max_lag=2,
    )
    process = runs.start("train", *runs.flags(given))
    try:
        runs.wait_for(lambda: runs.steps_logged(given["run_dir"]) >= 6, process)
        _, err = runs.finish(runs.start("train", *runs.flags(given)), 2)
        assert "Another run is live" in err
        assert runs.finish(runs.start("metrics", given["run_dir"]))[0].count("\n") >= 6
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()

    def is_gone(member):
        try:
            return member.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    runs.wait_for(lambda: all(map(is_gone, family)), seconds=90)
    runs.finish(process, -signal.SIGKILL)
    assert {row["max_lag"] for row in History.open(given["run_dir"]).steps()} <= {0, 1, 2}
