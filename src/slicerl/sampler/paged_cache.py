"""How the sampler's attention layers write to their paged KV cache, and attend to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class _Kind(NamedTuple):
    """All that a layer's attention metadata depends on. 0 stands for no window."""

    window: int
    group: int


@dataclass(frozen=True)
class PagedAttention:
    """Makes the function by which a layer stores new tokens in its cache and attends to that.

    The attention metadata is computed once for a step, and all layers of a kind share it.
    """

    sizes: SamplerSizes
    kernels: Kernels
    layers: Sequence[AttentionSpec]

    def empty_cache(self, mixer: AttentionSpec, dtype: np.dtype) -> KVCache:
        """Returns a layer's pool. Each rank has an extra page 0, to which idle slots write."""
        sizes = self.sizes
        pages = sizes.window_pages if sizes.slides(mixer) else sizes.pages
        if sizes.quantize_cache:
            dtype = DTYPES[sizes.quantize_cache]
        heads = sizes.heads(mixer)
        shape = sizes.dp_ranks * (1 + pages), heads.kv_heads, sizes.page_tokens, heads.head_size
        return KVCache.empty(shape, dtype, sizes.shapes.min_head_size, heads.is_latent)

    def for_decode(self, state: DecodeState[Array]) -> _Attend:
        return self._attend(self._metadata(self._decode_contexts, state))

    def for_prefill(self, batch: PrefillBatch[Array]) -> _Attend:
        return self._attend(self._metadata(self._prefill_contexts, batch))

    def _decode_contexts(self, state: DecodeState[Array], kind: _Kind) -> Contexts:
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        size = self.sizes.page_tokens
        return Contexts(
            pages=state.pages,
            sequence=jnp.arange(len(lengths)),
            lengths=lengths,
            page_tokens=size,
            group=kind.group,
            window=kind.window or None,
            shared_pages=state.shared_pages,
            max_shared_pages=self.sizes.prompt_tokens // size,
        )

    def _prefill_contexts(self, batch: PrefillBatch[Array], kind: _Kind) -> Contexts:
        size, window = self.sizes.page_tokens, kind.window or None
        return Contexts(batch.pages, batch.sequence, batch.lengths, size, kind.group, window)

    def _kind(self, layer: AttentionSpec) -> _Kind:
        window = self.sizes.window if self.sizes.slides(layer) else None
        return _Kind(window or 0, self.sizes.heads(layer).group)

    def _metadata(
        self, contexts_of: Callable[..., Contexts], inputs: PyTree
    ) -> dict[_Kind, AttentionMetadata]:
        def on_chip(inputs: PyTree) -> dict[_Kind, AttentionMetadata]:
            inputs = drop_rank_axis(inputs)
            metadata = {}
            for kind in sorted(set(map(self._kind, self.layers))):
                own = inputs._replace(pages=inputs.window_pages) if kind.window else inputs
                metadata[kind] = self.kernels.attention_metadata(contexts_of(own, kind))
            return jax.tree.map(lambda array: array[None], metadata)

        return per_chip(on_chip, self.kernels.mesh, P(ROWS), P(ROWS))(inputs)

    def _attend(self, metadata: dict[_Kind, AttentionMetadata]) -> _Attend:
        def on_chip(
            cache: KVCache, new: NewTokens, sinks: Sinks | None, metadata: AttentionMetadata
        ) -> tuple[Array, KVCache]:
            new, metadata = drop_rank_axis((new, metadata))
            value_dim = new.v.shape[-1]
            if new.latent_start:
                new = new.padded_latents(self.sizes.shapes.head_size)
            attended, cache = self.kernels.paged_attention(new, cache, metadata, sinks)
            return attended[None, ..., :value_dim], cache

        in_specs = (CACHE_LAYOUT, TOKEN_LAYOUT, P(MODEL), P(ROWS))
        attend = per_chip(on_chip, self.kernels.mesh, in_specs, (TOKEN_LAYOUT, CACHE_LAYOUT))
        return lambda cache, spec, q, k, v, sinks: attend(
            cache, NewTokens(q, k, v), sinks, metadata[self._kind(spec)]
        )
