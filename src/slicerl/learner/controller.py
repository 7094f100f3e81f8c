"""The controller of the learner's slice: it takes each step's groups, trains on them, publishes and saves."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slicerl.algorithms import advantages as algorithm
from slicerl.algorithms.advantages import Example
from slicerl.errors import AlarmError, RunError
from slicerl.learner.packing import pack
from slicerl.learner.sizes import LearnerSizes
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import evaluation_record, step_metrics
from slicerl.replay.buffer import Batch
from slicerl.replay.reuse import ReusePool
from slicerl.replay.schedule import Schedule
from slicerl.replay.service import BufferService
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Problem, Split, Ticket, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

_NOTHING_TRAINED = {
    "loss": 0.0,
    "grad_norm": 0.0,
    "updated": False,
    "trained_tokens": 0,
    "clipped": 0.0,
    "mismatch_kl": 0.0,
    "mismatch_by_lag": {},
}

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


class Learner:
    """One incarnation."""

    def __init__(self, training: Training, gang: Gang, buffer: BufferService) -> None:
        self._training, self._gang, self._buffer = training, gang, buffer
        self._job, self._config, self._journal = training.job, training.job.config, training.journal
        self._pool = ReusePool(self._config)
        self._publishing: asyncio.Task[None] | None = None
        self._evaluating = False

    async def run(self, cause: str | None = None) -> None:
        """Trains from the newest checkpoint to the last step. `cause` is why the incarnation before this ended."""
        checkpoint = await asyncio.to_thread(self._journal.begin, cause)
        self._first = self._version = self._saved = self._opened = (
            checkpoint.step if checkpoint else 0
        )
        self._schedule = self._training.schedule(
            checkpoint.state["schedule"] if checkpoint else None
        )
        history = await asyncio.to_thread(self._journal.history)
        self._evaluated = {
            record["version"] for record in await asyncio.to_thread(history.evaluations)
        }
        if checkpoint:
            log.info("Resuming from the checkpoint at step %d.", checkpoint.step)
        await self._buffer.reset(self._journal.incarnation)
        await self._gang.call("restore", checkpoint)
        self._sizes: LearnerSizes = (await self._gang.call("sizes"))[0]
        is_exact = (await self._gang.call("is_exact"))[0]
        self._alarms = Alarms(self._config, is_exact, await asyncio.to_thread(history.steps))
        self._saved_at = self._clock = time.monotonic()
        try:
            await self._publish()
            while self._version < self._config.steps:
                await self._finish_evaluation()
                await self._profile(self._version)
                await self._step()
                await self._profile(None)
                await self._publish()
                if self._is_save_due():
                    await self._save()
            await self._finish_evaluation()
            await self._published()
        except (StoppedError, AlarmError):
            await self._save()
            raise
        finally:
            self._training.unsaved.clear()
            if self._publishing:
                self._publishing.cancel()

    async def _profile(self, step: int | None) -> None:
        if self._config.profile_steps:
            await self._gang.call("profile", self._job.profile_folder(step, "learner"))

    async def _step(self) -> None:
        step, asked = self._version, time.monotonic()
        batch = await self._take("train")
        arrived = time.monotonic()
        self._training.unsaved.set()
        # Only then is every token sure to come from these very weights, with no older cache behind it.
        is_on_policy = step == self._first or not (
            self._config.replay.max_lag or self._config.replay.reuse_age
        )
        mismatch_limit = self._alarms.mismatch_limit if is_on_policy else math.inf
        figures = await self._train(batch.groups, mismatch_limit)
        now = time.monotonic()
        metrics = {
            "step": step,
            **step_metrics(step, batch.groups),
            **figures,
            "redone_groups": batch.redone,
        }
        metrics |= {
            "step_seconds": now - self._clock,
            "learner_wait_seconds": arrived - asked,
            "rollout_wait_seconds": sum(g.idle_seconds for g in batch.groups)
            / self._config.cluster.rollout_workers,
            "train_seconds": now - arrived,
            "tokens_per_second": metrics["sampled_tokens"] / (now - self._clock),
            "time": time.time(),
            "incarnation": self._journal.incarnation,
        }
        self._clock, self._version = now, step + 1
        await asyncio.to_thread(self._journal.write_step, metrics, batch.groups)
        for lesson in self._schedule.observe(step, batch.groups):
            log.info("Step %d opened the lesson %s.", step, lesson)
        self._report_failures(metrics, batch.groups)
        self._training.on_step(metrics)
        self._alarms.watch(metrics, batch.groups, mismatch_limit)

    async def _train(self, groups: list[Group], mismatch_limit: float) -> Record:
        config, job = self._config.learner, self._job
        groups, reuse = self._pool.refill(self._version, groups)
        counted = algorithm.weigh(
            groups, config, job.max_turns * self._config.sampling.max_new_tokens
        )
        examples = algorithm.with_gradient(counted, config)
        rate = algorithm.learning_rate(config, self._version, self._config.steps)
        figures = _NOTHING_TRAINED | reuse | ({} if config.optimizer else {"learning_rate": rate})
        figures["signal"] = any(example.advantage for group in counted for example in group)
        if examples:
            return figures | await self._pass(examples, rate, mismatch_limit)
        # With nothing to learn from, the first step still compares sampler and learner.
        probe = [
            [Example(e, 0.0, 0.0) for e in group.episodes if e.sampled_tokens] for group in groups
        ]
        if self._version == self._first and mismatch_limit < math.inf and any(probe):
            measured = await self._pass([next(filter(None, probe))], None, mismatch_limit)
            figures |= {name: measured[name] for name in ("mismatch_kl", "mismatch_by_lag")}
        return figures

    async def _pass(
        self, examples: list[list[Example]], rate: float | None, mismatch_limit: float
    ) -> Record:
        batches = await asyncio.to_thread(
            pack, examples, self._version, self._sizes.mesh.rows, self._sizes.lengths
        )
        return (await self._gang.call("train", batches, rate, mismatch_limit))[0]

    def _report_failures(self, metrics: Record, groups: list[Group]) -> None:
        step = metrics["step"]
        errors = [episode.error for group in groups for episode in group.episodes if episode.error]
        if errors:
            log.warning(
                "Step %d: %d episodes could not be graded. The first: %s",
                step,
                len(errors),
                errors[0],
            )
        for group in groups:
            if not group.episodes:
                log.warning(
                    "Step %d: gave up on %s, whose workers kept dying.",
                    step,
                    group.ticket.problem.id,
                )
        if not math.isfinite(metrics["grad_norm"]):
            log.warning(
                "Step %d: the gradient is not finite, so the weights were left as they were.", step
            )

    async def _take(self, split: Split) -> Batch:
        # A batch that is ready already is trained on while the last version is still on its way out.
        while not self._training.stop.is_set():
            if self._publishing and self._publishing.done():
                await self._published()
            if batch := await self._buffer.take(self._journal.incarnation, split, self._version):
                return batch
        raise StoppedError

    async def _publish(self) -> None:
        """Hands out the current weights, with the tickets that they make playable."""
        await self._published()
        version, config = self._version, self._config
        last = min(version + config.replay.max_lag, config.steps - 1)
        tickets = [
            ticket
            for step in range(self._opened, last + 1)
            for ticket in self._schedule.tickets(step)
        ]
        self._opened = max(self._opened, last + 1)
        is_due = version in (0, config.steps) or (
            config.eval.every and version % config.eval.every == 0
        )
        problems = self._training.held_out if is_due and version not in self._evaluated else ()
        tickets += [
            Ticket("eval", version, index, problem) for index, problem in enumerate(problems)
        ]
        self._evaluating = bool(problems)

        async def upload() -> None:
            chunks = tuple(chunk for host in await self._gang.call("upload") for chunk in host)
            await self._buffer.publish(
                Manifest(Version(self._journal.incarnation, version), chunks), tickets
            )

        await self._gang.call("snapshot")
        self._publishing = asyncio.create_task(upload())
        await asyncio.sleep(
            0
        )  # The upload must be on its way before a `train` that will wait for it.

    async def _published(self) -> None:
        if self._publishing:
            await self._publishing
            self._publishing = None

    async def _finish_evaluation(self) -> None:
        """No newer version exists until this returns, so every evaluated token comes from the one version."""
        if not self._evaluating:
            return
        began = time.monotonic()
        record = evaluation_record(self._version, (await self._take("eval")).groups)
        record |= {"seconds": time.monotonic() - began, "time": time.time()}
        self._clock += record["seconds"]
        await asyncio.to_thread(self._journal.write_evaluation, record)
        self._training.on_evaluation(record)

    def _is_save_due(self) -> bool:
        config = self._config
        is_old = (
            config.checkpoint_minutes
            and time.monotonic() - self._saved_at >= 60 * config.checkpoint_minutes
        )
        return (
            bool(is_old)
            or self._version % config.checkpoint_every == 0
            or self._version == config.steps
        )

    async def _save(self) -> None:
        if self._saved == self._version:
            return
        folder = self._journal.checkpoint_folder(self._version)
        files = tuple(name for host in await self._gang.call("save", folder) for name in host)
        checkpoint = Checkpoint(folder, self._version, files, {"schedule": self._schedule.state()})
        await asyncio.to_thread(self._journal.commit, checkpoint)
        self._saved, self._saved_at = self._version, time.monotonic()
        self._training.unsaved.clear()
