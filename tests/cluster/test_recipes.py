"""Fine-tuning with no rollout slice, and a teacher or a reward model, on pretend slices."""

import json
import os
import signal

import pytest

from slicerl.rundir.history import History
from tests import runs, tiny
from tests.cluster.pretend import pretend_cluster, wait_for
from tests.end_to_end.recipes import on_conversations, with_no_grader
from tests.reference import preferences

pytestmark = pytest.mark.slow

ON_SLICES = {"cluster.mode": "attach", "cluster.platform": "cpu", "cluster.learner_slice": "v6e-1"}


@pytest.fixture(scope="module")
def pod():
    with pretend_cluster() as pod:
        pod.add_slice("learner", "v6e-1")
        pod.add_slice("sampler", "v5litepod-1")
        pod.add_slice("teacher", "v5litepod-4", hosts=2)
        yield pod


def test_fine_tuning_takes_only_the_learners_slice(pod, model, tmp_path):
    given = on_conversations(model, tmp_path) | ON_SLICES
    _, log = runs.finish(runs.start("train", *runs.flags(given)))
    assert "The learner is up on slice learner" in log and "rollout-0" not in log
    rows = History.open(given["run_dir"]).metrics()
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"]


def test_a_lost_teacher_is_replaced_with_no_rollback(pod, model, tmp_path):
    teacher = tiny.make_model(tmp_path / "teacher", "qwen2", seed=1)
    slices = {"cluster.rollout_slice": "v5litepod-1", "teacher.slice": "v5litepod-4"}
    given = with_no_grader(model, teacher, tmp_path, steps=40, replay__max_lag=1)
    process = runs.start("train", *runs.flags(given | ON_SLICES | slices))
    runs.wait_for(lambda: runs.steps_logged(given["run_dir"]) >= 2, process)
    hosts = wait_for(lambda: [a for name, a in pod.actors().items() if "teacher" in name], "it")
    os.kill(hosts[0].pid, signal.SIGKILL)
    _, log = runs.finish(process)
    assert log.count("The teacher is up on slice teacher (2 hosts).") == 2
    history = History.open(given["run_dir"])
    rows = history.steps()
    assert len(history.starts) == 1 and len(rows) == 40
    assert rows[-1]["teacher_kl"] < rows[0]["teacher_kl"] / 2


def test_a_reward_model_scores_alike_on_its_own_slice_and_in_the_learners_place(
    pod, model, tmp_path
):
    scorer = preferences.make_reward_model(tmp_path / "scorer")
    given = runs.values(model, tmp_path, env__reward_model=scorer, eval__temperature=0.0)
    slices = {"cluster.rollout_slice": "v5litepod-1", "teacher.slice": "v5litepod-4"}
    _, log = runs.finish(runs.start("train", *runs.flags(given | ON_SLICES | slices)))
    assert "The reward model is up on slice teacher (2 hosts)." in log
    history = History.open(given["run_dir"])
    for row in history.steps():
        assert row["reward"] == pytest.approx(row["env/task"] + row["env/reward_model"])
    words = ["eval", given["run_dir"], "--json", "--env.grader", runs.GRADER]
    out, log = runs.finish(runs.start(*words))
    assert "The reward model is up on slice learner" in log
    last = history.evaluations()[-1]["scores"]
    assert json.loads(out)["env/reward_model"] == pytest.approx(last["env/reward_model"], abs=1e-4)
