"""The one walk through the layers. Training, prefill and decoding differ only in the attention they pass in."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haliax as hax
import jax
from jax.sharding import Mesh
from levanter.models.llama import LlamaDecoderLayer, LlamaLMHeadModel

from slicerl.devices.mesh import by_rows
from slicerl.model.cpu_dots import Product, with_product
from slicerl.model.in_place import fold_summing
from slicerl.model.rotary import Turns, rotate

type Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes scaled queries [row, token, kv_head, group, size], and keys and values with no group axis."""

_TOKENS = ("batch", "position")


def scanned(
    model: LlamaLMHeadModel,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    mesh: Mesh,
    product: Product | None,
    keep: Any,
    so_far: LlamaLMHeadModel | None = None,
) -> jax.Array:
    """The final hidden states of a model with stacked layers. `keep` is the policy for what is not recomputed.

    `so_far` is a gradient in the model's shape. The gradient of the stacked layers then comes out added to it.
    """
    stack = model.transformer.layers
    # Looked up in float32, so that the many gradients of a frequent token are summed in float32.
    table = model.embeddings.token_embeddings.weight
    precise = eqx.tree_at(
        lambda m: m.embeddings.token_embeddings.weight, model, table.astype("float32")
    )
    x, turns = _embed(precise, stack.stacked, tokens, positions)

    def step(layer: LlamaDecoderLayer, x: hax.NamedArray) -> hax.NamedArray:
        return _layer(layer, x, turns, attend, mesh, product)

    x = x.astype(table.dtype)
    if so_far is None:
        recomputed = eqx.filter_checkpoint(step, policy=keep, prevent_cse=False)
        x = hax.fold(lambda x, layer: recomputed(layer, x), stack.Block)(x, stack.stacked)
    else:
        x = fold_summing(step, x, stack, so_far.transformer.layers, keep)
    return model.transformer.norm(x).array


def unrolled[Cache](
    model: LlamaLMHeadModel,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Callable[[Cache, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Cache]],
    mesh: Mesh,
    product: Product | None,
    caches: list[Cache],
) -> tuple[jax.Array, list[Cache]]:
    """The final hidden states of a model with separate layers, and each layer's cache as `attend` left it."""
    layers = model.transformer.layers.blocks
    x, turns = _embed(model, layers[0], tokens, positions)

    # A jit, so that one layer is traced for all of them.
    @eqx.filter_jit
    def step(
        layer: LlamaDecoderLayer, x: hax.NamedArray, cache: Cache
    ) -> tuple[hax.NamedArray, Cache]:
        def attend_here(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            nonlocal cache
            mixed, cache = attend(cache, q, k, v)
            return mixed

        return _layer(layer, x, turns, attend_here, mesh, product), cache

    updated = []
    for layer, cache in zip(layers, caches, strict=True):
        x, cache = step(layer, x, cache)
        updated.append(cache)
    return model.transformer.norm(x).array, updated


def _embed(
    model: LlamaLMHeadModel, layer: LlamaDecoderLayer, tokens: jax.Array, positions: jax.Array
) -> tuple[hax.NamedArray, Turns]:
    turns = layer.self_attn.rot_embs.turns(hax.named(positions, _TOKENS))
    return model.embeddings.embed(hax.named(tokens, _TOKENS)), turns


def _layer(
    layer: LlamaDecoderLayer,
    x: hax.NamedArray,
    turns: Turns,
    attend: Attend,
    mesh: Mesh,
    product: Product | None,
) -> hax.NamedArray:
    layer = with_product(layer, product) if product else layer
    attention = layer.self_attn
    x = _by_rows(x, mesh)
    normed = layer.input_layernorm(x)
    q, k, v = (
        p(normed).rearrange((*_TOKENS, ...))
        for p in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if attention.q_norm is not None:
        q, k = attention.q_norm(q), attention.k_norm(k)
    scale = 1 / math.sqrt(q.axis_size("head_size"))
    q, k = rotate(q, (turns[0] * scale, turns[1] * scale)), rotate(k, turns)
    mixed = hax.named(attend(q.array, k.array, v.array).astype(x.dtype), q.axes)
    x = _by_rows(
        x + attention.o_proj(mixed.flatten_axes(("kv_head", "q_heads_per_group"), "heads")), mesh
    )
    return _by_rows(x + layer.mlp(layer.post_attention_layernorm(x)), mesh)


def _by_rows(x: hax.NamedArray, mesh: Mesh) -> hax.NamedArray:
    x = x.rearrange((*_TOKENS, ...))
    return hax.named(jax.lax.with_sharding_constraint(x.array, by_rows(mesh)), x.axes)
