"""A scan over layers whose backward pass adds each layer's gradient straight into a running sum.

Left to itself, JAX zeroes a stack as large as the weights, fills it layer by layer, and only then
can it be added. Here the stack of weights rides in the scan's carry, unused, so that its cotangent
can ride back as the sum.
"""

from collections.abc import Callable

import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.interface import LayerStep

type _Arrays = list[Array]
type _Carry = tuple[hax.NamedArray, _Arrays]


def scan_summing(
    step: LayerStep,
    x: hax.NamedArray,
    layers: hax.nn.Stacked,
    gradient_sum: hax.nn.Stacked,
    worth_keeping: Callable[..., bool],
) -> hax.NamedArray:
    weights = jax.tree.leaves(layers)
    one_layer = jax.tree.structure(jax.eval_shape(lambda: layers.get_layer(0)))

    def visit(carry: _Carry, numbered: tuple[Array, _Arrays]) -> tuple[_Carry, None]:
        x, rider = carry
        rider, layer = _credit(rider, *numbered)
        x = step(jax.tree.unflatten(one_layer, layer), x)
        return (x, rider), None

    recomputed = jax.checkpoint(visit, policy=worth_keeping, prevent_cse=False)
    numbered = jnp.arange(layers.Block.size), jax.lax.stop_gradient(weights)
    (x, rider), _ = jax.lax.scan(recomputed, (x, weights), numbered)
    return _start_from(x, rider, jax.tree.leaves(gradient_sum))


@jax.custom_vjp
def _credit(rider: _Arrays, number: Array, layer: _Arrays) -> tuple[_Arrays, _Arrays]:
    """Does nothing. Its backward pass adds the layer's gradient to the rider's, at `number`."""
    return rider, layer


def _add_layer(number: Array, incoming: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, None, None]:
    def add(total: Array, more: Array) -> Array:
        # XLA adds in place only at the very same index, which a check for negatives would undo.
        before = jax.lax.dynamic_index_in_dim(total, number, allow_negative_indices=False)
        return jax.lax.dynamic_update_index_in_dim(
            total, before + more, number, 0, allow_negative_indices=False
        )

    of_rider, of_layer = incoming
    return jax.tree.map(add, of_rider, of_layer), None, None


_credit.defvjp(lambda rider, number, layer: ((rider, layer), number), _add_layer)


@jax.custom_vjp
def _start_from(x: hax.NamedArray, rider: _Arrays, total: _Arrays) -> hax.NamedArray:
    """Does nothing. Its backward pass makes `total` the rider's first gradient."""
    return x


_start_from.defvjp(lambda x, rider, total: (x, total), lambda total, of_x: (of_x, total, None))
