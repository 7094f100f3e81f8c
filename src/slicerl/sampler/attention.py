"""Attention over the two-part cache, as one chip sees it. Each part is attended apart, and the results are merged."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from slicerl.model.head import EXCLUDED


class Rows(NamedTuple):
    """Cached keys and values, each [row, kv_head, token, size]."""

    keys: jax.Array
    values: jax.Array

    def write(
        self, rows: jax.Array, offsets: jax.Array, live: jax.Array, k: jax.Array, v: jax.Array
    ) -> "Rows":
        """Stores the live ones of `k` and `v`, which are [token, kv_head, size]."""
        count, heads, length, size = self.keys.shape
        index = (rows[:, None] * heads + jnp.arange(heads)) * length + offsets[:, None]
        index = jnp.where(live[:, None], index, count * heads * length)
        return Rows(
            *(
                cache.reshape(-1, size).at[index].set(new, mode="drop").reshape(cache.shape)
                for cache, new in zip(self, (k, v), strict=True)
            )
        )

    def row(self, index: jax.Array) -> "Rows":
        return Rows(*(jax.lax.dynamic_slice_in_dim(cache, index, 1) for cache in self))


class Partial(NamedTuple):
    """A softmax-weighted sum over some of the keys, not yet divided. All are float32 [row, kv_head, query, _]."""

    weighted: jax.Array
    peak: jax.Array
    total: jax.Array

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Partial":
        column = (*shape[:-1], 1)
        return Partial(jnp.zeros(shape), jnp.full(column, EXCLUDED), jnp.zeros(column))

    def merge(self, other: "Partial") -> "Partial":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Partial(
            self.weighted * mine + other.weighted * theirs,
            peak,
            self.total * mine + other.total * theirs,
        )

    def result(self) -> jax.Array:
        return self.weighted / jnp.where(self.total > 0, self.total, 1)


type AttendCached = Callable[[jax.Array, Rows, jax.Array], Partial]
"""Attends queries [row, kv_head, query, size] to the first `lengths[row]` tokens of each row."""


def attend_masked(q: jax.Array, rows: Rows, mask: jax.Array) -> Partial:
    scores = jnp.einsum("rhqd,rhtd->rhqt", q, rows.keys, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores, EXCLUDED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.where(mask, jnp.exp(scores - peak), 0)
    weighted = jnp.einsum(
        "rhqt,rhtd->rhqd", weights.astype(q.dtype), rows.values, preferred_element_type=jnp.float32
    )
    return Partial(weighted, peak, weights.sum(-1, keepdims=True))


def live_tiles(
    lengths: jax.Array, tile_rows: int, block: int, blocks: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Lists the tiles of a cache that hold live tokens, row by row: each one's row and block, and their number."""
    live = lengths.reshape(-1, tile_rows).max(1)[:, None] > jnp.arange(blocks) * block
    order = jnp.argsort(~live.reshape(-1), stable=True)
    return order // blocks, order % blocks, live.sum()


def attend_tiles(
    q: jax.Array, rows: Rows, lengths: jax.Array, *, tile_rows: int, block: int
) -> Partial:
    """Visits only live tiles. A dead block adds exactly nothing, so a row's result does not depend on the others."""
    _, heads, length, size = rows.keys.shape
    tile_row, tile_block, count = live_tiles(lengths, tile_rows, block, length // block)

    def visit(tile: jax.Array, sums: Partial) -> Partial:
        first, start = tile_row[tile] * tile_rows, tile_block[tile] * block

        def take(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, first, tile_rows)

        cached = Rows(
            *(
                jax.lax.dynamic_slice(c, (first, 0, start, 0), (tile_rows, heads, block, size))
                for c in rows
            )
        )
        mask = start + jnp.arange(block) < take(lengths)[:, None, None, None]
        merged = Partial(*map(take, sums)).merge(attend_masked(take(q), cached, mask))
        return Partial(
            *(
                jax.lax.dynamic_update_slice_in_dim(a, b, first, 0)
                for a, b in zip(sums, merged, strict=True)
            )
        )

    return jax.lax.fori_loop(0, count, visit, Partial.empty(q.shape))
