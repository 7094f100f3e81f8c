"""Training's products, laid out for XLA's CPU back end. Barriers keep XLA from undoing that."""

import math
from collections.abc import Callable

import haliax as hax
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from slicerl.kernels.xla import product

# Part: A Haliax linear layer as one matrix product.

type Product = Callable[[Float[Array, "token inner"], Float[Array, "out inner"]], Array]


def flat_dense(product: Product, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    split = -1 if isinstance(linear.In, hax.Axis) else -len(linear.In)
    outward, inward = linear.weight.axes[:split], linear.weight.axes[split:]
    tokens = tuple(axis for axis in x.axes if axis not in inward)
    inner = math.prod(axis.size for axis in inward)
    inputs = x.rearrange((*tokens, *inward)).array.reshape(-1, inner)
    outputs = product(inputs, linear.weight.array.reshape(-1, inner)).astype(x.dtype)
    axes = (*tokens, *outward)
    named = hax.named(outputs.reshape([axis.size for axis in axes]), axes)
    return named if linear.bias is None else named + linear.bias


def training_dense(linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    return flat_dense(_training_product, linear, x)


def decoding_product(x: Array, weight: Array) -> Array:
    """With 32 tokens this runs at twice the rate of `x @ W.T`, which first repacks the weights."""
    return barrier(jnp.dot(weight, barrier(x.T), preferred_element_type=jnp.float32)).T


def transposed(array: Float[Array, "*batch a b"]) -> Float[Array, "*batch b a"]:
    """A copy. XLA would fold a plain transpose into the next product, which then runs slower."""
    # Without the extra axis, XLA copies it twice.
    return barrier(barrier(array)[None].mT[0])


@jax.custom_vjp
def _training_product(x: Array, weight: Array) -> Array:
    return product(x, weight)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return product(x, weight), (x, weight)


def _backward(inputs: tuple[Array, Array], of_output: Array) -> tuple[Array, Array]:
    x, weight = inputs
    of_x = of_output @ weight
    of_weight = transposed(of_output) @ x
    return of_x.astype(x.dtype), of_weight.astype(weight.dtype)


_training_product.defvjp(_forward, _backward)
