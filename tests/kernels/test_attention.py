"""Each set's attention in training, against its definition with the mask written out."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from slicerl.devices.mesh import AXES, by_rows
from slicerl.errors import InputError
from slicerl.kernels import flash
from slicerl.kernels.choice import SETS
from slicerl.kernels.cpu import attention
from slicerl.kernels.gpu import flash_tiles
from slicerl.kernels.gpu.flash_hopper import HOPPER_KERNELS
from slicerl.kernels.interface import Window
from slicerl.kernels.keep import Keep
from slicerl.kernels.tpu import splash
from slicerl.kernels.tpu.splash import SplashBlocks, splash_attention
from tests import engines
from tests.kernels.helpers import (
    assert_same,
    full_mask,
    packed,
    random_rows,
    slow,
    value_and_gradients,
)

GPU_KERNELS = ["flash_forward", "flash_grad_q", "flash_grad_kv"]
GROUPS = [(130, 90, 5, 70, 10, 60), (20, 30, 9), (70, 100, 130)]
ODD_TILES = np.arange(256).reshape(32, 8)[1::2].ravel()
MIB = 2**20
TPUS = {
    "v4": (AbstractDevice("TPU v4", 2, "tpu"), 16 * MIB),
    "v5e": (AbstractDevice("TPU v5 lite", 1, "tpu"), 128 * MIB),
    "v5p": (AbstractDevice("TPU v5", 2, "tpu"), 64 * MIB),
    "v6e": (AbstractDevice("TPU v6 lite", 1, "tpu"), 128 * MIB),
}
"""Each chip with one core's vector memory."""


def defined(sees, q, k, v, sinks=None):
    scores = jnp.where(sees[:, None, None], jnp.einsum("rqhgd,rthd->rhgqt", q, k), -jnp.inf)
    sunk = -jnp.inf if sinks is None else sinks[..., None, None]
    scores = jnp.concatenate([scores, jnp.broadcast_to(sunk, (*scores.shape[:-1], 1))], -1)
    return jnp.einsum("rhgqt,rthd->rqhgd", jax.nn.softmax(scores)[..., :-1], v)


class Case(NamedTuple):
    """Packed rows with random inputs, and the definition's result and gradients for them."""

    until: np.ndarray
    window: Window | None
    indices: np.ndarray
    inputs: list[np.ndarray]
    wanted: list[np.ndarray]

    @staticmethod
    def of(groups, rows, length, heads, window=None, part=slice(None), sinks=False):
        batch, *_ = packed(groups, rows, length)
        each_row = [jax.tree.map(lambda array, r=row: array[r], batch) for row in range(rows)]
        sees = np.stack([full_mask(row, window)[part] for row in each_row])
        kv_heads, group, size = heads
        random = np.random.RandomState(0)
        inputs = [random.normal(0, size**-0.5, (*sees.shape[:2], *heads))]
        inputs += [*random.normal(size=(2, rows, length, kv_heads, size))]
        inputs += [random.normal(1, 1, (kv_heads, group))] * sinks
        inputs = [array.astype(np.float32) for array in inputs]
        return Case(
            jnp.asarray(batch.visible_until),
            window and Window(window, jnp.asarray(batch.positions)),
            jnp.tile(np.arange(length)[part], (rows, 1)),
            inputs,
            value_and_gradients(functools.partial(defined, sees), *inputs),
        )

    def check(self, make_attend):
        found = value_and_gradients(lambda *inputs: make_attend()(*inputs), *self.inputs)
        assert_same(found, self.wanted)


def abstract_mesh(device):
    return AbstractMesh((1, 1, 1), AXES, (AxisType.Auto,) * 3, abstract_device=device)


def traced_gradients(device, keys, heads, dtype, window=None, queries=None, policy=None):
    """Traces attention with sinks and its backward pass, for a chip that is not here."""
    mesh = abstract_mesh(device)
    name = "tpu" if device.platform == "tpu" else "gpu"
    until = jax.ShapeDtypeStruct((1, keys), "int32", sharding=by_rows(mesh))
    q = jax.ShapeDtypeStruct((1, queries or keys, *heads), dtype, sharding=by_rows(mesh))
    k = jax.ShapeDtypeStruct((1, keys, heads[0], heads[2]), dtype, sharding=by_rows(mesh))

    def gradients(until, q, k, v):
        indices = until[:, : q.shape[1]]
        attend = SETS[name](mesh, name).part_attention(
            until, indices, window and Window(window, until)
        )
        attend = jax.checkpoint(attend, policy=policy) if policy else attend
        out, backward = jax.vjp(attend, q, k, v, q[0, 0, :, :, 0])
        return backward(out)

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(gradients).trace(until, q, k, k)


