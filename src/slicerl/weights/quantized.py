"""Turns weights into the 8-bit form that `model.quantized` describes.

The learner does so before it publishes, and a sampler as it loads a model's files. Both start from
weights in the type of the computation, and a row's scale is its largest entry, which no sharding
changes. So both get the same bits.
"""

import functools
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from slicerl.kernels.quantization import quantize
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import SCALE_SUFFIX, unscaled
from slicerl.weights import loading
from slicerl.weights.pieces import FileTensors, layers_together
from slicerl.weights.shards import Abstract

_WIDE_BYTES = 2**29
"""How much of a device's memory holds weights that are not yet quantised, or else one tensor's."""


def quantize_weights(weights: Weights, leaves: Mapping[str, Leaf]) -> Weights:
    """Returns the weights with each that has a scale among the `leaves` in 8 bits, and that scale.

    It is a pure function, to be compiled.
    """
    quantized = dict(weights)
    for name, weight in weights.items():
        if scale := leaves.get(name + SCALE_SUFFIX):
            dtype, inputs = np.dtype(leaves[name].dtype), weight.ndim - len(scale.axes)
            quantized[name], quantized[scale.name] = _quantize(weight, dtype, inputs)
    return quantized


def load_quantized(
    tensors: FileTensors, leaves: Mapping[str, Leaf], targets: Abstract, dtype: np.dtype
) -> Weights:
    """Reads the `targets` as `loading.load` does, and quantises those that have a scale.

    Those are first read in `dtype`, a few at a time, so the wide model need not fit.
    """
    wide = {}
    for name, target in targets.items():
        if name + SCALE_SUFFIX in targets:
            wide[name] = jax.ShapeDtypeStruct(target.shape, dtype, sharding=target.sharding)
    plain = {name: targets[name] for name in targets if unscaled(name) not in wide}
    loaded = loading.load(tensors, leaves, plain)
    for batch in _batches(wide):
        for name, weight in loading.load(tensors, leaves, batch).items():
            values, scale = targets[name], targets[name + SCALE_SUFFIX]
            program = _quantize_program(values.sharding, scale.sharding)
            with jax.set_mesh(values.sharding.mesh):  # In place of whichever mesh is active.
                pair = program(weight, values.dtype, values.ndim - scale.ndim)
            loaded[name], loaded[name + SCALE_SUFFIX] = jax.block_until_ready(pair)
    return {name: loaded[name] for name in targets}


def _quantize(weight: jax.Array, dtype: np.dtype, input_axes: int) -> tuple[jax.Array, jax.Array]:
    # XLA may skip a cast that comes before this one, and would then see digits that files lack.
    kind = jnp.finfo(weight.dtype)
    rounded = jax.lax.reduce_precision(weight, kind.nexp, kind.nmant)
    quantized = quantize(rounded, dtype, tuple(range(-input_axes, 0)))
    return quantized.values, quantized.scale


@functools.cache
def _quantize_program(values: Sharding, scale: Sharding) -> jax.stages.Wrapped:
    return jax.jit(_quantize, static_argnums=(1, 2), out_shardings=(values, scale))


def _batches(targets: Abstract) -> Iterator[Abstract]:
    batch: Abstract = {}
    held = 0
    for name in layers_together(targets):
        target = targets[name]
        size = math.prod(target.sharding.shard_shape(target.shape)) * target.dtype.itemsize
        if batch and held + size > _WIDE_BYTES:
            yield batch
            batch, held = {}, 0
        batch[name] = target
        held += size
    if batch:
        yield batch
