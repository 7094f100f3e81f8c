"""Matmuls with a weight that is stored as [out, inner], as Hugging Face stores it.

`matmul` and `training_dense` serve every set. The others lay out their operands as XLA's CPU back
end runs them fastest, and use optimisation barriers to keep XLA from undoing that.
"""

import functools
import math
from collections.abc import Callable

import haliax as hax
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float, Float32

from slicerl.kernels.accumulation import TrainingWeight, read

type _Axes = tuple[hax.Axis, ...]
type _Inputs = Float[Array, "token inner"]
type _Weight = Float[Array, "out inner"]
type _Outputs = Float[Array, "token out"]
type _Transpose = Callable[[Array], Array]


def matmul(x: Float[Array, "... inner"], weight: _Weight) -> Float32[Array, "... out"]:
    """Returns `x @ weight.T`, accumulated in float32."""
    flat = x.reshape(-1, x.shape[-1])
    result = jnp.einsum("ti,oi->to", flat, weight, preferred_element_type=jnp.float32)
    return result.reshape(*x.shape[:-1], -1)


def matmul_tokens_last(
    weight: Float[Array, "*batch out inner"], x: Float[Array, "*batch inner token"]
) -> Float32[Array, "*batch out token"]:
    """Returns `weight @ x`, which a CPU computes faster than `matmul` if there are few tokens.

    XLA repacks the right operand of a matmul. This way round, it reads the weight as it lies.
    """
    return barrier(jnp.matmul(weight, barrier(x), preferred_element_type=jnp.float32))


def transposed(array: Float[Array, "*batch a b"]) -> Float[Array, "*batch b a"]:
    """Returns a transposed copy. XLA would fold `.mT` into the next matmul, and slow that down."""
    # Without the extra axis, XLA copies the array twice.
    return barrier(barrier(array)[None].mT[0])


def cpu_decoding_dense(linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    """Applies a linear layer with `matmul_tokens_last`.

    The result keeps the tokens last, so that an MLP does not transpose them there and back.
    """
    token_axes, in_axes, out_axes = _axes(linear, x)
    inner = math.prod(axis.size for axis in in_axes)
    inputs = x.rearrange((*in_axes, *token_axes)).array.reshape(inner, -1)
    outputs = matmul_tokens_last(linear.weight.array.reshape(-1, inner), inputs)
    return _named_with_bias(linear, outputs.astype(x.dtype), (*out_axes, *token_axes))


def training_dense(
    linear: hax.nn.Linear, x: hax.NamedArray, transpose: _Transpose = jnp.transpose
) -> hax.NamedArray:
    """Applies a linear layer as one matmul, and its gradient's matmul adds straight to the sum.

    That gradient is never rounded, so this is for one chip: several would exchange it in float32.
    """
    weight = linear.weight.array
    if not isinstance(weight, TrainingWeight):
        return linear(x)
    token_axes, in_axes, out_axes = _axes(linear, x)
    inner = math.prod(axis.size for axis in in_axes)
    inputs = x.rearrange((*token_axes, *in_axes)).array.reshape(-1, inner)
    outputs = _summing_matmul(transpose, inputs, weight)
    return _named_with_bias(linear, outputs, (*token_axes, *out_axes))


def _axes(linear: hax.nn.Linear, x: hax.NamedArray) -> tuple[_Axes, _Axes, _Axes]:
    """Returns the axes of the tokens, of the layer's input, and of its output."""
    axes = tuple(map(hax.Axis, linear.weight.axis_names, linear.weight.array.shape))
    split = -1 if isinstance(linear.In, hax.Axis) else -len(linear.In)
    out_axes, in_axes = axes[:split], axes[split:]
    token_axes = tuple(axis for axis in x.axes if axis not in in_axes)
    return token_axes, in_axes, out_axes


def _named_with_bias(linear: hax.nn.Linear, outputs: Array, axes: _Axes) -> hax.NamedArray:
    named = hax.named(outputs.reshape([axis.size for axis in axes]), axes)
    return named if linear.bias is None else named + read(linear.bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summing_matmul(transpose: _Transpose, x: _Inputs, weight: TrainingWeight) -> _Outputs:
    return jnp.einsum("ti,oi->to", x, read(weight).reshape(-1, x.shape[1]))


def _forward(
    transpose: _Transpose, x: _Inputs, weight: TrainingWeight
) -> tuple[_Outputs, tuple[_Inputs, TrainingWeight]]:
    return _summing_matmul(transpose, x, weight), (x, weight)


def _backward(
    transpose: _Transpose, residuals: tuple[_Inputs, TrainingWeight], grad_out: _Outputs
) -> tuple[_Inputs, None]:
    x, weight = residuals
    weight.add_gradient(jnp.matmul(transpose(grad_out), x, preferred_element_type=jnp.float32))
    return grad_out @ read(weight).reshape(-1, x.shape[1]), None


_summing_matmul.defvjp(_forward, _backward)