def kernel_calls(jaxpr):
    """Yields the parameters of each Pallas call."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from kernel_calls(inner)


# Every set.


@pytest.mark.parametrize(
    ("name", "chips"), [*((name, 1) for name in SETS), slow("tpu", 2), slow("gpu", 2)]
)
def test_a_window_goes_by_position_and_sinks_get_their_gradient(name, chips):
    case = Case.of(GROUPS, chips, 384, (chips, 2, 16), window=40, sinks=True)
    kernels = engines.make_kernels(name, chips, chips)
    case.check(lambda: kernels.packed_attention(case.until, 220, case.window))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("name", ["xla", "tpu", "gpu"])
def test_a_part_of_a_rows_queries_attends_to_all_of_its_keys(name, window):
    part = np.r_[512:1024, 1536:2048]
    case = Case.of([(600, 700, 30, 500), (90, 100)], 1, 2048, (1, 2, 16), window, part)
    kernels = engines.make_kernels(name)
    case.check(lambda: kernels.part_attention(case.until, case.indices, case.window))


# The cpu set.


@pytest.mark.parametrize("longest", [120, 640])
def test_attention_in_blocks_is_the_defined_one(longest):
    groups = [*np.random.RandomState(0).randint(1, 61, (6, 8)), [60] * 9]
    case = Case.of(groups, 4, 640, (1, 2, 4))
    case.check(lambda: engines.make_kernels("cpu").packed_attention(case.until, longest))


def test_attention_in_several_bands_is_the_defined_one(monkeypatch):
    monkeypatch.setattr(attention, "_MIN_BLOCK", 8)
    monkeypatch.setattr(attention, "_MIN_CAUSAL_BAND", 16)
    monkeypatch.setattr(attention, "_SCORES_PER_BAND", 2000)
    groups = [*np.random.RandomState(0).randint(1, 17, (6, 5)), (30, 2, 2), (1, 31, 31)]
    case = Case.of(groups, 3, 107, (2, 3, 4))
    assert [band.blocks for band in attention._bands(case.until, 31)] == [1, 1, 4, 5]
    case.check(lambda: attention.blocked_attention(case.until, 31))


# What the gpu and tpu sets share.


@pytest.mark.parametrize(
    ("window", "places"),
    [
        (None, np.arange(256)),
        (None, ODD_TILES),
        (21, np.arange(256)),
        (1, ODD_TILES),
        (90, ODD_TILES),
    ],
)
def test_the_lists_name_just_the_tiles_that_the_mask_leaves(window, places):
    @jax.jit
    def lists_of(until, positions):
        def both(*kinds):
            return zip(flash_tiles.list_tiles(*kinds), splash.list_tiles(*kinds), strict=True)

        windows = window and Window(window, positions[None])
        mask = flash.row_masks(until[None], places[None], windows, 8, both)
        return jax.tree.map(lambda array: array[0], (mask.by_query, mask.by_key))

    for row in random_rows(256, longest=(4, 30, 128), steps=40):
        tiled = full_mask(row, window)[places].reshape(-1, 8, 32, 8)
        seen, full = tiled.any((1, 3)), tiled.all((1, 3))
        wanted = 1 * seen + full
        both = jax.device_get(lists_of(row.visible_until, row.positions))
        assert both[1][0].total.max() <= seen.sum() / 32 + 1, "no program has many tiles"
        for (lists, flat), kinds in zip(both, (wanted, wanted.T), strict=True):
            rank = np.arange(kinds.shape[1])
            is_listed, is_partial = rank < lists.total[:, None], rank < lists.partial[:, None]
            found = np.zeros_like(kinds)
            np.add.at(found, (lists.row[:, None], lists.tiles), 2 * is_listed - is_partial)
            assert (found == kinds).all() and is_listed.sum() == np.count_nonzero(kinds)

            entries = flat.entries[: flat.bounds[2]]
            found = np.zeros_like(kinds)
            found[entries >> 16, (entries & 0xFFFF) >> 1] = 2 - (entries & 1)
            assert len(entries) == flat.bounds[2] == np.count_nonzero(found)
            assert (found == kinds)[kinds.any(1)].all() and (found != kinds).sum() <= 2
            assert entries[flat.bounds[1] - 1] >> 16 < entries[flat.bounds[1]] >> 16


def test_the_forward_kernel_runs_once_if_its_results_are_kept():
    def kernels(*kept):
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        traced = traced_gradients(TPUS["v5e"][0], 512, (1, 1, 128), "bfloat16", policy=policy)
        return [call["name"] for call in kernel_calls(traced.jaxpr.jaxpr)]

    assert kernels(Keep.ATTENTION.name) == ["flash_forward", "flash_backward"]
    assert kernels() == ["flash_forward", "flash_forward", "flash_backward"]


# The gpu set.


@pytest.mark.parametrize("chips", [1, slow(2)])
def test_the_triton_kernels_are_the_defined_attention(chips):
    case = Case.of([(260, 140, 5, 70, 10), *GROUPS], chips, 512, (2, 3, 24))
    case.check(lambda: engines.make_kernels("gpu", chips, chips).packed_attention(case.until, 512))


@pytest.fixture
def stand_ins(monkeypatch):
    """Supplies the operations that JAX's interpreter for Mosaic GPU lacks.

    It has warpgroups, barriers and copies. It has no layouts, and
    multiplies only references that are not transposed.
    """
    wgmma = plgpu.wgmma

    def in_reference(value, use):
        def run(ref):
            jax.ref.set(ref, ..., value)
            return use(ref)

        return pl.run_scoped(run, plgpu.ACC(value.shape, value.dtype))

    def multiply(total, a, b):
        in_reference(a[...], lambda a: in_reference(b[...], lambda b: wgmma(total, a, b)))

    def run_state(change):
        return lambda value: in_reference(value, lambda ref: (change(ref), ref[...])[1])

    monkeypatch.setattr(plgpu, "wgmma", multiply)
    monkeypatch.setattr(plgpu, "transpose_ref", lambda ref, _: ref[...].T)
    monkeypatch.setattr(plgpu, "layout_cast", lambda value, _: value)
    monkeypatch.setattr(plgpu, "load", lambda ref, **_: ref[...])
    monkeypatch.setattr(plgpu.ACC, "init", lambda value: value)
    monkeypatch.setattr(pl, "run_state", run_state)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "window"), [(64, 300), (128, None), (256, None)])
def test_the_hopper_kernels_are_the_defined_attention(size, window, stand_ins):
    case = Case.of([(150, 120, 100)], 1, 384, (1, 2, size), window, sinks=True)
    mesh = engines.make_kernels("gpu").mesh
    kernels = dataclasses.replace(HOPPER_KERNELS[size], interpret=True)

    def attend(*inputs):
        masks = flash.row_masks(case.until, case.indices, case.window, 128, flash_tiles.list_tiles)
        return flash.attention_by(lambda *_: (kernels, size), masks, mesh)(*inputs)

    rounded = [array.astype(jnp.bfloat16) for array in case.inputs]
    found = value_and_gradients(lambda *inputs: attend(*inputs).astype("float32"), *rounded)
    for one, other in zip(found, case.wanted, strict=True):
        assert np.linalg.norm(np.float32(one) - other) < 0.02 * np.linalg.norm(other)


@pytest.mark.parametrize(
    ("gpu", "heads", "dtype", "window", "back_end"),
    [
        ("H100 80GB HBM3", (8, 2, 128), "bfloat16", None, "mosaic_gpu"),
        slow("H200", (8, 8, 64), "bfloat16", 128, "mosaic_gpu"),
        slow("GH200 480GB", (2, 4, 256), "bfloat16", 1024, "mosaic_gpu"),
        ("H100 80GB HBM3", (8, 3, 80), "float32", 128, "xla.gpu.triton"),
        ("A100-SXM4-80GB", (8, 1, 256), "bfloat16", None, "xla.gpu.triton"),
    ],
)
def test_flash_is_lowered_for_cuda_with_no_scores_in_memory(gpu, heads, dtype, window, back_end):
    device = AbstractDevice(f"NVIDIA {gpu}", None, "cuda")
    traced = traced_gradients(device, 32768, heads, dtype, window)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = "\n".join(re.findall(rf"custom_call @\S*{back_end}.*", text))
    assert [name for name in GPU_KERNELS if name in calls] == GPU_KERNELS
    arrays = [map(int, dims.split("x")) for dims in re.findall(r"<([\dx]+)x\w+>", text)]
    assert max(map(math.prod, arrays)) < 2 * 32768 * math.prod(heads), "the padded queries"


# The tpu set.


@pytest.mark.parametrize(
    ("heads", "step_heads", "cores", "window", "part"),
    [
        ((1, 2, 64), 1, 2, None, slice(None)),
        slow((3, 3, 80), 8, 2, 40, slice(None)),
        slow((4, 1, 256), 2, 1, None, slice(None)),
        slow((4, 2, 128), 4, 2, 300, slice(None)),
        slow((1, 2, 128), 2, 2, 40, np.r_[0:128]),
        slow((1, 4, 128), 2, 2, None, np.r_[128:256, 384:512]),
        slow((2, 3, 64), 2, 2, 40, np.r_[128:256, 384:512]),
    ],
)
def test_splash_is_the_defined_attention_on_one_core_and_on_two(
    heads, step_heads, cores, window, part, capsys
):
    """The interpreter fills memory with NaN. Odd KV heads on two cores divide the lists."""
    case = Case.of([(260, 140, 5, 70, 10)], 1, 512, heads, window, part, sinks=True)
    mesh = engines.make_kernels("tpu").mesh
    interpret = pltpu.InterpretParams(num_cores_or_threads=cores, detect_races=True)
    blocks = SplashBlocks(tile=128, window_tile=128, heads=step_heads)
    arguments = case.until, mesh, case.indices, case.window
    case.check(lambda: splash_attention(*arguments, interpret=interpret, blocks=blocks))
    assert "RACE" not in capsys.readouterr().out


class Launch(NamedTuple):
    """The blocks that a kernel's grid names for each argument, as [argument][share, step, axis]."""

    specs: list[pl.BlockSpec]
    indices: list[np.ndarray]

    def fetched(self, argument, item_bytes):
        """Returns an argument's bytes. Pallas fetches a block if it is not the last step's."""
        blocks = self.indices[argument]
        fetches = len(blocks) + (blocks[:, 1:] != blocks[:, :-1]).any(-1).sum()
        return fetches * math.prod(self.specs[argument].block_shape) * item_bytes


