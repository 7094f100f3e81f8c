"""The pass through a whole model: a scan for training, and layer by layer for sampling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.interface import (
    Choices,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    Dense,
    Hidden,
    Kernels,
    Keys,
    LayerStack,
    Mixers,
    Queries,
    Sinks,
)
from slicerl.kernels.softmax import EXCLUDED
from slicerl.model.architecture import Architecture
from slicerl.model.modules import (
    TOKENS,
    ApplyExperts,
    Attention,
    CosSin,
    Decoder,
    Layer,
    MoE,
    Routing,
    cos_sin_at,
    is_linear,
    times,
    tokens_first,
)
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec, periodic_runs

# Part: One layer's maths. Training, prefill and decoding differ only in what they hand to it.


@dataclass(frozen=True, kw_only=True)
class Walk:
    """What is the same for every layer of one pass."""

    mesh: AnyMesh
    dense: Dense
    experts: ApplyExperts
    tables: dict[Rope, CosSin]
    real: Bool[Array, "row token"] | None

    def through(
        self, layer: Layer, x: hax.NamedArray, forced: Choices | None, mixers: Mixers
    ) -> tuple[hax.NamedArray, Choices | None]:
        """The new hidden states, and the choices of the layer's router if it has one."""
        layer = _with_dense(layer, self.dense)
        x = self._by_rows(x)
        mixed = self._mixed(layer, _normed(layer.before_mixer, x), mixers)
        x = self._by_rows(x + times(_normed(layer.after_mixer, mixed), layer.residual_scale))

        normed = _normed(layer.before_mlp, x)
        if isinstance(layer.mlp, MoE):
            added, own = layer.mlp(normed, Routing(forced, self.real), self.experts)
        else:
            added, own = layer.mlp(normed), None
        return self._by_rows(x + times(_normed(layer.after_mlp, added), layer.residual_scale)), own

    def _mixed(self, layer: Layer, x: hax.NamedArray, mixers: Mixers) -> hax.NamedArray:
        if not isinstance(layer.mixer, Attention):
            return layer.mixer(x, mixers.delta)
        spec = layer.mixer.spec
        cos_sin = None if spec.rope is None else self.tables[spec.rope]
        return layer.mixer(x, cos_sin, mixers.attention[spec.window])

    def _by_rows(self, x: hax.NamedArray) -> hax.NamedArray:
        x = tokens_first(x)
        return hax.named(jax.lax.with_sharding_constraint(x.array, by_rows(self.mesh)), x.axes)


def _normed(norm: hax.nn.RmsNorm | None, x: hax.NamedArray) -> hax.NamedArray:
    return x if norm is None else norm(x)


class _Through(eqx.Module):
    """A linear layer whose product is a kernel's."""

    linear: hax.nn.Linear
    dense: Dense = eqx.field(static=True)

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        return self.dense(self.linear, x)


def _with_dense(layer: Layer, dense: Dense) -> Layer:
    def routed(node: object) -> object:
        return _Through(node, dense) if is_linear(node) else node

    return jax.tree.map(routed, layer, is_leaf=is_linear)


# Part: From the head's products to the policy's logits. Sampler and learner share it, so they
# agree.


@dataclass(frozen=True)
class PolicyLogits:
    """A `ToLogits`. Ids from `real_tokens` on are the model's padding, and have no probability."""

    temperature: float | Float32[Array, "slot 1"]
    real_tokens: int
    vocab_size: int

    def __call__(
        self, products: Float32[Array, "... id"], ids: Int[Array, " id"]
    ) -> Float32[Array, "... id"]:
        logits = products / self.temperature
        if self.real_tokens >= self.vocab_size:
            return logits
        return jnp.where(ids < self.real_tokens, logits, EXCLUDED)


type Ids = Int[Array, "row token"]
type AllChoices = Int[Array, "row token layer choice"]
"""Each token's experts, in each layer that has them."""


class Walked(NamedTuple):
    hidden: Hidden
    """The head's products of these are the model's logits."""
    choices: AllChoices | None
    """The routers' own, whether or not they were followed."""


class CachedMixers[Cache](Protocol):
    """What looks across tokens in the sampler. Each is given a layer's cache, and gives it back."""

    def attend(
        self,
        cache: Cache,
        spec: AttentionSpec,
        q: Queries,
        k: Keys,
        v: Keys,
        sinks: Sinks | None,
        /,
    ) -> tuple[Queries, Cache]: ...

    def delta(
        self, cache: Cache, spec: DeltaSpec, inputs: DeltaInputs, filters: DeltaFilters, /
    ) -> tuple[DeltaOutputs, Cache]: ...


