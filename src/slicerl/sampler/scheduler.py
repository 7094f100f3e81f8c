"""Decides which request runs in which slot, and which cache it can reuse. Plain Python, the same on every host.

A sequence's cache has two parts: a prompt row that its group shares, and its slot's own row for all that follows.
The last token of a request is not prefilled. It is the first to be decoded, so prefill needs no logits.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slicerl.sampler.requests import Reply, Request
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Version


@dataclass
class PromptRow:
    bank: int
    index: int
    tokens: tuple[int, ...] = ()
    version: Version | None = None
    seats: set[int] = field(default_factory=set)


@dataclass
class Slot:
    bank: int
    index: int
    request: Request
    reply: Reply
    prompt: PromptRow
    seat: int
    """Its place among the slots that share `prompt`."""

    @property
    def cached(self) -> int:
        """How many tokens the slot's own row holds."""
        return len(self.request.tokens) + len(self.reply.tokens) - 1 - len(self.prompt.tokens)

    @property
    def next_input(self) -> int:
        return (self.reply.tokens or self.request.tokens)[-1]


class Prefill(NamedTuple):
    """Tokens to compute into a prompt row, or if `slot` is given into that slot's row from `start` on."""

    prompt: PromptRow
    slot: int | None
    start: int
    tokens: tuple[int, ...]


class Scheduler:
    def __init__(self, sizes: SamplerSizes, stop_ids: Sequence[int]) -> None:
        self._sizes = sizes
        self._stop_ids = set(stop_ids)
        self._waiting: deque[Request] = deque()
        self._free = [set(range(sizes.slots)) for _ in range(sizes.banks)]
        self._prompts = [
            [PromptRow(bank, index) for index in range(sizes.prompts)]
            for bank in range(sizes.banks)
        ]
        self._parked: dict[int, Slot] = {}
        self.running: dict[int, Slot] = {}

    def submit(self, request: Request) -> None:
        own = len(request.tokens) - len(self._prefix(request)) - 1 + request.max_new_tokens
        if own > self._sizes.slot_tokens:
            raise ValueError(
                f"A request needs {own} tokens of cache, and a slot has {self._sizes.slot_tokens}."
            )
        parked = self._parked.get(request.episode)
        if parked and self._prefix(request) == parked.prompt.tokens:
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
        """Starts waiting requests in order while there is room, and returns what must be computed first."""
        work: list[Prefill] = []
        while self._waiting and (
            self._resume(self._waiting[0], work) or self._start(self._waiting[0], version, work)
        ):
            self._waiting.popleft()
        return [prefill for prefill in work if prefill.tokens]

    def record(
        self, slot: Slot, tokens: list[int], logprobs: list[float], version: Version
    ) -> Reply | None:
        """Adds decoded tokens to a running slot, and returns its reply if they end it."""
        reply = slot.reply
        reply.tokens += tokens
        reply.logprobs += logprobs
        reply.versions += [version.step] * len(tokens)
        if reply.tokens[-1] in self._stop_ids:
            reply.finish = "stop"
        elif len(reply.tokens) < slot.request.max_new_tokens:
            return None
        del self.running[reply.episode]
        if slot.request.may_continue:
            self._parked[reply.episode] = slot
        else:
            self._release(slot)
        return reply

    def _prefix(self, request: Request) -> tuple[int, ...]:
        return request.tokens[
            : min(request.shared, len(request.tokens) - 1, self._sizes.prompt_tokens)
        ]

    def _resume(self, request: Request, work: list[Prefill]) -> bool:
        slot = self._parked.pop(request.episode, None)
        if slot is None:
            return False
        shared = len(slot.prompt.tokens)
        held = (*slot.request.tokens, *slot.reply.tokens)[shared:-1]
        wanted = request.tokens[shared:-1]
        kept = next(
            (i for i, (a, b) in enumerate(zip(held, wanted, strict=False)) if a != b),
            min(len(held), len(wanted)),
        )
        work.append(Prefill(slot.prompt, slot.index, kept, wanted[kept:]))
        slot.request, slot.reply = request, Reply(request.episode)
        self.running[request.episode] = slot
        return True

    def _start(self, request: Request, version: Version, work: list[Prefill]) -> bool:
        prefix = self._prefix(request)
        roomiest_first = sorted(range(self._sizes.banks), key=lambda bank: -len(self._free[bank]))
        rows = [row for bank in roomiest_first if self._free[bank] for row in self._prompts[bank]]
        ready = (
            r
            for r in rows
            if r.version == version and r.tokens == prefix and len(r.seats) < self._sizes.fanout
        )
        row = next(ready, None)
        if row is None:
            row = next((row for row in rows if not row.seats), None)
            if row is None:
                return False
            row.tokens, row.version = prefix, version
            work.append(Prefill(row, None, 0, prefix))
        index = min(self._free[row.bank])
        seat = min(set(range(self._sizes.fanout)) - row.seats)
        self._free[row.bank].remove(index)
        row.seats.add(seat)
        self.running[request.episode] = Slot(
            row.bank, index, request, Reply(request.episode), row, seat
        )
        work.append(Prefill(row, index, 0, request.tokens[len(prefix) : -1]))
        return True

    def _release(self, slot: Slot) -> None:
        self._free[slot.bank].add(slot.index)
        slot.prompt.seats.remove(slot.seat)
