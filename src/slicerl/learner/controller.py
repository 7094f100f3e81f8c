"""The learner's training loop: take a step's groups, update the weights, publish and save them.

It runs in the driver and loads no JAX. A recipe turns groups into datums, and a `LearnerClient` has
the slice's hosts compute with them.
"""

import asyncio
import dataclasses
import itertools
import logging
import math
import statistics
import time
from collections.abc import Awaitable, Sequence

import numpy as np

from slicerl.algorithms.datums import episode_datums
from slicerl.algorithms.presets import Clipping
from slicerl.checkpoints.saver import Saver
from slicerl.config import Config
from slicerl.errors import LostError
from slicerl.learner.client import (
    LearnerClient,
    LearnerHost,
    PassMetrics,
    TeacherClient,
    begin_incarnation,
    step_rate,
)
from slicerl.learner.dpo import DpoRecipe
from slicerl.learner.evaluations import Evaluations
from slicerl.learner.packing import require_routing
from slicerl.learner.passes import summed, warn_if_not_finite
from slicerl.learner.recipes import (
    DistillationRecipe,
    PreparedStep,
    Recipe,
    RlRecipe,
    SupervisedRecipe,
)
from slicerl.learner.reward_model import RewardModel
from slicerl.learner.training import Dispatcher, Training
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import step_metrics
from slicerl.replay.service import BufferService
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.records import Record, as_stored
from slicerl.types import Datum, Group
from slicerl.worker.gang import Gang, SharedGang
from slicerl.worker.job import Job

log = logging.getLogger(__name__)


