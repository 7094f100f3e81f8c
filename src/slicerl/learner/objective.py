"""The loss of one microbatch, and the sums that are logged beside it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from slicerl.algorithms.losses import LossInputs, is_clipped, kl_estimate, policy_loss
from slicerl.errors import InputError
from slicerl.kernels.interface import Kernels, Targets, TokenScores
from slicerl.learner.packing import Microbatch
from slicerl.learner.spec import LearnerSpec
from slicerl.model import forward
from slicerl.model.modules import Decoder


class Sums(NamedTuple):
    """Totals over trained tokens, which add up over microbatches."""

    loss: Float32[Array, ""]
    clipped: Int[Array, ""]
    kl: Float32[Array, ""]
    tokens: Int[Array, " lag"]
    mismatch: Float32[Array, " lag"]


def score(
    model: Decoder,
    batch: Microbatch[Array],
    spec: LearnerSpec,
    kernels: Kernels,
    gradient_sum: Decoder | None = None,
) -> TokenScores:
    """Each trained token's log-prob, and its distribution's entropy if the loss can use that."""
    attend = kernels.packed_attention(batch.visible_until, spec.longest_sequence)
    hidden = forward.scanned(model, batch.tokens, batch.positions, attend, kernels, gradient_sum)
    real = batch.sequence > 0
    targets = Targets(jnp.take_along_axis(hidden, batch.source[..., None], 1), batch.target, real)
    with_entropy = bool(spec.entropy_coef) or spec.own_loss is not None
    scores = kernels.head_logprobs(
        targets, model.head_weight, spec.to_logits, with_entropy=with_entropy
    )
    return scores._replace(logprobs=jnp.where(real, scores.logprobs, 0))


def microbatch_loss(
    scores: TokenScores,
    reference_logprobs: Float32[Array, "row token"] | None,
    batch: Microbatch[Array],
    spec: LearnerSpec,
) -> tuple[Float32[Array, ""], Sums]:
    real = batch.sequence > 0
    tokens = LossInputs(
        logprobs=scores.logprobs,
        sampler_logprobs=batch.sampler_logprobs,
        advantages=batch.advantages,
        entropy=scores.entropy,
        lag=batch.lag,
        sequence=batch.sequence,
    )
    current = jax.lax.stop_gradient(scores.logprobs)
    old = jnp.where(jnp.isnan(batch.old_logprobs), current, batch.old_logprobs)
    if spec.own_loss is None:
        losses = jax.vmap(policy_loss, (0, 0, None))(tokens, old, spec.clipping)
    else:
        losses = jax.vmap(spec.own_loss)(tokens)
    if jnp.shape(losses) != real.shape:
        cause = "learner.loss did not return one value for each token."
        raise InputError(cause, "Do not sum or average them.")

    kl = jnp.zeros_like(scores.logprobs)
    if reference_logprobs is not None:
        kl = kl_estimate(scores.logprobs, reference_logprobs)
        losses += spec.kl_coef * kl
    if spec.entropy_coef:
        losses -= spec.entropy_coef * scores.entropy
    loss = jnp.where(real, losses * batch.weights, 0).sum()

    clipped = real & jax.vmap(is_clipped, (0, 0, None))(tokens, old, spec.clipping)
    of_lag = real[..., None] & (batch.lag[..., None] == jnp.arange(spec.lags))
    mismatch = kl_estimate(batch.sampler_logprobs, scores.logprobs)
    return loss, Sums(
        loss=loss,
        clipped=clipped.sum(),
        kl=kl.sum(),
        tokens=of_lag.sum((0, 1)),
        mismatch=jnp.where(of_lag, mismatch[..., None], 0).sum((0, 1)),
    )
