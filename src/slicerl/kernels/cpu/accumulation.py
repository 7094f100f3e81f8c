"""Sums a step's gradients over its microbatches on a CPU, with as little new memory as possible.

`scan_summing_gradients` adds each layer's gradient straight into the sum, which halves the
temporary memory. `BufferReusingJit` puts each microbatch's activations where the last one's were.
"""

from collections.abc import Callable, Sequence

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Int, PyTree

from slicerl.kernels.interface import LayerStack

SAVE_FOR_BACKWARD = "save_for_backward"
"""The `checkpoint_name` of results that this set saves for the backward pass, beside matmuls'."""

type _Arrays = list[Array]
type _Carry = tuple[hax.NamedArray, list[_Arrays]]


def scan_summing_gradients(
    x: hax.NamedArray, stacks: Sequence[LayerStack], remat_policy: Callable[..., bool]
) -> tuple[hax.NamedArray, list[PyTree]]:
    """Scans over the layers, and in the backward pass adds their gradients to `gradient_sum`.

    Left to itself, JAX zeroes an array as large as the weights and fills it layer by layer, and
    only then can that be added. Here the scan carries the stacked weights along as a `carrier`,
    which the forward pass never reads. The backward pass carries their cotangent in turn. That
    starts as `gradient_sum`, and each layer adds its own gradient to it in place.
    """
    weights = [jax.tree.leaves(stack.layers) for stack in stacks]
    steps = [
        jax.checkpoint(_step(stack), policy=remat_policy, prevent_cse=False) for stack in stacks
    ]

    def one_of_each(carry: _Carry, entry: tuple[Array, list, list]) -> tuple[_Carry, list[PyTree]]:
        x, carriers = carry
        number, layers, all_inputs = entry
        new_carriers, outputs = [], []
        for step, carrier, layer, inputs in zip(steps, carriers, layers, all_inputs, strict=True):
            x, carrier, output = step(x, carrier, number, layer, inputs)
            new_carriers.append(carrier)
            outputs.append(output)
        return (x, new_carriers), outputs

    numbers = jnp.arange(stacks[0].layers.Block.size)
    entries = numbers, jax.lax.stop_gradient(weights), [stack.inputs for stack in stacks]
    (x, carriers), outputs = jax.lax.scan(one_of_each, (x, weights), entries)
    sums = [jax.tree.leaves(stack.gradient_sum) for stack in stacks]
    return _seed_gradients(x, carriers, sums), outputs


def _step(stack: LayerStack) -> Callable[..., tuple[hax.NamedArray, _Arrays, PyTree]]:
    def step(
        x: hax.NamedArray, carrier: _Arrays, number: Array, layer: _Arrays, inputs: PyTree
    ) -> tuple[hax.NamedArray, _Arrays, PyTree]:
        carrier, layer = _redirect_gradient(carrier, number, layer)
        x, output = stack.step(stack.layer(layer), x, inputs)
        return x, carrier, output

    return step


@jax.custom_vjp
def _redirect_gradient(
    carrier: _Arrays, number: Int[Array, ""], layer: _Arrays
) -> tuple[_Arrays, _Arrays]:
    """Does nothing. Its backward pass adds the layer's gradient to the carrier's, at `number`."""
    return carrier, layer


def _add_layer_gradient(
    number: Int[Array, ""], grads: tuple[_Arrays, _Arrays]
) -> tuple[_Arrays, None, None]:
    def add(total: Array, more: Array) -> Array:
        # XLA adds in place only at the very same index, which a check for negatives would undo.
        before = jax.lax.dynamic_index_in_dim(total, number, allow_negative_indices=False)
        return jax.lax.dynamic_update_index_in_dim(
            total, before + more, number, 0, allow_negative_indices=False
        )

    grad_carrier, grad_layer = grads
    return jax.tree.map(add, grad_carrier, grad_layer), None, None


_redirect_gradient.defvjp(
    lambda carrier, number, layer: ((carrier, layer), number), _add_layer_gradient
)


@jax.custom_vjp
def _seed_gradients(
    x: hax.NamedArray, carriers: list[_Arrays], sums: list[_Arrays]
) -> hax.NamedArray:
    """Returns `x`. Its backward pass makes the `sums` the initial gradients of the `carriers`."""
    return x


_seed_gradients.defvjp(
    lambda x, carriers, sums: (x, sums), lambda sums, grad_x: (grad_x, sums, None)
)


class BufferReusingJit:
    """A jit of `function` whose large intermediate arrays reuse the memory of the call before.

    XLA asks for a call's working memory as one aligned block. glibc often cannot fit that where the
    last one was, so the heap grows by whole blocks. But arrays that a program returns, and is given
    back as a donation, stay where they are.

    So `function` returns its results and a list of its large intermediate arrays. A call returns
    the results alone, and donates its first argument. All arrays are on the device of `sharding`.
    """

    def __init__(
        self,
        function: Callable[..., tuple[PyTree, list[Array]]],
        sharding: Sharding,
        options: dict[str, str | int],
    ) -> None:
        self._traced = jax.jit(function)
        self._sharding = sharding
        self._compiled = jax.jit(
            lambda _buffers, *arguments: self._traced(*arguments),
            donate_argnums=(0, 1),
            keep_unused=True,
            out_shardings=sharding,
            compiler_options=options,
        )
        self._buffers: list[Array] = []

    def __call__(self, *arguments: PyTree) -> PyTree:
        buffers, self._buffers = self._buffers, []
        _, wanted = self._traced.eval_shape(*arguments)
        if _shapes_and_types(buffers) != _shapes_and_types(wanted):
            buffers.clear()  # The old memory is freed before the new is taken.
            for shape, dtype in _shapes_and_types(wanted):
                buffers.append(jax.device_put(np.empty(shape, dtype), self._sharding))
        results, self._buffers = self._compiled(buffers, *arguments)
        return results


def _shapes_and_types(arrays: Sequence[Array]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in arrays]
