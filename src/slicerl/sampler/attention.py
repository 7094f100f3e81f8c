"""Storing tokens in the paged cache and attending to it, on each chip by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import Kernels, Keys, Queries
from slicerl.kernels.interface.sampling import Reads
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


class _Access(NamedTuple):
    """Where each token is stored, and what it attends to. It is the same in every layer."""

    pages: Int[Array, " token"]
    offsets: Int[Array, " token"]
    reads: Reads


type AttendAndStore = Callable[[KVCache, Queries, Keys, Keys], tuple[Queries, KVCache]]


@dataclass(frozen=True)
class CacheAttention:
    """Each chip has its own rank and heads: page numbers are local, and no cache moves."""

    sizes: SamplerSizes
    kernels: Kernels

    def decoding(self, state: DecodeState[Array]) -> AttendAndStore:
        return self._attending(self.kernels.append, self._on_each_rank(self._of_decoding, state))

    def prefilling(self, batch: PrefillBatch[Array]) -> AttendAndStore:
        return self._attending(self.kernels.write, self._on_each_rank(self._of_prefill, batch))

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

    def _of_decoding(self, state: DecodeState[Array]) -> _Access:
        page_tokens = self.sizes.page_tokens
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        contexts = Contexts(state.pages, jnp.arange(len(lengths)), lengths)
        most_shared = self.sizes.prompt_tokens // page_tokens
        reads = self.kernels.decode_reads(contexts, page_tokens, state.shared_pages, most_shared)
        return self._access(contexts, reads)

    def _of_prefill(self, batch: PrefillBatch[Array]) -> _Access:
        contexts = Contexts(batch.pages, batch.sequence, batch.lengths)
        return self._access(contexts, self.kernels.prefill_reads(contexts, self.sizes.page_tokens))

    def _access(self, contexts: Contexts, reads: Reads) -> _Access:
        number, offsets = jnp.divmod(jnp.maximum(contexts.lengths - 1, 0), self.sizes.page_tokens)
        pages = jnp.where(contexts.lengths > 0, contexts.pages[contexts.sequence, number], 0)
        return _Access(pages, offsets, reads)

    def _on_each_rank(self, function: Callable[..., _Access], inputs: PyTree) -> _Access:
        def local(inputs: PyTree) -> _Access:
            return jax.tree.map(lambda array: array[None], function(_of_this_rank(inputs)))

        return jax.shard_map(
            local, mesh=self.kernels.mesh, in_specs=P(ROWS), out_specs=P(ROWS), check_vma=False
        )(inputs)

    def _attending(
        self, store: Callable[[KVCache, NewTokens], KVCache], access: _Access
    ) -> AttendAndStore:
        def widened(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def local(cache: KVCache, new: _Projected, access: _Access) -> tuple[Array, KVCache]:
            access = _of_this_rank(access)
            q, k, v = map(widened, _of_this_rank(new))
            cache = store(cache, NewTokens(jnp.stack([k, v], 2), access.pages, access.offsets))
            mixed = self.kernels.cached_attention(q, cache, access.reads)
            return mixed[None, ..., : new.q.shape[-1]], cache

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(CACHE_LAYOUT, _HEADS, P(ROWS)),
            out_specs=(_HEADS, CACHE_LAYOUT),
            check_vma=False,
        )
        return lambda cache, q, k, v: mapped(cache, _Projected(q, k, v), access)


def _of_this_rank(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], tree)
