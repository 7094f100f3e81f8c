"""Paged attention on a CPU: a loop over the live work items, a batch of them at a time.

Which items share a batch depends on a token's neighbours, and its bits must not. So the online
softmax keeps its peaks as whole exponents of two, which makes rescaling a sum exact.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.attention_metadata import Contexts, Spans, in_tiles, is_visible
from slicerl.kernels.interface import MASK_VALUE, Sinks
from slicerl.kernels.kv_cache import KVCache, NewTokens

_BLOCK_PAGES = 4
"""The pages of one work item."""
_PREFILL_TILE = 32
_SHARED_TILE = 8
"""How many neighbours read a block together: in prefill, and of a shared prompt in decoding."""
# One work item is too little to repay the overhead of an XLA operation.
_MAX_ITEMS_PER_BATCH = 16
_TOKENS_PER_BATCH = 32
_LN_2 = math.log(2)
# Checking an index would be an operation of its own, in every batch.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _ItemBatches(NamedTuple):
    """The work items of one pass over the cache, in equal batches."""

    tile: Int[Array, "batch item"]
    pages: Int[Array, "batch item page"]
    kv_length: Int[Array, "batch item token"]
    """How many keys each token of the tile sees, from the block's start."""
    live: Int[Array, ""]
    """The number of batches that are not just padding."""


class BatchedWork(eqx.Module):
    """This set's attention metadata. Decoding makes a second pass, over the shared prompts."""

    passes: list[_ItemBatches]
    destinations: tuple[Int[Array, " token"], Int[Array, " token"]]
    window: int | None = eqx.field(static=True)


class _PartialSoftmax(NamedTuple):
    """The running state of an online softmax: attention over some keys, not yet normalised."""

    weighted: Float32[Array, "*query head_dim"]
    """The sum of `exp(score - peak) * value`."""
    peak: Float32[Array, "*query 1"]
    total: Float32[Array, "*query 1"]
    """The sum of `exp(score - peak)`."""

    def merge(self, other: "_PartialSoftmax") -> "_PartialSoftmax":
        peak = jnp.maximum(self.peak, other.peak)
        own_scale = jnp.exp(self.peak - peak)
        other_scale = jnp.exp(other.peak - peak)
        return _PartialSoftmax(
            weighted=self.weighted * own_scale + other.weighted * other_scale,
            peak=peak,
            total=self.total * own_scale + other.total * other_scale,
        )


def attention_metadata(contexts: Contexts) -> BatchedWork:
    tile = 1 if contexts.is_decoding else _PREFILL_TILE
    passes = [_batch(contexts, contexts.own_spans(tile), tile, contexts.pages_in_view(tile))]
    if contexts.shares_prompts:
        shared = contexts.shared_spans(_SHARED_TILE)
        passes.append(_batch(contexts, shared, _SHARED_TILE, contexts.max_shared_pages))
    return BatchedWork(passes, contexts.destinations(), contexts.window)


