"""Flash attention over packed rows: all that the kernels for GPUs and for TPUs have in common.

The libraries' kernels can mask segments, but not a prompt that several replies share. Ours follow
FlashAttention-2. Each visits just the tiles of the mask that are not empty, and computes the mask
itself in those that are not full. No two programs add to the same memory, so the bits are the same
in every run. For that, the backward pass may take one kernel for the queries' gradient, and one for
the keys' and values'.

The softmax is taken in base 2, which the hardware computes. So `lse`, the log-sum-exp of a query's
scores, is in base 2 too. `delta` is the sum of a query's `grad_out * out`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, for_each_row
from slicerl.kernels.interface import MASK_VALUE, Attend, Keys, Queries, Sinks, Window
from slicerl.kernels.keep import Keep
from slicerl.kernels.spans import SequenceSpans

LOG2_E = math.log2(math.e)
_BY_HEADS = P(ROWS, None, MODEL)

type Ref = Any
"""An array outside a kernel, a reference to a block of it inside, or that block's `BlockSpec`."""
type RowQueries = Float[Ref, "query head head_dim"]
type RowKeys = Float[Ref, "key kv_head head_dim"]
type PerQuery = Float32[Ref, "head query"]


class QueryMask(NamedTuple):
    """What the mask needs to know of each query."""

    index: Int[Ref, " query"]
    position: Int[Ref, " query"] | None
    """Its position in its sequence, if there is a window."""


class KeyMask(NamedTuple):
    """What the mask needs to know of each key, besides its index."""

    visible_until: Int[Ref, " key"]
    window_stop: Int[Ref, " key"] | None
    """The first position that no longer sees it, if there is a window."""


class RowMask(NamedTuple):
    """One row's mask, cut into square tiles."""

    queries: QueryMask
    keys: KeyMask
    by_query: Any
    """The tiles that each tile of queries visits, in the form that the kernels take."""
    by_key: Any
    """The same for each tile of keys."""


class Backward(NamedTuple):
    """What the backward kernels take besides the forward one's arguments."""

    grad_out: RowQueries
    lse: PerQuery
    delta: PerQuery


class FlashKernels(Protocol):
    """The kernels for one kind of chip. They take one chip's heads of one row."""

    def forward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Float32[Array, " head"], mask: RowMask
    ) -> tuple[RowQueries, PerQuery]:
        """Returns the output and `lse`. The sinks are in base 2."""

    def backward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowQueries, RowKeys, RowKeys]:
        """Returns the gradients of `q`, `k` and `v`."""


def row_masks(
    visible_until: Int[Array, "row token"],
    query_indices: Int[Array, "row query"],
    window: Window | None,
    tile: int,
    list_tiles: Callable[[Array, Array], tuple[Any, Any]],
) -> RowMask:
    """Returns each row's mask. The queries come in whole tiles of neighbours.

    `list_tiles` takes whether each [query tile, key tile] is not empty, and whether it is full.
    """

    def row_mask(until: Array, indices: Array, positions: Array | None) -> RowMask:
        def tiled(array: Array) -> Array:
            return array.reshape(-1, tile)

        first_key = jnp.arange(0, len(until), tile)
        first_query = tiled(indices)[:, :1]
        is_seen = (first_key <= first_query) & (first_query < tiled(until).max(1))
        is_full = (first_key < first_query) & (first_query + tile <= tiled(until).min(1))
        queries, keys = QueryMask(indices, None), KeyMask(until, None)
        if window is not None:
            assert positions is not None
            query_positions, window_stop = positions[indices], positions + window.size
            queries, keys = QueryMask(indices, query_positions), KeyMask(until, window_stop)
            spans = SequenceSpans.of(positions).last(window.size).at(tiled(indices))
            is_seen = spans.overlaps(first_key, first_key + tile).any(1)
            is_full &= tiled(query_positions).max(1, keepdims=True) < tiled(window_stop).min(1)
        return RowMask(queries, keys, *list_tiles(is_seen, is_full))

    return jax.vmap(row_mask)(visible_until, query_indices, window.positions if window else None)


def masked(scores: Array, queries: QueryMask, key_indices: Array, keys: KeyMask) -> Array:
    """Returns `scores` with -inf where a query does not see a key. All arguments broadcast."""
    is_visible = (key_indices <= queries.index) & (queries.index < keys.visible_until)
    if queries.position is not None:
        is_visible &= queries.position < keys.window_stop
    return jnp.where(is_visible, scores, -jnp.inf)


def attention_by(
    kernels_for: Callable[[int, jnp.dtype], tuple[FlashKernels, int]], masks: RowMask, mesh: AnyMesh
) -> Attend:
    """Returns attention under `masks`, with one row on each data shard.

    `kernels_for` takes a head's size and type. It returns the kernels, and the size to pad to.
    """

    def on_one_chip(masks: RowMask, q: Queries, k: Keys, v: Keys, sinks: Array | None) -> Queries:
        _, _, kv_heads, group, head_dim = q.shape
        kernels, padded_dim = kernels_for(head_dim, q.dtype)

        def by_head(array: Array) -> Array:
            heads = array.reshape(array.shape[1], -1, head_dim)
            return jnp.pad(heads, [(0, 0), (0, 0), (0, padded_dim - head_dim)])

        # The softmax starts from the sink. With no sink, the first key outweighs that entirely.
        start = jnp.full(kv_heads * group, MASK_VALUE) if sinks is None else sinks.ravel()
        mask = jax.tree.map(lambda array: array[0], masks)
        out = _attention(kernels, *map(by_head, (q, k, v)), start.astype(jnp.float32), mask)
        return out[..., :head_dim].reshape(q.shape)

    on_each_chip = jax.shard_map(
        on_one_chip,
        mesh=mesh,
        in_specs=(P(ROWS), _BY_HEADS, _BY_HEADS, _BY_HEADS, P(ROWS, MODEL)),
        out_specs=_BY_HEADS,
        check_vma=False,
    )

    def attend(q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None) -> Queries:
        return on_each_chip(masks, q, k, v, for_each_row(sinks, len(q)))

    return attend


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    kernels: FlashKernels, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Array, mask: RowMask
) -> RowQueries:
    return kernels.forward(q, k, v, sinks * LOG2_E, mask)[0]


def _forward(
    kernels: FlashKernels, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Array, mask: RowMask
) -> tuple[RowQueries, tuple[Any, ...]]:
    # If the results are kept, JAX drops a recomputed `jit`. It would leave a bare Pallas call in.
    results = jax.jit(kernels.forward)(q, k, v, sinks * LOG2_E, mask)
    out, lse = checkpoint_name(results, Keep.ATTENTION.name)
    return out, (q, k, v, sinks, mask, out, lse)


def _backward(
    kernels: FlashKernels, residuals: tuple[Any, ...], grad_out: RowQueries
) -> tuple[RowQueries, RowKeys, RowKeys, Array, None]:
    q, k, v, sinks, mask, out, lse = residuals
    delta = (grad_out.astype(jnp.float32) * out).sum(-1).T
    grad_q, grad_k, grad_v = kernels.backward(q, k, v, Backward(grad_out, lse, delta), mask)
    grad_sinks = -(jnp.exp2(sinks[:, None] * LOG2_E - lse) * delta).sum(-1)
    return grad_q, grad_k, grad_v, grad_sinks, None


_attention.defvjp(_forward, _backward)
