"""Attention to the cache as a loop over visits."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from slicerl.kernels.kv_cache import KVCache
from slicerl.kernels.softmax import EXCLUDED, Partial
from slicerl.kernels.visits import TileQueries, Tiling, Visits

_MOST_IN_STEP = 8


def attend_tiles(q: TileQueries, cache: KVCache, visits: Visits, tiling: Tiling) -> Partial:
    """One token's visit is too little work for an operation, so those of like length go in step."""
    in_step = math.gcd(len(q), _MOST_IN_STEP, max(1, len(q) // 4)) if tiling.tokens == 1 else 1
    bounds = visits.before(len(q))
    order = jnp.argsort(jnp.diff(bounds)).reshape(-1, in_step)

    def attend(tiles: Int[Array, " tile"]) -> Partial:
        queries = q[tiles]
        starts = bounds[tiles]
        counts = bounds[tiles + 1] - starts

        def add(turn: Array, sums: Partial) -> Partial:
            # The last of the list is never live.
            numbers = jnp.where(turn < counts, starts + turn, len(visits.tile) - 1)
            return sums.merge(_visit(queries, cache, visits, numbers, tiling))

        return jax.lax.fori_loop(0, counts.max(), add, Partial.empty(queries.shape))

    back = jnp.argsort(order.reshape(-1))
    by_length = jax.lax.map(attend, order)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[back], by_length)


def _visit(
    q: TileQueries, cache: KVCache, visits: Visits, numbers: Int[Array, " tile"], tiling: Tiling
) -> Partial:
    tiles, heads, queries, size = q.shape

    def take(array: Array, index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    matrices = cache.reshape(-1, *cache.shape[3:])
    of_keys = 2 * (take(visits.pages, numbers)[:, None] * heads + jnp.arange(heads)[:, None])
    keys = take(matrices, of_keys).reshape(tiles, heads, -1, size)
    values = take(matrices, of_keys + 1).reshape(keys.shape)

    token = jnp.arange(queries)[:, None] // (queries // tiling.tokens)
    lists = visits.first, visits.stop, visits.seen
    who = (take(array, numbers[:, None, None, None]) for array in lists)
    mask = tiling.sees(token, jnp.arange(keys.shape[2]), *who)
    scores = jnp.einsum("rhqd,rhtd->rhqt", q, keys, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores, EXCLUDED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.where(mask, jnp.exp(scores - peak), 0)
    weighted = jnp.einsum(
        "rhqt,rhtd->rhqd", weights.astype(q.dtype), values, preferred_element_type=jnp.float32
    )
    return Partial(weighted, peak, weights.sum(-1, keepdims=True))
