"""The SDK's losses: what each takes, and its value and slope for given log-probs.

The learner computes the gradient of those that it knows in one pass. For the others, a first pass
gives the log-probs, and cross-entropy with the negated slopes as weights then has their gradient.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from slicerl.errors import InputError

_LOW, _HIGH = "clip_low_threshold", "clip_high_threshold"
_OPTIONS: dict[str, dict[str, float | None]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": {_LOW: 0.8, _HIGH: 1.2},
    "cispo": {_LOW: 0.0, _HIGH: 4.0},
    "dro": {"beta": None},
    "gspo": {_LOW: 1 - 3e-4, _HIGH: 1 + 4e-4},
}
"""The keys of each loss's `loss_fn_config`, with Tinker's defaults."""
_LARGEST_LOG_RATIO = 20.0
"""As in the learner's losses."""

type Inputs = Mapping[str, np.ndarray]
"""A datum's `loss_fn_inputs` but for the targets. Each has an entry for each target."""


@dataclass(frozen=True)
class TinkerLoss:
    """One of the SDK's losses, with its options."""

    name: str
    options: Mapping[str, float]

    @staticmethod
    def of(name: str, given: Mapping[str, float | str]) -> "TinkerLoss":
        if name not in _OPTIONS:
            raise InputError(
                f"The loss {name!r:.60} is not served.",
                f"Set loss_fn to one of {', '.join(_OPTIONS)}, or use forward_backward_custom.",
            )
        options = {}
        for key, value in {**_OPTIONS[name], **given}.items():
            if key not in _OPTIONS[name]:
                known = " and ".join(_OPTIONS[name]) or "none"
                cause = f"The loss {name} has no option {key!r:.60}."
                raise InputError(cause, f"Leave it out of loss_fn_config. It takes {known}.")
            if not isinstance(value, float) or not 0 <= value < math.inf:
                cause = f"The option {key} of the loss {name} is {value!r:.60}."
                raise InputError(cause, "Give a number of 0 or more, in loss_fn_config.")
            options[key] = value
        loss = TinkerLoss(name, options)
        if loss.bounds and not loss.bounds[0] <= 1 <= loss.bounds[1]:
            raise InputError(
                f"The clip thresholds {loss.bounds} do not enclose 1.",
                "Give the bounds of the ratio itself, such as 0.8 and 1.2.",
            )
        return loss

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The lowest and the highest importance ratio, if it clips."""
        return (self.options[_LOW], self.options[_HIGH]) if _LOW in self.options else None

    @property
    def takes_two_passes(self) -> bool:
        return self.name in ("dro", "gspo")

    @property
    def inputs(self) -> list[str]:
        """The `loss_fn_inputs` that it needs beside the targets."""
        return ["weights"] if self.name == "cross_entropy" else ["logprobs", "advantages"]

    def check(self, inputs: Inputs, who: str) -> None:
        """Raises InputError unless a datum has just the inputs that this loss reads."""
        optional = ["sequence_ratio_mask"] if self.name == "gspo" else []
        if not {*self.inputs} <= inputs.keys() <= {*self.inputs, *optional}:
            raise InputError(
                f"{who} has the loss_fn_inputs {['target_tokens', *sorted(inputs)]!r:.200}.",
                f"For {self.name}, give {['target_tokens', *self.inputs, *optional]}.",
            )

    def evaluate(self, logprobs: np.ndarray, inputs: Inputs) -> tuple[float, np.ndarray]:
        """Returns a datum's loss, and the derivative of that by each of its log-probs."""
        logprobs = logprobs.astype(np.float64)
        if self.name == "cross_entropy":
            return -float(inputs["weights"] @ logprobs), -inputs["weights"]
        advantages = inputs["advantages"]
        is_sampled = counted(inputs)
        log_ratio = np.where(is_sampled, logprobs - inputs["logprobs"], 0)
        if self.name == "dro":
            penalty = self.options["beta"] * log_ratio
            return float(penalty @ log_ratio / 2 - advantages @ logprobs), penalty - advantages
        if self.name == "gspo":
            in_ratio = inputs.get("sequence_ratio_mask", is_sampled) != 0
            log_ratio[:] = log_ratio[in_ratio].mean() if in_ratio.any() else 0
        ratio = np.exp(np.minimum(log_ratio, _LARGEST_LOG_RATIO))
        gain = ratio * advantages
        clipped_gain = np.clip(ratio, *self.bounds) * advantages if self.bounds else gain
        if self.name == "cispo":
            return -float(clipped_gain @ logprobs), -clipped_gain
        slopes = np.where(clipped_gain < gain, 0, -gain)
        return -float(np.minimum(gain, clipped_gain).sum()), slopes


def counted(inputs: Inputs) -> np.ndarray:
    """Returns which targets have a part in the loss. Clients pad a prompt's inputs with zeros."""
    return np.any([values != 0 for values in inputs.values()], axis=0)
