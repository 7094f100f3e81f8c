"""The loss and its gradient against torch's, whatever the packing, mesh and kernels."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from slicerl.learner.client import LossChoice
from tests.learner import batches
from tests.reference.cases import CASES

# The batch then takes several microbatches, whose gradients must be summed.
SHORT_ROWS = {"learner.microbatch_tokens": 168}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def own_set(*values):
    return pytest.param(*values, marks=pytest.mark.accelerator)


def found_gradient(learner, case, datums):
    metrics = learner.train(datums, 1.0)
    after = learner.weights()
    return metrics, {name: before - after[name] for name, before in CASES[case].policy().items()}


def assert_torchs_gradient(learner, case, datums):
    metrics, gradient = found_gradient(learner, case, datums)
    wanted = batches.stored_gradient(case)
    assert metrics.loss == pytest.approx(float(batches.stored(case)["loss"]), abs=1e-5)
    assert metrics.grad_norm == pytest.approx(float(optax.tree.norm(wanted)), rel=1e-4)
    assert metrics.trained_tokens == 3 * 71
    assert 0.1 < metrics.clipped < 0.6
    assert (metrics.kl > 1e-3) == bool(CASES[case].kl_coef)
    for name, expected in wanted.items():
        np.testing.assert_allclose(gradient[name], expected, atol=3e-6, err_msg=name)


@pytest.mark.parametrize(
    ("devices", "values", "shared"),
    [
        own_set(1, {}, True),
        own_set(1, SHORT_ROWS, True),
        own_set(1, SHORT_ROWS, False),
        (4, {}, True),
        (4, {"learner.tensor_parallel": 2, **SHORT_ROWS}, True),
    ],
)
def test_it_depends_on_neither_packing_nor_microbatches_nor_mesh(tmp_path, devices, values, shared):
    datums = batches.datums()
    if not shared:
        datums = [dataclasses.replace(datum, group=number) for number, datum in enumerate(datums)]
    assert_torchs_gradient(batches.learner_of("grpo", tmp_path, values, devices), "grpo", datums)


@pytest.mark.parametrize(
    ("kernels", "case", "devices"),
    [
        ("xla", "regularised", 1),
        ("xla", "lora", 1),
        ("cpu", "qwen2", 1),
        ("cpu", "regularised", 1),
        ("cpu", "lora", 1),
        ("tpu", "regularised", 1),
        ("tpu", "lora", 2),
        ("gpu", "regularised", 1),
        ("gpu", "lora", 1),
        pytest.param("auto", "regularised", 1, marks=[pytest.mark.slow, pytest.mark.accelerator]),
        pytest.param("auto", "lora", 1, marks=[pytest.mark.slow, pytest.mark.accelerator]),
    ],
)
def test_every_set_gives_it_with_kl_entropy_and_lora(tmp_path, kernels, case, devices):
    values = {"model.kernels": kernels, "learner.tensor_parallel": devices, **SHORT_ROWS}
    learner = batches.learner_of(case, tmp_path, values, devices)
    # With no prompt shared, even an accelerator's rows of 512 tokens take two microbatches.
    datums = [dataclasses.replace(d, group=n) for n, d in enumerate(batches.datums(case))]
    assert sum(len(datum.tokens) - 1 for datum in datums) > 512
    assert_torchs_gradient(learner, case, datums)


@pytest.mark.parametrize(
    ("kernels", "case", "keep"),
    [
        ("cpu", "grpo", "inputs"),
        slow("tpu", "regularised", "attention"),
        slow("tpu", "lora", "projections"),
        slow("gpu", "regularised", "gate"),
        slow("gpu", "lora", "inputs"),
    ],
)
def test_it_does_not_depend_on_what_is_kept(tmp_path, kernels, case, keep):
    values = {"model.kernels": kernels, "learner.keep_activations": keep, **SHORT_ROWS}
    assert_torchs_gradient(batches.learner_of(case, tmp_path, values), case, batches.datums(case))


def laid_out(kernels, sharing, offload=False, model=1):
    return {
        "model.kernels": kernels,
        "learner.sequence_parallel": sharing,
        "learner.offload_activations": offload,
        "learner.tensor_parallel": model,
        **SHORT_ROWS,
    }


def longer_than_a_block(case):
    """With the longest prompt not shared, the batch reaches an accelerator's second chip."""
    datums = batches.datums(case)
    apart = [dataclasses.replace(d, group=n) for n, d in enumerate(datums[8:], 8)]
    return datums[:8] + apart


@pytest.mark.parametrize(
    ("case", "devices", "values"),
    [
        ("regularised", 4, laid_out("cpu", 2)),
        slow("lora", 4, laid_out("xla", 2, offload=True, model=2)),
        ("grpo", 2, laid_out("tpu", 2, offload=True)),
        slow("qwen2", 3, laid_out("cpu", 3)),
        slow("lora", 4, laid_out("cpu", 4, offload=True)),
        slow("grpo", 1, laid_out("cpu", 1, offload=True)),
        slow("regularised", 4, laid_out("xla", 4)),
        slow("regularised", 4, laid_out("tpu", 2, model=2)),
        slow("lora", 4, laid_out("tpu", 2, offload=True)),
        slow("regularised", 4, laid_out("gpu", 2, offload=True, model=2)),
        slow("lora", 2, laid_out("gpu", 2)),
    ],
)
def test_it_depends_on_neither_shared_rows_nor_offloading(tmp_path, case, devices, values):
    datums = batches.datums(case) if values["model.kernels"] == "cpu" else longer_than_a_block(case)
    assert_torchs_gradient(batches.learner_of(case, tmp_path, values, devices), case, datums)


