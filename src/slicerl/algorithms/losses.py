"""The loss of each sampled token, as a pure function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from slicerl.algorithms.advantages import Algorithm

# Keeps exp() finite, so that one wild token cannot turn a whole gradient into NaN.
_LARGEST_LOG_RATIO = 20.0


class LossInputs(NamedTuple):
    """The sampled tokens of one packed row, each array with one entry for a token. Padding is masked afterwards."""

    logprobs: jax.Array
    """Under the weights being trained, at the sampling temperature."""
    sampler_logprobs: jax.Array
    """As recorded when the token was drawn."""
    advantages: jax.Array
    entropy: jax.Array
    lag: jax.Array
    """By how many versions the weights that drew the token trail the learner's."""
    sequence: jax.Array
    """Equal for the tokens of one sequence."""

    def sequence_mean(self, values: jax.Array) -> jax.Array:
        """For each token, the mean of `values` over its sequence."""
        sums = jax.ops.segment_sum(
            jnp.stack([values, jnp.ones_like(values)], -1), self.sequence, len(values) + 1
        )
        return sums[self.sequence, 0] / sums[self.sequence, 1]


def policy_loss(tokens: LossInputs, algorithm: Algorithm) -> jax.Array:
    ratio = importance_ratio(tokens, algorithm)
    bounded = jnp.clip(ratio, 1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.clip == "truncate":
        return -jax.lax.stop_gradient(bounded) * tokens.advantages * tokens.logprobs
    outside = ratio != bounded
    if algorithm.clip == "mask":
        return -jnp.where(outside, 0, ratio) * tokens.advantages
    # The lesser of the two objectives, chosen outright: jnp.minimum would split the gradient at a tie.
    held = outside & (bounded * tokens.advantages < ratio * tokens.advantages)
    return -jnp.where(held, jax.lax.stop_gradient(bounded), ratio) * tokens.advantages


def importance_ratio(tokens: LossInputs, algorithm: Algorithm) -> jax.Array:
    """Against the sampler's own log-probs, which covers staleness and numerics at once."""
    log_ratio = tokens.logprobs - tokens.sampler_logprobs
    if algorithm.ratio == "sequence":
        log_ratio = tokens.sequence_mean(log_ratio)
    return jnp.exp(jnp.minimum(log_ratio, _LARGEST_LOG_RATIO))


def kl_estimate(drawn_from: jax.Array, other: jax.Array) -> jax.Array:
    """An estimate of KL(drawn_from || other) from the log-probs of a drawn token. It is never negative."""
    log_ratio = jnp.minimum(other - drawn_from, _LARGEST_LOG_RATIO)
    return jnp.expm1(log_ratio) - log_ratio
