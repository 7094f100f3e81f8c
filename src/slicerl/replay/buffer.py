"""The replay buffer, which leases tickets to workers. It has no clock, thread or Ray.

A worker may lease a ticket of step s once the version that it has loaded is at least s - max_lag.
The lowest step is leased first, and every ticket ends as exactly one group.

An evaluation of version v needs exactly v. Some workers stay at v until it is sampled, and fill the
slots that training leaves free. The others, and the learner, go on.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slicerl.types import Group, Manifest, Split, Ticket, Version

FAILURES_ALLOWED = 3
"""A ticket whose workers die this often ends as an empty group."""

type _Key = tuple[Split, int, int]


@dataclass(frozen=True)
class Batch:
    """A step's groups in the order of their tickets, and how many leases had to be redone."""

    groups: list[Group]
    redone: int


class WorkerStatus(NamedTuple):
    """The state that a worker reports when it asks for work."""

    loaded: Version | None
    """The version that it samples with."""
    known: Version | None
    """The version that it is fetching, or else has loaded."""
    free_slots: int
    is_evaluating: bool = False
    """Whether an episode of an evaluation may still ask it for a reply."""


class Assignment(NamedTuple):
    """The buffer's answer to a worker that asks for work."""

    tickets: list[Ticket]
    manifest: Manifest | None
    """A version that the worker should load."""


class ReplayBuffer:
    """The open tickets and finished groups of one incarnation.

    `samples` is the number of episodes in a ticket of each split.
    """

    def __init__(
        self, incarnation: int, max_lag: int, samples: Mapping[Split, int], workers: int = 1
    ) -> None:
        self.incarnation = incarnation
        self._workers = workers
        self._newest: Manifest | None = None
        self._evaluated: Manifest | None = None
        self._evaluators: set[str] = set()
        self._max_lag = max_lag
        self._samples = samples
        self._open: dict[_Key, Ticket] = {}
        self._queues: dict[Split, list[_Key]] = {"train": [], "eval": []}
        self._leased_to: dict[_Key, str] = {}
        self._failures: Counter[_Key] = Counter()
        self._sizes: Counter[tuple[Split, int]] = Counter()
        self._finished: dict[tuple[Split, int], list[Group]] = {}

    def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        """Announces a version, and opens the steps and evaluations that it makes playable.

        Only one evaluation may be open at a time.
        """
        self._newest = manifest
        if any(ticket.split == "eval" for ticket in tickets):
            self._evaluated = manifest
        self.add(tickets)

    def add(self, tickets: Sequence[Ticket]) -> None:
        """Opens tickets. A step that was taken may get more, and is then taken again for those."""
        for ticket in tickets:
            self._open[ticket.key] = ticket
            self._sizes[ticket.split, ticket.step] += 1
            heapq.heappush(self._queues[ticket.split], ticket.key)

    def lease(self, worker: str, status: WorkerStatus) -> Assignment:
        """Leases a worker tickets until its free slots are covered, or the last overfills them."""
        wanted = self._manifest_for(worker, status)
        if wanted is None:
            return Assignment([], None)
        tickets = []
        free_slots = status.free_slots
        for split, queue in self._queues.items():
            while queue and free_slots > 0:
                ticket = self._open[queue[0]]
                if not self._may_play(ticket, worker, status, wanted.version):
                    break
                heapq.heappop(queue)
                self._leased_to[ticket.key] = worker
                tickets.append(ticket)
                free_slots -= self._samples[split]
        is_new = wanted.version != status.known and self._may_load(worker, wanted.version)
        return Assignment(tickets, wanted if is_new else None)

    def submit(self, worker: str, incarnation: int, group: Group) -> bool:
        """Accepts a group, and returns true, only from the worker that holds its ticket."""
        if incarnation != self.incarnation or self._leased_to.get(group.ticket.key) != worker:
            return False
        del self._leased_to[group.ticket.key]
        self._finish(group)
        return True

    def release(self, worker: str) -> None:
        """Puts a dead worker's tickets back in the queue.

        A ticket that keeps failing may be what kills its workers, so it ends as an empty group.
        """
        self._evaluators.discard(worker)
        for key in self._held_by(worker):
            ticket = self._open[key]
            del self._leased_to[key]
            self._failures[key] += 1
            if self._failures[key] < FAILURES_ALLOWED:
                heapq.heappush(self._queues[ticket.split], key)
            else:
                self._finish(Group(ticket, ()))

    def is_complete(self, split: Split, step: int) -> bool:
        return 0 < self._sizes[split, step] == len(self._finished.get((split, step), ()))

    def take(self, split: Split, step: int) -> Batch:
        """Returns the groups of a complete step, and forgets them."""
        del self._sizes[split, step]
        if split == "eval":
            self._evaluated = None
            self._evaluators.clear()
        groups = sorted(self._finished.pop((split, step)), key=lambda group: group.ticket.index)
        failures = sum(self._failures.pop(group.ticket.key, 0) for group in groups)
        given_up = sum(not group.episodes for group in groups)
        return Batch(groups, redone=failures - given_up)

    def _manifest_for(self, worker: str, status: WorkerStatus) -> Manifest | None:
        """Decides whether a worker evaluates, and returns the version that it should have."""
        if not self._queues["eval"]:
            if not status.is_evaluating:
                self._evaluators.discard(worker)
        elif len(self._evaluators) < self._most_evaluators():
            self._evaluators.add(worker)
        return self._evaluated if worker in self._evaluators else self._newest

    def _most_evaluators(self) -> int:
        """Returns how many workers may evaluate: half, or all if training would wait anyway."""
        is_training = self._max_lag > 0 and any(split == "train" for split, _ in self._sizes)
        return max(1, self._workers // 2) if is_training else self._workers

    def _may_play(self, ticket: Ticket, worker: str, status: WorkerStatus, wanted: Version) -> bool:
        if status.loaded is None or status.loaded.incarnation != self.incarnation:
            return False
        if ticket.split == "eval":
            return worker in self._evaluators and status.loaded == status.known == wanted
        # A worker that takes over an evaluation goes back to an older version.
        oldest = min(status.loaded, status.known or wanted, wanted)
        return oldest.step >= ticket.step - self._max_lag

    def _may_load(self, worker: str, version: Version) -> bool:
        """Returns whether a version is new enough for all the tickets that the worker holds."""
        if self._newest and version == self._newest.version:
            return True
        steps = [step for _, step, _ in self._held_by(worker)]
        return all(version.step >= step - self._max_lag for step in steps)

    def _held_by(self, worker: str) -> list[_Key]:
        return [key for key, holder in self._leased_to.items() if holder == worker]

    def _finish(self, group: Group) -> None:
        ticket = self._open.pop(group.ticket.key)
        self._finished.setdefault((ticket.split, ticket.step), []).append(group)
