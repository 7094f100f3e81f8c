"""Each set's experts, against every expert computed for every token."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from slicerl.devices.mesh import AXES, by_rows, weight_sharding
from slicerl.kernels import shapes
from slicerl.kernels.cpu import experts as cpu_experts
from slicerl.kernels.gpu import GpuKernels
from slicerl.kernels.interface import ExpertLinear, ExpertWeights
from tests import engines
from tests.kernels.helpers import assert_same, slow, value_and_gradients

EXPERTS, EMBED, WIDTH = 8, 24, 20


def activate(gate, up):
    return jax.nn.silu(gate) * (up + 1)


def case(rows=4, tokens=45):
    """Expert 1 has most tokens and expert 2 none. Some tokens have no experts."""
    random = np.random.RandomState(0)

    def normal(*shape):
        return random.normal(0, 0.3, shape).astype(np.float32)

    scores = normal(rows, tokens, EXPERTS) + np.array([0.4, 1, -9, 0, 0, 0, 0, 0])
    ids = np.argsort(-scores)[..., :3].astype(np.int32)
    ids[:, 5::7] = -1
    sides = (WIDTH, EMBED), (WIDTH, EMBED), (EMBED, WIDTH)
    linears = [ExpertLinear(normal(EXPERTS, *side), normal(EXPERTS, side[0])) for side in sides]
    return ids, normal(rows, tokens, EMBED), normal(rows, tokens, 3), ExpertWeights(*linears)


def all_experts(x, ids, routing_weights, weights, activate):
    def project(linear, x):
        return jnp.einsum("...ei,eoi->...eo", x, linear.weight) + linear.bias

    x = jnp.repeat(x[:, :, None], EXPERTS, 2)
    results = project(weights.down, activate(project(weights.gate, x), project(weights.up, x)))
    return jnp.einsum("rtc,rtce,rteo->rto", routing_weights, jax.nn.one_hot(ids, EXPERTS), results)


def results_of(experts):
    ids, *inputs = case()
    return value_and_gradients(
        lambda x, routing_weights, weights: experts(x, ids, routing_weights, weights, activate),
        *inputs,
    )


@functools.cache
def wanted():
    return results_of(all_experts)


@pytest.mark.parametrize(
    ("name", "data", "model", "pool"),
    [
        ("xla", 1, 1, 1),
        ("cpu", 1, 1, 1),
        ("tpu", 1, 1, 1),
        slow("gpu", 1, 1, 1),
        ("xla", 2, 2, 2),
        slow("xla", 4, 1, 1),
        slow("xla", 1, 3, 1),
        slow("cpu", 4, 1, 2),
        slow("tpu", 4, 1, 4),
        slow("gpu", 2, 2, 2),
    ],
)
def test_no_token_is_dropped_and_all_gradients_are_right(name, data, model, pool, monkeypatch):
    # So that an uneven load takes a chip several rounds, and the CPU tiles of both sizes.
    monkeypatch.setattr(shapes, "_MIN_PAIRS_PER_ROUND", 1)
    monkeypatch.setattr(shapes, "_EXPERT_LOAD_MARGIN", 0.8)
    monkeypatch.setattr(cpu_experts, "TILE_SIZES", (32, 8))
    kernels = dataclasses.replace(engines.make_kernels(name, data, model), expert_parallel=pool)
    assert_same(results_of(kernels.training_experts), wanted())


@pytest.mark.parametrize(("rows", "tokens"), [(1, 3), (1, 40), (2, 150)])
def test_the_cpu_decodes_each_token_to_the_same_bits_whatever_its_neighbours(rows, tokens):
    ids, x, routing_weights, weights = case(rows, tokens)
    decode = jax.jit(engines.make_kernels("cpu", rows, rows).decoding_experts, static_argnums=4)
    found = decode(x, ids, routing_weights, weights, activate)
    plain = jax.jit(all_experts, static_argnums=4)(x, ids, routing_weights, weights, activate)
    assert_same([found], [plain])
    ids[:, :-1] = -1
    alone = np.asarray(decode(x, ids, routing_weights, weights, activate))
    np.testing.assert_array_equal(alone[:, -1], found[:, -1])
    assert not alone[:, :-1].any()


def abstract_case(mesh, experts, embed, width, tokens, dtype):
    def weight(*axes):
        axes = ("expert", experts), *axes
        sharding = weight_sharding(axes, mesh, fsdp=True)
        shape = [size for _, size in axes]
        return ExpertLinear(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding), None)

    def of_tokens(size, dtype):
        shape = mesh.shape["data"], tokens, size
        return jax.ShapeDtypeStruct(shape, dtype, sharding=by_rows(mesh))

    up = weight(("mlp", width), ("embed", embed))
    weights = ExpertWeights(up, up, weight(("embed", embed), ("mlp", width)))
    return of_tokens(embed, dtype), of_tokens(2, "int32"), of_tokens(2, "float32"), weights


def gradients_by(kernels):
    def gradients(x, ids, routing_weights, weights):
        def experts(x, weights):
            return kernels.training_experts(x, ids, routing_weights, weights, activate)

        value, backward = jax.vjp(experts, x, weights)
        return value, backward(x)

    return gradients


def test_a_pool_of_chips_never_gathers_all_the_experts():
    kernels = dataclasses.replace(engines.make_kernels("xla", 4), expert_parallel=2)
    inputs = abstract_case(kernels.mesh, 16, 64, 48, 5, "float32")
    like = jax.tree.map(lambda array: array.sharding, (inputs[0], (inputs[0], inputs[3])))
    text = jax.jit(gradients_by(kernels), out_shardings=like).lower(*inputs).compile().as_text()
    assert re.search(r"f32\[(1,)?8,48,64\]", text)
    assert not re.search(r"16,(48,64|64,48)\]", text)


def test_the_gmm_is_lowered_for_cuda():
    h100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = AbstractMesh((1, 2, 2), AXES, (AxisType.Auto,) * 3, abstract_device=h100)
    inputs = abstract_case(mesh, 32, 2880, 2880, 4096, "bfloat16")
    traced = jax.jit(gradients_by(GpuKernels(mesh, "gpu", expert_parallel=2))).trace(*inputs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = set(re.findall(r'xla.gpu.triton.*name = "(\w+)"', text))
    assert kernels == {"gmm_forward", "gmm_grad_x", "gmm_grad_weight"}
