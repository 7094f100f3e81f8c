"""Recipes, which make a step's datums: from rewards, from given replies, or from a teacher.

The training loop is the same for all three. A recipe lasts for one incarnation.
"""

import abc
import asyncio
import itertools
import math
import statistics
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from slicerl.algorithms.advantages import length_penalty, step_advantages
from slicerl.algorithms.credit import count_places, entries_of, has_signal
from slicerl.algorithms.datums import (
    LossEpisode,
    episode_datums,
    learned_part,
    minibatches,
    rl_datums,
    weighted_datums,
    with_advantages,
)
from slicerl.algorithms.presets import Algorithm
from slicerl.learner.client import LearnerClient, TeacherClient
from slicerl.learner.training import Dispatcher
from slicerl.monitor.metrics import is_pass
from slicerl.replay.buffer import Batch
from slicerl.replay.reuse import ReusePool
from slicerl.rundir.records import Record
from slicerl.types import Datum, Demonstration, Episode, Example, Group, Message, Problem, Trace
from slicerl.worker.job import Job

NOTHING_SAMPLED = {
    "entropy": None,
    "lag": None,
    "sampled_tokens": 0,
    "ungraded": 0,
    "flat_groups": 0,
}
# Held-out rows are scored a step's worth at a time, to bound each call, but at least this many.
_LEAST_ROWS_AT_A_TIME = 64


@dataclass(frozen=True)
class PreparedStep:
    """What a recipe makes of a step's groups."""

    groups: list[Group]
    """All of the step's groups, with their advantages, as they are to be stored."""
    minibatches: list[list[Datum]]
    metrics: Record = field(default_factory=dict)


@dataclass(frozen=True)
class TokenScore:
    """An evaluation's score that is a mean over tokens or pairs, with an entry for each problem."""

    name: str
    sums: list[float]
    tokens: list[int]

    def mean(self, problems: Sequence[int]) -> float | None:
        """Returns the mean over the tokens of these problems, or None if they have none."""
        tokens = sum(self.tokens[number] for number in problems)
        return sum(self.sums[number] for number in problems) / tokens if tokens else None


class Recipe(abc.ABC):
    """What the training loop asks of a way to train."""

    def __init__(self, job: Job, dispatcher: Dispatcher) -> None:
        self._job = job
        self._config = job.config
        self._dispatcher = dispatcher
        self._prefetch: asyncio.Task[Any] | None = None

    @abc.abstractmethod
    async def take(self, step: int) -> Batch:
        """Waits for the step's groups, and returns them."""

    @abc.abstractmethod
    async def prepare(self, step: int, groups: list[Group]) -> PreparedStep:
        """Turns the step's groups into the datums of each minibatch."""

    async def after_update(self, datums: list[Datum]) -> list[Datum]:
        """Returns a minibatch's datums for weights that were updated since `prepare`."""
        return datums

    async def score_weights(self, problems: Sequence[Problem]) -> list[TokenScore]:
        """Returns the evaluation's scores that need the learner's weights."""
        return []

    async def score_replies(self, groups: Sequence[Group]) -> list[TokenScore]:
        """Returns the scores, beside rewards, that an evaluation's replies give."""
        return []

    def cancel(self) -> None:
        """Ends any work in the background."""
        if self._prefetch and not self._prefetch.cancel() and not self._prefetch.cancelled():
            self._prefetch.exception()  # Marks it as seen. The run is ending with another error.

    async def _prefetched[T](self, step: int, make: Callable[[int], Coroutine[Any, Any, T]]) -> T:
        """Returns `make(step)`, and begins the next, which a model on its own slice can score."""
        self._prefetch = self._prefetch or asyncio.create_task(make(step))
        made: T = await self._dispatcher.wait_for(self._prefetch)
        if step + 1 < self._config.steps:
            self._prefetch = asyncio.create_task(make(step + 1))
        return made

    def without_grading_errors(self, groups: list[Group]) -> list[Group]:
        """In a run with no grader, clears the error that each episode has for lack of a grade."""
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


