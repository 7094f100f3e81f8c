"""The cache and attention to it, as plain array operations."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from slicerl.kernels.interface import CacheQueries
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.softmax import EXCLUDED, Partial


def attend_masked(q: CacheQueries, cache: KVCache, mask: Bool[Array, "... token"]) -> Partial:
    scores = jnp.einsum("rhqd,rhtd->rhqt", q, cache.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores, EXCLUDED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.where(mask, jnp.exp(scores - peak), 0)
    weighted = jnp.einsum(
        "rhqt,rhtd->rhqd", weights.astype(q.dtype), cache.values, preferred_element_type=jnp.float32
    )
    return Partial(weighted, peak, weights.sum(-1, keepdims=True))


def scatter(cache: KVCache, rows: Int[Array, " #token"], new: NewTokens) -> KVCache:
    count, heads, length, size = cache.keys.shape
    index = (rows[:, None] * heads + jnp.arange(heads)) * length + new.offsets[:, None]
    past_the_end = count * heads * length
    index = jnp.where(new.live[:, None], index, past_the_end)

    def store(held: Array, fresh: Array) -> Array:
        return held.reshape(-1, size).at[index].set(fresh, mode="drop").reshape(held.shape)

    return KVCache(store(cache.keys, new.keys), store(cache.values, new.values))
