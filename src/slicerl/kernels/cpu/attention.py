"""Attention over packed rows on a CPU: each block of queries meets only the keys that it may see.

A block sees itself and at most one sequence before it, which has at most `longest` tokens. So past
the first `longest` tokens of a row, each block gathers that many earlier keys. All such blocks have
one shape, and a band of them goes through one batched matmul. The row's opening is plain causal
attention, in a few bands of one block each.

As in flash attention, the backward pass recomputes the scores from their log-sum-exp, `lse`.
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

from slicerl.kernels.interface import MASK_VALUE, Attend, Keys, Queries, Sinks, Window
from slicerl.kernels.keep import Keep
from slicerl.kernels.matmul import transposed

# Smaller blocks skip more keys, but each block gathers its own.
_MIN_BLOCK = 64
_BLOCKS_PER_SEQUENCE = 4
# Smaller bands keep their scores in the processor's cache, but each band is compiled by itself.
_SCORES_PER_BAND = 2**18
_MIN_CAUSAL_BAND = 128
_MAX_BANDS = 8

type _Blocks = Float[Array, "row block kv_head token head_dim"]
"""For queries, `token` goes through the block's tokens once for each head of the group."""
type _Bias = Float32[Array, "row block token key"]
"""The mask, as numbers to add to the scores. That is quicker than a `where`."""
type _BlockSinks = Float[Array, "kv_head token"] | None


def blocked_attention(
    visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
) -> Attend:
    """Returns attention over these rows. The bands and their masks are made once for all layers."""
    bands = list(_bands(visible_until, longest))
    biases = [band.bias(visible_until, window) for band in bands]

    def attend(q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None) -> Queries:
        group = q.shape[3]
        # Without the barriers, XLA repeats the rotary embedding in every copy that it makes.
        q, k, v = barrier((q, k, v))
        k = checkpoint_name(k, Keep.ATTENTION.name)
        outputs = []
        for band, bias in zip(bands, biases, strict=True):
            keys = band.gather_keys(k).swapaxes(2, 3)
            values = band.gather_keys(v).swapaxes(2, 3)
            queries = checkpoint_name(band.split_queries(q), Keep.ATTENTION.name)
            block_sinks = None if sinks is None else jnp.repeat(sinks, bias.shape[2], 1)
            out = _attention(queries, keys, values, bias, block_sinks)
            outputs.append(band.join_queries(out, group))
        return barrier(jnp.concatenate(outputs, 1))

    return attend


@dataclass(frozen=True)
class _Band:
    """The queries from `start` up to `stop` of each row, in equal blocks."""

    start: int
    stop: int
    blocks: int
    key_indices: Int[Array, "row block key"] | None
    """Where each block's keys are in the row. None: there is one block, with all keys up to it."""

    def split_queries(self, q: Queries) -> _Blocks:
        rows, _, kv_heads, group, head_dim = q.shape
        own = q[:, self.start : self.stop]
        split = own.reshape(rows, self.blocks, -1, kv_heads, group, head_dim)
        return jnp.moveaxis(split, 2, 4).reshape(rows, self.blocks, kv_heads, -1, head_dim)

    def join_queries(self, blocks: _Blocks, group: int) -> Queries:
        rows, _, kv_heads, _, head_dim = blocks.shape
        split = blocks.reshape(rows, self.blocks, kv_heads, group, -1, head_dim)
        return jnp.moveaxis(split, 4, 2).reshape(rows, -1, kv_heads, group, head_dim)

    def gather_keys(self, array: Array) -> Array:
        """Takes an array from [row, token, ...] to [row, block, key, ...]."""
        if self.key_indices is None:
            return array[:, None, : self.stop]
        gather = jax.vmap(lambda row, indices: row.at[indices].get(mode="promise_in_bounds"))
        return gather(array, self.key_indices)

    def bias(self, visible_until: Int[Array, "row token"], window: Window | None) -> _Bias:
        indices = jnp.broadcast_to(jnp.arange(visible_until.shape[1]), visible_until.shape)
        query = jnp.arange(self.start, self.stop).reshape(self.blocks, -1, 1)
        is_causal = self.gather_keys(indices)[:, :, None] <= query
        is_visible = is_causal & (query < self.gather_keys(visible_until)[:, :, None])
        if window is not None:
            distance = window.positions[:, query] - self.gather_keys(window.positions)[:, :, None]
            is_visible &= distance < window.size
        return jnp.where(is_visible, 0, MASK_VALUE).astype(jnp.float32)


