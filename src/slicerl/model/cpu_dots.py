"""Matrix products for a model's linear layers, laid out for XLA's CPU back end. Barriers keep XLA from undoing that."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

type Product = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes inputs [token, in] and weights [out, in], and gives [token, out]."""


def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32)


def for_few_tokens(x: jax.Array, weight: jax.Array) -> jax.Array:
    """With 32 tokens, `W @ x.T` runs at twice the rate of `x @ W.T`, which first repacks all the weights."""
    return barrier(jnp.dot(weight, barrier(x.T), preferred_element_type=jnp.float32)).T


def transposed_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.mT @ b`. Transposing is slow here, so it is done to the narrower side."""
    return barrier(barrier(b.mT) @ a).mT if a.shape[-1] > b.shape[-1] else a.mT @ b


@jax.custom_vjp
def for_training(x: jax.Array, weight: jax.Array) -> jax.Array:
    return plain(x, weight)


def _backward(
    inputs: tuple[jax.Array, jax.Array], of_output: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weight = inputs
    return (of_output @ weight).astype(x.dtype), transposed_product(of_output, x).astype(
        weight.dtype
    )


for_training.defvjp(lambda x, weight: (plain(x, weight), (x, weight)), _backward)


class _Linear(eqx.Module):
    linear: hax.nn.Linear
    product: Product = eqx.field(static=True)

    def __call__(self, x: hax.NamedArray, *, key: Any = None) -> hax.NamedArray:
        weight, bias = self.linear.weight, self.linear.bias
        split = -1 if isinstance(self.linear.In, hax.Axis) else -len(self.linear.In)
        outward, inward = weight.axes[:split], weight.axes[split:]
        tokens = tuple(axis for axis in x.axes if axis not in inward)
        width = math.prod(axis.size for axis in inward)
        matrix = weight.array.reshape(-1, width)
        if self.product is for_few_tokens:
            # The tokens stay last, or XLA would transpose an MLP's activations there and back.
            flat = self.product(
                x.rearrange((*inward, *tokens)).array.reshape(width, -1).T, matrix
            ).T
            axes = (*outward, *tokens)
        else:
            flat, axes = self.product(x.array.reshape(-1, width), matrix), (*tokens, *outward)
        y = hax.named(flat.astype(x.dtype).reshape([axis.size for axis in axes]), axes)
        return y if bias is None else y + bias


def with_product[Layers](layers: Layers, product: Product) -> Layers:
    def is_linear(node: object) -> bool:
        return isinstance(node, hax.nn.Linear)

    return jax.tree.map(
        lambda node: _Linear(node, product) if is_linear(node) else node, layers, is_leaf=is_linear
    )
