"""Loads tensors from files onto a mesh, with many requests at once and one array after another.

No host reads what it would throw away. A file gives whole rows only, and most shards are columns.
Where that would waste bytes, each device of a slice reads a run of rows, and the devices then
exchange them. Every host works out the same layout.
"""

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Shaped

from slicerl import storage
from slicerl.devices.mesh import DATA, MODEL, REPLICA
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import Box
from slicerl.weights.pieces import (
    FileTensors,
    empty_aligned,
    extent,
    layers_together,
    overlap,
    read_parts,
    whole,
    within,
)

_REQUEST_BYTES = 16 * 2**20
# A checkpoint has an array's layers side by side, so one request can bring several.
_MOST_LAYERS = 10
_AHEAD_BYTES = 2**30


@dataclass(frozen=True)
class ReadLayout:
    """How an array is divided among the devices while it is read."""

    shape: tuple[int, ...]
    sharding: NamedSharding
    boxes: dict[jax.Device, Box]
    """What each device reads of each of the array's tensors. It may reach past the last row."""
    exchange: Callable[[jax.Array], jax.Array] | None = None
    """Turns the array that was read into the target. None if it is the target already."""


def load(
    tensors: FileTensors, leaves: Mapping[str, Leaf], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> Weights:
    """Reads each of the `targets`, in its type and sharding.

    A host's memory holds its share of one array, and at most `_AHEAD_BYTES` of others.
    Programs may run on the mesh, so all hosts must make the same call and run nothing else.
    """
    loaded: Weights = {}
    in_flight: deque[_PendingArray] = deque()

    def finish_oldest() -> None:
        pending = in_flight.popleft()
        loaded[pending.name] = pending.finish()

    pool = ThreadPoolExecutor(storage.CONNECTIONS)
    try:
        for name in layers_together(targets):
            in_flight.append(_PendingArray(name, tensors, leaves[name], targets[name], pool))
            while sum(pending.nbytes for pending in in_flight) > _AHEAD_BYTES:
                finish_oldest()
        while in_flight:
            finish_oldest()
    finally:
        # After an error, other readers may still be waiting out an outage.
        pool.shutdown(wait=False, cancel_futures=True)
    return {name: loaded[name] for name in targets}


def tensor_shape(leaf: Leaf) -> tuple[int, ...]:
    """Returns the Hugging Face shape of each tensor that a leaf holds."""
    return extent(leaf.tensor_box((slice(None),) * len(leaf.axes)))


def choose(
    leaf: Leaf, target: NamedSharding, stored: Collection[Box], chunk_columns: int | None = None
) -> ReadLayout:
    """Returns the layout in which to read a leaf, each of whose tensors lies in `stored` boxes."""
    boxes = {}
    by_host = defaultdict(set)
    for device, index in target.devices_indices_map(leaf.shape).items():
        boxes[device] = leaf.tensor_box(index)
        by_host[_host(device)].add(boxes[device])
    shape = tensor_shape(leaf)
    if chunk_columns and len(by_host) > 1:
        # Even whole rows would have every host fetch all the chunks that lie side by side.
        return _in_runs_of_rows(leaf, target, stored_columns=math.gcd(chunk_columns, shape[1]))
    cuts = _cuts([whole(shape), *stored])
    if all(_has_whole_rows(span, cuts) for held in by_host.values() for span in merged(held)):
        return ReadLayout(leaf.shape, target, boxes)
    return _in_runs_of_rows(leaf, target, stored_columns=len(cuts[1]) - 1)


def merged(boxes: Iterable[Box]) -> list[Box]:
    """Returns the same elements in fewer boxes. Neighbours are joined, the last axis first."""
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


class _PendingArray:
    """This host's share of one array, while the pool's threads fill it."""

    def __init__(
        self,
        name: str,
        tensors: FileTensors,
        leaf: Leaf,
        target: jax.ShapeDtypeStruct,
        pool: Executor,
    ) -> None:
        self.name = name
        self._tensors = tensors
        self._mesh = target.sharding.mesh
        self._names = leaf.tensor_names
        first = self._names[0]
        self._layout = choose(
            leaf, target.sharding, tensors.boxes(first), tensors.chunk_columns(first)
        )
        self._devices = list(self._layout.sharding.addressable_devices)
        self._shards: dict[Box, np.ndarray] = {}
        for box in {self._layout.boxes[device] for device in self._devices}:
            self._shards[box] = empty_aligned((len(self._names), *extent(box)), target.dtype)
        self.nbytes = sum(shard.nbytes for shard in self._shards.values())

        self._requests: list[Future[None]] = []
        for run in self._runs(whole(tensor_shape(leaf)), target.dtype.itemsize):
            at_once = _REQUEST_BYTES // (math.prod(extent(run)) * target.dtype.itemsize)
            for layers in itertools.batched(
                range(len(self._names)), max(1, min(at_once, _MOST_LAYERS))
            ):
                self._requests.append(pool.submit(self._read, layers, run))

    def _runs(self, tensor: Box, item_bytes: int) -> Iterator[Box]:
        """Cuts what this host needs of a tensor into runs of rows, each for one request."""
        if not tensor:
            yield ()
            return
        without_padding = filter(None, (overlap(box, tensor) for box in self._shards))
        for (first, last), *others in merged(without_padding):
            rows = max(1, _REQUEST_BYTES // (math.prod(extent(tuple(others))) * item_bytes))
            for start in range(first, last, rows):
                yield ((start, min(start + rows, last)), *others)

    def _read(self, layers: tuple[int, ...], run: Box) -> None:
        layer_of = {self._names[layer]: layer for layer in layers}
        parts = [part for name in layer_of for part in self._tensors.parts(name, run)]
        for part, values in read_parts(parts):
            for box, shard in self._shards.items():
                common = overlap(part.box, box)
                if common is not None:
                    layer = shard[layer_of[part.name], ...]
                    layer[within(common, box)] = values[within(common, part.box)]

    def finish(self) -> jax.Array:
        """Waits for the reads, and returns the array on the mesh."""
        for request in self._requests:
            request.result()
        read = self._layout
        shape = read.sharding.shard_shape(read.shape)
        shards = [self._shards[read.boxes[device]].reshape(shape) for device in self._devices]
        placed = jax.device_put(shards, self._devices)
        array = jax.make_array_from_single_device_arrays(read.shape, read.sharding, placed)
        if read.exchange is None:
            return array.block_until_ready()
        with jax.set_mesh(self._mesh):  # In place of whichever mesh is active.
            return read.exchange(array).block_until_ready()


def _host(device: jax.Device) -> int:
    return device.process_index


def _cuts(boxes: Iterable[Box]) -> list[set[int]]:
    """Returns, for each axis, the positions at which any of the boxes begins or ends."""
    return [set().union(*sides) for sides in zip(*boxes, strict=True)]


def _has_whole_rows(box: Box, cuts: list[set[int]]) -> bool:
    return all(set(side) <= positions for side, positions in zip(box[1:], cuts[1:], strict=True))


def _in_runs_of_rows(leaf: Leaf, target: NamedSharding, stored_columns: int) -> ReadLayout:
    """Returns a layout in which each device reads a run of rows of some stored columns."""
    mesh = target.mesh
    assert isinstance(mesh, Mesh)
    # Each slice reads a copy of its own, since the network between slices is slow.
    readers = mesh.size // mesh.shape[REPLICA]
    # Stored columns are kept apart, or each device would read a sliver of every piece.
    across = math.gcd(readers, stored_columns)
    down = readers // across
    # Neighbouring devices, which share a host, read the same columns.
    grid = Mesh(mesh.devices.reshape(-1, across, down), (REPLICA, "across", "down"))
    sharding = NamedSharding(grid, P(None, "down", "across"))

    rows, *others = tensor_shape(leaf)
    shape = (len(leaf.tensor_names), math.ceil(rows / down) * down, *others)
    boxes = {}
    for device, index in sharding.devices_indices_map(shape).items():
        sides = zip(index[1:], shape[1:], strict=True)
        boxes[device] = tuple(part.indices(size)[:2] for part, size in sides)
    return ReadLayout(shape, sharding, boxes, _exchange(leaf.axes, target))


@functools.cache
def _exchange(axes: tuple[tuple[str, int], ...], target: NamedSharding) -> Callable[[Array], Array]:
    """Returns a program that reshards runs of rows into `target`.

    It works a layer at a time, so that at worst one tensor is ever whole on a device.
    """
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
