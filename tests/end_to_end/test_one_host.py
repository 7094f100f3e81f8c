"""Engines that share one host's devices, with and without Ray."""

import json
import os
import signal

import jax
import pytest

import slicerl
from slicerl.errors import RunError
from tests import runs


def colocate(monkeypatch):
    """On a CPU, local mode would give each engine a process."""
    monkeypatch.setattr("slicerl.cluster.supervisor.is_colocated", lambda *_, **__: True)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")  # As many as debug mode has in these tests.


def kill(name):
    import ray

    from slicerl.cluster.ray_compat import actor_process

    os.kill(actor_process(ray.get_actor(name)).pid, signal.SIGKILL)


@pytest.mark.slow
def test_one_process_for_all_engines_survives_losses_with_the_same_bits(
    model, tmp_path, monkeypatch
):
    colocate(monkeypatch)
    settings = {"steps": 5, "checkpoint_every": 1, "eval__every": 2}
    calm = runs.values(model, tmp_path / "calm", **settings)
    runs.train(calm)
    victims = {1: "slicerl/rollout-0/controller", 3: "slicerl/engines/0/host-0"}

    def on_step(metrics):
        if victim := victims.pop(metrics["step"], None):
            kill(victim)

    rough = runs.values(model, tmp_path / "rough", cluster__mode="local", **settings)
    run = slicerl.train(rough, on_step=on_step)
    assert not victims
    incarnations = [row["incarnation"] for row in run.metrics()]
    assert incarnations[:3] == [1, 1, 1], "A lost controller rolls nothing back."
    assert incarnations[-1] == 2
    assert runs.final_state(rough["run_dir"]) == runs.final_state(calm["run_dir"])


def test_evaluations_get_their_own_versions_while_training_goes_on(model, tmp_path):
    given = runs.values(model, tmp_path, replay__max_lag=2, eval__every=1)
    history = runs.train(given)
    assert [record["version"] for record in history.evaluations()] == [0, 1, 2, 3, 4]


def test_running_out_of_memory_gives_cause_and_remedy(model, tmp_path, monkeypatch):
    def exhausted(self, *_):
        said = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.5GiB.\nBuffers: ..."
        raise jax.errors.JaxRuntimeError(said)

    monkeypatch.setattr("slicerl.learner.engine.LearnerEngine.forward_backward", exhausted)
    with pytest.raises(RunError) as raised:
        runs.train(runs.values(model, tmp_path))
    assert type(raised.value) is RunError
    cause, remedy = str(raised.value).split("\n")
    assert "The learner ran out of device memory" in cause
    assert "9.5GiB" in cause
    assert "learner.microbatch_tokens" in remedy


@pytest.mark.slow
def test_an_evaluation_alone_has_two_samplers_in_one_process(model, tmp_path, monkeypatch, capsys):
    colocate(monkeypatch)
    given = runs.values(model, tmp_path, cluster__rollout_workers=2, eval__temperature=0)
    expected, found = (
        json.loads(
            runs.command(capsys, "eval", "--json", *runs.flags(given | {"cluster.mode": mode}))
        )
        for mode in ("debug", "local")
    )
    assert found["by_problem"] == expected["by_problem"]
