"""Advantages: how much better each episode did than the others of its group."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.errors import InputError
from slicerl.types import Episode, Group

_STD_FLOOR = 1e-6


def step_advantages(
    groups: Sequence[Group], config: LearnerConfig, max_new_tokens: int
) -> list[np.ndarray]:
    """Returns the advantages of each group's episodes, after length penalty and batch scaling."""
    rewards = [_penalized(group.episodes, config, max_new_tokens) for group in groups]
    found = [advantages(in_group, config) for in_group in rewards]
    algorithm = Algorithm.of(config)
    has_signal = any(in_group.any() for in_group in found)
    if config.advantages or not has_signal or not algorithm.scaling.startswith("batch"):
        return found
    divisor = _batch_std(rewards, found, algorithm) + _STD_FLOOR
    return [in_group / divisor for in_group in found]


def advantages(rewards: Sequence[float | None], config: LearnerConfig) -> np.ndarray:
    """Returns the advantages of one group's rewards, before any scaling by the batch.

    An episode that could not be graded gets 0, and does not affect the others.
    """
    values = np.array([math.nan if reward is None else reward for reward in rewards], np.float64)
    graded = np.isfinite(values)
    result = np.zeros(len(values))
    if not graded.any():
        return result
    if config.advantages is None:
        result[graded] = _relative(values[graded], Algorithm.of(config))
    else:
        result[graded] = _own_advantages(config.advantages, values[graded])
    return result


def length_penalty(episode: Episode, config: LearnerConfig, max_new_tokens: int) -> float:
    """Returns what DAPO's soft length penalty takes off an episode's reward.

    It rises evenly over the last `overlong_tokens` tokens that a reply may have.
    """
    if not config.overlong_tokens:
        return 0.0
    excess = _longest_reply(episode) - (max_new_tokens - config.overlong_tokens)
    return config.overlong_penalty * min(max(excess / config.overlong_tokens, 0.0), 1.0)


def _penalized(
    episodes: Sequence[Episode], config: LearnerConfig, max_new_tokens: int
) -> list[float | None]:
    """Returns the rewards less the length penalty, which must not make a limit the better end."""
    rewards = {
        index: episode.reward - length_penalty(episode, config, max_new_tokens)
        for index, episode in enumerate(episodes)
        if episode.reward is not None
    }
    finished = [rewards[index] for index in rewards if not episodes[index].takes_worst_reward]
    for index, reward in rewards.items():
        if episodes[index].takes_worst_reward:
            rewards[index] = min([reward, *finished])
    return [rewards.get(index) for index in range(len(episodes))]


def _relative(rewards: np.ndarray, algorithm: Algorithm) -> np.ndarray:
    # The mean of equal numbers can round to another number, so compare the rewards themselves.
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if algorithm.baseline == "leave_one_out":
        centred *= len(rewards) / (len(rewards) - 1)
    if algorithm.scaling == "std":
        centred /= rewards.std(ddof=1) + _STD_FLOOR
    return centred


def _own_advantages(own: Callable[[np.ndarray], object], rewards: np.ndarray) -> np.ndarray:
    """Calls the user's `learner.advantages`, and checks what it returns."""
    found = np.asarray(own(rewards), np.float64)
    if found.shape != rewards.shape or not np.isfinite(found).all():
        raise InputError(
            f"learner.advantages returned {found.tolist()} for the rewards {rewards.tolist()}.",
            "Return one finite number for each reward, also when they are all equal.",
        )
    return found


def _batch_std(
    rewards: list[list[float | None]], centred: list[np.ndarray], algorithm: Algorithm
) -> float:
    """Returns the standard deviation of a step's rewards, or of the advantages in its loss."""
    values: list[float] = []
    for in_group, found in zip(rewards, centred, strict=True):
        if algorithm.scaling == "batch":
            values += [reward for reward in in_group if reward is not None]
        elif found.any() or not algorithm.mask_flat:
            values += list(found[[reward is not None for reward in in_group]])
    return float(np.std(values, ddof=1))


def _longest_reply(episode: Episode) -> int:
    longest = 0
    for trace in episode.traces:
        edges = np.flatnonzero(np.diff(trace.sampled, prepend=False, append=False))
        longest = max(longest, int((edges[1::2] - edges[::2]).max(initial=0)))
    return longest
