"""One rank's pool of cache pages, and which tokens they hold. No array is in here.

Pages form a tree: a page's children hold what followed it in some sequence. A page that nobody
uses stays in the tree until its room is needed, so a later request can still find it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from slicerl.sampler.sizes import SamplerSizes

if TYPE_CHECKING:
    from slicerl.sampler.sequence import SequenceState

# Part: Room for what only some pages have: their part of the window layers, or a state.


@dataclass(eq=False)
class Place:
    index: int = 0
    """In its layers' arrays. 0 is none: it never had room, or that has gone to another."""
    users: int = 0


class PlacePool:
    """What nobody uses keeps its room until that is needed."""

    def __init__(self, count: int) -> None:
        self._unused = OrderedDict.fromkeys(Place(index) for index in range(1, count + 1))
        """The first is the next to be taken."""

    @property
    def available(self) -> int:
        return len(self._unused)

    def take(self) -> Place:
        evicted, _ = self._unused.popitem(last=False)
        place = Place(evicted.index, users=1)
        evicted.index = 0
        return place

    def share(self, place: Place) -> Place:
        self._unused.pop(place, None)
        place.users += 1
        return place

    def release(self, place: Place, *, may_be_wanted: bool = True) -> None:
        place.users -= 1
        if place.index and not place.users:
            self._unused[place] = None
            self._unused.move_to_end(place, last=may_be_wanted)


@dataclass(eq=False)
class Page:
    index: int
    """Its place in the cache. Page 0 is in no pool: idle slots write there."""
    parent: "Page | None" = None
    tokens: list[int] = field(default_factory=list)
    """What it holds, or will once the work that is scheduled has run."""
    children: "list[Page]" = field(default_factory=list)
    users: int = 0
    window: Place = field(default_factory=Place)
    """Where the window layers hold its tokens."""
    states: dict[int, Place] = field(default_factory=dict)
    """The delta-rule layers' state after so many of its tokens."""


type Resumes = Callable[[Page, int], bool]
"""Whether a sequence can go on from a prefix of this length, whose last token is in this page."""


@dataclass(frozen=True)
class Prefix:
    """What a pool has of some tokens."""

    pages: list[Page]
    """Full ones, to be shared."""
    source: Page | None
    """A page that begins with the next few tokens. It is copied, since more will be added to it."""
    length: int


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._roots: dict[str, Page] = {}
        self._unused = OrderedDict((index, Page(index)) for index in range(1, pages + 1))
        """The first is the next to be taken. A page comes after its children."""
        self._used: dict[int, Page] = {}
        self.unwritten: set[Page] = set()
        """Pages whose tokens the coming prefill has yet to compute."""

    @property
    def available(self) -> int:
        return len(self._unused)

    @property
    def live_tokens(self) -> int:
        return sum(len(page.tokens) for page in self._used.values())

    def forget(self) -> None:
        """Nothing computed so far will be found again, nor anything that is added to it."""
        self._roots = {}

    def find(self, tokens: list[int], scope: str, resumes: Resumes = lambda *_: True) -> Prefix:
        """The longest prefix that `resumes`."""
        size = self._page_tokens
        levels = self._levels(tokens, scope)
        for depth, ends in reversed(list(enumerate(levels))):
            length = depth * size
            wanted = tokens[length : length + size]
            partly = {
                page: count
                for end in ends
                for page in end.children
                for count in self._copyable(page, wanted)
                if resumes(page, length + count)
            }
            if source := max(partly, key=partly.__getitem__, default=None):
                return Prefix(_path(source)[:-1], source, length + partly[source])
            for end in ends:
                if depth and resumes(end, length):
                    return Prefix(_path(end), None, length)
        return Prefix([], None, 0)

    def share(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._unused.pop(page.index, None)
            self._used[page.index] = page
            page.users += 1

    def extend(self, pages: list[Page], count: int, scope: str) -> None:
        """Adds empty pages to a sequence's until it has `count`."""
        while len(pages) < count:
            index, evicted = self._unused.popitem(last=False)
            if evicted.parent:
                evicted.parent.children.remove(evicted)
            parent = pages[-1] if pages else self._root(scope)
            page = Page(index, parent)
            parent.children.append(page)
            pages.append(page)
            self.share([page])

    def release(self, pages: Sequence[Page]) -> None:
        is_current = bool(pages) and pages[0].parent in self._roots.values()
        for page in reversed(pages):
            page.users -= 1
            if not page.users:
                self._unused[page.index] = self._used.pop(page.index)
                self._unused.move_to_end(page.index, last=is_current and bool(page.tokens))

    def _root(self, scope: str) -> Page:
        return self._roots.setdefault(scope, Page(0))

    def _levels(self, tokens: list[int], scope: str) -> list[list[Page]]:
        """The root, and then for each whole page of the tokens all pages that hold it.

        Sequences that sample alike fill equal pages, so there can be several ways to go.
        """
        size = self._page_tokens
        levels = [[self._root(scope)]]
        for start in range(0, len(tokens) - size + 1, size):
            wanted = tokens[start : start + size]
            equal = [page for end in levels[-1] for page in end.children if page.tokens == wanted]
            if not equal:
                break
            levels.append(equal)
        return levels

    def _copyable(self, page: Page, wanted: list[int]) -> Iterator[int]:
        """How many tokens a copy could give, rising: up to a state, or all that both have."""
        common = min(len(page.tokens), len(wanted))
        for count in *sorted(page.states), common:
            if not 0 < count < self._page_tokens or count > common:
                continue
            # An unwritten page is copied after the prefill, too late to prefill behind it.
            is_in_time = count == len(wanted) or page not in self.unwritten
            if is_in_time and page.tokens[:count] == wanted[:count]:
                yield count


def _path(page: Page) -> list[Page]:
    path = []
    while page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]


