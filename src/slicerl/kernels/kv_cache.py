"""One layer's paged KV cache, in the model's type or in 8 bits.

In 8 bits, each key and each value has a scale of its own. So a token is rounded once, as it is
stored, whatever else its page holds. Attention multiplies by the 8-bit entries, and applies the
scales to its scores and weights.

Latent attention caches one row for each token: the rotated key, and then the latent as its value.
Its queries are as wide as that row, and are multiplied with both parts.
"""

from collections.abc import Callable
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

    @property
    def latent_start(self) -> int | None:
        """Where in a row the latent begins, or None unless this is latent attention."""
        key_dim = self.k.shape[-1]
        return key_dim if self.q.shape[-1] > key_dim else None

    def padded(self, head_size: int) -> "NewTokens":
        """Pads each head with zeros to its size in the cache. Latents must already fill a row."""
        return self if self.latent_start else jax.tree.map(lambda x: _pad(x, head_size), self)

    def padded_latents(self, size_of: Callable[[int], int]) -> "NewTokens":
        """Pads both parts of latent attention's queries and rows, each to a set's `size_of` it."""

        def pad(part: Array) -> Array:
            return _pad(part, size_of(part.shape[-1]))

        q = jnp.concatenate([*map(pad, jnp.split(self.q, [self.k.shape[-1]], -1))], -1)
        return NewTokens(q, pad(self.k), pad(self.v))


class KVCache(NamedTuple):
    """One layer's pool of pages. Page 0 belongs to no sequence."""

    entries: Shaped[Array, "page kv_head side token width"]
    """It has a side for keys and one for values, or one whose rows hold a key and its value."""
    scales: Float32[Array, "page kv_head 2 token"] | None
    """None unless the entries are in 8 bits."""

    @staticmethod
    def empty(
        shape: tuple[int, int, int, int],
        dtype: DTypeLike,
        min_width: int | None = None,
        is_latent: bool = False,
    ) -> "KVCache":
        """Returns zeros for (pages, KV heads, page size, head size).

        Heads that are narrower than the set's `min_width` share their rows, and need no padding.
        """
        pages, kv_heads, page_tokens, head_size = shape
        sides = 1 if is_latent or head_size < (min_width or 0) else 2
        entries = jnp.zeros((pages, kv_heads, sides, page_tokens, 2 * head_size // sides), dtype)
        if dtype not in DTYPES.values():
            return KVCache(entries, None)
        return KVCache(entries, jnp.zeros((pages, kv_heads, 2, page_tokens), jnp.float32))

    @property
    def page_tokens(self) -> int:
        return self.entries.shape[-2]

    @property
    def head_size(self) -> int:
        """Half of the entries that a token takes in a head."""
        return self.sides * self.entries.shape[-1] // 2

    @property
    def sides(self) -> int:
        return self.entries.shape[-3]

    def encode(
        self, vectors: Float[Array, "*vector head_size"]
    ) -> tuple[Shaped[Array, "*vector head_size"], Float32[Array, "*vector"] | None]:
        """Returns the entries and the scales that this cache holds for some keys or values."""
        if self.scales is None:
            return vectors.astype(self.entries.dtype), None
        rounded = quantize(vectors, self.entries.dtype)
        return rounded.values, rounded.scale

    def rows(self, new: NewTokens) -> "KVCache":
        """Returns what is stored for new tokens: [token, kv_head, side, width], and its scales."""
        (k, k_scale), (v, v_scale) = self.encode(new.k), self.encode(new.v)
        entries = jnp.concatenate([k, v], -1).reshape(*k.shape[:2], self.sides, -1)
        scales = None if k_scale is None or v_scale is None else jnp.stack([k_scale, v_scale], -1)
        return KVCache(entries, scales)

    def scatter(
        self, new: NewTokens, pages: Int[Array, " token"], offsets: Int[Array, " token"]
    ) -> "KVCache":
        """Stores keys and values through flat views, so XLA has no cause to transpose the cache."""

        def store(pool: Array, new_rows: Array) -> Array:
            per_page = pool.shape[1] * pool.shape[2]
            matrices = pages[:, None] * per_page + jnp.arange(per_page)
            at = (matrices * self.page_tokens + offsets[:, None]).reshape(new_rows.shape[:3])
            return jax.lax.collapse(pool, 0, 4).at[at].set(new_rows).reshape(pool.shape)

        return jax.tree.map(store, self, self.rows(new))


def _pad(array: Array, size: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])])
