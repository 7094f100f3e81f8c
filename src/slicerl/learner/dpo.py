"""The recipe of `learner.algorithm: dpo`.

A pair's loss is no sum over tokens, but its gradient is that of one: each reply's log-prob, times
the slope of the loss. So a forward pass finds the slopes, and they become the datums' advantages.
The result then does not depend on which rows a pair's sequences are packed into.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slicerl.algorithms.datums import episode_datums, minibatches
from slicerl.algorithms.dpo import Pair, PairScores
from slicerl.envs.data.preferences import SIDES
from slicerl.learner.recipes import (
    NOTHING_SAMPLED,
    PreparedStep,
    SupervisedRecipe,
    TokenScore,
    given_episode,
)
from slicerl.types import Datum, Episode, Group, Problem

_SIGNS = (1.0, -1.0)


class DpoRecipe(SupervisedRecipe):
    """Direct preference optimisation: a pair's chosen reply is made likelier than its rejected one.

    In its datums, `group` numbers the pair, the weights' sign tells the side, and the reference's
    log-probs stand for the sampler's.
    """

    def episodes(self, problem: Problem, step: int) -> tuple[Episode, ...]:
        assert isinstance(problem, Pair)
        return tuple(
            replace(given_episode(*side, step), sample=number, extra={"side": SIDES[number]})
            for number, side in enumerate(problem.sides)
        )

    async def prepare(self, step: int, groups: list[Group]) -> PreparedStep:
        updates, found = [], []
        for part in minibatches(len(groups), self._config.learner):
            datums = await self._with_reference([group.episodes for group in groups[part]], step)
            found.append(await self._scores(datums))
            updates.append(_with_slopes(datums, found[-1]))

        recorded = []
        slopes = np.concatenate([scores.slopes for scores in found]).tolist()
        for group, slope in zip(groups, slopes, strict=True):
            sides = zip(group.episodes, _SIGNS, strict=True)
            episodes = tuple(replace(one, advantage=sign * slope) for one, sign in sides)
            recorded.append(replace(group, episodes=episodes))
        metrics = {name: float(values.mean()) for name, values in _metrics(found).items()}
        tokens = sum(_distinct_tokens(group.episodes) for group in groups)
        return PreparedStep(recorded, updates, NOTHING_SAMPLED | metrics | {"tokens": tokens})

    async def after_update(self, datums: list[Datum]) -> list[Datum]:
        return _with_slopes(datums, await self._scores(datums))

    async def score_weights(self, problems: Sequence[Problem]) -> list[TokenScore]:
        found = []
        for numbers in self._in_batches(len(problems)):
            pairs = [self.episodes(problems[number], 0) for number in numbers]
            found.append(await self._scores(await self._with_reference(pairs, 0)))
        ones = [1] * len(problems)
        return [TokenScore(name, values.tolist(), ones) for name, values in _metrics(found).items()]

    async def _with_reference(self, pairs: Sequence[Sequence[Episode]], step: int) -> list[Datum]:
        """Returns the datums of one update, with no advantages yet."""
        datums = []
        for number, pair in enumerate(pairs):
            for episode, sign in zip(pair, _SIGNS, strict=True):
                weight = sign / len(pairs)
                datums += episode_datums(episode, step, number, advantage=0.0, weight=weight)
        reference = await self._client.forward(datums, reference=True)
        return [
            replace(datum, sampler_logprobs=logprobs)
            for datum, logprobs in zip(datums, reference, strict=True)
        ]

    async def _scores(self, datums: list[Datum]) -> PairScores:
        policy, reference = np.zeros((2, datums[-1].group + 1, len(SIDES)))
        for datum, logprobs in zip(datums, await self._client.forward(datums), strict=True):
            side = datum.group, int(datum.weights[-1] < 0)
            policy[side] += logprobs.sum(dtype=np.float64)
            reference[side] += datum.sampler_logprobs.sum(dtype=np.float64)
        return PairScores(policy, reference, self._config.learner.dpo_beta)


def _with_slopes(datums: list[Datum], scores: PairScores) -> list[Datum]:
    slopes = scores.slopes
    return [
        replace(datum, advantages=np.broadcast_to(slopes[datum.group], datum.tokens.shape))
        for datum in datums
    ]


def _metrics(batches: list[PairScores]) -> dict[str, np.ndarray]:
    each = [scores.metrics() for scores in batches]
    return {name: np.concatenate([metrics[name] for metrics in each]) for name in each[0]}


def _distinct_tokens(pair: Sequence[Episode]) -> int:
    """Counts a pair's tokens, with its prompt once."""
    prompt = int(pair[0].traces[0].sampled.argmax())
    return sum(len(trace.tokens) for episode in pair for trace in episode.traces) - prompt
