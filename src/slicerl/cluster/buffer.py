"""The replay buffer as a Ray actor, and the clients through which the others call it.

If the actor dies, Ray restarts it empty under the same handle. Rollout workers retry their calls
and go on, while the learner rolls back to its last checkpoint.

The actor never unpickles episodes. A worker serializes them, and only the learner reads them.
On slices their routing records do not come here at all: see `kept_routing`.
"""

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
from slicerl.cluster.kept_routing import Keeper, has_routing, send_routing
from slicerl.cluster.object_store import BUFFER_NAME, Relays
from slicerl.cluster.watchdog import START_SECONDS, FrozenError, Watched, watch
from slicerl.config import Config
from slicerl.errors import LostError, RunError
from slicerl.replay.buffer import Batch, WorkerStatus
from slicerl.replay.service import BufferService, Lease
from slicerl.types import Episode, Group, Manifest, Routing, Split, Ticket, Trace

_WHO = "the replay buffer"
_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.005
"""How long a small group waits for others whose last replies came in the same dispatch."""
_LONG_TRACE = 1024
"""On slices, a worker compresses a trace of this many tokens for the transcripts."""


class LeaseRequest(NamedTuple):
    """The arguments of a lease, as one value, since Ray serializes each argument apart."""

    number: int
    worker: str
    status: WorkerStatus


class GroupHeader(NamedTuple):
    """What the buffer needs to know of a submission. Its `group` has no episodes."""

    worker: str
    incarnation: int
    group: Group
    frames: int
    """How many of the call's frames hold its episodes."""


class BufferActor(BufferService, Watched):
    """A `BufferService` that is safe against repeated calls, and late ones of dead workers."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._last_number: dict[str, int] = {}
        self._last_lease: dict[str, Lease] = {}
        self._retired: set[str] = set()
        self._relays = Relays()
        self._learner_hosts: Sequence[ActorHandle] = ()

    async def set_learner_hosts(self, hosts: Sequence[ActorHandle]) -> None:
        self._learner_hosts = hosts

    async def keepers(self, index: int) -> list[Keeper]:
        """Returns the host that is to keep the routing of each of a ticket's episodes, if any.

        A step's episodes are spread evenly, and a group stays together as far as that allows.
        """
        hosts, sampling = self._learner_hosts, self._config.sampling
        first = index % sampling.prompts_per_step * sampling.group_size
        episodes = sampling.prompts_per_step * sampling.group_size
        ranks = [(first + one) * len(hosts) // episodes for one in range(sampling.group_size)]
        return [Keeper(rank, hosts[rank]) for rank in ranks] if hosts else []

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        await super().publish(manifest, tickets)
        await self.forget_relays()

    async def forget_relays(self) -> None:
        """Frees the hosts' copies of the last version."""
        self._relays = Relays()

    async def sources(
        self, host: ActorHandle, originals: list[ray.ObjectRef]
    ) -> list[ray.ObjectRef]:
        """Tells a host where to fetch a shard of the weights. See `object_store`."""
        return self._relays.sources(host, originals)

    async def lease_once(self, request: LeaseRequest) -> Lease:
        """Leases tickets. A repeated request gets the same ones, so a lost reply loses none."""
        worker = request.worker
        if worker in self._retired:
            return Lease([], None, None, self._revision)
        if request.number > self._last_number.get(worker, -1):
            lease = await self.lease(worker, request.status)
            self._last_number[worker] = request.number
            self._last_lease[worker] = lease
        return self._last_lease[worker]

    async def submit_serialized(self, headers: list[GroupHeader], *frames: bytes) -> None:
        for worker, incarnation, group, count in headers:
            await self.submit(worker, incarnation, attach_episodes(group, frames[:count]))
            frames = frames[count:]

    async def retire(self, workers: Sequence[str]) -> None:
        """Takes back these workers' tickets, and leases them no more."""
        for worker in workers:
            self._retired.add(worker)
            self._last_lease.pop(worker, None)
            await self.release(worker)


class WorkerBufferClient:
    """A rollout worker's client of the buffer. Its calls wait out a restart of the actor."""

    def __init__(self, actor: ActorHandle, *, learner_has_slices: bool = False) -> None:
        self._actor = actor
        self._learner_has_slices = learner_has_slices
        self._numbers = itertools.count()
        self._unsent: list[tuple[GroupHeader, bytes]] = []
        self._sending = asyncio.Lock()

    async def lease(self, worker: str, status: WorkerStatus) -> Lease:
        request = LeaseRequest(next(self._numbers), worker, status)
        return await _call_with_retries(self._actor.lease_once, request)

    async def wait_for_news(self, revision: int) -> None:
        await _call_with_retries(self._actor.wait_for_news, revision)

    async def submit(self, worker: str, incarnation: int, group: Group) -> None:
        """Small groups that end together share one call, which costs more than they do."""
        if self._learner_has_slices:
            group = await asyncio.to_thread(_with_traces, group, _compressed_if_long)
        if has_routing(group):
            group = await self._part_with_routing(group, incarnation)
        frames = serialize_episodes(group.episodes)
        header = GroupHeader(worker, incarnation, replace(group, episodes=()), len(frames))
        if len(frames) > 1:
            return await _call_with_retries(self._actor.submit_serialized, [header], *frames)
        self._unsent.append((header, frames[0]))
        async with self._sending:
            if self._unsent:
                await asyncio.sleep(_GATHER_SECONDS)
                headers, frames = map(list, zip(*self._unsent, strict=True))
                self._unsent = []
                await _call_with_retries(self._actor.submit_serialized, headers, *frames)

    async def _part_with_routing(self, group: Group, incarnation: int) -> Group:
        if group.ticket.split == "eval":
            return _with_traces(group, lambda trace: replace(trace, routing=None))
        if not self._learner_has_slices:
            return group
        keepers = await _call_with_retries(self._actor.keepers, group.ticket.index)
        return await send_routing(group, incarnation, keepers) if keepers else group


