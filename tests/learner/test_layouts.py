"""Models with windows, experts and the delta rule have one gradient, however they lie on chips."""

import functools
import tempfile

import numpy as np
import pytest

from tests import engines, tiny
from tests.learner import batches
from tests.learner.batches import random_record, routed

pytestmark = pytest.mark.slow


def datums_for(model):
    """Longer than an accelerator's block, so that a row reaches its second chip."""
    random = np.random.RandomState(0)
    shape = model.routed_layers, model.experts.count, model.experts.chosen
    datums = []
    for group, (length, *replies) in enumerate(
        [(120, 40, 33, 2, 40, 38), (100, 40, 1, 37), (70, 39, 40)]
    ):
        asked = random.randint(8, tiny.TOKENS, length)
        shared = random_record(length - 1, *shape, seed=group)
        for count in replies:
            said = random.randint(8, tiny.TOKENS, count)
            datum = engines.datum(asked, said, [-4] * count, random.normal(), 0.003, group)
            datums.append(routed(datum, shared, random_record(count, *shape, seed=count)))
    return datums


@functools.cache
def gradient_of(family, devices=1, kernels="xla", slices=1, **layout):
    values = {f"learner.{name}": value for name, value in layout.items()}
    values |= batches.SGD | {"model.kernels": kernels, "learner.algorithm": "cispo"}
    with tempfile.TemporaryDirectory() as folder:
        job = engines.make_job(tiny.make_model(folder, family), values)
        learner = engines.Learner(job, devices, slices=slices)
        before = {name: array.copy() for name, array in learner.weights().items()}
        metrics = learner.train(datums_for(job.architecture), 1.0)
        return metrics, {name: before[name] - array for name, array in learner.weights().items()}


@pytest.mark.parametrize(
    ("family", "kernels", "layout"),
    [
        ("qwen3_5_moe", "cpu", {"sequence_parallel": 2, "expert_parallel": 4}),
        ("qwen3_5_moe", "xla", {"sequence_parallel": 4, "offload_activations": True}),
        ("qwen3_5_moe", "tpu", {"sequence_parallel": 2, "tensor_parallel": 2}),
        ("gpt_oss", "cpu", {"sequence_parallel": 2, "tensor_parallel": 2, "expert_parallel": 2}),
        (
            "gpt_oss",
            "tpu",
            {"sequence_parallel": 2, "expert_parallel": 2, "offload_activations": True},
        ),
        ("qwen3_5_moe", "gpu", {"slices": 2, "tensor_parallel": 2}),
        ("gpt_oss", "tpu", {"slices": 2, "expert_parallel": 2}),
        ("gpt_oss", "gpu", {"sequence_parallel": 2, "tensor_parallel": 2}),
    ],
)
def test_the_gradient_and_the_routings_metrics_are_those_of_one_chip(family, kernels, layout):
    plain, wanted = gradient_of(family)
    metrics, found = gradient_of(family, 4, kernels, **layout)
    assert metrics.loss == pytest.approx(plain.loss, abs=1e-5)
    assert metrics.routing == pytest.approx(plain.routing)
    for name, array in wanted.items():
        assert array.any(), name
        rounding = 3e-6 + 1e-4 * np.abs(array).max()  # As against torch.
        np.testing.assert_allclose(found[name], array, atol=rounding, err_msg=name)
