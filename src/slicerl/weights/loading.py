"""Brings tensors from files onto a mesh: many requests at once, and one array after another."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import jax
import numpy as np

from slicerl import storage
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import Box
from slicerl.weights import layout
from slicerl.weights.pieces import FileTensors, empty_aligned, extent, overlap, whole, within
from slicerl.weights.ranges import read_parts

_REQUEST_BYTES = 16 * 2**20
# A checkpoint has an array's layers side by side. In a model's files each takes a request.
_LAYERS = 10
_AHEAD_BYTES = 2**30


def load(
    tensors: FileTensors, leaves: Mapping[str, Leaf], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> Weights:
    """A host holds its share of one array, and at most `_AHEAD_BYTES` of others.

    Programs may run on the mesh, so all hosts must make the same call and run nothing else.
    """
    loaded: Weights = {}
    under_way: deque[_Reading] = deque()

    def finish_oldest() -> None:
        reading = under_way.popleft()
        loaded[reading.name] = reading.finish()

    pool = ThreadPoolExecutor(storage.CONNECTIONS)
    try:
        for name, target in targets.items():
            under_way.append(_Reading(name, tensors, leaves[name], target, pool))
            while sum(reading.nbytes for reading in under_way) > _AHEAD_BYTES:
                finish_oldest()
        while under_way:
            finish_oldest()
    finally:
        # After an error, other readers may still be waiting out an outage.
        pool.shutdown(wait=False, cancel_futures=True)
    return loaded


class _Reading:
    """This host's share of one array. The pool fills it."""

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
        self._layout = layout.choose(leaf, target.sharding, tensors.boxes(self._names[0]))
        self._devices = list(self._layout.sharding.addressable_devices)
        self._shards: dict[Box, np.ndarray] = {}
        for box in {self._layout.boxes[device] for device in self._devices}:
            self._shards[box] = empty_aligned((len(self._names), *extent(box)), target.dtype)
        self.nbytes = sum(shard.nbytes for shard in self._shards.values())

        self._requests: list[Future[None]] = []
        for run in self._runs(whole(layout.tensor_shape(leaf)), target.dtype.itemsize):
            at_once = _REQUEST_BYTES // (math.prod(extent(run)) * target.dtype.itemsize)
            for layers in itertools.batched(range(len(self._names)), max(1, min(at_once, _LAYERS))):
                self._requests.append(pool.submit(self._read, layers, run))

    def _runs(self, tensor: Box, item_bytes: int) -> Iterator[Box]:
        if not tensor:
            yield ()
            return
        without_padding = filter(None, (overlap(box, tensor) for box in self._shards))
        for (first, last), *others in layout.merged(without_padding):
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
