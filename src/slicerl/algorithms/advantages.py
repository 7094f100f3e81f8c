"""Algorithms as presets over independent choices, and what they make of a step's rewards. No JAX here."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slicerl.config import LearnerConfig
from slicerl.errors import InputError
from slicerl.types import Episode, Group

_STD_FLOOR = 1e-6


@dataclass(frozen=True)
class Algorithm:
    baseline: str = "mean"
    scaling: str = "std"
    ratio: str = "token"
    clip: str = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    aggregation: str = "sequence"
    mask_truncated: bool = False
    mask_flat: bool = False

    @staticmethod
    def of(config: LearnerConfig) -> "Algorithm":
        chosen = {
            field.name: getattr(config, field.name) for field in dataclasses.fields(Algorithm)
        }
        overrides = {name: value for name, value in chosen.items() if value is not None}
        return dataclasses.replace(PRESETS[config.algorithm], **overrides)


PRESETS = {
    "grpo": Algorithm(),
    "rloo": Algorithm(baseline="leave_one_out", scaling="none", aggregation="sum"),
    "dr_grpo": Algorithm(scaling="none", aggregation="constant"),
    "dapo": Algorithm(clip_high=0.28, aggregation="token", mask_truncated=True, mask_flat=True),
    "gspo": Algorithm(ratio="sequence", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(clip="truncate", clip_low=1.0, clip_high=4.0, aggregation="token"),
}


class Example(NamedTuple):
    """An episode as the learner sees it. The step's loss is the sum of `weight` times each sampled token's loss."""

    episode: Episode
    advantage: float
    weight: float


def advantages(rewards: Sequence[float | None], config: LearnerConfig) -> np.ndarray:
    """An episode that could not be graded has no advantage, and no say in the others'."""
    graded = [i for i, reward in enumerate(rewards) if reward is not None and math.isfinite(reward)]
    values = np.array([rewards[i] for i in graded], np.float64)
    result = np.zeros(len(rewards))
    if config.advantages is not None and graded:
        own = np.asarray(config.advantages(values), np.float64)
        if own.shape != values.shape or not np.isfinite(own).all():
            raise InputError(
                f"learner.advantages returned {own.tolist()} for the rewards {values.tolist()}.",
                "Return one finite number for each reward, also when they are all equal.",
            )
        result[graded] = own
    # Tested on the rewards themselves: the mean of equal numbers can round to a different one.
    elif graded and values.min() < values.max():
        algorithm = Algorithm.of(config)
        centred = values - values.mean()
        if algorithm.baseline == "leave_one_out":
            centred *= len(values) / (len(values) - 1)
        result[graded] = (
            centred / (values.std(ddof=1) + _STD_FLOOR) if algorithm.scaling == "std" else centred
        )
    return result


def weigh(
    groups: Sequence[Group], config: LearnerConfig, longest_episode: int
) -> list[list[Example]]:
    """Each group's episodes that count in the loss. The weights span the whole step, so microbatches just add up."""
    algorithm = Algorithm.of(config)
    counted = []
    for group in groups:
        found = advantages([episode.reward for episode in group.episodes], config)
        is_masked = algorithm.mask_flat and not found.any()
        counted.append(
            [
                (episode, float(advantage))
                for episode, advantage in zip(group.episodes, found, strict=True)
                if episode.reward is not None and episode.sampled_tokens
                if not is_masked and not (algorithm.mask_truncated and episode.truncated)
            ]
        )
    lengths = [episode.sampled_tokens for group in counted for episode, _ in group]
    episodes, tokens = len(lengths), sum(lengths)

    def weight(episode: Episode) -> float:
        per_episode = {"sequence": episode.sampled_tokens, "sum": 1, "constant": longest_episode}
        return 1 / (
            tokens
            if algorithm.aggregation == "token"
            else episodes * per_episode[algorithm.aggregation]
        )

    return [
        [Example(episode, advantage, weight(episode)) for episode, advantage in group]
        for group in counted
    ]


def with_gradient(
    groups: Sequence[Sequence[Example]], config: LearnerConfig
) -> list[list[Example]]:
    """Leaves out what cannot move the weights, so that a group with no signal costs no compute."""
    needs_all = config.kl_coef or config.entropy_coef or config.loss is not None
    kept = [[example for example in group if example.advantage or needs_all] for group in groups]
    return [group for group in kept if group]


def learning_rate(config: LearnerConfig, step: int, steps: int) -> float:
    """A function of the run's step, so that a skipped update or a resume does not shift the schedule."""
    if step < config.warmup_steps:
        return config.learning_rate * (step + 1) / config.warmup_steps
    done = (step - config.warmup_steps) / (steps - config.warmup_steps)
    share = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * share[config.decay]
