"""Samples one token for each slot. It depends on the request and its position, and nothing else."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, UInt32

from slicerl.kernels.softmax import EXCLUDED

type Logits = Float32[Array, "slot vocab"]

_BLOCK = 128
_SIGN_BIT = 2**31


class Sampled(NamedTuple):
    tokens: Int[Array, "..."]
    logprobs: Float32[Array, "..."]


def sample(
    logits: Logits,
    seeds: UInt32[Array, "slot 2"],
    positions: Int[Array, " slot"],
    greedy: Bool[Array, " slot"],
) -> Sampled:
    """By inverse CDF: first a block of the vocabulary, then a token in it.

    That takes two random numbers for a slot, where the Gumbel trick takes one for every logit.
    """
    slots, vocab = logits.shape
    chance = jax.vmap(_two_uniforms)(seeds, positions)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _BLOCK)), constant_values=EXCLUDED)
    blocks = padded.reshape(slots, -1, _BLOCK)
    peaks = blocks.max(-1)
    peak = peaks.max(-1, keepdims=True)
    masses = jnp.exp(blocks - peak[..., None]).sum(-1)
    block = jnp.where(greedy, peaks.argmax(-1), _pick(masses, chance[:, 0]))
    within = jnp.take_along_axis(blocks, block[:, None, None], 1)[:, 0] - peak
    offset = jnp.where(greedy, within.argmax(-1), _pick(jnp.exp(within), chance[:, 1]))
    logprobs = jnp.take_along_axis(within, offset[:, None], 1)[:, 0] - jnp.log(masses.sum(-1))
    return Sampled(block * _BLOCK + offset, logprobs)


def _two_uniforms(seed: Array, position: Array) -> Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, position), (2,))


def _pick(masses: Array, chance: Array) -> Array:
    # Written so that no rounding of the running sum can land on an entry without mass.
    reached = jnp.where(masses > 0, jnp.cumsum(masses, -1), -1)
    return jnp.argmax(reached >= chance[:, None] * reached.max(-1, keepdims=True), -1)


def keep_likeliest(
    logits: Logits, top_k: Int[Array, " slot"], top_p: Float32[Array, " slot"]
) -> Logits:
    """Excludes all but the `top_k` tokens, then all but the fewest of those that make up `top_p`.

    A `top_k` of 0 and a `top_p` of 1 are no limit. If no slot has one, this costs next to nothing.
    """
    no_floor = jnp.full(len(logits), EXCLUDED, jnp.float32)
    is_limited = ((top_k > 0) | (top_p < 1)).any()
    floor = jax.lax.cond(is_limited, lambda: _floor(logits, top_k, top_p), lambda: no_floor)
    return jnp.where(logits < floor[:, None], EXCLUDED, logits)


def _floor(logits: Logits, top_k: Array, top_p: Array) -> Array:
    slots, vocab = logits.shape
    count = jnp.where(top_k > 0, jnp.minimum(top_k, vocab), vocab)
    by_count = _highest(lambda floor: (logits >= floor[:, None]).sum(-1) >= count, slots)
    masses = jnp.exp(logits - logits.max(-1, keepdims=True))

    def mass_from(floor: Array) -> Array:
        return jnp.where(logits >= floor[:, None], masses, 0).sum(-1)

    wanted = top_p * mass_from(by_count)
    by_mass = _highest(lambda floor: mass_from(floor) >= wanted, slots)
    return jnp.where(top_p < 1, jnp.fmax(by_count, by_mass), by_count)


def _highest(is_low_enough: Callable[[Array], Array], slots: int) -> Float32[Array, " slot"]:
    """The highest such float32 for each slot, found bit by bit: 32 passes in place of a sort."""
    sign = jnp.uint32(_SIGN_BIT)

    def number(rank: Array) -> Array:
        """Floats are in the order of their bits, but for the sign and the negatives' direction."""
        bits = jnp.where(rank >= sign, rank ^ sign, ~rank)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(bit: Array, rank: Array) -> Array:
        higher = rank | (sign >> bit.astype(jnp.uint32))
        return jnp.where(is_low_enough(number(higher)), higher, rank)

    return number(jax.lax.fori_loop(0, 32, try_bit, jnp.zeros(slots, jnp.uint32)))
