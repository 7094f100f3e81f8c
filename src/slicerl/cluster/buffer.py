"""The replay buffer as an actor. Ray restarts it empty under the same handle, so rollout workers outlive it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import ray

from slicerl.cluster import sealing
from slicerl.cluster.calls import on_node, outcome
from slicerl.cluster.watchdog import START_SECONDS, FrozenError, Watched, watch
from slicerl.config import Config
from slicerl.errors import LostError, RunError
from slicerl.replay.buffer import Batch
from slicerl.replay.service import BufferService, Lease
from slicerl.types import Group, Manifest, Split, Ticket, Version

_WHO = "the replay buffer"
_RETRY_SECONDS = 0.5


class Buffer(BufferService, Watched):
    """Adds what a network needs: a call may be repeated, or arrive after its sender is dead."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._last: dict[str, tuple[int, Lease]] = {}
        self._retired: set[str] = set()

    async def lease_once(self, request: tuple[Any, ...]) -> Lease:
        """The same number gets the same tickets, so none is stranded by an answer that was lost."""
        number, worker, *args = request
        if worker in self._retired:
            return Lease([], None, None, self._revision)
        if worker not in self._last or self._last[worker][0] < number:
            self._last[worker] = number, await self.lease(worker, *args)
        return self._last[worker][1]

    async def submit_sealed(self, label: tuple[str, int, Group], *frames: bytes) -> None:
        worker, incarnation, group = label
        await self.submit(worker, incarnation, sealing.enclosed(group, frames))

    async def retire(self, workers: Sequence[str]) -> None:
        for worker in workers:
            self._retired.add(worker)
            self._last.pop(worker, None)
            await self.release(worker)


async def _insist(actor: Any, method: str, *args: Any) -> Any:
    """Repeats a call until the buffer is back."""
    deadline = None
    while True:
        try:
            return await outcome(getattr(actor, method).remote(*args), _WHO)
        except LostError as error:
            deadline = deadline or time.monotonic() + START_SECONDS
            if time.monotonic() > deadline:
                raise RunError(f"Ray did not restart the replay buffer: {error}.") from error
            await asyncio.sleep(_RETRY_SECONDS)


class WorkerEnd:
    """What a rollout worker calls. Ray serialises each argument apart, so the small ones travel as a tuple."""

    def __init__(self, actor: Any) -> None:
        self._actor, self._numbers = actor, itertools.count()

    async def lease(
        self, worker: str, loaded: Version | None, known: Version | None, free_slots: int
    ) -> Lease:
        return await _insist(
            self._actor, "lease_once", (next(self._numbers), worker, loaded, known, free_slots)
        )

    async def wait_for_news(self, revision: int) -> None:
        await _insist(self._actor, "wait_for_news", revision)

    async def submit(self, worker: str, incarnation: int, group: Group) -> None:
        label = worker, incarnation, replace(group, episodes=())
        await _insist(self._actor, "submit_sealed", label, *sealing.frames_of(group.episodes))


class DriverEnd:
    """Owns the actor. It is also what the learner calls, to whom a buffer that was away is a loss."""

    def __init__(self, config: Config) -> None:
        self._cluster = config.cluster
        # Without the user's functions, which the buffer would have to import. On this node, which is not preempted.
        needed = Config(sampling=config.sampling, eval=config.eval, replay=config.replay)
        # Its calls are many and tiny, and would each be reported to Ray's dashboard.
        self.actor = Buffer.spawn(
            needed, name="slicerl/buffer", max_restarts=-1, enable_task_events=False, **on_node()
        )
        self.check_learner: Callable[[], None] = lambda: None
        """Raises if the learner's hosts are lost, which it would not notice while it waits for groups."""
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
        await _insist(self.actor, "retire", [worker])

    async def reset(self, incarnation: int) -> None:
        await _insist(self.actor, "reset", incarnation)
        await _insist(self.actor, "retire", self._retired)
        self._frozen = None

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        await self._call(
            f"to publish version {manifest.version.step}", "publish", manifest, tickets
        )

    async def take(self, incarnation: int, split: Split, step: int) -> Batch | None:
        self.check_learner()
        batch = await self._call(
            f"for the {split} groups of step {step}", "take", incarnation, split, step
        )
        return batch and replace(batch, groups=list(map(sealing.opened, batch.groups)))

    async def _call(self, purpose: str, method: str, *args: Any) -> Any:
        try:
            return await outcome(getattr(self.actor, method).remote(*args), _WHO)
        except LostError as error:
            cause = self._frozen or f"{_WHO} died"
            raise LostError(f"{cause}, while the learner waited {purpose}") from error
