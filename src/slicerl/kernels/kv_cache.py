"""One layer's paged KV cache, in the model's type or in 8 bits.

In 8 bits, each key and each value has a scale of its own. So a token is rounded once, as it is
stored, whatever else its page holds. Attention multiplies by the 8-bit entries, and applies the
scales to its scores and weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from slicerl.kernels.quantization import DTYPES, quantize


class NewTokens(NamedTuple):
    """A batch's scaled queries, and the keys and values that join the cache."""

    q: Float[Array, "token kv_head group head_dim"]
    k: Float[Array, "token kv_head head_dim"]
    v: Float[Array, "token kv_head head_dim"]

    def padded(self, head_size: int) -> "NewTokens":
        """Pads each head with zeros to the size that it has in the cache."""

        def pad(array: Array) -> Array:
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, head_size - array.shape[-1])])

        return jax.tree.map(pad, self)


class KVCache(NamedTuple):
    """One layer's pool of pages, with keys and then values. Page 0 belongs to no sequence."""

    entries: Shaped[Array, "page kv_head 2 token head_size"]
    scales: Float32[Array, "page kv_head 2 token"] | None
    """None unless the entries are in 8 bits."""

    @staticmethod
    def empty(
        pages: int, kv_heads: int, page_tokens: int, head_size: int, dtype: DTypeLike
    ) -> "KVCache":
        shape = (pages, kv_heads, 2, page_tokens)
        scales = jnp.zeros(shape, jnp.float32) if dtype in DTYPES.values() else None
        return KVCache(jnp.zeros((*shape, head_size), dtype), scales)

    @property
    def page_tokens(self) -> int:
        return self.entries.shape[-2]

    @property
    def head_size(self) -> int:
        return self.entries.shape[-1]

    def encode(
        self, vectors: Float[Array, "*vector head_size"]
    ) -> tuple[Shaped[Array, "*vector head_size"], Float32[Array, "*vector"] | None]:
        """Returns the entries and the scales that this cache holds for some keys or values."""
        if self.scales is None:
            return vectors.astype(self.entries.dtype), None
        rounded = quantize(vectors, self.entries.dtype)
        return rounded.values, rounded.scale

    def scatter(
        self, new: NewTokens, pages: Int[Array, " token"], offsets: Int[Array, " token"]
    ) -> "KVCache":
        """Stores keys and values through flat views, so XLA has no cause to transpose the cache."""
        _, kv_heads, _, page_tokens, _ = self.entries.shape
        matrices = pages[:, None] * 2 * kv_heads + jnp.arange(2 * kv_heads)
        rows = (matrices * page_tokens + offsets[:, None]).reshape(-1, kv_heads, 2)

        def store(pool: Array, array: Array) -> Array:
            return jax.lax.collapse(pool, 0, 4).at[rows].set(array).reshape(pool.shape)

        return jax.tree.map(store, self, KVCache(*self.encode(jnp.stack([new.k, new.v], 2))))
