"""The metadata of paged attention: a list of work items, which the cpu, gpu and tpu sets all run.

A batch's tokens are cut into tiles of neighbours, and each sequence's pages into blocks. A work
item says that some consecutive tokens of one tile attend to one block. The list is built on the
device, once for all layers, and has only the blocks that some token sees.

Prefill makes one pass over such a list. Decoding makes two and merges their softmaxes, as cascade
attention does. In one, each slot reads its own pages. In the other, the slots of a tile read their
shared prompt together.

Where a token's blocks begin depends on its own request alone, and a work item adds exactly nothing
to a token that is not in it. So a token's result does not depend on its neighbours, to the bit.
"""

import abc
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from slicerl.kernels.interface import (
    MASK_VALUE,
    ChipQueries,
    Contexts,
    KVCache,
    Sinks,
    pages_spanned,
)
from slicerl.kernels.xla import XlaKernels

type TileQueries = Float[Array, "tile kv_head query head_dim"]
"""`query` goes through the group of heads of a tile's first token, then of its second, and on."""


class WorkItems(NamedTuple):
    """The work items of one pass, sorted by tile and then by block.

    The list has a fixed length. It is padded with at least one item that has no tokens.
    """

    tile: Int[Array, " item"]
    first: Int[Array, " item"]
    stop: Int[Array, " item"]
    """The tile's tokens from `first` up to `stop` take part."""
    kv_length: Int[Array, " item"]
    """How many keys the first of them sees from the block's start. It may exceed the block."""
    pages: Int[Array, "item page"]
    """The block's pages, with 0 for a page that none of the tokens sees."""
    tile_bounds: Int[Array, " tile+1"]
    """The items of tile `t` are those from `tile_bounds[t]` up to `tile_bounds[t + 1]`."""


class Tiling(NamedTuple):
    """The static sizes of one pass, and its mask."""

    tile_tokens: int
    block_pages: int
    is_causal: bool = False
    """Whether each token of a work item sees one more key than the one before, as in prefill."""
    window: int | None = None

    def kv_length_of(self, token: Array, first: Array, stop: Array, kv_length: Array) -> Array:
        """Returns how many keys a token of the tile sees in a work item, from the block's start."""
        own = kv_length + token - first if self.is_causal else kv_length
        return jnp.where((first <= token) & (token < stop), own, 0)

    def is_visible(self, key: Array, kv_length: Array) -> Array:
        """Returns whether a token with that `kv_length` attends to that key of the block."""
        if self.window is None:
            return key < kv_length
        return (kv_length - self.window <= key) & (key < kv_length)


class AttentionPass(eqx.Module):
    """One pass of paged attention. A batch's metadata is a list of these."""

    items: Any
    """The `WorkItems`, as the set's `prepare_items` returned them."""
    tiling: Tiling = eqx.field(static=True)


class PartialSoftmax(NamedTuple):
    """The running state of an online softmax: attention over some keys, not yet normalised."""

    weighted: Float32[Array, "tile kv_head query head_dim"]
    """The sum of `exp(score - peak) * value`."""
    peak: Float32[Array, "tile kv_head query 1"]
    """The highest score."""
    total: Float32[Array, "tile kv_head query 1"]
    """The sum of `exp(score - peak)`."""

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "PartialSoftmax":
        """Returns the state before any key, for queries of that shape."""
        column = (*shape[:-1], 1)
        return PartialSoftmax(jnp.zeros(shape), jnp.full(column, MASK_VALUE), jnp.zeros(column))

    @staticmethod
    def of_sinks(sinks: Sinks) -> "PartialSoftmax":
        """Returns the state of the sinks alone, which take a share of the softmax and add zero."""
        peak = sinks.astype(jnp.float32)[None, ..., None]
        return PartialSoftmax(jnp.zeros_like(peak), peak, jnp.ones_like(peak))

    def merge(self, other: "PartialSoftmax") -> "PartialSoftmax":
        peak = jnp.maximum(self.peak, other.peak)
        own_scale = jnp.exp(self.peak - peak)
        other_scale = jnp.exp(other.peak - peak)
        return PartialSoftmax(
            weighted=self.weighted * own_scale + other.weighted * other_scale,
            peak=peak,
            total=self.total * own_scale + other.total * other_scale,
        )

    def normalised(self) -> Float32[Array, "tile kv_head query head_dim"]:
        """Returns attention's output. It is zero for a query that saw no key."""
        return self.weighted / jnp.where(self.total > 0, self.total, 1)


