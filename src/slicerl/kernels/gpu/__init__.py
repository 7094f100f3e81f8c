"""The `gpu` set: Pallas kernels for Triton. On any other platform they run in the interpreter."""

import haliax as hax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.jax_compat import widen_triton_offsets
from slicerl.kernels.accumulation import Weight
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.gpu import paged_attention
from slicerl.kernels.gpu.delta_decoding import decode_in_place
from slicerl.kernels.gpu.delta_launcher import TritonLauncher, triton_launcher
from slicerl.kernels.gpu.flash import flash_attention
from slicerl.kernels.gpu.gmm import TritonGmm
from slicerl.kernels.gpu.head import chunked_logprobs
from slicerl.kernels.gpu.quantized import QuantizedMatmuls
from slicerl.kernels.interface import (
    Attend,
    AttentionMetadata,
    ChipQueries,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    Sinks,
    StateIndices,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.keep import Keep
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import Matrix, Quantized, QuantizedLinear
from slicerl.kernels.xla import XlaKernels

widen_triton_offsets()


class GpuKernels(XlaKernels):
    """The set for NVIDIA GPUs. `Kernels` says what each method computes."""

    name = "gpu"
    prefill_blocks = paged_attention.PREFILL
    decoding_blocks = paged_attention.DECODING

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

    def delta_launcher(self, dtype: np.dtype, key_dim: int) -> TritonLauncher:
        chunk = self.shapes.delta_chunk
        return triton_launcher(self.mesh, chunk, dtype, key_dim, interpret=self.interpret)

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

    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        if isinstance(linear, QuantizedLinear):
            return QuantizedMatmuls(self.mesh, self.interpret).dense(linear, x)
        return linear(x)

    def decoding_logits(
        self, hidden: Float[Array, "slot embed"], weight: Matrix, to_logits: ToLogits
    ) -> Float32[Array, "slot vocab"]:
        if not isinstance(weight, Quantized):
            return super().decoding_logits(hidden, weight, to_logits)
        raw = QuantizedMatmuls(self.mesh, self.interpret).head(hidden, weight)
        return to_logits(raw, jnp.arange(len(weight)))

    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        blocks = self.decoding_blocks if contexts.is_decoding else self.prefill_blocks
        return paged_attention.attention_metadata(contexts, blocks)

    def paged_attention(
        self,
        new: NewTokens,
        cache: KVCache,
        metadata: AttentionMetadata,
        sinks: Sinks | None = None,
    ) -> tuple[ChipQueries, KVCache]:
        return paged_attention.paged_attention(
            new, cache, metadata, sinks, interpret=self.interpret
        )

    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, indices: StateIndices
    ) -> tuple[DeltaOutputs, DeltaState]:
        return decode_in_place(inputs, filters, pool, indices, interpret=self.interpret)
