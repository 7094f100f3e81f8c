"""Attention over packed rows without a TPU, where token i sees token j if j <= i < visible_until[j]."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from slicerl.model.cpu_dots import transposed_product
from slicerl.model.forward import Attend
from slicerl.model.head import EXCLUDED

WORTH_KEEPING = "attended"
"""Names the small results that spare the backward pass a second softmax."""

# More blocks skip more keys, and take longer to compile.
_MOST_BLOCKS = 12
_LEAST_BLOCK = 128


def packed_attention(visible_until: jax.Array, longest_sequence: int) -> Attend:
    """In blocks of queries. A block is scored against itself, and against at most one sequence before it."""
    rows, length = visible_until.shape
    block = max(_LEAST_BLOCK, math.ceil(length / _MOST_BLOCKS))

    def attend_block(start: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        _, _, heads, group, size = q.shape
        stop = min(start + block, length)
        places = jnp.broadcast_to(jnp.arange(stop), (rows, stop))
        k, v, until = k[:, :stop], v[:, :stop], visible_until[:, :stop]
        if start > longest_sequence:
            # Any earlier token that the block can see is part of the sequence of its first token.
            earlier = jnp.argsort(until[:, :start] <= start)[:, :longest_sequence]
            places = jnp.concatenate([earlier, places[:, start:]], 1)
            k, v, until = (jax.vmap(_pick)(array, places) for array in (k, v, until))
        asking = jnp.repeat(jnp.arange(start, stop), group)[:, None]
        mask = (places[:, None, None] <= asking) & (asking < until[:, None, None])
        queries = q[:, start:stop].swapaxes(1, 2).reshape(rows, heads, -1, size)
        return _mix(queries, k.swapaxes(1, 2), v.swapaxes(1, 2), mask).reshape(
            rows, heads, -1, group, size
        )

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.concatenate(
            [attend_block(start, q, k, v) for start in range(0, length, block)], 2
        ).swapaxes(1, 2)

    return attend


def _pick(row: jax.Array, places: jax.Array) -> jax.Array:
    return row.at[places].get(unique_indices=True, mode="promise_in_bounds")


@jax.custom_vjp
def _mix(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    return _forward(q, k, v, mask)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> tuple:
    scores = jnp.where(mask, _all_pairs(q, k), EXCLUDED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32) / total
    mixed, normaliser = checkpoint_name(
        (mixed.astype(v.dtype), peak + jnp.log(total)), WORTH_KEEPING
    )
    return mixed, (q, k, v, mask, mixed, normaliser)


def _backward(saved: tuple, of_mixed: jax.Array) -> tuple:
    q, k, v, mask, mixed, normaliser = saved
    weights = jnp.exp(jnp.where(mask, _all_pairs(q, k), EXCLUDED) - normaliser)
    mean = (of_mixed.astype(jnp.float32) * mixed).sum(-1, keepdims=True)
    of_scores = (weights * (_all_pairs(of_mixed, v) - mean)).astype(q.dtype)
    return (
        of_scores @ k,
        transposed_product(of_scores, q),
        transposed_product(weights.astype(v.dtype), of_mixed),
        None,
    )


_mix.defvjp(_forward, _backward)


def _all_pairs(of_queries: jax.Array, of_keys: jax.Array) -> jax.Array:
    return jnp.einsum("rhqd,rhtd->rhqt", of_queries, of_keys, preferred_element_type=jnp.float32)
