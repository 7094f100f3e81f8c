"""The learner's end of the buffer: weights and tickets go out, and groups come back."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from slicerl.learner.client import LearnerClient
from slicerl.learner.training import StoppedError, Training
from slicerl.replay.buffer import Batch
from slicerl.replay.schedule import Schedule
from slicerl.replay.service import LONGEST_WAIT, BufferService
from slicerl.types import Manifest, Split, Ticket, Version


class Dispatcher:
    """For one incarnation, which begins at step `first`.

    `check` raises if other work in the background has failed. It is called during every wait.
    """

    def __init__(
        self,
        training: Training,
        schedule: Schedule,
        client: LearnerClient,
        buffer: BufferService,
        first: int,
        check: Callable[[], None],
    ) -> None:
        self.schedule = schedule
        self._training = training
        self._client = client
        self._buffer = buffer
        self._incarnation = training.journal.incarnation
        self._opened = first
        self._check_others = check
        self._publishing: asyncio.Task[None] | None = None

    async def publish(self, version: int, evaluation: list[Ticket]) -> None:
        """Starts to hand out the current weights, with the tickets that they make playable."""
        job = self._training.job
        if job.is_supervised and not (evaluation and job.has_sampler):
            return
        await self.published()
        tickets = evaluation if job.is_supervised else self._open_steps(version) + evaluation
        upload = await self._client.publish(Version(self._incarnation, version))
        self._publishing = asyncio.create_task(self._announce(upload, tickets))

    async def published(self) -> None:
        if self._publishing:
            await self._publishing
            self._publishing = None

    async def take(self, split: Split, step: int) -> Batch:
        # A batch that is ready is trained on while the last version is still on its way out.
        while True:
            self.check()
            if batch := await self._buffer.take(self._incarnation, split, step):
                return batch

    async def take_more(self, step: int, indices: range) -> Batch:
        """Has further problems played for a step that was taken."""
        await self._buffer.add(self._incarnation, self.schedule.tickets_at(step, indices))
        return await self.take("train", step)

    async def wait_for[Result](self, task: asyncio.Task[Result]) -> Result:
        while not task.done():
            self.check()
            await asyncio.wait([task], timeout=LONGEST_WAIT)
        return task.result()

    def check(self) -> None:
        """Raises if the run cannot go on, or is not to."""
        if self._training.stop.is_set():
            raise StoppedError
        if self._publishing and self._publishing.done():
            self._publishing.result()
        self._check_others()

    def cancel(self) -> None:
        if self._publishing:
            self._publishing.cancel()

    def _open_steps(self, version: int) -> list[Ticket]:
        end = min(version + self._training.job.config.replay.max_lag + 1, self._training.steps)
        tickets: list[Ticket] = []
        while self._opened < end:
            tickets += self.schedule.tickets(self._opened)
            self._opened += 1
        return tickets

    async def _announce(self, upload: Awaitable[Manifest], tickets: Sequence[Ticket]) -> None:
        await self._buffer.publish(await upload, tickets)
