"""Storing tokens in the paged cache and attending to it, on each chip by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import Kernels, Keys, Queries
from slicerl.kernels.kv_cache import Contexts, KVCache, NewTokens
from slicerl.sampler.inputs import Copies, DecodeState, PrefillBatch
from slicerl.sampler.sizes import SamplerSizes

CACHE_LAYOUT = P(ROWS, MODEL)
_HEADS = P(ROWS, None, MODEL)


class _Projected(NamedTuple):
    """One chip's tokens."""

    q: Float[Array, "token kv_head group size"]
    k: Float[Array, "token kv_head size"]
    v: Float[Array, "token kv_head size"]


type AttendAndStore = Callable[[KVCache, Queries, Keys, Keys], tuple[Queries, KVCache]]


@dataclass(frozen=True)
class CacheAttention:
    """Each chip has its own rank and heads: page numbers are local, and no cache moves."""

    sizes: SamplerSizes
    kernels: Kernels

    def decoding(self, state: DecodeState[Array]) -> AttendAndStore:
        return self._on_each_chip(self._decode, state)

    def prefilling(self, batch: PrefillBatch[Array]) -> AttendAndStore:
        return self._on_each_chip(self._prefill, batch)

    def copy_pages(self, caches: list[KVCache], copies: Copies[Array]) -> list[KVCache]:
        """One after another, since a copy's target can be an earlier one's source."""

        def local(caches: list[KVCache], copies: Copies[Array]) -> list[KVCache]:
            def copy(number: Array, caches: list[KVCache]) -> list[KVCache]:
                source, target = copies.pairs[0, number]
                return [
                    jax.lax.dynamic_update_index_in_dim(cache, cache[source], target, 0)
                    for cache in caches
                ]

            return jax.lax.fori_loop(0, copies.live[0], copy, caches)

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(CACHE_LAYOUT, P(ROWS)),
            out_specs=CACHE_LAYOUT,
            check_vma=False,
        )
        return mapped(caches, copies)

    def _on_each_chip(
        self, attend: Callable[..., tuple[Array, KVCache]], inputs: PyTree
    ) -> AttendAndStore:
        def widened(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def local(cache: KVCache, new: _Projected, inputs: PyTree) -> tuple[Array, KVCache]:
            new, inputs = jax.tree.map(lambda array: array[0], (new, inputs))
            mixed, cache = attend(cache, jax.tree.map(widened, new), inputs)
            return mixed[None, ..., : new.q.shape[-1]], cache

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(CACHE_LAYOUT, _HEADS, P(ROWS)),
            out_specs=(_HEADS, CACHE_LAYOUT),
            check_vma=False,
        )
        return lambda cache, q, k, v: mapped(cache, _Projected(q, k, v), inputs)

    def _decode(
        self, cache: KVCache, new: _Projected, state: DecodeState[Array]
    ) -> tuple[Array, KVCache]:
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        contexts = Contexts(state.pages, jnp.arange(len(lengths)), lengths)
        cache = self.kernels.append(cache, self._placed(new, contexts))
        most_shared = self.sizes.prompt_tokens // self.sizes.page_tokens
        mixed = self.kernels.decode_attention(
            new.q, cache, contexts, state.shared_pages, most_shared
        )
        return mixed, cache

    def _prefill(
        self, cache: KVCache, new: _Projected, batch: PrefillBatch[Array]
    ) -> tuple[Array, KVCache]:
        contexts = Contexts(batch.pages, batch.sequence, batch.lengths)
        cache = self.kernels.write(cache, self._placed(new, contexts))
        return self.kernels.prefill_attention(new.q, cache, contexts), cache

    def _placed(self, new: _Projected, contexts: Contexts) -> NewTokens:
        number, offsets = jnp.divmod(jnp.maximum(contexts.lengths - 1, 0), self.sizes.page_tokens)
        pages = jnp.where(contexts.lengths > 0, contexts.pages[contexts.sequence, number], 0)
        return NewTokens(jnp.stack([new.k, new.v], 2), pages, offsets)
