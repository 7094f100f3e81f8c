"""Attention over packed rows on a TPU: JAX's splash kernel, which skips the mask's empty blocks.

Splash takes a table that marks each block of the mask as empty, partial or full, and the contents
of the partial ones. For a mask that is known only at run time, JAX would store every block, which
is 4 GiB for a row of 32,768 tokens. A packed row has few distinct partial blocks, so the `describe`
functions here list just those.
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
from slicerl.kernels.shapes import max_window_masks
from slicerl.kernels.spans import SequenceSpans

BLOCK = 512
"""The number of queries, and of keys, in a block."""
# Of a block of keys, only one prompt and one reply are visible to later blocks. So queries meet it
# in five ways: on the diagonal, with both visible, where the reply ends, with the prompt alone
# visible, and where the prompt's last reply ends.
_MASKS_PER_KEY_BLOCK = 5
# A block of queries sees one prompt and one reply before it. So it meets keys in six ways: in the
# prompt's first block, its middle and its last, the reply's first and its middle, and the diagonal.
_MASKS_PER_QUERY_BLOCK = 6
_EMPTY, _PARTIAL, _FULL = range(3)
_BY_HEADS = P(ROWS, None, MODEL)


class RowMask(NamedTuple):
    """One row's mask, in the two forms that splash takes."""

    by_query: MaskInfo
    """For the forward kernel and that of q's gradient, which loop over the keys of a query."""
    by_key: MaskInfo
    """For the kernel of k's and v's gradients, which loops over the queries of a key."""


def splash_attention(
    visible_until: Int[Array, "row token"],
    mesh: AnyMesh,
    query_indices: Int[Array, "row query"] | None = None,
    window: Window | None = None,
    *,
    interpret: bool,
    block: int = BLOCK,
) -> Attend:
    """Returns attention over rows, one for each data shard. The masks are made once for all layers.

    With `query_indices`, the queries are only those whole blocks of each row.
    """
    block = math.gcd(visible_until.shape[1], block)
    if window is not None:
        if query_indices is None:
            query_indices = jnp.indices(visible_until.shape)[1]
        describe = jax.vmap(describe_window_mask, (0, 0, None, None))
        masks = describe(window.positions, query_indices, window.size, block)
    elif query_indices is None:
        masks = jax.vmap(lambda row: describe_mask(row, block))(visible_until)
    else:
        masks = jax.vmap(describe_part_mask, (0, 0, None))(visible_until, query_indices, block)

    def heads_first(array: Array) -> Array:
        _, length, *_, head_dim = array.shape
        return array.reshape(length, -1, head_dim).swapaxes(0, 1)

    def on_one_chip(masks: RowMask, q: Queries, k: Keys, v: Keys, sinks: Array | None) -> Queries:
        kernel = _kernel(jax.tree.map(lambda array: array.squeeze(0), masks), block, interpret)
        sinks = None if sinks is None else sinks.ravel()
        out = cast(Array, kernel(heads_first(q), heads_first(k), heads_first(v), sinks=sinks))
        return out.swapaxes(0, 1).reshape(q.shape)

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
    """Describes a whole row's mask. It lists the distinct blocks that each block of keys has."""
    until = visible_until.reshape(-1, block)
    blocks = len(until)
    query_block, key_block = jnp.indices((blocks, blocks))
    first_query = query_block * block
    is_seen = (key_block <= query_block) & (until.max(1) > first_query)
    is_full = (key_block < query_block) & (until.min(1) >= first_query + block)
    kind = jnp.where(is_full, _FULL, jnp.where(is_seen, _PARTIAL, _EMPTY))

    # A block equals the one above it, unless it is on or next to the diagonal, or some key stops
    # being visible in either of the two.
    visibility_ends = (abs(until - first_query[..., None]) < block).any(-1)
    is_new = is_seen & ((query_block <= key_block + 1) | visibility_ends)
    number = is_new.cumsum(0) - 1

    # Each distinct block is computed where it first occurs.
    listed = min(blocks, _MASKS_PER_KEY_BLOCK)
    occurs_at = (number[..., None] == jnp.arange(listed)).argmax(0)
    query = (occurs_at[..., None] * block + jnp.arange(block))[..., None]
    key = jnp.arange(blocks * block).reshape(blocks, 1, 1, block)
    distinct = ((key <= query) & (query < until[:, None, None])).reshape(-1, block, block)
    return _row_mask(kind, key_block * listed + number, distinct)


