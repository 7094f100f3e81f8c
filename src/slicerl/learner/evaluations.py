"""Evaluations on the held-out problems: beside training, or alone for `slicerl eval`."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

from slicerl.algorithms.limits import rewarded_within_run
from slicerl.errors import AlarmError
from slicerl.learner.client import LearnerHost, TeacherClient
from slicerl.learner.recipes import Recipe, TokenScore
from slicerl.learner.reward_model import RewardModel
from slicerl.learner.training import Dispatcher, Training
from slicerl.monitor.alarms import check_evaluation
from slicerl.monitor.metrics import evaluation, mean_of_sets, rewards_by_problem, set_name
from slicerl.replay.service import BufferService
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.history import evaluation_metrics
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Problem, Ticket, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job


class Evaluations:
    """Runs an incarnation's evaluations in the background, one at a time.

    `done` holds the versions that earlier incarnations have evaluated.
    """

    def __init__(
        self,
        training: Training,
        dispatcher: Dispatcher,
        recipe: Recipe,
        writer: AsyncWriter,
        done: set[int],
    ) -> None:
        self._training = training
        self._dispatcher = dispatcher
        self._recipe = recipe
        self._writer = writer
        self._begun = done
        self._new_metrics: Record = {}
        self.task: asyncio.Task[None] | None = None
        self.unfinished: int | None = None
        """The version that is being evaluated."""

    def tickets(self, version: int) -> list[Ticket]:
        """Returns the tickets of a version's evaluation, or an empty list if none is due."""
        every = self._training.job.config.eval.every
        is_due = version in (0, self._training.steps) or (every and version % every == 0)
        # A stop cut the last one off, and its weights are gone. These are the nearest to them.
        is_missed = every and max(self._begun, default=version) < version - version % every
        if not (is_due or is_missed) or version in self._begun:
            return []
        problems = enumerate(self._training.held_out)
        epoch = self._dispatcher.schedule.epoch_at(version)
        return [Ticket("eval", version, index, problem, epoch) for index, problem in problems]

    async def begin(self, tickets: Sequence[Ticket]) -> None:
        """Starts an evaluation. Call it after publishing its tickets and before any update."""
        began = time.monotonic()
        self.unfinished = tickets[0].step
        self._begun.add(self.unfinished)
        scores = await self._recipe.score_weights(self._training.held_out)
        self.task = asyncio.create_task(self._evaluate(tickets, scores, began))

    async def finish(self) -> None:
        """Waits for the evaluation that is under way, if there is one."""
        if self.task:
            await self.task

    def take_new_metrics(self) -> Record:
        """Returns the metrics of the newest evaluation, if that has ended since the last call."""
        new_metrics, self._new_metrics = self._new_metrics, {}
        return new_metrics

    def check(self) -> None:
        """Raises the error of an evaluation that has failed."""
        if self.task and self.task.done():
            self.task.result()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def _evaluate(
        self, tickets: Sequence[Ticket], scores: list[TokenScore], began: float
    ) -> None:
        training = self._training
        version = tickets[0].step
        played: list[Group] = []
        if training.job.has_sampler:
            batch = await self._dispatcher.take("eval", version)
            played = self._recipe.without_grading_errors(batch.groups)
            scores = scores + await self._recipe.score_replies(played)
        groups = played or [Group(ticket, ()) for ticket in tickets]
        record = evaluation(version, groups, training.job.config)
        for score in scores:
            _add_score(record, score, training.held_out)
        record |= {"seconds": time.monotonic() - began, "time": time.time()}
        diagnosis = check_evaluation(training.job.config, version, played)
        if diagnosis:
            record["alarm"] = True  # So that a resume with these weights repeats it.
        self._writer.add(training.journal.write_evaluation, record, played)
        self.unfinished = None
        self._new_metrics = evaluation_metrics(record) | {"eval_version": version}
        training.on_evaluation(record | {"incarnation": training.journal.incarnation})
        if diagnosis:
            raise AlarmError(diagnosis)


async def evaluate(
    problems: Sequence[Problem], job: Job, buffer: BufferService, scorer: Gang[LearnerHost] | None
) -> Record:
    """Evaluates the weights in the model's files. For `slicerl eval`, it replaces the learner.

    `scorer` is the gang of the reward model, if there is one.
    """
    await buffer.reset(1)
    tickets = [Ticket("eval", 0, index, problem) for index, problem in enumerate(problems)]
    await buffer.publish(Manifest(Version(1, 0), chunks=()), tickets)
    while (batch := await buffer.take(1, "eval", 0)) is None:
        pass
    groups = batch.groups
    if scorer:
        groups = await RewardModel(job, TeacherClient(scorer)).rewarded(groups)
    groups = rewarded_within_run(groups, {})
    record = evaluation(0, groups, job.config, examples=len(problems))
    return record | {"by_problem": rewards_by_problem(groups)}


def _add_score(record: Record, score: TokenScore, problems: Sequence[Problem]) -> None:
    """Adds a score to an evaluation's record. As with rewards, each named set counts the same."""
    members = defaultdict(list)
    for number, problem in enumerate(problems):
        members[set_name(problem) if "sets" in record else ""].append(number)
    means = {name: score.mean(numbers) for name, numbers in members.items()}
    record["scores"][score.name] = mean_of_sets(list(means.values()))
    for name, scores in record.get("sets", {}).items():
        scores[score.name] = means[name]
