"""A linear layer in float8 on a GPU, whose tensor cores multiply that type twice as fast.

That needs the layer's input in float8 too, with a scale for each token. Its rounding adds to the
sampler's gap, and takes launches of its own, so it is done only where arithmetic is the limit.
Inputs are never rounded to int8, whose even steps lose too much beside a token's few large entries.
"""

import math

import haliax as hax
import jax.numpy as jnp

from slicerl.kernels.quantization import DTYPES, QuantizedLinear, quantize

_LEAST_TOKENS = 128
_LEAST_WEIGHTS = 2**23
# XLA would copy a weight of any other shape, to pad it for cuBLAS.
_ALIGNMENT = 16


def quantized_dense(linear: QuantizedLinear, x: hax.NamedArray, chips: int) -> hax.NamedArray:
    """Applies a linear layer that so many `chips` divide between them."""
    inner, out = hax.axis_size(linear.In), hax.axis_size(linear.Out)
    is_aligned = math.gcd(inner, out) % (_ALIGNMENT * chips) == 0
    is_large = x.size // inner >= _LEAST_TOKENS and inner * out // chips >= _LEAST_WEIGHTS
    if linear.weight.dtype != DTYPES["float8"] or not (is_aligned and is_large):
        return linear(x)

    token_axes = hax.eliminate_axes(x.axes, linear.In)
    inputs = x.rearrange(hax.concat_axis_specs(token_axes, linear.In)).array.reshape(-1, inner)
    tokens = quantize(inputs, linear.weight.dtype)
    weight = linear.weight.array.reshape(out, inner)
    product = jnp.einsum("ti,oi->to", tokens.values, weight, preferred_element_type=x.dtype)
    axes = hax.concat_axis_specs(token_axes, linear.Out)
    unscaled = (product * tokens.scale[:, None]).reshape([axis.size for axis in axes])
    return linear.finished(hax.named(unscaled, axes), x.dtype)
