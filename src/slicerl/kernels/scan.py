"""Scans over stacks of layers, and keeps for the backward pass what a level of `Keep` names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int, PyTree

from slicerl.kernels.accumulation import is_training_weight
from slicerl.kernels.keep import Keep

type _Step = Callable[[PyTree, hax.NamedArray, PyTree], tuple[hax.NamedArray, PyTree]]


class LayerStack(NamedTuple):
    """Layers of one kind, whose weights are stacked for a scan."""

    step: _Step
    """Takes a layer, hidden states and its `inputs`. Returns hidden states and other outputs."""
    layers: hax.nn.Stacked
    inputs: PyTree
    """Arrays with an entry for each layer."""


def scan_stacks(
    x: hax.NamedArray, stacks: Sequence[LayerStack], keep: Keep, offload: bool
) -> tuple[hax.NamedArray, list[PyTree]]:
    """Applies the first layer of each stack, then the second of each, and so on.

    It returns the hidden states and each stack's outputs. With `offload`, each layer's input waits
    for the backward pass in host memory.
    """
    depth = stacks[0].layers.Block.size
    # A loop's steps keep their recomputations apart. Within one step only a barrier does, without
    # which XLA holds the activations of all of that step's layers at once.
    needs_barrier = keep < Keep.MATMULS and (len(stacks) > 1 or depth == 1)
    # As a tuple it covers the hidden states, and not the stacks that the step closes over.
    prevent_cse = (True,) if needs_barrier else False
    policy = _remat_policy(keep, offload)
    with_remat = functools.partial(jax.checkpoint, policy=policy, prevent_cse=prevent_cse)
    # The scan slices plain arrays. A `TrainingWeight` stays whole, and is told its layer.
    whole, sliced = eqx.partition(
        [stack.layers.stacked for stack in stacks], is_training_weight, is_leaf=is_training_weight
    )

    def one_of_each(x: hax.NamedArray, entry: PyTree) -> tuple[hax.NamedArray, list[PyTree]]:
        number, slices, inputs = entry

        def step(place: int, x: hax.NamedArray) -> tuple[hax.NamedArray, PyTree]:
            layer = _layer(whole[place], slices[place], number)
            return stacks[place].step(layer, checkpoint_name(x, Keep.INPUTS.name), inputs[place])

        outputs = []
        for place in range(len(stacks)):
            x, output = with_remat(functools.partial(step, place))(x)
            outputs.append(output)
        return x, outputs

    # XLA sees the loop's counter in this constant, as it does not in `jnp.arange`. A GPU's matmuls
    # then work on a layer where it lies in its stack.
    numbers = jnp.asarray(np.arange(depth, dtype=np.int32))
    # Haliax's scan names its inputs, and JAX then keeps a second copy of all the weights.
    return jax.lax.scan(one_of_each, x, (numbers, sliced, [stack.inputs for stack in stacks]))


def _remat_policy(keep: Keep, offload: bool) -> Callable[..., Any]:
    names = [level.name for level in Keep if Keep.INPUTS < level <= keep]
    if not offload:
        return jax.checkpoint_policies.save_only_these_names(*names)
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=names,
        names_which_can_be_offloaded=[Keep.INPUTS.name],
        offload_src="device",
        offload_dst="pinned_host",
    )


def _layer(whole: PyTree, slices: PyTree, number: Int[Array, ""]) -> PyTree:
    """Builds one layer, whose arrays have lost their first axis."""

    def one_layer(named: hax.NamedArray, part: hax.NamedArray) -> hax.NamedArray:
        array = named.array.at_layer(number) if part.array is None else part.array
        return hax.NamedArray(array, named.axis_names[1:])

    with hax.enable_shape_checks(False):
        return jax.tree.map(one_layer, whole, slices, is_leaf=hax.is_named_array)
