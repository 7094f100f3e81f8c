"""Pallas kernels for the cache on a TPU. Attention's grid is the list of live blocks, so it reads no others.

JAX's paged kernels return a finished softmax, which cannot be merged with that over the cache's other part.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from slicerl.model.head import EXCLUDED
from slicerl.sampler.attention import Partial, Rows, live_tiles

LANES = 128
_SUBLANES = 8
_TOKENS_IN_A_TILE = 16
# What one step of the grid holds, so that it fits the 16 MiB of vector memory that every generation allows a kernel.
_MOST_HEADS = 8
_MOST_QUERIES = 512


def attend_live(
    q: jax.Array, rows: Rows, lengths: jax.Array, *, block: int, interpret: Any = False
) -> Partial:
    """An `AttendCached`. `block` and the head size are multiples of LANES."""
    count, heads, queries, size = q.shape
    query_blocks = pl.cdiv(queries, _MOST_QUERIES)
    step_queries = pl.cdiv(queries, query_blocks * _SUBLANES) * _SUBLANES
    step_heads = max(
        n for n in range(1, _MOST_HEADS + 1) if heads % n == 0 and n * step_queries <= _MOST_QUERIES
    )
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, query_blocks * step_queries - queries), (0, 0)))
    tile_row, tile_block, tiles = live_tiles(lengths, 1, block, rows.keys.shape[2] // block)

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, step_heads, step_queries, width), lambda h, i, t, row, *_: (row[t], h, i, 0)
        )

    of_cache = pl.BlockSpec(
        (None, step_heads, block, size), lambda h, i, t, row, at, _: (row[t], h, at[t], 0)
    )
    widths = (size, LANES, LANES)
    weighted, peak, total = pl.pallas_call(
        functools.partial(_visit, block=block),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // step_heads, query_blocks, jnp.maximum(tiles, 1)),
            in_specs=[of_queries(size), of_cache, of_cache],
            out_specs=[of_queries(width) for width in widths],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((*padded.shape[:3], width), jnp.float32) for width in widths
        ],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        name="live_cache_attention",
        interpret=interpret,
    )(tile_row, tile_block, lengths, padded, *_left_in_place(rows, interpret))

    # A row with no live block is never visited, so its output is whatever the memory held.
    visited = lengths.reshape(count, 1, 1, 1) > 0
    sums = weighted[:, :, :queries], peak[:, :, :queries, :1], total[:, :, :queries, :1]
    return Partial(
        *(jnp.where(visited, a, b) for a, b in zip(sums, Partial.empty(q.shape), strict=True))
    )


def _visit(tile_row: Any, tile_block: Any, lengths: Any, *blocks: Any, block: int) -> None:
    """Adds one block to its row's sums. Those stay in vector memory, since a row's blocks follow one another."""
    q, keys, values, weighted, peak, total = blocks
    tile = pl.program_id(2)
    start, length = tile_block[tile] * block, lengths[tile_row[tile]]

    @pl.when(start == 0)
    def _() -> None:
        weighted[...] = jnp.zeros_like(weighted)
        peak[...] = jnp.full_like(peak, EXCLUDED)
        total[...] = jnp.zeros_like(total)

    def across(column: jax.Array, width: int) -> jax.Array:
        """`peak` and `total` hold a query's number in every lane."""
        return jnp.tile(column, (1, width // LANES))

    for head in range(q.shape[0]):
        scores = jax.lax.dot_general(
            q[head], keys[head], (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        )
        scores = jnp.where(
            start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) < length, scores, EXCLUDED
        )
        higher = jnp.maximum(peak[head], scores.max(-1)[:, None])
        weights, kept = jnp.exp(scores - across(higher, block)), jnp.exp(peak[head] - higher)
        added = jnp.dot(
            weights.astype(values.dtype), values[head], preferred_element_type=jnp.float32
        )
        weighted[head] = weighted[head] * across(kept, added.shape[1]) + added
        total[head] = total[head] * kept + weights.sum(-1)[:, None]
        peak[head] = higher


def append(
    rows: Rows,
    offsets: jax.Array,
    live: jax.Array,
    k: jax.Array,
    v: jax.Array,
    interpret: Any = False,
) -> Rows:
    """`Rows.write` for one token in each row. It rewrites the tile that holds the token, and touches no other."""
    count, heads, _, size = rows.keys.shape
    tile = jnp.where(live, offsets // _TOKENS_IN_A_TILE, 0)
    place = jnp.where(live, offsets % _TOKENS_IN_A_TILE, -1)

    def store(
        _: Any, place: Any, k: Any, v: Any, keys: Any, values: Any, new_keys: Any, new_values: Any
    ) -> None:
        here = jax.lax.broadcasted_iota(jnp.int32, keys.shape, 1) == place[pl.program_id(0)]
        for token, old, new in (k, keys, new_keys), (v, values, new_values):
            new[...] = jnp.where(here, token[...], old[...].astype(jnp.float32)).astype(new.dtype)

    of_token = pl.BlockSpec((None, heads, 1, size), lambda row, *_: (row, 0, 0, 0))
    of_cache = pl.BlockSpec(
        (None, heads, _TOKENS_IN_A_TILE, size), lambda row, tile, _: (row, 0, tile[row], 0)
    )
    written = pl.pallas_call(
        store,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(count,),
            in_specs=[of_token, of_token, of_cache, of_cache],
            out_specs=[of_cache, of_cache],
        ),
        out_shape=[
            (jax.ShapeDtypeStruct if interpret else pltpu.HBM)(array.shape, array.dtype)
            for array in rows
        ],
        input_output_aliases={4: 0, 5: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="cache_append",
        interpret=interpret,
    )(
        tile,
        place,
        *(token[:, :, None].astype(jnp.float32) for token in (k, v)),
        *_left_in_place(rows, interpret),
    )
    return Rows(*written)


def _left_in_place(rows: Rows, interpret: Any) -> Rows:
    """Left to itself, XLA copies the whole of a cache that fits into vector memory, dead blocks and all."""
    return (
        rows
        if interpret
        else Rows(*(pltpu.with_memory_space_constraint(array, pltpu.HBM) for array in rows))
    )
