"""The `tpu` set: Pallas kernels for TPUs. On any other platform they run in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.accumulation import Weight
from slicerl.kernels.attention_metadata import Contexts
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
from slicerl.kernels.paged_blocks import TPU_DECODING, TPU_PREFILL
from slicerl.kernels.quantization import Matrix
from slicerl.kernels.tpu import paged_attention
from slicerl.kernels.tpu.delta_decoding import decode_in_place
from slicerl.kernels.tpu.delta_launcher import MosaicLauncher
from slicerl.kernels.tpu.gmm import TpuGmm
from slicerl.kernels.tpu.head import sliced_logprobs
from slicerl.kernels.tpu.splash import SplashBlocks, splash_attention
from slicerl.kernels.xla import XlaKernels


class TpuKernels(XlaKernels):
    """The set for TPUs. `Kernels` says what each method computes."""

    name = "tpu"
    splash_blocks = SplashBlocks()
    prefill_blocks = TPU_PREFILL
    decoding_blocks = TPU_DECODING

    # Training.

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
        return splash_attention(
            visible_until,
            self.mesh,
            query_indices,
            window,
            interpret=self.interpret,
            blocks=self.splash_blocks,
        )

    def delta_launcher(self, dtype: np.dtype, key_dim: int) -> MosaicLauncher:
        return MosaicLauncher(self.shapes.delta_chunk, dtype, interpret=self.interpret)

    @property
    def gmm(self) -> TpuGmm:
        return TpuGmm(self.shapes.max_expert_block, self.interpret)

    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        slices = self.shapes.vocabulary_slices(targets.ids.shape[1])
        keep_logits = self.keep >= Keep.LOGITS
        return sliced_logprobs(
            targets, weight, to_logits, with_entropy, keep_logits, slices, self.mesh
        )

    # Prefill and decoding.

    def decoding_logits(
        self,
        hidden: Float[Array, "slot embed"],
        weight: Matrix,
        to_logits: ToLogits,
    ) -> Float32[Array, "slot vocab"]:
        """Has each chip compute part of the vocabulary, then hold all logits of a few slots."""
        logits = super().decoding_logits(hidden, weight, to_logits)
        for layout in P(ROWS, MODEL), P((*ROWS, MODEL)):
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(self.mesh, layout))
        return logits

    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        blocks = self.decoding_blocks if contexts.is_decoding else self.prefill_blocks
        return paged_attention.attention_metadata(contexts, blocks, interpret=self.interpret)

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
