"""The CPU's set. A CPU is short of arithmetic rather than of memory, and slow to transpose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from slicerl.devices.mesh import everywhere
from slicerl.kernels import attention_metadata
from slicerl.kernels.attention_metadata import TileQueries, Tour, VisitingSampling, Visits
from slicerl.kernels.cpu import experts, matmul
from slicerl.kernels.cpu.attention import WORTH_KEEPING, blocked_attention
from slicerl.kernels.cpu.decoding_experts import decoding_experts
from slicerl.kernels.cpu.head import Tiling, tiled_logprobs
from slicerl.kernels.cpu.paged_attention import Turns, attend_tiles, take_turns
from slicerl.kernels.cpu.recycling import Recycling
from slicerl.kernels.cpu.scan import scan_summing
from slicerl.kernels.expert_parallel import Routed, over_chips
from slicerl.kernels.interface import (
    Activate,
    Attend,
    ExpertWeights,
    Kernels,
    KVCache,
    LayerStack,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla import XlaTraining

# Part: The CPU's set: training.


class CpuTraining(XlaTraining):
    @property
    def training_options(self) -> dict[str, str | int]:
        # Without this analysis, XLA copies arrays that it could overwrite, such as the gradient.
        return super().training_options | {"xla_cpu_copy_insertion_use_region_analysis": True}

    def packed_attention(
        self, visible_until: Array, longest: int, window: Window | None = None
    ) -> Attend:
        return blocked_attention(visible_until, longest, window)

    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return matmul.training_dense(linear, x)

    def chip_experts(
        self, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
    ) -> Array:
        return experts.tiled_experts(activate, experts.TILES, routed, weights)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        return tiled_logprobs(targets, weight, to_logits, with_entropy, Tiling())

    def scan_stacks(
        self, x: hax.NamedArray, stacks: Sequence[LayerStack], offload: bool = False
    ) -> tuple[hax.NamedArray, list[PyTree]]:
        if stacks[0].gradient_sum is None:
            return super().scan_stacks(x, stacks, offload)
        return scan_summing(x, stacks, self.worth_keeping())

    def worth_keeping(self) -> Callable[..., bool]:
        policies = jax.checkpoint_policies
        return policies.save_from_both_policies(
            policies.dots_with_no_batch_dims_saveable,
            policies.save_only_these_names(WORTH_KEEPING),
        )

    @property
    def sums_in_place(self) -> bool:
        """It halves the temporary memory."""
        return True

    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        if self.platform == "cpu" and self.mesh.size == 1:
            return Recycling(accumulate, everywhere(self.mesh), self.training_options)
        return super().jit_accumulate(accumulate, out_shardings)


class CpuSampling(VisitingSampling):
    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return matmul.flat_dense(matmul.decoding_product, linear, x)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        return to_logits(matmul.decoding_product(hidden, weight), jnp.arange(len(weight)))

    def arrange(self, visits: Visits, tiling: attention_metadata.Tiling) -> Any:
        return take_turns(visits, tiling)

    def visit(self, q: TileQueries, cache: KVCache, tour: Tour) -> Partial:
        return attend_tiles(q, cache, cast(Turns, tour.visits), tour.tiling)


class CpuKernels(CpuSampling, CpuTraining, Kernels):
    name = "cpu"

    def decoding_experts(
        self, x: Array, choices: Array, shares: Array, weights: ExpertWeights, activate: Activate
    ) -> Array:
        on_one_chip = functools.partial(decoding_experts, activate)
        rows = Routed(x, choices, shares)
        return over_chips(on_one_chip, rows, weights, self.mesh, self.expert_parallel)
