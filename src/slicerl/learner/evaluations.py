"""The evaluations of a run. One is under way at a time, beside training."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

from slicerl.config import Config
from slicerl.learner.dispatcher import Dispatcher
from slicerl.learner.recipes import Measure, Recipe
from slicerl.learner.training import Training
from slicerl.monitor.metrics import evaluation, mean_of_sets, rewards_by_problem, set_name
from slicerl.replay.service import BufferService
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.history import evaluation_metrics
from slicerl.rundir.records import Record
from slicerl.types import Group, Manifest, Problem, Ticket, Version


class Evaluations:
    """For one incarnation. `done` are the versions that earlier ones have evaluated."""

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
        self._news: Record = {}
        self.task: asyncio.Task[None] | None = None
        self.unfinished: int | None = None
        """The version that is being evaluated."""

    def tickets(self, version: int) -> list[Ticket]:
        """None, unless that version's evaluation is due."""
        every = self._training.job.config.eval.every
        is_due = version in (0, self._training.steps) or (every and version % every == 0)
        if not is_due or version in self._begun:
            return []
        problems = enumerate(self._training.held_out)
        return [Ticket("eval", version, index, problem) for index, problem in problems]

    async def begin(self, tickets: Sequence[Ticket]) -> None:
        """Call it once they are published, and while the learner still has their version."""
        began = time.monotonic()
        self.unfinished = tickets[0].step
        self._begun.add(self.unfinished)
        measure = await self._recipe.measure_weights(self._training.held_out)
        self.task = asyncio.create_task(self._evaluate(tickets, measure, began))

    async def finish(self) -> None:
        if self.task:
            await self.task

    def news(self) -> Record:
        """The metrics of the newest evaluation, if it has ended since the last call."""
        news, self._news = self._news, {}
        return news

    def check(self) -> None:
        if self.task and self.task.done():
            self.task.result()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def _evaluate(
        self, tickets: Sequence[Ticket], measure: Measure | None, began: float
    ) -> None:
        training = self._training
        version = tickets[0].step
        played: list[Group] = []
        if training.job.has_sampler:
            played = self._recipe.received((await self._dispatcher.take("eval", version)).groups)
            measure = measure or await self._recipe.measure_replies(played)
        groups = played or [Group(ticket, ()) for ticket in tickets]
        record = evaluation(version, groups, training.job.config)
        if measure:
            _add(record, measure, training.held_out)
        record |= {"seconds": time.monotonic() - began, "time": time.time()}
        self._writer.add(training.journal.write_evaluation, record, played)
        self.unfinished = None
        self._news = evaluation_metrics(record) | {"eval_version": version}
        training.on_evaluation(record | {"incarnation": training.journal.incarnation})


def _add(record: Record, measure: Measure, problems: Sequence[Problem]) -> None:
    """As with rewards, each named set has its own score and counts the same in the whole."""
    members = defaultdict(list)
    for number, problem in enumerate(problems):
        members[set_name(problem) if "sets" in record else ""].append(number)
    means = {name: measure.mean(numbers) for name, numbers in members.items()}
    record["scores"][measure.name] = mean_of_sets(list(means.values()))
    for name, scores in record.get("sets", {}).items():
        scores[measure.name] = means[name]


# Part: Takes the learner's place for `slicerl eval`: it deals one evaluation of the model's files.


async def evaluate(problems: Sequence[Problem], config: Config, buffer: BufferService) -> Record:
    await buffer.reset(1)
    tickets = [Ticket("eval", 0, index, problem) for index, problem in enumerate(problems)]
    await buffer.publish(Manifest(Version(1, 0), chunks=()), tickets)
    while (batch := await buffer.take(1, "eval", 0)) is None:
        pass
    record = evaluation(0, batch.groups, config, examples=len(problems))
    return record | {"by_problem": rewards_by_problem(batch.groups)}
