"""Three ways to make a step's datums, for the one loop: rewards, given replies, or a teacher."""

import abc
import asyncio
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np

from slicerl.algorithms.advantages import length_penalty, step_advantages
from slicerl.algorithms.datums import (
    Counted,
    can_be_learned,
    episode_datums,
    minibatches,
    rl_datums,
    token_weights,
    with_advantages,
)
from slicerl.algorithms.presets import Algorithm
from slicerl.learner.client import LearnerClient, TeacherClient
from slicerl.learner.dispatcher import Dispatcher
from slicerl.monitor.metrics import is_pass
from slicerl.replay.buffer import Batch
from slicerl.replay.reuse import ReusePool
from slicerl.rundir.records import Record
from slicerl.types import Datum, Demonstration, Episode, Group, Problem, Trace
from slicerl.worker.job import Job

# Part: What the learner's loop asks of a recipe.


@dataclass(frozen=True)
class Prepared:
    groups: list[Group]
    """All of the step's, for the record."""
    minibatches: list[list[Datum]]
    metrics: Record = field(default_factory=dict)


@dataclass(frozen=True)
class Measure:
    """A score that is a mean over tokens. The lists have an entry for each held-out problem."""

    name: str
    sums: list[float]
    tokens: list[int]

    def mean(self, problems: Sequence[int]) -> float | None:
        tokens = sum(self.tokens[number] for number in problems)
        return sum(self.sums[number] for number in problems) / tokens if tokens else None


class Recipe(abc.ABC):
    """For one incarnation."""

    def __init__(self, job: Job, dispatcher: Dispatcher) -> None:
        self._job = job
        self._config = job.config
        self._dispatcher = dispatcher

    @abc.abstractmethod
    async def take(self, step: int) -> Batch:
        """Waits for the step's groups."""

    @abc.abstractmethod
    async def prepare(self, step: int, groups: list[Group]) -> Prepared: ...

    async def measure_weights(self, problems: Sequence[Problem]) -> Measure | None:
        """An evaluation's score that needs the learner's weights, and no replies."""
        return None

    async def measure_replies(self, groups: Sequence[Group]) -> Measure | None:
        """An evaluation's score that its replies give, beside their rewards."""
        return None

    def cancel(self) -> None:  # noqa: B027 (most have nothing under way)
        """Ends any work in the background."""

    def received(self, groups: list[Group]) -> list[Group]:
        """Where there is no grader, it is no error that an episode has no grade."""
        if self._job.is_graded:
            return groups
        cleared = []
        for group in groups:
            episodes = tuple(replace(episode, error=None) for episode in group.episodes)
            cleared.append(replace(group, episodes=episodes))
        return cleared

    @property
    def _longest_episode(self) -> int:
        return self._job.max_turns * self._config.sampling.max_new_tokens


# Part: Reinforcement learning: a reply is made likelier by how far its reward beat its group's.


class FromRewards(Recipe):
    def __init__(self, job: Job, dispatcher: Dispatcher) -> None:
        super().__init__(job, dispatcher)
        self._pool = ReusePool(job.config)
        if job.config.replay.drop_solved is None:
            dispatcher.schedule.take_back_solved()

    async def take(self, step: int) -> Batch:
        batch = await self._dispatcher.take("train", step)
        while more := self._further_tickets(batch.groups):
            further = await self._dispatcher.take_more(step, more)
            batch = Batch(batch.groups + further.groups, batch.redone + further.redone)
        return batch

    def _further_tickets(self, groups: Sequence[Group]) -> range:
        """As many as should fill the step, going by its share of flat groups so far.

        One for each flat group would take many rounds, each as long as its longest reply.
        """
        width = self._config.sampling.prompts_per_step
        useful = sum(map(_has_signal, groups))
        likely = math.ceil((width - useful) * len(groups) / useful) if useful else width
        most = width * (1 + self._config.replay.resample_flat)
        return range(len(groups), min(len(groups) + min(likely, width), most))

    async def prepare(self, step: int, groups: list[Group]) -> Prepared:
        config = self._config.learner
        chosen, metrics = self._pool.refill(step, groups)
        if self._config.replay.resample_flat:
            chosen = list(filter(_has_signal, chosen))
            metrics["resampled"] = len(groups) - self._config.sampling.prompts_per_step
        found = step_advantages(chosen, config, self._config.sampling.max_new_tokens)
        datums = [
            rl_datums(chosen[part], found[part], step, config, self._longest_episode)
            for part in minibatches(len(chosen), config)
        ]

        by_ticket = {group.ticket.key: own for group, own in zip(chosen, found, strict=True)}
        recorded = []
        for group in groups:
            own = by_ticket.get(group.ticket.key, np.zeros(len(group.episodes)))
            recorded.append(with_advantages(group, own, Algorithm.of(config)))
        return Prepared(recorded, datums, metrics | self._penalty(groups) | self._drop(groups))

    def _penalty(self, groups: Sequence[Group]) -> Record:
        config = self._config.learner
        if not config.overlong_tokens:
            return {}
        limit = self._config.sampling.max_new_tokens
        penalties = []
        for group in groups:
            penalties += [length_penalty(episode, config, limit) for episode in group.episodes]
        return {"length_penalty": statistics.fmean(penalties) if penalties else None}

    def _drop(self, groups: Sequence[Group]) -> Record:
        """Takes the problems that were solved out of later epochs."""
        share = self._config.replay.drop_solved
        if share is None:
            return {}
        solved = []
        for group in groups:
            passed = sum(is_pass(episode, self._config) for episode in group.episodes)
            if passed and passed / len(group.episodes) >= share:
                solved.append(group.ticket.problem)
        self._dispatcher.schedule.drop(solved)
        return {"solved_problems": self._dispatcher.schedule.solved}


