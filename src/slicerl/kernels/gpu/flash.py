"""Flash attention over packed rows, as three Pallas kernels for Triton.

JAX's own Triton kernel and cuDNN's can mask segments, but not a prompt that several replies share.
These kernels follow FlashAttention-2. A program holds one block of queries or of keys, and loops
over just those blocks of the other kind that the mask leaves. Scores exist only in its registers.

`lse` is the log-sum-exp of a query's scores, and `delta` is the sum of its `grad_out * out`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, for_each_row
from slicerl.kernels.interface import MASK_VALUE, Attend, Keys, Queries, Sinks, Window
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE
from slicerl.kernels.spans import SequenceSpans

_MAX_BLOCK = 64
# A kernel keeps up to six blocks in shared memory, of which the smaller GPUs have 99 KiB.
_BLOCK_BYTES = 2**14
_BY_HEADS = P(ROWS, None, MODEL)
_WHOLE = pl.BlockSpec()

_triton_call = functools.partial(
    pl.pallas_call, compiler_params=triton.CompilerParams(num_warps=4, num_stages=2)
)

type _Ref = Any
"""An array outside a kernel, a reference to a block of it inside, or that block's `BlockSpec`."""
type _BlockMask = Bool[Array, "query_block key_block"]
"""Whether any query of a block sees any key of a block."""
type _RowQueries = Float[Array, "query kv_head group head_dim"]


class _FlashInputs(NamedTuple):
    """The arguments that all three kernels take, for one row."""

    q: Float[_Ref, "query kv_head group head_dim"]
    k: Float[_Ref, "key kv_head head_dim"]
    v: Float[_Ref, "key kv_head head_dim"]
    query_indices: Int[_Ref, " query"]
    visible_until: Int[_Ref, " key"]
    query_positions: Int[_Ref, " query"] | None
    """Each query's position in its sequence, if there is a window."""
    window_stop: Int[_Ref, " key"] | None
    """The first position that no longer sees each key, if there is a window."""


class _BackwardInputs(NamedTuple):
    """The further arguments of the two backward kernels."""

    grad_out: Float[_Ref, "query kv_head group head_dim"]
    lse: Float32[_Ref, "kv_head group query"]
    delta: Float32[_Ref, "kv_head group query"]


class KeyBlocks(NamedTuple):
    """The blocks of keys that each block of queries reads: `count` from `first`, skipping a gap.

    The gap holds the earlier replies, which lie between a prompt and the queries' own reply.
    """

    first: Int[_Ref, " query_block"]
    count: Int[_Ref, " query_block"]
    gap_start: Int[_Ref, " query_block"]
    gap_size: Int[_Ref, " query_block"]


class QueryBlocks(NamedTuple):
    """The blocks of queries that see each block of keys: from `first` up to `stop`."""

    first: Int[_Ref, " key_block"]
    stop: Int[_Ref, " key_block"]