def launches(monkeypatch, row, heads, window, cores):
    """Runs attention and its backward pass up to the kernels, and follows their grids."""
    found = []

    def record(_, *, grid_spec, out_shape, **__):
        shares, steps, passes = grid_spec.grid
        vectors, q, k, *_ = grid_spec.in_specs
        specs = [q, k, *jax.tree.leaves(vectors)]

        def call(entries, bounds, *_):
            places = jnp.indices((shares, len(entries), passes))
            indices = [
                jnp.broadcast_arrays(*spec.index_map(*places, entries, bounds)) for spec in specs
            ]
            jax.debug.callback(keep, steps, [jnp.stack(index, -1) for index in indices])
            return [jnp.zeros(like.shape, like.dtype) for like in out_shape]

        def keep(steps, indices):
            taken = [np.asarray(index)[:, : int(steps)] for index in indices]
            found.append(Launch(specs, [x.reshape(shares, -1, x.shape[-1]) for x in taken]))

        return call

    def run(until, positions):
        attend = splash_attention(
            until,
            engines.make_kernels("tpu").mesh,
            window=window and Window(window, positions),
            interpret=pltpu.InterpretParams(num_cores_or_threads=cores),
        )
        q = jnp.zeros((*until.shape, *heads), jnp.bfloat16)
        jax.vjp(attend, q, q[:, :, :, 0], q[:, :, :, 0])[1](q)

    monkeypatch.setattr(pl, "pallas_call", record)
    jax.jit(run)(row.visible_until[None], row.positions[None])
    jax.effects_barrier()
    return found


