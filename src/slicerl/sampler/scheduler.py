"""Decides which sequences run in each dispatch, and on which pages.

The scheduler is plain Python and reads no clock, so every host of a slice makes the same decisions.

A request's priority is its episode's number. The oldest starts first and the youngest is preempted
first, so the oldest always reaches its end. A preempted sequence gives back its pages, keeps what
it has sampled, and waits to be computed again.

A dispatch may be scheduled while the one before it is in flight, on the guess that no reply ends in
that one. The device leaves idle the slot of a reply that did meet a stop token. Any other sequence
that leaves with steps in flight just drops them. Its pages are free at once, since the device runs
all work in order.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from slicerl.sampler.block_manager import (
    Page,
    PagePool,
    Prefix,
    Sequence,
    StateManager,
    WindowManager,
)
from slicerl.sampler.requests import DispatchResult, Reply, Request, SamplingParams
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version

type Detokenize = Callable[[list[int]], str]

_HEADROOM = 0.3
"""A request starts only if every running one could then grow by this part of a slot's pages."""
_MOST_PAUSED = 0.5
"""The part of a rank's running sequences that may wait for pages before one is preempted."""
_UNLIMITED = 2**62
_LONGEST_CHARACTER_BYTES = 4


class PageCopy(NamedTuple):
    """A copy of a partly filled page, in the full-attention layers and in the window layers."""

    source: int
    target: int
    window_source: int
    window_target: int


class Prefill(NamedTuple):
    """Consecutive tokens of one sequence to compute, at the positions from `start` on."""

    page_table: list[int]
    window_table: list[int]
    start: int
    tokens: list[int]
    source_state: int
    """The block that holds the delta-rule layers' state before these tokens."""
    target_state: int
    """The block that receives the state after them."""

    def chunk(self, start: int, stop: int) -> Prefill:
        """Returns the prefill of `tokens[start:stop]`, which must run after the earlier chunks."""
        return self._replace(
            start=self.start + start,
            tokens=self.tokens[start:stop],
            source_state=self.target_state if start else self.source_state,
        )


@dataclass
class SchedulerOutput:
    """One data-parallel rank's work for one dispatch, in the order in which it must run."""

    early_copies: list[PageCopy] = field(default_factory=list)
    """Copies of pages that an earlier dispatch filled."""
    prefills: list[Prefill] = field(default_factory=list)
    """Each may attend to pages that an earlier one fills, and start from a state that it leaves."""
    late_copies: list[PageCopy] = field(default_factory=list)
    """Copies of pages that these prefills fill."""
    decodes: list[Sequence] = field(default_factory=list)
    """Oldest first, which puts the members of a group side by side."""


