"""Packed attention on a TPU: JAX's splash kernel, which skips the blocks of the mask that are empty.

JAX would describe a mask that is known only at run time by all its blocks, 4 GiB for a row of 32,768 tokens.
A packed row has few distinct ones, so they are listed here instead.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.model.forward import Attend

BLOCK = 512
# Of a block of keys, only one prompt and one reply are visible beyond it. So later queries meet it on the diagonal,
# with both visible, where the reply ends, with the prompt alone visible, and where the group ends.
_MASKS_PER_KEY_BLOCK = 5
_EMPTY, _PARTIAL, _FULL = range(3)
_HEADS = P(ROWS, None, MODEL)


def splash_attention(
    visible_until: jax.Array, mesh: Mesh, *, block: int = BLOCK, interpret: bool = False
) -> Attend:
    """Takes one row for each data shard. The masks are made here, once for all layers."""
    block = math.gcd(visible_until.shape[1], block)
    masks = jax.vmap(lambda row: describe_mask(row, block))(visible_until)

    def on_one_chip(
        masks: tuple[MaskInfo, MaskInfo], q: jax.Array, k: jax.Array, v: jax.Array
    ) -> jax.Array:
        (by_query, by_key), q, k, v = jax.tree.map(lambda array: array.squeeze(0), (masks, q, k, v))
        kernel = splash.SplashAttentionKernel(
            fwd_mask_info=by_query,
            dq_mask_info=by_query,
            dkv_mask_info=by_key,
            block_sizes=splash.BlockSizes(
                block,
                block,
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
        mixed = kernel(
            *(array.reshape(len(q), -1, q.shape[-1]).swapaxes(0, 1) for array in (q, k, v))
        )
        return jnp.swapaxes(mixed, 0, 1).reshape(1, *q.shape)  # type: ignore[arg-type]

    specs = (P(ROWS), _HEADS, _HEADS, _HEADS)
    mapped = jax.shard_map(
        on_one_chip, mesh=mesh, in_specs=specs, out_specs=_HEADS, check_vma=False
    )
    return lambda q, k, v: mapped(masks, q, k, v)


def describe_mask(visible_until: jax.Array, block: int) -> tuple[MaskInfo, MaskInfo]:
    """One row's mask, for the kernels that go through the keys of a query, and for the one that does the reverse."""
    until = visible_until.reshape(-1, block)
    blocks = len(until)
    query, key = jnp.indices((blocks, blocks))
    start = query * block
    seen = (key <= query) & (until.max(1) > start)
    full = (key < query) & (until.min(1) >= start + block)
    kind = jnp.where(full, _FULL, jnp.where(seen, _PARTIAL, _EMPTY))

    # A block equals the one above it, unless it is on or next to the diagonal, or some key's view ends in either.
    is_new = seen & ((query <= key + 1) | (abs(until - start[..., None]) < block).any(-1))
    number = is_new.cumsum(0) - 1
    kept = min(blocks, _MASKS_PER_KEY_BLOCK)
    first_query = (number[..., None] == jnp.arange(kept)).argmax(0)
    asking = (first_query[..., None] * block + jnp.arange(block))[..., None]
    asked = jnp.arange(blocks * block).reshape(blocks, 1, 1, block)
    distinct = ((asked <= asking) & (asking < until[:, None, None])).reshape(-1, block, block)

    def info(data: jax.Array, masks: jax.Array) -> MaskInfo:
        # A block that needs no data or no mask names the first, so that a run of them fetches nothing.
        tables = jnp.where(seen, data, 0), jnp.where(kind == _PARTIAL, key * kept + number, 0), kind
        data_next, mask_next, block_mask = (table[None].astype(jnp.int16) for table in tables)
        return MaskInfo(data_next, mask_next, block_mask, masks, q_sequence=None)

    return info(key, distinct), info(query, distinct.swapaxes(1, 2))
