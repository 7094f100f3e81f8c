"""The one walk through the layers. Training, prefill and decoding differ in their attention."""

import math
from collections.abc import Callable

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from levanter.layers.attention import Attention

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.interface import Attend, Dense, Kernels, Keys, Queries
from slicerl.model.modules import Decoder, Layer
from slicerl.model.rotary import CosSin, cos_sin_at

type Hidden = Float[Array, "row token embed"]
type Ids = Int[Array, "row token"]

_TOKENS = ("batch", "position")


def scanned(
    model: Decoder,
    tokens: Ids,
    positions: Ids,
    attend: Attend,
    kernels: Kernels,
    gradient_sum: Decoder | None = None,
    *,
    offload: bool = False,
) -> Hidden:
    """The final hidden states of a model with stacked layers.

    With a `gradient_sum`, the gradient of the layers comes out added to it. To `offload`
    is to keep the layers' inputs in host memory, and rules out a `gradient_sum`.
    """
    cos_sin = _cos_sin(model, positions)
    # Looked up in float32, so that the many gradients of a frequent token are summed in float32.
    table = model.embed_tokens.weight
    precise = eqx.tree_at(lambda part: part.weight, model.embed_tokens, table.astype(jnp.float32))
    x = precise.embed(hax.named(tokens, _TOKENS)).astype(table.dtype)

    def step(layer: Layer, x: hax.NamedArray) -> hax.NamedArray:
        return _apply(_with_dense(layer, kernels.training_dense), x, cos_sin, attend, kernels.mesh)

    if offload:
        return model.norm(kernels.scan_offloading(step, x, model.layers)).array
    summed = None if gradient_sum is None else gradient_sum.layers
    return model.norm(kernels.scan_layers(step, x, model.layers, summed)).array


def unrolled[Cache](
    model: Decoder,
    tokens: Ids,
    positions: Ids,
    attend: Callable[[Cache, Queries, Keys, Keys], tuple[Queries, Cache]],
    kernels: Kernels,
    caches: list[Cache],
) -> tuple[Hidden, list[Cache]]:
    """The final hidden states of a model with separate layers, and each layer's new cache."""
    cos_sin = _cos_sin(model, positions)
    x = model.embed_tokens.embed(hax.named(tokens, _TOKENS))

    # A jit, so that one layer is traced for all of them.
    @eqx.filter_jit
    def step(layer: Layer, x: hax.NamedArray, cache: Cache) -> tuple[hax.NamedArray, Cache]:
        def attend_here(q: Queries, k: Keys, v: Keys) -> Queries:
            nonlocal cache
            mixed, cache = attend(cache, q, k, v)
            return mixed

        layer = _with_dense(layer, kernels.decoding_dense)
        x = _apply(layer, x, cos_sin, attend_here, kernels.mesh)
        return x, cache

    updated = []
    for layer, cache in zip(model.layers, caches, strict=True):
        x, cache = step(layer, x, cache)
        updated.append(cache)
    return model.norm(x).array, updated


def _cos_sin(model: Decoder, positions: Ids) -> CosSin:
    return cos_sin_at(model.architecture.layer.attention.rope, hax.named(positions, _TOKENS))


def _apply(
    layer: Layer, x: hax.NamedArray, cos_sin: CosSin, attend: Attend, mesh: AnyMesh
) -> hax.NamedArray:
    x = _by_rows(x, mesh)
    x = _by_rows(x + _attention(layer.attention, layer.attention_norm(x), cos_sin, attend), mesh)
    return _by_rows(x + layer.mlp(layer.mlp_norm(x)), mesh)


def _attention(
    attention: Attention, x: hax.NamedArray, cos_sin: CosSin, attend: Attend
) -> hax.NamedArray:
    q = _tokens_first(attention.q_proj(x))
    k = _tokens_first(attention.k_proj(x))
    v = _tokens_first(attention.v_proj(x))
    if attention.q_norm is not None:
        q = attention.q_norm(q)
        k = attention.k_norm(k)
    q = cos_sin.scaled(1 / math.sqrt(q.axis_size("head_size"))).rotate(q)
    k = cos_sin.rotate(k)
    mixed = hax.named(attend(q.array, k.array, v.array).astype(x.dtype), q.axes)
    return attention.o_proj(mixed.flatten_axes(("kv_head", "q_heads_per_group"), "heads"))


def _tokens_first(x: hax.NamedArray) -> hax.NamedArray:
    return x.rearrange((*_TOKENS, ...))


def _by_rows(x: hax.NamedArray, mesh: AnyMesh) -> hax.NamedArray:
    x = _tokens_first(x)
    return hax.named(jax.lax.with_sharding_constraint(x.array, by_rows(mesh)), x.axes)


class _Through(eqx.Module):
    """A linear layer whose product is a kernel's."""

    linear: hax.nn.Linear
    dense: Dense = eqx.field(static=True)

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        return self.dense(self.linear, x)


def _with_dense(layer: Layer, dense: Dense) -> Layer:
    def is_linear(node: object) -> bool:
        return isinstance(node, hax.nn.Linear)

    def routed(node: object) -> object:
        return _Through(node, dense) if is_linear(node) else node

    return jax.tree.map(routed, layer, is_leaf=is_linear)
