"""Writes to the run directory beside the learner, so that no step waits for storage."""

import asyncio
from collections import deque
from collections.abc import Callable

_MOST_WAITING = 4
"""How many jobs may wait. Each step that is not yet written holds its episodes in memory."""


class AsyncWriter:
    """Runs jobs in order, on a thread. None runs after a failed one, so no history has a hole."""

    def __init__(self) -> None:
        self._jobs: deque[asyncio.Task[object]] = deque()

    def add[*Arguments, Result](
        self, job: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Queues a job. Its result need not be awaited, since `check` raises any error."""
        before = self._jobs[-1] if self._jobs else None

        async def in_turn() -> Result:
            if before:
                await before
            return await asyncio.to_thread(job, *arguments)

        task = asyncio.create_task(in_turn())
        self._jobs.append(task)
        result = asyncio.shield(task)
        # This marks an error as seen, or asyncio would log it.
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        return result

    def check(self) -> None:
        """Raises the error of a job that has failed."""
        while self._jobs and self._jobs[0].done():
            self._jobs[0].result()
            self._jobs.popleft()

    async def keep_up(self) -> None:
        """Waits while too many jobs are queued, as when storage is slower than training."""
        await self._until_at_most(_MOST_WAITING)

    async def finish(self) -> None:
        """Waits until every job is done."""
        await self._until_at_most(0)

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    async def _until_at_most(self, count: int) -> None:
        self.check()
        while len(self._jobs) > count:
            await asyncio.wait([self._jobs[0]])
            self.check()
