"""The replay buffer with waiting added. Debug mode calls it directly; under Ray it is an actor."""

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
    tickets: list[Ticket]
    manifest: Manifest | None
    """A version that the worker should load."""
    incarnation: int | None
    revision: int
    """Pass it to `wait_for_news`."""


class BufferService:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._buffer: ReplayBuffer | None = None
        self._revision = 0
        self._news = asyncio.Event()
        self._progress = asyncio.Event()

    async def reset(self, incarnation: int) -> None:
        """Starts empty. Whatever was sampled from the weights of an earlier incarnation is void."""
        config = self._config
        samples: dict[Split, int] = {
            "train": config.sampling.group_size,
            "eval": config.eval.samples,
        }
        workers = config.cluster.rollout_workers
        self._buffer = ReplayBuffer(incarnation, config.replay.max_lag, samples, workers)
        self._announce()

    async def publish(self, manifest: Manifest, tickets: Sequence[Ticket]) -> None:
        self._of(manifest.version.incarnation).publish(manifest, tickets)
        self._announce()

    async def add(self, incarnation: int, tickets: Sequence[Ticket]) -> None:
        self._of(incarnation).add(tickets)
        self._announce()

    async def take(self, incarnation: int, split: Split, step: int) -> Batch | None:
        """The step's groups, or None if they are not all there after a short wait."""
        complete = await _until(
            self._progress, lambda: self._of(incarnation).is_complete(split, step)
        )
        return self._of(incarnation).take(split, step) if complete else None

    async def lease(self, worker: str, status: WorkerStatus) -> Lease:
        if self._buffer is None:
            return Lease([], None, None, self._revision)
        deal = self._buffer.lease(worker, status)
        return Lease(deal.tickets, deal.manifest, self._buffer.incarnation, self._revision)

    async def wait_for_news(self, revision: int) -> None:
        """Returns when a lease could give more than the one at `revision`, or after a while."""
        await _until(self._news, lambda: self._revision != revision)

    async def submit(self, worker: str, incarnation: int, group: Group) -> None:
        if self._buffer and self._buffer.submit(worker, incarnation, group):
            _wake(self._progress)

    async def release(self, worker: str) -> None:
        if self._buffer:
            self._buffer.release(worker)
            self._announce()

    def _of(self, incarnation: int) -> ReplayBuffer:
        if self._buffer is None or self._buffer.incarnation != incarnation:
            raise LostError("The replay buffer was restarted, and what it held is gone.")
        return self._buffer

    def _announce(self) -> None:
        self._revision += 1
        _wake(self._news)
        _wake(self._progress)


def _wake(event: asyncio.Event) -> None:
    event.set()
    event.clear()


async def _until(event: asyncio.Event, holds: Callable[[], bool]) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LONGEST_WAIT):
            while not holds():
                await event.wait()
    return holds()
