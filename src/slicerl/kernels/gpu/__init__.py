"""The GPU's set. On any other platform its Pallas kernels run in the interpreter."""

import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.attention_metadata import TileQueries, Tour, VisitingSampling
from slicerl.kernels.gpu.flash import flash_attention
from slicerl.kernels.gpu.gmm import triton_product
from slicerl.kernels.gpu.head import chunked_logprobs
from slicerl.kernels.gpu.paged_attention import attend_pages
from slicerl.kernels.interface import (
    Attend,
    Kernels,
    KVCache,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla import XlaTraining

# Part: The GPU's set: training.


class GpuTraining(XlaTraining):
    def packed_attention(
        self, visible_until: Array, longest: int, window: Window | None = None
    ) -> Attend:
        return self.part_attention(visible_until, jnp.indices(visible_until.shape)[1], window)

    def part_attention(
        self, visible_until: Array, places: Array, window: Window | None = None
    ) -> Attend:
        return flash_attention(visible_until, places, window, self.mesh, interpret=self.interpret)

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        return triton_product(x, weight, sizes, interpret=self.interpret)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        chunk = self.shapes.tokens_with_logits(targets.ids.shape[1])
        return chunked_logprobs(targets, weight, to_logits, with_entropy, chunk, self.mesh)


# Part: The GPU's set: sampling.


class GpuSampling(VisitingSampling):
    def visit(self, q: TileQueries, cache: KVCache, tour: Tour) -> Partial:
        return attend_pages(q, cache, tour.visits, tour.tiling, interpret=self.interpret)


class GpuKernels(GpuTraining, GpuSampling, Kernels):
    name = "gpu"
