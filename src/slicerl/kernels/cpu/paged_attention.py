"""Paged attention on a CPU: a loop over the live work items, a batch of them at a time.

Which items share a batch depends on a token's neighbours, and its bits must not. So the online
softmax keeps its peaks as whole exponents of two, which makes rescaling a sum exact.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.attention_metadata import PartialSoftmax, TileQueries, Tiling, WorkItems
from slicerl.kernels.interface import MASK_VALUE, KVCache

# One work item is too little to repay the overhead of an XLA operation.
_MAX_ITEMS_PER_BATCH = 16
_TOKENS_PER_BATCH = 32
_LN_2 = math.log(2)
# Checking an index would be an operation of its own, in every batch.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class ItemBatches(NamedTuple):
    """The `WorkItems` of one pass, in equal batches."""

    tile: Int[Array, "batch item"]
    pages: Int[Array, "batch item page"]
    kv_length: Int[Array, "batch item token"]
    """How many keys each token of the tile sees, from the block's start."""
    live: Int[Array, ""]
    """The number of batches that are not just padding."""


def batch_items(items: WorkItems, tiling: Tiling) -> ItemBatches:
    size = min(_MAX_ITEMS_PER_BATCH, max(2, _TOKENS_PER_BATCH // tiling.tile_tokens))

    def in_batches(array: Array) -> Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    first, stop, kv_length = (
        in_batches(array)[..., None] for array in (items.first, items.stop, items.kv_length)
    )
    return ItemBatches(
        tile=in_batches(items.tile),
        pages=in_batches(items.pages),
        kv_length=tiling.kv_length_of(jnp.arange(tiling.tile_tokens), first, stop, kv_length),
        live=-(-items.tile_bounds[-1] // size),
    )


def attend_items(
    q: TileQueries, cache: KVCache, batches: ItemBatches, tiling: Tiling
) -> PartialSoftmax:
    """Runs one pass of paged attention.

    Each turn of the loop gathers the pages of one batch of items, attends to them with two batched
    matmuls, and scatter-adds the results into the sums of the items' tiles.
    """
    _, kv_heads, queries, head_dim = q.shape
    items = batches.tile.shape[1]
    group = queries // tiling.tile_tokens
    # One row of this holds the keys, or the values, of one head in one page.
    flat_cache = cache.reshape(-1, cache.shape[3] * head_dim)

    def gather(rows: Int[Array, "item kv_head page"]) -> Float[Array, "item kv_head key head_dim"]:
        # A gather of flat rows is three times as fast as one into the shape that is wanted.
        flat = jax.lax.optimization_barrier(_take(flat_cache, rows.reshape(-1)))
        return flat.reshape(items, kv_heads, -1, head_dim)

    def add_batch(number: Int[Array, ""], sums: PartialSoftmax) -> PartialSoftmax:
        tile, pages, kv_length = (
            jax.lax.dynamic_index_in_dim(array, number, 0, False, allow_negative_indices=False)
            for array in (batches.tile, batches.pages, batches.kv_length)
        )
        key_rows = 2 * (pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None])
        k = gather(key_rows)
        v = gather(key_rows + 1)
        kv_length = jnp.repeat(kv_length, group, 1)[:, None, :, None]
        mask = tiling.is_visible(jnp.arange(k.shape[2]), kv_length)

        scores = jnp.einsum(
            "ihqd,ihkd->ihqk", _take(q, tile), k, preferred_element_type=jnp.float32
        )
        scores = jnp.where(mask, scores, -jnp.inf)
        item_peak = jnp.maximum(jnp.ceil(scores.max(-1, keepdims=True) / _LN_2), MASK_VALUE)
        weights = jnp.exp(scores - item_peak * _LN_2)
        weighted = jnp.matmul(weights.astype(q.dtype), v, preferred_element_type=jnp.float32)

        peak = sums.peak.at[tile].max(item_peak, **_UNCHECKED)
        old_scale = _exact_exp2(sums.peak - peak)
        item_scale = _exact_exp2(item_peak - _take(peak, tile))

        def added(old: Array, new: Array) -> Array:
            return (old * old_scale).at[tile].add(new * item_scale, **_UNCHECKED)

        total = added(sums.total, weights.sum(-1, keepdims=True))
        return PartialSoftmax(added(sums.weighted, weighted), peak, total)

    sums = jax.lax.fori_loop(0, batches.live, add_batch, PartialSoftmax.empty(q.shape))
    return sums._replace(peak=sums.peak * _LN_2)


def _exact_exp2(exponent: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Returns 2 to the power of whole numbers up to 0, from its bits. XLA's `exp2` is not exact."""
    biased = jnp.maximum(exponent + 127, 0).astype(jnp.int32)
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(**_UNCHECKED)
