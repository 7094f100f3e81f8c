"""The bookkeeping of one data-parallel rank's cache: which sequence holds which part of it.

There are no arrays here, only indices into those of the model runner. Each kind of layer has a
manager: `PagePool` for full attention, `WindowManager` for sliding windows, and `StateManager` for
the delta rule. Pages are the backbone: a window block or a state is found through its page.

Whatever nobody uses stays cached until its room is needed, so a later request can still find it.
Index 0 is in no pool, and idle slots write there.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from slicerl.sampler.requests import Reply, Request
from slicerl.sampler.sizes import SamplerSizes

type CanResume = Callable[[Page, int], bool]
"""Says whether a sequence can continue from a prefix, given its last page and its length."""

_REWRITTEN_TOKENS = 8
"""How many of a prompt's last tokens a chat template may render differently in the next turn."""


@dataclass(eq=False)
class Block:
    """A reference-counted entry of a `BlockPool`: a page of the window layers, or a state."""

    index: int = 0
    """0 if it was never allocated, or has been evicted."""
    ref_count: int = 0


@dataclass(eq=False)
class Page:
    """A page of the KV cache, and a node in the prefix tree. Its children continue its tokens."""

    index: int
    parent: Page | None = None
    tokens: list[int] = field(default_factory=list)
    """The tokens that it holds, or will hold once the scheduled work has run."""
    children: list[Page] = field(default_factory=list)
    ref_count: int = 0
    window: Block = field(default_factory=Block)
    """Where the window layers hold the same tokens."""
    states: dict[int, Block] = field(default_factory=dict)
    """Snapshots of the delta-rule layers' state, by how many of this page's tokens they include."""


@dataclass(frozen=True)
class Prefix:
    """A hit in the prefix cache: the leading `length` tokens of a sequence are already computed."""

    pages: list[Page]
    """The full pages, which the sequence can share."""
    partial: Page | None
    """A page that begins with the remaining tokens. The sequence appends to a copy of it."""
    length: int


