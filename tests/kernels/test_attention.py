"""Each set's attention in training, against the plain set and against masks written out."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from slicerl.devices.mesh import AXES, by_rows
from slicerl.kernels.cpu import attention
from slicerl.kernels.gpu import GpuKernels
from slicerl.kernels.gpu.flash import (
    block_mask,
    key_blocks,
    query_blocks,
    window_block_mask,
)
from slicerl.kernels.interface import Window
from slicerl.kernels.tpu.splash import (
    describe_mask,
    describe_part_mask,
    describe_window_mask,
    splash_attention,
)
from tests import engines
from tests.kernels.helpers import (
    assert_same,
    full_mask,
    packed,
    random_rows,
    slow,
    value_and_gradients,
)

WHOLE_ROW = np.arange(256)
ODD_BLOCKS = WHOLE_ROW.reshape(32, 8)[1::2].ravel()


def masks_of(shapes, rows, length):
    """Returns each microbatch's `visible_until`."""
    return [batch.visible_until for batch in packed(shapes, rows, length)]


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
def random_masks():
    """The `visible_until` of rows of 256 tokens, each with its whole mask."""
    random = np.random.RandomState(0)
    query, key = np.indices((256, 256))
    rows = []
    for _ in range(30):
        longest = random.choice([4, 30, 100], 5)
        shapes = [random.randint(1, most, random.randint(2, 8)) for most in longest]
        rows += [until for (until,) in masks_of(shapes, 1, 256)]
    return [(until, (key <= query) & (query < until)) for until in rows]


def in_blocks_of_8(mask):
    return mask.reshape(-1, 8, 32, 8).any((1, 3))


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
    for until, mask in random_masks():
        by_query, by_key = jax.device_get(describe(until))
        wanted = mask[places]
        assert (whole_mask(by_query, by_query.partial_mask_blocks) == wanted).all()
        assert (whole_mask(by_key, by_key.partial_mask_blocks.mT) == wanted).all()
        np.testing.assert_array_equal(by_query.block_mask[0] > 0, in_blocks_of_8(wanted))
        most_used = max(most_used, 1 + (by_query.mask_next % kept).max())
    assert most_used == kept
    assert len(by_query.partial_mask_blocks) == kept * len(places) // 8


