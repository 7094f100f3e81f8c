"""The one rule that deals the work. No clock, thread or Ray is in here.

A worker may lease a ticket of step s once the version that it has loaded is at least s - max_lag. The lowest step
is dealt first, and every ticket ends as exactly one group. An evaluation of version v needs exactly v, and goes first.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slicerl.types import Group, Manifest, Split, Ticket, Version

LOSSES_ALLOWED = 3

type _Key = tuple[Split, int, int]


@dataclass(frozen=True)
class Batch:
    """The groups of one step in the order of their tickets, and how often one had to be dealt again."""

    groups: list[Group]
    redone: int


class ReplayBuffer:
    """Serves one incarnation. `samples` is the number of episodes in a ticket of each split."""

    def __init__(self, incarnation: int, max_lag: int, samples: Mapping[Split, int]) -> None:
        self.incarnation = incarnation
        self.manifest: Manifest | None = None
        self._max_lag, self._samples = max_lag, samples
        self._open: dict[_Key, Ticket] = {}
        self._queues: dict[Split, list[_Key]] = {"eval": [], "train": []}
        self._holders: dict[_Key, str] = {}
        self._losses: Counter[_Key] = Counter()
        self._sizes: Counter[tuple[Split, int]] = Counter()
        self._finished: dict[tuple[Split, int], list[Group]] = {}

    def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        """Announces a version, and opens the whole steps and evaluations that it makes playable."""
        self.manifest = manifest
        for ticket in tickets:
            self._open[ticket.key] = ticket
            self._sizes[ticket.split, ticket.step] += 1
            heapq.heappush(self._queues[ticket.split], ticket.key)

    def lease(self, worker: str, loaded: Version | None, free_slots: int) -> list[Ticket]:
        """Tickets until the free slots are covered. The last one's episodes may have to wait for a slot."""
        if loaded is None or loaded.incarnation != self.incarnation:
            return []
        tickets = []
        for split, queue in self._queues.items():
            while queue and free_slots > 0:
                step = queue[0][1]
                if not (
                    step == loaded.step if split == "eval" else step - self._max_lag <= loaded.step
                ):
                    break
                key = heapq.heappop(queue)
                self._holders[key] = worker
                tickets.append(self._open[key])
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
        """Deals a dead worker's tickets again. One that keeps getting lost may be the cause, and is given up."""
        for key in [key for key, holder in self._holders.items() if holder == worker]:
            del self._holders[key]
            self._losses[key] += 1
            if self._losses[key] < LOSSES_ALLOWED:
                heapq.heappush(self._queues[key[0]], key)
            else:
                self._finish(Group(self._open[key], ()))

    def is_complete(self, split: Split, step: int) -> bool:
        return 0 < self._sizes[split, step] == len(self._finished.get((split, step), ()))

    def take(self, split: Split, step: int) -> Batch:
        """Hands over a complete step, and forgets it."""
        del self._sizes[split, step]
        groups = sorted(self._finished.pop((split, step)), key=lambda group: group.ticket.index)
        return Batch(
            groups,
            sum(self._losses.pop(group.ticket.key, 0) - (not group.episodes) for group in groups),
        )

    def _finish(self, group: Group) -> None:
        ticket = self._open.pop(group.ticket.key)
        self._finished.setdefault((ticket.split, ticket.step), []).append(group)