class Learner:
    """One incarnation of the training loop.

    `teacher` is the gang of a teacher or a reward model, if that has a slice of its own.
    """

    def __init__(
        self,
        training: Training,
        gang: Gang[LearnerHost],
        buffer: BufferService,
        teacher: Gang[LearnerHost] | None = None,
    ) -> None:
        if training.job.teacher and teacher is None:
            # The teacher shares the learner's hosts, and evaluations call it during training.
            overlapping = LearnerHost.upload, LearnerHost.save, LearnerHost.check_files
            teacher = gang = SharedGang(gang, overlapping)
        self._training = training
        self._gang = gang
        self._teacher = teacher
        self._buffer = buffer
        self._job = training.job
        self._config = training.job.config
        self._journal = training.journal
        self._writer = AsyncWriter()

    async def run(self, cause: str | None = None) -> None:
        """Trains from the newest checkpoint to the end. `cause` says what ended the last try."""
        await self._begin(cause)
        try:
            await self._train()
        except Exception as error:
            await self._save_after_failure(error)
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
        await self._make_up_baseline()
        await self._publish()
        if self._saver.is_due_at_start:
            await self._saver.begin_save(None)
        while self._version < self._training.steps:
            if self._is_synchronous:
                await self._finish_evaluation()
            await self._call_on_step(await self._step())
        if self._training.stopped_at:
            await self._end_early()
        await self._finish_evaluation()
        await self._dispatcher.published()
        await self._saver.finish_writing()

    async def _save_after_failure(self, error: Exception) -> None:
        """Saves the finished steps if it can, and waits for every write that is under way."""
        self._evaluations.cancel()
        self._recipe.cancel()
        # After a host is lost the run rolls back, so it saves only if it is ending anyway.
        if self._training.stop.is_set() or not isinstance(error, LostError):
            await self._saver.save_before(error)
        await self._saver.finish_what_can_be()
        version = self._evaluations.unfinished
        if version and version < self._journal.saved_step:
            message = "The evaluation after %d steps is cut off. A resume makes one after %d."
            log.warning(message, version, self._journal.saved_step)

    async def _begin(self, cause: str | None) -> None:
        """Restores the newest checkpoint, empties the buffer and makes this incarnation's parts."""
        training = self._training
        checkpoint = await begin_incarnation(self._journal, self._gang, self._config, cause)
        self._checkpoint = checkpoint
        self._version = self._first_step = checkpoint.step if checkpoint else 0
        self._first_published = self._version
        self._schedule = training.schedule(checkpoint.state["schedule"] if checkpoint else None)
        history = await asyncio.to_thread(self._journal.history)
        evaluations = await asyncio.to_thread(history.evaluations)
        evaluated = {record["version"] for record in evaluations if not record.get("alarm")}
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
            self._first_step,
        )
        reward_model = None
        if self._teacher and self._config.env.reward_model:
            reward_model = RewardModel(self._job, TeacherClient(self._teacher))
        self._dispatcher = Dispatcher(
            training,
            self._schedule,
            self._client,
            self._buffer,
            self._first_step,
            self._check_background,
            reward_model,
        )
        self._recipe = self._choose_recipe()
        self._evaluations = Evaluations(
            training, self._dispatcher, self._recipe, self._writer, evaluated
        )
        self._step_began = time.monotonic()

    async def _make_up_baseline(self) -> None:
        """Evaluates the run's first weights, if steps were saved before that evaluation ended."""
        tickets = self._evaluations.tickets(0) if self._first_step else []
        if not tickets:
            return
        log.info("The evaluation before training is missing, so it comes first.")
        self._first_published = 0
        await self._gang.call(LearnerHost.restore, None)
        await self._dispatcher.publish(0, tickets)
        await self._evaluations.begin(tickets)
        await self._evaluations.finish()
        await self._dispatcher.published()
        await self._gang.call(LearnerHost.restore, self._checkpoint)
        self._step_began = time.monotonic()

    def _choose_recipe(self) -> Recipe:
        algorithm = self._config.learner.algorithm
        if algorithm == "dpo":
            return DpoRecipe(self._job, self._dispatcher, self._client)
        if self._job.is_supervised:
            return SupervisedRecipe(self._job, self._dispatcher, self._client)
        if self._teacher and algorithm == "distill":
            return DistillationRecipe(self._job, self._dispatcher, TeacherClient(self._teacher))
        return RlRecipe(self._job, self._dispatcher)

    @property
    def _is_synchronous(self) -> bool:
        return self._config.replay.max_lag == 0 or not self._job.has_sampler

    async def _profile(self, step: int | None) -> None:
        if self._config.profile_steps:
            await self._client.profile(self._job.profile_folder(step, "learner"))

    async def _step(self) -> Record:
        """Trains one step, publishes and saves its weights, and returns its metrics."""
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
            "step_seconds": now - self._step_began,
            "learner_wait_seconds": arrived - asked,
            "rollout_wait_seconds": idle_seconds / self._config.cluster.rollout_workers,
            "train_seconds": now - arrived,
            "checkpoint_wait_seconds": 0.0,
            "tokens_per_second": tokens / (now - self._step_began),
            "time": time.time(),
            "incarnation": self._journal.incarnation,
        }
        self._step_began = now
        self._version = step + 1
        return metrics, groups

    def _mismatch_limit(self) -> float:
        """Returns the most that the sampler's and the learner's log-probs may differ by.

        There is a limit only if the current weights sampled every token, with no older cache.
        """
        replay = self._config.replay
        is_first = self._version == self._first_published
        is_on_policy = is_first or not (replay.max_lag or replay.reuse_age)
        return self._alarms.mismatch_limit if is_on_policy else math.inf

    async def _learn(self, prepared: PreparedStep, mismatch_limit: float) -> Record:
        step = self._version
        metrics = await learn(
            self._client, self._job, step, prepared.minibatches, mismatch_limit, self._recipe
        )
        # With nothing to learn from, the first step still compares sampler and learner.
        if not metrics["trained_tokens"] and step == self._first_step and mismatch_limit < math.inf:
            metrics |= await _measure_mismatch(self._client, step, prepared.groups)
        return metrics

    def _check_background(self) -> None:
        self._evaluations.check()
        self._saver.check()
        self._writer.check()

    async def _publish(self) -> None:
        """Publishes the current version, and begins its evaluation if one is due."""
        await self._dispatcher.published()
        if tickets := self._evaluations.tickets(self._version):
            await self._finish_evaluation()
        await self._dispatcher.publish(self._version, tickets)
        if tickets:
            await self._outside_step_time(self._evaluations.begin(tickets))

    async def _finish_evaluation(self) -> None:
        await self._outside_step_time(self._evaluations.finish())

    async def _outside_step_time(self, work: Awaitable[None]) -> None:
        """Awaits work whose time is not to count in `step_seconds`."""
        began = time.monotonic()
        await work
        self._step_began += time.monotonic() - began

    async def _call_on_step(self, metrics: Record) -> None:
        """Gives a step's metrics to the user's `on_step`, which may end the run.

        They include this version's evaluation wherever training would wait for that anyway.
        """
        training = self._training
        if training.should_stop is None:
            return
        if self._is_synchronous or self._version == training.steps:
            await self._finish_evaluation()
        reported = as_stored(metrics | self._evaluations.take_new_metrics())
        if (
            await asyncio.to_thread(training.should_stop, reported)
            and self._version < training.steps
        ):
            training.stopped_at = self._version

    async def _end_early(self) -> None:
        """Evaluates and saves the current weights as the run's last."""
        log.info("on_step ended the run after %d steps.", self._version)
        earlier_evaluation = self._evaluations.task
        if self._evaluations.tickets(self._version):
            await self._publish()
        await self._saver.begin_save(earlier_evaluation)


