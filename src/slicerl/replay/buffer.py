"""The one rule that deals the work. No clock, thread or Ray is in here.

A worker may lease a ticket of step s once the version that it has loaded is at least s - max_lag.
The lowest step is dealt first, and every ticket ends as exactly one group. An evaluation of
version v needs exactly v, and goes first.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slicerl.types import Group, Manifest, Split, Ticket, Version

FAILURES_ALLOWED = 3

type _Key = tuple[Split, int, int]


@dataclass(frozen=True)
class Batch:
    """The groups of one step in the order of their tickets, and how often one was dealt again."""

    groups: list[Group]
    redone: int


class ReplayBuffer:
    """Serves one incarnation. `samples` is the number of episodes in a ticket of each split."""

    def __init__(self, incarnation: int, max_lag: int, samples: Mapping[Split, int]) -> None:
        self.incarnation = incarnation
        self.manifest: Manifest | None = None
        self._max_lag = max_lag
        self._samples = samples
        self._open: dict[_Key, Ticket] = {}
        self._queues: dict[Split, list[_Key]] = {"eval": [], "train": []}
        self._holders: dict[_Key, str] = {}
        self._failures: Counter[_Key] = Counter()
        self._sizes: Counter[tuple[Split, int]] = Counter()
        self._finished: dict[tuple[Split, int], list[Group]] = {}

    def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        """Announces a version, and opens the steps and evaluations that it makes playable."""
        self.manifest = manifest
        for ticket in tickets:
            self._open[ticket.key] = ticket
            self._sizes[ticket.split, ticket.step] += 1
            heapq.heappush(self._queues[ticket.split], ticket.key)

    def lease(self, worker: str, loaded: Version | None, free_slots: int) -> list[Ticket]:
        """Tickets until the free slots are covered. The last one's episodes may have to wait."""
        if loaded is None or loaded.incarnation != self.incarnation:
            return []
        tickets = []
        for split, queue in self._queues.items():
            while queue and free_slots > 0:
                ticket = self._open[queue[0]]
                if not self._may_play(ticket, loaded):
                    break
                heapq.heappop(queue)
                self._holders[ticket.key] = worker
                tickets.append(ticket)
                free_slots -= self._samples[split]
        return tickets

    def submit(self, worker: str, incarnation: int, group: Group) -> bool:
        """Takes a group from the worker that holds its ticket. Anything else changes nothing."""
        if incarnation != self.incarnation or self._holders.get(group.ticket.key) != worker:
            return False
        del self._holders[group.ticket.key]
        self._finish(group)
        return True

    def release(self, worker: str) -> None:
        """Deals a dead worker's tickets again. One that keeps failing may be why, so it ends."""
        held = [key for key, holder in self._holders.items() if holder == worker]
        for key in held:
            ticket = self._open[key]
            del self._holders[key]
            self._failures[key] += 1
            if self._failures[key] < FAILURES_ALLOWED:
                heapq.heappush(self._queues[ticket.split], key)
            else:
                self._finish(Group(ticket, ()))

    def is_complete(self, split: Split, step: int) -> bool:
        return 0 < self._sizes[split, step] == len(self._finished.get((split, step), ()))

    def take(self, split: Split, step: int) -> Batch:
        """Hands over a complete step, and forgets it."""
        del self._sizes[split, step]
        groups = sorted(self._finished.pop((split, step)), key=lambda group: group.ticket.index)
        failures = sum(self._failures.pop(group.ticket.key, 0) for group in groups)
        given_up = sum(not group.episodes for group in groups)
        return Batch(groups, redone=failures - given_up)

    def _may_play(self, ticket: Ticket, loaded: Version) -> bool:
        if ticket.split == "eval":
            return loaded.step == ticket.step
        return loaded.step >= ticket.step - self._max_lag

    def _finish(self, group: Group) -> None:
        ticket = self._open.pop(group.ticket.key)
        self._finished.setdefault((ticket.split, ticket.step), []).append(group)
