"""What the chips of a sharded engine send each other, read from the compiled programs."""

import dataclasses
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest

from slicerl.devices.hardware import Hardware
from slicerl.devices.mesh import by_rows
from slicerl.learner.memory import RowLayout
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.sampler.model_runner import ModelRunner, SamplerSpec
from slicerl.sampler.sizes import sampler_sizes
from tests import engines, tiny
from tests.kernels.helpers import slow
from tests.learner import batches

LAYERS = 7
"""No other size in the program is a multiple of it."""
FEW = 64
"""More numbers than a microbatch's metrics have, or a decode step's tokens."""
RESHARDING = {"all-to-all", "collective-permute"}
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\("
)


class Sent(NamedTuple):
    operation: str
    size: int


def sent_by(call):
    """Lists each array that results from a collective. A loop's body counts once."""
    program, arguments = call
    return [
        Sent(operation, math.prod(int(size) for size in sizes.split(",") if size))
        for arrays, operation in _COLLECTIVE.findall(program.lower(*arguments).compile().as_text())
        for sizes in re.findall(r"\[([\d,]*)\]", arrays)
    ]


def total(sent):
    return sum(one.size for one in sent)


def calls_of(spec, kernels, length=512, **layout):
    programs = LearnerPrograms(spec, kernels, RowLayout(**layout))
    rows = kernels.mesh.size // kernels.mesh.shape["model"]
    return programs.calls(jax.device_put(empty_microbatch(rows, length), by_rows(kernels.mesh)))


def spec_of(folder, family):
    return LearnerSpec.of(engines.make_job(tiny.make_model(folder, family)))


@pytest.mark.slow
def test_a_pool_exchanges_one_layers_experts_and_never_their_stack(tmp_path):
    spec = spec_of(tmp_path, "qwen3_moe")
    model = dataclasses.replace(spec.architecture, layers=spec.architecture.layers[:1] * LAYERS)
    spec = dataclasses.replace(spec, architecture=model)
    calls = calls_of(spec, engines.make_kernels("xla", data=2, model=2), 384, expert_parallel=2)
    sizes = [one.size for one in sent_by(calls["accumulate"]) if one.operation == "all-to-all"]
    assert sizes
    assert all(size % LAYERS for size in sizes)


@pytest.mark.parametrize(
    ("kernels", "family"), [("xla", "llama"), slow("tpu", "qwen3_moe"), slow("gpu", "tied")]
)
def test_replicas_exchange_their_gradients_once_a_step(tmp_path, kernels, family):
    spec = spec_of(tmp_path, family)
    calls = calls_of(spec, engines.make_kernels(kernels, replica=2))
    assert total(sent_by(calls["accumulate"])) < FEW
    assert total(sent_by(calls["exchange"])) == spec.architecture.parameters
    assert not sent_by(calls["update"])


@pytest.mark.slow
def test_a_replicas_chips_send_no_more_than_if_it_were_alone(tmp_path):
    spec = spec_of(tmp_path, "qwen3_moe")
    # XLA may gather all of a tiny embedding.
    model = dataclasses.replace(spec.architecture, vocab_size=8192)
    spec = dataclasses.replace(spec, architecture=model)

    def sent(replicas):
        kernels = engines.make_kernels("xla", data=2, replica=replicas)
        return total(sent_by(calls_of(spec, kernels, expert_parallel=2)["accumulate"]))

    assert sent(2) < sent(1) + FEW


@pytest.mark.slow
def test_tensor_parallel_chips_keep_their_own_heads_of_the_delta_rule(tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3_5"), {"sampling.tensor_parallel": 2})
    kernels = engines.make_kernels("xla", model=2)
    sizes = sampler_sizes(job, Hardware("cpu", 2, None))
    sampling = ModelRunner(SamplerSpec.of(job, sizes), kernels).calls()
    for call in calls_of(LearnerSpec.of(job), kernels)["accumulate"], sampling["decode"]:
        sent = sent_by(call)
        assert sent
        assert total(one for one in sent if one.operation in RESHARDING) < FEW


@pytest.mark.parametrize("frozen", [[], ["*.in_proj_qkv.*"]])
def test_what_they_store_and_publish_is_in_hugging_faces_order(tmp_path, frozen):
    values = {"learner.tensor_parallel": 2, "learner.freeze": frozen}
    job = engines.make_job(tiny.make_model(tmp_path / "model", "qwen3_5"), values)
    learner = engines.Learner(job, 2)
    saved, published = batches.saved_state(learner, tmp_path / "saved"), learner.weights()
    stored = {n: a for n, a in engines.file_weights(job).items() if ".in_proj_qkv." in n}
    assert stored
    for name, array in stored.items():
        np.testing.assert_array_equal(saved[name], array)
        if not frozen:
            np.testing.assert_array_equal(published[name], array)