def tiles_with_work(row, window, tile):
    """Returns the (query tile, key tile) of each tile in which some query sees some key."""
    found = set()
    for first in range(0, len(row.tokens), tile):
        query = np.arange(first, first + tile)[:, None]
        near = row.positions > row.positions[query].min() - (window or np.inf)
        (key,) = np.nonzero((near & (row.visible_until > first))[: first + tile])
        sees = (key <= query) & (query < row.visible_until[key])
        sees &= row.positions[query] - row.positions[key] < (window or np.inf)
        found |= {(first // tile, int(column)) for column in np.unique(key[sees.any(0)] // tile)}
    return found


@pytest.mark.parametrize(
    ("groups", "length", "heads", "window", "cores"),
    [
        ([(512, 32256)], 32768, (1, 8, 64), 128, 2),
        ([(1000, *[1024] * 7)], 8192, (2, 4, 128), None, 1),
        slow([(512, *[4000] * 8)], 32768, (8, 8, 64), 128, 1),
        slow([(256, *[768] * 4), (100, 700, 2000, 50, 1500)], 8192, (3, 1, 128), None, 2),
    ],
)
def test_splashs_steps_and_bytes_follow_the_work(groups, length, heads, window, cores, monkeypatch):
    row = jax.tree.map(lambda array: array[0], packed(groups, 1, length)[0])
    found = launches(monkeypatch, row, heads, window, cores)
    assert len(found) >= 2
    tiles = tiles_with_work(row, window, tile=found[0].specs[0].block_shape[1])
    for launch in found:
        step_heads = launch.specs[0].block_shape[0]
        work = {(h, *pair) for h in range(heads[0] * heads[1] // step_heads) for pair in tiles}
        queries, keys, *vectors = launch.indices
        steps = np.concatenate([queries[..., :2], keys[..., 1:2]], -1)
        assert set(map(tuple, steps.reshape(-1, 3).tolist())) == work
        assert steps[..., 0].size <= (1 if cores == 1 else 1.2) * len(work)
        assert len(steps) % cores == 0, "every core has as many shares"
        mask_bytes = sum(launch.fetched(2 + number, 4) for number in range(len(vectors)))
        assert mask_bytes < launch.fetched(1, 2) / 2


@pytest.mark.parametrize(
    ("chip", "keys", "heads", "dtype", "window", "queries", "backward_kernels"),
    [
        ("v4", 131072, (2, 4, 256), "float32", None, None, 2),
        ("v5e", 32768, (8, 8, 64), "bfloat16", 128, None, 1),
        ("v5p", 131072, (1, 7, 128), "bfloat16", None, 16384, 2),
        ("v5p", 8192, (8, 4, 128), "bfloat16", None, None, 1),
        ("v6e", 32768, (8, 4, 128), "bfloat16", None, None, 1),
        ("v6e", 131072, (2, 8, 256), "bfloat16", None, None, 2),
        *(slow(chip, 131072, (3, 3, 80), "bfloat16", 1024, 8192, 2) for chip in TPUS),
    ],
)
def test_splash_is_lowered_within_the_chips_memories(
    chip, keys, heads, dtype, window, queries, backward_kernels
):
    device, vector_memory = TPUS[chip]
    traced = traced_gradients(device, keys, heads, dtype, window, queries)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert sorted(re.findall(r'kernel_name = "(\w+)"', text)) == [
        "flash_backward"
    ] * backward_kernels + ["flash_forward"]

    for call in kernel_calls(traced.jaxpr.jaxpr):
        sizes = []
        for ref in call["jaxpr"].invars:
            *leading, rows, columns = 1, *ref.aval.shape
            is_scalar = "smem" in str(ref.aval.memory_space).lower()
            padded = rows * columns if is_scalar else -(-rows // 8) * 8 * -(-columns // 128) * 128
            sizes.append((is_scalar, math.prod(leading) * padded * ref.aval.dtype.itemsize))
        assert sum(size for is_scalar, size in sizes if is_scalar) < 0.8 * MIB
        # Arguments and results have two buffers. The scratch arrays come last, and have one.
        scratch = sum(size for _, size in sizes[-call["grid_mapping"].num_scratch_operands :])
        buffers = 2 * sum(size for is_scalar, size in sizes if not is_scalar) - scratch
        assert buffers + 6 * MIB < call["compiler_params"].vmem_limit_bytes <= vector_memory


@pytest.mark.parametrize(
    ("length", "size", "remedy"), [(2**19, 128, "sequence_parallel"), (512, 1024, "v5e or newer")]
)
def test_splash_refuses_what_a_chips_memories_cannot_hold(length, size, remedy):
    with pytest.raises(InputError, match=remedy):
        traced_gradients(TPUS["v4"][0], length, (1, 1, size), "float32")
