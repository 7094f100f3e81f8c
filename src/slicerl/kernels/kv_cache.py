"""Cached keys and values, as one chip holds them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class KVCache(NamedTuple):
    keys: Float[Array, "row kv_head token size"]
    values: Float[Array, "row kv_head token size"]

    def row(self, index: Int[Array, ""]) -> "KVCache":
        return jax.tree.map(lambda cache: jax.lax.dynamic_slice_in_dim(cache, index, 1), self)


class NewTokens(NamedTuple):
    """Keys and values on their way into a cache. Only the live ones are stored."""

    keys: Float[Array, "token kv_head size"]
    values: Float[Array, "token kv_head size"]
    offsets: Int[Array, " token"]
    live: Bool[Array, " token"]


class Tiles(NamedTuple):
    """Tiles of a cache, row by row. The first `live` of them hold live tokens."""

    row: Int[Array, " tile"]
    block: Int[Array, " tile"]
    live: Int[Array, ""]


def live_tiles(cache: KVCache, lengths: Int[Array, " row"], tile_rows: int, block: int) -> Tiles:
    blocks = cache.keys.shape[2] // block
    longest = lengths.reshape(-1, tile_rows).max(1)
    live = longest[:, None] > jnp.arange(blocks) * block
    order = jnp.argsort(~live.reshape(-1), stable=True)
    return Tiles(order // blocks, order % blocks, live.sum())
