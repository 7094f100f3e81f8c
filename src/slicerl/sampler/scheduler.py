"""Decides which requests run, and on which pages. It is the same on every host, and has no clock.

Episodes are numbered as they begin. The oldest starts first, and the youngest is preempted first:
it gives back its pages, keeps its reply, and waits again. So the oldest always gets to its end.
"""

import dataclasses
import heapq
from collections.abc import Callable, Sequence

from slicerl.sampler.block_manager import Page, PagePool, Prefix, States, WindowPages
from slicerl.sampler.requests import DispatchResult, Reply, Request
from slicerl.sampler.sequence import Copy, Prefill, SchedulerOutput, SequenceState
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version

# Part: One data-parallel rank: its running requests, what they hold of its cache, and its next
# work.

_HEADROOM = 0.3
"""A request starts only if all that run could then grow by this part of a slot's share of pages."""


class Rank:
    def __init__(self, number: int, sizes: SamplerSizes) -> None:
        self.number = number
        self._sizes = sizes
        self.pool = PagePool(sizes.pages, sizes.page_tokens)
        self.windows = WindowPages(sizes, sizes.window) if sizes.window else None
        self.states = States(sizes) if sizes.states else None
        self.running: dict[int, SequenceState] = {}
        self.work = SchedulerOutput()
        self.prefill_budget = 0

    def by_age(self) -> list[SequenceState]:
        return [self.running[episode] for episode in sorted(self.running)]

    def begin(self, prefill_budget: int) -> None:
        """The last dispatch's work is done."""
        self.pool.unwritten.clear()
        self.work = SchedulerOutput()
        self.prefill_budget = prefill_budget
        if self.windows:
            for generation in self.running.values():
                self.windows.slide(generation)

    def find(self, generation: SequenceState, labels: list[int]) -> Prefix:
        """The longest prefix that every kind of layer can go on from."""

        def resumes(last: Page, length: int) -> bool:
            if self.states and not self.states.resumes(generation, last, length):
                return False
            return not self.windows or self.windows.resumes(last, length)

        return self.pool.find(labels, generation.request.scope, resumes)

    def has_room(self, generation: SequenceState, prefix: Prefix) -> bool:
        steps = self._steps_of_headroom(self._sizes.pages)
        started = dataclasses.replace(generation, cached=prefix.length)
        needed = started.pages_after(steps) - sum(page.users > 0 for page in prefix.pages)
        for other in self.running.values():
            needed += other.pages_after(steps) - len(other.pages)
        if needed > self.pool.available:
            return False
        if not self.windows:
            return True
        steps = self._steps_of_headroom(self._sizes.window_pages)
        needed = self.windows.needed_to_start(started, prefix, steps)
        for other in self.running.values():
            needed += self.windows.needed_to_grow(other, steps)
        return needed <= self.windows.pool.available

    def start(self, generation: SequenceState, prefix: Prefix) -> None:
        self.running[generation.request.episode] = generation
        self.pool.share(prefix.pages)
        generation.dp_rank = self.number
        generation.pages = list(prefix.pages)
        generation.cached = prefix.length
        if self.windows:
            self.windows.start(generation)
        if self.states:
            labels = generation.labels(0, generation.length - 1)
            in_common = self.pool.find(labels, generation.request.scope).length
            self.states.start(generation, prefix, in_common)
        # Growing may take the source's own room. That does no harm, since copies come first.
        window_source = prefix.source.window.index if prefix.source else 0
        self.try_to_extend(generation)
        if prefix.source:
            (target,) = generation.advance(prefix.length)
            copy = Copy(prefix.source.index, target.index, window_source, target.window.index)
            if prefix.source in self.pool.unwritten:
                self.pool.unwritten.add(target)
                self.work.late_copies.append(copy)
            else:
                self.work.early_copies.append(copy)
        self.prefill(generation)

    def try_to_extend(self, generation: SequenceState) -> bool:
        """Gives it its pages for this dispatch, if there are enough."""
        steps = self._sizes.decode_steps
        wanted = generation.pages_after(steps)
        if wanted - len(generation.pages) > self.pool.available:
            return False
        windows = self.windows
        if windows and windows.needed_to_grow(generation, steps) > windows.pool.available:
            return False
        self.pool.extend(generation.pages, wanted, generation.request.scope)
        if windows:
            windows.grow(generation)
        return True

    def prefill(self, generation: SequenceState) -> None:
        count = min(generation.to_prefill, self._sizes.in_whole_runs(self.prefill_budget))
        if count and self.windows:
            count = self.windows.stretch(generation, count)
        generation.reply.prefilled_tokens += count
        stop = generation.cached + count
        while generation.cached < stop:
            until = self.states.next_stop(generation, stop) if self.states else stop
            self.work.prefills.append(self._prefill_up_to(generation, until))
        # Nothing starts behind an unfinished prefill.
        self.prefill_budget = 0 if generation.to_prefill else max(0, self.prefill_budget - count)

    def decoded(self, generation: SequenceState, steps: int) -> None:
        """Its reply has the tokens of these steps, or those up to a stop string."""
        computed = generation.cached + steps
        generation.advance(min(computed, generation.length - 1))
        if self.states:
            self.states.decoded(generation, went_too_far=computed > generation.cached)

    def release(self, generation: SequenceState) -> None:
        del self.running[generation.request.episode]
        if self.windows:
            self.windows.release(generation)
        if self.states:
            self.states.release(generation)
        self.pool.release(generation.pages)
        generation.pages = []
        generation.cached = 0

    def _steps_of_headroom(self, pages: int) -> int:
        share = pages * self._sizes.page_tokens / self._sizes.slots
        return self._sizes.decode_steps + int(_HEADROOM * share)

    def _prefill_up_to(self, generation: SequenceState, stop: int) -> Prefill:
        start = generation.cached
        source_state = generation.state.index
        self.pool.unwritten.update(generation.advance(stop))
        if self.states:
            self.states.prefilled(generation)
        return Prefill(
            pages=generation.page_table,
            window=generation.window_table,
            start=start,
            tokens=generation.tokens(start, stop),
            source_state=source_state,
            target_state=generation.state.index,
        )


