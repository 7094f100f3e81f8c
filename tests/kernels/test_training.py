"""Each set's attention and head for training, against the plain set and autodiff."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from slicerl.devices.mesh import AXES, by_rows
from slicerl.kernels.gpu import GpuKernels
from slicerl.kernels.gpu.flash import key_blocks, query_blocks, seen_blocks
from slicerl.kernels.interface import Targets
from slicerl.kernels.tpu.head import sliced_logprobs
from slicerl.kernels.tpu.splash import describe_mask, describe_part_mask, splash_attention
from slicerl.learner.packing import pack
from slicerl.learner.spec import LearnerSpec
from slicerl.model.families import FAMILIES
from slicerl.model.forward import PolicyLogits
from tests import engines, tiny
from tests.reference.cases import prompt


def masks_of(shapes, rows, length):
    """Each microbatch's `visible_until`. A shape is a prompt's length, then its replies'."""
    datums = []
    for group, (asked, *replies) in enumerate(shapes):
        datums += [engines.datum(prompt(asked), prompt(n), [0] * n, group=group) for n in replies]
    return [batch.visible_until for batch in pack(datums, rows, [length]).microbatches]


def value_and_gradients(function, *inputs, options=None):
    def uneven(array):
        return jnp.cos(jnp.arange(array.size)).reshape(array.shape)

    def run(*inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(jax.tree.map(uneven, value))

    return jax.tree.leaves(jax.jit(run, compiler_options=options)(*inputs))


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=5e-5)


def assert_plain_attention(attend, until, kv_heads, group, size):
    random = np.random.RandomState(0)
    q = random.normal(0, size**-0.5, (*until.shape, kv_heads, group, size)).astype(np.float32)
    k, v = random.normal(size=(2, *until.shape, kv_heads, size)).astype(np.float32)
    plain = engines.make_kernels("xla").packed_attention(until, until.shape[1])
    # These arrays are large enough for optimised code to pay.
    options = {"xla_backend_optimization_level": 2}
    found = value_and_gradients(attend, q, k, v, options=options)
    assert_same(found, value_and_gradients(plain, q, k, v, options=options))


@functools.cache
def random_rows():
    """The `visible_until` of rows of 256 tokens, each with its whole mask."""
    random = np.random.RandomState(0)
    asking, asked = np.indices((256, 256))
    rows = []
    for _ in range(30):
        longest = random.choice([4, 30, 100], 5)
        shapes = [random.randint(1, most, random.randint(2, 8)) for most in longest]
        rows += [until for (until,) in masks_of(shapes, 1, 256)]
    return [(until, (asked <= asking) & (asking < until)) for until in rows]


def in_blocks_of_8(mask):
    return mask.reshape(-1, 8, 32, 8).any((1, 3))


WHOLE_ROW = np.arange(256)
ODD_BLOCKS = WHOLE_ROW.reshape(32, 8)[1::2].ravel()


@pytest.mark.parametrize(
    ("describe", "places", "kept"),
    [
        (lambda until: describe_mask(until, 8), WHOLE_ROW, 5),
        (lambda until: describe_part_mask(until, ODD_BLOCKS, 8), ODD_BLOCKS, 6),
    ],
)
def test_the_few_listed_blocks_give_the_whole_mask_of_any_packing(describe, places, kept):
    describe = jax.jit(describe)

    def whole_mask(info, blocks):
        kind = info.block_mask[0, :, :, None, None]
        tiles = np.where(kind == 1, blocks[info.mask_next[0]], kind == 2)
        return tiles.swapaxes(1, 2).reshape(-1, 256)

    most_used = 0
    for until, mask in random_rows():
        by_query, by_key = jax.device_get(describe(until))
        wanted = mask[places]
        assert (whole_mask(by_query, by_query.partial_mask_blocks) == wanted).all()
        assert (whole_mask(by_key, by_key.partial_mask_blocks.mT) == wanted).all()
        np.testing.assert_array_equal(by_query.block_mask[0] > 0, in_blocks_of_8(wanted))
        most_used = max(most_used, 1 + (by_query.mask_next % kept).max())
    assert most_used == kept
    assert len(by_query.partial_mask_blocks) == kept * len(places) // 8


