"""Packed attention on a TPU: JAX's splash kernel, which skips the empty blocks of the mask.

JAX would describe a mask that is known only at run time by all its blocks, 4 GiB for a row of
32,768 tokens. A packed row has few distinct ones, so they are listed here instead.
"""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, for_each_row
from slicerl.kernels.interface import Attend, Keys, Queries, Sinks, Window
from slicerl.kernels.lineage import Lineage
from slicerl.kernels.shapes import masks_of_a_window

BLOCK = 512
# Of a block of keys, only one prompt and one reply are visible beyond it. So later queries meet it
# on the diagonal, with both visible, where the reply ends, with the prompt alone visible, and
# where the group ends.
_MASKS_PER_KEY_BLOCK = 5
# A block of queries sees one prompt and one reply before it. It meets the prompt's first block,
# its middle and its last, the reply's first block and its middle, and the diagonal.
_MASKS_PER_QUERY_BLOCK = 6
_EMPTY, _PARTIAL, _FULL = range(3)
_HEADS = P(ROWS, None, MODEL)


class RowMask(NamedTuple):
    by_query: MaskInfo
    """For the kernels that go through the keys of a query."""
    by_key: MaskInfo
    """For the one that does the reverse."""


def splash_attention(
    visible_until: Int[Array, "row token"],
    mesh: AnyMesh,
    *,
    places: Int[Array, "row query"] | None = None,
    window: Window | None = None,
    interpret: bool,
    block: int = BLOCK,
) -> Attend:
    """Takes one row for each data shard. The masks are made here, once for all layers.

    With `places`, the queries are only those blocks of each row.
    """
    block = math.gcd(visible_until.shape[1], block)
    if window is not None:
        places = jnp.indices(visible_until.shape)[1] if places is None else places
        describe = jax.vmap(describe_window_mask, (0, 0, None, None))
        masks = describe(window.positions, places, window.size, block)
    elif places is None:
        masks = jax.vmap(lambda row: describe_mask(row, block))(visible_until)
    else:
        masks = jax.vmap(describe_part_mask, (0, 0, None))(visible_until, places, block)

    def heads_first(array: Array) -> Array:
        _, length, *_, size = array.shape
        return array.reshape(length, -1, size).swapaxes(0, 1)

    def on_one_chip(masks: RowMask, q: Queries, k: Keys, v: Keys, sinks: Array | None) -> Queries:
        kernel = _kernel(jax.tree.map(lambda array: array.squeeze(0), masks), block, interpret)
        sinks = None if sinks is None else sinks.ravel()
        mixed = cast(Array, kernel(heads_first(q), heads_first(k), heads_first(v), sinks=sinks))
        return mixed.swapaxes(0, 1).reshape(q.shape)

    on_each_chip = jax.shard_map(
        on_one_chip,
        mesh=mesh,
        in_specs=(P(ROWS), _HEADS, _HEADS, _HEADS, P(ROWS, MODEL)),
        out_specs=_HEADS,
        check_vma=False,
    )

    def attend(q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None) -> Queries:
        return on_each_chip(masks, q, k, v, for_each_row(sinks, len(q)))

    return attend


def _kernel(mask: RowMask, block: int, interpret: bool) -> splash.SplashAttentionKernel:
    return splash.SplashAttentionKernel(
        fwd_mask_info=mask.by_query,
        dq_mask_info=mask.by_query,
        dkv_mask_info=mask.by_key,
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=None,
        interpret=interpret,
    )


def describe_mask(visible_until: Int[Array, " token"], block: int) -> RowMask:
    until = visible_until.reshape(-1, block)
    blocks = len(until)
    query, key = jnp.indices((blocks, blocks))
    start = query * block
    seen = (key <= query) & (until.max(1) > start)
    full = (key < query) & (until.min(1) >= start + block)
    kind = jnp.where(full, _FULL, jnp.where(seen, _PARTIAL, _EMPTY))

    # A block equals the one above it, unless it is on or next to the diagonal, or some key's view
    # ends in either.
    view_ends_near = (abs(until - start[..., None]) < block).any(-1)
    is_new = seen & ((query <= key + 1) | view_ends_near)
    number = is_new.cumsum(0) - 1
    kept = min(blocks, _MASKS_PER_KEY_BLOCK)
    first_query = (number[..., None] == jnp.arange(kept)).argmax(0)
    asking = (first_query[..., None] * block + jnp.arange(block))[..., None]
    asked = jnp.arange(blocks * block).reshape(blocks, 1, 1, block)
    distinct = ((asked <= asking) & (asking < until[:, None, None])).reshape(-1, block, block)

    return _row_mask(kind, key * kept + number, distinct)


