"""Pallas kernels for the paged cache. Attention's grid is the list of visits.

JAX's ragged paged attention runs in neither of Pallas's interpreters, so it could not be tested
without a TPU, and it reads a shared prompt once for each sequence. The blocks here are of the sizes
that it is tuned to.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from slicerl.kernels.attention_metadata import TileQueries, Tiling, Visits
from slicerl.kernels.interface import KVCache, NewTokens
from slicerl.kernels.shapes import LANES
from slicerl.kernels.softmax import EXCLUDED, Partial

type Interpret = bool | pltpu.InterpretParams

_SUBLANES = 8
_TOKENS_IN_A_TILE = 16
# What one step of the grid holds, to fit the 16 MiB of vector memory that a kernel may always have.
_MOST_BLOCK_BYTES = 2 * 2**20
_MOST_QUERIES = 512
_MOST_SCORES = 2**17
_MOST_KEYS_AT_ONCE = 1024


def attend_pages(
    q: TileQueries, cache: KVCache, visits: Visits, tiling: Tiling, *, interpret: Interpret
) -> Partial:
    """A page's length and the head size are multiples of LANES. See `without_dead_pages`."""
    tiles, heads, queries, size = q.shape
    page_tokens = cache.shape[3]
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, -queries % _SUBLANES), (0, 0)))
    rows = padded.shape[2]
    head_bytes = tiling.pages * 2 * page_tokens * size * cache.dtype.itemsize
    most_heads = max(1, min(_MOST_BLOCK_BYTES // head_bytes, _MOST_QUERIES // rows))
    step_heads = max(count for count in range(1, most_heads + 1) if heads % count == 0)

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, step_heads, rows, width), lambda head, visit, tile, *_: (tile[visit], head, 0, 0)
        )

    def of_page(number: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, step_heads, 2, page_tokens, size),
            lambda head, visit, *lists: (lists[-1][visit * tiling.pages + number], head, 0, 0, 0),
        )

    def sums(width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tiles, heads, rows, width), jnp.float32)

    lists = (visits.tile, visits.first, visits.stop, visits.seen, visits.pages)
    kernel = pl.pallas_call(
        functools.partial(_visit, tiling=tiling, group=queries // tiling.tokens),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(lists),
            grid=(heads // step_heads, jnp.maximum(visits.bounds[-1], 1)),
            in_specs=[of_queries(size), *map(of_page, range(tiling.pages))],
            out_specs=[of_queries(size), of_queries(LANES), of_queries(LANES)],
        ),
        out_shape=[sums(size), sums(LANES), sums(LANES)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="paged_attention",
        interpret=interpret,
    )
    held = left_in_place(cache, interpret)
    weighted, peak, total = kernel(*lists, padded, *[held] * tiling.pages)
    found = Partial(weighted[:, :, :queries], peak[:, :, :queries, :1], total[:, :, :queries, :1])

    # The output of a tile that makes no visit is whatever the memory held.
    is_visiting = jnp.diff(visits.bounds) > 0
    keep = functools.partial(jnp.where, is_visiting[:, None, None, None])
    return jax.tree.map(keep, found, Partial.empty(q.shape))


def without_dead_pages(visits: Visits) -> Visits:
    """In place of a page that nobody sees, that of the visit before: it is not read again."""
    visit = jnp.arange(len(visits.pages))[:, None]
    latest = jax.lax.cummax(jnp.where(visits.pages > 0, visit, 0))
    # Scalar memory would pad each row of a table.
    return visits._replace(pages=jnp.take_along_axis(visits.pages, latest, 0).reshape(-1))


def _visit(*refs: Ref, tiling: Tiling, group: int) -> None:
    """Adds a block to its tile's sums, which stay in vector memory while its visits pass."""
    tiles, firsts, stops, seens, _pages, q, *pages, weighted, peak, total = refs
    heads, rows, size = q.shape
    page_tokens = pages[0].shape[2]
    visit = pl.program_id(1)
    first, stop, seen = firsts[visit], stops[visit], seens[visit]

    @pl.when((visit == 0) | (tiles[visit] != tiles[jnp.maximum(visit - 1, 0)]))
    def _() -> None:
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)
        peak[...] = jnp.full(peak.shape, EXCLUDED, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)

    def across(column: Array, width: int) -> Array:
        """`peak` and `total` hold a query's number in every lane."""
        return jnp.tile(column, (1, width // LANES))

    def add(some: list[Ref], start: int) -> None:
        shape = (rows, len(some) * page_tokens)
        token = jax.lax.div(jax.lax.broadcasted_iota(jnp.int32, shape, 0), group)
        key = start + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        mask = tiling.is_visible(key, tiling.seen_by(token, first, stop, seen))
        for head in range(heads):
            keys = jnp.concatenate([page[head, 0] for page in some])
            values = jnp.concatenate([page[head, 1] for page in some])
            scores = jax.lax.dot_general(
                q[head], keys, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
            )
            scores = jnp.where(mask, scores, EXCLUDED)
            higher = jnp.maximum(peak[head], scores.max(-1)[:, None])
            weights = jnp.where(mask, jnp.exp(scores - across(higher, shape[1])), 0)
            kept = jnp.exp(peak[head] - higher)
            added = jnp.dot(weights.astype(q.dtype), values, preferred_element_type=jnp.float32)
            weighted[head] = weighted[head] * across(kept, size) + added
            total[head] = total[head] * kept + weights.sum(-1)[:, None]
            peak[head] = higher

    reach = seen + stop - 1 - first if tiling.is_causal else seen
    at_once = max(1, min(_MOST_SCORES // rows, _MOST_KEYS_AT_ONCE) // page_tokens)
    for number in range(0, len(pages), at_once):
        start = number * page_tokens
        pl.when(start < reach)(functools.partial(add, pages[number : number + at_once], start))


def append_tokens(cache: KVCache, new: NewTokens, *, interpret: Interpret) -> KVCache:
    """Rewrites the tile that holds each token, and touches no other."""
    _, heads, _, _, size = cache.shape
    tile, place = jnp.divmod(new.offsets, _TOKENS_IN_A_TILE)
    of_token = pl.BlockSpec((None, heads, 2, 1, size), lambda token, *_: (token, 0, 0, 0, 0))
    of_cache = pl.BlockSpec(
        (None, heads, 2, _TOKENS_IN_A_TILE, size),
        lambda token, page, tile, _: (page[token], 0, 0, tile[token], 0),
    )
    placed = jax.ShapeDtypeStruct if interpret else pltpu.HBM
    kernel = pl.pallas_call(
        _store_token,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(len(new.pages),),
            in_specs=[of_token, of_cache],
            out_specs=of_cache,
        ),
        out_shape=placed(cache.shape, cache.dtype),
        input_output_aliases={4: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="cache_append",
        interpret=interpret,
    )
    entries = new.entries[:, :, :, None].astype(jnp.float32)
    return kernel(new.pages, tile, place, entries, left_in_place(cache, interpret))


def _store_token(_page: Ref, _tile: Ref, place: Ref, token: Ref, old: Ref, new: Ref) -> None:
    here = jax.lax.broadcasted_iota(jnp.int32, old.shape, 2) == place[pl.program_id(0)]
    new[...] = jnp.where(here, token[...], old[...].astype(jnp.float32)).astype(new.dtype)


def left_in_place(cache: Array, interpret: Interpret) -> Array:
    """Left to itself, XLA copies all of a cache that fits into vector memory, dead pages too."""
    return cache if interpret else pltpu.with_memory_space_constraint(cache, pltpu.HBM)
