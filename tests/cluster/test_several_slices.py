import subprocess

import pytest

from benchmarks.faults import EXPERIMENT
from slicerl.rundir.history import History
from tests import runs, tiny
from tests.cluster.pretend import pretend_cluster


@pytest.mark.slow
def test_a_learner_spans_two_slices(tmp_path, monkeypatch):
    settings = {
        "run_dir": tmp_path / "run",
        "steps": 10,
        "model.name": tiny.make_model(tmp_path / "model"),
        "sampling.prompts_per_step": 4,
        "learner.learning_rate": 0.01,
        "replay.max_lag": 0,
        "cluster.learner_slices": 2,
        "cluster.learner_slice": "v6e-1",
        "cluster.rollout_slice": "v6e-1",
    }
    command = [*EXPERIMENT, *runs.flags(settings)]
    monkeypatch.setenv("FAULT_SIGNALS", str(tmp_path))
    with pretend_cluster() as pod:
        for name in "abc":
            pod.add_slice(name, "v6e-1")
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "The learner is up on slices a and b (2 hosts)." in done.stderr
    steps = History.open(str(tmp_path / "run")).steps()
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2
    assert max(step["mismatch_kl"] for step in steps) < 1e-8
