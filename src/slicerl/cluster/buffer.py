"""The replay buffer as an actor. Ray restarts it empty under one handle, so workers outlive it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
import ray
from ray.actor import ActorHandle, ActorMethod

from slicerl.cluster.calls import on_node, outcome
from slicerl.cluster.object_store import BUFFER_NAME, Relays
from slicerl.cluster.watchdog import START_SECONDS, FrozenError, Watched, watch
from slicerl.config import Config
from slicerl.errors import LostError, RunError
from slicerl.replay.buffer import Batch, WorkerStatus
from slicerl.replay.service import BufferService, Lease
from slicerl.types import Episode, Group, Manifest, Split, Ticket, Trace

# Part: How episodes pass through the buffer: pickled by their worker, opened by the learner alone.


def frames_of(episodes: Sequence[Episode]) -> list[bytes]:
    """Their pickle, in its own frames of about 64 KiB.

    Ray sends arguments of up to 100 KiB with the call. A larger one takes the slow way, through
    the object store.
    """
    frames: list[bytes] = []
    _Pickler(SimpleNamespace(write=frames.append)).dump(episodes)
    return frames


def enclosed(group: Group, frames: Sequence[bytes]) -> Group:
    parcel: Any = np.frombuffer(b"".join(frames), np.uint8)  # Ray copies bytes, but maps an array.
    return replace(group, episodes=(parcel,))


def opened(group: Group) -> Group:
    if not group.episodes:
        return group
    (parcel,) = group.episodes
    return replace(group, episodes=cloudpickle.loads(parcel))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        """NumPy's own way to pickle a trace's arrays takes longer than copying them."""
        if isinstance(value, Trace):
            arrays = value.tokens, value.sampled, value.logprobs, value.versions
            raw = [(array.tobytes(), array.dtype.char) for array in arrays]
            return _trace, (value.routing, *raw)
        return super().reducer_override(value)


def _trace(routing: tuple[np.ndarray, ...] | None, *arrays: tuple[bytes, str]) -> Trace:
    tokens, sampled, logprobs, versions = itertools.starmap(np.frombuffer, arrays)
    return Trace(tokens, sampled, logprobs, versions, routing)


_WHO = "the replay buffer"
_RETRY_SECONDS = 0.5


class LeaseRequest(NamedTuple):
    """Ray serialises each argument apart, so small ones travel together."""

    number: int
    worker: str
    status: WorkerStatus


class Label(NamedTuple):
    """Travels beside a group's sealed episodes."""

    worker: str
    incarnation: int
    group: Group


class Buffer(BufferService, Watched):
    """Adds what a network needs: a call may be repeated, or arrive after its sender is dead."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._last_number: dict[str, int] = {}
        self._last_lease: dict[str, Lease] = {}
        self._retired: set[str] = set()
        self._relays = Relays()

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        await super().publish(manifest, tickets)
        self._relays = Relays()  # Which frees the copies of the last version.

    async def sources(
        self, host: ActorHandle, originals: list[ray.ObjectRef]
    ) -> list[ray.ObjectRef]:
        return self._relays.sources(host, originals)

    async def lease_once(self, request: LeaseRequest) -> Lease:
        """The same number gets the same tickets, so a lost answer strands none."""
        worker = request.worker
        if worker in self._retired:
            return Lease([], None, None, self._revision)
        if request.number > self._last_number.get(worker, -1):
            lease = await self.lease(worker, request.status)
            self._last_number[worker] = request.number
            self._last_lease[worker] = lease
        return self._last_lease[worker]

    async def submit_sealed(self, label: Label, *frames: bytes) -> None:
        await self.submit(label.worker, label.incarnation, enclosed(label.group, frames))

    async def retire(self, workers: Sequence[str]) -> None:
        for worker in workers:
            self._retired.add(worker)
            self._last_lease.pop(worker, None)
            await self.release(worker)


async def _insist(method: ActorMethod, *args: object) -> Any:
    """Repeats a call until the buffer is back."""
    deadline = None
    while True:
        try:
            return await outcome(method.remote(*args), _WHO)
        except LostError as error:
            deadline = deadline or time.monotonic() + START_SECONDS
            if time.monotonic() > deadline:
                raise RunError(f"Ray did not restart the replay buffer: {error}.") from error
            await asyncio.sleep(_RETRY_SECONDS)


class WorkerEnd:
    """What a rollout worker calls."""

    def __init__(self, actor: ActorHandle) -> None:
        self._actor = actor
        self._numbers = itertools.count()

    async def lease(self, worker: str, status: WorkerStatus) -> Lease:
        request = LeaseRequest(next(self._numbers), worker, status)
        return await _insist(self._actor.lease_once, request)

    async def wait_for_news(self, revision: int) -> None:
        await _insist(self._actor.wait_for_news, revision)

    async def submit(self, worker: str, incarnation: int, group: Group) -> None:
        label = Label(worker, incarnation, replace(group, episodes=()))
        await _insist(self._actor.submit_sealed, label, *frames_of(group.episodes))


class DriverEnd:
    """Owns the actor. The learner calls it too, and takes a buffer that was away for lost."""

    def __init__(self, config: Config) -> None:
        self._cluster = config.cluster
        # Without the user's functions, which the buffer would have to import.
        needed = Config(
            sampling=config.sampling, eval=config.eval, replay=config.replay, cluster=config.cluster
        )
        self.actor = Buffer.spawn(
            needed,
            name=BUFFER_NAME,
            max_restarts=-1,
            enable_task_events=False,  # Each of its many tiny calls would go to the dashboard.
            **on_node(),  # The driver's node is not preempted.
        )
        self.check_learner: Callable[[], None] = lambda: None
        """Raises if the learner's hosts are lost, which it would miss while it waits for groups."""
        self._retired: list[str] = []
        self._frozen: FrozenError | None = None

    async def guard(self) -> NoReturn:
        """Turns a frozen buffer into a restarted one."""
        while True:
            try:
                await watch(self.actor, _WHO, self._cluster)
            except FrozenError as error:
                self._frozen = error
                ray.kill(self.actor, no_restart=False)
            except LostError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def retire(self, worker: str) -> None:
        """Deals a lost worker's tickets again, and deals it no more."""
        self._retired.append(worker)
        await _insist(self.actor.retire, [worker])

    async def reset(self, incarnation: int) -> None:
        await _insist(self.actor.reset, incarnation)
        await _insist(self.actor.retire, self._retired)
        self._frozen = None

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        call = self.actor.publish.remote(manifest, tickets)
        await self._wait(call, f"to publish version {manifest.version.step}")

    async def add(self, incarnation: int, tickets: Sequence[Ticket]) -> None:
        await self._wait(self.actor.add.remote(incarnation, tickets), "to deal more tickets")

    async def take(self, incarnation: int, split: Split, step: int) -> Batch | None:
        self.check_learner()
        call = self.actor.take.remote(incarnation, split, step)
        batch = await self._wait(call, f"for the {split} groups of step {step}")
        if batch is None:
            return None
        return replace(batch, groups=[opened(group) for group in batch.groups])

    async def _wait(self, call: ray.ObjectRef, purpose: str) -> Any:
        try:
            return await outcome(call, _WHO)
        except LostError as error:
            cause = self._frozen or f"{_WHO} died"
            raise LostError(f"{cause}, while the learner waited {purpose}") from error