@pytest.mark.parametrize(
    ("case", "devices", "slices", "values"),
    [
        ("grpo", 2, 2, laid_out("xla", 1)),
        slow("lora", 3, 3, laid_out("cpu", 1)),
        slow("regularised", 4, 2, laid_out("tpu", 1, model=2)),
        slow("regularised", 4, 2, laid_out("gpu", 1, offload=True)),
        slow("grpo", 4, 2, laid_out("cpu", 2)),
    ],
)
def test_replicas_give_it_over_several_calls(tmp_path, case, devices, slices, values):
    learner = batches.learner_of(case, tmp_path, values, devices, slices)
    datums = [dataclasses.replace(d, group=n) for n, d in enumerate(batches.datums(case))]
    trained = np.concatenate([datum.trained for datum in datums])
    logprobs = np.concatenate(learner.forward(datums))[trained]
    np.testing.assert_allclose(logprobs, batches.stored(case)["logprobs"], atol=2e-5)

    first = learner.forward_backward(datums[:1])
    metrics, gradient = found_gradient(learner, case, datums[1:])
    wanted = batches.stored_gradient(case)
    assert first.trained_tokens + metrics.trained_tokens == 3 * 71
    assert first.loss + metrics.loss == pytest.approx(float(batches.stored(case)["loss"]), abs=1e-5)
    assert metrics.grad_norm == pytest.approx(float(optax.tree.norm(wanted)), rel=1e-4)
    for name, expected in wanted.items():
        np.testing.assert_allclose(gradient[name], expected, atol=3e-6, err_msg=name)


@pytest.mark.slow
def test_replicas_return_the_logprobs_of_a_pass_with_a_chosen_loss(tmp_path):
    learner = batches.learner_of("grpo", tmp_path, laid_out("cpu", 2), 4, 2)
    datums = batches.datums()
    found = learner.forward_backward(datums, LossChoice.named("none", 0, 0)).logprobs
    logprobs = np.concatenate(found)[np.concatenate([datum.trained for datum in datums])]
    np.testing.assert_allclose(logprobs, batches.stored("grpo")["logprobs"], atol=2e-5)


@pytest.mark.slow
def test_a_loss_of_ones_own_sees_a_shared_row_whole_and_in_order(tmp_path):
    def loss(tokens):
        return tokens.sequence_mean(tokens.entropy) * jnp.cumsum(tokens.logprobs) / 100

    def gradient(sharing):
        values = laid_out("cpu", sharing) | {"learner.loss": loss}
        learner = batches.learner_of("grpo", tmp_path / str(sharing), values, sharing)
        return found_gradient(learner, "grpo", batches.datums()[4:8])[1]

    whole, shared = gradient(1), gradient(2)
    assert optax.tree.norm(whole) > 0.1
    for name, expected in whole.items():
        np.testing.assert_allclose(shared[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("kernels", "sharing"), [("tpu", 1), slow("tpu", 2), slow("gpu", 2)])
def test_in_bfloat16_an_accelerators_set_stays_close_to_it(tmp_path, kernels, sharing):
    values = laid_out(kernels, sharing) | {"model.dtype": "bfloat16"}
    learner = batches.learner_of("grpo", tmp_path, values, sharing)
    learner.train(longer_than_a_block("grpo"), 1.0)
    after = batches.saved_state(learner, tmp_path / "after")
    wanted = batches.stored_gradient("grpo")
    errors = {n: before - after[n] - wanted[n] for n, before in CASES["grpo"].policy().items()}
    # Rounding also moves some ratios across the bounds of the clip.
    assert optax.tree.norm(errors) < 0.2 * optax.tree.norm(wanted)


def test_several_calls_before_an_update_add_up(tmp_path):
    learner = batches.learner_of("grpo", tmp_path, SHORT_ROWS)
    datums = batches.datums()
    learner.forward_backward(datums[::2])
    _, gradient = found_gradient(learner, "grpo", datums[1::2])
    for name, expected in batches.stored_gradient("grpo").items():
        np.testing.assert_allclose(gradient[name], expected, atol=3e-6, err_msg=name)


@pytest.mark.parametrize(
    ("kernels", "devices", "sharing"), [("cpu", 2, 1), ("cpu", 4, 2), ("tpu", 1, 1)]
)
def test_forward_gives_torchs_logprobs_in_the_order_of_the_datums(
    tmp_path, kernels, devices, sharing
):
    values = laid_out(kernels, sharing)
    datums = batches.datums()
    found = batches.learner_of("grpo", tmp_path, values, devices).forward(datums)
    trained = np.concatenate([datum.trained for datum in datums])
    logprobs = np.concatenate(found)
    np.testing.assert_allclose(logprobs[trained], batches.stored("grpo")["logprobs"], atol=2e-5)
    assert not logprobs[~trained].any()