def _has_signal(group: Group) -> bool:
    """By the grader's rewards, before any length penalty."""
    return len({episode.reward for episode in group.episodes} - {None}) > 1


# Part: Fine-tuning: the replies are given, and nothing is sampled to train on.

_NOTHING_SAMPLED = {
    "entropy": None,
    "lag": None,
    "sampled_tokens": 0,
    "ungraded": 0,
    "flat_groups": 0,
}
# So that a call with held-out rows is no larger than the hosts are used to.
_LEAST_ROWS_AT_A_TIME = 64


class FromDemonstrations(Recipe):
    def __init__(self, job: Job, dispatcher: Dispatcher, client: LearnerClient) -> None:
        super().__init__(job, dispatcher)
        self._client = client

    async def take(self, step: int) -> Batch:
        self._dispatcher.check()
        tickets = self._dispatcher.schedule.tickets(step)
        return Batch([Group(one, (_episode(one.problem, step),)) for one in tickets], redone=0)

    async def prepare(self, step: int, groups: list[Group]) -> Prepared:
        episodes = [group.episodes[0] for group in groups]
        parts = minibatches(len(episodes), self._config.learner)
        tokens = sum(len(trace.tokens) for episode in episodes for trace in episode.traces)
        datums = [self._datums(episodes[part], step) for part in parts]
        return Prepared(groups, datums, _NOTHING_SAMPLED | {"tokens": tokens})

    async def measure_weights(self, problems: Sequence[Problem]) -> Measure:
        measure = Measure("loss", [0.0] * len(problems), [0] * len(problems))
        at_a_time = max(_LEAST_ROWS_AT_A_TIME, self._config.sampling.prompts_per_step)
        for numbers in batched(range(len(problems)), at_a_time):
            self._dispatcher.check()
            datums = self._datums([_episode(problems[number], 0) for number in numbers], 0)
            for datum, logprobs in zip(datums, await self._client.forward(datums), strict=True):
                measure.sums[numbers[datum.group]] -= float(logprobs.sum(dtype=np.float64))
                measure.tokens[numbers[datum.group]] += int(datum.trained.sum())
        return measure

    def _datums(self, episodes: Sequence[Episode], step: int) -> list[Datum]:
        counted = [Counted(episode, 1.0, number) for number, episode in enumerate(episodes)]
        weights = token_weights(counted, self._config.learner, self._job.episode_tokens)
        datums = []
        for (episode, advantage, group), weight in zip(counted, weights, strict=True):
            datums += episode_datums(episode, step, group, advantage=advantage, weight=weight)
        return datums


def _episode(problem: Problem, step: int) -> Episode:
    """As if the weights of `step` had sampled it, so that it is recorded like any other."""
    assert isinstance(problem, Demonstration)
    traces = []
    for tokens, trained in problem.examples:
        logprobs = np.zeros(len(tokens), np.float32)
        traces.append(Trace(tokens, trained, logprobs, versions=trained * np.int32(step)))
    return Episode(0, tuple(traces), problem.conversation, finish="stop", reward=None)


# Part: Distillation: the student samples, and a token is made likelier if the teacher finds it so.
#
# A token's advantage is the teacher's log-prob less the student's, so the update descends
# KL(student || teacher) on the student's own replies.


