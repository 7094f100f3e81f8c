"""Where each leaf lies on a mesh, and which pieces of it this host holds."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from slicerl.devices.mesh import AnyMesh, page_locked_memory, weight_sharding
from slicerl.model.skeleton import Leaf
from slicerl.types import Box, Piece
from slicerl.weights.pieces import Shards, extent

type Abstract = dict[str, jax.ShapeDtypeStruct]
"""The shape, type and placement of each leaf."""

_COPYING_THREADS = 8
# An upload and a save can list one array's shards at once, and JAX would then give too few.
_LISTING = threading.Lock()


def abstract(leaves: Iterable[Leaf], mesh: AnyMesh, dtype: np.dtype, *, fsdp: bool) -> Abstract:
    """Returns the leaves as abstract arrays on the mesh, of this type unless they have one."""
    described = {}
    for leaf in leaves:
        sharding = weight_sharding(leaf.axes, mesh, fsdp=fsdp)
        own = leaf.dtype or dtype
        described[leaf.name] = jax.ShapeDtypeStruct(leaf.shape, own, sharding=sharding)
    return described


class DeviceShard(NamedTuple):
    """An array on one device, which holds the same box of each of some tensors."""

    tensor_names: list[str]
    box: Box
    data: jax.Array


def local_shards(arrays: Mapping[str, jax.Array], leaves: Mapping[str, Leaf]) -> Shards:
    """Yields this host's pieces of the arrays. Over all hosts, each element appears once.

    They may be many and be kept for long, so a GPU's are copied out of page-locked memory in turn.
    """
    held = device_shards(arrays, leaves)
    if not held or not page_locked_memory(held[0].data):
        yield from to_host(held)
        return
    with ThreadPoolExecutor(_COPYING_THREADS) as pool:
        for shard in held:
            locked = np.asarray(_start_moving(shard.data)).reshape(-1)
            values = np.empty_like(locked)
            parts = (np.array_split(array, _COPYING_THREADS) for array in (values, locked))
            list(pool.map(np.copyto, *parts))
            yield from _pieces(shard, values)


def device_shards(arrays: Mapping[str, jax.Array], leaves: Mapping[str, Leaf]) -> list[DeviceShard]:
    """Returns this host's shards of the arrays, without those that are replicas of others."""
    own = []
    with _LISTING:
        for name, array in arrays.items():
            leaf = leaves[name]
            for shard in array.addressable_shards:
                if shard.replica_id == 0:
                    own.append(
                        DeviceShard(leaf.tensor_names, leaf.tensor_box(shard.index), shard.data)
                    )
    return own


def to_host(held: Sequence[DeviceShard]) -> Shards:
    """Starts to copy all the shards to the host, and yields their pieces as they arrive.

    For GPUs these lie in page-locked memory, which JAX reuses but never gives back to the system.
    """
    moving = [_start_moving(shard.data) for shard in held]
    for shard, data in zip(held, moving, strict=True):
        yield from _pieces(shard, np.asarray(data))


def _start_moving(data: jax.Array) -> jax.Array:
    if locked := page_locked_memory(data):
        return jax.device_put(data, locked)
    data.copy_to_host_async()
    return data


def _pieces(shard: DeviceShard, values: np.ndarray) -> Shards:
    layers = values.reshape(-1, *extent(shard.box))
    for tensor_name, layer in zip(shard.tensor_names, layers, strict=True):
        yield Piece(tensor_name, shard.box), np.asarray(layer)
