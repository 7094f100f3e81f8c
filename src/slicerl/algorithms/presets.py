"""What the learner's settings amount to: an algorithm's choices, and each step's learning rate."""

import dataclasses
import math
from dataclasses import dataclass

from slicerl.config import Config, LearnerConfig


@dataclass(frozen=True)
class Clipping:
    """The choices that shape a token's loss. The others only decide its advantage and weight."""

    ratio: str
    kind: str
    against: str
    low: float
    high: float

    @staticmethod
    def of(config: Config) -> "Clipping":
        """Returns a run's clipping: its algorithm's, unless that would clip a sampler's rounding.

        In 8 bits, the sampler's probabilities are often a fifth from the learner's. PPO would give
        those tokens no gradient, so it then clips against the learner, and weighs them instead.
        With lag it does not, since only clipping against the sampler limits a stale step.
        """
        learner = config.learner
        clipping = Algorithm.of(learner).clipping
        is_ours_to_choose = learner.clip_against is None and learner.loss is None
        is_stale = config.replay.max_lag or config.replay.reuse_age
        is_only_rounded = config.sampling.is_quantized and not is_stale
        if is_only_rounded and clipping.kind == "ppo" and is_ours_to_choose:
            return dataclasses.replace(clipping, against="learner")
        return clipping


@dataclass(frozen=True)
class Algorithm:
    """An algorithm as a set of independent choices, each named after its setting."""

    baseline: str = "mean"
    scaling: str = "std"
    ratio: str = "token"
    clip: str = "ppo"
    clip_against: str = "sampler"
    clip_low: float = 0.2
    clip_high: float = 0.2
    aggregation: str = "sequence"
    mask_truncated: bool = False
    mask_flat: bool = False

    @property
    def clipping(self) -> Clipping:
        return Clipping(self.ratio, self.clip, self.clip_against, self.clip_low, self.clip_high)

    @staticmethod
    def of(config: LearnerConfig) -> "Algorithm":
        """Returns the preset that `config.algorithm` names, with the settings that override it."""
        overrides = {}
        for field in dataclasses.fields(Algorithm):
            if (value := getattr(config, field.name)) is not None:
                overrides[field.name] = value
        return dataclasses.replace(PRESETS[config.algorithm], **overrides)


PRESETS = {
    "grpo": Algorithm(),
    "rloo": Algorithm(baseline="leave_one_out", scaling="none", aggregation="sum"),
    "dr_grpo": Algorithm(scaling="none", aggregation="constant"),
    "dapo": Algorithm(clip_high=0.28, aggregation="token", mask_truncated=True, mask_flat=True),
    "gspo": Algorithm(ratio="sequence", clip_against="learner", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(clip="truncate", clip_low=1.0, clip_high=4.0, aggregation="token"),
    "scalerl": Algorithm(
        scaling="batch_advantages",
        clip="truncate",
        clip_low=1.0,
        clip_high=4.0,
        aggregation="prompt",
        mask_flat=True,
    ),
    "distill": Algorithm(aggregation="token"),
    "sft": Algorithm(clip="none", aggregation="token"),
    "dpo": Algorithm(clip="none", aggregation="sum"),
}


def scheduled_rate(config: LearnerConfig, step: int, steps: int) -> float:
    """Returns the learning rate of a step, in a run of `steps`.

    It follows the run's step and not a count of updates, so a skipped update does not shift it.
    """
    if step < config.warmup_steps:
        return config.learning_rate * (step + 1) / config.warmup_steps
    done = (step - config.warmup_steps) / (steps - config.warmup_steps)
    share = {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    floor = config.min_learning_rate
    return floor + (config.learning_rate - floor) * share[config.decay]
