"""The `tpu` set: Pallas kernels for TPUs. On any other platform they run in the interpreter."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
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
from slicerl.kernels.quantization import Matrix
from slicerl.kernels.shapes import LANES
from slicerl.kernels.tpu.delta_decoding import decode_in_place
from slicerl.kernels.tpu.paged_attention import append_tokens, attend_items, skip_unread_pages
from slicerl.kernels.tpu.splash import splash_attention

_GMM_MAX_ROWS = 512
# With two buffers for each block, and the sums, the kernels stay within 16 MiB of vector memory.
_GMM_MAX_SIDE_BYTES = 2048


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

    def gmm(
        self,
        x: Float[Array, "pair inner"],
        weight: Float[Array, "expert out inner"],
        group_sizes: Int[Array, " expert"],
    ) -> Float[Array, "pair out"]:
        """Calls JAX's megablox kernels, which skip the rows that belong to no expert."""
        # A tile is computed once for each expert that has rows in it, so it should not span many.
        rows_per_expert = max(1, len(x) // len(weight))
        rows = min(_GMM_MAX_ROWS, max(LANES, 2 ** int(math.log2(rows_per_expert))))
        padded = jnp.pad(x, [(0, -len(x) % rows), (0, 0)])
        tiling = _GmmTiling(rows, _GMM_MAX_SIDE_BYTES // x.dtype.itemsize)
        # Its custom derivative takes arguments by position only. The True is `transpose_rhs`.
        result = megablox.gmm(
            padded, weight, group_sizes, x.dtype, tiling, None, None, True, self.interpret
        )
        return result[: len(x)]

    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        slices = self.shapes.vocabulary_slices(targets.ids.shape[1])
        return sliced_logprobs(targets, read(weight), to_logits, slices, self.mesh)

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


@dataclass(frozen=True)
class _GmmTiling:
    """Megablox's tile sizes as a function of a matmul's shape, since the backward ones differ."""

    rows: int
    max_side: int

    def __call__(self, pairs: int, inner: int, out: int) -> tuple[int, int, int]:
        return self.rows, self._side(inner), self._side(out)

    def _side(self, size: int) -> int:
        """Returns the side of tiles that cut `size` as evenly as whole vectors allow."""
        tiles = math.ceil(size / self.max_side)
        return size if tiles == 1 else math.ceil(size / tiles / LANES) * LANES
