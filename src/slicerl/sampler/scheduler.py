"""Decides which request runs in which slot, and which cache it reuses. The same on every host.

A sequence's cache has two parts: a prompt row that its group shares, and its slot's own row for
all that follows. The last token of a request is not prefilled. It is the first to be decoded, so
prefill needs no logits.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slicerl.sampler.requests import Reply, Request
from slicerl.sampler.sizes import SamplerSizes
from slicerl.sampler.stops import Spell, stop_length
from slicerl.types import Version


@dataclass
class PromptRow:
    dp_rank: int
    index: int
    tokens: tuple[int, ...] = ()
    version: Version | None = None
    seats: set[int] = field(default_factory=set)


@dataclass
class Slot:
    index: int
    request: Request
    reply: Reply
    prompt: PromptRow
    seat: int
    """Its place among the slots that share `prompt`."""

    @property
    def dp_rank(self) -> int:
        return self.prompt.dp_rank

    @property
    def cached(self) -> int:
        """How many tokens the slot's own row holds."""
        return len(self.request.tokens) + len(self.reply.tokens) - 1 - len(self.prompt.tokens)

    @property
    def remaining(self) -> int:
        return self.request.params.max_new_tokens - len(self.reply.tokens)

    @property
    def next_input(self) -> int:
        return (self.reply.tokens or self.request.tokens)[-1]


class Prefill(NamedTuple):
    """Tokens to compute from `start` on: into a slot's own row, or with no slot into a prompt's."""

    prompt: PromptRow
    slot: int | None
    start: int
    tokens: tuple[int, ...]


class Scheduler:
    def __init__(self, sizes: SamplerSizes, stop_ids: Sequence[int], spell: Spell) -> None:
        self._sizes = sizes
        self._spell = spell
        self._stop_ids = set(stop_ids)
        self._waiting: deque[Request] = deque()
        self._free: list[set[int]] = []
        self._prompts: list[list[PromptRow]] = []
        for dp_rank in range(sizes.dp_ranks):
            self._free.append(set(range(sizes.slots)))
            self._prompts.append([PromptRow(dp_rank, index) for index in range(sizes.prompts)])
        self._parked: dict[int, Slot] = {}
        """Slots that keep their cache between two turns of an episode."""
        self.running: dict[int, Slot] = {}

    def submit(self, request: Request) -> None:
        prefix = self._prefix(request)
        needed = len(request.tokens) - len(prefix) - 1 + request.params.max_new_tokens
        if needed > (room := self._sizes.slot_tokens):
            raise ValueError(f"A request needs {needed} tokens of cache, and a slot has {room}.")
        parked = self._parked.get(request.episode)
        if parked and prefix == parked.prompt.tokens:
            self._waiting.appendleft(request)  # It has a slot already, so nothing need hold it up.
            return
        if parked:
            self._release(self._parked.pop(request.episode))
        self._waiting.append(request)

    def cancel(self, episodes: Sequence[int]) -> None:
        gone = set(episodes)
        self._waiting = deque(request for request in self._waiting if request.episode not in gone)
        for episode in episodes:
            if slot := self.running.pop(episode, None) or self._parked.pop(episode, None):
                self._release(slot)

    def schedule(self, version: Version) -> list[Prefill]:
        """Starts waiting requests in order while there is room. Returns what to compute first."""
        work: list[Prefill] = []
        while self._waiting:
            request = self._waiting[0]
            if request.episode in self._parked:
                work.append(self._resume(request))
            elif row := self._find_row(self._prefix(request), version):
                work += self._start(request, row, version)
            else:
                break
            self._waiting.popleft()
        return [prefill for prefill in work if prefill.tokens]

    def record(
        self, slot: Slot, tokens: list[int], logprobs: list[float], version: Version
    ) -> Reply | None:
        """Adds decoded tokens to a running slot, and returns its reply if they end it."""
        reply = slot.reply
        known = len(reply.tokens)
        reply.tokens += tokens
        reply.logprobs += logprobs
        reply.versions += [version.step] * len(tokens)
        stops = slot.request.params.stop
        if stops and (length := stop_length(reply.tokens, known, stops, self._spell)):
            del reply.tokens[length:], reply.logprobs[length:], reply.versions[length:]
            reply.finish = "stop"
        elif reply.tokens[-1] in self._stop_ids:
            reply.finish = "stop"
        elif slot.remaining > 0:
            return None
        del self.running[reply.episode]
        if slot.request.may_continue:
            self._parked[reply.episode] = slot
        else:
            self._release(slot)
        return reply

    def _prefix(self, request: Request) -> tuple[int, ...]:
        length = min(request.shared, len(request.tokens) - 1, self._sizes.prompt_tokens)
        return request.tokens[:length]

    def _resume(self, request: Request) -> Prefill:
        slot = self._parked.pop(request.episode)
        shared = len(slot.prompt.tokens)
        held = (*slot.request.tokens, *slot.reply.tokens)[shared:-1]
        wanted = request.tokens[shared:-1]
        kept = _common_length(held, wanted)
        slot.request = request
        slot.reply = Reply(request.episode)
        self.running[request.episode] = slot
        return Prefill(slot.prompt, slot.index, kept, wanted[kept:])

    def _find_row(self, prefix: tuple[int, ...], version: Version) -> PromptRow | None:
        """One that holds the prefix, or else an unused one, on the rank with most free slots."""
        rows = []
        for dp_rank in sorted(range(len(self._free)), key=lambda rank: -len(self._free[rank])):
            if self._free[dp_rank]:
                rows += self._prompts[dp_rank]
        for row in rows:
            has_a_seat = len(row.seats) < self._sizes.fanout
            if has_a_seat and row.version == version and row.tokens == prefix:
                return row
        return next((row for row in rows if not row.seats), None)

    def _start(self, request: Request, row: PromptRow, version: Version) -> list[Prefill]:
        prefix = self._prefix(request)
        work = []
        if row.version != version or row.tokens != prefix:
            row.tokens = prefix
            row.version = version
            work.append(Prefill(row, None, 0, prefix))
        index = min(self._free[row.dp_rank])
        seat = min(set(range(self._sizes.fanout)) - row.seats)
        self._free[row.dp_rank].remove(index)
        row.seats.add(seat)
        self.running[request.episode] = Slot(index, request, Reply(request.episode), row, seat)
        return [*work, Prefill(row, index, 0, request.tokens[len(prefix) : -1])]

    def _release(self, slot: Slot) -> None:
        self._free[slot.dp_rank].add(slot.index)
        slot.prompt.seats.remove(slot.seat)


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    for index, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return index
    return min(len(one), len(other))
