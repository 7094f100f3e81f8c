"""The loss of one microbatch, and the sums that are logged beside it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from slicerl.algorithms.losses import LossInputs, is_clipped, kl_estimate, policy_loss
from slicerl.errors import InputError
from slicerl.kernels.interface import TokenScores
from slicerl.learner.packing import Microbatch
from slicerl.learner.spec import LearnerSpec, OwnLoss

# Part: What is logged of a model's routing.
#
# It counts the inputs that predict trained tokens. So neither padding nor a shared prompt changes
# it.

type Choices = Int[Array, "row token layer choice"]


class RoutingSums(NamedTuple):
    """They add up over microbatches."""

    load: Int[Array, "layer expert"]
    differed: Int[Array, ""] | None
    """Tokens for which, in some layer, the learner would choose other experts than the sampler."""

    @staticmethod
    def of(
        own: Choices,
        recorded: Choices | None,
        used: Choices,
        counted: Bool[Array, "row token"],
        experts: int,
    ) -> "RoutingSums":
        is_used = (used[..., None] == jnp.arange(experts)) & counted[..., None, None, None]
        load = is_used.sum((0, 1, 3))
        if recorded is None:
            return RoutingSums(load, None)
        was_recorded = (own[..., None] == recorded[..., None, :]).any(-1)
        return RoutingSums(load, (counted & ~was_recorded.all((2, 3))).sum())

    def metrics(self, tokens: int) -> dict[str, float]:
        busiest = self.load.max(1) / self.load.mean(1)
        metrics = {"expert_imbalance": float(busiest.mean())}
        if self.differed is not None:
            metrics["routing_differed"] = int(self.differed) / tokens
        return metrics


class Sums(NamedTuple):
    """Totals over trained tokens, which add up over microbatches."""

    loss: Float32[Array, ""]
    clipped: Int[Array, ""]
    kl: Float32[Array, ""]
    tokens: Int[Array, " lag"]
    mismatch: Float32[Array, " lag"]
    own: dict[str, Float32[Array, ""]]
    """The metrics of the user's loss."""
    routing: RoutingSums | None = None

    def of_one_copy(self, copies: int) -> "Sums":
        """Where each row was counted by all the chips that share it."""
        return Sums(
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
    spec: LearnerSpec,
) -> Sums:
    real = batch.sequence > 0
    current = jax.lax.stop_gradient(scores.logprobs)
    if spec.is_supervised:  # No sampler was involved.
        batch = batch._replace(sampler_logprobs=current)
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
    if spec.own_loss is None:
        losses = jax.vmap(policy_loss, (0, 0, None))(tokens, old, spec.clipping)
    else:
        losses, own = _own_losses(spec.own_loss, tokens)

    kl = jnp.zeros_like(scores.logprobs)
    if reference_logprobs is not None:
        kl = kl_estimate(scores.logprobs, reference_logprobs)
    if spec.kl_coef:
        losses += spec.kl_coef * kl
    if spec.entropy_coef:
        losses -= spec.entropy_coef * scores.entropy
    loss = jnp.where(real, losses * batch.weights, 0).sum()

    clipped = real & jax.vmap(is_clipped, (0, 0, None))(tokens, old, spec.clipping)
    of_lag = real[..., None] & (batch.lag[..., None] == jnp.arange(spec.lags))
    mismatch = kl_estimate(batch.sampler_logprobs, scores.logprobs)
    return Sums(
        loss=loss,
        clipped=clipped.sum(),
        kl=kl.sum(),
        tokens=of_lag.sum((0, 1)),
        mismatch=jnp.where(of_lag, mismatch[..., None], 0).sum((0, 1)),
        own={name: jnp.where(real, value, 0).sum(dtype=jnp.float32) for name, value in own.items()},
    )


def _own_losses(loss: OwnLoss, tokens: LossInputs) -> tuple[Array, dict[str, Array]]:
    found: Any = jax.vmap(loss)(tokens)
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
