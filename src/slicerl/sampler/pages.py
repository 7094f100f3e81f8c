"""One rank's pool of cache pages, and which tokens they hold. No array is in here.

Pages form a tree: a page's children hold what followed it in some sequence. A page that nobody
uses stays in the tree until its room is needed, so a later request can still find it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Page:
    index: int
    """Its place in the cache. Page 0 is in no pool: idle slots write there."""
    parent: "Page | None" = None
    tokens: list[int] = field(default_factory=list)
    """What it holds, or will once the work that is scheduled has run."""
    children: "list[Page]" = field(default_factory=list)
    users: int = 0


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

    def find(self, tokens: list[int], scope: str) -> Prefix:
        # Sequences that sample alike fill equal pages, so there can be several ways to go.
        ends = [self._root(scope)]
        length = 0
        while len(wanted := tokens[length : length + self._page_tokens]) == self._page_tokens:
            equal = [page for end in ends for page in end.children if page.tokens == wanted]
            if not equal:
                break
            ends = equal
            length += self._page_tokens
        partly = [page for end in ends for page in end.children if self._can_copy(page, wanted)]
        source = max(partly, key=lambda page: min(len(page.tokens), len(wanted)), default=None)
        if source is None:
            return Prefix(_path(ends[0]), None, length)
        return Prefix(_path(source)[:-1], source, length + min(len(source.tokens), len(wanted)))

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

    def _can_copy(self, page: Page, wanted: list[int]) -> bool:
        common = min(len(page.tokens), len(wanted))
        if not common or page.tokens[:common] != wanted[:common]:
            return False
        # Such a page is copied after the prefill, which would be too late to prefill behind it.
        return common == len(wanted) or page not in self.unwritten


def _path(page: Page) -> list[Page]:
    path = []
    while page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]
