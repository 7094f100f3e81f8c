"""The CPU's set. A CPU is short of arithmetic rather than of memory, and slow to transpose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from slicerl.devices.mesh import everywhere
from slicerl.kernels.cpu import experts, matmul, native
from slicerl.kernels.cpu.attention import WORTH_KEEPING, blocked_attention
from slicerl.kernels.cpu.head import Tiling, tiled_logprobs
from slicerl.kernels.cpu.matmul import flat_dense
from slicerl.kernels.cpu.recycling import Recycling
from slicerl.kernels.cpu.scan import scan_summing
from slicerl.kernels.expert_parallel import Routed, over_chips
from slicerl.kernels.interface import (
    Activate,
    Attend,
    ChipQueries,
    Contexts,
    ExpertWeights,
    Kernels,
    KVCache,
    LayerStack,
    Reads,
    Sinks,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.xla import XlaLayers, XlaSampling, XlaTraining, sorted_experts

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


# Part: The CPU's set: sampling. Where its C++ cannot run, it is the plain set's.


class _InPlace(eqx.Module):
    contexts: Contexts
    window: int | None = eqx.field(static=True)


class CpuSampling(XlaLayers, XlaSampling):
    @property
    def _is_native(self) -> bool:
        return self.platform == "cpu" and native.is_loaded()

    @property
    def _has_native_products(self) -> bool:
        """XLA cannot divide a foreign call among devices, and would give each all the weights."""
        return self._is_native and self.mesh.size == 1

    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        if not self._has_native_products:
            return super().decoding_dense(linear, x)
        return flat_dense(native.product, linear, x)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        if not self._has_native_products:
            return super().decoding_logits(hidden, weight, to_logits)
        return to_logits(native.product(hidden, weight), jnp.arange(len(weight)))

    def decoding_experts(
        self, x: Array, choices: Array, shares: Array, weights: ExpertWeights, activate: Activate
    ) -> Array:
        def native_product(x: Array, weight: Array, sizes: Array) -> Array:
            return native.grouped_product(x, weight, sizes).astype(x.dtype)

        product = native_product if self._is_native else self.grouped_product
        on_one_chip = functools.partial(sorted_experts, product, activate)
        rows = Routed(x, choices, shares)
        return over_chips(on_one_chip, rows, weights, self.mesh, self.expert_parallel)

    def prefill_reads(
        self, contexts: Contexts, page_tokens: int, window: int | None = None
    ) -> Reads:
        if not self._is_native:
            return super().prefill_reads(contexts, page_tokens, window)
        return _InPlace(contexts, window)

    def decode_reads(
        self,
        contexts: Contexts,
        page_tokens: int,
        shared_pages: Array,
        most_shared: int,
        window: int | None = None,
    ) -> Reads:
        return self.prefill_reads(contexts, page_tokens, window)

    def cached_attention(
        self, q: ChipQueries, cache: KVCache, reads: Reads, sinks: Sinks | None = None
    ) -> Array:
        if not self._is_native:
            return super().cached_attention(q, cache, reads, sinks)
        return native.paged_attention(q, cache, reads.contexts, reads.window, sinks)


class CpuKernels(CpuSampling, CpuTraining, Kernels):
    name = "cpu"
