"""The replay buffer as an async service, whose callers can wait for work or for groups."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slicerl.config import Config
from slicerl.errors import LostError
from slicerl.replay.buffer import Batch, ReplayBuffer, WorkerStatus
from slicerl.types import Group, Manifest, Split, Ticket

# Every call returns within this time, so a call that does not means that the buffer is frozen.
LONGEST_WAIT = 1.0


@dataclass(frozen=True)
class Lease:
    """The work that a worker is given, and the state of the buffer that gave it."""

    tickets: list[Ticket]
    manifest: Manifest | None
    """A version that the worker should load."""
    incarnation: int | None
    revision: int
    """Pass it to `wait_for_news`."""


class BufferService:
    """Holds the current incarnation's buffer. Debug mode calls it directly, and Ray as an actor."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._buffer: ReplayBuffer | None = None
        self._revision = 0
        self._work_changed = asyncio.Event()
        self._groups_changed = asyncio.Event()

    async def reset(self, incarnation: int) -> None:
        """Starts an empty buffer. All that was sampled for an earlier incarnation is dropped."""
        config = self._config
        samples: dict[Split, int] = {
            "train": config.sampling.group_size,
            "eval": config.eval.samples,
        }
        workers = config.cluster.rollout_workers
        self._buffer = ReplayBuffer(incarnation, config.replay.max_lag, samples, workers)
        self._announce()

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        self._buffer_of(manifest.version.incarnation).publish(manifest, tickets)
        self._announce()

    async def add(self, incarnation: int, tickets: Sequence[Ticket]) -> None:
        self._buffer_of(incarnation).add(tickets)
        self._announce()

    async def take(self, incarnation: int, split: Split, step: int) -> Batch | None:
        """Returns the step's groups, or None if they are not all there after a short wait."""
        complete = await _wait_until(
            self._groups_changed, lambda: self._buffer_of(incarnation).is_complete(split, step)
        )
        return self._buffer_of(incarnation).take(split, step) if complete else None

    async def lease(self, worker: str, status: WorkerStatus) -> Lease:
        if self._buffer is None:
            return Lease([], None, None, self._revision)
        assignment = self._buffer.lease(worker, status)
        return Lease(
            assignment.tickets, assignment.manifest, self._buffer.incarnation, self._revision
        )

    async def wait_for_news(self, revision: int) -> None:
        """Waits, briefly at most, until a lease may give more than it did at `revision`."""
        await _wait_until(self._work_changed, lambda: self._revision != revision)

    async def submit(self, worker: str, incarnation: int, group: Group) -> None:
        if self._buffer and self._buffer.submit(worker, incarnation, group):
            _wake(self._groups_changed)

    async def release(self, worker: str) -> None:
        if self._buffer:
            self._buffer.release(worker)
            self._announce()

    def _buffer_of(self, incarnation: int) -> ReplayBuffer:
        if self._buffer is None or self._buffer.incarnation != incarnation:
            raise LostError("The replay buffer was restarted, and what it held is gone.")
        return self._buffer

    def _announce(self) -> None:
        self._revision += 1
        _wake(self._work_changed)
        _wake(self._groups_changed)


def _wake(event: asyncio.Event) -> None:
    event.set()
    event.clear()


async def _wait_until(event: asyncio.Event, holds: Callable[[], bool]) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LONGEST_WAIT):
            while not holds():
                await event.wait()
    return holds()