def _batch(contexts: Contexts, spans: Spans, tile_tokens: int, max_pages: int) -> _ItemBatches:
    """Cuts spans of up to `max_pages` into blocks, and lists those in batches."""
    page_tokens = contexts.page_tokens
    size = min(_MAX_ITEMS_PER_BATCH, max(2, _TOKENS_PER_BATCH // tile_tokens))
    block_pages = min(_BLOCK_PAGES, max_pages)
    blocks = spans
    if contexts.window and not contexts.is_decoding:
        blocks = spans.aligned(block_pages * page_tokens)
        max_pages += block_pages - 1
    most = contexts.most_runs(tile_tokens) * math.ceil(max_pages / block_pages)
    work = blocks.split(block_pages * page_tokens, most + -most % size)
    first, stop, sequence, start, end = (array[:, None] for array in work.items)

    page_start = start + page_tokens * jnp.arange(block_pages)
    pages = contexts.pages.at[sequence, page_start // page_tokens].get(mode="clip")
    pages = jnp.where((spans.start[work.span, None] <= page_start) & (page_start < end), pages, 0)
    tile = work.items.first // tile_tokens
    token = tile[:, None] * tile_tokens + jnp.arange(tile_tokens)
    lengths = in_tiles(contexts.lengths, tile_tokens)[tile]
    if not contexts.window:
        lengths = jnp.minimum(lengths, end)
    kv_length = jnp.where((first <= token) & (token < stop) & (start < end), lengths - start, 0)
    tile, pages, kv_length = (in_tiles(array, size) for array in (tile, pages, kv_length))
    return _ItemBatches(tile, pages, kv_length, live=-(-work.live // size))


def paged_attention(
    new: NewTokens, cache: KVCache, work: BatchedWork, sinks: Sinks | None
) -> tuple[Float[Array, "token kv_head group head_dim"], KVCache]:
    """Stores a batch's tokens, makes each pass over the cache, and merges the passes' softmaxes."""
    cache = cache.scatter(new, *work.destinations)
    parts = [_run_pass(new, cache, batches, work.window) for batches in work.passes]
    if sinks is not None:
        peak = sinks.astype(jnp.float32)[None, ..., None]
        parts.append(_PartialSoftmax(jnp.zeros_like(peak), peak, jnp.ones_like(peak)))
    weighted, _, total = functools.reduce(_PartialSoftmax.merge, parts)
    return (weighted / jnp.where(total > 0, total, 1)).astype(new.q.dtype), cache


def _run_pass(
    new: NewTokens, cache: KVCache, batches: _ItemBatches, window: int | None
) -> _PartialSoftmax:
    """Cuts the queries into tiles for the loop, and gives the result their axes again."""
    tokens, kv_heads, group, _ = new.q.shape
    tiles = in_tiles(new.q, batches.kv_length.shape[-1]).swapaxes(1, 2)

    def by_token(array: Array) -> Array:
        split = array.reshape(*tiles.shape[:-1], -1).swapaxes(1, 2)
        return split.reshape(-1, kv_heads, group, split.shape[-1])[:tokens]

    q = jax.lax.collapse(tiles, 2, 4)
    return jax.tree.map(by_token, _attend(q, cache, batches, window, new.latent_start))


def _attend(
    q: Float[Array, "tile kv_head query head_dim"],
    cache: KVCache,
    batches: _ItemBatches,
    window: int | None,
    latent_start: int | None,
) -> _PartialSoftmax:
    """Attends to one batch of items after another.

    Each turn of the loop gathers the pages of one batch, attends to them with two batched matmuls,
    and scatter-adds the results into the sums of the items' tiles.
    """
    _, kv_heads, queries, _ = q.shape
    _, items, tile_tokens = batches.kv_length.shape
    group = queries // tile_tokens
    score = functools.partial(jnp.einsum, "ihqd,ihkd->ihqk", preferred_element_type=jnp.float32)

    def gather(pool: Array, rows: Int[Array, "item kv_head page"]) -> Array:
        """Returns [item, kv_head, key, ...]. A row is the keys, or the values, of a page's head."""
        flat_pool = pool.reshape(-1, math.prod(pool.shape[3:]))
        # A gather of flat rows is three times as fast as one into the shape that is wanted.
        flat = jax.lax.optimization_barrier(_take(flat_pool, rows.reshape(-1)))
        return flat.reshape(items, kv_heads, -1, *pool.shape[4:])

    def scaled(array: Array, rows: Int[Array, "item kv_head page"]) -> Array:
        return array if cache.scales is None else array * gather(cache.scales, rows)[:, :, None]

    def add_batch(number: Int[Array, ""], sums: _PartialSoftmax) -> _PartialSoftmax:
        tile, pages, kv_length = (
            jax.lax.dynamic_index_in_dim(array, number, 0, False, allow_negative_indices=False)
            for array in (batches.tile, batches.pages, batches.kv_length)
        )
        key_rows = 2 * (pages[:, None] * kv_heads + jnp.arange(kv_heads)[:, None])
        if latent_start:
            rows = gather(cache.entries, key_rows // 2).astype(q.dtype)
            k, v = jnp.split(rows, [latent_start], -1)
        else:
            k, v = (gather(cache.entries, key_rows + side).astype(q.dtype) for side in range(2))
        kv_length = jnp.repeat(kv_length, group, 1)[:, None, :, None]
        mask = is_visible(jnp.arange(k.shape[2]), kv_length, window)

        own = _take(q, tile)
        scores = scaled(score(own[..., :latent_start], k), key_rows)
        if latent_start:
            scores += scaled(score(own[..., latent_start:], v), key_rows + 1)
        scores = jnp.where(mask, scores, -jnp.inf)
        item_peak = jnp.maximum(jnp.ceil(scores.max(-1, keepdims=True) / _LN_2), MASK_VALUE)
        weights = jnp.exp(scores - item_peak * _LN_2)
        value_weights = scaled(weights, key_rows + 1).astype(q.dtype)
        weighted = jnp.matmul(value_weights, v, preferred_element_type=jnp.float32)

        peak = sums.peak.at[tile].max(item_peak, **_UNCHECKED)
        old_scale = _exact_exp2(sums.peak - peak)
        item_scale = _exact_exp2(item_peak - _take(peak, tile))

        def added(old: Array, new: Array) -> Array:
            return (old * old_scale).at[tile].add(new * item_scale, **_UNCHECKED)

        total = added(sums.total, weights.sum(-1, keepdims=True))
        return _PartialSoftmax(added(sums.weighted, weighted), peak, total)

    column = (*q.shape[:-1], 1)
    zeros = jnp.zeros(q[..., latent_start:].shape)
    empty = _PartialSoftmax(zeros, jnp.full(column, MASK_VALUE), jnp.zeros(column))
    sums = jax.lax.fori_loop(0, batches.live, add_batch, empty)
    return sums._replace(peak=sums.peak * _LN_2)


def _exact_exp2(exponent: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Returns 2 to the power of whole numbers up to 0, from its bits. XLA's `exp2` is not exact."""
    biased = jnp.maximum(exponent + 127, 0).astype(jnp.int32)
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(**_UNCHECKED)
