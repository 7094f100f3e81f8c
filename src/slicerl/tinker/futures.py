"""The work that requests start: its results, which clients poll for, and its order."""

import asyncio
import collections
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from typing import Any

from slicerl.errors import InputError

KEPT_SECONDS = 600
"""How long a result stays after its work has ended. The SDK retries for half of that."""
GAP_SECONDS = 10.0
"""How long a request waits for an earlier one that has not arrived."""


class Futures[Result]:
    """The requests' tasks, by ids that follow from the requests, so that a retry finds its own."""

    def __init__(self) -> None:
        self._tasks: dict[str, tuple[bytes, asyncio.Task[Result]]] = {}

    def start(
        self, request_id: str, body: bytes, work: Callable[[], Coroutine[Any, Any, Result]]
    ) -> None:
        """Starts `work`, unless this request has done so before."""
        digest = hashlib.sha256(body).digest()
        if request_id not in self._tasks:
            task = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._forget_later(request_id))
            self._tasks[request_id] = digest, task
        elif self._tasks[request_id][0] != digest:
            raise InputError(
                f"Another request already has the id {request_id}.",
                "Give each request a seq_id of its own. A retry must be the same in every byte.",
            )

    def find(self, request_id: str) -> asyncio.Task[Result] | None:
        return self._tasks[request_id][1] if request_id in self._tasks else None

    async def close(self) -> None:
        """Cancels all that has not ended."""
        tasks = [task for _, task in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _forget_later(self, request_id: str) -> None:
        asyncio.get_running_loop().call_later(KEPT_SECONDS, self._tasks.pop, request_id)


class RequestOrder:
    """Lets a training client's requests run one at a time by their `seq_id`, which begins at 1."""

    def __init__(self) -> None:
        self._next = 1
        self._arrived: set[int] = set()
        self._changed = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def turn(self, seq_id: int) -> AsyncIterator[None]:
        """Waits until all earlier requests have ended. One that fails has had its turn too."""
        if seq_id < self._next:
            raise InputError(
                f"The turn of request {seq_id} has passed, so it is not applied now.",
                "Count seq_id up from 1, and send requests in that order.",
            )
        self._arrived.add(seq_id)
        try:
            await self._wait_for(seq_id)
            yield
        finally:
            self._arrived.remove(seq_id)
            self._next = seq_id + 1
            async with self._changed:
                self._changed.notify_all()

    async def _wait_for(self, seq_id: int) -> None:
        async with self._changed:
            while seq_id != self._next:
                try:
                    async with asyncio.timeout(GAP_SECONDS if self._is_stuck(seq_id) else None):
                        await self._changed.wait()
                except TimeoutError:
                    if self._is_stuck(seq_id):
                        raise InputError(
                            f"Request {self._next} never arrived, so request {seq_id} was not "
                            "applied.",
                            "See why the earlier call failed, and then make both calls again.",
                        ) from None

    def _is_stuck(self, seq_id: int) -> bool:
        return self._next < seq_id == min(self._arrived)


class Turns:
    """Lets work with equal keys run together, while work with other keys waits.

    Keys take turns in the order in which they came, and all that waits with a key starts with it.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._running = 0
        self._waiting: collections.Counter[Hashable] = collections.Counter()
        self._changed = asyncio.Condition()

    @contextlib.asynccontextmanager
    async def turn(self, key: Hashable) -> AsyncIterator[None]:
        def may_start() -> bool:
            return next(iter(self._waiting)) == key and (self._key == key or not self._running)

        async with self._changed:
            self._waiting[key] += 1
            try:
                await self._changed.wait_for(may_start)
            finally:
                self._waiting[key] -= 1
                if not self._waiting[key]:
                    del self._waiting[key]
                    self._changed.notify_all()
            self._key = key
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                async with self._changed:
                    self._changed.notify_all()