async def learn(
    learner: LearnerClient,
    job: Job,
    step: int,
    minibatches: Sequence[list[Datum]],
    mismatch_limit: float,
    recipe: Recipe | None = None,
) -> Record:
    """Makes a step's updates and returns their metrics.

    Each minibatch that has datums makes one update, `updates_per_step` times over. If sampler and
    learner differ by more than `mismatch_limit`, the weights stay as they are.
    """
    minibatches = [datums for datums in minibatches if datums]
    every_datum = itertools.chain.from_iterable(minibatches)
    metrics: Record = {"signal": any(datum.advantages.any() for datum in every_datum)}
    rate = await step_rate(learner, job, step)
    if rate is None:
        rate = 0.0  # An optax optimiser has its own rate, and ignores this one.
    else:
        metrics["learning_rate"] = rate
    if not minibatches:
        return summed([]) | metrics | {"updated": False, "mismatch_by_lag": {}}

    if job.architecture.experts and job.config.learner.replay_routing and not job.is_supervised:
        require_routing(itertools.chain.from_iterable(minibatches))
    passes = [await learner.forward_backward(minibatches[0])]
    if passes[0].mismatch_kl > mismatch_limit:
        await learner.zero_grad()
        return _summary(passes, job) | metrics | {"updated": False}

    later = await _later_updates(learner, minibatches, job.config)
    metrics["updated"] = is_finite = await learner.optim_step(rate)
    for datums in later:
        if not is_finite:
            break
        current = await recipe.after_update(datums) if recipe else datums
        passes.append(await learner.forward_backward(current))
        is_finite = await learner.optim_step(rate)
    clipped = statistics.fmean(one.clipped for one in passes)
    return _summary(passes[: len(minibatches)], job) | metrics | {"clipped": clipped}


async def _later_updates(
    learner: LearnerClient, minibatches: list[list[Datum]], config: Config
) -> list[list[Datum]]:
    """Returns the datums of each update after the first.

    Call it before the first update, since it may record the log-probs of the unchanged weights.
    """
    order = (list(range(len(minibatches))) * config.learner.updates_per_step)[1:]
    ready = dict(enumerate(minibatches))
    if Clipping.of(config).against == "learner":
        for number in sorted(set(order)):
            datums = minibatches[number]
            ready[number] = [
                dataclasses.replace(datum, old_logprobs=logprobs)
                for datum, logprobs in zip(datums, await learner.forward(datums), strict=True)
            ]
    return [ready[number] for number in order]


def _summary(passes: Sequence[PassMetrics], job: Job) -> Record:
    """Returns a step's metrics, from the first pass over each minibatch.

    The mismatch is that of the very first pass, since an update has moved the weights after it.
    """
    first = passes[0]
    return summed(passes, has_reference=job.has_reference) | {
        # Unlike `statistics.fmean`, this accepts infinities of both signs.
        "loss": float(np.mean([one.loss for one in passes])),
        "grad_norm": float(np.mean([one.grad_norm for one in passes])),
        "clipped": first.clipped,
        "mismatch_kl": first.mismatch_kl,
        "mismatch_by_lag": first.mismatch_by_lag,
    }


async def _measure_mismatch(learner: LearnerClient, step: int, groups: Sequence[Group]) -> Record:
    """Compares sampler and learner on one group that the current weights sampled."""
    datums: list[Datum] = []
    for group in groups:
        for episode in group.episodes:
            datums += episode_datums(episode, step, 0, advantage=0.0, weight=0.0)
        if datums:
            break
    if not datums:
        return {}
    gaps = []
    for datum, logprobs in zip(datums, await learner.forward(datums), strict=True):
        gaps.append((logprobs - datum.sampler_logprobs)[datum.trained])
    gap = np.concatenate(gaps, dtype=np.float64)
    mismatch = float(np.mean(np.expm1(gap) - gap))
    return {"mismatch_kl": mismatch, "mismatch_by_lag": {"0": mismatch}}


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
    warn_if_not_finite(step, metrics)
