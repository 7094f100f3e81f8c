"""Flash attention's kernels for any GPU and any type, in Triton. `kernels/flash.py` has the terms.

A program holds one block of queries or of keys, and loops over the blocks of the other kind.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float32

from slicerl.kernels.flash import (
    LOG2_E,
    Backward,
    PerQuery,
    Ref,
    RowKeys,
    RowMask,
    RowQueries,
    masked,
)
from slicerl.kernels.gpu.flash_tiles import TileLists


class FlashBlocks(NamedTuple):
    """The shape of one kernel's programs. Both sizes divide the mask's tile."""

    held: int
    """The number of tokens that a program holds."""
    streamed: int
    """The number of tokens that it reads in one step."""
    warps: int = 4
    stages: int = 2


@dataclass(frozen=True)
class TritonFlash:
    """The kernels for heads whose size is a power of two."""

    tile: int
    """The size of the mask's tiles."""
    forward_blocks: FlashBlocks
    grad_q_blocks: FlashBlocks
    grad_kv_blocks: FlashBlocks
    interpret: bool

    def forward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Float32[Array, " head"], mask: RowMask
    ) -> tuple[RowQueries, PerQuery]:
        lse = jax.ShapeDtypeStruct((q.shape[1], len(q)), jnp.float32)
        return self._launch(flash_forward, self.forward_blocks, q, lse)(q, k, v, sinks, mask)

    def backward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowQueries, RowKeys, RowKeys]:
        return self.grad_q(q, k, v, backward, mask), *self.grad_kv(q, k, v, backward, mask)

    def grad_q(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> RowQueries:
        return self._launch(flash_grad_q, self.grad_q_blocks, q)(q, k, v, backward, mask)[0]

    def grad_kv(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowKeys, RowKeys]:
        lists = mask.by_key
        like = jax.ShapeDtypeStruct((len(lists.row) * self.tile, *k.shape[1:]), k.dtype)
        launch = self._launch(flash_grad_kv, self.grad_kv_blocks, like, like)
        pieces = launch(q, k, v, backward, mask)
        grad_k, grad_v = lists.sum_by_row(pieces, interpret=self.interpret)
        return grad_k, grad_v

    def _launch(self, kernel: Callable[..., None], blocks: FlashBlocks, *like: Any) -> Any:
        """Gives a program to each block of each head of the first result."""
        tokens, heads, _ = like[0].shape
        return pl.pallas_call(
            functools.partial(kernel, blocks),
            name=kernel.__name__,
            grid=(tokens // blocks.held, heads),
            out_shape=tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in like),
            compiler_params=triton.CompilerParams(num_warps=blocks.warps, num_stages=blocks.stages),
            interpret=self.interpret,
        )


def flash_forward(
    blocks: FlashBlocks,
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    sinks: Ref,
    mask: RowMask,
    out: RowQueries,
    lse: PerQuery,
) -> None:
    """Computes the output of one block of one head's queries, by an online softmax over keys."""
    own, head, kv_head = _query_program(blocks, q, k)
    queries = q[own, head, :]

    def add_keys(is_partial: bool, keys: pl.Slice, _: Array, sums: tuple[Array, ...]) -> Any:
        weighted, peak, total = sums
        scores = triton.dot(queries, k[keys, kv_head, :].T)
        if is_partial:
            scores = _masked(scores, mask, own, keys, query_axis=0)
        new_peak = jnp.maximum(peak, scores.max(1) * LOG2_E)
        scale = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores * LOG2_E - new_peak[:, None])
        more = triton.dot(weights.astype(q.dtype), v[keys, kv_head, :])
        return weighted * scale[:, None] + more, new_peak, total * scale + weights.sum(1)

    sums = _zeros(queries), jnp.full(own.size, sinks[head]), jnp.ones(own.size, jnp.float32)
    weighted, peak, total = _loop(mask.by_query, len(q), own, blocks.streamed, 1, add_keys, sums)
    out[own, head, :] = (weighted / total[:, None]).astype(out.dtype)
    lse[head, own] = peak + jnp.log2(total)