def describe_part_mask(
    visible_until: Int[Array, " token"], places: Int[Array, " query"], block: int
) -> RowMask:
    """Lists the distinct blocks by query, so that their memory goes with the part's length."""
    until = visible_until.reshape(-1, block)
    asking = places.reshape(-1, block)
    query, key = jnp.indices((len(asking), len(until)))
    start = asking[:, :1]
    is_diagonal = key * block == start
    seen = (key * block <= start) & (until.max(1) > start)
    full = (key * block < start) & (until.min(1) >= start + block)
    kind = jnp.where(full, _FULL, jnp.where(seen, _PARTIAL, _EMPTY))

    # Off the diagonal, a block is given by how many of these queries see each key.
    seen_by = jnp.clip(until - start[..., None], 0, block)
    differs = (seen_by != jnp.roll(seen_by, 1, axis=1)).any(-1)
    is_new = (kind == _PARTIAL) & (is_diagonal | differs | (key == 0))
    number = is_new.cumsum(1) - 1
    kept = min(len(until), _MASKS_PER_QUERY_BLOCK)
    first_key = (number[..., None] == jnp.arange(kept)).argmax(1)
    asked = (first_key[..., None] * block + jnp.arange(block))[:, :, None]
    asking = asking[:, None, :, None]
    distinct = (asked <= asking) & (asking < until[first_key][:, :, None])
    return _row_mask(kind, query * kept + number, distinct.reshape(-1, block, block))


def describe_window_mask(
    positions: Int[Array, " token"], places: Int[Array, " query"], size: int, block: int
) -> RowMask:
    """By query too. A query sees a stretch of its own reply, and perhaps the end of its prompt."""
    blocks = len(positions) // block
    seen = Lineage.of(positions).last(size).at(places.reshape(-1, block))
    spans = [span.within_blocks(blocks, block) for span in seen]
    count = jnp.stack([span.stop - span.start for span in spans]).sum((0, 2))
    kind = jnp.where(count == block * block, _FULL, jnp.where(count > 0, _PARTIAL, _EMPTY))

    query, key = jnp.indices(kind.shape)
    differs = key == 0
    for edge in jax.tree.leaves(spans):
        differs |= (edge != jnp.roll(edge, 1, axis=2)).any(1)
    number = ((kind == _PARTIAL) & differs).cumsum(1) - 1
    kept = min(blocks, masks_of_a_window(size, block))
    first_key = (number[..., None] == jnp.arange(kept)).argmax(1)
    asked = first_key[..., None, None] * block + jnp.arange(block)
    distinct = jax.tree.map(lambda edge: edge[:, None], seen).holds(asked)
    return _row_mask(kind, query * kept + number, distinct.reshape(-1, block, block))


def _row_mask(
    kind: Int[Array, "query key"],
    which: Int[Array, "query key"],
    distinct: Bool[Array, "mask block block"],
) -> RowMask:
    """`which` of the `distinct` masks each partial block has."""
    query, key = jnp.indices(kind.shape)

    def table(values: Array) -> Array:
        return values[None].astype(jnp.int16)

    def info(data: Array, masks: Array) -> MaskInfo:
        # A block that needs no data or no mask names the first, so a run of them fetches nothing.
        return MaskInfo(
            data_next=table(jnp.where(kind != _EMPTY, data, 0)),
            mask_next=table(jnp.where(kind == _PARTIAL, which, 0)),
            block_mask=table(kind),
            partial_mask_blocks=masks,
            q_sequence=None,
        )

    return RowMask(by_query=info(key, distinct), by_key=info(query, distinct.swapaxes(1, 2)))
