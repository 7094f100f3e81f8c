"""A scan over layers whose backward pass adds each layer's gradient straight into a running sum.

Left to itself, JAX zeroes a stack as large as the weights, fills it layer by layer, and only then
can it be added. Here the stack of weights rides in the scan's carry, unused, so that its cotangent
can ride back as the sum.
"""

from collections.abc import Callable, Sequence

import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from slicerl.kernels.interface import LayerStack

type _Arrays = list[Array]
type _Carry = tuple[hax.NamedArray, list[_Arrays]]


def scan_summing(
    x: hax.NamedArray, stacks: Sequence[LayerStack], worth_keeping: Callable[..., bool]
) -> tuple[hax.NamedArray, list[PyTree]]:
    weights = [jax.tree.leaves(stack.layers) for stack in stacks]
    visits = [
        jax.checkpoint(_visit(stack), policy=worth_keeping, prevent_cse=False) for stack in stacks
    ]

    def period(carry: _Carry, numbered: tuple[Array, list, list]) -> tuple[_Carry, list[PyTree]]:
        x, riders = carry
        number, layers, inputs = numbered
        ridden, outputs = [], []
        for visit, rider, layer, given in zip(visits, riders, layers, inputs, strict=True):
            x, rider, output = visit(x, rider, number, layer, given)
            ridden.append(rider)
            outputs.append(output)
        return (x, ridden), outputs

    numbers = jnp.arange(stacks[0].layers.Block.size)
    numbered = numbers, jax.lax.stop_gradient(weights), [stack.inputs for stack in stacks]
    (x, riders), outputs = jax.lax.scan(period, (x, weights), numbered)
    totals = [jax.tree.leaves(stack.gradient_sum) for stack in stacks]
    return _start_from(x, riders, totals), outputs


def _visit(stack: LayerStack) -> Callable[..., tuple[hax.NamedArray, _Arrays, PyTree]]:
    def visit(
        x: hax.NamedArray, rider: _Arrays, number: Array, layer: _Arrays, given: PyTree
    ) -> tuple[hax.NamedArray, _Arrays, PyTree]:
        rider, layer = _credit(rider, number, layer)
        x, output = stack.step(stack.layer(layer), x, given)
        return x, rider, output

    return visit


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
def _start_from(x: hax.NamedArray, riders: list[_Arrays], totals: list[_Arrays]) -> hax.NamedArray:
    """Does nothing. Its backward pass makes the `totals` the riders' first gradients."""
    return x


_start_from.defvjp(lambda x, rider, total: (x, total), lambda total, of_x: (of_x, total, None))
