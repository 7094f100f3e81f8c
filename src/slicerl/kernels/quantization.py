"""Arrays in 8 bits, and the linear layers that multiply by them.

Quantisation is symmetric: each row is divided by a scale of its own, which takes its largest entry
to the type's largest value. The scale of a weight's row belongs to one output, so a matmul reads
the 8-bit values as they are, and scales its result. A TPU's compiler widens the values inside
the matmul.
"""

from collections.abc import Callable

import equinox as eqx
import haliax as hax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, PRNGKeyArray, Shaped

DTYPES = {"int8": np.dtype(jnp.int8), "float8": np.dtype(jnp.float8_e4m3fn)}
"""The types that `sampling.quantize_weights` and `sampling.quantize_cache` name."""

# Keeps the scale of a row of zeros above zero.
_LEAST_PEAK = 1e-20


class Quantized(eqx.Module):
    """An array whose rows are 8-bit `values` times a `scale` for each."""

    values: Shaped[Array, "*row entry"]
    scale: Float32[Array, "*row"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def widened(self, dtype: DTypeLike) -> Float[Array, "*row entry"]:
        """Returns the array that this stands for."""
        return (self.values.astype(jnp.float32) * self.scale[..., None]).astype(dtype)


type Matrix = Float[Array, "out inner"] | Quantized


def quantize(
    x: Float[Array, "*shape"], dtype: DTypeLike, axis: int | tuple[int, ...] = -1
) -> Quantized:
    """Rounds an array to one of the `DTYPES`. The entries along `axis` share a scale."""
    wide = x.astype(jnp.float32)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    scale = jnp.maximum(jnp.abs(wide).max(axis), _LEAST_PEAK) * (1 / largest)
    values = wide / jnp.expand_dims(scale, axis)
    if is_integer:
        values = jnp.floor(values + 0.5)  # Triton kernels have no `round`.
    return Quantized(values.astype(dtype), scale)


class QuantizedLinear(hax.nn.Linear):
    """A linear layer whose weight is in 8 bits, with a scale for each output."""

    weight_scale: hax.NamedArray = eqx.field(kw_only=True)

    def __call__(
        self, inputs: hax.NamedArray, *, key: PRNGKeyArray | None = None
    ) -> hax.NamedArray:
        return self.applied(lambda x, weight: widening_matmul(x, weight, x.dtype), inputs)

    def applied(
        self, matmul: Callable[[Array, Quantized], Array], x: hax.NamedArray
    ) -> hax.NamedArray:
        """Applies the layer with `matmul`, which returns [token, inner] times the weight's rows."""
        token_axes = hax.eliminate_axes(x.axes, self.In)
        inner = hax.axis_size(self.In)
        inputs = x.rearrange(hax.concat_axis_specs(token_axes, self.In)).array.reshape(-1, inner)
        weight = Quantized(self.weight.array.reshape(-1, inner), self.weight_scale.array.ravel())
        axes = (*token_axes, *self.weight_scale.axes)
        outputs = matmul(inputs, weight).astype(x.dtype).reshape([axis.size for axis in axes])
        named = hax.named(outputs, axes)
        return named if self.bias is None else named + self.bias


def widening_matmul(
    x: Float[Array, "token inner"], weight: Quantized, dtype: DTypeLike = jnp.float32
) -> Float32[Array, "token out"]:
    """Returns `x @ weight.T`. Chips that divide the sum between them exchange it in `dtype`."""
    values = weight.values.astype(x.dtype)
    return jnp.einsum("ti,oi->to", x, values, preferred_element_type=dtype) * weight.scale
