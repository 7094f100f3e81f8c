"""Packed attention in blocks of queries, each scored against only the keys that it might see.

A block sees itself and at most one sequence before it. So past the first `longest` tokens of a row,
all blocks have equally many keys, and several go through one batched product.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.cpu.matmul import transposed
from slicerl.kernels.interface import Attend, Keys, Queries, Sinks, Window
from slicerl.kernels.softmax import EXCLUDED

WORTH_KEEPING = "attended"
"""Names the small results that spare the backward pass a second rotation and softmax."""

# Smaller blocks skip more keys, but each gathers its own.
_LEAST_BLOCK = 64
_BLOCKS_IN_A_SEQUENCE = 4
# Smaller bands keep their scores in the cache, but each is compiled by itself.
_PAIRS_IN_A_BAND = 2**18
_LEAST_CAUSAL_BAND = 128
_MOST_BANDS = 8

type _Blocks = Float[Array, "row block kv_head token size"]
"""Of queries, `token` goes through a block's tokens once for each head of the group."""
type _Mask = Float32[Array, "row block token key"]
"""What is added to the scores, which is quicker than choosing among them."""
type _Sinks = Float[Array, "kv_head token"] | None


@dataclass(frozen=True)
class _Band:
    """Neighbouring blocks of one size."""

    start: int
    stop: int
    blocks: int
    keys: Int[Array, "row block key"] | None
    """Where each block's keys are in the row. None: the one block has every key up to its end."""

    def of_queries(self, q: Queries) -> _Blocks:
        rows, _, heads, group, size = q.shape
        split = q[:, self.start : self.stop].reshape(rows, self.blocks, -1, heads, group, size)
        return jnp.moveaxis(split, 2, 4).reshape(rows, self.blocks, heads, -1, size)

    def to_queries(self, blocks: _Blocks, group: int) -> Queries:
        rows, _, heads, _, size = blocks.shape
        split = blocks.reshape(rows, self.blocks, heads, group, -1, size)
        return jnp.moveaxis(split, 4, 2).reshape(rows, -1, heads, group, size)

    def pick(self, array: Array) -> Array:
        """From [row, token, ...] to [row, block, key, ...]."""
        if self.keys is None:
            return array[:, None, : self.stop]
        return jax.vmap(lambda row, keys: row.at[keys].get(mode="promise_in_bounds"))(
            array, self.keys
        )

    def mask(self, visible_until: Int[Array, "row token"], window: Window | None) -> _Mask:
        places = jnp.broadcast_to(jnp.arange(visible_until.shape[1]), visible_until.shape)
        asking = jnp.arange(self.start, self.stop).reshape(self.blocks, -1, 1)
        has_begun = self.pick(places)[:, :, None] <= asking
        is_seen = has_begun & (asking < self.pick(visible_until)[:, :, None])
        if window is not None:
            position = window.positions[:, asking]
            is_seen &= position - self.pick(window.positions)[:, :, None] < window.size
        return jnp.where(is_seen, 0, EXCLUDED).astype(jnp.float32)


def blocked_attention(
    visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
) -> Attend:
    bands = list(_bands(visible_until, longest))
    masks = [band.mask(visible_until, window) for band in bands]

    def attend(q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None) -> Queries:
        group = q.shape[3]
        # Without the barriers, XLA repeats the rotation and its like in every copy that it makes.
        q, k, v = barrier((q, k, v))
        k = checkpoint_name(k, WORTH_KEEPING)
        parts = []
        for band, mask in zip(bands, masks, strict=True):
            keys = band.pick(k).swapaxes(2, 3)
            values = band.pick(v).swapaxes(2, 3)
            queries = checkpoint_name(band.of_queries(q), WORTH_KEEPING)
            of_each = None if sinks is None else jnp.repeat(sinks, mask.shape[2], 1)
            mixed = _mix(queries, keys, values, mask, of_each)
            parts.append(band.to_queries(mixed, group))
        return barrier(jnp.concatenate(parts, 1))

    return attend