class Scheduler:
    """Keeps the queue of waiting requests, and gives each to one of the data-parallel ranks."""

    def __init__(
        self, sizes: SamplerSizes, stop_ids: Collection[int], detokenize: Detokenize
    ) -> None:
        self._sizes = sizes
        self._detokenize = detokenize
        self._stop_ids = set(stop_ids)
        self._version: Version | None = None
        self._waiting: list[tuple[int, Sequence]] = []
        """A heap, by the request's id."""
        self._ranks = [_RankScheduler(number, sizes) for number in range(sizes.dp_ranks)]

    def submit(self, request: Request) -> None:
        """Adds a request to the waiting queue."""
        needed = len(request.tokens) + request.params.max_new_tokens
        if needed > (room := self._sizes.sequence_tokens):
            raise ValueError(f"A request can reach {needed} tokens, and a sequence has {room}.")
        seq = Sequence(request, Reply(request.episode), self._sizes)
        heapq.heappush(self._waiting, (request.episode, seq))

    def cancel(self, request_ids: Collection[int]) -> None:
        """Drops these requests, whether they wait or run. Unknown ids are ignored."""
        if not request_ids:
            return
        cancelled = set(request_ids)
        self._waiting = sorted(entry for entry in self._waiting if entry[0] not in cancelled)
        for rank in self._ranks:
            for request_id in sorted(cancelled & rank.running.keys()):
                rank.free(rank.running[request_id])

    def schedule(self, version: Version) -> list[SchedulerOutput]:
        """Returns each rank's work for the next dispatch, under this version of the weights.

        Call `launch` or `record` for every sequence that it decodes before scheduling again. At
        most one dispatch may then be in flight.
        """
        # A long prefill delays the sequences that decode. If there are none, it needs no limit.
        is_decoding = any(rank.running for rank in self._ranks)
        prefill_budget = self._sizes.prefill_budget if is_decoding else _UNLIMITED
        for rank in self._ranks:
            if version != self._version:
                rank.pool.reset_prefix_cache()
            rank.begin_dispatch(prefill_budget)
            self._grow_or_preempt(rank)
            for seq in rank.oldest_first():
                rank.prefill(seq)
            if self._waiting:
                rank.count_headroom()
        self._version = version
        while self._waiting and self._try_to_start(self._waiting[0][1]):
            heapq.heappop(self._waiting)
        for rank in self._ranks:
            rank.output.decodes = [seq for seq in rank.oldest_first() if seq.can_decode]
        return [rank.output for rank in self._ranks]

    def progress(self) -> DispatchResult:
        """Returns the counters of the work just scheduled. The caller adds what it decodes."""
        prefills = [prefill for rank in self._ranks for prefill in rank.output.prefills]
        return DispatchResult(
            prefilled_tokens=sum(len(prefill.tokens) for prefill in prefills),
            waiting=len(self._waiting),
            live_tokens=sum(rank.pool.live_tokens for rank in self._ranks),
        )

    def launch(self, seqs: list[Sequence]) -> None:
        """Notes that these sequences are in flight, in the slots of one batch."""
        for slot, seq in enumerate(seqs):
            seq.slot = slot
            seq.in_flight = min(seq.in_flight + self._sizes.decode_steps, seq.remaining)

    def record(
        self, seq: Sequence, tokens: list[int], logprobs: list[float], version: Version
    ) -> Reply | None:
        """Appends the token of each decoded step to a sequence. Returns its reply if it ended."""
        seq.in_flight = max(0, seq.in_flight - len(tokens))
        reply = seq.reply
        known = len(reply.tokens)
        # After a preemption in the repeatable mode, the first steps decode tokens that it has.
        repeated = min(len(tokens), seq.length - 1 - seq.cached)
        reply.prefilled_tokens += repeated
        reply.tokens += tokens[repeated:]
        reply.logprobs += logprobs[repeated:]
        reply.versions += [version.step] * (len(tokens) - repeated)

        if length := self._stopped_at(reply.tokens, known, seq.request.params):
            del reply.tokens[length:], reply.logprobs[length:], reply.versions[length:]
            reply.finish = "stop"
        elif reply.tokens[-1] in self._stop_ids:
            reply.finish = "stop"
            seq.in_flight = 0  # The device has seen the token too.

        rank = self._ranks[seq.dp_rank]
        rank.after_decode(seq, len(tokens))
        if reply.finish == "length" and seq.remaining:
            return None
        rank.free(seq)
        return reply

    def _stopped_at(self, tokens: list[int], known: int, params: SamplingParams) -> int | None:
        """Returns a reply's length if a token after the `known` ones meets a stop of its own."""
        length = None
        if params.stop_ids:
            ends = (at + 1 for at in range(known, len(tokens)) if tokens[at] in params.stop_ids)
            length = next(ends, None)
        if params.stop:
            return stop_length(tokens[:length], known, params.stop, self._detokenize) or length
        return length

    def _grow_or_preempt(self, rank: _RankScheduler) -> None:
        """Gives each running sequence its pages for this dispatch, the oldest first.

        A few that get none only pause, since others will soon end and free theirs. Unlike a
        preemption, a pause costs no prefill.
        """
        paused = rank.oldest_first()
        while paused := [seq for seq in paused if not rank.try_to_grow(seq)]:
            if len(paused) <= _MOST_PAUSED * len(rank.running):
                return
            youngest = rank.running[max(rank.running)]
            self._preempt(youngest)
            paused = [seq for seq in paused if seq is not youngest]

    def _preempt(self, seq: Sequence) -> None:
        self._ranks[seq.dp_rank].free(seq)
        seq.reply.preempted += 1
        # The old sequence stays without pages, so its steps in flight are not recorded.
        again = Sequence(seq.request, seq.reply, self._sizes, routing=seq.routing)
        heapq.heappush(self._waiting, (seq.request.episode, again))

    def _try_to_start(self, seq: Sequence) -> bool:
        """Starts a sequence on the rank that has its group's prompt, or else on the emptiest."""
        ranks = [rank for rank in self._ranks if len(rank.running) < self._sizes.slots]
        keys = seq.cache_keys(0, seq.length - 1) if ranks else []
        prefixes = {rank.number: rank.find_prefix(seq, keys) for rank in ranks}

        def preference(rank: _RankScheduler) -> tuple[int, int]:
            cached = prefixes[rank.number].length
            return cached if cached >= seq.shared else 0, rank.pool.available

        for rank in sorted(ranks, key=preference, reverse=True):
            if rank.has_room(seq, prefixes[rank.number]):
                # Started behind an unfinished prefill, it would compute their common prefix again.
                if rank.prefill_budget:
                    rank.start(seq, prefixes[rank.number])
                return bool(seq.pages)
        return False


