"""Pallas kernels for the cache. Attention's grid is the list of live blocks, so it reads no others.

JAX's paged kernels return a finished softmax, which cannot be merged with that over the cache's
other part.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from slicerl.kernels.interface import CacheQueries
from slicerl.kernels.kv_cache import KVCache, NewTokens, live_tiles
from slicerl.kernels.shapes import LANES
from slicerl.kernels.softmax import EXCLUDED, Partial

type Interpret = bool | pltpu.InterpretParams

_SUBLANES = 8
_TOKENS_IN_A_TILE = 16
# What one step of the grid holds, to fit the 16 MiB of vector memory that a kernel may always have.
_MOST_HEADS = 8
_MOST_QUERIES = 512


def attend_live(
    q: CacheQueries,
    cache: KVCache,
    lengths: Int[Array, " row"],
    *,
    block: int,
    interpret: Interpret,
) -> Partial:
    """`block` and the head size are multiples of LANES."""
    rows, heads, queries, size = q.shape
    query_blocks = pl.cdiv(queries, _MOST_QUERIES)
    step_queries = pl.cdiv(queries, query_blocks * _SUBLANES) * _SUBLANES
    most_heads = min(_MOST_HEADS, _MOST_QUERIES // step_queries)
    step_heads = max(count for count in range(1, most_heads + 1) if heads % count == 0)
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, query_blocks * step_queries - queries), (0, 0)))
    tiles = live_tiles(cache, lengths, 1, block)

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, step_heads, step_queries, width),
            lambda head, query, tile, row, *_: (row[tile], head, query, 0),
        )

    def sums(width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*padded.shape[:3], width), jnp.float32)

    of_cache = pl.BlockSpec(
        (None, step_heads, block, size),
        lambda head, query, tile, row, block, _: (row[tile], head, block[tile], 0),
    )
    kernel = pl.pallas_call(
        functools.partial(_add_block, block=block),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // step_heads, query_blocks, jnp.maximum(tiles.live, 1)),
            in_specs=[of_queries(size), of_cache, of_cache],
            out_specs=[of_queries(size), of_queries(LANES), of_queries(LANES)],
        ),
        out_shape=[sums(size), sums(LANES), sums(LANES)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        name="live_cache_attention",
        interpret=interpret,
    )
    held = _left_in_place(cache, interpret)
    weighted, peak, total = kernel(tiles.row, tiles.block, lengths, padded, *held)
    found = Partial(weighted[:, :, :queries], peak[:, :, :queries, :1], total[:, :, :queries, :1])

    # A row with no live block is never visited, so its output is whatever the memory held.
    visited = lengths.reshape(rows, 1, 1, 1) > 0
    return jax.tree.map(functools.partial(jnp.where, visited), found, Partial.empty(q.shape))


def _add_block(tile_row: Ref, tile_block: Ref, lengths: Ref, *blocks: Ref, block: int) -> None:
    """Adds a block to its row's sums, which stay in vector memory while that row's blocks pass."""
    q, keys, values, weighted, peak, total = blocks
    tile = pl.program_id(2)
    start = tile_block[tile] * block
    length = lengths[tile_row[tile]]

    @pl.when(start == 0)
    def _() -> None:
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)
        peak[...] = jnp.full(peak.shape, EXCLUDED, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)

    def across(column: Array, width: int) -> Array:
        """`peak` and `total` hold a query's number in every lane."""
        return jnp.tile(column, (1, width // LANES))

    for head in range(q.shape[0]):
        scores = jax.lax.dot_general(
            q[head], keys[head], (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        )
        token = start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        scores = jnp.where(token < length, scores, EXCLUDED)
        higher = jnp.maximum(peak[head], scores.max(-1)[:, None])
        weights = jnp.exp(scores - across(higher, block))
        kept = jnp.exp(peak[head] - higher)
        added = jnp.dot(
            weights.astype(values.dtype), values[head], preferred_element_type=jnp.float32
        )
        weighted[head] = weighted[head] * across(kept, added.shape[1]) + added
        total[head] = total[head] * kept + weights.sum(-1)[:, None]
        peak[head] = higher


def append_tokens(cache: KVCache, new: NewTokens, *, interpret: Interpret) -> KVCache:
    """Rewrites the tile that holds each row's token, and touches no other."""
    rows, heads, _, size = cache.keys.shape
    tile = jnp.where(new.live, new.offsets // _TOKENS_IN_A_TILE, 0)
    place = jnp.where(new.live, new.offsets % _TOKENS_IN_A_TILE, -1)

    of_token = pl.BlockSpec((None, heads, 1, size), lambda row, *_: (row, 0, 0, 0))
    of_cache = pl.BlockSpec(
        (None, heads, _TOKENS_IN_A_TILE, size), lambda row, tile, _: (row, 0, tile[row], 0)
    )
    placed = jax.ShapeDtypeStruct if interpret else pltpu.HBM
    like_cache = placed(cache.keys.shape, cache.keys.dtype)
    kernel = pl.pallas_call(
        _store_token,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(rows,),
            in_specs=[of_token, of_token, of_cache, of_cache],
            out_specs=[of_cache, of_cache],
        ),
        out_shape=[like_cache, like_cache],
        input_output_aliases={4: 0, 5: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="cache_append",
        interpret=interpret,
    )
    key = new.keys[:, :, None].astype(jnp.float32)
    value = new.values[:, :, None].astype(jnp.float32)
    return KVCache(*kernel(tile, place, key, value, *_left_in_place(cache, interpret)))


def _store_token(_tile: Ref, place: Ref, *blocks: Ref) -> None:
    key, value, keys, values, new_keys, new_values = blocks
    here = jax.lax.broadcasted_iota(jnp.int32, keys.shape, 1) == place[pl.program_id(0)]
    for token, old, new in (key, keys, new_keys), (value, values, new_values):
        new[...] = jnp.where(here, token[...], old[...].astype(jnp.float32)).astype(new.dtype)


def _left_in_place(cache: KVCache, interpret: Interpret) -> KVCache:
    """Left to itself, XLA copies all of a cache that fits into vector memory, dead blocks too."""
    if interpret:
        return cache
    return jax.tree.map(lambda array: pltpu.with_memory_space_constraint(array, pltpu.HBM), cache)
