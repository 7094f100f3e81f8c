"""How much better each of a group's episodes did than the others."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.errors import InputError
from slicerl.types import Episode, Group

# Part: DAPO's soft penalty for replies that come close to the limit on their length.


def length_penalty(episode: Episode, config: LearnerConfig, max_new_tokens: int) -> float:
    """What is taken off the reward. It rises evenly over the last `overlong_tokens`."""
    if not config.overlong_tokens:
        return 0.0
    excess = _longest_reply(episode) - (max_new_tokens - config.overlong_tokens)
    return config.overlong_penalty * min(max(excess / config.overlong_tokens, 0.0), 1.0)


def _longest_reply(episode: Episode) -> int:
    longest = 0
    for trace in episode.traces:
        edges = np.flatnonzero(np.diff(trace.sampled, prepend=False, append=False))
        longest = max(longest, int((edges[1::2] - edges[::2]).max(initial=0)))
    return longest


_STD_FLOOR = 1e-6


def step_advantages(
    groups: Sequence[Group], config: LearnerConfig, max_new_tokens: int
) -> list[np.ndarray]:
    """For each group, those of its episodes."""

    def reward_of(episode: Episode) -> float | None:
        if episode.reward is None:
            return None
        return episode.reward - length_penalty(episode, config, max_new_tokens)

    rewards = [[reward_of(episode) for episode in group.episodes] for group in groups]
    found = [advantages(of_group, config) for of_group in rewards]
    algorithm = Algorithm.of(config)
    has_signal = any(of_group.any() for of_group in found)
    if config.advantages or not has_signal or not algorithm.scaling.startswith("batch"):
        return found
    divisor = _spread(rewards, found, algorithm) + _STD_FLOOR
    return [of_group / divisor for of_group in found]


def _spread(
    rewards: list[list[float | None]], centred: list[np.ndarray], algorithm: Algorithm
) -> float:
    """The standard deviation of all of a step's rewards, or of the advantages in its loss."""
    values: list[float] = []
    for of_group, found in zip(rewards, centred, strict=True):
        if algorithm.scaling == "batch":
            values += [reward for reward in of_group if reward is not None]
        elif found.any() or not algorithm.mask_flat:
            values += list(found[[reward is not None for reward in of_group]])
    return float(np.std(values, ddof=1))


def advantages(rewards: Sequence[float | None], config: LearnerConfig) -> np.ndarray:
    """Within one group, before any scaling by the batch.

    An episode that could not be graded has no advantage, and no say in the others'.
    """
    values = np.array([math.nan if reward is None else reward for reward in rewards], np.float64)
    graded = np.isfinite(values)
    result = np.zeros(len(values))
    if not graded.any():
        return result
    if config.advantages is None:
        result[graded] = _relative(values[graded], Algorithm.of(config))
    else:
        result[graded] = _checked(config.advantages, values[graded])
    return result


def _relative(rewards: np.ndarray, algorithm: Algorithm) -> np.ndarray:
    # Tested on the rewards themselves: the mean of equal numbers can round to a different one.
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if algorithm.baseline == "leave_one_out":
        centred *= len(rewards) / (len(rewards) - 1)
    if algorithm.scaling == "std":
        centred /= rewards.std(ddof=1) + _STD_FLOOR
    return centred


def _checked(own: Callable[[np.ndarray], object], rewards: np.ndarray) -> np.ndarray:
    found = np.asarray(own(rewards), np.float64)
    if found.shape != rewards.shape or not np.isfinite(found).all():
        raise InputError(
            f"learner.advantages returned {found.tolist()} for the rewards {rewards.tolist()}.",
            "Return one finite number for each reward, also when they are all equal.",
        )
    return found
