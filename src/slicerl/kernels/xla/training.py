"""The plain set: training."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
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

_LAYER_INPUT = "layer_input"
_QUERIES_AT_A_TIME = 256


class XlaTraining(TrainingKernels):
    def packed_attention(self, visible_until: Array, longest: int) -> Attend:
        return functools.partial(_attend, visible_until, jnp.arange(visible_until.shape[1])[None])

    def part_attention(self, visible_until: Array, places: Array) -> Attend:
        return functools.partial(_attend_part, visible_until, places)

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
        return _fold(step, x, layers, self.worth_keeping())

    def scan_offloading(
        self, step: LayerStep, x: hax.NamedArray, layers: hax.nn.Stacked
    ) -> hax.NamedArray:
        def named_step(layer: PyTree, x: hax.NamedArray) -> hax.NamedArray:
            return step(layer, checkpoint_name(x, _LAYER_INPUT))

        to_host = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=[_LAYER_INPUT],
            offload_src="device",
            offload_dst="pinned_host",
        )
        return _fold(named_step, x, layers, to_host)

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


def _fold(
    step: LayerStep, x: hax.NamedArray, layers: hax.nn.Stacked, kept: Callable[..., Any]
) -> hax.NamedArray:
    recomputed = eqx.filter_checkpoint(step, policy=kept, prevent_cse=False)
    return hax.fold(lambda x, layer: recomputed(layer, x), layers.Block)(x, layers.stacked)


def _attend_part(visible_until: Array, places: Array, q: Queries, k: Keys, v: Keys) -> Queries:
    """A row is shared because it is long, so only a few queries have scores at a time."""

    @jax.checkpoint
    def attend_one(query: tuple[Array, Array]) -> Array:
        place, vector = query
        return _attend(visible_until, place[:, None], vector[:, None], k, v)[:, 0]

    queries = places.swapaxes(0, 1), q.swapaxes(0, 1)
    return jax.lax.map(attend_one, queries, batch_size=_QUERIES_AT_A_TIME).swapaxes(0, 1)


def _attend(
    visible_until: Int[Array, "row token"],
    places: Int[Array, "#row query"],
    q: Queries,
    k: Keys,
    v: Keys,
) -> Queries:
    key = jnp.arange(visible_until.shape[1])
    query = places[:, None, None, :, None]
    mask = (key <= query) & (query < visible_until[:, None, None, None])
    scores = jnp.einsum("rqhgd,rthd->rhgqt", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask, scores, EXCLUDED))
    return jnp.einsum("rhgqt,rthd->rqhgd", weights.astype(v.dtype), v)
