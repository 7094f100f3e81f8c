"""The controller of the learner's slice: it takes each step's groups, trains, publishes, saves."""

import asyncio
import logging
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from slicerl.errors import LostError, RunError
from slicerl.learner.client import LearnerClient, LearnerHost
from slicerl.learner.saving import Saver
from slicerl.learner.update import learn, measure_mismatch
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import evaluation_record, step_metrics
from slicerl.replay.buffer import Batch
from slicerl.replay.reuse import ReusePool
from slicerl.replay.schedule import Schedule
from slicerl.replay.service import BufferService
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Problem, Split, Ticket, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

log = logging.getLogger(__name__)


class StoppedError(RunError):
    """The run was asked to stop, and has saved what it had."""


@dataclass(frozen=True)
class Training:
    """What the driver keeps for the whole run, through every incarnation of the learner."""

    job: Job
    schedule: Callable[[Record | None], Schedule]
    """Makes the schedule, from a checkpoint's record of it if there is one."""
    held_out: Sequence[Problem]
    journal: Journal
    on_step: Callable[[Record], None]
    on_evaluation: Callable[[Record], None]
    stop: threading.Event = field(default_factory=threading.Event)
    unsaved: threading.Event = field(default_factory=threading.Event)
    """Set while the learner holds steps that no checkpoint has."""
    failures: list[Exception] = field(default_factory=list)
    """Of the parts beside the learner. The first ends the run, once the learner has saved."""

    async def beside(self, part: Awaitable[object]) -> None:
        """Runs another part of the run. If it fails, the learner is asked to save and stop."""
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


