"""What a run's steps say of its weights. Step s computes with version s.

A finite loss alone shows little. Weights that overflow can make a norm's output 0, and then every
token is equally likely, the loss is finite, and only the gradient is not.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from slicerl.rundir.records import Record, as_stored

RUIN = 2
"""So many strikes mean ruin. A gradient that is not finite is one, since its batch may be why."""


@dataclass(frozen=True)
class Health:
    good_until: int = -1
    """The newest version with a finite loss and gradient. Ruin never heals: older ones are good."""
    strikes: int = 0
    """Against the versions after that."""

    @property
    def is_ruined(self) -> bool:
        return self.strikes >= RUIN

    def has_ruined(self, version: int) -> bool:
        """Only a step with a finite gradient updates the weights, so later versions are equal."""
        return self.is_ruined and version > self.good_until

    def after(self, metrics: Record) -> "Health":
        metrics = as_stored(metrics)
        if _is_good(metrics):
            return Health(metrics["step"])
        return Health(self.good_until, self.strikes + _strikes(metrics))

    def with_steps(self, steps_backwards: Iterable[Record]) -> "Health":
        """Adds what stored steps say, which this may or may not have seen."""
        strikes = 0
        for metrics in steps_backwards:
            if metrics["step"] < self.good_until:
                break
            if _is_good(metrics) and metrics["step"] > self.good_until:
                return Health(metrics["step"], strikes)
            strikes += _strikes(metrics)
        return Health(self.good_until, max(self.strikes, strikes))


def _is_good(metrics: Record) -> bool:
    """A stored value that is not finite is None."""
    values = [metrics.get(name) for name in ("loss", "grad_norm", "mismatch_kl")]
    return bool(metrics.get("trained_tokens")) and None not in values


def _strikes(metrics: Record) -> int:
    if _is_good(metrics):
        return 0
    is_nan_in_learner = metrics.get("mismatch_kl", 0) is None
    is_nan_in_sampler = bool(metrics.get("sampled_tokens")) and metrics.get("entropy") is None
    if is_nan_in_learner or is_nan_in_sampler:
        return RUIN
    # A loss that is not finite on finite log-probs is a fault of the loss.
    return int(metrics.get("loss") is not None and metrics.get("grad_norm", 0) is None)
