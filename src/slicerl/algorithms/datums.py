"""Turns episodes and their advantages into datums, which are what the learner takes.

Loss weights are worked out over a whole update, so the losses of its microbatches just add up.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.types import Datum, Episode, Group


class LossEpisode(NamedTuple):
    """An episode that counts in the loss, if only in the divisor of its mean."""

    episode: Episode
    advantage: float
    group: int


def minibatches(groups: int, config: LearnerConfig) -> list[slice]:
    """Returns which groups each update takes. The earlier updates share any remainder."""
    size, larger = divmod(groups, config.minibatches)
    starts = [number * size + min(number, larger) for number in range(config.minibatches + 1)]
    return [slice(*bounds) for bounds in itertools.pairwise(starts)]


def rl_datums(
    groups: Sequence[Group],
    advantages: Sequence[np.ndarray],
    step: int,
    config: LearnerConfig,
    longest_episode: int,
) -> list[Datum]:
    """Returns the datums of one update.

    Episodes that cannot move the weights are left out, so a zero-variance group costs no compute.
    """
    counted = list(_loss_episodes(groups, advantages, Algorithm.of(config)))
    needs_all = config.kl_coef or config.entropy_coef or config.loss is not None
    datums = []
    for one, weight in zip(counted, token_weights(counted, config, longest_episode), strict=True):
        if one.advantage or needs_all:
            episode, advantage, group = one
            datums += episode_datums(episode, step, group, advantage=advantage, weight=weight)
    return datums


def token_weights(
    counted: Sequence[LossEpisode], config: LearnerConfig, longest_episode: int
) -> list[float]:
    """Returns, for each episode, the loss weight that `aggregation` gives each of its tokens."""
    group_tokens: Counter[int] = Counter()
    for episode, _, group in counted:
        group_tokens[group] += episode.sampled_tokens
    all_tokens = group_tokens.total()
    aggregation = Algorithm.of(config).aggregation
    weights = []
    for episode, _, group in counted:
        divisors = {
            "token": all_tokens,
            "sequence": len(counted) * episode.sampled_tokens,
            "prompt": len(group_tokens) * group_tokens[group],
            "sum": len(counted),
            "constant": len(counted) * longest_episode,
        }
        weights.append(1 / divisors[aggregation])
    return weights


def episode_datums(
    episode: Episode, step: int, group: int, *, advantage: float, weight: float
) -> list[Datum]:
    """Returns a datum for each of an episode's traces that has sampled tokens."""
    return [
        Datum(
            tokens=trace.tokens,
            trained=trace.sampled,
            weights=np.broadcast_to(weight, trace.tokens.shape),
            advantages=np.broadcast_to(advantage, trace.tokens.shape),
            sampler_logprobs=trace.logprobs,
            lag=step - trace.versions,
            routing=trace.routing,
            group=group,
        )
        for trace in episode.traces
        if trace.sampled.any()
    ]


def with_advantages(group: Group, advantages: np.ndarray, algorithm: Algorithm) -> Group:
    """Returns the group as it is stored, with an advantage on each episode that is in the loss."""
    episodes = []
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        if _is_in_loss(episode, algorithm):
            episode = dataclasses.replace(episode, advantage=float(advantage))
        episodes.append(episode)
    return dataclasses.replace(group, episodes=tuple(episodes))


def can_be_learned(episode: Episode, algorithm: Algorithm) -> bool:
    """Returns whether an episode has sampled tokens, and is not masked for being cut off."""
    return bool(episode.sampled_tokens) and not (algorithm.mask_truncated and episode.truncated)


def _is_in_loss(episode: Episode, algorithm: Algorithm) -> bool:
    return episode.reward is not None and can_be_learned(episode, algorithm)


def _loss_episodes(
    groups: Sequence[Group], advantages: Sequence[np.ndarray], algorithm: Algorithm
) -> Iterator[LossEpisode]:
    for number, (group, found) in enumerate(zip(groups, advantages, strict=True)):
        if algorithm.mask_flat and not found.any():
            continue
        for episode, advantage in zip(group.episodes, found, strict=True):
            if _is_in_loss(episode, algorithm):
                yield LossEpisode(episode, float(advantage), number)
