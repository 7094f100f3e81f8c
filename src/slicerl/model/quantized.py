"""The form of a decoder whose matrices are in 8 bits, as a sampler may hold it.

Each such matrix has one more array beside it, `weight_scale`, whose axes are the matrix's outputs.
So a scale is named, sharded and sent as a bias is. Routers, norms, biases, the delta rule's filters
and LoRA's adapters are small, and stay as they are. So does the matrix that latent attention
absorbs, since it is multiplied from both sides.

The embedding and the head are int8 with either type. Their errors go straight into the logits, and
in float8 they alone would nearly double the gap between the sampler and the learner.
"""

import dataclasses
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from slicerl.kernels.quantization import DTYPES, QuantizedLinear
from slicerl.model.decoder import Decoder
from slicerl.model.layers.experts import RoutedMlps
from slicerl.model.layers.latent import LatentAttention
from slicerl.model.layers.projections import Parameters
from slicerl.model.spec import is_buffer
from slicerl.types import unscaled


class _QuantizedEmbedding(hax.nn.Embedding):
    """An embedding in 8 bits, with a scale for each token. It gives float32."""

    weight_scale: hax.NamedArray = eqx.field(kw_only=True)

    def embed(self, input_ids: hax.NamedArray) -> hax.NamedArray:
        rows = self.weight.take(self.Vocab, input_ids).astype(jnp.float32)
        return rows * self.weight_scale.take(self.Vocab, input_ids)


def with_scales(model: Decoder, quantize: str) -> Decoder:
    """Returns the model's structure in 8 bits, for a `Skeleton`. The new arrays hold zeros.

    Call it before any adapter is added.
    """

    def zeros(weight: hax.NamedArray, inputs: hax.AxisSpec) -> dict[str, hax.NamedArray]:
        outputs = hax.eliminate_axes(weight.axes, inputs)
        dtype = DTYPES["int8" if weight.has_axis("vocab") else quantize]
        return {
            "weight": hax.zeros(weight.axes, dtype),
            "weight_scale": hax.zeros(outputs, jnp.float32),
        }

    def in_experts(projection: Parameters) -> Parameters:
        weight = projection.weight
        return dataclasses.replace(projection, **zeros(weight, weight.axes[-1]))

    def visit(node: object) -> Any:
        if isinstance(node, hax.nn.Linear):
            return QuantizedLinear(**vars(node) | zeros(node.weight, node.In))
        if isinstance(node, hax.nn.Embedding):
            return _QuantizedEmbedding(**vars(node) | zeros(node.weight, node.Embed))
        if isinstance(node, RoutedMlps):
            return node.map(in_experts)
        if isinstance(node, LatentAttention):
            parts = {name: visit(part) for name, part in vars(node).items() if name != "kv_b_proj"}
            return dataclasses.replace(node, **parts)
        return node

    kinds = hax.nn.Linear | hax.nn.Embedding | RoutedMlps | LatentAttention | hax.NamedArray
    return jax.tree.map(visit, model, is_leaf=lambda node: isinstance(node, kinds))


def stored_dtype(name: str, array: Array) -> np.dtype | None:
    """Returns the type of an array of `with_scales`, or None if it has that of the computation."""
    if is_buffer(name):
        return np.dtype(np.float32)
    return array.dtype if unscaled(name) != name or array.dtype in DTYPES.values() else None
