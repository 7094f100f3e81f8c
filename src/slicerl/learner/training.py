"""The learner's two links to the rest of a run: the driver's state, and the replay buffer.

`Training` lasts for the whole run. A `Dispatcher` lasts for one incarnation of the learner.
"""

import asyncio
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from slicerl.algorithms.limits import rewarded_within_run
from slicerl.checkpoints.journal import Journal
from slicerl.errors import RunError
from slicerl.learner.client import LearnerClient
from slicerl.learner.reward_model import RewardModel
from slicerl.replay.buffer import Batch
from slicerl.replay.schedule import Schedule
from slicerl.replay.service import LONGEST_WAIT, BufferService
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Problem, Split, Ticket, Version
from slicerl.worker.job import Job


class StoppedError(RunError):
    """The run was asked to stop, and has saved its finished steps."""


@dataclass
class Training:
    """The state and callbacks that the driver keeps through every incarnation of the learner."""

    job: Job
    schedule: Callable[[Record | None], Schedule]
    """Makes the schedule of problems, from a checkpoint's state of it if there is one."""
    held_out: Sequence[Problem]
    journal: Journal
    on_step: Callable[[Record], None]
    on_evaluation: Callable[[Record], None]
    on_groups: Callable[[int, Sequence[Group]], None] = lambda step, groups: None
    should_stop: Callable[[Record], object] | None = None
    """The user's `on_step`, which ends the run by returning true."""
    stopped_at: int | None = None
    """The version after which `should_stop` was true."""
    stop: threading.Event = field(default_factory=threading.Event)
    unsaved: threading.Event = field(default_factory=threading.Event)
    """Set while the learner holds steps that no checkpoint has."""
    failures: list[Exception] = field(default_factory=list)
    """The errors of the run's other parts. The first ends the run, once the learner has saved."""

    @property
    def steps(self) -> int:
        """The number of steps after which the run ends, also when `should_stop` ends it early."""
        return self.stopped_at or self.job.config.steps

    async def beside(self, part: Awaitable[object]) -> None:
        """Runs another part of the run, and asks the learner to save and stop if that fails."""
        try:
            await part
            return
        except Exception as error:
            self.failures.append(error)
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            where = "".join(traceback.format_exception(error)).rstrip()
            self.failures.append(RunError(f"A CancelledError ended a rollout worker.\n{where}"))
        self.stop.set()


class Dispatcher:
    """Sends weights and tickets to the replay buffer, and takes finished groups from it.

    The incarnation begins at step `first`. `check` is called during every wait, and raises if other
    work in the background has failed.
    """

    def __init__(
        self,
        training: Training,
        schedule: Schedule,
        client: LearnerClient,
        buffer: BufferService,
        first: int,
        check: Callable[[], None],
        reward_model: RewardModel | None = None,
    ) -> None:
        self._reward_model = reward_model
        self.schedule = schedule
        self._training = training
        self._client = client
        self._buffer = buffer
        self._incarnation = training.journal.incarnation
        self._next_step = first
        self._check_others = check
        self._publishing: asyncio.Task[None] | None = None
        self._evaluated: Version | None = None
        """The version whose evaluation is still being sampled."""

    async def publish(self, version: int, evaluation: list[Ticket]) -> None:
        """Starts to publish the current weights, with the tickets that they make playable."""
        job = self._training.job
        if job.is_supervised and not (evaluation and job.has_sampler):
            return
        await self.published()
        tickets = evaluation if job.is_supervised else self._open_steps(version) + evaluation
        current = Version(self._incarnation, version)
        if evaluation:
            self._evaluated = current
        upload = await self._client.publish(current, self._evaluated)
        self._publishing = asyncio.create_task(self._announce(upload, tickets))

    async def published(self) -> None:
        """Waits until the buffer has the version that was last published."""
        if self._publishing:
            await self._publishing
            self._publishing = None

    async def take(self, split: Split, step: int) -> Batch:
        """Waits for all the groups of a step or of an evaluation, and returns them."""
        # This does not wait for `published`, so that training overlaps the upload.
        while True:
            self.check()
            if batch := await self._buffer.take(self._incarnation, split, step):
                if split == "eval":
                    self._evaluated = None
                groups = batch.groups
                if self._reward_model:
                    groups = await self._reward_model.rewarded(groups)
                groups = rewarded_within_run(groups, self.schedule.worst_rewards)
                return replace(batch, groups=groups)

    async def take_more(self, step: int, indices: range) -> Batch:
        """Opens more tickets for a step that was already taken, and waits for their groups."""
        await self._buffer.add(self._incarnation, self.schedule.tickets_at(step, indices))
        return await self.take("train", step)

    async def wait_for[Result](self, task: asyncio.Task[Result]) -> Result:
        """Returns a task's result, but raises as soon as the run fails or is stopped."""
        while not task.done():
            self.check()
            await asyncio.wait([task], timeout=LONGEST_WAIT)
        return task.result()

    def check(self) -> None:
        """Raises if the run was asked to stop, or if work in the background has failed."""
        if self._training.stop.is_set():
            raise StoppedError
        if self._publishing and self._publishing.done():
            self._publishing.result()
        self._check_others()

    def cancel(self) -> None:
        if self._publishing:
            self._publishing.cancel()

    def _open_steps(self, version: int) -> list[Ticket]:
        """Returns the tickets of the unopened steps that `version` is new enough to play."""
        end = min(version + self._training.job.config.replay.max_lag + 1, self._training.steps)
        tickets: list[Ticket] = []
        while self._next_step < end:
            tickets += self.schedule.tickets(self._next_step)
            self._next_step += 1
        return tickets

    async def _announce(self, upload: Awaitable[Manifest], tickets: Sequence[Ticket]) -> None:
        await self._buffer.publish(await upload, tickets)
