"""Which device reads which box of a stored tensor, so that no host reads what it throws away.

A file gives whole rows only, and most shards are columns. Where that would waste bytes, the devices
of a slice read a run of rows each, and then exchange them. Every host works out the same layout.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Shaped

from slicerl.devices.mesh import DATA, MODEL, REPLICA
from slicerl.model.skeleton import Leaf
from slicerl.types import Box
from slicerl.weights.pieces import extent, whole


@dataclass(frozen=True)
class Layout:
    """An array as it is read. Its boxes are of one tensor, and may reach past the last row."""

    shape: tuple[int, ...]
    sharding: NamedSharding
    boxes: dict[jax.Device, Box]
    exchange: Callable[[jax.Array], jax.Array] | None = None
    """Makes the target of it. None if it is the target."""


def tensor_shape(leaf: Leaf) -> tuple[int, ...]:
    return extent(leaf.tensor_box((slice(None),) * len(leaf.axes)))


def choose(leaf: Leaf, target: NamedSharding, stored: Collection[Box]) -> Layout:
    """`stored` are the pieces in which each of the leaf's tensors lies."""
    boxes = {}
    by_host = defaultdict(set)
    for device, index in target.devices_indices_map(leaf.shape).items():
        boxes[device] = leaf.tensor_box(index)
        by_host[_host(device)].add(boxes[device])
    shape = tensor_shape(leaf)
    cuts = _cuts([whole(shape), *stored])
    if all(_has_whole_rows(span, cuts) for held in by_host.values() for span in merged(held)):
        return Layout(leaf.shape, target, boxes)
    return _in_runs_of_rows(leaf, target, stored_columns=len(cuts[1]) - 1)


def _host(device: jax.Device) -> int:
    return device.process_index


def merged(boxes: Iterable[Box]) -> list[Box]:
    """The same elements in fewer boxes: neighbours are joined, along the last axis first."""
    joined = sorted(set(boxes))
    for axis in reversed(range(len(joined[0]) if joined else 0)):
        lines: dict[Box, list[tuple[int, int]]] = defaultdict(list)
        for box in sorted(joined):
            line = lines[box[:axis] + box[axis + 1 :]]
            start, stop = box[axis]
            if line and line[-1][1] == start:
                start, _ = line.pop()
            line.append((start, stop))
        joined = []
        for others, line in lines.items():
            joined += [(*others[:axis], side, *others[axis:]) for side in line]
    return joined


def _cuts(boxes: Iterable[Box]) -> list[set[int]]:
    """For each axis, where a box begins or ends."""
    return [set().union(*sides) for sides in zip(*boxes, strict=True)]


def _has_whole_rows(box: Box, cuts: list[set[int]]) -> bool:
    return all(set(side) <= of_axis for side, of_axis in zip(box[1:], cuts[1:], strict=True))


def _in_runs_of_rows(leaf: Leaf, target: NamedSharding, stored_columns: int) -> Layout:
    """Each slice reads a copy of its own, since the network between slices is slow."""
    mesh = target.mesh
    assert isinstance(mesh, Mesh)
    readers = mesh.size // mesh.shape[REPLICA]
    # Stored columns are kept apart, or each device would read a sliver of every piece.
    across = math.gcd(readers, stored_columns)
    down = readers // across
    grid = Mesh(mesh.devices.reshape(-1, down, across), (REPLICA, "down", "across"))
    sharding = NamedSharding(grid, P(None, "down", "across"))

    rows, *others = tensor_shape(leaf)
    shape = (len(leaf.tensor_names), math.ceil(rows / down) * down, *others)
    boxes = {}
    for device, index in sharding.devices_indices_map(shape).items():
        sides = zip(index[1:], shape[1:], strict=True)
        boxes[device] = tuple(part.indices(size)[:2] for part, size in sides)
    return Layout(shape, sharding, boxes, _exchange(leaf.axes, target))


@functools.cache
def _exchange(axes: tuple[tuple[str, int], ...], target: NamedSharding) -> Callable[[Array], Array]:
    """A layer at a time, so that at worst one tensor is ever whole on a device."""
    leaf = Leaf("", axes)
    first = 1 if leaf.stacked else 0
    rows, *others = target.spec[first:]
    # XLA would gather a whole tensor to divide it anew and copy it in one step.
    copying = [axis for axis in (DATA, MODEL) if axis not in target.spec]
    divided = P(tuple(filter(None, [rows, *copying])), *others)

    def exchange_layer(read: Shaped[Array, "padded_row ..."]) -> Array:
        layer = read[: tensor_shape(leaf)[0]].reshape(leaf.shape[first:])
        for spec in divided, P(rows, *others):
            layer = jax.lax.with_sharding_constraint(layer, NamedSharding(target.mesh, spec))
        return layer

    def exchange(read: Shaped[Array, "layer padded_row ..."]) -> Array:
        return jax.lax.map(exchange_layer, read).reshape(leaf.shape)

    return jax.jit(exchange, out_shardings=target)
