"""The two kernels of decoding that are in C++. Use them only if `is_loaded()`.

XLA cannot read a page or an expert where it lies, and has to copy it first. Nor can it fetch the
next weights while it multiplies these.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.cpu.native.library import is_loaded
from slicerl.kernels.interface import ChipQueries, Contexts, KVCache, Sinks
from slicerl.kernels.softmax import EXCLUDED

__all__ = ["grouped_product", "is_loaded", "paged_attention", "product"]


def grouped_product(
    x: Float[Array, "token inner"],
    weight: Float[Array, "group out inner"],
    sizes: Int[Array, " group"],
) -> Float32[Array, "token out"]:
    """Each group has so many of the tokens, in order. Those after the last get any values."""
    edges = jnp.minimum(jnp.cumulative_sum(sizes, include_initial=True), len(x))
    return _call("grouped_product", (len(x), weight.shape[1]), x, weight, edges)


def product(
    x: Float[Array, "token inner"], weight: Float[Array, "out inner"]
) -> Float32[Array, "token out"]:
    return _call("grouped_product", (len(x), len(weight)), x, weight[None], jnp.array([0, len(x)]))


def paged_attention(
    q: ChipQueries, cache: KVCache, contexts: Contexts, window: int | None, sinks: Sinks | None
) -> Float32[Array, "token kv_head group size"]:
    # C++ checks no index.
    sequences, most_pages = contexts.pages.shape
    pages = jnp.clip(contexts.pages, 0, len(cache) - 1)
    sequence = jnp.clip(contexts.sequence, 0, sequences - 1)
    stops = jnp.clip(contexts.lengths, 0, most_pages * cache.shape[3])
    starts = jnp.maximum(stops - window, 0) if window else jnp.zeros_like(stops)
    sinks = jnp.full(q.shape[1:3], EXCLUDED) if sinks is None else jnp.asarray(sinks)
    arrays = cache, pages, sequence, starts, stops, sinks.astype(jnp.float32)
    return _call("paged_attention", q.shape, q, *arrays)


def _call(name: str, shape: tuple[int, ...], x: Array, *others: Array) -> Array:
    call = jax.ffi.ffi_call(f"slicerl_{name}", jax.ShapeDtypeStruct(shape, jnp.float32))
    return call(x.astype(jnp.float32), *others)
