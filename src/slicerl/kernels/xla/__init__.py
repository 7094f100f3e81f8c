"""The plain set: short, and the reference for the others, which override what they do better."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from slicerl.kernels.interface import (
    Attend,
    CacheQueries,
    Kernels,
    LayerStep,
    Targets,
    TokenScores,
    ToLogits,
)
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.shapes import SHAPES, Shapes
from slicerl.kernels.softmax import Partial
from slicerl.kernels.xla.attention import attend_masked, attend_packed, scatter
from slicerl.kernels.xla.product import product


class XlaKernels(Kernels):
    shapes: ClassVar[Shapes] = SHAPES["xla"]

    def packed_attention(self, visible_until: Array, longest: int) -> Attend:
        return functools.partial(attend_packed, visible_until)

    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        logits = to_logits(product(targets.hidden, weight), jnp.arange(len(weight)))
        logprobs = jax.nn.log_softmax(logits)
        return TokenScores(
            logprobs=jnp.take_along_axis(logprobs, targets.ids[..., None], -1)[..., 0],
            entropy=-(jnp.exp(logprobs) * logprobs).sum(-1),
        )

    def scan_layers(
        self,
        step: LayerStep,
        x: hax.NamedArray,
        layers: hax.nn.Stacked,
        gradient_sum: hax.nn.Stacked | None,
    ) -> hax.NamedArray:
        recomputed = eqx.filter_checkpoint(step, policy=self.worth_keeping(), prevent_cse=False)
        return hax.fold(lambda x, layer: recomputed(layer, x), layers.Block)(x, layers.stacked)

    def worth_keeping(self) -> Callable[..., bool]:
        """An accelerator is short of memory, so the backward pass is left each layer's input."""
        return jax.checkpoint_policies.nothing_saveable

    @property
    def sums_in_place(self) -> bool:
        return False

    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        def results(*arguments: PyTree) -> PyTree:
            return accumulate(*arguments)[0]

        return jax.jit(
            results,
            donate_argnums=0,
            out_shardings=out_shardings,
            compiler_options=self.training_options,
        )

    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        return to_logits(product(hidden, weight), jnp.arange(len(weight)))

    def prefill_attention(self, q: CacheQueries, own: KVCache, mask: Array) -> Partial:
        return attend_masked(q, own, mask)

    def cached_attention(
        self, q: CacheQueries, cache: KVCache, lengths: Array, *, block: int, tile_rows: int
    ) -> Partial:
        token = jnp.arange(cache.keys.shape[2])
        return attend_masked(q, cache, token < lengths[:, None, None, None])

    def write(self, cache: KVCache, row: Array, new: NewTokens) -> KVCache:
        return scatter(cache, row[None], new)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return scatter(cache, jnp.arange(len(cache.keys)), new)
