"""Packed attention in blocks of queries, each scored against only the keys that it might see."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from slicerl.kernels.cpu.training_products import transposed_product
from slicerl.kernels.interface import Attend, Keys, Queries
from slicerl.kernels.softmax import EXCLUDED

WORTH_KEEPING = "attended"
"""Names the small results that spare the backward pass a second softmax."""

# More blocks skip more keys, and take longer to compile.
_MOST_BLOCKS = 12
_LEAST_BLOCK = 128


def blocked_attention(visible_until: Int[Array, "row token"], longest: int) -> Attend:
    """A block is scored against itself, and against at most one sequence before it."""
    rows, length = visible_until.shape
    block = max(_LEAST_BLOCK, math.ceil(length / _MOST_BLOCKS))

    def attend_block(start: int, q: Queries, k: Keys, v: Keys) -> Array:
        _, _, heads, group, size = q.shape
        stop = min(start + block, length)
        places = jnp.broadcast_to(jnp.arange(stop), (rows, stop))
        k, v, until = jax.tree.map(lambda array: array[:, :stop], (k, v, visible_until))
        if start > longest:
            # Any earlier token that the block can see is part of the sequence of its first token.
            earlier = jnp.argsort(until[:, :start] <= start)[:, :longest]
            places = jnp.concatenate([earlier, places[:, start:]], 1)
            k, v, until = jax.tree.map(lambda array: _pick(array, places), (k, v, until))
        asking = jnp.repeat(jnp.arange(start, stop), group)[:, None]
        mask = (places[:, None, None] <= asking) & (asking < until[:, None, None])
        queries = q[:, start:stop].swapaxes(1, 2).reshape(rows, heads, -1, size)
        mixed = _mix(queries, k.swapaxes(1, 2), v.swapaxes(1, 2), mask)
        return mixed.reshape(rows, heads, -1, group, size)

    def attend(q: Queries, k: Keys, v: Keys) -> Queries:
        blocks = [attend_block(start, q, k, v) for start in range(0, length, block)]
        return jnp.concatenate(blocks, 2).swapaxes(1, 2)

    return attend


@jax.vmap
def _pick(row: Array, places: Array) -> Array:
    return row.at[places].get(unique_indices=True, mode="promise_in_bounds")


class _Saved(NamedTuple):
    q: Array
    k: Array
    v: Array
    mask: Array
    mixed: Array
    normaliser: Array


@jax.custom_vjp
def _mix(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return _forward(q, k, v, mask)[0]


def _forward(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, _Saved]:
    scores = jnp.where(mask, _all_pairs(q, k), EXCLUDED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32) / total
    mixed = checkpoint_name(mixed.astype(v.dtype), WORTH_KEEPING)
    normaliser = checkpoint_name(peak + jnp.log(total), WORTH_KEEPING)
    return mixed, _Saved(q, k, v, mask, mixed, normaliser)


def _backward(saved: _Saved, of_mixed: Array) -> tuple[Array, Array, Array, None]:
    scores = jnp.where(saved.mask, _all_pairs(saved.q, saved.k), EXCLUDED)
    weights = jnp.exp(scores - saved.normaliser)
    mean = (of_mixed.astype(jnp.float32) * saved.mixed).sum(-1, keepdims=True)
    of_scores = (weights * (_all_pairs(of_mixed, saved.v) - mean)).astype(saved.q.dtype)
    of_q = of_scores @ saved.k
    of_k = transposed_product(of_scores, saved.q)
    of_v = transposed_product(weights.astype(saved.v.dtype), of_mixed)
    return of_q, of_k, of_v, None


_mix.defvjp(_forward, _backward)


def _all_pairs(of_queries: Array, of_keys: Array) -> Array:
    return jnp.einsum("rhqd,rhtd->rhqt", of_queries, of_keys, preferred_element_type=jnp.float32)
