"""The controller of the learner's slice: it takes each step's groups, trains, publishes, saves."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable

from slicerl.checkpoints.saver import Saver
from slicerl.errors import LostError
from slicerl.learner.client import LearnerClient, LearnerHost, TeacherClient
from slicerl.learner.dispatcher import Dispatcher
from slicerl.learner.evaluations import Evaluations
from slicerl.learner.recipes import FromDemonstrations, FromRewards, FromTeacher, Prepared, Recipe
from slicerl.learner.training import StoppedError as StoppedError
from slicerl.learner.training import Training
from slicerl.learner.update import learn, measure_mismatch
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import step_metrics
from slicerl.replay.service import BufferService
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.records import Record, as_stored
from slicerl.types import Group
from slicerl.worker.gang import Gang, InTurn

log = logging.getLogger(__name__)


class Learner:
    """One incarnation. `teacher` is the gang of a teacher that has a slice of its own."""

    def __init__(
        self,
        training: Training,
        gang: Gang[LearnerHost],
        buffer: BufferService,
        teacher: Gang[LearnerHost] | None = None,
    ) -> None:
        if training.job.teacher and teacher is None:
            # An evaluation asks the teacher while training goes on.
            teacher = gang = InTurn(gang, beside=(LearnerHost.upload, LearnerHost.save))
        self._training = training
        self._gang = gang
        self._teacher = teacher
        self._buffer = buffer
        self._job = training.job
        self._config = training.job.config
        self._journal = training.journal
        self._writer = AsyncWriter()

    async def run(self, cause: str | None = None) -> None:
        """Trains from the newest checkpoint to the end. `cause` ended the incarnation before."""
        await self._begin(cause)
        try:
            await self._train()
        except Exception as error:
            await self._wind_up(error)
            raise
        finally:
            self._training.unsaved.clear()
            for part in (
                self._saver,
                self._writer,
                self._dispatcher,
                self._evaluations,
                self._recipe,
            ):
                part.cancel()

    async def _train(self) -> None:
        await self._publish()
        if self._saver.is_due_at_start:
            await self._saver.begin_save(None)
        while self._version < self._training.steps:
            if self._is_synchronous:  # Then a stop cannot cut an evaluation off.
                await self._finish_evaluation()
            await self._tell_user(await self._step())
        if self._training.stopped_at:
            await self._end_early()
        await self._finish_evaluation()
        await self._dispatcher.published()
        await self._saver.finish()
        await self._writer.finish()

    async def _wind_up(self, error: Exception) -> None:
        """Saves what can be saved, and leaves no write under way."""
        self._evaluations.cancel()
        self._recipe.cancel()
        # After a loss the run rolls back, unless it is ending anyway.
        if self._training.stop.is_set() or not isinstance(error, LostError):
            await self._saver.save_before(error)
        await asyncio.gather(self._saver.finish(), return_exceptions=True)
        await asyncio.gather(self._writer.finish(), return_exceptions=True)
        version = self._evaluations.unfinished
        if version is not None and version < self._journal.saved_step:
            log.warning("The evaluation after %d steps is cut off, and not repeated.", version)

    async def _begin(self, cause: str | None) -> None:
        training = self._training
        checkpoint = await asyncio.to_thread(self._journal.begin, cause)
        self._version = self._first = checkpoint.step if checkpoint else 0
        self._schedule = training.schedule(checkpoint.state["schedule"] if checkpoint else None)
        history = await asyncio.to_thread(self._journal.history)
        evaluated = {record["version"] for record in await asyncio.to_thread(history.evaluations)}
        if checkpoint:
            log.info("Resuming from the checkpoint at step %d.", checkpoint.step)
        await self._buffer.reset(self._journal.incarnation)
        self._client = await LearnerClient.start(self._gang, checkpoint)
        steps = await asyncio.to_thread(history.steps)
        self._alarms = Alarms(self._config, self._client.facts.is_exact, steps)
        self._saver = Saver(
            self._config,
            self._journal,
            self._writer,
            self._client,
            self._schedule,
            training.unsaved,
            self._first,
        )
        self._dispatcher = Dispatcher(
            training, self._schedule, self._client, self._buffer, self._first, self._check
        )
        self._recipe = self._choose_recipe()
        self._evaluations = Evaluations(
            training, self._dispatcher, self._recipe, self._writer, evaluated
        )
        self._clock = time.monotonic()

    def _choose_recipe(self) -> Recipe:
        if self._job.is_supervised:
            return FromDemonstrations(self._job, self._dispatcher, self._client)
        if self._teacher:
            return FromTeacher(self._job, self._dispatcher, TeacherClient(self._teacher))
        return FromRewards(self._job, self._dispatcher)

    @property
    def _is_synchronous(self) -> bool:
        return self._config.replay.max_lag == 0 or not self._job.has_sampler

    async def _profile(self, step: int | None) -> None:
        if self._config.profile_steps:
            await self._client.profile(self._job.profile_folder(step, "learner"))

    async def _step(self) -> Record:
        await self._profile(self._version)
        mismatch_limit = self._mismatch_limit()
        metrics, groups = await self._take_and_learn(mismatch_limit)
        try:
            for lesson in self._schedule.observe(metrics["step"], groups):
                log.info("Step %d opened the lesson %s.", metrics["step"], lesson)
            metrics["epoch"] = self._schedule.epoch
            await self._saver.finish_step(metrics, groups)
            _warn_of_failures(metrics, groups)
            self._alarms.watch(metrics, groups, mismatch_limit)
            await self._profile(None)
            earlier_evaluation = self._evaluations.task
            await self._publish()
            if self._saver.is_due:
                began = time.monotonic()
                await self._saver.begin_save(earlier_evaluation)
                metrics["checkpoint_wait_seconds"] = time.monotonic() - began
        finally:
            self._writer.add(self._journal.write_step, metrics, groups)
            self._training.on_step(metrics)
            self._training.on_groups(metrics["step"], groups)
        await self._writer.keep_up()
        return metrics

    async def _take_and_learn(self, mismatch_limit: float) -> tuple[Record, list[Group]]:
        step = self._version
        asked = time.monotonic()
        batch = await self._recipe.take(step)
        arrived = time.monotonic()
        self._saver.begin_step()
        prepared = await self._recipe.prepare(step, batch.groups)
        learned = await self._learn(prepared, mismatch_limit)
        now = time.monotonic()

        groups = prepared.groups
        metrics = {"step": step, **step_metrics(step, groups), **learned, **prepared.metrics}
        idle_seconds = sum(group.idle_seconds for group in groups)
        tokens = metrics["tokens" if self._job.is_supervised else "sampled_tokens"]
        metrics |= {
            "redone_groups": batch.redone,
            "step_seconds": now - self._clock,
            "learner_wait_seconds": arrived - asked,
            "rollout_wait_seconds": idle_seconds / self._config.cluster.rollout_workers,
            "train_seconds": now - arrived,
            "checkpoint_wait_seconds": 0.0,
            "tokens_per_second": tokens / (now - self._clock),
            "time": time.time(),
            "incarnation": self._journal.incarnation,
        }
        self._clock = now
        self._version = step + 1
        return metrics, groups

    def _mismatch_limit(self) -> float:
        """There is one only if every token comes from these very weights, with no older cache."""
        replay = self._config.replay
        is_on_policy = self._version == self._first or not (replay.max_lag or replay.reuse_age)
        return self._alarms.mismatch_limit if is_on_policy else math.inf

    async def _learn(self, prepared: Prepared, mismatch_limit: float) -> Record:
        step = self._version
        metrics = await learn(self._client, self._job, step, prepared.minibatches, mismatch_limit)
        # With nothing to learn from, the first step still compares sampler and learner.
        if not metrics["trained_tokens"] and step == self._first and mismatch_limit < math.inf:
            metrics |= await measure_mismatch(self._client, step, prepared.groups)
        return metrics

    def _check(self) -> None:
        self._evaluations.check()
        self._saver.check()
        self._writer.check()

    async def _publish(self) -> None:
        await self._dispatcher.published()
        if tickets := self._evaluations.tickets(self._version):
            await self._finish_evaluation()
        await self._dispatcher.publish(self._version, tickets)
        if tickets:
            await self._off_the_clock(self._evaluations.begin(tickets))

    async def _finish_evaluation(self) -> None:
        await self._off_the_clock(self._evaluations.finish())

    async def _off_the_clock(self, work: Awaitable[None]) -> None:
        began = time.monotonic()
        await work
        self._clock += time.monotonic() - began

    async def _tell_user(self, metrics: Record) -> None:
        """Where training waits for this version's evaluation anyway, the step comes with it."""
        training = self._training
        if training.should_stop is None:
            return
        if self._is_synchronous or self._version == training.steps:
            await self._finish_evaluation()
        told = as_stored(metrics | self._evaluations.news())
        if await asyncio.to_thread(training.should_stop, told) and self._version < training.steps:
            training.stopped_at = self._version

    async def _end_early(self) -> None:
        """Evaluates and saves these weights, as if they were the last."""
        log.info("on_step ended the run after %d steps.", self._version)
        earlier_evaluation = self._evaluations.task
        if self._evaluations.tickets(self._version):
            await self._publish()
        await self._saver.begin_save(earlier_evaluation)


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
    if math.isfinite(metrics["grad_norm"]):
        return
    if metrics["updated"]:
        log.warning("Step %d: a gradient is not finite, so its later updates were not made.", step)
    else:
        message = "Step %d: the gradient is not finite, so the weights were left as they were."
        log.warning(message, step)
