"""How the sampler's attention layers write to their paged KV cache, and attend to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import (
    AttentionMetadata,
    Contexts,
    Kernels,
    Keys,
    KVCache,
    NewTokens,
    Queries,
    Sinks,
)
from slicerl.model.spec import AttentionSpec
from slicerl.sampler.chips import CACHE_LAYOUT, TOKEN_LAYOUT, drop_rank_axis, per_chip
from slicerl.sampler.inputs import DecodeState, PrefillBatch
from slicerl.sampler.sizes import SamplerSizes


class _QKV(NamedTuple):
    q: Float[Array, "token kv_head group size"]
    k: Float[Array, "token kv_head size"]
    v: Float[Array, "token kv_head size"]


class _CacheAccess(NamedTuple):
    """Where each token's key and value are stored, and which pages the token attends to."""

    pages: Int[Array, " token"]
    offsets: Int[Array, " token"]
    reads: AttentionMetadata


type _Attend = Callable[
    [KVCache, AttentionSpec, Queries, Keys, Keys, Sinks | None], tuple[Queries, KVCache]
]


@dataclass(frozen=True)
class PagedAttention:
    """Makes the function by which a layer stores new tokens in its cache and attends to that.

    The attention metadata is computed once for a step, and all layers of a kind share it.
    """

    sizes: SamplerSizes
    kernels: Kernels

    def empty_cache(self, mixer: AttentionSpec, dtype: np.dtype) -> KVCache:
        """Returns a layer's pool. Each rank has an extra page 0, to which idle slots write."""
        sizes = self.sizes
        pages = sizes.window_pages if sizes.slides(mixer) else sizes.pages
        leading = (sizes.dp_ranks * (1 + pages), sizes.kv_heads)
        return jnp.zeros((*leading, 2, sizes.page_tokens, sizes.head_size), dtype)

    def for_decode(self, state: DecodeState[Array]) -> _Attend:
        return self._attend(self.kernels.append, self._accesses(self._decode_access, state))

    def for_prefill(self, batch: PrefillBatch[Array]) -> _Attend:
        return self._attend(self.kernels.write, self._accesses(self._prefill_access, batch))

    def _decode_access(self, state: DecodeState[Array], window: int | None) -> _CacheAccess:
        size = self.sizes.page_tokens
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        contexts = Contexts(state.pages, jnp.arange(len(lengths)), lengths)
        most_shared = self.sizes.prompt_tokens // size
        reads = self.kernels.decode_metadata(
            contexts, size, state.shared_pages, most_shared, window
        )
        return self._access(contexts, reads)

    def _prefill_access(self, batch: PrefillBatch[Array], window: int | None) -> _CacheAccess:
        contexts = Contexts(batch.pages, batch.sequence, batch.lengths)
        reads = self.kernels.prefill_metadata(contexts, self.sizes.page_tokens, window)
        return self._access(contexts, reads)

    def _access(self, contexts: Contexts, reads: AttentionMetadata) -> _CacheAccess:
        number, offsets = jnp.divmod(jnp.maximum(contexts.lengths - 1, 0), self.sizes.page_tokens)
        pages = jnp.where(contexts.lengths > 0, contexts.pages[contexts.sequence, number], 0)
        return _CacheAccess(pages, offsets, reads)

    def _accesses(
        self, access_of: Callable[..., _CacheAccess], inputs: PyTree
    ) -> dict[bool, _CacheAccess]:
        """Returns the access of the sliding-window layers (True) and of the others (False)."""

        def on_chip(inputs: PyTree) -> dict[bool, _CacheAccess]:
            inputs = drop_rank_axis(inputs)
            accesses = {False: access_of(inputs, None)}
            if window := self.sizes.window:
                accesses[True] = access_of(inputs._replace(pages=inputs.window_pages), window)
            return jax.tree.map(lambda array: array[None], accesses)

        return per_chip(on_chip, self.kernels.mesh, P(ROWS), P(ROWS))(inputs)

    def _attend(
        self, store: Callable[[KVCache, NewTokens], KVCache], accesses: dict[bool, _CacheAccess]
    ) -> _Attend:
        def pad_heads(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def on_chip(
            cache: KVCache, new: _QKV, sinks: Sinks | None, access: _CacheAccess
        ) -> tuple[Array, KVCache]:
            access = drop_rank_axis(access)
            q, k, v = map(pad_heads, drop_rank_axis(new))
            cache = store(cache, NewTokens(jnp.stack([k, v], 2), access.pages, access.offsets))
            attended = self.kernels.paged_attention(q, cache, access.reads, sinks)
            return attended[None, ..., : new.q.shape[-1]], cache

        in_specs = (CACHE_LAYOUT, TOKEN_LAYOUT, P(MODEL), P(ROWS))
        attend = per_chip(on_chip, self.kernels.mesh, in_specs, (TOKEN_LAYOUT, CACHE_LAYOUT))
        return lambda cache, spec, q, k, v, sinks: attend(
            cache, _QKV(q, k, v), sinks, accesses[self.sizes.slides(spec)]
        )
