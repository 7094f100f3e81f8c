"""Turns episodes and their advantages into datums, which are what the learner takes.

Loss weights are worked out over a whole update, so the losses of its microbatches just add up.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slicerl.algorithms.credit import count_places
from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.types import Datum, Episode, Group, ReplyCredit


class LossEpisode(NamedTuple):
    """An episode that counts in the loss, if only in the divisor of its mean."""

    episode: Episode
    """Only those of its tokens that are in the loss are marked as sampled."""
    advantage: float | Sequence[np.ndarray]
    """One for all its tokens, or an array for each trace."""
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
    return weighted_datums(counted, step, config, longest_episode, needs_all=bool(needs_all))


def weighted_datums(
    counted: Sequence[LossEpisode],
    step: int,
    config: LearnerConfig,
    longest_episode: int,
    *,
    needs_all: bool = True,
) -> list[Datum]:
    """Returns the datums of an update's episodes, or only those that have an advantage."""
    datums = []
    weights = token_weights(counted, config, longest_episode)
    for (episode, advantage, group), weight in zip(counted, weights, strict=True):
        if needs_all or advantage:
            own = episode_datums(episode, step, group, advantage=advantage, weight=weight)
            if episode.replies and not needs_all:
                own = [datum for datum in own if datum.advantages.any()]
            datums += own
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
    episode: Episode,
    step: int,
    group: int,
    *,
    advantage: float | Sequence[np.ndarray],
    weight: float,
) -> list[Datum]:
    """Returns a datum for each of an episode's traces that has sampled tokens."""
    if not isinstance(advantage, Sequence):
        advantage = [np.broadcast_to(advantage, trace.tokens.shape) for trace in episode.traces]
    return [
        Datum(
            tokens=trace.tokens,
            trained=trace.sampled,
            weights=np.broadcast_to(weight, trace.tokens.shape),
            advantages=advantages,
            sampler_logprobs=trace.logprobs,
            lag=step - trace.versions,
            routing=trace.routing,
            group=group,
        )
        for trace, advantages in zip(episode.traces, advantage, strict=True)
        if trace.sampled.any()
    ]


def with_advantages(group: Group, advantages: np.ndarray, algorithm: Algorithm) -> Group:
    """Returns the group as it is stored, with an advantage on all that is in the loss."""
    episodes = []
    for episode, found in _with_own_share(group, advantages):
        if episode.replies:
            episode = _with_reply_advantages(episode, found, algorithm)
        elif _is_in_loss(episode, algorithm):
            episode = dataclasses.replace(episode, advantage=found[0])
        episodes.append(episode)
    return dataclasses.replace(group, episodes=tuple(episodes))


def learned_part(episode: Episode, algorithm: Algorithm) -> Episode | None:
    """Returns the episode less its replies that are not to be trained, or None if none is left."""
    if episode.replies:
        kept = [reply for reply in episode.replies if _can_learn(reply, algorithm)]
        return _only_replies(episode, kept) if kept else None
    is_masked = algorithm.mask_truncated and episode.truncated
    return episode if episode.sampled_tokens and not is_masked else None


def _only_replies(episode: Episode, replies: Sequence[ReplyCredit]) -> Episode:
    """Returns the episode as if it had been given all its other replies, and not sampled them."""
    masks = [np.zeros_like(trace.sampled) for trace in episode.traces]
    for reply in replies:
        masks[reply.part][reply.start : reply.stop] = True
    traces = []
    for trace, mask in zip(episode.traces, masks, strict=True):
        logprobs = np.where(mask, trace.logprobs, 0)
        traces.append(dataclasses.replace(trace, sampled=trace.sampled & mask, logprobs=logprobs))
    return dataclasses.replace(episode, traces=tuple(traces), replies=tuple(replies))


def _is_in_loss(episode: Episode, algorithm: Algorithm) -> bool:
    return episode.reward is not None and learned_part(episode, algorithm) is not None


def _can_learn(reply: ReplyCredit, algorithm: Algorithm) -> bool:
    return reply.reward is not None and not (algorithm.mask_truncated and reply.truncated)


def _with_own_share(group: Group, advantages: np.ndarray) -> Iterator[tuple[Episode, list[float]]]:
    """Yields each episode with its one advantage, or with those of its replies."""
    remaining = iter(advantages.tolist())
    for episode in group.episodes:
        yield episode, list(itertools.islice(remaining, count_places(episode)))


def _with_reply_advantages(episode: Episode, found: list[float], algorithm: Algorithm) -> Episode:
    if episode.reward is None:
        return episode
    replies = tuple(
        reply._replace(advantage=advantage) if _can_learn(reply, algorithm) else reply
        for reply, advantage in zip(episode.replies, found, strict=True)
    )
    lengths = [
        (one.advantage, one.stop - one.start) for one in replies if one.advantage is not None
    ]
    tokens = sum(length for _, length in lengths)
    mean = sum(advantage * length for advantage, length in lengths) / tokens if tokens else None
    return dataclasses.replace(episode, replies=replies, advantage=mean)


def _loss_episodes(
    groups: Sequence[Group], advantages: Sequence[np.ndarray], algorithm: Algorithm
) -> Iterator[LossEpisode]:
    for number, (group, found) in enumerate(zip(groups, advantages, strict=True)):
        if algorithm.mask_flat and not found.any():
            continue
        shares = list(_with_own_share(group, found))
        roles_with_signal = {
            reply.role
            for episode, own in shares
            for reply, advantage in zip(episode.replies, own, strict=False)
            if advantage
        }
        for episode, own in shares:
            if episode.replies:
                replies = _with_reply_advantages(episode, own, algorithm).replies
                kept = [reply for reply in replies if reply.advantage is not None]
                if algorithm.mask_flat:
                    kept = [reply for reply in kept if reply.role in roles_with_signal]
                if kept:
                    learned = _only_replies(episode, kept)
                    yield LossEpisode(learned, _token_advantages(learned), number)
            elif _is_in_loss(episode, algorithm):
                yield LossEpisode(episode, own[0], number)


def _token_advantages(episode: Episode) -> list[np.ndarray]:
    found = [np.zeros(len(trace.tokens)) for trace in episode.traces]
    for reply in episode.replies:
        found[reply.part][reply.start : reply.stop] = reply.advantage
    return found
