"""Flash attention to the paged cache, as a Pallas kernel for Triton.

JAX's own paged kernel for GPUs is deprecated, and takes only one token of each sequence.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array

from slicerl.kernels.attention_metadata import TileQueries, Tiling, Visits
from slicerl.kernels.interface import KVCache
from slicerl.kernels.softmax import EXCLUDED, Partial

_FEWEST_ROWS = 16
"""Of a product in Triton."""


def attend_pages(
    q: TileQueries, cache: KVCache, visits: Visits, tiling: Tiling, *, interpret: bool
) -> Partial:
    """A page's length and the head size are powers of two."""
    tiles, heads, queries, size = q.shape
    rows = max(_FEWEST_ROWS, pl.next_power_of_2(queries))
    padded = jnp.pad(q, ((0, 0), (0, 0), (0, rows - queries), (0, 0)))
    # Decoding has too few tiles to fill a GPU, so a block's pages go to a program each.
    splits = 1 if tiling.is_causal else tiling.pages
    lists = (visits.bounds, visits.first, visits.stop, visits.seen, visits.pages)

    def of_sums(*shape: int) -> pl.BlockSpec:
        zeros = (0,) * len(shape)
        return pl.BlockSpec((None, None, None, *shape), lambda *program: (*program, *zeros))

    def sums(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tiles, heads, splits, *shape), jnp.float32)

    of_queries = pl.BlockSpec((None, None, rows, size), lambda tile, head, _: (tile, head, 0, 0))
    kernel = pl.pallas_call(
        functools.partial(_visit_all, tiling=tiling, group=queries // tiling.tokens, splits=splits),
        grid=(tiles, heads, splits),
        in_specs=[of_queries, *[pl.no_block_spec] * (1 + len(lists))],
        out_specs=[of_sums(rows, size), of_sums(rows), of_sums(rows)],
        out_shape=[sums(rows, size), sums(rows), sums(rows)],
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=2),
        name="paged_attention",
        interpret=interpret,
    )
    weighted, peak, total = (array[:, :, :, :queries] for array in kernel(padded, cache, *lists))
    parts = [
        Partial(weighted[:, :, split], peak[:, :, split, :, None], total[:, :, split, :, None])
        for split in range(splits)
    ]
    return functools.reduce(Partial.merge, parts)


def _visit_all(*refs: Ref, tiling: Tiling, group: int, splits: int) -> None:
    """All the visits of one tile and head, a page at a time."""
    q_ref, cache, bounds, firsts, stops, seens, pages, *outputs = refs
    tile, head, split = map(pl.program_id, range(3))
    q = q_ref[...]
    page_tokens = cache.shape[3]
    token = jax.lax.div(jnp.arange(len(q)), group)[:, None]
    turns = tiling.pages // splits

    def add(turn: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weighted, peak, total = sums
        visit = jax.lax.div(turn, turns)
        number = jax.lax.rem(turn, turns) * splits + split
        page = pages[visit, number]
        key = number * page_tokens + jnp.arange(page_tokens)[None]
        seen = tiling.seen_by(token, firsts[visit], stops[visit], seens[visit])
        mask = tiling.is_visible(key, seen)
        scores = jnp.where(mask, plgpu.dot(q, cache[page, head, 0], trans_b=True), EXCLUDED)
        higher = jnp.maximum(peak, scores.max(-1))
        weights = jnp.where(mask, jnp.exp(scores - higher[:, None]), 0)
        kept = jnp.exp(peak - higher)
        added = plgpu.dot(weights.astype(q.dtype), cache[page, head, 1])
        return weighted * kept[:, None] + added, higher, total * kept + weights.sum(-1)

    nothing = jnp.zeros(q.shape), jnp.full(len(q), EXCLUDED, jnp.float32), jnp.zeros(len(q))
    span = bounds[tile] * turns, bounds[tile + 1] * turns
    for output, result in zip(outputs, jax.lax.fori_loop(*span, add, nothing), strict=True):
        output[...] = result
