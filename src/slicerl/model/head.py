"""From hidden states to the policy's distribution. Sampler and learner share it, so their log-probs agree."""

import jax
import jax.numpy as jnp

from slicerl.model.cpu_dots import Product, plain

# Finite, so that 0 * log 0 is 0 in the entropy and in its gradient.
EXCLUDED = -1e30


def logits(
    hidden: jax.Array,
    head: jax.Array,
    temperature: jax.Array | float,
    real_tokens: int,
    product: Product = plain,
) -> jax.Array:
    """Float32 logits at a temperature. Rows of `head` from `real_tokens` on are padding, and have no probability."""
    scores = (
        product(hidden.reshape(-1, hidden.shape[-1]), head).reshape(*hidden.shape[:-1], -1)
        / temperature
    )
    if real_tokens >= len(head):
        return scores
    return jnp.where(jnp.arange(len(head)) < real_tokens, scores, EXCLUDED)