def describe_part_mask(
    visible_until: Int[Array, " token"], query_indices: Int[Array, " query"], block: int
) -> RowMask:
    """Describes the mask of some of a row's queries.

    It lists the distinct blocks of each block of queries, so its memory grows with their number.
    """
    until = visible_until.reshape(-1, block)
    query = query_indices.reshape(-1, block)
    query_block, key_block = jnp.indices((len(query), len(until)))
    first_query = query[:, :1]
    is_diagonal = key_block * block == first_query
    is_seen = (key_block * block <= first_query) & (until.max(1) > first_query)
    is_full = (key_block * block < first_query) & (until.min(1) >= first_query + block)
    kind = jnp.where(is_full, _FULL, jnp.where(is_seen, _PARTIAL, _EMPTY))

    # Off the diagonal, a block is determined by how many of its queries see each key.
    seen_by = jnp.clip(until - first_query[..., None], 0, block)
    differs = (seen_by != jnp.roll(seen_by, 1, axis=1)).any(-1)
    is_new = (kind == _PARTIAL) & (is_diagonal | differs | (key_block == 0))
    number = is_new.cumsum(1) - 1

    listed = min(len(until), _MASKS_PER_QUERY_BLOCK)
    occurs_at = (number[..., None] == jnp.arange(listed)).argmax(1)
    key = (occurs_at[..., None] * block + jnp.arange(block))[:, :, None]
    query = query[:, None, :, None]
    distinct = (key <= query) & (query < until[occurs_at][:, :, None])
    return _row_mask(kind, query_block * listed + number, distinct.reshape(-1, block, block))


def describe_window_mask(
    positions: Int[Array, " token"], query_indices: Int[Array, " query"], size: int, block: int
) -> RowMask:
    """Describes the mask of a sliding window, with the distinct blocks of each block of queries.

    A query sees a span of its own reply, and perhaps the end of its prompt.
    """
    blocks = len(positions) // block
    visible = SequenceSpans.of(positions).last(size).at(query_indices.reshape(-1, block))
    spans = [span.within_blocks(blocks, block) for span in visible]
    count = jnp.stack([span.stop - span.start for span in spans]).sum((0, 2))
    kind = jnp.where(count == block * block, _FULL, jnp.where(count > 0, _PARTIAL, _EMPTY))

    # A block equals the one to its left if every query's spans begin and end alike in both.
    query_block, key_block = jnp.indices(kind.shape)
    differs = key_block == 0
    for edge in jax.tree.leaves(spans):
        differs |= (edge != jnp.roll(edge, 1, axis=2)).any(1)
    number = ((kind == _PARTIAL) & differs).cumsum(1) - 1

    listed = min(blocks, max_window_masks(size, block))
    occurs_at = (number[..., None] == jnp.arange(listed)).argmax(1)
    key = occurs_at[..., None, None] * block + jnp.arange(block)
    distinct = jax.tree.map(lambda edge: edge[:, None], visible).contains(key)
    return _row_mask(kind, query_block * listed + number, distinct.reshape(-1, block, block))


def _row_mask(
    kind: Int[Array, "query_block key_block"],
    which: Int[Array, "query_block key_block"],
    distinct: Bool[Array, "mask query key"],
) -> RowMask:
    """Builds splash's tables. `which` is each partial block's index among the `distinct` ones."""
    query_block, key_block = jnp.indices(kind.shape)

    def table(values: Array) -> Array:
        return values[None].astype(jnp.int16)

    def mask_info(block_to_fetch: Array, masks: Array) -> MaskInfo:
        # A block that needs no data or no mask names the first, so a run of them fetches nothing.
        return MaskInfo(
            data_next=table(jnp.where(kind != _EMPTY, block_to_fetch, 0)),
            mask_next=table(jnp.where(kind == _PARTIAL, which, 0)),
            block_mask=table(kind),
            partial_mask_blocks=masks,
            q_sequence=None,
        )

    return RowMask(
        by_query=mask_info(key_block, distinct),
        by_key=mask_info(query_block, distinct.swapaxes(1, 2)),
    )
