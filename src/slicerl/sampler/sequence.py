"""A request from its arrival to its end: what it has sampled, and what of that is in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slicerl.sampler.block_manager import Page, Place
from slicerl.sampler.requests import Reply, Request
from slicerl.sampler.sizes import SamplerSizes


@dataclass(eq=False)
class SequenceState:
    """Its last token is never prefilled. It is the next to be decoded, so prefill needs no logits.

    In the repeatable mode, what was decoded before a preemption is decoded again, since prefill
    would round it another way.
    """

    request: Request
    reply: Reply
    sizes: SamplerSizes
    dp_rank: int = 0
    pages: list[Page] = field(default_factory=list)
    cached: int = 0
    """How many of its tokens the pages hold."""
    in_window: range = range(0)
    """The numbers of the pages for which it has a place in the window layers."""
    state: Place = field(default_factory=Place)
    """The delta-rule layers' state after `cached` tokens. Others may read it too."""
    own_state: Place = field(default_factory=Place)
    """Where it writes that state."""
    landmarks: set[int] = field(default_factory=set)
    """The lengths at which its prefill leaves a state for others."""
    routing: list[np.ndarray] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.reply.tokens)

    @property
    def to_prefill(self) -> int:
        stop = len(self.request.tokens) if self.sizes.repeatable else self.length
        return max(0, stop - 1 - self.cached)

    @property
    def remaining(self) -> int:
        """How many more tokens can enter the cache."""
        return len(self.request.tokens) + self.request.params.max_new_tokens - 1 - self.cached

    @property
    def can_decode(self) -> bool:
        held = self.in_window.stop if self.sizes.window else len(self.pages)
        return held >= self.pages_after(self.sizes.decode_steps) and not self.to_prefill

    @property
    def page_table(self) -> list[int]:
        return [page.index for page in self.pages]

    @property
    def window_table(self) -> list[int]:
        """0 for the pages that the window has left behind."""
        held = [self.pages[number].window.index for number in self.in_window]
        return [0] * self.in_window.start + held

    @property
    def shared(self) -> int:
        """How many leading tokens its group has in common."""
        return min(self.request.shared, len(self.request.tokens) - 1, self.sizes.prompt_tokens)

    def tokens(self, start: int, stop: int) -> list[int]:
        asked = len(self.request.tokens)
        sampled = self.reply.tokens[max(0, start - asked) : max(0, stop - asked)]
        return [*self.request.tokens[start:stop], *sampled]

    def labels(self, start: int, stop: int) -> list[int]:
        """Its tokens as pages are labelled. The repeatable mode tells decoded from prefilled."""
        tokens = self.tokens(start, stop)
        if not self.sizes.repeatable:
            return tokens
        prefilled = max(0, len(self.request.tokens) - 1 - start)
        return tokens[:prefilled] + [~token for token in tokens[prefilled:]]

    def pages_after(self, steps: int) -> int:
        """How many pages it needs to be prefilled, and then decoded for so many steps."""
        return self.sizes.pages_for(self.cached + min(self.to_prefill + steps, self.remaining))

    def advance(self, cached: int) -> list[Page]:
        """Notes that the cache holds its tokens up to there. Returns the pages that they are in."""
        size = self.sizes.page_tokens
        numbers = range(self.cached // size, self.sizes.pages_for(cached))
        for number in numbers:
            self.pages[number].tokens = self.labels(number * size, min((number + 1) * size, cached))
        self.cached = cached
        return [self.pages[number] for number in numbers]


# Part: What the scheduler asks of one rank in a dispatch.


class Prefill(NamedTuple):
    """Tokens to compute, at the positions from `start` on."""

    pages: list[int]
    window: list[int]
    """The same pages, in the window layers."""
    start: int
    tokens: list[int]
    source_state: int
    target_state: int
    """Where the delta-rule layers' state is before them, and where it goes."""

    def part(self, start: int, stop: int) -> "Prefill":
        return self._replace(
            start=self.start + start,
            tokens=self.tokens[start:stop],
            source_state=self.target_state if start else self.source_state,
        )


class Copy(NamedTuple):
    source: int
    target: int
    window_source: int
    window_target: int


@dataclass
class SchedulerOutput:
    """It is done in this order."""

    early_copies: list[Copy] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    """One may attend to pages that an earlier one fills, and start from a state that it leaves."""
    late_copies: list[Copy] = field(default_factory=list)
    decodes: list[SequenceState] = field(default_factory=list)
    """By age, so a group is side by side."""
