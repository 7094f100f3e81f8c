"""Puts the plain kernel, that of the `xla` set, in the place of any one kernel of another set."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Int

from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.interface import (
    Attend,
    AttentionMetadata,
    ChipQueries,
    Kernels,
    Sinks,
    Window,
)
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.xla import PagesToGather, XlaKernels


class _PlainAttention(XlaKernels):
    """It takes a few queries at a time, since all scores of a real row would seldom fit."""

    part_attention = XlaKernels.part_attention

    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        return self.part_attention(visible_until, jnp.indices(visible_until.shape)[1], window)


class _PlainPaging(XlaKernels):
    """It serves the batches that have the plain metadata, and leaves the others to the set."""

    def paged_attention(
        self,
        new: NewTokens,
        cache: KVCache,
        metadata: AttentionMetadata,
        sinks: Sinks | None = None,
    ) -> tuple[ChipQueries, KVCache]:
        if isinstance(metadata, PagesToGather):
            return XlaKernels.paged_attention(self, new, cache, metadata, sinks)
        return super().paged_attention(new, cache, metadata, sinks)


class _PlainPagedPrefill(_PlainPaging):
    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        if contexts.is_decoding:
            return super().attention_metadata(contexts)
        return XlaKernels.attention_metadata(self, contexts)


class _PlainPagedDecoding(_PlainPaging):
    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        if contexts.is_decoding:
            return XlaKernels.attention_metadata(self, contexts)
        return super().attention_metadata(contexts)


def _taking(*methods: str) -> type[XlaKernels]:
    """Returns a class that has these methods of the `xla` set as its own."""
    return type("Plain", (XlaKernels,), {name: vars(XlaKernels)[name] for name in methods})


_PLAIN: dict[str, type[XlaKernels]] = {
    "attention": _PlainAttention,
    "delta_rule": _taking("packed_delta", "delta_launcher"),
    "experts": _taking("training_experts", "chip_experts", "gmm"),
    "head": _taking("head_logprobs"),
    "paged_prefill": _PlainPagedPrefill,
    "paged_decoding": _PlainPagedDecoding,
    "delta_prefill": _taking("prefill_delta", "delta_launcher"),
    "delta_decoding": _taking("decoding_delta"),
    "sampler_experts": _taking("decoding_experts", "training_experts", "chip_experts", "gmm"),
    "matmul_8_bit": _taking("decoding_dense", "decoding_logits"),
}


def with_plain(kernels: Kernels, names: Iterable[str]) -> Kernels:
    """Returns the same set, but with the plain kernel for each of these names."""
    plain = [_PLAIN[name] for name in sorted(names) if not isinstance(kernels, _PLAIN[name])]
    return _joined(*plain, type(kernels))(**vars(kernels)) if plain else kernels


def reference(kernels: Kernels) -> Kernels:
    """Returns the set that these kernels are held against."""
    return _PlainAttention(kernels.mesh, kernels.platform)


@functools.cache
def _joined(*classes: type[Kernels]) -> type[Kernels]:
    return type(classes[-1].__name__, classes, {})