class RlRecipe(Recipe):
    """Reinforcement learning: a reply is made likelier by how far its reward beat its group's."""

    def __init__(self, job: Job, dispatcher: Dispatcher) -> None:
        super().__init__(job, dispatcher)
        self._pool = ReusePool(job.config)
        if job.config.replay.drop_solved is None:
            dispatcher.schedule.restore_solved()

    async def take(self, step: int) -> Batch:
        if self._config.teacher.slice and not self._config.replay.resample_flat:
            return await self._prefetched(step, partial(self._dispatcher.take, "train"))
        batch = await self._dispatcher.take("train", step)
        while more := self._resampled_indices(batch.groups):
            further = await self._dispatcher.take_more(step, more)
            batch = Batch(batch.groups + further.groups, batch.redone + further.redone)
        return batch

    def _resampled_indices(self, groups: Sequence[Group]) -> range:
        """Returns the indices of the tickets to add, to replace a step's zero-variance groups.

        It adds as many as should fill the step, at the share of such groups so far. One ticket for
        each would take many rounds, and each round waits for its longest reply.
        """
        width = self._config.sampling.prompts_per_step
        useful = sum(has_signal(group.episodes) for group in groups)
        needed = math.ceil((width - useful) * len(groups) / useful) if useful else width
        limit = width * (1 + self._config.replay.resample_flat)
        return range(len(groups), min(len(groups) + min(needed, width), limit))

    async def prepare(self, step: int, groups: list[Group]) -> PreparedStep:
        config = self._config.learner
        chosen, metrics = self._pool.refill(step, groups)
        if self._config.replay.resample_flat:
            chosen = [group for group in chosen if has_signal(group.episodes)]
            metrics["resampled"] = len(groups) - self._config.sampling.prompts_per_step
        found = step_advantages(chosen, config, self._config.sampling.max_new_tokens)
        datums = [
            rl_datums(chosen[part], found[part], step, config, self._longest_episode)
            for part in minibatches(len(chosen), config)
        ]

        by_ticket = {group.ticket.key: own for group, own in zip(chosen, found, strict=True)}
        recorded = []
        for group in groups:
            own = by_ticket.get(group.ticket.key, np.zeros(sum(map(count_places, group.episodes))))
            recorded.append(with_advantages(group, own, Algorithm.of(config)))
        metrics |= self._penalty_metrics(groups) | self._drop_solved(groups)
        return PreparedStep(recorded, datums, metrics)

    def _penalty_metrics(self, groups: Sequence[Group]) -> Record:
        config = self._config.learner
        if not config.overlong_tokens:
            return {}
        limit = self._config.sampling.max_new_tokens
        entries = [entry for group in groups for entry in entries_of(group.episodes)]
        penalties = [length_penalty(entry, config, limit) for entry in entries]
        return {"length_penalty": statistics.fmean(penalties) if penalties else None}

    def _drop_solved(self, groups: Sequence[Group]) -> Record:
        """Takes solved problems out of later epochs, and returns the metric that counts them."""
        share = self._config.replay.drop_solved
        if share is None:
            return {}
        solved = []
        for group in groups:
            passed = sum(bool(is_pass(episode, self._config)) for episode in group.episodes)
            if passed and passed / len(group.episodes) >= share:
                solved.append(group.ticket.problem)
        self._dispatcher.schedule.drop(solved)
        return {"solved_problems": self._dispatcher.schedule.solved}


class SupervisedRecipe(Recipe):
    """Fine-tuning: the replies are given, and nothing is sampled to train on."""

    def __init__(self, job: Job, dispatcher: Dispatcher, client: LearnerClient) -> None:
        super().__init__(job, dispatcher)
        self._client = client

    async def take(self, step: int) -> Batch:
        self._dispatcher.check()
        tickets = self._dispatcher.schedule.tickets(step)
        return Batch([Group(one, self.episodes(one.problem, step)) for one in tickets], redone=0)

    def episodes(self, problem: Problem, step: int) -> tuple[Episode, ...]:
        assert isinstance(problem, Demonstration)
        return (given_episode(problem.conversation, problem.examples, step),)

    async def prepare(self, step: int, groups: list[Group]) -> PreparedStep:
        episodes = [group.episodes[0] for group in groups]
        parts = minibatches(len(episodes), self._config.learner)
        tokens = sum(len(trace.tokens) for episode in episodes for trace in episode.traces)
        datums = [self._datums(episodes[part], step) for part in parts]
        return PreparedStep(groups, datums, NOTHING_SAMPLED | {"tokens": tokens})

    async def score_weights(self, problems: Sequence[Problem]) -> list[TokenScore]:
        score = TokenScore("loss", [0.0] * len(problems), [0] * len(problems))
        for numbers in self._in_batches(len(problems)):
            datums = self._datums([self.episodes(problems[number], 0)[0] for number in numbers], 0)
            for datum, logprobs in zip(datums, await self._client.forward(datums), strict=True):
                score.sums[numbers[datum.group]] -= float(logprobs.sum(dtype=np.float64))
                score.tokens[numbers[datum.group]] += int(datum.trained.sum())
        return [score]

    def _in_batches(self, problems: int) -> Iterator[tuple[int, ...]]:
        at_a_time = max(_LEAST_ROWS_AT_A_TIME, self._config.sampling.prompts_per_step)
        for numbers in itertools.batched(range(problems), at_a_time):
            self._dispatcher.check()
            yield numbers

    def _datums(self, episodes: Sequence[Episode], step: int) -> list[Datum]:
        counted = [LossEpisode(episode, 1.0, number) for number, episode in enumerate(episodes)]
        return weighted_datums(counted, step, self._config.learner, self._job.episode_tokens)


def given_episode(conversation: list[Message], examples: Sequence[Example], step: int) -> Episode:
    """Returns a demonstration as if version `step` had sampled it, so it is stored as usual."""
    traces = []
    for tokens, trained in examples:
        logprobs = np.zeros(len(tokens), np.float32)
        traces.append(Trace(tokens, trained, logprobs, versions=trained * np.int32(step)))
    return Episode(0, tuple(traces), conversation, finish="stop", reward=None)


