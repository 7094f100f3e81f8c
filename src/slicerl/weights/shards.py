"""Between pieces on hosts and sharded arrays, whatever mesh is active."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import NamedSharding

from slicerl.devices.mesh import AnyMesh, weight_sharding
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import Box, Piece
from slicerl.weights import loading
from slicerl.weights.pieces import FileTensors, Shards, Tensors, extent, within

type Abstract = dict[str, jax.ShapeDtypeStruct]
"""The shape, type and placement of each leaf."""

_READERS = 4
# An upload and a save can list one array's shards at once, and JAX would then give too few.
_LISTING = threading.Lock()


def abstract(leaves: Iterable[Leaf], mesh: AnyMesh, dtype: np.dtype, *, fsdp: bool) -> Abstract:
    described = {}
    for leaf in leaves:
        sharding = weight_sharding(leaf.axes, mesh, fsdp=fsdp)
        described[leaf.name] = jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
    return described


def place(tensors: Tensors, leaves: Mapping[str, Leaf], targets: Abstract) -> Weights:
    """Builds each target from `tensors`. A host reads no more than its own devices hold.

    From files, programs may run on the mesh, so all hosts must make the same call and run nothing
    else meanwhile. From memory, none does.
    """
    if isinstance(tensors, FileTensors):
        return loading.load(tensors, leaves, targets)
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = pool.map(lambda name: _place(tensors, leaves[name], targets[name]), targets)
        return dict(zip(targets, arrays, strict=True))


def _place(tensors: Tensors, leaf: Leaf, target: jax.ShapeDtypeStruct) -> jax.Array:
    sharding: NamedSharding = target.sharding
    indices = sharding.addressable_devices_indices_map(leaf.shape).values()
    layers: dict[Box, list[np.ndarray]] = {leaf.tensor_box(index or ()): [] for index in indices}
    span = _covering(layers)
    for name in leaf.tensor_names:
        held = tensors.read(name, span)
        for box, parts in layers.items():
            parts.append(np.asarray(held[within(box, span)], target.dtype, order="C"))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        parts = layers[leaf.tensor_box(index or ())]
        whole = np.stack(parts) if leaf.stacked else parts[0]
        return whole.reshape(sharding.shard_shape(leaf.shape))

    return jax.make_array_from_callback(leaf.shape, sharding, shard).block_until_ready()


def _covering(boxes: Iterable[Box]) -> Box:
    span = []
    for sides in zip(*boxes, strict=True):
        starts, stops = zip(*sides, strict=True)
        span.append((min(starts), max(stops)))
    return tuple(span)


def local_shards(arrays: Mapping[str, jax.Array], leaves: Mapping[str, Leaf]) -> Shards:
    """This host's share. Over all hosts, every element appears exactly once."""
    own = []
    with _LISTING:
        for name, array in arrays.items():
            shards = array.addressable_shards
            own += [(leaves[name], shard) for shard in shards if shard.replica_id == 0]
    for _, shard in own:
        shard.data.copy_to_host_async()
    for leaf, shard in own:
        box = leaf.tensor_box(shard.index)
        layers = np.asarray(shard.data).reshape(-1, *extent(box))
        for tensor_name, layer in zip(leaf.tensor_names, layers, strict=True):
            yield Piece(tensor_name, box), np.asarray(layer)
