"""The plain set: training."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from slicerl.kernels.interface import (
    Attend,
    Keys,
    LayerStep,
    Queries,
    Targets,
    TokenScores,
    ToLogits,
    TrainingKernels,
)
from slicerl.kernels.softmax import EXCLUDED
from slicerl.kernels.xla.product import product


class XlaTraining(TrainingKernels):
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


def attend_packed(visible_until: Int[Array, "row token"], q: Queries, k: Keys, v: Keys) -> Queries:
    key = jnp.arange(visible_until.shape[1])
    query = key[:, None]
    mask = (key <= query) & (query < visible_until[:, None, None, None])
    scores = jnp.einsum("rqhgd,rthd->rhgqt", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask, scores, EXCLUDED))
    return jnp.einsum("rhgqt,rthd->rqhgd", weights.astype(v.dtype), v)