@dataclass(frozen=True)
class _Judged:
    """An episode, and its datums with the teacher's advantages and no weights yet."""

    episode: Episode
    datums: list[Datum]

    @property
    def total(self) -> float:
        return sum(float(datum.advantages.sum(dtype=np.float64)) for datum in self.datums)


class FromTeacher(Recipe):
    def __init__(self, job: Job, dispatcher: Dispatcher, teacher: TeacherClient) -> None:
        super().__init__(job, dispatcher)
        self._teacher = teacher
        self._ahead: asyncio.Task[tuple[Batch, list[list[_Judged]]]] | None = None
        self._judged: list[list[_Judged]] | None = None

    async def take(self, step: int) -> Batch:
        """A teacher with a slice of its own judges the next step while the learner trains."""
        if self._config.teacher.slice is None:
            return await self._played(step)
        self._ahead = self._ahead or asyncio.create_task(self._played_and_judged(step))
        batch, self._judged = await self._dispatcher.wait_for(self._ahead)
        if step + 1 < self._config.steps:
            self._ahead = asyncio.create_task(self._played_and_judged(step + 1))
        return batch

    async def prepare(self, step: int, groups: list[Group]) -> Prepared:
        judged = self._judged or await self._judge(groups)
        parts = minibatches(len(groups), self._config.learner)
        recorded = []
        for group, of_group in zip(groups, judged, strict=True):
            recorded.append(replace(group, episodes=tuple(map(self._recorded, of_group))))
        metrics = {"teacher_kl": _kl(judged).mean(range(len(groups)))}
        return Prepared(recorded, [self._datums(judged[part]) for part in parts], metrics)

    async def measure_replies(self, groups: Sequence[Group]) -> Measure | None:
        if not self._job.evaluates_as_it_trains:
            return None
        judged = []
        # A step's worth at a time, so that training is not held up for all of it.
        for part in itertools.batched(groups, self._config.sampling.prompts_per_step):
            judged += await self._judge(part)
        return _kl(judged)

    def cancel(self) -> None:
        if self._ahead and not self._ahead.cancel() and not self._ahead.cancelled():
            self._ahead.exception()  # The run is ending for a reason of its own.

    async def _played(self, step: int) -> Batch:
        batch = await self._dispatcher.take("train", step)
        return replace(batch, groups=self.received(batch.groups))

    async def _played_and_judged(self, step: int) -> tuple[Batch, list[list[_Judged]]]:
        batch = await self._played(step)
        return batch, await self._judge(batch.groups)

    async def _judge(self, groups: Sequence[Group]) -> list[list[_Judged]]:
        judged = [_unjudged(group, number) for number, group in enumerate(groups)]
        everything = list(itertools.chain.from_iterable(judged))
        datums = [datum for one in everything for datum in one.datums]
        answers = iter(await self._teacher.forward(datums) if datums else ())
        for one in everything:
            for place, datum in enumerate(one.datums):
                advantages = next(answers) - datum.sampler_logprobs
                one.datums[place] = replace(datum, advantages=advantages)
        return judged

    def _datums(self, groups: Sequence[list[_Judged]]) -> list[Datum]:
        config = self._config.learner
        learned = list(filter(self._is_learned, itertools.chain.from_iterable(groups)))
        counted = [Counted(one.episode, 0.0, one.datums[0].group) for one in learned]
        weights = token_weights(counted, config, self._longest_episode)
        datums = []
        for one, weight in zip(learned, weights, strict=True):
            for datum in one.datums:
                datums.append(replace(datum, weights=np.broadcast_to(weight, datum.tokens.shape)))
        return datums

    def _recorded(self, one: _Judged) -> Episode:
        if not self._is_learned(one):
            return one.episode
        return replace(one.episode, advantage=one.total / one.episode.sampled_tokens)

    def _is_learned(self, one: _Judged) -> bool:
        return can_be_learned(one.episode, Algorithm.of(self._config.learner))


def _unjudged(group: Group, number: int) -> list[_Judged]:
    step = group.ticket.step
    return [
        _Judged(episode, episode_datums(episode, step, number, advantage=0.0, weight=0.0))
        for episode in group.episodes
    ]


def _kl(groups: Sequence[list[_Judged]]) -> Measure:
    sums = [-sum(one.total for one in group) for group in groups]
    tokens = [sum(one.episode.sampled_tokens for one in group) for group in groups]
    return Measure("teacher_kl", sums, tokens)
