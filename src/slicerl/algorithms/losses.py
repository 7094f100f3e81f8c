"""The loss of each sampled token, as a pure function."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from slicerl.algorithms.presets import Clipping
from slicerl.errors import InputError

type PerToken = Float32[Array, " token"]

# Keeps exp() finite, so that one wild token cannot turn a whole gradient into NaN.
_LARGEST_LOG_RATIO = 20.0
# Truncates the importance weight that covers the gap between the sampler and the learner.
_LARGEST_WEIGHT = 2.0


class LossInputs(NamedTuple):
    """The sampled tokens of one packed row, as a loss sees them. Padding is masked afterwards."""

    logprobs: PerToken
    """The log-probs under the weights being trained, at the sampling temperature."""
    sampler_logprobs: PerToken
    """The log-probs that the sampler recorded."""
    advantages: PerToken
    entropy: PerToken
    lag: Int[Array, " token"]
    """By how many versions the weights that sampled the token trail the learner's."""
    sequence: Int[Array, " token"]
    """A number that the tokens of one sequence share."""
    reference: PerToken | None = None

    @property
    def reference_logprobs(self) -> PerToken:
        """The log-probs under the weights that the run started from."""
        if self.reference is None:
            raise InputError(
                "learner.loss reads reference_logprobs, which this run does not compute.",
                "Set learner.reference_logprobs to true.",
            )
        return self.reference

    def sequence_mean(self, values: PerToken) -> PerToken:
        """Returns, for each token, the mean of `values` over its sequence."""
        with_ones = jnp.stack([values, jnp.ones_like(values)], -1)
        sums = jax.ops.segment_sum(with_ones, self.sequence, len(values) + 1)
        return sums[self.sequence, 0] / sums[self.sequence, 1]


def policy_loss(tokens: LossInputs, old_logprobs: PerToken, clipping: Clipping) -> PerToken:
    """Returns each token's policy-gradient loss.

    `old_logprobs` are the learner's own, from before the step's first update.
    """
    if clipping.kind == "none":
        return -tokens.advantages * tokens.logprobs
    losses = _clipped_loss(tokens, _ratio(tokens, old_logprobs, clipping), clipping)
    if clipping.against == "sampler":
        return losses
    gap = jnp.minimum(old_logprobs - tokens.sampler_logprobs, math.log(_LARGEST_WEIGHT))
    return jnp.exp(gap) * losses


def chosen_loss(
    tokens: LossInputs, parameters: dict[str, PerToken]
) -> tuple[PerToken, Bool[Array, " token"]]:
    """Returns each token's loss and whether it is clipped, by the parameters of a `LossChoice`.

    They choose the kind of clipping at run time, so one program serves every built-in loss.
    """
    low, high = cast(tuple[float, float], (parameters["clip_low"], parameters["clip_high"]))
    kinds = [Clipping("token", kind, "sampler", low, high) for kind in ("none", "ppo", "truncate")]
    is_chosen = [parameters[clipping.kind] > 0 for clipping in kinds]
    old = tokens.sampler_logprobs
    losses = jnp.select(is_chosen, [policy_loss(tokens, old, clipping) for clipping in kinds])
    return losses, ~is_chosen[0] & is_clipped(tokens, old, kinds[1])


def is_clipped(
    tokens: LossInputs, old_logprobs: PerToken, clipping: Clipping
) -> Bool[Array, " token"]:
    """Returns whether each token's importance ratio lies outside the clipping bounds."""
    if clipping.kind == "none":
        return jnp.zeros_like(tokens.logprobs, bool)
    ratio = _ratio(tokens, old_logprobs, clipping)
    return (ratio < 1 - clipping.low) | (ratio > 1 + clipping.high)


def _clipped_loss(tokens: LossInputs, ratio: PerToken, clipping: Clipping) -> PerToken:
    bounded = jnp.clip(ratio, 1 - clipping.low, 1 + clipping.high)
    if clipping.kind == "truncate":
        return -jax.lax.stop_gradient(bounded) * tokens.advantages * tokens.logprobs
    outside = ratio != bounded
    if clipping.kind == "mask":
        return -jnp.where(outside, 0, ratio) * tokens.advantages
    # PPO takes the lesser objective. jnp.minimum would split the gradient at a tie.
    held = outside & (bounded * tokens.advantages < ratio * tokens.advantages)
    return -jnp.where(held, jax.lax.stop_gradient(bounded), ratio) * tokens.advantages


def _ratio(tokens: LossInputs, old_logprobs: PerToken, clipping: Clipping) -> PerToken:
    against_sampler = clipping.against == "sampler"
    log_ratio = tokens.logprobs - (tokens.sampler_logprobs if against_sampler else old_logprobs)
    if clipping.ratio == "sequence":
        # This has the sequence's value and the token's gradient, so that a token's advantage and
        # loss weight act on it alone.
        held = jax.lax.stop_gradient(log_ratio)
        log_ratio = tokens.sequence_mean(held) + (log_ratio - held)
    return jnp.exp(jnp.minimum(log_ratio, _LARGEST_LOG_RATIO))


def kl_estimate(source: Array, other: Array) -> Array:
    """Estimates KL(source || other) from the log-probs of a token that `source` sampled.

    This is the k3 estimator, which is never negative.
    """
    log_ratio = jnp.minimum(other - source, _LARGEST_LOG_RATIO)
    return jnp.expm1(log_ratio) - log_ratio