def flash_attention(
    visible_until: Int[Array, "row token"],
    query_indices: Int[Array, "row query"],
    window: Window | None,
    mesh: AnyMesh,
    *,
    interpret: bool,
) -> Attend:
    """Returns attention for the queries at `query_indices`. Each data shard has one row."""

    def on_one_chip(
        masks: tuple[Array, Array, Any], q: Queries, k: Keys, v: Keys, sinks: Array | None
    ) -> Queries:
        head_dim = q.shape[-1]
        padded_dim = max(TRITON_MIN_DOT_SIZE, pl.next_power_of_2(head_dim))
        fitting = max(TRITON_MIN_DOT_SIZE, _BLOCK_BYTES // (padded_dim * q.dtype.itemsize))
        block = math.gcd(q.shape[1], fitting, _MAX_BLOCK)

        def padded(array: Array) -> Array:
            return jnp.pad(array[0], [(0, 0)] * (array.ndim - 2) + [(0, padded_dim - head_dim)])

        until, indices, positions = jax.tree.map(lambda array: array[0], masks)
        inputs = _FlashInputs(padded(q), padded(k), padded(v), indices, until, None, None)
        if window is None:
            mask = block_mask(until, indices, block)
        else:
            mask = window_block_mask(positions, indices, window.size, block)
            inputs = inputs._replace(
                query_positions=positions[indices], window_stop=positions + window.size
            )
        sinks = None if sinks is None else sinks[0].astype(jnp.float32)
        return _attention(block, interpret, inputs, mask, sinks)[None, ..., :head_dim]

    on_each_chip = jax.shard_map(
        on_one_chip,
        mesh=mesh,
        in_specs=(P(ROWS), _BY_HEADS, _BY_HEADS, _BY_HEADS, P(ROWS, MODEL)),
        out_specs=_BY_HEADS,
        check_vma=False,
    )

    def attend(q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None) -> Queries:
        masks = visible_until, query_indices, window.positions if window else None
        return on_each_chip(masks, q, k, v, for_each_row(sinks, len(q)))

    return attend


def block_mask(
    visible_until: Int[Array, " token"], query_indices: Int[Array, " query"], block: int
) -> _BlockMask:
    """Returns which blocks of a packed row's mask are not empty."""
    key_starts = jnp.arange(0, len(visible_until), block)
    is_causal = key_starts <= query_indices[block - 1 :: block, None]
    return is_causal & (query_indices[::block, None] < visible_until.reshape(-1, block).max(1))


def window_block_mask(
    positions: Int[Array, " token"], query_indices: Int[Array, " query"], size: int, block: int
) -> _BlockMask:
    """Returns which blocks are not empty under a sliding window of `size` tokens."""
    blocks = len(positions) // block
    prompt, own = SequenceSpans.of(positions).last(size).at(query_indices.reshape(-1, block))
    return (prompt.overlaps_blocks(blocks, block) | own.overlaps_blocks(blocks, block)).any(1)


def key_blocks(mask: _BlockMask, query_indices: Int[Array, " query"], block: int) -> KeyBlocks:
    key = jnp.arange(mask.shape[1])
    first = mask.argmax(1)
    stop = query_indices[block - 1 :: block] // block + 1
    gap_start = jnp.where(~mask & (key > first[:, None]), key, stop[:, None]).min(1)
    gap_stop = jnp.where(mask & (key > gap_start[:, None]), key, stop[:, None]).min(1)
    gap_size = gap_stop - gap_start
    return KeyBlocks(first, stop - first - gap_size, gap_start, gap_size)


def query_blocks(mask: _BlockMask) -> QueryBlocks:
    stops = jnp.arange(1, len(mask) + 1)[:, None]
    return QueryBlocks(mask.argmax(0), jnp.where(mask, stops, 0).max(0))


# Launching the kernels, for one row on one GPU.


class _FlashResiduals(NamedTuple):
    inputs: _FlashInputs
    mask: _BlockMask
    sinks: Sinks | None
    out: _RowQueries
    lse: Float32[Array, "kv_head group query"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    block: int, interpret: bool, inputs: _FlashInputs, mask: _BlockMask, sinks: Sinks | None
) -> _RowQueries:
    return _forward(block, interpret, inputs, mask, sinks)[0]


def _forward(
    block: int, interpret: bool, inputs: _FlashInputs, mask: _BlockMask, sinks: Sinks | None
) -> tuple[_RowQueries, _FlashResiduals]:
    queries, kv_heads, group, _ = inputs.q.shape
    blocks = key_blocks(mask, inputs.query_indices, block)
    grid, specs, backward_specs = _grid_over_queries(inputs, block)
    out, lse = _triton_call(
        flash_forward,
        grid=grid,
        in_specs=(_whole(blocks), specs),
        out_specs=(specs.q, backward_specs.lse),
        out_shape=(_like(inputs.q), jax.ShapeDtypeStruct((kv_heads, group, queries), jnp.float32)),
        interpret=interpret,
    )(blocks, inputs)
    if sinks is not None:
        # The kernels know nothing of sinks. With the sink in `lse`, the backward ones are right.
        share_of_keys = jax.nn.sigmoid(lse - sinks[..., None]).transpose(2, 0, 1)
        out = (out * share_of_keys[..., None]).astype(out.dtype)
        lse = jnp.logaddexp(lse, sinks[..., None])
    return out, _FlashResiduals(inputs, mask, sinks, out, lse)


def _backward(
    block: int, interpret: bool, residuals: _FlashResiduals, grad_out: _RowQueries
) -> tuple[_FlashInputs, None, Sinks | None]:
    inputs, mask, sinks, out, lse = residuals
    delta = (grad_out.astype(jnp.float32) * out).sum(-1).transpose(1, 2, 0)
    backward_inputs = _BackwardInputs(grad_out, lse, delta)

    keys_read = key_blocks(mask, inputs.query_indices, block)
    grid, specs, backward_specs = _grid_over_queries(inputs, block)
    grad_q = _triton_call(
        flash_grad_q,
        grid=grid,
        in_specs=(_whole(keys_read), specs, backward_specs),
        out_specs=specs.q,
        out_shape=_like(inputs.q),
        interpret=interpret,
    )(keys_read, inputs, backward_inputs)

    queries_read = query_blocks(mask)
    grid, specs, backward_specs = _grid_over_keys(inputs, block)
    grad_k, grad_v = _triton_call(
        flash_grad_kv,
        grid=grid,
        in_specs=(_whole(queries_read), specs, backward_specs),
        out_specs=(specs.k, specs.v),
        out_shape=(_like(inputs.k), _like(inputs.v)),
        interpret=interpret,
    )(queries_read, inputs, backward_inputs)

    grad_sinks = None if sinks is None else -(jnp.exp(sinks[..., None] - lse) * delta).sum(-1)
    return _FlashInputs(grad_q, grad_k, grad_v, None, None, None, None), None, grad_sinks


_attention.defvjp(_forward, _backward)

type _GridAndSpecs = tuple[tuple[int, ...], _FlashInputs, _BackwardInputs]


def _grid_over_queries(inputs: _FlashInputs, block: int) -> _GridAndSpecs:
    """Gives a program one block of one head's queries, and all keys of that head."""
    queries, kv_heads, group, head_dim = inputs.q.shape
    q = pl.BlockSpec((block, None, None, head_dim), lambda i, h, g: (i, h, g, 0))
    kv = pl.BlockSpec((len(inputs.k), None, head_dim), lambda i, h, g: (0, h, 0))
    per_query = pl.BlockSpec((block,), lambda i, h, g: (i,))
    lse = pl.BlockSpec((None, None, block), lambda i, h, g: (h, g, i))
    specs = _input_specs(inputs, q, kv, per_query, _WHOLE)
    return (queries // block, kv_heads, group), specs, _BackwardInputs(q, lse, lse)


def _grid_over_keys(inputs: _FlashInputs, block: int) -> _GridAndSpecs:
    """Gives a program one block of one head's keys, and all queries of that head's group."""
    queries, kv_heads, group, head_dim = inputs.q.shape
    q = pl.BlockSpec((queries, None, group, head_dim), lambda j, h: (0, h, 0, 0))
    kv = pl.BlockSpec((block, None, head_dim), lambda j, h: (j, h, 0))
    per_key = pl.BlockSpec((block,), lambda j, h: (j,))
    lse = pl.BlockSpec((None, group, queries), lambda j, h: (h, 0, 0))
    specs = _input_specs(inputs, q, kv, _WHOLE, per_key)
    return (len(inputs.k) // block, kv_heads), specs, _BackwardInputs(q, lse, lse)


def _input_specs(
    inputs: _FlashInputs,
    q: pl.BlockSpec,
    kv: pl.BlockSpec,
    per_query: pl.BlockSpec,
    per_key: pl.BlockSpec,
) -> _FlashInputs:
    window = (None, None) if inputs.query_positions is None else (per_query, per_key)
    return _FlashInputs(q, kv, kv, per_query, per_key, *window)


def _whole(tables: KeyBlocks | QueryBlocks) -> Any:
    return jax.tree.map(lambda _: _WHOLE, tables)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


# The kernels.


def flash_forward(
    blocks: KeyBlocks,
    inputs: _FlashInputs,
    out: Float[_Ref, "block head_dim"],
    lse: Float32[_Ref, " block"],
) -> None:
    """Computes the output of one block of one head's queries, by an online softmax over keys."""
    q = inputs.q[...]
    query_mask = _query_mask(inputs, ...)
    block = len(q)

    def add_keys(start: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, peak, total = sums
        keys = pl.ds(start, block)
        scores = _masked_scores(q, inputs.k[keys, :], query_mask, _key_mask(inputs, keys, start))
        # Until a query meets a key that it sees, its sums are junk. That key scales them to 0.
        new_peak = jnp.maximum(peak, scores.max(1))
        scale = jnp.exp(peak - new_peak)
        weights = jnp.exp(scores - new_peak[:, None])
        more = triton.dot(weights.astype(q.dtype), inputs.v[keys, :])
        return weighted * scale[:, None] + more, new_peak, total * scale + weights.sum(1)

    empty = _zeros(q.shape), jnp.full(block, MASK_VALUE, jnp.float32), _zeros((block,))
    weighted, peak, total = _over_key_blocks(blocks, block, add_keys, empty)
    out[...] = (weighted / total[:, None]).astype(out.dtype)
    lse[...] = peak + jnp.log(total)


def flash_grad_q(
    blocks: KeyBlocks,
    inputs: _FlashInputs,
    backward_inputs: _BackwardInputs,
    grad_q: Float[_Ref, "block head_dim"],
) -> None:
    """Computes the gradient of one block of one head's queries, summed over the keys it sees."""
    q = inputs.q[...]
    query_mask = _query_mask(inputs, ...)
    grad_out, lse, delta = (ref[...] for ref in backward_inputs)
    block = len(q)

    def add_keys(start: Array, total: Array) -> Array:
        keys = pl.ds(start, block)
        k = inputs.k[keys, :]
        scores = _masked_scores(q, k, query_mask, _key_mask(inputs, keys, start))
        probs = jnp.exp(scores - lse[:, None])
        grad_scores = probs * (triton.dot(grad_out, inputs.v[keys, :].T) - delta[:, None])
        return total + triton.dot(grad_scores.astype(k.dtype), k)

    grad_q[...] = _over_key_blocks(blocks, block, add_keys, _zeros(q.shape)).astype(grad_q.dtype)


def flash_grad_kv(
    blocks: QueryBlocks,
    inputs: _FlashInputs,
    backward_inputs: _BackwardInputs,
    grad_k: Float[_Ref, "block head_dim"],
    grad_v: Float[_Ref, "block head_dim"],
) -> None:
    """Computes the gradients of one block of one head's keys and values.

    It loops over the blocks of queries that see them, and over the heads of the group. So no two
    programs write to the same memory.
    """
    k = inputs.k[...]
    v = inputs.v[...]
    block = len(k)
    number = pl.program_id(0)
    key_mask = _key_mask(inputs, ..., number * block)
    group = inputs.q.shape[1]
    all_grad_out, lse, delta = backward_inputs

    def add_queries(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = pl.ds(jax.lax.div(step, group) * block, block)
        head = jax.lax.rem(step, group)
        q = inputs.q[queries, head, :]
        grad_out = all_grad_out[queries, head, :]
        scores = _masked_scores(q, k, _query_mask(inputs, queries), key_mask)
        probs = jnp.exp(scores - lse[head, queries][:, None])
        grad_scores = probs * (triton.dot(grad_out, v.T) - delta[head, queries][:, None])
        k_sum, v_sum = sums
        k_sum += triton.dot(grad_scores.astype(q.dtype).T, q)
        v_sum += triton.dot(probs.astype(q.dtype).T, grad_out)
        return k_sum, v_sum

    first, stop = (group * ref[number] for ref in blocks)
    k_sum, v_sum = jax.lax.fori_loop(first, stop, add_queries, (_zeros(k.shape), _zeros(v.shape)))
    grad_k[...] = k_sum.astype(grad_k.dtype)
    grad_v[...] = v_sum.astype(grad_v.dtype)


def _over_key_blocks[Sums](
    blocks: KeyBlocks, block: int, body: Callable[[Array, Sums], Sums], sums: Sums
) -> Sums:
    """Folds `body` over the first index of each block of keys that this program's queries see."""
    first, count, gap_start, gap_size = (ref[pl.program_id(0)] for ref in blocks)

    def step(number: Array, sums: Sums) -> Sums:
        return body((number + jnp.where(number < gap_start, 0, gap_size)) * block, sums)

    return jax.lax.fori_loop(first, first + count, step, sums)


type _QueryMask = tuple[Int[Array, " query"], Int[Array, " query"] | None]
type _KeyMask = tuple[Int[Array, ""], Int[Array, " key"], Int[Array, " key"] | None]


def _query_mask(inputs: _FlashInputs, queries: Any) -> _QueryMask:
    """Loads what the mask needs of a block of queries."""
    positions = None if inputs.query_positions is None else inputs.query_positions[queries]
    return inputs.query_indices[queries], positions


def _key_mask(inputs: _FlashInputs, keys: Any, first_key: Int[Array, ""]) -> _KeyMask:
    """Loads what the mask needs of a block of keys."""
    window_stop = None if inputs.window_stop is None else inputs.window_stop[keys]
    return first_key, inputs.visible_until[keys], window_stop


def _masked_scores(
    q: Float[Array, "query head_dim"],
    k: Float[Array, "key head_dim"],
    query_mask: _QueryMask,
    key_mask: _KeyMask,
) -> Float32[Array, "query key"]:
    query_indices, query_positions = query_mask
    first_key, visible_until, window_stop = key_mask
    key = first_key + jnp.arange(len(k))
    query = query_indices[:, None]
    is_visible = (key[None, :] <= query) & (query < visible_until[None, :])
    if query_positions is not None and window_stop is not None:
        is_visible &= query_positions[:, None] < window_stop[None, :]
    return jnp.where(is_visible, triton.dot(q, k.T), MASK_VALUE)


def _zeros(shape: tuple[int, ...]) -> Array:
    return jnp.zeros(shape, jnp.float32)
