"""Adds low-rank adapters (LoRA) to a decoder's linear layers, its routed experts and its head.

Levanter's are not used: importing them takes seconds, and fails where `verifiers` has replaced its
`connectrpc` package with another of that name.
"""

import dataclasses
from collections.abc import Iterator

import equinox as eqx
import haliax as hax
import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PRNGKeyArray

from slicerl.kernels.keep import Keep
from slicerl.model.decoder import Decoder
from slicerl.model.layers.experts import RoutedMlps
from slicerl.model.layers.projections import AdaptedParameters, Parameters, is_linear
from slicerl.types import Lora

_RANK = "LORA_R"


class Adapted(eqx.Module):
    """A linear layer and its adapter. The fields have PEFT's names, as saved tensors do."""

    wrapped: hax.nn.Linear
    lora_A: hax.nn.Linear
    lora_B: hax.nn.Linear
    scale: float = eqx.field(static=True)

    @staticmethod
    def init(wrapped: hax.nn.Linear, lora: Lora, *, key: PRNGKeyArray) -> "Adapted":
        rank = hax.Axis(_RANK, lora.rank)
        down = hax.nn.Linear.init(wrapped.In, rank, key=jax.random.split(key)[0], use_bias=False)
        zeros = hax.zeros(hax.concat_axis_specs(wrapped.Out, rank))
        up = hax.nn.Linear(zeros, None, rank, wrapped.Out)
        return Adapted(wrapped, down, up, lora.alpha / lora.rank)

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        return self.update(x) + self.wrapped(x)

    def update(self, x: hax.NamedArray) -> hax.NamedArray:
        """Returns what the adapter adds. It is scaled and kept where it is narrow."""
        return self.lora_B(checkpoint_name(self.lora_A(x) * self.scale, Keep.PROJECTIONS.name))


def with_adapters(model: Decoder, lora: Lora, key: PRNGKeyArray) -> Decoder:
    """Returns the model with every adapter that it can have. They do not change its output yet."""

    def adapted_stack(stack: hax.nn.Stacked, keys: Iterator[PRNGKeyArray]) -> hax.nn.Stacked:
        def adapted(linear: hax.nn.Linear) -> Adapted:
            for_layers = jax.random.split(next(keys), stack.Block.size)
            return hax.vmap(Adapted.init, stack.Block)(linear, lora, key=for_layers)

        inner = jax.tree.map(
            lambda node: adapted(node) if is_linear(node) else node,
            stack.stacked,
            is_leaf=is_linear,
        )
        return dataclasses.replace(stack, stacked=inner)

    def visit(node: object) -> object:
        if isinstance(node, hax.nn.Stacked):
            return adapted_stack(node, _keys(next(keys)))
        return Adapted.init(node, lora, key=next(keys)) if is_linear(node) else node

    keys = _keys(key)
    layers = jax.tree.map(
        visit, model.layers, is_leaf=lambda node: isinstance(node, hax.nn.Linear | hax.nn.Stacked)
    )

    def in_experts(node: object) -> object:
        if not isinstance(node, RoutedMlps):
            return node
        return node.map(lambda one: adapted(one, one.weight.axes))

    def adapted(wrapped: Parameters | None, axes: tuple[hax.Axis, ...]) -> AdaptedParameters:
        *batch, out, inner = axes
        rank = hax.Axis(_RANK, lora.rank)
        down = Parameters.init(*batch, rank, inner, key=next(keys))
        up = Parameters(hax.zeros((*batch, out, rank)), None)
        return AdaptedParameters(wrapped, down, up, lora.alpha / lora.rank)

    # These take their keys last, so a seed gives the linear layers what it gave them in 0.1.
    layers = jax.tree.map(in_experts, layers, is_leaf=lambda node: isinstance(node, RoutedMlps))
    head = adapted(None, (model.Vocab, model.Embed))
    return dataclasses.replace(model, layers=layers, lm_head_adapter=head)


def without_empty_adapters(model: Decoder) -> Decoder:
    """Replaces each adapter that has no weights by the plain module that it wraps."""
    kinds = Adapted, AdaptedParameters

    def unwrapped(node: object) -> object:
        return node.wrapped if isinstance(node, kinds) and node.lora_A.weight is None else node

    return jax.tree.map(unwrapped, model, is_leaf=lambda node: isinstance(node, kinds))


def _keys(key: PRNGKeyArray) -> Iterator[PRNGKeyArray]:
    while True:
        key, taken = jax.random.split(key)
        yield taken
