"""Draws one token for each slot. A draw depends on the request's seed and position, and on nothing else."""

import jax
import jax.numpy as jnp

from slicerl.model.head import EXCLUDED

_BLOCK = 128


def draw(
    logits: jax.Array, seeds: jax.Array, positions: jax.Array, greedy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The tokens and their log-probs, by inverse CDF: first a block of the vocabulary, then a token in it.

    That takes two random numbers for a row, where the Gumbel trick takes one for every logit.
    """

    def uniforms(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, position), (2,))

    count, vocab = logits.shape
    chance = jax.vmap(uniforms)(seeds, positions)
    # With the rows last, as a CPU computes the logits. A TPU chooses its own layout.
    blocks = jnp.pad(logits.T, ((0, -vocab % _BLOCK), (0, 0)), constant_values=EXCLUDED).reshape(
        -1, _BLOCK, count
    )
    peaks = blocks.max(1).T
    peak = peaks.max(-1)
    masses = jnp.exp(blocks - peak).sum(1).T
    block = jnp.where(greedy, peaks.argmax(-1), _pick(masses, chance[:, 0]))
    chosen = (jnp.take_along_axis(blocks, block[None, None], 0)[0] - peak).T
    offset = jnp.where(greedy, chosen.argmax(-1), _pick(jnp.exp(chosen), chance[:, 1]))
    logprobs = jnp.take_along_axis(chosen, offset[:, None], 1)[:, 0] - jnp.log(masses.sum(-1))
    return block * _BLOCK + offset, logprobs


def _pick(masses: jax.Array, chance: jax.Array) -> jax.Array:
    # Written so that no rounding of the running sum can land on an entry without mass.
    reached = jnp.where(masses > 0, jnp.cumsum(masses, -1), -1)
    return jnp.argmax(reached >= chance[:, None] * reached.max(-1, keepdims=True), -1)


def keep_likeliest(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Excludes all but each row's `top_k` tokens, then all but the fewest of those that add up to `top_p`."""
    ranked = jnp.sort(logits, descending=True)
    kept = jnp.arange(logits.shape[-1]) < top_k[:, None]
    shares = jax.nn.softmax(jnp.where(kept, ranked, EXCLUDED))
    kept &= (jnp.cumsum(shares, -1) - shares < top_p[:, None]) | (top_p[:, None] >= 1)
    return jnp.where(
        logits >= jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), logits, EXCLUDED
    )