class DriverBufferClient:
    """The driver's client of the buffer, which also starts and guards the actor.

    The learner's calls raise LostError if the actor has died, since its groups are then lost.
    """

    def __init__(self, config: Config) -> None:
        self._cluster = config.cluster
        # This leaves out the user's functions, which the buffer would have to import.
        needed = Config(
            sampling=config.sampling, eval=config.eval, replay=config.replay, cluster=config.cluster
        )
        self.actor = BufferActor.spawn(
            needed,
            name=BUFFER_NAME,
            max_restarts=-1,
            **on_node(),  # The driver's node is not preempted.
        )
        self.check_learner: Callable[[], None] = lambda: None
        """Raises if the learner's hosts are lost. Waiting for groups, it would not notice."""
        self.learner_hosts: Sequence[ActorHandle] = ()
        """The hosts that keep routing records, from the next incarnation on."""
        self._retired: list[str] = []
        self._frozen: FrozenError | None = None

    async def guard(self) -> NoReturn:
        """Watches the actor for ever, and restarts it if it freezes."""
        while True:
            try:
                await watch(self.actor, _WHO, self._cluster)
            except FrozenError as error:
                self._frozen = error
                ray.kill(self.actor, no_restart=False)
            except LostError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def retire(self, worker: str) -> None:
        """Offers a lost worker's tickets to the others, and leases it no more."""
        self._retired.append(worker)
        await _call_with_retries(self.actor.retire, [worker])

    async def reset(self, incarnation: int) -> None:
        if self.learner_hosts:
            await _call_with_retries(self.actor.set_learner_hosts, self.learner_hosts)
        await _call_with_retries(self.actor.reset, incarnation)
        await _call_with_retries(self.actor.retire, self._retired)
        self._frozen = None

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        call = self.actor.publish.remote(manifest, tickets)
        await self._wait(call, f"to publish version {manifest.version.step}")

    def forget_relays(self) -> None:
        """Stands for `publish` where the buffer has no tickets. A restart does as much."""
        self.actor.forget_relays.remote()

    async def add(self, incarnation: int, tickets: Sequence[Ticket]) -> None:
        await self._wait(self.actor.add.remote(incarnation, tickets), "to deal more tickets")

    async def take(self, incarnation: int, split: Split, step: int) -> Batch | None:
        self.check_learner()
        call = self.actor.take.remote(incarnation, split, step)
        batch = await self._wait(call, f"for the {split} groups of step {step}")
        if batch is None:
            return None
        return replace(batch, groups=[deserialize_group(group) for group in batch.groups])

    async def _wait(self, call: ray.ObjectRef, purpose: str) -> Any:
        try:
            return await outcome(call, _WHO)
        except LostError as error:
            cause = self._frozen or f"{_WHO} died"
            raise LostError(f"{cause}, while the learner waited {purpose}") from error


async def _call_with_retries(method: ActorMethod, *args: object) -> Any:
    """Calls the actor, and repeats the call until a restarted actor answers."""
    deadline = None
    while True:
        try:
            return await outcome(method.remote(*args), _WHO)
        except LostError as error:
            deadline = deadline or time.monotonic() + START_SECONDS
            if time.monotonic() > deadline:
                raise RunError(f"Ray did not restart the replay buffer: {error}.") from error
            await asyncio.sleep(_RETRY_SECONDS)


def _with_traces(group: Group, change: Callable[[Trace], Trace]) -> Group:
    episodes = (replace(one, traces=tuple(map(change, one.traces))) for one in group.episodes)
    return replace(group, episodes=tuple(episodes))


def _compressed_if_long(trace: Trace) -> Trace:
    # Only after a worker's handshake, since the buckets' clients read variables on import.
    from slicerl.rundir.history import with_compressed_arrays

    return with_compressed_arrays(trace) if len(trace.tokens) >= _LONG_TRACE else trace


def serialize_episodes(episodes: Sequence[Episode]) -> list[bytes]:
    """Pickles episodes, and returns the pickle's frames of about 64 KiB each.

    Ray sends an argument of up to 100 KiB with the call itself. A larger one would take the slow
    way, through the object store.
    """
    frames: list[bytes] = []
    _EpisodePickler(SimpleNamespace(write=frames.append)).dump(episodes)
    return frames


def attach_episodes(group: Group, frames: Sequence[bytes]) -> Group:
    """Returns the group with the pickled episodes, as one array, in place of its own."""
    pickled: Any = np.frombuffer(b"".join(frames), np.uint8)  # Ray copies bytes, but maps an array.
    return replace(group, episodes=(pickled,))


def deserialize_group(group: Group) -> Group:
    """Undoes `attach_episodes`. A group that was given up has nothing to unpickle."""
    if not group.episodes:
        return group
    (pickled,) = group.episodes
    return replace(group, episodes=cloudpickle.loads(pickled))


class _EpisodePickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        """Pickles a trace's arrays as raw bytes. NumPy's own way takes longer than the copy."""
        if isinstance(value, Trace):
            arrays = value.tokens, value.sampled, value.logprobs, value.versions
            raw = [(array.tobytes(), array.dtype.char) for array in arrays]
            return _rebuild_trace, (value.routing, value.compressed, *raw)
        return super().reducer_override(value)


def _rebuild_trace(
    routing: Routing | None, compressed: bytes | None, *arrays: tuple[bytes, str]
) -> Trace:
    tokens, sampled, logprobs, versions = itertools.starmap(np.frombuffer, arrays)
    return Trace(tokens, sampled, logprobs, versions, routing, compressed)
