"""A scan over layers whose backward pass adds each layer's gradient straight into a running sum.

Left to itself, JAX zeroes a stack as large as the weights, fills it layer by layer, and only then can it be added.
Here the stack of weights rides in the scan's carry, unused, so that its cotangent can ride back as the sum.
"""

from collections.abc import Callable
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp

type _Arrays = list[jax.Array]


def fold_summing[X](
    step: Callable[[Any, X], X], x: X, stack: hax.nn.Stacked, so_far: hax.nn.Stacked, keep: Any
) -> X:
    """Applies `step(layer, x)` for each layer. The gradient of `stack` comes out with `so_far` added to it."""
    weights = jax.tree.leaves(stack)
    one_layer = jax.tree.structure(jax.eval_shape(lambda: stack.get_layer(0)))

    def visit(
        carry: tuple[X, _Arrays], inputs: tuple[jax.Array, _Arrays]
    ) -> tuple[tuple[X, _Arrays], None]:
        rider, layer = _credit(carry[1], *inputs)
        return (step(jax.tree.unflatten(one_layer, layer), carry[0]), rider), None

    inputs = jnp.arange(stack.Block.size), jax.lax.stop_gradient(weights)
    (x, rider), _ = jax.lax.scan(
        jax.checkpoint(visit, policy=keep, prevent_cse=False), (x, weights), inputs
    )
    return _start_from(x, rider, jax.tree.leaves(so_far))


@jax.custom_vjp
def _credit(rider: _Arrays, number: jax.Array, layer: _Arrays) -> tuple[_Arrays, _Arrays]:
    return rider, layer


def _add_layer(number: jax.Array, incoming: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, None, None]:
    def add(total: jax.Array, more: jax.Array) -> jax.Array:
        # XLA adds in place only if both slices have the very same index, which a check for negatives would undo.
        before = jax.lax.dynamic_index_in_dim(total, number, allow_negative_indices=False)
        return jax.lax.dynamic_update_index_in_dim(
            total, before + more, number, 0, allow_negative_indices=False
        )

    sums = list(map(add, *incoming))
    return sums, None, None


_credit.defvjp(lambda rider, number, layer: ((rider, layer), number), _add_layer)


@jax.custom_vjp
def _start_from(x: Any, rider: _Arrays, so_far: _Arrays) -> Any:
    return x


_start_from.defvjp(lambda x, rider, so_far: (x, so_far), lambda so_far, of_x: (of_x, so_far, None))
