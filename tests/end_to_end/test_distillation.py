"""Whole runs of distill."""

import numpy as np
import pytest

from slicerl.rundir.history import History
from tests import engines, oracle, runs, tiny
from tests.end_to_end.recipes import with_no_grader
from tests.runs import command


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Larger than the student, of another family, and with other padding rows."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.make_model(folder, "qwen3", seed=1, vocab_size=72, num_hidden_layers=3)


def test_each_tokens_advantage_is_the_teachers_log_prob_less_the_students(
    model, teacher, tmp_path, capsys
):
    given = with_no_grader(model, teacher, tmp_path, steps=8, eval__samples=8)
    history = runs.train(given)
    job = engines.make_job(teacher)
    weights = engines.file_weights(job)
    gaps = []
    for row in history.rollouts(0):
        start = row["sampled"].index(True)
        theirs = oracle.logprobs(job, weights, row["tokens"][:start], row["tokens"][start:])
        gaps.append(theirs - row["logprobs"][start:])
        assert row["advantage"] == pytest.approx(gaps[-1].mean(), abs=1e-4)
        assert row["advantages"] == pytest.approx([0] * start + list(gaps[-1]), abs=1e-4)
        assert row["reward"] is None and row["error"] is None
    rows = history.metrics()
    assert rows[0]["teacher_kl"] == pytest.approx(-np.concatenate(gaps).mean(), abs=1e-4)
    assert rows[0]["loss"] == pytest.approx(rows[0]["teacher_kl"], abs=1e-4)
    assert rows[-1]["eval_teacher_kl"] < 0.8 * rows[0]["eval_teacher_kl"]
    assert "eval_teacher_kl" in command(capsys, "metrics", given["run_dir"], "--table")
    refusal = command(capsys, "rollouts", given["run_dir"], "--regressed", status=2)
    assert "needs a grader" in refusal


@pytest.mark.slow
def test_with_lora_it_resumes_to_the_same_bits(model, teacher, tmp_path):
    whole = with_no_grader(model, teacher, tmp_path / "whole", learner__lora_rank=2)
    parts = with_no_grader(model, teacher, tmp_path / "parts", learner__lora_rank=2)
    runs.train(whole)
    runs.train(parts | {"steps": 2})
    runs.train(parts)
    assert runs.final_state(parts["run_dir"]) == runs.final_state(whole["run_dir"])


@pytest.mark.slow
def test_a_student_gets_the_reward_of_a_run_that_teaches_it_in_local_mode(model, tmp_path):
    first = runs.values(model, tmp_path / "first", steps=25, eval__samples=8)
    wanted = runs.train(first).metrics()[-1]["eval_reward"]
    changes = {"learner.algorithm": "distill", "teacher.name": first["run_dir"], "steps": 15}
    second = runs.values(model, tmp_path / "second", eval__samples=8, eval__every=5) | changes
    runs.finish(
        runs.start("train", *runs.flags(second | {"cluster.mode": "local", "replay.max_lag": 1}))
    )
    rows = History.open(second["run_dir"]).metrics()
    assert rows[0]["eval_reward"] < 0.1 < 0.5 < wanted < rows[-1]["eval_reward"] + 0.1
