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
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.cpu import experts as cpu_experts
from slicerl.kernels.gmm import Blocks
from slicerl.kernels.gpu import GpuKernels
from slicerl.kernels.gpu.gmm import Tile, TritonGmm
from slicerl.kernels.interface import ExpertLinear, ExpertWeights
from slicerl.kernels.quantization import DTYPES, quantize
from slicerl.kernels.tpu import TpuKernels
from slicerl.kernels.tpu.gmm import TpuGmm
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


def test_tokens_with_no_expert_never_fill_up_an_experts_block():
    """Each expert has one pair, so together they need the most padding that there can be."""
    ids, *inputs = case(1, 45)
    ids[:] = -1
    ids[0, :EXPERTS, 0] = np.arange(EXPERTS)

    def results(experts):
        return value_and_gradients(lambda x, *rest: experts(x, ids, *rest, activate), *inputs)

    assert_same(results(engines.make_kernels("xla").training_experts), results(all_experts))


@pytest.mark.parametrize("name", ["xla", "tpu", "gpu"])
def test_a_layers_gradient_is_added_to_its_own_part_of_a_stacks_sum(name):
    ids, x, routing_weights, weights = case()
    kernels = engines.make_kernels(name)

    def stack(weight):
        return jnp.stack([weight * np.nan, weight, weight * np.nan])

    @jax.jit
    def sums_after(x):
        sums = [jax.new_ref(jnp.ones_like(stack(linear.weight))) for linear in weights]

        def experts(x):
            linears = [
                linear._replace(weight=TrainingWeight(stack(linear.weight), total, jnp.int32(1)))
                for linear, total in zip(weights, sums, strict=True)
            ]
            stacked = ExpertWeights(*linears)
            return kernels.training_experts(x, ids, routing_weights, stacked, activate)

        value, backward = jax.vjp(experts, x)
        backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape))
        return [jax.freeze(total) for total in sums]

    for total, gradient in zip(sums_after(x), wanted()[3::2], strict=True):
        assert_same(total - 1, [0 * gradient, gradient, 0 * gradient])


@pytest.mark.parametrize(
    ("name", "model", "dtype"),
    [("cpu", 1, "int8"), ("tpu", 2, "int8"), ("gpu", 1, "float8"), slow("xla", 3, "float8")],
)
def test_experts_in_8_bits_compute_what_their_weights_stand_for(name, model, dtype):
    ids, x, routing_weights, weights = case(1, 20)
    narrow, wide = [], []
    for linear in weights:
        quantized = quantize(linear.weight, DTYPES[dtype])
        narrow.append(ExpertLinear(quantized.values, linear.bias, quantized.scale))
        wide.append(ExpertLinear(quantized.widened("float32"), linear.bias))
    decode = jax.jit(engines.make_kernels(name, 1, model).decoding_experts, static_argnums=4)
    found = decode(x, ids, routing_weights, ExpertWeights(*narrow), activate)
    assert_same([found], [all_experts(x, ids, routing_weights, ExpertWeights(*wide), activate)])


@pytest.mark.parametrize(("name", "dtype"), [("tpu", "f"), ("tpu", jnp.bfloat16), ("gpu", "f")])
def test_tiles_that_do_not_divide_a_matrix_cover_it(name, dtype):
    """Expert 1 has no rows, and the last block is spare."""
    small = Tile(16, 32, 32, warps=1, stages=1)
    sets = {"gpu": TritonGmm(32, True, small, small, small), "tpu": TpuGmm(32, True, 1, 1)}
    random = np.random.RandomState(0)
    x, weight = (random.normal(0, 0.1, s).astype(dtype) for s in [(96, 136), (3, 140, 136)])
    blocks = Blocks.of(jnp.array([0, 2, 2, 3]), 4)

    def plain(x, weight):
        return jnp.concatenate([x[:64] @ weight[0].T, x[64:] @ weight[2].T]).astype("f")

    def tiled(used, weight):
        padded = jnp.pad(used, ((0, 32), (0, 0)), constant_values=np.nan)
        return sets[name](padded, weight, blocks)[:96].astype("f")

    found, expected = (value_and_gradients(f, x, weight) for f in (tiled, plain))
    for one, other in zip(found, expected, strict=True):
        tolerance = 5e-5 if dtype == "f" else 0.02
        np.testing.assert_allclose(np.float32(one), np.float32(other), atol=tolerance)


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


@pytest.mark.parametrize(("chip", "dtype"), [("TPU v5 lite", "int8"), ("TPU v6 lite", "float8")])
def test_the_gmm_is_lowered_for_a_tpu_with_a_sum_and_in_8_bits(chip, dtype):
    device = AbstractDevice(chip, 1, "tpu")
    mesh = AbstractMesh((1, 1, 1), AXES, (AxisType.Auto,) * 3, abstract_device=device)
    gmm = TpuKernels(mesh, "tpu").gmm

    def both(x, weight, sums, bounds):
        blocks = Blocks.of(bounds, 64)
        few = gmm(x[: 64 * 16], weight, blocks)
        return few, gmm.add_grad_weight(x, x, blocks, sums, bounds[0])

    shapes = (64 * 256, 2880), (32, 2880, 2880), (64, 2880, 2880), (33,)
    inputs = map(jax.ShapeDtypeStruct, shapes, ["bfloat16", DTYPES[dtype], "float32", "int32"])
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(both).trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r'kernel_name = "(\w+)"', text)) == {"gmm_forward", "gmm_grad_weight"}
