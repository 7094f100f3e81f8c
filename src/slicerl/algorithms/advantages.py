"""How much better each of a group's episodes did than the others."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.errors import InputError

_STD_FLOOR = 1e-6


def advantages(rewards: Sequence[float | None], config: LearnerConfig) -> np.ndarray:
    """An episode that could not be graded has no advantage, and no say in the others'."""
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