def flash_grad_q(
    blocks: FlashBlocks,
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    backward: Backward,
    mask: RowMask,
    grad_q: RowQueries,
) -> None:
    """Computes the gradient of one block of one head's queries, summed over the keys it sees."""
    own, head, kv_head = _query_program(blocks, q, k)
    queries, grad_out = q[own, head, :], backward.grad_out[own, head, :]
    lse, delta = backward.lse[head, own], backward.delta[head, own]

    def add_keys(is_partial: bool, keys: pl.Slice, _: Array, total: Array) -> Array:
        key_block = k[keys, kv_head, :]
        scores = triton.dot(queries, key_block.T)
        if is_partial:
            scores = _masked(scores, mask, own, keys, query_axis=0)
        probs = jnp.exp2(scores * LOG2_E - lse[:, None])
        grad_scores = probs * (triton.dot(grad_out, v[keys, kv_head, :].T) - delta[:, None])
        return total + triton.dot(grad_scores.astype(q.dtype), key_block)

    total = _loop(mask.by_query, len(q), own, blocks.streamed, 1, add_keys, _zeros(queries))
    grad_q[own, head, :] = total.astype(grad_q.dtype)


def flash_grad_kv(
    blocks: FlashBlocks,
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    backward: Backward,
    mask: RowMask,
    grad_k: RowKeys,
    grad_v: RowKeys,
) -> None:
    """Computes the gradients of one block of one head's keys and values.

    It loops over the queries that see them, in all heads of the group. Its scores are transposed.
    """
    place, kv_head = pl.ds(pl.program_id(0) * blocks.held, blocks.held), pl.program_id(1)
    tile = len(grad_k) // len(mask.by_key.row)
    first = mask.by_key.row[lax.div(place.start, tile)] * tile + lax.rem(place.start, tile)
    own = pl.ds(first, blocks.held)
    keys, values = k[own, kv_head, :], v[own, kv_head, :]
    group = q.shape[1] // k.shape[1]

    def add_queries(is_partial: bool, queries: pl.Slice, member: Array, sums: Any) -> Any:
        head = kv_head * group + member
        query_block, grad_out = q[queries, head, :], backward.grad_out[queries, head, :]
        scores = triton.dot(keys, query_block.T)
        if is_partial:
            scores = _masked(scores, mask, queries, own, query_axis=1)
        probs = jnp.exp2(scores * LOG2_E - backward.lse[head, queries][None])
        grad_scores = probs * (triton.dot(values, grad_out.T) - backward.delta[head, queries][None])
        k_sum, v_sum = sums
        v_sum += triton.dot(probs.astype(q.dtype), grad_out)
        k_sum += triton.dot(grad_scores.astype(q.dtype), query_block)
        return k_sum, v_sum

    sums = _zeros(keys), _zeros(values)
    k_sum, v_sum = _loop(mask.by_key, len(grad_k), place, blocks.streamed, group, add_queries, sums)
    grad_k[place, kv_head, :] = k_sum.astype(grad_k.dtype)
    grad_v[place, kv_head, :] = v_sum.astype(grad_v.dtype)


def _query_program(blocks: FlashBlocks, q: Ref, k: Ref) -> tuple[pl.Slice, Array, Array]:
    """Returns a program's queries, head and KV head. Late queries have most work, so come first."""
    first, head = len(q) - (pl.program_id(0) + 1) * blocks.held, pl.program_id(1)
    return pl.ds(first, blocks.held), head, lax.div(head, q.shape[1] // k.shape[1])


def _loop[T](
    lists: TileLists,
    tokens: int,
    place: pl.Slice,
    block: int,
    heads: int,
    body: Callable[[bool, pl.Slice, Array, T], T],
    carry: T,
) -> T:
    """Runs `body(is_partial, block, head, carry)` for the program that writes this `place`."""
    tile = tokens // len(lists.total)
    row = lax.div(place.start, tile)
    blocks = tile // block

    def run(is_partial: bool, step: Array, carry: T) -> T:
        first = lists.tiles[row, lax.div(step, blocks * heads)] * tile
        first += lax.rem(step, blocks) * block
        return body(is_partial, pl.ds(first, block), lax.rem(lax.div(step, blocks), heads), carry)

    partial, total = (ref[row] * blocks * heads for ref in (lists.partial, lists.total))
    carry = lax.fori_loop(0, partial, functools.partial(run, True), carry)
    return lax.fori_loop(partial, total, functools.partial(run, False), carry)


def _masked(
    scores: Array, mask: RowMask, queries: pl.Slice, keys: pl.Slice, query_axis: int
) -> Array:
    key_axis = 1 - query_axis
    return masked(
        scores,
        jax.tree.map(lambda ref: jnp.expand_dims(ref[queries], key_axis), mask.queries),
        jnp.expand_dims(keys.start + jnp.arange(keys.size), query_axis),
        jax.tree.map(lambda ref: jnp.expand_dims(ref[keys], query_axis), mask.keys),
    )


def _zeros(like: Array) -> Array:
    return jnp.zeros(like.shape, jnp.float32)
