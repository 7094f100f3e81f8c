"""Attention to the cache as a loop over visits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.kv_cache import KVCache
from slicerl.kernels.softmax import EXCLUDED, Partial
from slicerl.kernels.visits import TileQueries, Tiling, Visits


def attend_tiles(q: TileQueries, cache: KVCache, visits: Visits, tiling: Tiling) -> Partial:
    _, heads, queries, size = q.shape
    token = jnp.arange(queries)[:, None] // (queries // tiling.tokens)
    key = jnp.arange(tiling.pages * cache.shape[3])
    matrices = cache.reshape(-1, *cache.shape[3:])

    def block(pages: Array, part: int) -> Array:
        index = (pages * heads + jnp.arange(heads)[:, None]) * 2 + part
        return matrices.at[index].get(mode="promise_in_bounds").reshape(heads, -1, size)

    def visit(number: Array, sums: Partial) -> Partial:
        tile = visits.tile[number]
        pages = visits.pages[number]
        mask = tiling.sees(
            token, key, visits.first[number], visits.stop[number], visits.seen[number]
        )
        scores = jnp.einsum(
            "hqd,htd->hqt", q[tile], block(pages, 0), preferred_element_type=jnp.float32
        )
        scores = jnp.where(mask, scores, EXCLUDED)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.where(mask, jnp.exp(scores - peak), 0)
        weighted = jnp.einsum(
            "hqt,htd->hqd",
            weights.astype(q.dtype),
            block(pages, 1),
            preferred_element_type=jnp.float32,
        )
        more = Partial(weighted, peak, weights.sum(-1, keepdims=True))
        merged = jax.tree.map(lambda array: array[tile], sums).merge(more)
        return jax.tree.map(
            lambda array, part: jax.lax.dynamic_update_index_in_dim(array, part, tile, 0),
            sums,
            merged,
        )

    return jax.lax.fori_loop(0, visits.live, visit, Partial.empty(q.shape))
