"""float32 is not rounded on an accelerator. There is none here, so the programs are only traced."""

import re

import haliax as hax
import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from levanter.layers.attention import AttentionMask

import slicerl
from slicerl.devices.hardware import GIB, Hardware
from slicerl.devices.mesh import AXES
from slicerl.kernels.choice import SETS
from slicerl.learner.memory import recorded_choices
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.sizes import learner_sizes
from slicerl.sampler.model_runner import ModelRunner, SamplerSpec
from slicerl.sampler.sizes import sampler_sizes
from tests import engines, tiny
from tests.kernels.helpers import slow

DEVICES = {
    "tpu": AbstractDevice("TPU v5 lite", 1, "tpu"),
    "gpu": AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"),
}
EXACT = ("float32", (jax.lax.Precision.HIGHEST,) * 2)


def mesh_of(platform):
    return AbstractMesh((1, 1, 1), AXES, (AxisType.Auto,) * 3, abstract_device=DEVICES[platform])


def matmuls(jaxpr):
    """Yields the input type and precision of each matmul, inside loops and Pallas kernels too."""
    for equation in jaxpr.eqns:
        if re.search("dot|conv_general", equation.primitive.name):
            for operand in equation.invars[:2]:
                yield operand.aval.dtype.name, equation.params["precision"]
        for inner in jaxprs_in_params(equation.params):
            yield from matmuls(inner)


def traced_programs(model, name, platform, dtype):
    """Yields each program of the learner and the sampler that may multiply matrices."""
    values = {"model.dtype": dtype, "model.kernels": name, "learner.kl_coef": 0.1}
    job = engines.make_job(model, values | {"sampling.slots": 8})
    hardware = Hardware(platform, 1, 16 * GIB)
    kernels = SETS[name](mesh_of(platform), platform)

    learner = LearnerPrograms(LearnerSpec.of(job), kernels)
    length = min(learner_sizes(job, hardware).lengths)
    batch = empty_microbatch(1, length, recorded_choices(job.architecture))
    yield learner.accumulate.trace(learner.trained, learner.trained, learner.frozen, batch)
    yield learner.logprobs.trace(learner.trained, learner.frozen, batch)

    sizes = sampler_sizes(job, hardware)
    sampler = ModelRunner(SamplerSpec.of(job, sizes), kernels)
    calls = sampler.calls()
    for program, arguments in calls["prefill"], calls["decode"]:
        yield program.trace(*arguments)


@pytest.mark.parametrize(
    ("name", "platform", "variant"),
    [
        ("tpu", "tpu", "qwen3_moe"),
        *(slow(name, name, variant) for name in DEVICES for variant in ("qwen3_5_moe", "gpt_oss")),
        slow("xla", "tpu", "qwen3_5_moe"),
        slow("xla", "gpu", "gemma3"),
    ],
)
def test_no_matmul_is_rounded_in_float32(name, platform, variant, tmp_path):
    model = tiny.make_model(tmp_path, variant)
    with jax.sharding.use_abstract_mesh(mesh_of(platform)):
        for traced in traced_programs(model, name, platform, "float32"):
            assert set(matmuls(traced.jaxpr.jaxpr)) == {EXACT}
            text = traced.lower(lowering_platforms=(DEVICES[platform].platform,)).as_text()
            assert bool(re.search("tpu_custom_call|xla.gpu.triton", text)) == (name != "xla")


@pytest.mark.slow
@pytest.mark.parametrize("name", DEVICES)
def test_bfloat16_keeps_the_devices_own_precision(name, model):
    for traced in traced_programs(model, name, name, "bfloat16"):
        assert {precision for _, precision in matmuls(traced.jaxpr.jaxpr)} == {None}


@pytest.mark.parametrize("variant", ["llama", slow("qwen3_5_moe")])
def test_a_loaded_model_and_its_gradient_are_not_rounded(variant, tmp_path):
    model = slicerl.load_model(tiny.make_model(tmp_path, variant))
    tokens = hax.named(jnp.arange(16), "position")
    gradient = jax.grad(lambda model: model(tokens, AttentionMask.causal()).array.sum())
    assert set(matmuls(jax.make_jaxpr(gradient)(model).jaxpr)) == {EXACT}
