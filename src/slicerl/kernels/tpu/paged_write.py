"""Stores a prefill batch in the paged KV cache on a TPU, a whole block of a page at a time.

XLA would scatter the tokens one by one. Here a matmul by zeros and ones moves the tokens of a
block to their places in it, which is exact, and works wherever in a page a chunk begins.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.paged_blocks import largest_divisor
from slicerl.kernels.shapes import LANES

_BLOCK_TOKENS = LANES
_MAX_NEW_BYTES = 2 * 2**20
"""The most that a step holds of the batch. It keeps the kernel well within 16 MiB."""

type Interpret = bool | pltpu.InterpretParams


class PageWrites(NamedTuple):
    """The blocks that a batch writes to. Blocks and places are numbered through the whole pool."""

    blocks: Int[Array, " block"]
    """A block may be listed twice, and is then written twice with the same contents."""
    live: Int[Array, ""]
    """The number of blocks that are not just padding."""
    places: Int[Array, "1 token"]
    """Where each token goes. It is -1 for padding."""


def list_page_writes(contexts: Contexts) -> PageWrites:
    pages, offsets = contexts.destinations()
    places = jnp.where(pages > 0, pages * contexts.page_tokens + offsets, -1)
    block = places // _BLOCK_TOKENS
    begins = (pages > 0) & (block != jnp.append(-1, block[:-1]))
    most = len(places) // _BLOCK_TOKENS + 2 * len(contexts.pages)
    is_nth = begins & (jnp.cumsum(begins) - 1 == jnp.arange(most)[:, None])
    return PageWrites(jnp.where(is_nth, block, 0).sum(1), begins.sum(), places[None])


def write_pages(
    cache: KVCache, new: NewTokens, writes: PageWrites, *, interpret: Interpret
) -> KVCache:
    """Stores the batch's keys and values in place, on a grid of (block of heads, written block)."""
    entries, scales = jax.tree.map(lambda array: jnp.moveaxis(array, 0, 2), cache.rows(new))
    # The model's type holds every 8-bit value.
    batch = KVCache(entries.astype(new.k.dtype), scales)
    tokens, kv_heads, _ = new.k.shape
    head_bytes = 2 * tokens * cache.head_size * new.k.dtype.itemsize
    heads = largest_divisor(kv_heads, _MAX_NEW_BYTES // head_bytes)
    per_page = cache.page_tokens // _BLOCK_TOKENS

    def batch_spec(array: Array) -> pl.BlockSpec:
        zeros = (0,) * (array.ndim - 1)
        return pl.BlockSpec((heads, *array.shape[1:]), lambda head, *_: (head, *zeros))

    def pool_spec(pool: Array) -> pl.BlockSpec:
        def index(head: Array, step: Array, blocks: Ref) -> tuple[Array | int, ...]:
            page, in_page = jax.lax.div(blocks[step], per_page), jax.lax.rem(blocks[step], per_page)
            return (page, head, 0, in_page, 0)[: pool.ndim]

        return pl.BlockSpec((None, heads, pool.shape[2], _BLOCK_TOKENS, *pool.shape[4:]), index)

    pool_specs = jax.tree.map(pool_spec, cache)
    places_spec = pl.BlockSpec((1, tokens), lambda *_: (0, 0))
    kernel = pl.pallas_call(
        _write_kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(kv_heads // heads, jnp.maximum(writes.live, 1)),
            in_specs=[pool_specs, places_spec, jax.tree.map(batch_spec, batch)],
            out_specs=[pool_specs],
        ),
        out_shape=[jax.tree.map(lambda pool: hbm_output(pool, interpret), cache)],
        input_output_aliases={1 + index: index for index in range(len(jax.tree.leaves(cache)))},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="paged_write",
        interpret=interpret,
    )
    pinned = jax.tree.map(lambda pool: pinned_to_hbm(pool, interpret), cache)
    (cache,) = kernel(writes.blocks, pinned, writes.places, batch)
    return cache


def _write_kernel(
    blocks: Int[Ref, " block"],
    old: KVCache,
    places: Int[Ref, "1 token"],
    batch: KVCache,
    block: KVCache,
) -> None:
    """Copies one block, [head, side, token, ...], with the batch's tokens put in."""
    heads, sides, tokens, _ = batch.entries.shape
    first_place = blocks[pl.program_id(1)] * _BLOCK_TOKENS
    place = first_place + jax.lax.broadcasted_iota(jnp.int32, (_BLOCK_TOKENS, tokens), 0)
    moves = jnp.where(places[...] == place, 1.0, 0.0)
    is_written = moves.max(-1, keepdims=True) > 0

    @pl.loop(0, heads)
    def write_head(head: Array) -> None:
        for side in range(sides):
            new = batch.entries[head, side]
            moved = jnp.dot(moves.astype(new.dtype), new, preferred_element_type=jnp.float32)
            merged = jnp.where(is_written, moved, old.entries[head, side].astype(jnp.float32))
            block.entries[head, side] = merged.astype(block.entries.dtype)
        if old.scales is not None and batch.scales is not None and block.scales is not None:
            transposed = ((1,), (1,)), ((), ())
            moved = jax.lax.dot_general(batch.scales[head], moves, transposed, precision="highest")
            # Every token's scale is positive.
            block.scales[head] = jnp.where(moved > 0, moved, old.scales[head])


def pinned_to_hbm(pool: Array, interpret: Interpret) -> Array:
    """Keeps a kernel's input in HBM. XLA would copy all of a small pool into vector memory."""
    return pool if interpret else pltpu.with_memory_space_constraint(pool, pltpu.HBM)


def hbm_output(pool: Array, interpret: Interpret) -> Any:
    """Returns the `out_shape` of a kernel's output that replaces `pool` in HBM."""
    return (jax.ShapeDtypeStruct if interpret else pltpu.HBM)(pool.shape, pool.dtype)
