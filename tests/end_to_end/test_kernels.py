"""Whole runs with the TPU's kernels in Pallas's interpreter, against the plain set and torch."""

import json

import numpy as np
import optax
import pytest

import slicerl
from tests import engines, oracle, reference, runs
from tests.reference.cases import TEMPERATURE

# With plain SGD at rate 1 and no clipping, the change in the weights is the gradient.
ONE_STEP = {
    "steps": 1,
    "seed": 0,
    "env.grader_processes": 0,
    "sampling.prompts_per_step": 2,
    "sampling.group_size": 3,
    "sampling.max_new_tokens": 6,
    "sampling.temperature": TEMPERATURE,
    "learner.optimizer": optax.sgd(1.0),
    "learner.max_grad_norm": None,
}


def arbitrary(response, answer):
    return sum(map(ord, response)) % 7


def one_step(model, folder, values):
    """The step's metrics, sequences and gradient."""
    given = runs.values(model, folder) | ONE_STEP | values
    del given["learner.learning_rate"]
    history = runs.train(given, slicerl.Dataset(train=runs.QUESTIONS, grader=arbitrary))
    after = runs.final_state(history.run_dir)
    gradient = {}
    for name, before in engines.file_weights(engines.make_job(model)).items():
        gradient[name] = before - np.frombuffer(after[name], np.float32).reshape(before.shape)
    return history.steps()[0], list(history.rollouts()), gradient


def sampled_logprobs(rows):
    return np.concatenate([np.array(row["logprobs"])[row["sampled"]] for row in rows])


def test_the_tpu_set_samples_and_learns_what_the_plain_set_and_torch_do(model, tmp_path):
    stored_rows = json.loads((reference.FOLDER / "run.json").read_text())
    torch = reference.under(reference.load("gradients"), "run/")
    found = {}
    for name in "tpu", "xla":
        metrics, rows, gradient = one_step(model, tmp_path / name, {"model.kernels": name})
        assert [{key: row[key] for key in stored_rows[0]} for row in rows] == stored_rows
        assert metrics["mismatch_kl"] < 1e-9 < 0.1 < metrics["grad_norm"]
        np.testing.assert_allclose(sampled_logprobs(rows), torch["logprobs"], atol=2e-5)
        for tensor, wanted in reference.under(torch, "gradient/").items():
            np.testing.assert_allclose(gradient[tensor], wanted, atol=3e-6, err_msg=tensor)
        found[name] = {"logprobs": sampled_logprobs(rows), **gradient}
    for name, plain in found["xla"].items():
        np.testing.assert_allclose(found["tpu"][name], plain, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.mesh
def test_a_run_with_shared_rows_and_offloading_takes_the_same_step(model, tmp_path):
    layout = {"learner.sequence_parallel": 2, "learner.offload_activations": True}
    _, plain_rows, plain = one_step(model, tmp_path / "plain", {})
    metrics, rows, gradient = one_step(model, tmp_path / "shared", layout)
    assert [row["tokens"] for row in rows] == [row["tokens"] for row in plain_rows]
    assert metrics["mismatch_kl"] < 1e-9 < 0.1 < metrics["grad_norm"]
    for name, wanted in plain.items():
        np.testing.assert_allclose(gradient[name], wanted, atol=3e-6, err_msg=name)


def test_the_tpu_set_runs_in_bfloat16(model, tmp_path):
    values = {"model.kernels": "tpu", "model.dtype": "bfloat16"}
    metrics, rows, gradient = one_step(model, tmp_path, values)
    assert 0 < metrics["mismatch_kl"] < 2e-3
    assert metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-3)
    assert metrics["grad_norm"] > 0.1

    job = engines.make_job(model)
    weights = engines.file_weights(job)
    wanted = []
    for row in rows:
        start = row["sampled"].index(True)
        asked, said = row["tokens"][:start], row["tokens"][start:]
        wanted.extend(oracle.logprobs(job, weights, asked, said, TEMPERATURE))
    np.testing.assert_allclose(sampled_logprobs(rows), wanted, atol=0.15)
