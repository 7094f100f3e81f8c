"""Paged attention on a GPU, as a Pallas kernel for Triton.

JAX's own paged kernel for GPUs is deprecated, and takes only one token of each sequence.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.attention_metadata import PartialSoftmax, TileQueries, Tiling, WorkItems
from slicerl.kernels.interface import MASK_VALUE, KVCache
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE


def attend_items(
    q: TileQueries, cache: KVCache, items: WorkItems, tiling: Tiling, *, interpret: bool
) -> PartialSoftmax:
    """Runs one pass, on a grid of (tile, kv_head, split). Page size and `head_dim` are powers of 2.

    Decoding has too few tiles to fill a GPU. So, as in flash-decoding, the keys are split too: each
    page of a block goes to another program, and the programs' softmaxes are merged afterwards.
    """
    tiles, kv_heads, queries, head_dim = q.shape
    rows = max(TRITON_MIN_DOT_SIZE, pl.next_power_of_2(queries))
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, rows - queries), (0, 0)))
    splits = 1 if tiling.is_causal else tiling.block_pages
    tables = (items.tile_bounds, items.first, items.stop, items.kv_length, items.pages)

    def out_spec(*shape: int) -> pl.BlockSpec:
        zeros = (0,) * len(shape)
        return pl.BlockSpec((None, None, None, *shape), lambda *program: (*program, *zeros))

    def out_shape(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tiles, kv_heads, splits, *shape), jnp.float32)

    q_spec = pl.BlockSpec((None, None, rows, head_dim), lambda tile, head, _: (tile, head, 0, 0))
    group = queries // tiling.tile_tokens
    kernel = pl.pallas_call(
        functools.partial(_paged_attention_kernel, tiling=tiling, group=group, splits=splits),
        grid=(tiles, kv_heads, splits),
        in_specs=[q_spec, *[pl.no_block_spec] * (1 + len(tables))],
        out_specs=[out_spec(rows, head_dim), out_spec(rows), out_spec(rows)],
        out_shape=[out_shape(rows, head_dim), out_shape(rows), out_shape(rows)],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        name="paged_attention",
        interpret=interpret,
    )
    weighted, peak, total = (array[:, :, :, :queries] for array in kernel(padded, cache, *tables))
    parts = [
        PartialSoftmax(weighted[:, :, i], peak[:, :, i, :, None], total[:, :, i, :, None])
        for i in range(splits)
    ]
    return functools.reduce(PartialSoftmax.merge, parts)


def _paged_attention_kernel(
    q_ref: Float[Array, "query head_dim"],
    cache: KVCache,
    tile_bounds: Int[Array, " tile+1"],
    first: Int[Array, " item"],
    stop: Int[Array, " item"],
    kv_length: Int[Array, " item"],
    pages: Int[Array, "item page"],
    weighted_ref: Float32[Array, "query head_dim"],
    peak_ref: Float32[Array, " query"],
    total_ref: Float32[Array, " query"],
    *,
    tiling: Tiling,
    group: int,
    splits: int,
) -> None:
    """Computes an online softmax over this split's pages of all work items of one tile and head."""
    tile, head, split = map(pl.program_id, range(3))
    q = q_ref[...]
    page_tokens = cache.shape[3]
    token = jax.lax.div(jnp.arange(len(q)), group)[:, None]
    steps_per_item = tiling.block_pages // splits

    def add_page(step: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, peak, total = sums
        item = jax.lax.div(step, steps_per_item)
        in_block = jax.lax.rem(step, steps_per_item) * splits + split
        page = pages[item, in_block]
        key = in_block * page_tokens + jnp.arange(page_tokens)[None]
        own_length = tiling.kv_length_of(token, first[item], stop[item], kv_length[item])
        mask = tiling.is_visible(key, own_length)
        scores = jnp.where(mask, triton.dot(q, cache[page, head, 0], trans_b=True), MASK_VALUE)
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights = jnp.where(mask, jnp.exp(scores - new_peak[:, None]), 0)
        scale = jnp.exp(peak - new_peak)
        more = triton.dot(weights.astype(q.dtype), cache[page, head, 1])
        return weighted * scale[:, None] + more, new_peak, total * scale + weights.sum(-1)

    empty = jnp.zeros(q.shape), jnp.full(len(q), MASK_VALUE, jnp.float32), jnp.zeros(len(q))
    steps = tile_bounds[tile] * steps_per_item, tile_bounds[tile + 1] * steps_per_item
    weighted_ref[...], peak_ref[...], total_ref[...] = jax.lax.fori_loop(*steps, add_page, empty)