class Learner:
    """One incarnation."""

    def __init__(self, training: Training, gang: Gang[LearnerHost], buffer: BufferService) -> None:
        self._training = training
        self._gang = gang
        self._buffer = buffer
        self._job = training.job
        self._config = training.job.config
        self._journal = training.journal
        self._pool = ReusePool(self._config)
        self._publishing: asyncio.Task[None] | None = None
        self._evaluating = False

    async def run(self, cause: str | None = None) -> None:
        """Trains from the newest checkpoint to the end. `cause` ended the incarnation before."""
        await self._begin(cause)
        try:
            await self._publish()
            while self._version < self._config.steps:
                await self._finish_evaluation()
                await self._profile(self._version)
                await self._step()
                await self._profile(None)
                await self._publish()
                if self._saver.is_due:
                    await self._saver.save()
                    self._training.unsaved.clear()
            await self._finish_evaluation()
            await self._published()
        except Exception as error:
            # After a loss the run rolls back, unless it is ending anyway.
            if self._training.stop.is_set() or not isinstance(error, LostError):
                await self._saver.save_before(error)
            raise
        finally:
            self._training.unsaved.clear()
            if self._publishing:
                self._publishing.cancel()

    async def _begin(self, cause: str | None) -> None:
        checkpoint = await asyncio.to_thread(self._journal.begin, cause)
        self._first = checkpoint.step if checkpoint else 0
        self._version = self._opened = self._first
        stored_schedule = checkpoint.state["schedule"] if checkpoint else None
        self._schedule = self._training.schedule(stored_schedule)
        history = await asyncio.to_thread(self._journal.history)
        evaluations = await asyncio.to_thread(history.evaluations)
        self._evaluated = {record["version"] for record in evaluations}
        if checkpoint:
            log.info("Resuming from the checkpoint at step %d.", checkpoint.step)
        await self._buffer.reset(self._journal.incarnation)
        self._client = await LearnerClient.start(self._gang, checkpoint)
        steps = await asyncio.to_thread(history.steps)
        self._alarms = Alarms(self._config, self._client.facts.is_exact, steps)
        self._saver = Saver(self._config, self._journal, self._client, self._schedule, self._first)
        self._clock = time.monotonic()

    async def _profile(self, step: int | None) -> None:
        if self._config.profile_steps:
            await self._client.profile(self._job.profile_folder(step, "learner"))

    async def _step(self) -> None:
        step = self._version
        asked = time.monotonic()
        batch = await self._take("train")
        arrived = time.monotonic()
        self._training.unsaved.set()
        mismatch_limit = self._mismatch_limit()
        learned = await self._learn(batch.groups, mismatch_limit)
        now = time.monotonic()

        metrics = {"step": step, **step_metrics(step, batch.groups), **learned}
        idle_seconds = sum(group.idle_seconds for group in batch.groups)
        metrics |= {
            "redone_groups": batch.redone,
            "step_seconds": now - self._clock,
            "learner_wait_seconds": arrived - asked,
            "rollout_wait_seconds": idle_seconds / self._config.cluster.rollout_workers,
            "train_seconds": now - arrived,
            "tokens_per_second": metrics["sampled_tokens"] / (now - self._clock),
            "time": time.time(),
            "incarnation": self._journal.incarnation,
        }
        self._clock = now
        self._version = step + 1
        await asyncio.to_thread(self._journal.write_step, metrics, batch.groups)
        for lesson in self._schedule.observe(step, batch.groups):
            log.info("Step %d opened the lesson %s.", step, lesson)
        await self._saver.finish_step(metrics, batch.groups)
        _warn_of_failures(metrics, batch.groups)
        self._training.on_step(metrics)
        self._alarms.watch(metrics, batch.groups, mismatch_limit)

    def _mismatch_limit(self) -> float:
        """There is one only if every token comes from these very weights, with no older cache."""
        replay = self._config.replay
        is_on_policy = self._version == self._first or not (replay.max_lag or replay.reuse_age)
        return self._alarms.mismatch_limit if is_on_policy else math.inf

    async def _learn(self, groups: list[Group], mismatch_limit: float) -> Record:
        step = self._version
        groups, reuse = self._pool.refill(step, groups)
        metrics = await learn(self._client, self._job, step, groups, mismatch_limit)
        # With nothing to learn from, the first step still compares sampler and learner.
        if not metrics["trained_tokens"] and step == self._first and mismatch_limit < math.inf:
            metrics |= await measure_mismatch(self._client, step, groups)
        return metrics | reuse

    async def _take(self, split: Split) -> Batch:
        # A batch that is ready is trained on while the last version is still on its way out.
        while not self._training.stop.is_set():
            if self._publishing and self._publishing.done():
                await self._published()
            if batch := await self._buffer.take(self._journal.incarnation, split, self._version):
                return batch
        raise StoppedError

    async def _publish(self) -> None:
        """Hands out the current weights, with the tickets that they make playable."""
        await self._published()
        evaluation = self._evaluation_tickets()
        self._evaluating = bool(evaluation)
        tickets = self._open_steps() + evaluation
        upload = await self._client.publish(Version(self._journal.incarnation, self._version))
        self._publishing = asyncio.create_task(self._announce(upload, tickets))

    def _open_steps(self) -> list[Ticket]:
        end = min(self._version + self._config.replay.max_lag + 1, self._config.steps)
        tickets: list[Ticket] = []
        while self._opened < end:
            tickets += self._schedule.tickets(self._opened)
            self._opened += 1
        return tickets

    def _evaluation_tickets(self) -> list[Ticket]:
        version = self._version
        every = self._config.eval.every
        is_due = version in (0, self._config.steps) or (every and version % every == 0)
        if not is_due or version in self._evaluated:
            return []
        problems = enumerate(self._training.held_out)
        return [Ticket("eval", version, index, problem) for index, problem in problems]

    async def _announce(self, upload: Awaitable[Manifest], tickets: list[Ticket]) -> None:
        await self._buffer.publish(await upload, tickets)

    async def _published(self) -> None:
        if self._publishing:
            await self._publishing
            self._publishing = None

    async def _finish_evaluation(self) -> None:
        """No newer version exists until this returns, so every token comes from the one."""
        if not self._evaluating:
            return
        began = time.monotonic()
        batch = await self._take("eval")
        record = evaluation_record(self._version, batch.groups, self._config)
        record |= {"seconds": time.monotonic() - began, "time": time.time()}
        self._clock += record["seconds"]
        await asyncio.to_thread(self._journal.write_evaluation, record)
        self._training.on_evaluation(record)


def _warn_of_failures(metrics: Record, groups: list[Group]) -> None:
    step = metrics["step"]
    errors = []
    for group in groups:
        errors += [episode.error for episode in group.episodes if episode.error]
        if not group.episodes:
            problem = group.ticket.problem.id
            log.warning("Step %d: gave up on %s, whose workers kept dying.", step, problem)
    if errors:
        message = "Step %d: %d episodes could not be graded. The first: %s"
        log.warning(message, step, len(errors), errors[0])
    if not math.isfinite(metrics["grad_norm"]):
        message = "Step %d: the gradient is not finite, so the weights were left as they were."
        log.warning(message, step)