# Part: Finds the token at which a reply's text first holds a stop string.

type Spell = Callable[[Sequence[int]], str]

_LONGEST_CHARACTER = 4


def stop_length(tokens: list[int], known: int, stops: Sequence[str], spell: Spell) -> int | None:
    """How many tokens it takes to complete one. The first `known` tokens hold none."""
    # A token has at least one byte, so no more than this can be part of a new match.
    reach = max(len(stop.encode()) for stop in stops) + _LONGEST_CHARACTER
    start = max(0, known - reach)

    def is_stopped(length: int) -> bool:
        text = spell(tokens[start:length])
        return any(stop in text for stop in stops)

    if not is_stopped(len(tokens)):
        return None
    return next(filter(is_stopped, range(known + 1, len(tokens) + 1)))


_MOST_PAUSED = 0.5


class Scheduler:
    def __init__(self, sizes: SamplerSizes, stop_ids: Sequence[int], spell: Spell) -> None:
        self._sizes = sizes
        self._spell = spell
        self._stop_ids = set(stop_ids)
        self._version: Version | None = None
        self._waiting: list[tuple[int, SequenceState]] = []
        self._ranks = [Rank(number, sizes) for number in range(sizes.dp_ranks)]

    def submit(self, request: Request) -> None:
        needed = len(request.tokens) + request.params.max_new_tokens
        if needed > (room := self._sizes.sequence_tokens):
            raise ValueError(f"A request can reach {needed} tokens, and a sequence has {room}.")
        generation = SequenceState(request, Reply(request.episode), self._sizes)
        heapq.heappush(self._waiting, (request.episode, generation))

    def cancel(self, episodes: Sequence[int]) -> None:
        gone = set(episodes)
        self._waiting = sorted(entry for entry in self._waiting if entry[0] not in gone)
        for rank in self._ranks:
            for episode in sorted(gone & rank.running.keys()):
                rank.release(rank.running[episode])

    def schedule(self, version: Version) -> list[SchedulerOutput]:
        """Each rank's next work. Call `record` for all that it decodes before scheduling again."""
        is_decoding = any(rank.running for rank in self._ranks)
        for rank in self._ranks:
            if version != self._version:
                rank.pool.forget()
            # If nothing runs, a long prefill holds nothing up.
            rank.begin(self._sizes.prefill_budget if is_decoding else 2**62)
            self._grow(rank)
            for generation in rank.by_age():
                rank.prefill(generation)
        self._version = version
        while self._waiting and self._try_to_start(self._waiting[0][1]):
            heapq.heappop(self._waiting)
        for rank in self._ranks:
            rank.work.decodes = [running for running in rank.by_age() if running.can_decode]
        return [rank.work for rank in self._ranks]

    def progress(self) -> DispatchResult:
        """Of the work that was just scheduled, with nothing decoded yet."""
        prefills = [prefill for rank in self._ranks for prefill in rank.work.prefills]
        return DispatchResult(
            prefilled_tokens=sum(len(prefill.tokens) for prefill in prefills),
            waiting=len(self._waiting),
            live_tokens=sum(rank.pool.live_tokens for rank in self._ranks),
        )

    def record(
        self, generation: SequenceState, tokens: list[int], logprobs: list[float], version: Version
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
        rank = self._ranks[generation.dp_rank]
        rank.decoded(generation, len(tokens))
        if reply.finish == "length" and generation.remaining:
            return None
        rank.release(generation)
        return reply

    def _grow(self, rank: Rank) -> None:
        """Gives each running request its pages for this dispatch, the oldest first.

        A few can sit it out, since others will soon end and free theirs. That costs no prefill.
        """
        paused = rank.by_age()
        while paused := [other for other in paused if not rank.try_to_extend(other)]:
            if len(paused) <= _MOST_PAUSED * len(rank.running):
                return
            youngest = rank.running[max(rank.running)]
            self._preempt(youngest)
            paused = [other for other in paused if other is not youngest]

    def _preempt(self, generation: SequenceState) -> None:
        self._ranks[generation.dp_rank].release(generation)
        generation.reply.preempted += 1
        heapq.heappush(self._waiting, (generation.request.episode, generation))

    def _try_to_start(self, generation: SequenceState) -> bool:
        """On the rank that has its group's prompt, or else on the emptiest, if there is room."""
        ranks = [rank for rank in self._ranks if len(rank.running) < self._sizes.slots]
        labels = generation.labels(0, generation.length - 1) if ranks else []
        found = {rank.number: rank.find(generation, labels) for rank in ranks}

        def appeal(rank: Rank) -> tuple[int, int]:
            cached = found[rank.number].length
            return cached if cached >= generation.shared else 0, rank.pool.available

        for rank in sorted(ranks, key=appeal, reverse=True):
            if rank.has_room(generation, found[rank.number]):
                # Started behind an unfinished prefill, it would compute their common prefix again.
                if rank.prefill_budget:
                    rank.start(generation, found[rank.number])
                return bool(generation.pages)
        return False
