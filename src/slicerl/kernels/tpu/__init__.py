"""The TPU's set. On any other platform its Pallas kernels run in the interpreter."""

import math
from typing import ClassVar

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import Attend, CacheQueries, Targets, TokenScores, ToLogits
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.shapes import SHAPES, Shapes
from slicerl.kernels.softmax import Partial
from slicerl.kernels.tpu.cache import append_tokens, attend_live
from slicerl.kernels.tpu.sliced_head import sliced_logprobs
from slicerl.kernels.tpu.splash import splash_attention
from slicerl.kernels.xla import XlaKernels


class TpuKernels(XlaKernels):
    shapes: ClassVar[Shapes] = SHAPES["tpu"]

    @property
    def interpret(self) -> bool:
        return self.platform != "tpu"

    def packed_attention(self, visible_until: Array, longest: int) -> Attend:
        return splash_attention(visible_until, self.mesh, interpret=self.interpret)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        length = targets.ids.shape[1]
        slices = math.ceil(length / self.shapes.tokens_with_logits(length))
        return sliced_logprobs(targets, weight, to_logits, slices, self.mesh)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        """Each chip computes a part of the vocabulary, and trades it for all of some slots'."""
        logits = super().decoding_logits(hidden, weight, to_logits)
        for layout in P(ROWS, MODEL), P((*ROWS, MODEL)):
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(self.mesh, layout))
        return logits

    def cached_attention(
        self, q: CacheQueries, cache: KVCache, lengths: Array, *, block: int, tile_rows: int
    ) -> Partial:
        return attend_live(q, cache, lengths, block=block, interpret=self.interpret)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return append_tokens(cache, new, interpret=self.interpret)
