"""The TPU's set. On any other platform its Pallas kernels run in the interpreter."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.attention_metadata import TileQueries, Tiling, Tour, VisitingSampling, Visits
from slicerl.kernels.interface import (
    Attend,
    DeltaFilters,
    DeltaInputs,
    DeltaState,
    Kernels,
    KVCache,
    NewTokens,
    Places,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.shapes import LANES
from slicerl.kernels.softmax import Partial
from slicerl.kernels.tpu.delta_decoding import decode_in_place
from slicerl.kernels.tpu.head import sliced_logprobs
from slicerl.kernels.tpu.paged_attention import append_tokens, attend_pages, without_dead_pages
from slicerl.kernels.tpu.splash import splash_attention
from slicerl.kernels.xla import XlaTraining

# Part: The TPU's set: sampling.


class TpuSampling(VisitingSampling):
    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        """Each chip computes a part of the vocabulary, and trades it for all of some slots'."""
        logits = super().decoding_logits(hidden, weight, to_logits)
        for layout in P(ROWS, MODEL), P((*ROWS, MODEL)):
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(self.mesh, layout))
        return logits

    def arrange(self, visits: Visits, tiling: Tiling) -> Visits:
        return without_dead_pages(visits)

    def visit(self, q: TileQueries, cache: KVCache, tour: Tour) -> Partial:
        return attend_pages(q, cache, tour.visits, tour.tiling, interpret=self.interpret)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return append_tokens(cache, new, interpret=self.interpret)

    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, places: Places
    ) -> tuple[Array, DeltaState]:
        return decode_in_place(inputs, filters, pool, places, interpret=self.interpret)


# Part: The grouped product on a TPU: JAX's megablox kernels, which skip the rows of no expert.

_MOST_ROWS = 512
# With two buffers for each block and the sums, the kernels stay within 16 MiB of vector memory.
_MOST_SIDE_BYTES = 2048


def megablox_product(x: Array, weight: Array, sizes: Array, *, interpret: bool) -> Array:
    # A tile is computed once for each expert that has rows in it, so it should not span many.
    usual = max(1, len(x) // len(weight))
    rows = min(_MOST_ROWS, max(LANES, 2 ** int(math.log2(usual))))
    padded = jnp.pad(x, [(0, -len(x) % rows), (0, 0)])
    tiling = _Tiling(rows, _MOST_SIDE_BYTES // x.dtype.itemsize)
    # A derivative that is written by hand takes its arguments by position.
    return megablox.gmm(padded, weight, sizes, x.dtype, tiling, None, None, True, interpret)[
        : len(x)
    ]


@dataclass(frozen=True)
class _Tiling:
    """A function, since the backward pass's products have other shapes."""

    rows: int
    most_side: int

    def __call__(self, pairs: int, inner: int, out: int) -> tuple[int, int, int]:
        return self.rows, self._side(inner), self._side(out)

    def _side(self, size: int) -> int:
        """Of tiles that are as even as whole lanes allow."""
        tiles = math.ceil(size / self.most_side)
        return size if tiles == 1 else math.ceil(size / tiles / LANES) * LANES


# Part: The TPU's set: training.


class TpuTraining(XlaTraining):
    def packed_attention(
        self, visible_until: Array, longest: int, window: Window | None = None
    ) -> Attend:
        return splash_attention(visible_until, self.mesh, window=window, interpret=self.interpret)

    def part_attention(
        self, visible_until: Array, places: Array, window: Window | None = None
    ) -> Attend:
        return splash_attention(
            visible_until, self.mesh, places=places, window=window, interpret=self.interpret
        )

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        return megablox_product(x, weight, sizes, interpret=self.interpret)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        slices = self.shapes.vocabulary_slices(targets.ids.shape[1])
        return sliced_logprobs(targets, weight, to_logits, slices, self.mesh)


class TpuKernels(TpuTraining, TpuSampling, Kernels):
    name = "tpu"
