"""Decoding's products, laid out for XLA's CPU back end. Barriers keep XLA from undoing that."""

import haliax as hax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float, Float32

from slicerl.kernels.cpu.flat_linear import biased, flatten


def decoding_dense(linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
    """The tokens stay last, or XLA would transpose an MLP's activations there and back."""
    flat = flatten(linear, x)
    inputs = x.rearrange((*flat.inward, *flat.tokens)).array.reshape(flat.weight.shape[1], -1)
    outputs = tokens_last(flat.weight, inputs).astype(x.dtype)
    return biased(linear, outputs, (*flat.outward, *flat.tokens))


def tokens_last(
    weight: Float[Array, "out inner"], x: Float[Array, "inner token"]
) -> Float32[Array, "out token"]:
    """With 32 tokens this runs at twice the rate of `x @ W.T`, which first repacks the weights."""
    return barrier(jnp.dot(weight, barrier(x), preferred_element_type=jnp.float32))
