"""Decides which requests run, and on which pages. It is the same on every host, and has no clock.

Episodes are numbered as they begin. The oldest starts first, and the youngest is preempted first:
it gives back its pages, keeps its reply, and waits again. So the oldest always gets to its end.
"""

import dataclasses
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slicerl.sampler.generation import Generation
from slicerl.sampler.pages import PagePool, Prefix
from slicerl.sampler.requests import Progress, Reply, Request
from slicerl.sampler.sizes import SamplerSizes
from slicerl.sampler.stops import Spell, stop_length
from slicerl.types import Version

_HEADROOM = 0.3
"""A request starts only if all that run could then grow by this part of a slot's share of pages."""
_MOST_PAUSED = 0.5


class Prefill(NamedTuple):
    """Tokens to compute, at the positions from `start` on."""

    pages: list[int]
    start: int
    tokens: list[int]


class Copy(NamedTuple):
    source: int
    target: int


@dataclass
class Work:
    """What one rank does in a dispatch, in this order."""

    early_copies: list[Copy] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    """One may attend to pages that an earlier one fills."""
    late_copies: list[Copy] = field(default_factory=list)
    decodes: list[Generation] = field(default_factory=list)
    """By age, so a group is side by side."""


@dataclass
class _Rank:
    number: int
    pool: PagePool
    running: dict[int, Generation] = field(default_factory=dict)
    work: Work = field(default_factory=Work)
    prefill_budget: int = 0

    def by_age(self) -> list[Generation]:
        return [self.running[episode] for episode in sorted(self.running)]


