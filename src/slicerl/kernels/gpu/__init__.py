"""The GPU's set: attention and the head in blocks, as on a CPU, with XLA's own products."""

from typing import ClassVar

from jaxtyping import Array

from slicerl.kernels.cpu.blocked_attention import blocked_attention
from slicerl.kernels.cpu.chunked_head import chunked_logprobs
from slicerl.kernels.cpu.tiles import attend_tiles
from slicerl.kernels.interface import Attend, CacheQueries, Targets, TokenScores, ToLogits
from slicerl.kernels.kv_cache import KVCache
from slicerl.kernels.shapes import SHAPES, Shapes
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla import XlaKernels


class GpuKernels(XlaKernels):
    shapes: ClassVar[Shapes] = SHAPES["gpu"]

    def packed_attention(self, visible_until: Array, longest: int) -> Attend:
        return blocked_attention(visible_until, longest)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        chunk = self.shapes.tokens_with_logits(targets.ids.shape[1])
        return chunked_logprobs(targets, weight, to_logits, with_entropy, chunk, self.mesh)

    def cached_attention(
        self, q: CacheQueries, cache: KVCache, lengths: Array, *, block: int, tile_rows: int
    ) -> Partial:
        return attend_tiles(q, cache, lengths, block=block, tile_rows=tile_rows)