@dataclass(eq=False)
class Sequence:
    """A request inside the engine: what it has sampled so far, and what it holds of the cache.

    Its last token is never prefilled. That token is the input of the next decode step, so prefill
    needs no logits.
    """

    request: Request
    reply: Reply
    sizes: SamplerSizes
    dp_rank: int = 0
    pages: list[Page] = field(default_factory=list)
    cached: int = 0
    """How many of its tokens the pages hold."""
    in_flight: int = 0
    """How many decode steps beyond those have been launched, and not yet recorded."""
    slot: int = 0
    """Its place in the batch that was launched last."""
    in_window: range = range(0)
    """The positions in `pages` of those whose window block it holds."""
    state: Block = field(default_factory=Block)
    """The delta-rule layers' state after `cached` tokens. It may be a snapshot that others read."""
    own_state: Block = field(default_factory=Block)
    """The private block to which it writes its next state."""
    snapshot_lengths: set[int] = field(default_factory=set)
    """The lengths at which its prefill leaves a snapshot of the state for other requests."""
    routing: list[np.ndarray] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.reply.tokens)

    @property
    def to_prefill(self) -> int:
        """How many tokens must be prefilled before it can decode.

        Prefill and decoding round differently. So in the repeatable mode only the prompt is
        prefilled, and what was decoded before a preemption is decoded again.
        """
        stop = len(self.request.tokens) if self.sizes.repeatable else self.length
        return max(0, stop - 1 - self.cached)

    @property
    def remaining(self) -> int:
        """How many more of its tokens can enter the cache."""
        return len(self.request.tokens) + self.request.params.max_new_tokens - 1 - self.cached

    @property
    def can_decode(self) -> bool:
        """Whether it is prefilled, has steps left to launch, and has the pages for a dispatch."""
        if self.to_prefill or self.in_flight >= self.remaining:
            return False
        held = self.in_window.stop if self.sizes.window else len(self.pages)
        return held >= self.pages_after(self.sizes.decode_steps)

    @property
    def page_table(self) -> list[int]:
        return [page.index for page in self.pages]

    @property
    def window_table(self) -> list[int]:
        """The page table for the window layers, with 0 for pages that the window has passed."""
        held = [self.pages[number].window.index for number in self.in_window]
        return [0] * self.in_window.start + held

    @property
    def shared(self) -> int:
        """How many leading tokens it has in common with its group."""
        return min(self.request.shared, len(self.request.tokens) - 1, self.sizes.prompt_tokens)

    def tokens(self, start: int, stop: int) -> list[int]:
        """Returns a slice of the prompt followed by the reply."""
        prompt_length = len(self.request.tokens)
        sampled = self.reply.tokens[max(0, start - prompt_length) : max(0, stop - prompt_length)]
        return [*self.request.tokens[start:stop], *sampled]

    def cache_keys(self, start: int, stop: int) -> list[int]:
        """Returns a slice of its tokens as the prefix tree stores them.

        The repeatable mode negates decoded tokens, so that they never stand in for prefilled ones.
        """
        tokens = self.tokens(start, stop)
        if not self.sizes.repeatable:
            return tokens
        prefilled = max(0, len(self.request.tokens) - 1 - start)
        return tokens[:prefilled] + [~token for token in tokens[prefilled:]]

    def pages_after(self, steps: int) -> int:
        """Returns how many pages it needs to be prefilled and then decoded for `steps` more."""
        more = self.to_prefill + self.in_flight + steps
        return self.sizes.pages_for(self.cached + min(more, self.remaining))

    def advance(self, cached: int) -> list[Page]:
        """Notes that the cache holds its first `cached` tokens. Returns the pages that changed."""
        size = self.sizes.page_tokens
        numbers = range(self.cached // size, self.sizes.pages_for(cached))
        for number in numbers:
            stop = min((number + 1) * size, cached)
            self.pages[number].tokens = self.cache_keys(number * size, stop)
        self.cached = cached
        return [self.pages[number] for number in numbers]


class PagePool:
    """A pool of KV-cache pages, which keeps them in a prefix tree for each scope."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._roots: dict[str, Page] = {}
        self._free = OrderedDict((index, Page(index)) for index in range(1, pages + 1))
        """In the order of eviction. A page always comes after its children."""
        self._used: dict[int, Page] = {}
        self.unwritten: set[Page] = set()
        """The pages that the coming dispatch's prefill has yet to fill."""

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def live_tokens(self) -> int:
        return sum(len(page.tokens) for page in self._used.values())

    def reset_prefix_cache(self) -> None:
        """Hides all present pages, and any that are added after them, from later look-ups."""
        self._roots = {}

    def find(
        self, tokens: list[int], scope: str, can_resume: CanResume = lambda *_: True
    ) -> Prefix:
        """Returns the longest cached prefix of `tokens` that `can_resume` accepts."""
        size = self._page_tokens
        levels = self._matching_pages(tokens, scope)
        for depth, matches in reversed(list(enumerate(levels))):
            length = depth * size
            next_tokens = tokens[length : length + size]
            partial_hits = {
                child: count
                for page in matches
                for child in page.children
                for count in self._copyable_counts(child, next_tokens)
                if can_resume(child, length + count)
            }
            if best := max(partial_hits, key=partial_hits.__getitem__, default=None):
                return Prefix(_path_to(best)[:-1], best, length + partial_hits[best])
            for page in matches:
                if depth and can_resume(page, length):
                    return Prefix(_path_to(page), None, length)
        return Prefix([], None, 0)

    def share(self, pages: list[Page]) -> None:
        """Takes a reference to each of the pages."""
        for page in pages:
            self._free.pop(page.index, None)
            self._used[page.index] = page
            page.ref_count += 1

    def extend(self, pages: list[Page], count: int, scope: str) -> None:
        """Appends newly allocated pages to a sequence's list until it has `count`."""
        while len(pages) < count:
            index, evicted = self._free.popitem(last=False)
            if evicted.parent:
                evicted.parent.children.remove(evicted)
            parent = pages[-1] if pages else self._root(scope)
            page = Page(index, parent)
            parent.children.append(page)
            pages.append(page)
            self.share([page])

    def free(self, pages: list[Page]) -> None:
        """Drops a sequence's references. Pages that no look-up can find are evicted first."""
        is_findable = bool(pages) and pages[0].parent in self._roots.values()
        for page in reversed(pages):
            page.ref_count -= 1
            if not page.ref_count:
                self._free[page.index] = self._used.pop(page.index)
                self._free.move_to_end(page.index, last=is_findable and bool(page.tokens))

    def _root(self, scope: str) -> Page:
        return self._roots.setdefault(scope, Page(0))

    def _matching_pages(self, tokens: list[int], scope: str) -> list[list[Page]]:
        """Returns, for each depth of the tree from the root on, the pages that match `tokens`.

        There can be several at one depth, since sequences that sample alike fill equal pages.
        """
        size = self._page_tokens
        levels = [[self._root(scope)]]
        for start in range(0, len(tokens) - size + 1, size):
            wanted = tokens[start : start + size]
            equal = [page for last in levels[-1] for page in last.children if page.tokens == wanted]
            if not equal:
                break
            levels.append(equal)
        return levels

    def _copyable_counts(self, page: Page, wanted: list[int]) -> Iterator[int]:
        """Yields, in rising order, how many of the `wanted` tokens a copy of the page could give.

        The candidates are the counts at which the page has a state, and all that both have.
        """
        common = min(len(page.tokens), len(wanted))
        for count in *sorted(page.states), common:
            if not 0 < count < self._page_tokens or count > common:
                continue
            # An unwritten page is copied after the prefill, too late to prefill behind the copy.
            is_in_time = count == len(wanted) or page not in self.unwritten
            if is_in_time and page.tokens[:count] == wanted[:count]:
                yield count


def _path_to(page: Page) -> list[Page]:
    path = []
    while page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]


