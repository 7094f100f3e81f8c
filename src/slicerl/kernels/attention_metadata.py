"""Paged attention as a list of visits, each of one tile of tokens to one block of pages.

Only live blocks are listed, and neighbours that attend to the same block visit it together. Where
a token's blocks begin depends on its own request alone, and a visit adds exactly nothing to those
who take no part in it. So a token's result does not depend on its neighbours, to the last bit.
"""

import abc
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from slicerl.kernels.interface import ChipQueries, Contexts, KVCache, Sinks, pages_spanned
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla import XlaSampling

type TileQueries = Float[Array, "tile kv_head query size"]
"""The queries of a tile's first token, then those of its second, and so on."""


class Visits(NamedTuple):
    """By tile, and then by position. The list ends with at least one in which nobody takes part."""

    tile: Int[Array, " visit"]
    first: Int[Array, " visit"]
    stop: Int[Array, " visit"]
    """Which of the tile's tokens take part."""
    seen: Int[Array, " visit"]
    """How much of the block the first of them sees. It may be more than all."""
    pages: Int[Array, "visit page"]
    """0 where none of them sees anything."""
    bounds: Int[Array, " tile+1"]
    """Where each tile's visits begin in the list, and where the last one's end."""


class Tiling(NamedTuple):
    tokens: int
    """In a tile."""
    pages: int
    """In a block."""
    is_causal: bool = False
    """Whether each token of a visit sees one more than the token before it."""
    window: int | None = None

    def seen_by(self, token: Array, first: Array, stop: Array, seen: Array) -> Array:
        """How much of its block a token of the tile sees in a visit."""
        own = seen + token - first if self.is_causal else seen
        return jnp.where((first <= token) & (token < stop), own, 0)

    def is_visible(self, key: Array, seen: Array) -> Array:
        """Whether a token that sees up to `seen` attends to that key of the block."""
        if self.window is None:
            return key < seen
        return (seen - self.window <= key) & (key < seen)


class Tour(eqx.Module):
    """The visits to one part of the tokens' contexts, as a set has arranged them."""

    visits: Visits
    tiling: Tiling = eqx.field(static=True)


