"""Pallas kernels for the paged KV cache on a TPU: attention to it, and appending to it.

JAX's ragged paged attention runs in neither of Pallas's interpreters, so it could not be tested
without a TPU. It also reads a shared prompt once for each sequence. The blocks here have the sizes
that it is tuned to.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.attention_metadata import PartialSoftmax, TileQueries, Tiling, WorkItems
from slicerl.kernels.interface import MASK_VALUE, KVCache, NewTokens
from slicerl.kernels.shapes import LANES

_SUBLANES = 8
_APPEND_TOKENS = 16
"""The tokens in one hardware tile of bfloat16, which is the least that a kernel can rewrite."""
# These limit one step of the grid to the 16 MiB of vector memory that a kernel may always have.
_MAX_BLOCK_BYTES = 2 * 2**20
_MAX_QUERIES = 512
_MAX_SCORES = 2**17
_MAX_KEYS_PER_MATMUL = 1024

type Interpret = bool | pltpu.InterpretParams


def skip_unread_pages(items: WorkItems) -> WorkItems:
    """Prepares the work items for `attend_items`, with `pages` as one flat list.

    Each page that no token sees is replaced by the page that the item before has in that position.
    Pallas does not fetch a block again if its index is unchanged, so such pages cost no traffic.
    """
    item = jnp.arange(len(items.pages))[:, None]
    last_read = jax.lax.cummax(jnp.where(items.pages > 0, item, 0))
    # Scalar memory would pad each row of a table with two axes.
    return items._replace(pages=jnp.take_along_axis(items.pages, last_read, 0).reshape(-1))


def attend_items(
    q: TileQueries, cache: KVCache, items: WorkItems, tiling: Tiling, *, interpret: Interpret
) -> PartialSoftmax:
    """Runs one pass, on a grid of (block of heads, live work item).

    The cache is passed once for each page of a block, and each of those operands has an index map
    that looks its page up in `items`. So Pallas's pipeline fetches the next item's pages during
    this one's matmuls. The page size and `head_dim` are multiples of `LANES`.
    """
    tiles, kv_heads, queries, head_dim = q.shape
    page_tokens = cache.shape[3]
    block_pages = tiling.block_pages
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, -queries % _SUBLANES), (0, 0)))
    rows = padded.shape[2]
    head_bytes = block_pages * 2 * page_tokens * head_dim * cache.dtype.itemsize
    max_heads = max(1, min(_MAX_BLOCK_BYTES // head_bytes, _MAX_QUERIES // rows))
    heads = max(count for count in range(1, max_heads + 1) if kv_heads % count == 0)

    def tile_spec(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, rows, width), lambda head, item, tile, *_: (tile[item], head, 0, 0)
        )

    def page_spec(number: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, 2, page_tokens, head_dim),
            lambda head, item, *tables: (tables[-1][item * block_pages + number], head, 0, 0, 0),
        )

    def out_shape(width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tiles, kv_heads, rows, width), jnp.float32)

    tables = (items.tile, items.first, items.stop, items.kv_length, items.pages)
    group = queries // tiling.tile_tokens
    kernel = pl.pallas_call(
        functools.partial(_paged_attention_kernel, tiling=tiling, group=group),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tables),
            grid=(kv_heads // heads, jnp.maximum(items.tile_bounds[-1], 1)),
            in_specs=[tile_spec(head_dim), [page_spec(number) for number in range(block_pages)]],
            out_specs=[tile_spec(head_dim), tile_spec(LANES), tile_spec(LANES)],
        ),
        out_shape=[out_shape(head_dim), out_shape(LANES), out_shape(LANES)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="paged_attention",
        interpret=interpret,
    )
    weighted, peak, total = kernel(*tables, padded, [pinned_to_hbm(cache, interpret)] * block_pages)
    found = PartialSoftmax(
        weighted[:, :, :queries], peak[:, :, :queries, :1], total[:, :, :queries, :1]
    )

    # The output of a tile with no work item is whatever the memory held.
    has_items = jnp.diff(items.tile_bounds) > 0
    if_written = functools.partial(jnp.where, has_items[:, None, None, None])
    return jax.tree.map(if_written, found, PartialSoftmax.empty(q.shape))


def _paged_attention_kernel(
    tiles: Int[Ref, " item"],
    firsts: Int[Ref, " item"],
    stops: Int[Ref, " item"],
    kv_lengths: Int[Ref, " item"],
    _page_numbers: Int[Ref, " item*page"],
    q: Float[Ref, "head query head_dim"],
    pages: list[Float[Ref, "head 2 token head_dim"]],
    weighted: Float32[Ref, "head query head_dim"],
    peak: Float32[Ref, "head query lane"],
    total: Float32[Ref, "head query lane"],
    *,
    tiling: Tiling,
    group: int,
) -> None:
    """Adds one work item's block of keys to the online softmax of its tile.

    A tile's items are consecutive, so its sums stay in vector memory from the first to the last.
    `peak` and `total` repeat each query's number in every lane.
    """
    heads, rows, head_dim = q.shape
    page_tokens = pages[0].shape[2]
    item = pl.program_id(1)
    first, stop, kv_length = firsts[item], stops[item], kv_lengths[item]

    @pl.when((item == 0) | (tiles[item] != tiles[jnp.maximum(item - 1, 0)]))
    def begin_tile() -> None:
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)
        peak[...] = jnp.full(peak.shape, MASK_VALUE, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)

    def widened(column: Float32[Array, "query lane"], width: int) -> Array:
        return jnp.tile(column, (1, width // LANES))

    def add_pages(some_pages: list[Ref], first_key: int) -> None:
        shape = (rows, len(some_pages) * page_tokens)
        token = jax.lax.div(jax.lax.broadcasted_iota(jnp.int32, shape, 0), group)
        key = first_key + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        mask = tiling.is_visible(key, tiling.kv_length_of(token, first, stop, kv_length))
        for head in range(heads):
            k = jnp.concatenate([page[head, 0] for page in some_pages])
            v = jnp.concatenate([page[head, 1] for page in some_pages])
            scores = jax.lax.dot_general(
                q[head], k, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
            )
            scores = jnp.where(mask, scores, MASK_VALUE)
            new_peak = jnp.maximum(peak[head], scores.max(-1)[:, None])
            weights = jnp.where(mask, jnp.exp(scores - widened(new_peak, shape[1])), 0)
            scale = jnp.exp(peak[head] - new_peak)
            more = jnp.dot(weights.astype(q.dtype), v, preferred_element_type=jnp.float32)
            weighted[head] = weighted[head] * widened(scale, head_dim) + more
            total[head] = total[head] * scale + weights.sum(-1)[:, None]
            peak[head] = new_peak

    max_kv_length = kv_length + stop - 1 - first if tiling.is_causal else kv_length
    at_once = max(1, min(_MAX_SCORES // rows, _MAX_KEYS_PER_MATMUL) // page_tokens)
    for number in range(0, len(pages), at_once):
        first_key = number * page_tokens
        add = functools.partial(add_pages, pages[number : number + at_once], first_key)
        pl.when(first_key < max_kv_length)(add)


def append_tokens(cache: KVCache, new: NewTokens, *, interpret: Interpret) -> KVCache:
    """Stores a decode step's tokens in place. Each step of the grid rewrites one token's tile."""
    _, kv_heads, _, _, head_dim = cache.shape
    tiles, offsets = jnp.divmod(new.offsets, _APPEND_TOKENS)
    token_spec = pl.BlockSpec(
        (None, kv_heads, 2, 1, head_dim), lambda token, *_: (token, 0, 0, 0, 0)
    )
    cache_spec = pl.BlockSpec(
        (None, kv_heads, 2, _APPEND_TOKENS, head_dim),
        lambda token, pages, tiles, _: (pages[token], 0, 0, tiles[token], 0),
    )
    kernel = pl.pallas_call(
        _append_kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(len(new.pages),),
            in_specs=[token_spec, cache_spec],
            out_specs=cache_spec,
        ),
        out_shape=hbm_output(cache, interpret),
        input_output_aliases={4: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="cache_append",
        interpret=interpret,
    )
    entries = new.entries[:, :, :, None].astype(jnp.float32)
    return kernel(new.pages, tiles, offsets, entries, pinned_to_hbm(cache, interpret))


def _append_kernel(
    _pages: Int[Ref, " token"],
    _tiles: Int[Ref, " token"],
    offsets: Int[Ref, " token"],
    entry: Float32[Ref, "kv_head 2 1 head_dim"],
    old: Float[Ref, "kv_head 2 tile_token head_dim"],
    new: Float[Ref, "kv_head 2 tile_token head_dim"],
) -> None:
    """Copies one tile of the cache, with one token's key and value put in at its offset."""
    is_token = jax.lax.broadcasted_iota(jnp.int32, old.shape, 2) == offsets[pl.program_id(0)]
    new[...] = jnp.where(is_token, entry[...], old[...].astype(jnp.float32)).astype(new.dtype)


def pinned_to_hbm(pool: Array, interpret: Interpret) -> Array:
    """Keeps a kernel's input in HBM. XLA would copy all of a small pool into vector memory."""
    return pool if interpret else pltpu.with_memory_space_constraint(pool, pltpu.HBM)


def hbm_output(pool: Array, interpret: Interpret) -> Any:
    """Returns the `out_shape` of a kernel's output that replaces `pool` in HBM."""
    return (jax.ShapeDtypeStruct if interpret else pltpu.HBM)(pool.shape, pool.dtype)