@pytest.mark.parametrize("places", [WHOLE_ROW, ODD_BLOCKS])
def test_flash_reads_the_blocks_that_the_mask_leaves_and_no_others(places):
    @jax.jit
    def describe(until):
        seen = block_mask(until, places, 8)
        return key_blocks(seen, places, 8), query_blocks(seen)

    query, key = np.indices((len(places) // 8, 32))
    for until, mask in random_masks():
        keys_read, queries_read = jax.device_get(describe(until))
        first, count, gap_start, gap_size = (column[:, None] for column in keys_read)
        in_gap = (gap_start <= key) & (key < gap_start + gap_size)
        wanted = in_blocks_of_8(mask[places])
        assert (wanted == (first <= key) & (key < first + count + gap_size) & ~in_gap).all()
        assert (wanted == (queries_read.first <= query) & (query < queries_read.stop)).all()


@pytest.mark.parametrize("longest", [120, 640])
def test_attention_in_blocks_is_the_plain_one_with_its_gradients(longest):
    shapes = [*np.random.RandomState(0).randint(1, 61, (6, 8)), [60] * 9]
    until = jnp.asarray(masks_of(shapes, 4, 640)[0])
    attend = engines.make_kernels("cpu").packed_attention(until, longest)
    assert_plain_attention(attend, until, kv_heads=1, group=2, size=4)


def test_attention_in_several_bands_is_the_plain_one_with_its_gradients(monkeypatch):
    monkeypatch.setattr(attention, "_MIN_BLOCK", 8)
    monkeypatch.setattr(attention, "_MIN_CAUSAL_BAND", 16)
    monkeypatch.setattr(attention, "_SCORES_PER_BAND", 2000)
    shapes = [*np.random.RandomState(0).randint(1, 17, (6, 5)), (30, 2, 2), (1, 31, 31)]
    until = jnp.asarray(masks_of(shapes, 3, 107)[0])
    assert [band.blocks for band in attention._bands(until, 31)] == [1, 1, 4, 5]
    attend = attention.blocked_attention(until, 31)
    assert_plain_attention(attend, until, kv_heads=2, group=3, size=4)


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
    assert kernels == ["flash_forward", "flash_grad_q", "flash_grad_kv"]
    arrays = [map(int, dims.split("x")) for dims in re.findall(r"<([\dx]+)x\w+>", text)]
    assert max(map(math.prod, arrays)) < 2 * math.prod(q.shape), "the padded queries"


@pytest.mark.parametrize("size", [1, 7, 21, 90])
def test_the_blocks_that_splash_and_flash_read_hold_the_whole_window(size):
    @jax.jit
    def describe(positions):
        seen = window_block_mask(positions, ODD_BLOCKS, size, 8)
        flash = key_blocks(seen, ODD_BLOCKS, 8), query_blocks(seen)
        return describe_window_mask(positions, ODD_BLOCKS, size, 8).by_query, *flash

    query, key = np.indices((16, 32))
    for row in random_rows(256, longest=(4, 30, 128), steps=40):
        wanted = full_mask(row, size)[ODD_BLOCKS]
        splash, keys_read, queries_read = jax.device_get(describe(row.positions))
        kind = splash.block_mask[0, :, :, None, None]
        tiles = np.where(kind == 1, splash.partial_mask_blocks[splash.mask_next[0]], kind == 2)
        assert (tiles.swapaxes(1, 2).reshape(-1, 256) == wanted).all()
        needed = in_blocks_of_8(wanted)
        assert (needed == (splash.block_mask[0] > 0)).all()

        first, count, gap_start, gap_size = (column[:, None] for column in keys_read)
        in_gap = (gap_start <= key) & (key < gap_start + gap_size)
        assert (needed == (first <= key) & (key < first + count + gap_size) & ~in_gap).all()
        assert (needed <= (queries_read.first <= query) & (query < queries_read.stop)).all()


def defined(sees, q, k, v, sinks):
    scores = jnp.where(sees[:, None, None], jnp.einsum("rqhgd,rthd->rhgqt", q, k), -jnp.inf)
    sunk = jnp.broadcast_to(sinks[..., None, None], (*scores.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([scores, sunk], -1))[..., :-1]
    return jnp.einsum("rhgqt,rthd->rqhgd", weights, v)


@pytest.mark.parametrize(
    ("name", "chips", "length"),
    [
        ("xla", 1, 384),
        ("cpu", 1, 384),
        ("tpu", 1, 384),
        ("gpu", 1, 384),
        slow("tpu", 2, 384),
        slow("gpu", 2, 384),
    ],
)
def test_a_window_goes_by_position_and_sinks_get_their_gradient(name, chips, length):
    batch, *_ = packed([(130, 90, 5, 70, 10, 60), (20, 30, 9), (70, 100, 130)], chips, length)
    sees = np.stack(
        [full_mask(jax.tree.map(lambda x, r=row: x[r], batch), 40) for row in range(chips)]
    )
    random = np.random.RandomState(0)
    q = random.normal(0, 0.25, (chips, length, chips, 2, 16)).astype(np.float32)
    k, v = random.normal(size=(2, chips, length, chips, 16)).astype(np.float32)
    sinks = random.normal(1, 1, (chips, 2)).astype(np.float32)
    kernels = engines.make_kernels(name, chips, chips)

    def attend(*inputs):
        until, positions = jnp.asarray(batch.visible_until), jnp.asarray(batch.positions)
        return kernels.packed_mixers(until, positions, 220, {40}).attention[40](*inputs)

    wanted = value_and_gradients(functools.partial(defined, sees), q, k, v, sinks)
    assert_same(value_and_gradients(attend, q, k, v, sinks), wanted)


def test_flash_with_a_window_is_lowered_for_cuda():
    h100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = AbstractMesh((1, 1, 1), AXES, (AxisType.Auto,) * 3, abstract_device=h100)
    until = jax.ShapeDtypeStruct((1, 4096), "int32", sharding=by_rows(mesh))
    q = jax.ShapeDtypeStruct((1, 4096, 8, 8, 64), "bfloat16", sharding=by_rows(mesh))

    def gradients(until, q):
        attend = GpuKernels(mesh, "gpu").packed_attention(until, 4096, Window(128, until))
        return jax.vjp(attend, q, q[:, :, :, 0], q[:, :, :, 1], q[0, 0, :, :, 0])[1](q)

    text = jax.jit(gradients).trace(until, q).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("xla.gpu.triton") == 3
