"""What a run's steps say of its weights. Step s computes with version s."""

from collections.abc import Iterable
from dataclasses import dataclass

from slicerl.rundir.records import Record, as_stored


@dataclass(frozen=True)
class Health:
    good_until: int = -1
    """The newest version on which a loss was finite. Overflow never heals: older ones are good."""
    is_ruined: bool = False
    """Whether the model's output has since been seen not to be finite."""

    @staticmethod
    def of(steps_backwards: Iterable[Record]) -> "Health":
        is_ruined = False
        for metrics in steps_backwards:
            if _has_finite_loss(metrics):
                return Health(metrics["step"], is_ruined)
            is_ruined = is_ruined or _has_ruined_output(metrics)
        return Health(is_ruined=is_ruined)

    def after(self, metrics: Record) -> "Health":
        metrics = as_stored(metrics)
        if _has_finite_loss(metrics):
            return Health(metrics["step"])
        return Health(self.good_until, self.is_ruined or _has_ruined_output(metrics))

    def has_ruined(self, version: int) -> bool:
        """Only a step with a finite loss updates the weights, so all later versions are equal."""
        return self.is_ruined and version > self.good_until


def _has_finite_loss(metrics: Record) -> bool:
    """A stored value that is not finite is None."""
    values = metrics.get("loss"), metrics.get("mismatch_kl")
    return bool(metrics.get("trained_tokens")) and None not in values


def _has_ruined_output(metrics: Record) -> bool:
    """The loss does not tell, since a user's own can be NaN on healthy weights."""
    in_learner = metrics.get("mismatch_kl", 0) is None
    in_sampler = bool(metrics.get("sampled_tokens")) and metrics.get("entropy") is None
    return in_learner or in_sampler