class Scheduler:
    def __init__(self, sizes: SamplerSizes, stop_ids: Sequence[int], spell: Spell) -> None:
        self._sizes = sizes
        self._spell = spell
        self._stop_ids = set(stop_ids)
        self._version: Version | None = None
        self._waiting: list[tuple[int, Generation]] = []
        self._ranks = [
            _Rank(number, PagePool(sizes.pages, sizes.page_tokens))
            for number in range(sizes.dp_ranks)
        ]

    def submit(self, request: Request) -> None:
        needed = len(request.tokens) + request.params.max_new_tokens
        if needed > (room := self._sizes.sequence_tokens):
            raise ValueError(f"A request can reach {needed} tokens, and a sequence has {room}.")
        generation = Generation(request, Reply(request.episode), self._sizes)
        heapq.heappush(self._waiting, (request.episode, generation))

    def cancel(self, episodes: Sequence[int]) -> None:
        gone = set(episodes)
        self._waiting = sorted(entry for entry in self._waiting if entry[0] not in gone)
        for rank in self._ranks:
            for episode in sorted(gone & rank.running.keys()):
                self._release(rank.running[episode])

    def schedule(self, version: Version) -> list[Work]:
        """Each rank's next work. Call `record` for all that it decodes before scheduling again."""
        is_decoding = any(rank.running for rank in self._ranks)
        for rank in self._ranks:
            if version != self._version:
                rank.pool.forget()
            rank.pool.unwritten.clear()
            rank.work = Work()
            # If nothing runs, a long prefill holds nothing up.
            rank.prefill_budget = self._sizes.prefill_budget if is_decoding else 2**62
            self._grow(rank)
            for generation in rank.by_age():
                self._prefill(generation, rank)
        self._version = version
        while self._waiting and self._try_to_start(self._waiting[0][1]):
            heapq.heappop(self._waiting)
        for rank in self._ranks:
            rank.work.decodes = [running for running in rank.by_age() if running.can_decode]
        return [rank.work for rank in self._ranks]

    def progress(self) -> Progress:
        """Of the work that was just scheduled, with nothing decoded yet."""
        prefills = [prefill for rank in self._ranks for prefill in rank.work.prefills]
        return Progress(
            prefilled_tokens=sum(len(prefill.tokens) for prefill in prefills),
            waiting=len(self._waiting),
            live_tokens=sum(rank.pool.live_tokens for rank in self._ranks),
        )

    def record(
        self, generation: Generation, tokens: list[int], logprobs: list[float], version: Version
    ) -> Reply | None:
        """Takes the token of each step that was decoded, and returns the reply if they end it."""
        reply = generation.reply
        known = len(reply.tokens)
        repeated = min(len(tokens), generation.length - 1 - generation.cached)
        reply.prefilled_tokens += repeated
        reply.tokens += tokens[repeated:]
        reply.logprobs += logprobs[repeated:]
        reply.versions += [version.step] * (len(tokens) - repeated)
        stops = generation.request.params.stop
        if stops and (length := stop_length(reply.tokens, known, stops, self._spell)):
            del reply.tokens[length:], reply.logprobs[length:], reply.versions[length:]
            reply.finish = "stop"
        elif reply.tokens[-1] in self._stop_ids:
            reply.finish = "stop"
        generation.advance(min(generation.cached + len(tokens), generation.length - 1))
        if reply.finish == "length" and generation.remaining:
            return None
        self._release(generation)
        return reply

    def _grow(self, rank: _Rank) -> None:
        """Gives each running request its pages for this dispatch, the oldest first.

        A few can sit it out, since others will soon end and free theirs. That costs no prefill.
        """
        paused = rank.by_age()
        while paused := [other for other in paused if not self._try_to_extend(other, rank)]:
            if len(paused) <= _MOST_PAUSED * len(rank.running):
                return
            youngest = rank.running[max(rank.running)]
            self._preempt(youngest)
            paused = [other for other in paused if other is not youngest]

    def _try_to_extend(self, generation: Generation, rank: _Rank) -> bool:
        wanted = generation.pages_after(self._sizes.decode_steps)
        if wanted - len(generation.pages) > rank.pool.available:
            return False
        rank.pool.extend(generation.pages, wanted, generation.request.scope)
        return True

    def _preempt(self, generation: Generation) -> None:
        self._release(generation)
        generation.reply.preempted += 1
        heapq.heappush(self._waiting, (generation.request.episode, generation))

    def _release(self, generation: Generation) -> None:
        rank = self._ranks[generation.dp_rank]
        del rank.running[generation.request.episode]
        rank.pool.release(generation.pages)
        generation.pages = []
        generation.cached = 0

    def _try_to_start(self, generation: Generation) -> bool:
        """On the rank that has its group's prompt, or else on the emptiest, if there is room."""
        ranks = [rank for rank in self._ranks if len(rank.running) < self._sizes.slots]
        labels = generation.labels(0, generation.length - 1) if ranks else []
        found = {rank.number: rank.pool.find(labels, generation.request.scope) for rank in ranks}

        def appeal(rank: _Rank) -> tuple[int, int]:
            cached = found[rank.number].length
            return cached if cached >= generation.shared else 0, rank.pool.available

        for rank in sorted(ranks, key=appeal, reverse=True):
            if self._has_room(generation, rank, found[rank.number]):
                # Started behind an unfinished prefill, it would compute their common prefix again.
                if rank.prefill_budget:
                    self._start(generation, rank, found[rank.number])
                return bool(generation.pages)
        return False

    def _has_room(self, generation: Generation, rank: _Rank, prefix: Prefix) -> bool:
        share = self._sizes.pool_tokens / self._sizes.slots
        steps = self._sizes.decode_steps + int(_HEADROOM * share)
        started = dataclasses.replace(generation, cached=prefix.length)
        needed = started.pages_after(steps) - sum(page.users > 0 for page in prefix.pages)
        for other in rank.running.values():
            needed += other.pages_after(steps) - len(other.pages)
        return needed <= rank.pool.available

    def _start(self, generation: Generation, rank: _Rank, prefix: Prefix) -> None:
        rank.running[generation.request.episode] = generation
        rank.pool.share(prefix.pages)
        generation.dp_rank = rank.number
        generation.pages = list(prefix.pages)
        generation.cached = prefix.length
        self._try_to_extend(generation, rank)
        if prefix.source:
            (target,) = generation.advance(prefix.length)
            copy = Copy(prefix.source.index, target.index)
            if prefix.source in rank.pool.unwritten:
                rank.pool.unwritten.add(target)
                rank.work.late_copies.append(copy)
            else:
                rank.work.early_copies.append(copy)
        self._prefill(generation, rank)

    def _prefill(self, generation: Generation, rank: _Rank) -> None:
        count = min(generation.to_prefill, rank.prefill_budget)
        if not count:
            return
        start = generation.cached
        pages = [page.index for page in generation.pages]
        rank.work.prefills.append(Prefill(pages, start, generation.tokens(start, start + count)))
        rank.pool.unwritten.update(generation.advance(start + count))
        rank.prefill_budget -= count
        generation.reply.prefilled_tokens += count
