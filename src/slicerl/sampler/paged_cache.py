"""How the sampler's attention layers write to their paged KV cache, and attend to it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.interface import AttentionMetadata, Kernels, Keys, Queries, Sinks
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import DTYPES
from slicerl.model.spec import AttentionSpec
from slicerl.sampler.chips import CACHE_LAYOUT, TOKEN_LAYOUT, drop_rank_axis, per_chip
from slicerl.sampler.inputs import DecodeState, PrefillBatch
from slicerl.sampler.sizes import SamplerSizes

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
        if sizes.quantize_cache:
            dtype = DTYPES[sizes.quantize_cache]
        shape = sizes.dp_ranks * (1 + pages), sizes.kv_heads, sizes.page_tokens, sizes.head_size
        return KVCache.empty(shape, dtype, self.kernels.shapes.min_head_size)

    def for_decode(self, state: DecodeState[Array]) -> _Attend:
        return self._attend(self._metadata(self._decode_contexts, state))

    def for_prefill(self, batch: PrefillBatch[Array]) -> _Attend:
        return self._attend(self._metadata(self._prefill_contexts, batch))

    def _decode_contexts(self, state: DecodeState[Array], window: int | None) -> Contexts:
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        size = self.sizes.page_tokens
        return Contexts(
            pages=state.pages,
            sequence=jnp.arange(len(lengths)),
            lengths=lengths,
            page_tokens=size,
            group=self.sizes.group,
            window=window,
            shared_pages=state.shared_pages,
            max_shared_pages=self.sizes.prompt_tokens // size,
        )

    def _prefill_contexts(self, batch: PrefillBatch[Array], window: int | None) -> Contexts:
        size, group = self.sizes.page_tokens, self.sizes.group
        return Contexts(batch.pages, batch.sequence, batch.lengths, size, group, window)

    def _metadata(
        self, contexts_of: Callable[..., Contexts], inputs: PyTree
    ) -> dict[bool, AttentionMetadata]:
        """Returns the metadata of the sliding-window layers (True) and of the others (False)."""

        def on_chip(inputs: PyTree) -> dict[bool, AttentionMetadata]:
            inputs = drop_rank_axis(inputs)
            contexts = {False: contexts_of(inputs, None)}
            if window := self.sizes.window:
                contexts[True] = contexts_of(inputs._replace(pages=inputs.window_pages), window)
            metadata = {kind: self.kernels.attention_metadata(contexts[kind]) for kind in contexts}
            return jax.tree.map(lambda array: array[None], metadata)

        return per_chip(on_chip, self.kernels.mesh, P(ROWS), P(ROWS))(inputs)

    def _attend(self, metadata: dict[bool, AttentionMetadata]) -> _Attend:
        def on_chip(
            cache: KVCache, new: NewTokens, sinks: Sinks | None, metadata: AttentionMetadata
        ) -> tuple[Array, KVCache]:
            new, metadata = drop_rank_axis((new, metadata))
            attended, cache = self.kernels.paged_attention(new, cache, metadata, sinks)
            return attended[None], cache

        in_specs = (CACHE_LAYOUT, TOKEN_LAYOUT, P(MODEL), P(ROWS))
        attend = per_chip(on_chip, self.kernels.mesh, in_specs, (TOKEN_LAYOUT, CACHE_LAYOUT))
        return lambda cache, spec, q, k, v, sinks: attend(
            cache, NewTokens(q, k, v), sinks, metadata[self.sizes.slides(spec)]
        )