@dataclass(frozen=True)
class _ScoredEpisode:
    """An episode and its datums, which have the teacher's advantages but no loss weights yet."""

    episode: Episode
    datums: list[Datum]
    """One for each trace that has sampled tokens."""

    @property
    def total(self) -> float:
        return sum(float(datum.advantages.sum(dtype=np.float64)) for datum in self.datums)

    def advantages(self, learned: Episode) -> tuple[np.ndarray, ...]:
        """Returns an array for each trace, which is 0 outside the episode's `learned` part."""
        found = (datum.advantages for datum in self.datums)
        return tuple(
            np.where(kept.sampled, next(found) if trace.sampled.any() else 0, 0)
            for trace, kept in zip(self.episode.traces, learned.traces, strict=True)
        )


class DistillationRecipe(Recipe):
    """Distillation: the student samples, and a token is made likelier if the teacher finds it so.

    A token's advantage is the teacher's log-prob less the student's, so the update descends
    KL(student || teacher) on the student's own replies.
    """

    def __init__(self, job: Job, dispatcher: Dispatcher, teacher: TeacherClient) -> None:
        super().__init__(job, dispatcher)
        self._teacher = teacher
        self._scored: list[list[_ScoredEpisode]] | None = None

    async def take(self, step: int) -> Batch:
        """Waits for the step's groups. A teacher on its own slice scores the next step early."""
        if self._config.teacher.slice is None:
            return await self._played(step)
        batch, self._scored = await self._prefetched(step, self._played_and_scored)
        return batch

    async def prepare(self, step: int, groups: list[Group]) -> PreparedStep:
        scored = self._scored or await self._ask_teacher(groups)
        parts = minibatches(len(groups), self._config.learner)
        recorded = []
        for group, episodes in zip(groups, scored, strict=True):
            recorded.append(replace(group, episodes=tuple(map(self._as_stored, episodes))))
        datums = [self._datums(scored[part], step) for part in parts]
        metrics = {"teacher_kl": _teacher_kl(scored).mean(range(len(groups)))}
        return PreparedStep(recorded, datums, metrics)

    async def score_replies(self, groups: Sequence[Group]) -> list[TokenScore]:
        if not self._job.evaluates_as_it_trains:
            return []
        scored = []
        # A step's worth at a time, so that training is not held up for all of it.
        for part in itertools.batched(groups, self._config.sampling.prompts_per_step):
            scored += await self._ask_teacher(part)
        return [_teacher_kl(scored)]

    async def _played(self, step: int) -> Batch:
        batch = await self._dispatcher.take("train", step)
        return replace(batch, groups=self.without_grading_errors(batch.groups))

    async def _played_and_scored(self, step: int) -> tuple[Batch, list[list[_ScoredEpisode]]]:
        batch = await self._played(step)
        return batch, await self._ask_teacher(batch.groups)

    async def _ask_teacher(self, groups: Sequence[Group]) -> list[list[_ScoredEpisode]]:
        """Returns each group's episodes, with the advantages that the teacher's log-probs give."""
        scored = [_unscored(group, number) for number, group in enumerate(groups)]
        everything = list(itertools.chain.from_iterable(scored))
        datums = [datum for one in everything for datum in one.datums]
        teacher_logprobs = iter(await self._teacher.forward(datums) if datums else ())
        for one in everything:
            for place, datum in enumerate(one.datums):
                advantages = next(teacher_logprobs) - datum.sampler_logprobs
                one.datums[place] = replace(datum, advantages=advantages)
        return scored

    def _datums(self, groups: Sequence[list[_ScoredEpisode]], step: int) -> list[Datum]:
        counted = []
        for one in itertools.chain.from_iterable(groups):
            if learned := self._learned_part(one):
                counted.append(LossEpisode(learned, one.advantages(learned), one.datums[0].group))
        return weighted_datums(counted, step, self._config.learner, self._longest_episode)

    def _as_stored(self, one: _ScoredEpisode) -> Episode:
        learned = self._learned_part(one)
        if learned is None:
            return one.episode
        advantages = one.advantages(learned)
        mean = sum(float(own.sum(dtype=np.float64)) for own in advantages) / learned.sampled_tokens
        return replace(one.episode, advantage=mean, token_advantages=advantages)

    def _learned_part(self, one: _ScoredEpisode) -> Episode | None:
        return learned_part(one.episode, Algorithm.of(self._config.learner))


def _unscored(group: Group, number: int) -> list[_ScoredEpisode]:
    step = group.ticket.step
    return [
        _ScoredEpisode(episode, episode_datums(episode, step, number, advantage=0.0, weight=0.0))
        for episode in group.episodes
    ]


def _teacher_kl(groups: Sequence[list[_ScoredEpisode]]) -> TokenScore:
    sums = [-sum(one.total for one in group) for group in groups]
    tokens = [sum(one.episode.sampled_tokens for one in group) for group in groups]
    return TokenScore("teacher_kl", sums, tokens)
