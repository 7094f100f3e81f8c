"""The GPU's set: training."""

from jaxtyping import Array

from slicerl.kernels.cpu.blocked_attention import blocked_attention
from slicerl.kernels.cpu.chunked_head import chunked_logprobs
from slicerl.kernels.interface import Attend, Targets, TokenScores, ToLogits
from slicerl.kernels.xla.training import XlaTraining


class GpuTraining(XlaTraining):
    def packed_attention(self, visible_until: Array, longest: int) -> Attend:
        return blocked_attention(visible_until, longest)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        chunk = self.shapes.tokens_with_logits(targets.ids.shape[1])
        return chunked_logprobs(targets, weight, to_logits, with_entropy, chunk, self.mesh)
