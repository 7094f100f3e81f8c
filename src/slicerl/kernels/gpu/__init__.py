"""The `gpu` set: Pallas kernels for Triton. On any other platform they run in the interpreter."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from slicerl.kernels.accumulation import Weight
from slicerl.kernels.attention_metadata import (
    PagedKernels,
    PartialSoftmax,
    TileQueries,
    Tiling,
    WorkItems,
)
from slicerl.kernels.gpu.flash import flash_attention
from slicerl.kernels.gpu.gmm import TritonGmm
from slicerl.kernels.gpu.paged_attention import attend_items
from slicerl.kernels.head import chunked_logprobs
from slicerl.kernels.interface import Attend, KVCache, Targets, TokenScores, ToLogits, Window
from slicerl.kernels.keep import Keep


class GpuKernels(PagedKernels):
    """The set for NVIDIA GPUs. `Kernels` says what each method computes."""

    name = "gpu"

    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        return self.part_attention(visible_until, jnp.indices(visible_until.shape)[1], window)

    def part_attention(
        self,
        visible_until: Int[Array, "row token"],
        query_indices: Int[Array, "row query"],
        window: Window | None = None,
    ) -> Attend:
        return flash_attention(
            visible_until, query_indices, window, self.mesh, interpret=self.interpret
        )

    @property
    def gmm(self) -> TritonGmm:
        return TritonGmm(self.shapes.max_expert_block, self.interpret)

    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        chunk_tokens = self.shapes.tokens_with_logits(targets.ids.shape[1])
        keep_logits = self.keep >= Keep.LOGITS
        return chunked_logprobs(
            targets, weight, to_logits, with_entropy, keep_logits, chunk_tokens, self.mesh
        )

    def attend_items(
        self, q: TileQueries, cache: KVCache, items: WorkItems, tiling: Tiling
    ) -> PartialSoftmax:
        return attend_items(q, cache, items, tiling, interpret=self.interpret)