class PagedKernels(XlaKernels):
    """The base of the sets whose paged attention is one kernel that runs a list of work items."""

    @abc.abstractmethod
    def attend_items(
        self, q: TileQueries, cache: KVCache, items: Any, tiling: Tiling
    ) -> PartialSoftmax:
        """Runs one pass. `items` is what `prepare_items` returned."""

    def prepare_items(self, items: WorkItems, tiling: Tiling) -> Any:
        """Returns the work items in the form that the set's kernel takes, once for all layers."""
        return items

    def prefill_metadata(
        self, contexts: Contexts, page_tokens: int, window: int | None = None
    ) -> list[AttentionPass]:
        sequences, pages = contexts.pages.shape
        block_pages = self._block_pages(_pages_in_view(pages, window, page_tokens), page_tokens)
        tiling = Tiling(self.shapes.prefill_tile, block_pages, is_causal=True, window=window)
        # A new work item begins with each tile and with each sequence.
        per_block = -(-len(contexts.lengths) // tiling.tile_tokens) + sequences
        items = _list_work_items(contexts, 0, pages, per_block, tiling, page_tokens)
        return [self._pass(items, tiling)]

    def decode_metadata(
        self,
        contexts: Contexts,
        page_tokens: int,
        shared_pages: Int[Array, " token"],
        max_shared_pages: int,
        window: int | None = None,
    ) -> list[AttentionPass]:
        slots, pages = contexts.pages.shape
        pages = _pages_in_view(pages, window, page_tokens)
        alone = Tiling(1, self._block_pages(pages, page_tokens), window=window)
        # Neighbours' windows begin at different pages, so they read no prompt together.
        first = jnp.maximum(contexts.lengths - window, 0) // page_tokens if window else shared_pages
        own = _list_work_items(contexts, first, pages, slots, alone, page_tokens)
        if window or not max_shared_pages:
            return [self._pass(own, alone)]

        together = Tiling(self.shapes.shared_tile, self._block_pages(max_shared_pages, page_tokens))
        prompts = contexts._replace(lengths=shared_pages * page_tokens)
        shared = _list_work_items(prompts, 0, max_shared_pages, slots, together, page_tokens)
        return [self._pass(own, alone), self._pass(shared, together)]

    def paged_attention(
        self,
        q: ChipQueries,
        cache: KVCache,
        metadata: list[AttentionPass],
        sinks: Sinks | None = None,
    ) -> Float32[Array, "token kv_head group head_dim"]:
        parts = [self._run_pass(q, cache, one_pass) for one_pass in metadata]
        if sinks is not None:
            parts.append(PartialSoftmax.of_sinks(sinks))
        return functools.reduce(PartialSoftmax.merge, parts).normalised()

    def _block_pages(self, max_pages: int, page_tokens: int) -> int:
        fitting = max(1, self.shapes.max_block_tokens // page_tokens)
        return min(max_pages, self.shapes.block_pages, fitting)

    def _pass(self, items: WorkItems, tiling: Tiling) -> AttentionPass:
        return AttentionPass(self.prepare_items(items, tiling), tiling)

    def _run_pass(self, q: ChipQueries, cache: KVCache, one_pass: AttentionPass) -> PartialSoftmax:
        """Cuts `q` into tiles for the kernel, and gives the result the axes of `q` again."""
        tokens, kv_heads, group, head_dim = q.shape
        tiles = _in_tiles(q, one_pass.tiling).swapaxes(1, 2)

        def by_token(array: Array) -> Array:
            split = array.reshape(*tiles.shape[:-1], -1).swapaxes(1, 2)
            return split.reshape(-1, kv_heads, group, split.shape[-1])[:tokens]

        tile_queries = tiles.reshape(len(tiles), kv_heads, -1, head_dim)
        found = self.attend_items(tile_queries, cache, one_pass.items, one_pass.tiling)
        return jax.tree.map(by_token, found)


def _list_work_items(
    contexts: Contexts,
    first_page: Int[Array, " token"] | int,
    max_pages: int,
    max_items_per_block: int,
    tiling: Tiling,
    page_tokens: int,
) -> WorkItems:
    """Lists the work items for up to `max_pages` pages of each token, from its `first_page` on.

    Each pair of a token and a block gets a label, which is equal for tokens that can read the block
    together, and 0 if the token sees none of it. A run of equal labels in a tile is a work item.
    """

    def page_at(sequence: Array, number: Array) -> Array:
        return contexts.pages.at[sequence, number].get(mode="clip")

    # These arrays are [token, block].
    blocks = -(-max_pages // tiling.block_pages)
    start_page = jnp.broadcast_to(first_page, contexts.lengths.shape)[:, None]
    start_page = start_page + tiling.block_pages * jnp.arange(blocks)
    kv_length = contexts.lengths[:, None] - start_page * page_tokens
    sequence = jnp.broadcast_to(contexts.sequence[:, None], start_page.shape)

    # Two sequences that share a page also share all pages before it. So in decoding, the last full
    # page of a block identifies the block.
    stop_page = start_page + tiling.block_pages
    last_page = jnp.minimum(stop_page, contexts.lengths[:, None] // page_tokens) - 1
    label = sequence if tiling.is_causal else page_at(sequence, last_page)
    label = jnp.where(kv_length > 0, label + 1, 0)
    if tiling.window:
        block_tokens = tiling.block_pages * page_tokens
        label = jnp.where(kv_length - tiling.window < block_tokens, label, 0)
        blocks = min(blocks, pages_spanned(tiling.window + tiling.tile_tokens - 1, block_tokens))

    # From here on they are [tile, block, token].
    label, kv_length, sequence, start_page = (
        _in_tiles(array, tiling).mT for array in (label, kv_length, sequence, start_page)
    )
    begins, ends = _run_edges(label)
    is_live = jnp.arange(max_items_per_block * blocks + 1) < begins.sum()
    at_first = tile, _, first = jnp.nonzero(begins, size=len(is_live))
    *_, last = jnp.nonzero(ends, size=len(is_live))

    # A page is read if it begins before the last key that any token of the item sees.
    max_kv_length = jnp.where(is_live, kv_length[at_first] + tiling.is_causal * (last - first), 0)
    in_block = jnp.arange(tiling.block_pages)
    pages = page_at(sequence[at_first][:, None], start_page[at_first][:, None] + in_block)
    is_read = in_block * page_tokens < max_kv_length[:, None]
    if tiling.window:
        is_read &= (in_block + 1) * page_tokens > kv_length[at_first][:, None] - tiling.window
    return WorkItems(
        tile=tile,
        first=first,
        stop=jnp.where(is_live, last + 1, 0),
        kv_length=kv_length[at_first],
        pages=jnp.where(is_read, pages, 0),
        tile_bounds=jnp.pad(jnp.cumsum(begins.sum((1, 2))), (1, 0)),
    )


def _run_edges(
    label: Int[Array, "tile block token"],
) -> tuple[Bool[Array, "tile block token"], Bool[Array, "tile block token"]]:
    """Marks the first and the last token of each run of equal labels. Label 0 is in no run."""
    padded = jnp.pad(label, ((0, 0), (0, 0), (1, 1)))
    return (label > 0) & (label != padded[..., :-2]), (label > 0) & (label != padded[..., 2:])


def _pages_in_view(pages: int, window: int | None, page_tokens: int) -> int:
    """Returns the most pages that a token sees, of a sequence that has `pages`."""
    return min(pages, pages_spanned(window, page_tokens)) if window else pages


def _in_tiles(array: Array, tiling: Tiling) -> Array:
    """Pads and reshapes an array from [token, ...] to [tile, token, ...]."""
    padding = [(0, -len(array) % tiling.tile_tokens)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(-1, tiling.tile_tokens, *array.shape[1:])
