"""Matmuls with 8-bit weights on a CPU.

XLA widens a whole matrix before it multiplies there, and does that for most of a model's matrices
at once. So these loop over tiles of a weight's rows, which are widened in the processor's cache.
"""

import math

import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from slicerl.kernels.matmul import matmul_tokens_last
from slicerl.kernels.quantization import Quantized, QuantizedLinear

_TILE_ROWS = 256


def quantized_matmul(
    weight: Quantized, x: Float[Array, "*batch inner token"]
) -> Float32[Array, "*batch out token"]:
    """Returns `weight @ x`. The last tile overlaps the one before it, to fit."""
    *batch, out, _ = weight.shape
    # XLA would take the body out of a loop of one step.
    tiles = max(2, math.ceil(out / _TILE_ROWS))
    rows = math.ceil(out / tiles)

    def fill_tile(number: Array, result: Array) -> Array:
        values = jax.lax.dynamic_slice_in_dim(weight.values, number * rows, rows, -2)
        product = matmul_tokens_last(values.astype(x.dtype), x)
        return jax.lax.dynamic_update_slice_in_dim(result, product, number * rows, -2)

    zeros = jnp.zeros((*batch, out, x.shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, tiles, fill_tile, zeros) * weight.scale[..., None]


def quantized_dense(linear: QuantizedLinear, x: hax.NamedArray) -> hax.NamedArray:
    """Applies a linear layer."""
    return linear.applied(lambda inputs, weight: quantized_matmul(weight, inputs.T).T, x)