def _bands(visible_until: Int[Array, "row token"], longest: int) -> Iterator[_Band]:
    length = visible_until.shape[1]
    block = _LEAST_BLOCK * max(1, longest // (_LEAST_BLOCK * _BLOCKS_IN_A_SEQUENCE))
    blocks = max(0, length - longest) // block
    opening = length - blocks * block
    for start, stop in _even_parts(opening, opening // _LEAST_CAUSAL_BAND):
        yield _Band(start, stop, 1, None)

    pairs = blocks * block * (longest + block)
    for first, last in _even_parts(blocks, math.ceil(pairs / _PAIRS_IN_A_BAND)):
        starts = opening + block * jnp.arange(first, last)
        keys = _keys(visible_until, starts, block, longest)
        yield _Band(opening + block * first, opening + block * last, last - first, keys)


def _even_parts(count: int, wanted: int) -> Iterator[tuple[int, int]]:
    parts = max(1, min(wanted, _MOST_BANDS))
    return itertools.pairwise(sorted({count * part // parts for part in range(parts + 1)}))


def _keys(
    visible_until: Int[Array, "row token"], starts: Int[Array, " block"], block: int, longest: int
) -> Int[Array, "row block key"]:
    """Any earlier token that a block can see is part of the sequence of its first token."""
    rows, length = visible_until.shape
    starts = starts[:, None]
    is_seen = (jnp.arange(length) < starts) & (starts < visible_until[:, None])
    # The sort is stable, so spare places go to the row's first tokens, which the mask hides.
    earlier = jnp.argsort(~is_seen)[..., :longest]
    own = jnp.broadcast_to(starts + jnp.arange(block), (rows, len(starts), block))
    return jnp.concatenate([earlier, own], -1)


class _Saved(NamedTuple):
    q: _Blocks
    k: _Blocks
    v: _Blocks
    mask: _Mask
    sinks: _Sinks
    mixed: _Blocks
    normaliser: Float32[Array, "row block kv_head query"]


@jax.custom_vjp
def _mix(q: _Blocks, k: _Blocks, v: _Blocks, mask: _Mask, sinks: _Sinks) -> _Blocks:
    return _forward(q, k, v, mask, sinks)[0]


def _forward(
    q: _Blocks, k: _Blocks, v: _Blocks, mask: _Mask, sinks: _Sinks
) -> tuple[_Blocks, _Saved]:
    by_head = _all_pairs(q, k).reshape(*q.shape[:3], -1, *mask.shape[2:])
    scores = (by_head + mask[:, :, None, None]).reshape(*q.shape[:4], -1)
    peak = scores.max(-1, keepdims=True)
    if sinks is not None:
        peak = jnp.maximum(peak, sinks[..., None])
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks[..., None] - peak)
    mixed = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32) / total
    mixed = checkpoint_name(mixed.astype(v.dtype), WORTH_KEEPING)
    normaliser = checkpoint_name((peak + jnp.log(total))[..., 0], WORTH_KEEPING)
    return mixed, _Saved(q, k, v, mask, sinks, mixed, normaliser)


def _backward(saved: _Saved, of_mixed: _Blocks) -> tuple[_Blocks, _Blocks, _Blocks, None, _Sinks]:
    """Here scores are [key, query], so that only one of the five products needs a transpose."""
    group = saved.q.shape[3] // saved.mask.shape[2]
    scores = _all_pairs(saved.k, saved.q) + barrier(jnp.tile(saved.mask.mT, group))[:, :, None]
    weights = jnp.exp(scores - saved.normaliser[..., None, :])
    mean = (of_mixed.astype(jnp.float32) * saved.mixed).sum(-1)[..., None, :]
    of_scores = (weights * (_all_pairs(saved.v, of_mixed) - mean)).astype(saved.q.dtype)
    of_q = barrier(transposed(saved.k) @ of_scores).mT
    of_k = of_scores @ saved.q
    of_v = weights.astype(saved.v.dtype) @ of_mixed
    of_sinks = None
    if saved.sinks is not None:
        sunk = jnp.exp(saved.sinks - saved.normaliser)
        of_sinks = -(sunk * mean[..., 0, :]).sum((0, 1)).astype(saved.sinks.dtype)
    return of_q, of_k, of_v, None, of_sinks


_mix.defvjp(_forward, _backward)


def _all_pairs(a: _Blocks, b: _Blocks) -> Array:
    return jnp.einsum("...ad,...bd->...ab", a, b, preferred_element_type=jnp.float32)