class BlockPool:
    """A pool of reference-counted blocks, which evicts the least recently used."""

    def __init__(self, count: int) -> None:
        self._free = OrderedDict.fromkeys(Block(index) for index in range(1, count + 1))
        """In the order of eviction."""

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self) -> Block:
        evicted, _ = self._free.popitem(last=False)
        block = Block(evicted.index, ref_count=1)
        evicted.index = 0
        return block

    def share(self, block: Block) -> Block:
        self._free.pop(block, None)
        block.ref_count += 1
        return block

    def free(self, block: Block, *, is_reusable: bool = True) -> None:
        """Drops a reference. A block that no other request could reuse is evicted first."""
        block.ref_count -= 1
        if block.index and not block.ref_count:
            self._free[block] = None
            self._free.move_to_end(block, last=is_reusable)


class WindowManager:
    """Allocates the pages of sliding-window layers. A sequence holds only those that it still sees.

    Pages that the window has passed are freed between dispatches and never within one, because a
    prefill batch stores all of its tokens before any of them attends.
    """

    def __init__(self, sizes: SamplerSizes, window: int) -> None:
        self._sizes = sizes
        self._window = window
        self.pool = BlockPool(sizes.window_pages)

    def can_resume(self, last: Page, length: int) -> bool:
        """Returns whether all that the token after this prefix attends to is still cached."""
        page: Page | None = last
        for _ in range(self._first_visible(length), self._sizes.pages_for(length)):
            if page is None or not page.window.index:
                return False
            page = page.parent
        return True

    def needed_to_start(self, seq: Sequence, prefix: Prefix, steps: int) -> int:
        """Returns how many free blocks it takes to start from the prefix and decode `steps`."""
        visible = prefix.pages[self._first_visible(prefix.length) :]
        return len(self._wanted(seq, steps)) - sum(page.window.ref_count > 0 for page in visible)

    def needed_to_grow(self, seq: Sequence, steps: int) -> int:
        """Returns how many more blocks a running sequence takes to decode `steps`."""
        return max(0, self._wanted(seq, steps).stop - seq.in_window.stop)

    def start(self, seq: Sequence) -> None:
        """Shares the blocks of the part of its prefix that the sequence can see."""
        seq.in_window = range(self._first_visible(seq.cached), len(seq.pages))
        for number in seq.in_window:
            self.pool.share(seq.pages[number].window)

    def grow(self, seq: Sequence) -> None:
        """Allocates the blocks for one dispatch of decoding."""
        self._extend(seq, self._wanted(seq, self._sizes.decode_steps).stop)

    def grow_for_prefill(self, seq: Sequence, count: int) -> int:
        """Allocates what it can for a prefill of `count` tokens, and returns how many have room."""
        wanted = self._sizes.pages_for(seq.cached + count + self._sizes.decode_steps)
        possible = seq.in_window.stop + self.pool.available
        self._extend(seq, min(wanted, possible, len(seq.pages)))
        return min(count, seq.in_window.stop * self._sizes.page_tokens - seq.cached)

    def slide(self, seq: Sequence) -> None:
        """Frees the blocks that the window has passed."""
        first = self._first_visible(seq.cached)
        # Another request may have the same prompt, but none continues from the middle of a reply.
        prompt_pages = self._sizes.pages_for(len(seq.request.tokens))
        for number in range(seq.in_window.start, first):
            self.pool.free(seq.pages[number].window, is_reusable=number < prompt_pages)
        seq.in_window = range(first, seq.in_window.stop)

    def free(self, seq: Sequence) -> None:
        for number in seq.in_window:
            page = seq.pages[number]
            self.pool.free(page.window, is_reusable=bool(page.tokens))
        seq.in_window = range(0)

    def _first_visible(self, position: int) -> int:
        """Returns the number of the first page that the token at `position` attends to."""
        return max(0, position + 1 - self._window) // self._sizes.page_tokens

    def _wanted(self, seq: Sequence, steps: int) -> range:
        first = self._first_visible(seq.cached)
        return range(first, min(seq.pages_after(steps), first + self._sizes.window_span))

    def _extend(self, seq: Sequence, stop: int) -> None:
        held = seq.in_window
        for page in seq.pages[held.stop : stop]:
            page.window = self.pool.allocate()
        seq.in_window = range(held.start, max(held.stop, stop))


