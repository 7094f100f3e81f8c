"""Attention to a cache that visits only the tiles which hold live tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from slicerl.kernels.interface import CacheQueries
from slicerl.kernels.kv_cache import KVCache, live_tiles
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla.cache import attend_masked


def attend_tiles(
    q: CacheQueries, cache: KVCache, lengths: Int[Array, " row"], *, block: int, tile_rows: int
) -> Partial:
    """A dead block adds exactly nothing, so a row's result does not depend on the others."""
    _, heads, _, size = cache.keys.shape
    tiles = live_tiles(cache, lengths, tile_rows, block)

    def visit(tile: Array, sums: Partial) -> Partial:
        first_row = tiles.row[tile] * tile_rows
        start = tiles.block[tile] * block

        def take_rows(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, first_row, tile_rows)

        def put_rows(array: Array, rows: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, rows, first_row, 0)

        def take_tile(array: Array) -> Array:
            corner = (first_row, 0, start, 0)
            return jax.lax.dynamic_slice(array, corner, (tile_rows, heads, block, size))

        mask = start + jnp.arange(block) < take_rows(lengths)[:, None, None, None]
        more = attend_masked(take_rows(q), jax.tree.map(take_tile, cache), mask)
        merged = jax.tree.map(take_rows, sums).merge(more)
        return jax.tree.map(put_rows, sums, merged)

    return jax.lax.fori_loop(0, tiles.live, visit, Partial.empty(q.shape))
