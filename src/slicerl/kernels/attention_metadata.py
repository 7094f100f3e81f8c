"""What a batch reads from the paged KV cache, as *spans*, from which each set makes its metadata.

A span says that a run of neighbouring tokens attends to a range of one sequence's keys. In prefill,
a run is a piece of one sequence. In decoding, each slot has a span of its own pages, and neighbours
that have the same prompt share a span of its pages, so that they read it once.

Where a token's keys are cut depends on its own request alone, and a span adds exactly nothing to a
token outside it. So a token's bits depend neither on its pages nor on its neighbours.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int


class Spans(NamedTuple):
    """The tokens from `first` up to `stop` read the keys from `start` up to `end` of a sequence.

    Each token sees only those of the keys that `is_visible` allows it.
    """

    first: Int[Array, " span"]
    stop: Int[Array, " span"]
    sequence: Int[Array, " span"]
    start: Int[Array, " span"]
    """It is the first key of a page."""
    end: Int[Array, " span"]
    """It equals `start` if the span is empty."""

    def parts(self, keys: Int[Array, " span"] | int) -> Int[Array, " span"]:
        """Returns how many parts of so many keys each span has."""
        return (self.end - self.start + keys - 1) // keys

    def aligned(self, keys: int) -> "Spans":
        """Moves each start back to a multiple of `keys`.

        In prefill, a span starts at the window of its first token. Blocks that were counted from
        there would make the other tokens' rounding depend on that one.
        """
        return self._replace(start=self.start - (self.start < self.end) * (self.start % keys))

    def split(self, keys: Int[Array, " span"] | int, size: int) -> "WorkItems":
        """Cuts each span into parts of so many keys, and lists those in arrays of that `size`."""
        parts = self.parts(keys)
        index = jnp.arange(len(parts))
        # Sums over comparisons take a GPU one launch each, where a scan or a search takes several.
        before = jnp.where(index < index[:, None], parts, 0).sum(1)
        item = jnp.arange(size)
        span = (before <= item[:, None]).sum(1) - 1
        part = item - before[span]
        first, stop, sequence, start, end = (array[span] for array in self)
        keys = jnp.broadcast_to(keys, parts.shape)[span]
        start = jnp.minimum(start + part * keys, end)
        items = Spans(first, stop, sequence, start, jnp.minimum(start + keys, end))
        return WorkItems(items, span, part, live=before[-1] + parts[-1])


class WorkItems(NamedTuple):
    """The parts of some spans, in order. Those after the first `live` are empty."""

    items: Spans
    span: Int[Array, " item"]
    """The span that each item is a part of."""
    part: Int[Array, " item"]
    """Which of that span's parts it is."""
    live: Int[Array, ""]