class StateManager:
    """Allocates the recurrent states of delta-rule layers.

    A state cannot be cut back to a shorter prefix, so a request can continue only from a snapshot.
    A prefill leaves snapshots at a few lengths, and a request leaves one where it ends. A snapshot
    is never written again: a request forks it by reading there and writing to its own block.

    A sequence holds at most two states and the pool has two for each slot, so none ever waits.
    """

    def __init__(self, sizes: SamplerSizes) -> None:
        self._sizes = sizes
        self.pool = BlockPool(sizes.states)

    def can_resume(self, seq: Sequence, last: Page, length: int) -> bool:
        """Returns whether there is a snapshot at the end of this prefix that `seq` may use."""
        state = last.states.get(self._count_in_page(length))
        return bool(state and state.index) and length == self._aligned(seq, length)

    def start(self, seq: Sequence, prefix: Prefix, in_common: int) -> None:
        """Forks the prefix's snapshot, and plans where the prefill leaves new ones.

        The first `in_common` tokens are another sequence's too, as a system prompt would be.
        """
        if prefix.length:
            last = prefix.partial or prefix.pages[-1]
            seq.state = self.pool.share(last.states[self._count_in_page(prefix.length)])
        seq.own_state = self.pool.allocate()
        size = self._sizes.page_tokens
        for_group = self._aligned(seq, seq.shared)
        for_other_prompts = in_common // size * size
        for_next_turn = (len(seq.request.tokens) - _REWRITTEN_TOKENS) // size * size
        seq.snapshot_lengths = {for_group, for_other_prompts, for_next_turn}

    def next_stop(self, seq: Sequence, stop: int) -> int:
        """Returns the next length at which a prefill up to `stop` has to write its state."""
        return min((at for at in seq.snapshot_lengths if seq.cached < at < stop), default=stop)

    def after_prefill(self, seq: Sequence) -> None:
        """Chooses the block to which the prefill up to `seq.cached` writes its state."""
        self.pool.free(seq.state)
        if seq.cached in seq.snapshot_lengths:
            seq.state = self.pool.allocate()
            self._keep_snapshot(seq)
        else:
            seq.state = self.pool.share(seq.own_state)

    def after_decode(self, seq: Sequence, *, went_too_far: bool) -> None:
        """Notes that the state is now in the sequence's own block.

        A state that went past a stop string includes tokens that the reply lacks, and is dropped.
        """
        self.pool.free(seq.state)
        seq.state = Block() if went_too_far else self.pool.share(seq.own_state)

    def free(self, seq: Sequence) -> None:
        """Frees a sequence's states, and keeps its last one as a snapshot for its next turn.

        It keeps none if steps are in flight, since those overwrite it.
        """
        is_written = seq.state is seq.own_state and not seq.in_flight
        if is_written:
            self._keep_snapshot(seq)
        self.pool.free(seq.state)
        self.pool.free(seq.own_state, is_reusable=is_written)
        seq.state = Block()
        seq.own_state = Block()

    def _keep_snapshot(self, seq: Sequence) -> None:
        last = seq.pages[(seq.cached - 1) // self._sizes.page_tokens]
        last.states[self._count_in_page(seq.cached)] = seq.state

    def _count_in_page(self, length: int) -> int:
        """Returns how many of a prefix's tokens lie in its last page."""
        return (length - 1) % self._sizes.page_tokens + 1

    def _aligned(self, seq: Sequence, length: int) -> int:
        """Rounds a length within the prompt down to a chunk's boundary, in the repeatable mode.

        How the delta rule rounds depends on where its chunks begin.
        """
        if self._sizes.repeatable and length < len(seq.request.tokens) - 1:
            return length - length % self._sizes.delta_tokens
        return length
