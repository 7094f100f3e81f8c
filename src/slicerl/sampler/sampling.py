"""Turns logits into one sampled token for each slot.

The random numbers follow from the request's seed and the token's position alone, so a token does
not depend on its slot or on the rest of the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Bool, Float32, Int, UInt32

from slicerl.kernels.interface import MASK_VALUE

type Logits = Float32[Array, "slot vocab"]

_BLOCK = 128
_SIGN_BIT = 2**31


class Sampled(NamedTuple):
    """Sampled tokens, each with its log-prob under the distribution that it was drawn from."""

    tokens: Int[Array, "..."]
    logprobs: Float32[Array, "..."]


def sample(
    logits: Logits,
    seeds: UInt32[Array, "slot 2"],
    positions: Int[Array, " slot"],
    greedy: Bool[Array, " slot"],
    shards: int = 1,
) -> Sampled:
    """Draws a token for each slot by inverse CDF: first a block of the vocabulary, then a token.

    That takes two random numbers for each slot, where the Gumbel trick takes one for every logit.
    No block spans two of the vocabulary's `shards`, so the logits stay on their own chips.
    """
    slots, vocab = logits.shape
    uniform = jax.vmap(_two_uniforms)(seeds, positions)
    own_ids = vocab // shards
    padding = ((0, 0), (0, 0), (0, -own_ids % _BLOCK))
    padded = jnp.pad(logits.reshape(slots, shards, own_ids), padding, constant_values=MASK_VALUE)
    blocks = padded.reshape(slots, -1, _BLOCK)
    # Without the barriers, XLA would pass over all logits again for the overall peak and mass.
    peaks = barrier(blocks.max(-1))
    peak = peaks.max(-1, keepdims=True)
    masses = barrier(jnp.exp(blocks - peak[..., None]).sum(-1))
    block = jnp.where(greedy, peaks.argmax(-1), _inverse_cdf(masses, uniform[:, 0]))
    within = jnp.take_along_axis(blocks, block[:, None, None], 1)[:, 0] - peak
    offset = jnp.where(greedy, within.argmax(-1), _inverse_cdf(jnp.exp(within), uniform[:, 1]))
    logprobs = jnp.take_along_axis(within, offset[:, None], 1)[:, 0] - jnp.log(masses.sum(-1))
    shard, own_id = jnp.divmod(block * _BLOCK + offset, padded.shape[-1])
    return Sampled(shard * own_ids + own_id, logprobs)


def _two_uniforms(seed: Array, position: Array) -> Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, position), (2,))


def _inverse_cdf(
    masses: Float32[Array, "slot n"], uniform: Float32[Array, " slot"]
) -> Int[Array, " slot"]:
    """Returns the first index in each row at which the cumulative mass reaches `uniform` of all."""
    # Written so that no rounding of the running sum can land on an entry without mass.
    reached = jnp.where(masses > 0, jnp.cumsum(masses, -1), -1)
    return jnp.argmax(reached >= uniform[:, None] * reached.max(-1, keepdims=True), -1)


def apply_top_k_top_p(
    raw: Logits,
    top_k: Int[Array, " slot"],
    top_p: Float32[Array, " slot"],
    to_logits: Callable[[Logits], Logits] = lambda raw: raw,
) -> Logits:
    """Keeps each slot's `top_k` tokens, and of those the fewest that make up `top_p` of the mass.

    A `top_k` of 0 and a `top_p` of 1 are no limit. If no slot has a limit, the search is skipped.
    It calls `to_logits` itself, since XLA would have to store logits that were passed in to it.
    """
    no_threshold = jnp.full(len(raw), MASK_VALUE, jnp.float32)
    is_limited = ((top_k > 0) | (top_p < 1)).any()
    threshold = jax.lax.cond(
        is_limited, lambda: _threshold(to_logits(raw), top_k, top_p), lambda: no_threshold
    )
    logits = to_logits(raw)
    return jnp.where(logits < threshold[:, None], MASK_VALUE, logits)


def _threshold(
    logits: Logits, top_k: Int[Array, " slot"], top_p: Float32[Array, " slot"]
) -> Float32[Array, " slot"]:
    """Returns the lowest logit that each slot keeps."""
    count = jnp.minimum(top_k, logits.shape[1])
    by_count = _search(lambda threshold: (logits >= threshold[:, None]).sum(-1) >= count, top_k > 0)
    masses = jnp.exp(logits - logits.max(-1, keepdims=True))
    masses = jnp.where(logits >= by_count[:, None], masses, 0)

    def mass_from(least: Array) -> Array:
        return jnp.where(masses >= least[:, None], masses, 0).sum(-1)

    wanted = top_p * masses.sum(-1)
    least_mass = _search(lambda least: mass_from(least) >= wanted, top_p < 1)
    # Written so that all is kept if rounding leaves the search with no answer, which is NaN.
    by_mass = jnp.where(masses < least_mass[:, None], jnp.inf, logits).min(-1)
    return jnp.maximum(by_count, by_mass)


def _search(
    holds: Callable[[Array], Array], is_wanted: Bool[Array, " slot"]
) -> Float32[Array, " slot"]:
    """Returns the highest float32 of which `holds` is true, or MASK_VALUE where it is not wanted.

    It fixes two bits at a time, so 16 passes over the logits take the place of a sort. It makes
    none if no slot wants them.
    """
    sign = jnp.uint32(_SIGN_BIT)

    def to_float(rank: Array) -> Array:
        """Maps uint32 to float32 so that the order is kept."""
        bits = jnp.where(rank >= sign, rank ^ sign, ~rank)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def fix_two_bits(done: Array, rank: Array) -> Array:
        unit = sign >> (2 * done + 1).astype(jnp.uint32)
        best = rank
        for higher in rank + unit, rank + 2 * unit, rank + 3 * unit:
            best = jnp.where(holds(to_float(higher)), higher, best)
        return best

    passes = jnp.where(is_wanted.any(), 16, 0)
    rank = jax.lax.fori_loop(0, passes, fix_two_bits, jnp.zeros(len(is_wanted), jnp.uint32))
    return jnp.where(is_wanted, to_float(rank), MASK_VALUE)