@pytest.mark.parametrize("places", [WHOLE_ROW, ODD_BLOCKS])
def test_flash_visits_the_blocks_that_the_mask_leaves_and_no_others(places):
    @jax.jit
    def describe(until):
        seen = seen_blocks(until, places, 8)
        return key_blocks(seen, places, 8), query_blocks(seen)

    query, key = np.indices((len(places) // 8, 32))
    for until, mask in random_rows():
        of_keys, of_queries = jax.device_get(describe(until))
        first, count, gap_start, gap_size = (column[:, None] for column in of_keys)
        in_gap = (gap_start <= key) & (key < gap_start + gap_size)
        wanted = in_blocks_of_8(mask[places])
        assert (wanted == (first <= key) & (key < first + count + gap_size) & ~in_gap).all()
        assert (wanted == (of_queries.first <= query) & (query < of_queries.stop)).all()


@pytest.mark.parametrize("longest", [120, 640])
def test_attention_in_blocks_is_the_plain_one_with_its_gradients(longest):
    shapes = [*np.random.RandomState(0).randint(1, 61, (6, 8)), [60] * 9]
    until = jnp.asarray(masks_of(shapes, 4, 640)[0])
    attend = engines.make_kernels("cpu").packed_attention(until, longest)
    assert_plain_attention(attend, until, kv_heads=1, group=2, size=4)


@pytest.mark.parametrize(
    ("kv_heads", "group", "size", "data", "model"), [(3, 3, 64, 1, 1), (2, 2, 128, 2, 2)]
)
def test_splash_is_the_plain_attention_with_its_gradients(kv_heads, group, size, data, model):
    mesh = engines.make_kernels("tpu", data, model).mesh
    shapes = [(270, 150, 5, 140, 130), (20, 30, 9), (140, 200, 260)]
    until = jnp.asarray(masks_of(shapes, data, 768)[0])

    def splash(q, k, v):
        return splash_attention(until, mesh, block=128, interpret=True)(q, k, v)

    assert_plain_attention(splash, until, kv_heads, group, size)


@pytest.mark.parametrize("chips", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_flash_is_the_plain_attention_with_its_gradients(chips):
    shapes = [(150, 140, 5, 70, 10), (20, 30, 9), (70, 100, 130)]
    until = jnp.asarray(masks_of(shapes, chips, 384)[0])
    attend = engines.make_kernels("gpu", chips, chips).packed_attention(until, 384)
    assert_plain_attention(attend, until, kv_heads=2, group=3, size=24)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xla", "tpu", "gpu"])
def test_a_parts_attention_is_its_share_of_the_whole_rows(name):
    until = jnp.asarray(masks_of([(600, 700, 30, 500), (90, 100)], 1, 2048)[0])
    places = np.r_[512:1024, 1536:2048]
    random = np.random.RandomState(0)
    q = random.normal(0, 0.25, (1, 2048, 1, 2, 16)).astype(np.float32)
    k, v = random.normal(size=(2, 1, 2048, 1, 16)).astype(np.float32)
    part = engines.make_kernels(name).part_attention(until, jnp.asarray(places[None]))
    whole = engines.make_kernels("xla").packed_attention(until, 2048)
    found = value_and_gradients(lambda q, k, v: part(q[:, places], k, v), q, k, v)
    assert_same(found, value_and_gradients(lambda q, k, v: whole(q, k, v)[:, places], q, k, v))


@pytest.mark.parametrize(
    ("group", "size", "dtype"), [(4, 128, "bfloat16"), (3, 80, "float32"), (1, 256, "float32")]
)
def test_flash_is_lowered_for_cuda_with_no_scores_in_memory(group, size, dtype):
    h100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = AbstractMesh((1, 2, 2), AXES, (AxisType.Auto,) * 3, abstract_device=h100)
    until = jax.ShapeDtypeStruct((2, 32768), "int32", sharding=by_rows(mesh))
    q = jax.ShapeDtypeStruct((2, 32768, 8, group, size), dtype, sharding=by_rows(mesh))
    k = jax.ShapeDtypeStruct((2, 32768, 8, size), dtype, sharding=by_rows(mesh))

    def gradients(until, q, k, v):
        attend = GpuKernels(mesh, "gpu").packed_attention(until, 32768)
        return jax.vjp(attend, q, k, v)[1](q)

    text = jax.jit(gradients).trace(until, q, k, k).lower(lowering_platforms=("cuda",)).as_text()
    kernels = re.findall(r'xla.gpu.triton.*name = "(\w+)"', text)
    assert kernels == ["flash_forward", "flash_query_gradient", "flash_key_gradient"]
    arrays = [map(int, dims.split("x")) for dims in re.findall(r"<([\dx]+)x\w+>", text)]
    assert max(map(math.prod, arrays)) < 2 * math.prod(q.shape), "the padded queries"


def head_results(head_logprobs, to_logits):
    random = np.random.RandomState(0)
    hidden = random.normal(size=(2, 9, 16)).astype(np.float32)
    weight = random.normal(size=(to_logits.vocab_size, 16)).astype(np.float32)
    ids = random.randint(to_logits.real_tokens, size=(2, 9))

    def scores(hidden, weight):
        return head_logprobs(Targets(hidden, ids, jnp.ones((2, 9), bool)), weight, to_logits)

    return value_and_gradients(scores, hidden, weight)


@functools.cache
def head_of(name, to_logits):
    kernels = engines.make_kernels(name)
    return head_results(functools.partial(kernels.head_logprobs, with_entropy=True), to_logits)


@pytest.mark.parametrize(("rows", "real"), [(701, 701), (1000, 300)])
def test_slices_of_the_vocabulary_give_the_whole_softmax_and_its_gradients(rows, real):
    mesh = engines.make_kernels("tpu", 2, 2).mesh
    to_logits = PolicyLogits(0.7, real, rows)
    found = head_results(functools.partial(sliced_logprobs, slices=4, mesh=mesh), to_logits)
    assert_same(found, head_of("xla", to_logits))


@pytest.mark.parametrize("kernels", ["cpu", "tpu", "gpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_head_has_the_derivative_that_autodiff_gives(family, kernels, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, family), {"sampling.temperature": 0.7})
    to_logits = LearnerSpec.of(job).to_logits
    assert_same(head_of(kernels, to_logits), head_of("xla", to_logits))


@dataclasses.dataclass(frozen=True)
class ScaledAndCapped(PolicyLogits):
    def __call__(self, products, ids):
        return super().__call__(3 * jnp.tanh(products / 6), ids)


@pytest.mark.parametrize("kernels", ["cpu", "tpu"])
def test_the_derivative_holds_under_a_scale_and_a_soft_cap(kernels):
    to_logits = ScaledAndCapped(0.7, 60, 64)
    assert_same(head_of(kernels, to_logits), head_of("xla", to_logits))
