"""The loss of a microbatch, and the sums that are logged beside it, from its tokens' scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from slicerl.algorithms.losses import (
    LossInputs,
    PerToken,
    chosen_loss,
    is_clipped,
    kl_estimate,
    policy_loss,
)
from slicerl.algorithms.presets import Clipping
from slicerl.errors import InputError
from slicerl.kernels.interface import TokenScores
from slicerl.learner.packing import Microbatch
from slicerl.learner.scoring import RoutingSums
from slicerl.worker.job import Job

type OwnLoss = Callable[..., PerToken | tuple[PerToken, dict[str, PerToken]]]
"""It takes `LossInputs`, and the parameters of its call as keywords."""

# Metrics have room for this many lags, so that runs which differ only in lag share a program.
_LEAST_LAGS = 8


@dataclass(frozen=True, kw_only=True)
class Objective:
    """All of a job that the loss and its metrics depend on."""

    is_supervised: bool
    lags: int
    """How many lags the metrics have room for."""
    clipping: Clipping
    own_loss: OwnLoss | None
    kl_coef: float
    entropy_coef: float

    @staticmethod
    def of(job: Job) -> "Objective":
        config = job.config
        return Objective(
            is_supervised=job.is_supervised,
            lags=max(_LEAST_LAGS, config.replay.max_lag + config.replay.reuse_age + 1),
            clipping=Clipping.of(config),
            own_loss=config.learner.loss,
            kl_coef=config.learner.kl_coef,
            entropy_coef=config.learner.entropy_coef,
        )

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef) or self.own_loss is not None


class MicrobatchSums(NamedTuple):
    """The loss and its metrics as totals over trained tokens, which add up over microbatches."""

    loss: Float32[Array, ""]
    clipped: Int[Array, ""]
    kl: Float32[Array, ""]
    tokens: Int[Array, " lag"]
    mismatch: Float32[Array, " lag"]
    own: dict[str, Float32[Array, ""]]
    """The metrics of the user's loss."""
    routing: RoutingSums | None = None
    logprobs: Float32[Array, "row token"] | None = None
    """No sum, but the pass's log-probs, for a batch with `parameters`."""

    def per_copy(self, copies: int) -> "MicrobatchSums":
        """Corrects the sums of rows that each of `copies` chips has counted."""
        return MicrobatchSums(
            loss=self.loss / copies,
            clipped=self.clipped // copies,
            kl=self.kl / copies,
            tokens=self.tokens // copies,
            mismatch=self.mismatch / copies,
            own={name: total / copies for name, total in self.own.items()},
        )


def microbatch_loss(
    scores: TokenScores,
    reference_logprobs: Float32[Array, "row token"] | None,
    batch: Microbatch[Array],
    objective: Objective,
) -> MicrobatchSums:
    """Returns the weighted sum of the tokens' losses, with the sums that are logged beside it."""
    real = batch.sequence > 0
    current = jax.lax.stop_gradient(scores.logprobs)
    if objective.is_supervised:  # Nothing was sampled, so there is no mismatch.
        batch = batch._replace(sampler_logprobs=current)
    if batch.parameters is not None:  # The user's own datums.
        real &= batch.weights != 0
        has_none = jnp.isnan(batch.sampler_logprobs)
        batch = batch._replace(
            sampler_logprobs=jnp.where(has_none, current, batch.sampler_logprobs)
        )
    tokens = LossInputs(
        logprobs=scores.logprobs,
        sampler_logprobs=batch.sampler_logprobs,
        advantages=batch.advantages,
        entropy=scores.entropy,
        lag=batch.lag,
        sequence=batch.sequence,
        reference=reference_logprobs,
    )
    old = jnp.where(jnp.isnan(batch.old_logprobs), current, batch.old_logprobs)
    own: dict[str, Array] = {}
    clipped = jax.vmap(is_clipped, (0, 0, None))(tokens, old, objective.clipping)
    if objective.own_loss is not None:
        losses, own = _own_losses(objective.own_loss, tokens, batch.parameters or {})
    elif batch.parameters is not None:
        losses, clipped = jax.vmap(chosen_loss)(tokens, batch.parameters)
    else:
        losses = jax.vmap(policy_loss, (0, 0, None))(tokens, old, objective.clipping)

    kl = jnp.zeros_like(scores.logprobs)
    if reference_logprobs is not None:
        kl = kl_estimate(scores.logprobs, reference_logprobs)
    if objective.kl_coef:
        losses += objective.kl_coef * kl
    if objective.entropy_coef:
        losses -= objective.entropy_coef * scores.entropy
    loss = jnp.where(real, losses * batch.weights, 0).sum()

    has_lag = real[..., None] & (batch.lag[..., None] == jnp.arange(objective.lags))
    mismatch = kl_estimate(batch.sampler_logprobs, scores.logprobs)
    return MicrobatchSums(
        loss=loss,
        clipped=(real & clipped).sum(),
        kl=jnp.where(real, kl, 0).sum(),
        tokens=has_lag.sum((0, 1)),
        mismatch=jnp.where(has_lag, mismatch[..., None], 0).sum((0, 1)),
        own={name: jnp.where(real, value, 0).sum(dtype=jnp.float32) for name, value in own.items()},
    )


def _own_losses(
    loss: OwnLoss, tokens: LossInputs, parameters: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """Calls the user's loss on each row, and checks the shapes of its losses and metrics."""
    found: Any = jax.vmap(loss)(tokens, **{name: rows[:, 0] for name, rows in parameters.items()})
    has_metrics = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict)
    losses, metrics = found if has_metrics else (found, {})
    if getattr(losses, "shape", None) != tokens.logprobs.shape:
        raise InputError(
            "learner.loss did not return one value for each token.",
            'Do not sum or average them. With metrics, return `losses, {"name": values}`.',
        )
    for name, values in metrics.items():
        if getattr(values, "shape", None) != tokens.logprobs.shape:
            raise InputError(
                f"The metric {name!r} of learner.loss does not have one value for each token.",
                "Do not sum or average it: rows hold padding. Its mean over the step is logged.",
            )
    return losses, metrics