class VisitingSampling(XlaSampling):
    """A set whose attention to the cache is one kernel, `visit`."""

    @abc.abstractmethod
    def visit(self, q: TileQueries, cache: KVCache, tour: Tour) -> Partial: ...

    def arrange(self, visits: Visits, tiling: Tiling) -> Visits:
        """Puts the list in the form that `visit` wants, once for all layers."""
        return visits

    def prefill_reads(
        self, contexts: Contexts, page_tokens: int, window: int | None = None
    ) -> list[Tour]:
        sequences, pages = contexts.pages.shape
        block = self._pages_in_a_block(_pages_seen(pages, window, page_tokens), page_tokens)
        tiling = Tiling(self.shapes.prefill_tile, block, is_causal=True, window=window)
        runs = -(-len(contexts.lengths) // tiling.tokens) + sequences
        return [self._tour(_list_visits(contexts, 0, pages, runs, tiling, page_tokens), tiling)]

    def decode_reads(
        self,
        contexts: Contexts,
        page_tokens: int,
        shared_pages: Array,
        most_shared: int,
        window: int | None = None,
    ) -> list[Tour]:
        slots, pages = contexts.pages.shape
        pages = _pages_seen(pages, window, page_tokens)
        block = self._pages_in_a_block(pages, page_tokens)
        alone = Tiling(1, block, window=window)
        # Neighbours' windows begin at different places, so they read no prompt together.
        first = jnp.maximum(contexts.lengths - window, 0) // page_tokens if window else shared_pages
        own = _list_visits(contexts, first, pages, slots, alone, page_tokens)
        if window or not most_shared:
            return [self._tour(own, alone)]
        together = Tiling(self.shapes.shared_tile, self._pages_in_a_block(most_shared, page_tokens))
        prompts = contexts._replace(lengths=shared_pages * page_tokens)
        shared = _list_visits(prompts, 0, most_shared, slots, together, page_tokens)
        return [self._tour(own, alone), self._tour(shared, together)]

    def cached_attention(
        self, q: ChipQueries, cache: KVCache, reads: list[Tour], sinks: Sinks | None = None
    ) -> Array:
        parts = [self._attend(q, cache, tour) for tour in reads]
        if sinks is not None:
            parts.append(Partial.of_sinks(sinks))
        return functools.reduce(Partial.merge, parts).result()

    def _pages_in_a_block(self, most: int, page_tokens: int) -> int:
        fitting = max(1, self.shapes.most_block_tokens // page_tokens)
        return min(most, self.shapes.block_pages, fitting)

    def _tour(self, visits: Visits, tiling: Tiling) -> Tour:
        return Tour(self.arrange(visits, tiling), tiling)

    def _attend(self, q: ChipQueries, cache: KVCache, tour: Tour) -> Partial:
        """The result has the axes of `q`."""
        tokens, heads, group, size = q.shape
        tiles = _in_tiles(q, tour.tiling).swapaxes(1, 2)

        def by_token(array: Array) -> Array:
            split = array.reshape(*tiles.shape[:-1], -1).swapaxes(1, 2)
            return split.reshape(-1, heads, group, split.shape[-1])[:tokens]

        found = self.visit(tiles.reshape(len(tiles), heads, -1, size), cache, tour)
        return jax.tree.map(by_token, found)


def _pages_seen(pages: int, window: int | None, page_tokens: int) -> int:
    return min(pages, pages_spanned(window, page_tokens)) if window else pages


def _in_tiles(array: Array, tiling: Tiling) -> Array:
    padding = [(0, -len(array) % tiling.tokens)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(-1, tiling.tokens, *array.shape[1:])


def _list_visits(
    contexts: Contexts,
    first_page: Int[Array, " token"] | int,
    most_pages: int,
    most_runs: int,
    tiling: Tiling,
    page_tokens: int,
) -> Visits:
    """From `first_page` on. At no block do the tokens fall into more than `most_runs` visits."""
    blocks = -(-most_pages // tiling.pages)
    starts = jnp.broadcast_to(first_page, contexts.lengths.shape)[:, None]
    starts = starts + tiling.pages * jnp.arange(blocks)
    seen = contexts.lengths[:, None] - starts * page_tokens
    sequence = jnp.broadcast_to(contexts.sequence[:, None], starts.shape)

    def page_at(sequence: Array, number: Array) -> Array:
        return contexts.pages.at[sequence, number].get(mode="clip")

    # A page stands for all that comes before it.
    last_page = jnp.minimum(starts + tiling.pages, contexts.lengths[:, None] // page_tokens) - 1
    label = sequence if tiling.is_causal else page_at(sequence, last_page)
    label = jnp.where(seen > 0, label + 1, 0)
    if tiling.window:
        block_tokens = tiling.pages * page_tokens
        label = jnp.where(seen - tiling.window < block_tokens, label, 0)
        blocks = min(blocks, pages_spanned(tiling.window + tiling.tokens - 1, block_tokens))
    label, seen, sequence, starts = (
        _in_tiles(array, tiling).mT for array in (label, seen, sequence, starts)
    )
    begins, ends = _runs(label)

    is_live = jnp.arange(most_runs * blocks + 1) < begins.sum()
    at = tile, _, first = jnp.nonzero(begins, size=len(is_live))
    *_, last = jnp.nonzero(ends, size=len(is_live))
    reach = jnp.where(is_live, seen[at] + tiling.is_causal * (last - first), 0)
    within = jnp.arange(tiling.pages)
    pages = page_at(sequence[at][:, None], starts[at][:, None] + within)
    is_read = within * page_tokens < reach[:, None]
    if tiling.window:
        is_read &= (within + 1) * page_tokens > seen[at][:, None] - tiling.window
    return Visits(
        tile=tile,
        first=first,
        stop=jnp.where(is_live, last + 1, 0),
        seen=seen[at],
        pages=jnp.where(is_read, pages, 0),
        bounds=jnp.pad(jnp.cumsum(begins.sum((1, 2))), (1, 0)),
    )


def _runs(label: Int[Array, "tile block token"]) -> tuple[Bool[Array, "..."], Bool[Array, "..."]]:
    """Where each run of equal labels begins, and where it ends. 0 is in no run."""
    padded = jnp.pad(label, ((0, 0), (0, 0), (1, 1)))
    return (label > 0) & (label != padded[..., :-2]), (label > 0) & (label != padded[..., 2:])
