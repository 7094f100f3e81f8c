"""Turns a step's forward and backward passes into its metrics, for any training loop."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence

from slicerl.learner.client import PassMetrics
from slicerl.rundir.records import Record

log = logging.getLogger(__name__)


def summed(passes: Sequence[PassMetrics], *, has_reference: bool = False) -> Record:
    """Returns the metrics of passes whose gradients add up: the loss's sum, and means of tokens."""
    sums: dict[str, float] = defaultdict(float, clipped=0.0, mismatch_kl=0.0)
    for one in passes:
        means = {"clipped": one.clipped, "mismatch_kl": one.mismatch_kl}
        if has_reference:
            means["kl"] = one.kl
        means |= {f"loss/{name}": value for name, value in one.own.items()}
        for name, mean in (means | one.routing).items():
            sums[name] += mean * one.trained_tokens
    tokens = sum(one.trained_tokens for one in passes)
    return {
        "loss": float(sum(one.loss for one in passes)),
        "grad_norm": passes[-1].grad_norm if passes else 0.0,
        "trained_tokens": tokens,
        **{name: total / max(1, tokens) for name, total in sums.items()},
    }


def warn_if_not_finite(step: int, metrics: Record) -> None:
    """Says what became of a step whose gradient is not finite."""
    if math.isfinite(metrics["grad_norm"]):
        return
    if metrics["updated"]:
        log.warning("Step %d: a gradient is not finite, so its later updates were not made.", step)
    else:
        message = "Step %d: the gradient is not finite, so the weights were left as they were."
        log.warning(message, step)