class _RankScheduler:
    """One data-parallel rank: its running sequences, its cache, and its next dispatch's work."""

    def __init__(self, number: int, sizes: SamplerSizes) -> None:
        self.number = number
        self._sizes = sizes
        self.pool = PagePool(sizes.pages, sizes.page_tokens)
        self.windows = WindowManager(sizes, sizes.window) if sizes.window else None
        self.states = StateManager(sizes) if sizes.states else None
        self.running: dict[int, Sequence] = {}
        self.output = SchedulerOutput()
        self.prefill_budget = 0
        """How many more tokens this dispatch may prefill."""
        self._pages_for_headroom = 0
        self._blocks_for_headroom = 0
        """The pages and window blocks that the running sequences need for their headroom."""

    def oldest_first(self) -> list[Sequence]:
        return [self.running[request_id] for request_id in sorted(self.running)]

    def begin_dispatch(self, prefill_budget: int) -> None:
        """Starts an empty output. The previous dispatch's work must have run."""
        self.pool.unwritten.clear()
        self.output = SchedulerOutput()
        self.prefill_budget = prefill_budget
        if self.windows:
            for seq in self.running.values():
                self.windows.slide(seq)

    def find_prefix(self, seq: Sequence, keys: list[int]) -> Prefix:
        """Returns the longest cached prefix from which every kind of layer can continue."""

        def can_resume(last: Page, length: int) -> bool:
            if self.states and not self.states.can_resume(seq, last, length):
                return False
            return not self.windows or self.windows.can_resume(last, length)

        return self.pool.find(keys, seq.request.scope, can_resume)

    def count_headroom(self) -> None:
        """Prepares `has_room`. Call it once the running sequences have grown."""
        self._pages_for_headroom = self._blocks_for_headroom = 0
        for seq in self.running.values():
            self._add_headroom(seq)

    def has_room(self, seq: Sequence, prefix: Prefix) -> bool:
        """Returns whether `seq` can start here, and leave all running sequences some headroom."""
        started = dataclasses.replace(seq, cached=prefix.length)
        steps = self._steps_with_headroom(self._sizes.pages)
        needed = started.pages_after(steps) - sum(page.ref_count > 0 for page in prefix.pages)
        if needed + self._pages_for_headroom > self.pool.available:
            return False
        if not self.windows:
            return True
        steps = self._steps_with_headroom(self._sizes.window_pages)
        needed = self.windows.needed_to_start(started, prefix, steps)
        return needed + self._blocks_for_headroom <= self.windows.pool.available

    def start(self, seq: Sequence, prefix: Prefix) -> None:
        """Shares the prefix, allocates the other pages, and schedules the sequence's prefill."""
        self.running[seq.request.episode] = seq
        self.pool.share(prefix.pages)
        seq.dp_rank = self.number
        seq.pages = list(prefix.pages)
        seq.cached = prefix.length
        if self.windows:
            self.windows.start(seq)
        if self.states:
            keys = seq.cache_keys(0, seq.length - 1)
            in_common = self.pool.find(keys, seq.request.scope).length
            self.states.start(seq, prefix, in_common)
        # Growing may evict the partial page. That does no harm, since copies run first.
        window_source = prefix.partial.window.index if prefix.partial else 0
        self.try_to_grow(seq)
        if prefix.partial:
            (target,) = seq.advance(prefix.length)
            copy = PageCopy(prefix.partial.index, target.index, window_source, target.window.index)
            if prefix.partial in self.pool.unwritten:
                self.pool.unwritten.add(target)
                self.output.late_copies.append(copy)
            else:
                self.output.early_copies.append(copy)
        self.prefill(seq)
        self._add_headroom(seq)

    def try_to_grow(self, seq: Sequence) -> bool:
        """Allocates a sequence's pages for this dispatch. Returns False if there are too few."""
        steps = self._sizes.decode_steps
        wanted = seq.pages_after(steps)
        if wanted - len(seq.pages) > self.pool.available:
            return False
        windows = self.windows
        if windows and windows.needed_to_grow(seq, steps) > windows.pool.available:
            return False
        self.pool.extend(seq.pages, wanted, seq.request.scope)
        if windows:
            windows.grow(seq)
        return True

    def prefill(self, seq: Sequence) -> None:
        """Schedules as much of a sequence's outstanding prefill as the budget allows."""
        count = min(seq.to_prefill, self._sizes.pad_to_delta_chunks(self.prefill_budget))
        if count and self.windows:
            count = self.windows.grow_for_prefill(seq, count)
        seq.reply.prefilled_tokens += count
        stop = seq.cached + count
        while seq.cached < stop:
            until = self.states.next_stop(seq, stop) if self.states else stop
            self.output.prefills.append(self._prefill_up_to(seq, until))
        # No sequence starts behind an unfinished prefill.
        self.prefill_budget = 0 if seq.to_prefill else max(0, self.prefill_budget - count)

    def after_decode(self, seq: Sequence, steps: int) -> None:
        """Notes the decoded steps as cached, except those that a stop string cut off the reply."""
        computed = seq.cached + steps
        seq.advance(min(computed, seq.length - 1))
        if self.states:
            self.states.after_decode(seq, went_too_far=computed > seq.cached)

    def free(self, seq: Sequence) -> None:
        """Takes a sequence out of the running ones, and frees all that it holds."""
        del self.running[seq.request.episode]
        if self.windows:
            self.windows.free(seq)
        if self.states:
            self.states.free(seq)
        self.pool.free(seq.pages)
        seq.pages = []
        seq.cached = 0

    def _add_headroom(self, seq: Sequence) -> None:
        steps = self._steps_with_headroom(self._sizes.pages)
        self._pages_for_headroom += seq.pages_after(steps) - len(seq.pages)
        if self.windows:
            steps = self._steps_with_headroom(self._sizes.window_pages)
            self._blocks_for_headroom += self.windows.needed_to_grow(seq, steps)

    def _steps_with_headroom(self, pages: int) -> int:
        tokens_per_slot = pages * self._sizes.page_tokens / self._sizes.slots
        return self._sizes.decode_steps + int(_HEADROOM * tokens_per_slot)

    def _prefill_up_to(self, seq: Sequence, stop: int) -> Prefill:
        start = seq.cached
        source_state = seq.state.index
        self.pool.unwritten.update(seq.advance(stop))
        if self.states:
            self.states.after_prefill(seq)
        return Prefill(
            page_table=seq.page_table,
            window_table=seq.window_table,
            start=start,
            tokens=seq.tokens(start, stop),
            source_state=source_state,
            target_state=seq.state.index,
        )


def stop_length(
    tokens: list[int], known: int, stops: Collection[str], detokenize: Detokenize
) -> int | None:
    """Returns the fewest leading tokens whose text contains a stop string, or None if none do.

    The first `known` tokens have been checked before, and contain none.
    """
    # A token has at least one byte, so no more old tokens than this can be part of a new match.
    reach = max(len(stop.encode()) for stop in stops) + _LONGEST_CHARACTER_BYTES
    start = max(0, known - reach)

    def is_stopped(length: int) -> bool:
        text = detokenize(tokens[start:length])
        return any(stop in text for stop in stops)

    if not is_stopped(len(tokens)):
        return None
    return next(filter(is_stopped, range(known + 1, len(tokens) + 1)))