# Part: One rank's states of the delta-rule layers.
#
# A state cannot be cut back to a shorter prefix, so a request can go on only from where one was
# left: at the landmarks of a prefill, and where a request ended. A state that was left is never
# written again. A request forks it by reading there, and writing to a place of its own.

_REWRITTEN_TOKENS = 8
"""A template may spell the opening of a reply in another way once the turn is past."""


class States:
    """A request holds two at most, and the pool has two for each slot. So none ever waits."""

    def __init__(self, sizes: SamplerSizes) -> None:
        self._sizes = sizes
        self.pool = PlacePool(sizes.states)

    def resumes(self, generation: SequenceState, last: Page, length: int) -> bool:
        state = last.states.get(self._in_page(length))
        return bool(state and state.index) and length == self._exact(generation, length)

    def start(self, generation: SequenceState, prefix: Prefix, in_common: int) -> None:
        """`in_common` tokens are another sequence's too, so a third may well begin with them."""
        if prefix.length:
            last = prefix.source or prefix.pages[-1]
            generation.state = self.pool.share(last.states[self._in_page(prefix.length)])
        generation.own_state = self.pool.take()
        size = self._sizes.page_tokens
        lasting = len(generation.request.tokens) - _REWRITTEN_TOKENS
        of_group = self._exact(generation, generation.shared)
        generation.landmarks = {of_group, in_common // size * size, lasting // size * size}

    def next_stop(self, generation: SequenceState, stop: int) -> int:
        """Where a prefill up to `stop` next has to write its state."""
        return min(
            (at for at in generation.landmarks if generation.cached < at < stop), default=stop
        )

    def prefilled(self, generation: SequenceState) -> None:
        """Chooses where the prefill up to `cached` writes its state."""
        self.pool.release(generation.state)
        if generation.cached in generation.landmarks:
            generation.state = self.pool.take()
            self._leave(generation)
        else:
            generation.state = self.pool.share(generation.own_state)

    def decoded(self, generation: SequenceState, *, went_too_far: bool) -> None:
        """Past a stop string, the state has tokens in it that the reply does not."""
        self.pool.release(generation.state)
        generation.state = Place() if went_too_far else self.pool.share(generation.own_state)

    def release(self, generation: SequenceState) -> None:
        is_written = generation.state is generation.own_state
        if is_written:
            self._leave(generation)
        self.pool.release(generation.state)
        self.pool.release(generation.own_state, may_be_wanted=is_written)
        generation.state = Place()
        generation.own_state = Place()

    def _leave(self, generation: SequenceState) -> None:
        last = generation.pages[(generation.cached - 1) // self._sizes.page_tokens]
        last.states[self._in_page(generation.cached)] = generation.state

    def _in_page(self, length: int) -> int:
        return (length - 1) % self._sizes.page_tokens + 1

    def _exact(self, generation: SequenceState, length: int) -> int:
        """Where a prefill's runs begin decides how it rounds, so the repeatable mode fixes that."""
        if self._sizes.repeatable and length < len(generation.request.tokens) - 1:
            return length - length % self._sizes.delta_tokens
        return length


# Part: One rank's pages in the window layers. A sequence holds only those that it can still see.
#
# What the window has passed is given back when the next dispatch begins, never within one: a batch
# of prefill stores all its tokens before any of them attends.


class WindowPages:
    def __init__(self, sizes: SamplerSizes, window: int) -> None:
        self._sizes = sizes
        self._window = window
        self.pool = PlacePool(sizes.window_pages)

    def resumes(self, last: Page, length: int) -> bool:
        """Whether all that the next token sees is still there."""
        page: Page | None = last
        for _ in range(self._first_seen(length), self._sizes.pages_for(length)):
            if page is None or not page.window.index:
                return False
            page = page.parent
        return True

    def needed_to_start(self, started: SequenceState, prefix: Prefix, steps: int) -> int:
        seen = prefix.pages[self._first_seen(prefix.length) :]
        return len(self._wanted(started, steps)) - sum(page.window.users > 0 for page in seen)

    def needed_to_grow(self, generation: SequenceState, steps: int) -> int:
        """How many more it would hold, once the window has moved on."""
        wanted = self._wanted(generation, steps)
        return max(0, wanted.stop - generation.in_window.stop)

    def start(self, generation: SequenceState) -> None:
        """Shares what it sees of its prefix."""
        generation.in_window = range(self._first_seen(generation.cached), len(generation.pages))
        for number in generation.in_window:
            self.pool.share(generation.pages[number].window)

    def grow(self, generation: SequenceState) -> None:
        self._extend(generation, self._wanted(generation, self._sizes.decode_steps).stop)

    def stretch(self, generation: SequenceState, count: int) -> int:
        """Takes what is free for a prefill of so many tokens, and returns how many have room."""
        wanted = self._sizes.pages_for(generation.cached + count + self._sizes.decode_steps)
        possible = generation.in_window.stop + self.pool.available
        self._extend(generation, min(wanted, possible, len(generation.pages)))
        return min(count, generation.in_window.stop * self._sizes.page_tokens - generation.cached)

    def slide(self, generation: SequenceState) -> None:
        first = self._first_seen(generation.cached)
        # A prompt may be another request's too. Nobody goes on from the middle of a reply.
        prompt_pages = self._sizes.pages_for(len(generation.request.tokens))
        for number in range(generation.in_window.start, first):
            self.pool.release(generation.pages[number].window, may_be_wanted=number < prompt_pages)
        generation.in_window = range(first, generation.in_window.stop)

    def release(self, generation: SequenceState) -> None:
        for number in generation.in_window:
            page = generation.pages[number]
            self.pool.release(page.window, may_be_wanted=bool(page.tokens))
        generation.in_window = range(0)

    def _first_seen(self, length: int) -> int:
        return max(0, length + 1 - self._window) // self._sizes.page_tokens

    def _wanted(self, generation: SequenceState, steps: int) -> range:
        first = self._first_seen(generation.cached)
        return range(first, min(generation.pages_after(steps), first + self._sizes.window_span))

    def _extend(self, generation: SequenceState, stop: int) -> None:
        held = generation.in_window
        for page in generation.pages[held.stop : stop]:
            page.window = self.pool.take()
        generation.in_window = range(held.start, max(held.stop, stop))
