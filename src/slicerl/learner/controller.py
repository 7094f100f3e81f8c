"""The controller of the learner's slice: it takes each step's groups, trains, publishes, saves."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable

from slicerl.errors import LostError
from slicerl.learner.client import LearnerClient, LearnerHost
from slicerl.learner.saving import Saver
from slicerl.learner.scribe import Scribe
from slicerl.learner.training import StoppedError, Training
from slicerl.learner.update import learn, measure_mismatch
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import evaluation_record, step_metrics
from slicerl.replay.buffer import Batch
from slicerl.replay.reuse import ReusePool
from slicerl.replay.service import BufferService
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Split, Ticket, Version
from slicerl.worker.gang import Gang

log = logging.getLogger(__name__)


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
        self._evaluation: asyncio.Task[None] | None = None
        self._being_evaluated: set[int] = set()
        self._scribe = Scribe()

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
            self._saver.cancel()
            self._scribe.cancel()
            for task in self._publishing, self._evaluation:
                if task:
                    task.cancel()

    async def _train(self) -> None:
        await self._publish()
        while self._version < self._config.steps:
            if self._config.replay.max_lag == 0:  # Then a stop cannot cut an evaluation off.
                await self._finish_evaluation()
            await self._step()
        await self._finish_evaluation()
        await self._published()
        await self._saver.finish()
        await self._scribe.finish()

    async def _wind_up(self, error: Exception) -> None:
        """Saves what can be saved, and leaves no write under way."""
        if self._evaluation:
            self._evaluation.cancel()
        # After a loss the run rolls back, unless it is ending anyway.
        if self._training.stop.is_set() or not isinstance(error, LostError):
            await self._saver.save_before(error)
        await asyncio.gather(self._saver.finish(), return_exceptions=True)
        await asyncio.gather(self._scribe.finish(), return_exceptions=True)
        for version in self._being_evaluated:
            if version < self._journal.saved_step:
                log.warning("The evaluation after %d steps is cut off, and not repeated.", version)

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
        self._saver = Saver(
            self._config,
            self._journal,
            self._scribe,
            self._client,
            self._schedule,
            self._training.unsaved,
            self._first,
        )
        self._clock = time.monotonic()

    async def _profile(self, step: int | None) -> None:
        if self._config.profile_steps:
            await self._client.profile(self._job.profile_folder(step, "learner"))

    async def _step(self) -> None:
        await self._profile(self._version)
        mismatch_limit = self._mismatch_limit()
        metrics, groups = await self._take_and_learn(mismatch_limit)
        try:
            for lesson in self._schedule.observe(metrics["step"], groups):
                log.info("Step %d opened the lesson %s.", metrics["step"], lesson)
            await self._saver.finish_step(metrics, groups)
            _warn_of_failures(metrics, groups)
            self._alarms.watch(metrics, groups, mismatch_limit)
            await self._profile(None)
            earlier_evaluation = self._evaluation
            await self._publish()
            if self._saver.is_due:
                began = time.monotonic()
                await self._saver.begin_save(earlier_evaluation)
                metrics["checkpoint_wait_seconds"] = time.monotonic() - began
        finally:
            self._scribe.add(self._journal.write_step, metrics, groups)
            self._training.on_step(metrics)
        await self._scribe.keep_up()

    async def _take_and_learn(self, mismatch_limit: float) -> tuple[Record, list[Group]]:
        step = self._version
        asked = time.monotonic()
        batch = await self._take("train", step)
        arrived = time.monotonic()
        self._saver.begin_step()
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
            "checkpoint_wait_seconds": 0.0,
            "tokens_per_second": metrics["sampled_tokens"] / (now - self._clock),
            "time": time.time(),
            "incarnation": self._journal.incarnation,
        }
        self._clock = now
        self._version = step + 1
        return metrics, batch.groups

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

    async def _take(self, split: Split, step: int) -> Batch:
        # A batch that is ready is trained on while the last version is still on its way out.
        while not self._training.stop.is_set():
            self._check_background()
            if batch := await self._buffer.take(self._journal.incarnation, split, step):
                return batch
        raise StoppedError

    def _check_background(self) -> None:
        for task in self._publishing, self._evaluation:
            if task and task.done():
                task.result()
        self._saver.check()
        self._scribe.check()

    async def _publish(self) -> None:
        """Hands out the current weights, with the tickets that they make playable."""
        await self._published()
        if evaluation := self._evaluation_tickets():
            await self._finish_evaluation()
        tickets = self._open_steps() + evaluation
        upload = await self._client.publish(Version(self._journal.incarnation, self._version))
        self._publishing = asyncio.create_task(self._announce(upload, tickets))
        if evaluation:
            self._being_evaluated.add(self._version)
            self._evaluation = asyncio.create_task(self._evaluate(self._version))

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

    async def _evaluate(self, version: int) -> None:
        began = time.monotonic()
        batch = await self._take("eval", version)
        record = evaluation_record(version, batch.groups, self._config)
        record |= {"seconds": time.monotonic() - began, "time": time.time()}
        self._scribe.add(self._journal.write_evaluation, record)
        self._being_evaluated.remove(version)
        self._training.on_evaluation(record | {"incarnation": self._journal.incarnation})

    async def _finish_evaluation(self) -> None:
        if self._evaluation:
            began = time.monotonic()
            await self._evaluation
            self._clock += time.monotonic() - began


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
