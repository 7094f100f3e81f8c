"""The `tpu` set: Pallas kernels for TPUs. On any other platform they run in the interpreter."""

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.accumulation import Weight, read
from slicerl.kernels.attention_metadata import (
    PagedKernels,
    PartialSoftmax,
    TileQueries,
    Tiling,
    WorkItems,
)
from slicerl.kernels.head import sliced_logprobs
from slicerl.kernels.interface import (
    Attend,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    KVCache,
    NewTokens,
    StateIndices,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.keep import Keep
from slicerl.kernels.quantization import Matrix
from slicerl.kernels.tpu.delta_decoding import decode_in_place
from slicerl.kernels.tpu.gmm import TpuGmm
from slicerl.kernels.tpu.paged_attention import append_tokens, attend_items, skip_unread_pages
from slicerl.kernels.tpu.splash import splash_attention


class TpuKernels(PagedKernels):
    """The set for TPUs. `Kernels` says what each method computes."""

    name = "tpu"

    # Training.

    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        return splash_attention(visible_until, self.mesh, window=window, interpret=self.interpret)

    def part_attention(
        self,
        visible_until: Int[Array, "row token"],
        query_indices: Int[Array, "row query"],
        window: Window | None = None,
    ) -> Attend:
        return splash_attention(
            visible_until, self.mesh, query_indices, window, interpret=self.interpret
        )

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
            targets, read(weight), to_logits, with_entropy, keep_logits, slices, self.mesh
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

    def prepare_items(self, items: WorkItems, tiling: Tiling) -> WorkItems:
        return skip_unread_pages(items)

    def attend_items(
        self, q: TileQueries, cache: KVCache, items: WorkItems, tiling: Tiling
    ) -> PartialSoftmax:
        return attend_items(q, cache, items, tiling, interpret=self.interpret)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return append_tokens(cache, new, interpret=self.interpret)

    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, indices: StateIndices
    ) -> tuple[DeltaOutputs, DeltaState]:
        return decode_in_place(inputs, filters, pool, indices, interpret=self.interpret)
