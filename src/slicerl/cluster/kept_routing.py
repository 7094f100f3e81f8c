"""Keeps the sampler's routing records on the learner's hosts, so that none passes through the head.

They are most of an episode's bytes, and only the chips that train on it need them. A rollout worker
sends each to one of the learner's hosts, and submits a `KeptRouting` in its place. Rows are laid
out near their records, and a host reads what it lacks from the others.

Losing a learner's host rolls the run back anyway, whereas losing a rollout worker must cost no
finished group. That is why the records do not stay with the worker.
"""

import asyncio
import threading
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from slicerl.cluster.calls import outcome
from slicerl.errors import LostError
from slicerl.learner.packing import RoutingSpan, alike_tokens, routing_between
from slicerl.types import Episode, Group, KeptRouting, Trace, Version

type Records = dict[str, tuple[np.ndarray, ...]]
"""Routing records, by their keys."""


class Keeper(NamedTuple):
    """One of the learner's hosts."""

    rank: int
    actor: ActorHandle


class RoutingStore:
    """One host's records. `lifetime` is `replay.max_lag` plus `replay.reuse_age`."""

    def __init__(self, rank: int, hosts: Sequence[ActorHandle], lifetime: int) -> None:
        self._rank = rank
        self._hosts = hosts
        self._lifetime = lifetime
        self._records: Records = {}
        self._keys: dict[Version, list[str]] = defaultdict(list)
        self._lock = threading.Lock()

    def keep(self, step: Version, records: Records) -> None:
        """Takes records for a step, and frees those that the learner must be done with.

        A ticket of step s is leased only once the steps before s - max_lag are trained.
        """
        oldest = step._replace(step=step.step - self._lifetime)
        # Copies, since the arguments of a call take up room in Ray's object store.
        parts = {id(part): part for record in records.values() for part in record}
        copies = {number: part.copy() for number, part in parts.items()}
        with self._lock:
            for done in [earlier for earlier in self._keys if earlier < oldest]:
                for key in self._keys.pop(done):
                    del self._records[key]
            self._keys[step] += records
            for key, record in records.items():
                self._records[key] = tuple(copies[id(part)] for part in record)

    def read_own(self, spans: Sequence[RoutingSpan]) -> list[np.ndarray]:
        """Returns spans of the records that this host keeps."""
        return [routing_between(self._records[kept.key], *tokens) for kept, *tokens in spans]

    def read(self, spans: Sequence[RoutingSpan]) -> list[np.ndarray]:
        """Returns spans of any host's records, with one call to each other host that has some."""
        wanted: dict[int, list[RoutingSpan]] = defaultdict(list)
        for span in spans:
            wanted[span.record.host].append(span)
        others = [rank for rank in wanted if rank != self._rank]
        calls = [self._hosts[rank].read_routing.remote(wanted[rank]) for rank in others]
        found = {self._rank: iter(self.read_own(wanted[self._rank]))}
        for rank, call in zip(others, calls, strict=True):
            try:
                found[rank] = iter(ray.get(call))
            except ray.exceptions.RayTaskError:
                raise
            except RayError as error:
                cause = f"host {rank} of the learner could not be asked for its routing records"
                raise LostError(f"{cause} ({type(error).__name__})") from None
        return [next(found[span.record.host]) for span in spans]


def has_routing(group: Group) -> bool:
    return any(trace.routing for episode in group.episodes for trace in episode.traces)


async def send_routing(group: Group, incarnation: int, keepers: Sequence[Keeper]) -> Group:
    """Sends each episode's records to its keeper, and returns the group with their places instead.

    If a keeper does not answer, the group keeps its records.
    """
    episodes, records = await asyncio.to_thread(_take_records, group.episodes, keepers)
    step = Version(incarnation, group.ticket.step)
    actors = dict(keepers)
    calls = [actors[rank].keep_routing.remote(step, some) for rank, some in records.items()]
    try:
        await asyncio.gather(*(outcome(call, "a host of the learner") for call in calls))
    except LostError:
        return group
    return replace(group, episodes=episodes)


def _take_records(
    episodes: Sequence[Episode], keepers: Sequence[Keeper]
) -> tuple[tuple[Episode, ...], dict[int, Records]]:
    """Returns the episodes with `KeptRouting`s, and the records for each host."""
    records: dict[int, Records] = defaultdict(dict)
    first: tuple[np.ndarray, ...] = ()

    def kept(trace: Trace, host: int) -> Trace:
        nonlocal first
        record = trace.routing
        if not isinstance(record, tuple) or not record:
            return trace
        first = first or record
        key = uuid.uuid4().hex
        records[host][key] = record
        _, layers, choices = record[0].shape
        alike = alike_tokens(first, record, int(trace.sampled.argmax()))
        shape = sum(map(len, record)), layers, choices
        return replace(trace, routing=KeptRouting(host, key, shape, alike))

    changed = []
    for episode in episodes:
        host = keepers[episode.sample].rank
        changed.append(replace(episode, traces=tuple(kept(one, host) for one in episode.traces)))
    return tuple(changed), records