def _bands(visible_until: Int[Array, "row token"], longest: int) -> Iterator[_Band]:
    """Yields the bands of the row's causal opening, and then those whose keys are gathered."""
    length = visible_until.shape[1]
    block = _MIN_BLOCK * max(1, longest // (_MIN_BLOCK * _BLOCKS_PER_SEQUENCE))
    blocks = max(0, length - longest) // block
    opening = length - blocks * block
    for start, stop in _even_ranges(opening, opening // _MIN_CAUSAL_BAND):
        yield _Band(start, stop, 1, None)

    scores = blocks * block * (longest + block)
    for first, last in _even_ranges(blocks, math.ceil(scores / _SCORES_PER_BAND)):
        starts = opening + block * jnp.arange(first, last)
        key_indices = _key_indices(visible_until, starts, block, longest)
        yield _Band(opening + block * first, opening + block * last, last - first, key_indices)


def _even_ranges(count: int, wanted: int) -> Iterator[tuple[int, int]]:
    """Cuts `range(count)` into about `wanted` even parts, and gives the start and stop of each."""
    parts = max(1, min(wanted, _MAX_BANDS))
    return itertools.pairwise(sorted({count * part // parts for part in range(parts + 1)}))


def _key_indices(
    visible_until: Int[Array, "row token"], starts: Int[Array, " block"], block: int, longest: int
) -> Int[Array, "row block key"]:
    """Returns the keys of the blocks at `starts`: `longest` earlier tokens, then the block's own.

    Any earlier token that a block sees is in the sequence of the block's first token.
    """
    rows, length = visible_until.shape
    starts = starts[:, None]
    is_visible = (jnp.arange(length) < starts) & (starts < visible_until[:, None])
    # The sort is stable, so the padding is the row's first hidden tokens, which the mask hides.
    earlier = jnp.argsort(~is_visible)[..., :longest]
    own = jnp.broadcast_to(starts + jnp.arange(block), (rows, len(starts), block))
    return jnp.concatenate([earlier, own], -1)


class _BandResiduals(NamedTuple):
    q: _Blocks
    k: _Blocks
    v: _Blocks
    bias: _Bias
    sinks: _BlockSinks
    out: _Blocks
    lse: Float32[Array, "row block kv_head query"]


@jax.custom_vjp
def _attention(q: _Blocks, k: _Blocks, v: _Blocks, bias: _Bias, sinks: _BlockSinks) -> _Blocks:
    """Computes softmax attention for each block of one band."""
    return _forward(q, k, v, bias, sinks)[0]


def _forward(
    q: _Blocks, k: _Blocks, v: _Blocks, bias: _Bias, sinks: _BlockSinks
) -> tuple[_Blocks, _BandResiduals]:
    by_head = _dot_all_pairs(q, k).reshape(*q.shape[:3], -1, *bias.shape[2:])
    scores = (by_head + bias[:, :, None, None]).reshape(*q.shape[:4], -1)
    peak = scores.max(-1, keepdims=True)
    if sinks is not None:
        peak = jnp.maximum(peak, sinks[..., None])
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks[..., None] - peak)
    out = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32) / total
    out = checkpoint_name(out.astype(v.dtype), Keep.ATTENTION.name)
    lse = checkpoint_name((peak + jnp.log(total))[..., 0], Keep.ATTENTION.name)
    return out, _BandResiduals(q, k, v, bias, sinks, out, lse)


def _backward(
    residuals: _BandResiduals, grad_out: _Blocks
) -> tuple[_Blocks, _Blocks, _Blocks, None, _BlockSinks]:
    """Lays the scores out as [key, query], so that just one of five matmuls needs a transpose."""
    q, k, v, bias, sinks, out, lse = residuals
    group = q.shape[3] // bias.shape[2]
    scores = _dot_all_pairs(k, q) + barrier(jnp.tile(bias.mT, group))[:, :, None]
    probs = jnp.exp(scores - lse[..., None, :])
    delta = (grad_out.astype(jnp.float32) * out).sum(-1)[..., None, :]
    grad_scores = (probs * (_dot_all_pairs(v, grad_out) - delta)).astype(q.dtype)
    grad_q = barrier(transposed(k) @ grad_scores).mT
    grad_k = grad_scores @ q
    grad_v = probs.astype(v.dtype) @ grad_out
    grad_sinks = None
    if sinks is not None:
        sink_probs = jnp.exp(sinks - lse)
        grad_sinks = -(sink_probs * delta[..., 0, :]).sum((0, 1)).astype(sinks.dtype)
    return grad_q, grad_k, grad_v, None, grad_sinks


_attention.defvjp(_forward, _backward)


def _dot_all_pairs(a: _Blocks, b: _Blocks) -> Float32[Array, "row block kv_head a b"]:
    return jnp.einsum("...ad,...bd->...ab", a, b, preferred_element_type=jnp.float32)
