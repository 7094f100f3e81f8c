"""The paged cache, as plain array operations."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.interface.sampling import ChipQueries
from slicerl.kernels.kv_cache import Contexts, KVCache, NewTokens
from slicerl.kernels.softmax import EXCLUDED


def attend_gathered(q: ChipQueries, cache: KVCache, contexts: Contexts) -> Array:
    """Each token gets its own copy of all its sequence's pages."""
    pages = cache[contexts.pages[contexts.sequence]]
    tokens, _, heads, _, _, size = pages.shape
    keys, values = pages.transpose(3, 0, 2, 1, 4, 5).reshape(2, tokens, heads, -1, size)
    scores = jnp.einsum("qhgd,qhtd->qhgt", q, keys, preferred_element_type=jnp.float32)
    mask = jnp.arange(keys.shape[2]) < contexts.lengths[:, None, None, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, EXCLUDED)).astype(values.dtype)
    return jnp.einsum("qhgt,qhtd->qhgd", weights, values, preferred_element_type=jnp.float32)


def scatter(cache: KVCache, new: NewTokens) -> KVCache:
    """By rows of a flat cache, which gives XLA no cause to transpose it."""
    _, heads, _, page_tokens, size = cache.shape
    matrices = new.pages[:, None] * 2 * heads + jnp.arange(2 * heads)
    rows = matrices * page_tokens + new.offsets[:, None]
    flat = cache.reshape(-1, size).at[rows].set(new.entries.reshape(*rows.shape, size))
    return flat.reshape(cache.shape)
