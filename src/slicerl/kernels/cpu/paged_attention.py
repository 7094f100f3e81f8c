"""Attention to the cache as a loop whose turns each make several visits.

Peaks are rounded up to whole powers of two, so that rescaling a sum is exact. A token's bits then
do not depend on how its visits fall into turns, which its neighbours decide.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from slicerl.kernels.attention_metadata import TileQueries, Tiling, Visits
from slicerl.kernels.interface import KVCache
from slicerl.kernels.softmax import EXCLUDED, Partial

_MOST_VISITS_IN_A_TURN = 16
_TOKENS_IN_A_TURN = 32
_LN_2 = math.log(2)

# A check of an index would be an operation of its own, in every turn.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Turns(NamedTuple):
    """One visit is too little work for an operation, so a turn makes several."""

    tile: Int[Array, "turn visit"]
    pages: Int[Array, "turn visit page"]
    seen: Int[Array, "turn visit token"]
    live: Int[Array, ""]


def take_turns(visits: Visits, tiling: Tiling) -> Turns:
    size = min(_MOST_VISITS_IN_A_TURN, max(2, _TOKENS_IN_A_TURN // tiling.tokens))

    def in_turns(array: Array) -> Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    who = (in_turns(array)[..., None] for array in (visits.first, visits.stop, visits.seen))
    return Turns(
        tile=in_turns(visits.tile),
        pages=in_turns(visits.pages),
        seen=tiling.seen_by(jnp.arange(tiling.tokens), *who),
        live=-(-visits.bounds[-1] // size),
    )


def attend_tiles(q: TileQueries, cache: KVCache, turns: Turns, tiling: Tiling) -> Partial:
    _, heads, queries, size = q.shape
    _, visits, tokens = turns.seen.shape
    matrices = cache.reshape(-1, cache.shape[3] * size)

    def blocks(index: Int[Array, "visit kv_head page"]) -> Array:
        """A gather of flat rows is three times as fast as one into the shape that is wanted."""
        rows = jax.lax.optimization_barrier(_take(matrices, index.reshape(-1)))
        return rows.reshape(visits, heads, -1, size)

    def take_turn(turn: Array, before: Partial) -> Partial:
        """Here a peak is an exponent of two."""
        tile = _at(turns.tile, turn)
        of_keys = 2 * (_at(turns.pages, turn)[:, None] * heads + jnp.arange(heads)[:, None])
        keys = blocks(of_keys)
        seen = jnp.repeat(_at(turns.seen, turn), queries // tokens, 1)
        mask = tiling.is_visible(jnp.arange(keys.shape[2]), seen[:, None, :, None])

        scores = jnp.where(mask, _product("rhqd,rhtd->rhqt", _take(q, tile), keys), -jnp.inf)
        own_peak = jnp.maximum(jnp.ceil(scores.max(-1, keepdims=True) / _LN_2), EXCLUDED)
        weights = jnp.exp(scores - own_peak * _LN_2)
        mixed = _product("rhqt,rhtd->rhqd", weights.astype(q.dtype), blocks(of_keys + 1))

        peak = before.peak.at[tile].max(own_peak, **_UNCHECKED)
        kept = _two_to_the(before.peak - peak)
        share = _two_to_the(own_peak - _take(peak, tile))

        def added(sums: Array, more: Array) -> Array:
            return (sums * kept).at[tile].add(more * share, **_UNCHECKED)

        total = added(before.total, weights.sum(-1, keepdims=True))
        return Partial(added(before.weighted, mixed), peak, total)

    sums = jax.lax.fori_loop(0, turns.live, take_turn, Partial.empty(q.shape))
    return sums._replace(peak=sums.peak * _LN_2)


def _two_to_the(exponent: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Of whole numbers up to 0. It is exact, which XLA's `exp2` is not."""
    biased = jnp.maximum(exponent + 127, 0).astype(jnp.int32)
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)


def _product(axes: str, a: Array, b: Array) -> Array:
    return jnp.einsum(axes, a, b, preferred_element_type=jnp.float32)


def _at(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(**_UNCHECKED)
