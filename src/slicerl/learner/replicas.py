"""`Replicas`, the copies of the model that each sum a gradient of their own.

Replicas are usually slices, with a slow network between them. Left to itself, XLA would send every
microbatch's gradient over that network. So a pass runs in a `shard_map` over the replicas, within
which XLA still places all other collectives, and the sums are exchanged once, after the last pass.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from slicerl.devices.mesh import DATA, REPLICA, AnyMesh
from slicerl.model.skeleton import Weights
from slicerl.weights.shards import Abstract

_COPY = "copy"


class Replicas:
    """The replicas of a mesh. Those that share a row, as `row_parts` chips do, count as one.

    Where there are several, each gradient sum has a first axis with a copy for each replica, and
    the gradient is the mean of the copies. With one, every method leaves its argument as it is.
    """

    def __init__(self, mesh: AnyMesh, row_parts: int) -> None:
        replicas = mesh.shape[REPLICA]
        self.count = math.gcd(replicas, replicas * mesh.shape[DATA] // row_parts)
        self._all = self.mesh = mesh
        """`mesh` is what a function that is given to `map` must place its arrays on."""
        if self.count > 1:
            self._all = _with_copies(mesh, self.count)
            self.mesh = self._all.abstract_mesh.update_axis_types({_COPY: AxisType.Manual})

    def gradient_sums(self, weights: Abstract) -> Abstract:
        """Returns the sums for these weights, which take as much memory on each chip."""
        if self.count == 1:
            return weights
        sums = {}
        for name, weight in weights.items():
            sharding = NamedSharding(self._all, P(_COPY, *weight.sharding.spec))
            shape = self.count, *weight.shape
            sums[name] = jax.ShapeDtypeStruct(shape, weight.dtype, sharding=sharding)
        return sums

    def map(self, function: Callable[..., PyTree], shared: PyTree, *divided: PyTree) -> PyTree:
        """Calls `function(shared, *divided)` on each replica, and concatenates the results.

        A replica gets its own part of the first axis of each array in `divided`.
        """
        if self.count == 1:
            return function(shared, *divided)
        return jax.shard_map(
            function,
            mesh=self._all,
            in_specs=(P(), *[P(_COPY)] * len(divided)),
            out_specs=P(_COPY),
            axis_names={_COPY},
            check_vma=False,
        )(shared, *divided)

    def own(self, copies: PyTree) -> PyTree:
        """Within `map`, returns this replica's copy of each array."""
        return copies if self.count == 1 else jax.tree.map(lambda array: array[0], copies)

    def as_copy(self, own: PyTree) -> PyTree:
        """The inverse of `own`."""
        return own if self.count == 1 else jax.tree.map(lambda array: array[None], own)

    def total(self, copies: PyTree) -> PyTree:
        """Returns the sum of each array's copies."""
        return copies if self.count == 1 else jax.tree.map(lambda array: array.sum(0), copies)

    def averaged(self, sums: Weights) -> Weights:
        """Makes each copy the mean of all. It stays in float32, since more may be added to it."""
        if self.count == 1:
            return sums
        return {
            name: jnp.broadcast_to(copies.mean(0), copies.shape) for name, copies in sums.items()
        }

    def gradient(self, averaged: Weights) -> Weights:
        """Returns the gradient, given sums whose copies are equal. No replica sends anything."""
        if self.count == 1:
            return averaged
        return jax.shard_map(
            self.own,
            mesh=self._all,
            in_specs=P(_COPY),
            out_specs=P(),
            axis_names={_COPY},
            check_vma=False,
        )(averaged)


def _with_copies(mesh: AnyMesh, count: int) -> AnyMesh:
    """Returns a mesh of the same devices in the same order, with `count` copies of a smaller one.

    That has all the usual axes, so the model and the kernels need not know of the copies.
    """
    replicas, *others = mesh.axis_sizes
    sizes, names = (count, replicas // count, *others), (_COPY, *mesh.axis_names)
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices.reshape(sizes), names)
    types = (AxisType.Auto,) * len(names)
    return AbstractMesh(sizes, names, types, abstract_device=mesh.abstract_device)