def scanned(
    model: Decoder,
    tokens: Ids,
    positions: Ids,
    mixers: Mixers,
    kernels: Kernels,
    gradient_sum: Decoder | None = None,
    *,
    offload: bool = False,
    routing: AllChoices | None = None,
    real: Bool[Array, "row token"] | None = None,
) -> Walked:
    """Through a model with stacked layers.

    With a `gradient_sum`, the gradient of the layers comes out added to it. To `offload`
    is to keep the layers' inputs in host memory, and rules out a `gradient_sum`. Tokens go to the
    experts of `routing` unless those are negative, and to none unless they are `real`.
    """
    walk = Walk(
        mesh=kernels.mesh,
        dense=kernels.training_dense,
        experts=kernels.training_experts,
        tables=_tables(model.architecture, positions),
        real=real,
    )
    step = functools.partial(walk.through, mixers=mixers)
    # Looked up in float32, so that the many gradients of a frequent token are summed in float32.
    table = model.embed_tokens.weight
    precise = eqx.tree_at(lambda part: part.weight, model.embed_tokens, table.astype(jnp.float32))
    x = _embedded(model, precise, tokens)

    routed = _routed_numbers(model.architecture)
    chosen = []
    order: list[int] = []
    for index, run in enumerate(periodic_runs(model.architecture.layers)):
        stacks = []
        for place, numbers in enumerate(run):
            forced = None
            if numbers.start in routed:
                among_routed = [routed[number] for number in numbers]
                order += among_routed
                forced = None if routing is None else _layers_first(routing, among_routed)
            summed = None if gradient_sum is None else gradient_sum.stack(index, place)
            stacks.append(LayerStack(step, model.stack(index, place), forced, summed))
        x, of_stacks = kernels.scan_stacks(x, stacks, offload=offload)
        chosen += [own for own in of_stacks if own is not None]
    choices = jnp.moveaxis(jnp.concatenate(chosen)[np.argsort(order)], 0, 2) if chosen else None
    return Walked(_for_the_head(model, x), choices)


def unrolled[Cache](
    model: Decoder,
    tokens: Ids,
    positions: Ids,
    mixers: CachedMixers[Cache],
    kernels: Kernels,
    caches: list[Cache],
    *,
    routing: AllChoices | None = None,
    real: Bool[Array, "row token"] | None = None,
) -> tuple[Walked, list[Cache]]:
    """The same through a model with separate layers. Also gives each layer's new cache."""
    walk = Walk(
        mesh=kernels.mesh,
        dense=kernels.decoding_dense,
        experts=kernels.decoding_experts,
        tables=_tables(model.architecture, positions),
        real=real,
    )

    # A jit, so that one layer is traced for all of its kind.
    @eqx.filter_jit
    def step(
        layer: Layer, x: hax.NamedArray, forced: Choices | None, cache: Cache
    ) -> tuple[hax.NamedArray, Choices | None, Cache]:
        def with_cache(*arguments: object) -> Array:
            nonlocal cache
            spec = layer.mixer.spec
            mix = mixers.delta if isinstance(spec, DeltaSpec) else mixers.attend
            mixed, cache = mix(cache, spec, *arguments)  # type: ignore[arg-type]
            return mixed

        bound = Mixers(dict.fromkeys(model.architecture.windows, with_cache), with_cache)
        x, own = walk.through(layer, x, forced, bound)
        return x, own, cache

    x = _embedded(model, model.embed_tokens, tokens)
    routed = _routed_numbers(model.architecture)
    chosen = []
    updated = []
    for number, (layer, cache) in enumerate(zip(model.layers, caches, strict=True)):
        forced = routing[:, :, routed[number]] if routing is not None and number in routed else None
        x, own, cache = step(cast(Layer, layer), x, forced, cache)
        updated.append(cache)
        if own is not None:
            chosen.append(own)
    return Walked(_for_the_head(model, x), jnp.stack(chosen, 2) if chosen else None), updated


def _tables(architecture: Architecture, positions: Ids) -> dict[Rope, CosSin]:
    ropes = dict.fromkeys(attention.rope for attention in architecture.attentions)
    return {rope: cos_sin_at(rope, hax.named(positions, TOKENS)) for rope in ropes if rope}


def _routed_numbers(architecture: Architecture) -> dict[int, int]:
    """From the number of a layer with experts to its number among those."""
    layers = enumerate(architecture.layers)
    numbers = [number for number, layer in layers if isinstance(layer.mlp, ExpertsSpec)]
    return {number: count for count, number in enumerate(numbers)}


def _layers_first(
    routing: AllChoices, layers: Sequence[int]
) -> Int[Array, "layer row token choice"]:
    return jnp.moveaxis(routing, 2, 0)[np.array(layers)]


def _embedded(model: Decoder, embedding: hax.nn.Embedding, tokens: Ids) -> hax.NamedArray:
    x = embedding.embed(hax.named(tokens, TOKENS)).astype(model.embed_tokens.weight.dtype)
    scale = model.architecture.embedding_scale
    # In bfloat16 the scale is rounded, as it was when Gemma was trained.
    return x if scale == 1 else x * scale


def _for_the_head(model: Decoder, x: hax.NamedArray) -> Hidden:
    """With the logits' scale in it, no head and no hand-written derivative has to know of that."""
    return times(model.norm(x), model.architecture.logit_scale).array
