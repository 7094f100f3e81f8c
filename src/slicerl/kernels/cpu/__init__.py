"""The `cpu` set: plain JAX, arranged for XLA's CPU back end.

A CPU is short of arithmetic rather than of memory, and slow to transpose. So this set saves results
that the others recompute, and lays out its matmuls by hand.
"""

import functools
from collections.abc import Callable
from typing import Any

import haliax as hax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, PyTree

from slicerl.devices.mesh import everywhere
from slicerl.kernels import matmul
from slicerl.kernels.accumulation import Weight, read
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.cpu import accumulation, attention, experts, paged_attention, quantized
from slicerl.kernels.cpu.head import tiled_logprobs
from slicerl.kernels.experts import Routed, expert_parallel
from slicerl.kernels.interface import (
    Activate,
    Attend,
    AttentionMetadata,
    ChipQueries,
    ExpertIds,
    ExpertWeights,
    Hidden,
    RoutingWeights,
    Sinks,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import (
    Matrix,
    Quantized,
    QuantizedLinear,
)
from slicerl.kernels.xla import XlaKernels


class CpuKernels(XlaKernels):
    """The set for CPUs. `Kernels` says what each method computes."""

    name = "cpu"

    # Training.

    @property
    def training_options(self) -> dict[str, str | int]:
        # Without this analysis, XLA copies arrays that it could overwrite, such as the gradient.
        return super().training_options | {"xla_cpu_copy_insertion_use_region_analysis": True}

    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        return attention.blocked_attention(visible_until, longest, window)

    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return matmul.training_dense(linear, x, matmul.transposed)

    def chip_experts(
        self, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
    ) -> Float[Array, "token embed"]:
        return experts.training_experts(activate, experts.TILE_SIZES, routed, read(weights))

    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        return tiled_logprobs(targets, read(weight), to_logits, with_entropy)

    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        if self.platform != "cpu" or self.mesh.size > 1:
            return super().jit_accumulate(accumulate, out_shardings)
        sharding = everywhere(self.mesh)
        return accumulation.BufferReusingJit(accumulate, sharding, self.training_options)

    # Prefill and decoding.

    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        if isinstance(linear, QuantizedLinear):
            return quantized.quantized_dense(linear, x)
        return matmul.cpu_decoding_dense(linear, x)

    def decoding_experts(
        self,
        x: Hidden,
        expert_ids: ExpertIds,
        routing_weights: RoutingWeights,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        on_one_chip = functools.partial(experts.decoding_experts, activate)
        rows = Routed(x, expert_ids, routing_weights)
        return expert_parallel(on_one_chip, rows, weights, self.mesh, self.expert_parallel)

    def decoding_logits(
        self,
        hidden: Float[Array, "slot embed"],
        weight: Matrix,
        to_logits: ToLogits,
    ) -> Float32[Array, "slot vocab"]:
        if isinstance(weight, Quantized):
            raw = quantized.quantized_matmul(weight, hidden.T)
        else:
            raw = matmul.matmul_tokens_last(weight, hidden.T)
        return to_logits(raw.T, jnp.arange(len(weight)))

    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        return paged_attention.attention_metadata(contexts)

    def paged_attention(
        self,
        new: NewTokens,
        cache: KVCache,
        metadata: AttentionMetadata,
        sinks: Sinks | None = None,
    ) -> tuple[ChipQueries, KVCache]:
        return paged_attention.paged_attention(new, cache, metadata, sinks)
