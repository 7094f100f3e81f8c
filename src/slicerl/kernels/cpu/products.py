"""Matrix products laid out for XLA's CPU back end. Barriers keep XLA from undoing that."""

import math
from typing import NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float, Float32

from slicerl.kernels.xla.product import product


def training_dense(linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    flat = _flatten(linear, x)
    inputs = x.array.reshape(-1, flat.weight.shape[1])
    outputs = _training_product(inputs, flat.weight).astype(x.dtype)
    return _biased(linear, outputs, (*flat.tokens, *flat.outward))


def decoding_dense(linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    """The tokens stay last, or XLA would transpose an MLP's activations there and back."""
    flat = _flatten(linear, x)
    inputs = x.rearrange((*flat.inward, *flat.tokens)).array.reshape(flat.weight.shape[1], -1)
    outputs = tokens_last(flat.weight, inputs).astype(x.dtype)
    return _biased(linear, outputs, (*flat.outward, *flat.tokens))


def tokens_last(
    weight: Float[Array, "out inner"], x: Float[Array, "inner token"]
) -> Float32[Array, "out token"]:
    """With 32 tokens this runs at twice the rate of `x @ W.T`, which first repacks the weights."""
    return barrier(jnp.dot(weight, barrier(x), preferred_element_type=jnp.float32))


def transposed_product(a: Array, b: Array) -> Array:
    """`a.mT @ b`. Transposing is slow here, so it is done to the narrower side."""
    if a.shape[-1] > b.shape[-1]:
        return barrier(barrier(b.mT) @ a).mT
    return a.mT @ b


@jax.custom_vjp
def _training_product(x: Array, weight: Array) -> Array:
    return product(x, weight)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return product(x, weight), (x, weight)


def _backward(inputs: tuple[Array, Array], of_output: Array) -> tuple[Array, Array]:
    x, weight = inputs
    of_x = of_output @ weight
    of_weight = transposed_product(of_output, x)
    return of_x.astype(x.dtype), of_weight.astype(weight.dtype)


_training_product.defvjp(_forward, _backward)


class _Flat(NamedTuple):
    """A linear layer's weight as a matrix, and the axes that were folded to make a product."""

    weight: Float[Array, "out inner"]
    outward: tuple[hax.Axis, ...]
    inward: tuple[hax.Axis, ...]
    tokens: tuple[hax.Axis, ...]


def _flatten(linear: hax.nn.Linear, x: hax.NamedArray) -> _Flat:
    split = -1 if isinstance(linear.In, hax.Axis) else -len(linear.In)
    inward = linear.weight.axes[split:]
    return _Flat(
        weight=linear.weight.array.reshape(-1, math.prod(axis.size for axis in inward)),
        outward=linear.weight.axes[:split],
        inward=inward,
        tokens=tuple(axis for axis in x.axes if axis not in inward),
    )


def _biased(linear: hax.nn.Linear, outputs: Array, axes: tuple[hax.Axis, ...]) -> hax.NamedArray:
    named = hax.named(outputs.reshape([axis.size for axis in axes]), axes)
    return named if linear.bias is None else named + linear.bias