class Contexts(eqx.Module):
    """The cached tokens that each token of one chip's batch attends to.

    A batch for prefill has each sequence's tokens side by side, in order. A batch for decoding has
    one token of each sequence, and no two of them lie in the same page.
    """

    pages: Int[Array, "sequence page"]
    """The block table: the pages of each sequence, in order."""
    sequence: Int[Array, " token"]
    """Each token's row of that table. In decoding, token i has row i."""
    lengths: Int[Array, " token"]
    """Each token's position plus one. It is 0 for padding, which reads and writes nothing."""
    page_tokens: int = eqx.field(static=True)
    group: int = eqx.field(static=True)
    """The number of query heads for each key-value head."""
    window: int | None = eqx.field(static=True, default=None)
    """If it is set, a token sees only so many tokens, and no page before those is read."""
    shared_pages: Int[Array, " token"] | None = None
    """The pages of each sequence's prompt, which its neighbours may have too. None in prefill."""
    max_shared_pages: int = eqx.field(static=True, default=0)

    @property
    def is_decoding(self) -> bool:
        return self.shared_pages is not None

    @property
    def shares_prompts(self) -> bool:
        """Whether neighbours read prompts together. Their windows would begin at other pages."""
        return self.is_decoding and self.max_shared_pages > 0 and not self.window

    def pages_in_view(self, tokens: int = 1) -> int:
        """Returns the most pages that so many consecutive tokens of a sequence see."""
        pages = self.pages.shape[1]
        if self.window is None:
            return pages
        return min(pages, (self.window + tokens - 3) // self.page_tokens + 2)

    def most_runs(self, tile_tokens: int) -> int:
        """Returns the most spans of one kind that are not empty."""
        tokens = len(self.lengths)
        return tokens if self.is_decoding else -(-tokens // tile_tokens) + len(self.pages)

    def first_pages(self) -> Int[Array, " token"]:
        """Returns the first of its sequence's pages that each token sees."""
        if self.window is None:
            return jnp.zeros_like(self.lengths)
        return jnp.maximum(self.lengths - self.window, 0) // self.page_tokens

    def destinations(self) -> tuple[Int[Array, " token"], Int[Array, " token"]]:
        """Returns the page in which each token is stored, and its offset. Padding has page 0."""
        number, offset = jnp.divmod(jnp.maximum(self.lengths - 1, 0), self.page_tokens)
        return jnp.where(self.lengths > 0, self.pages[self.sequence, number], 0), offset

    def own_spans(self, tile_tokens: int) -> Spans:
        """Returns a span for each token, of the keys that are in no shared span.

        In prefill, it is empty unless the token begins a run. No run leaves its tile.
        """
        start = self.first_pages() * self.page_tokens + self._shared_keys()
        if self.is_decoding:
            token = jnp.arange(len(start))
            return Spans(token, token + 1, self.sequence, start, self.lengths)
        first, stop = _runs(jnp.where(self.lengths > 0, self.sequence + 1, 0), tile_tokens)
        end = jnp.where(first < stop, self.lengths + stop - first - 1, start)
        return Spans(first, stop, self.sequence, start, end)

    def shared_spans(self, tile_tokens: int) -> Spans:
        """Returns a span for each slot, of its prompt if it is the first of a run that has it."""
        keys = self._shared_keys()
        # Two sequences that share a page also share all pages before it.
        last_page = self.pages[self.sequence, jnp.maximum(keys // self.page_tokens - 1, 0)]
        first, stop = _runs(jnp.where(keys > 0, last_page, 0), tile_tokens)
        end = jnp.where(first < stop, keys, 0)
        return Spans(first, stop, self.sequence, jnp.zeros_like(end), end)

    def _shared_keys(self) -> Int[Array, " token"]:
        if self.shared_pages is None or not self.shares_prompts:
            return jnp.zeros_like(self.lengths)
        before_token = jnp.maximum(self.lengths - 1, 0) // self.page_tokens
        return jnp.minimum(self.shared_pages, before_token) * self.page_tokens


def is_visible(key: Int[Array, "..."], length: Int[Array, "..."], window: int | None) -> Array:
    """Returns whether the last of `length` tokens attends to the token at position `key`."""
    if window is None:
        return key < length
    return (length - window <= key) & (key < length)


def in_tiles(array: Array, tile_tokens: int, multiple: int = 1) -> Array:
    """Pads and reshapes [token, ...] to [tile, token, ...], to a `multiple` of tiles."""
    padding = [(0, -len(array) % (tile_tokens * multiple))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(-1, tile_tokens, *array.shape[1:])


def _runs(
    labels: Int[Array, " token"], tile_tokens: int
) -> tuple[Int[Array, " token"], Int[Array, " token"]]:
    """Returns each token's index, and the end of the run of equal labels that it begins.

    The two are equal if it begins none. Label 0 is in no run, and each tile begins a new run.
    """
    token = jnp.arange(len(labels))
    begins = (labels != jnp.roll(labels, 1)) | (token % tile_tokens == 0)
    stop = jnp.where(begins & (token > token[:, None]), token, len(labels)).min(1)
    return token, jnp.where(begins & (labels > 0), stop, token)
