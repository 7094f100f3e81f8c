"""The plain set: sampling."""

import haliax as hax
import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.interface import (
    CacheQueries,
    SamplingKernels,
    ToLogits,
)
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla.cache import attend_masked, scatter
from slicerl.kernels.xla.product import product


class XlaSampling(SamplingKernels):
    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        return to_logits(product(hidden, weight), jnp.arange(len(weight)))

    def prefill_attention(self, q: CacheQueries, own: KVCache, mask: Array) -> Partial:
        return attend_masked(q, own, mask)

    def cached_attention(
        self, q: CacheQueries, cache: KVCache, lengths: Array, *, block: int, tile_rows: int
    ) -> Partial:
        token = jnp.arange(cache.keys.shape[2])
        return attend_masked(q, cache, token < lengths[:, None, None, None])

    def write(self, cache: KVCache, row: Array, new: NewTokens) -> KVCache:
        return scatter(cache, row[None], new)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return scatter(cache, jnp.arange(len(cache.keys)), new)
