"""Where each leaf lies on a mesh, and which pieces of it this host holds."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from slicerl.devices.mesh import AnyMesh, weight_sharding
from slicerl.model.skeleton import Leaf
from slicerl.types import Box, Piece
from slicerl.weights.pieces import Shards, extent

type Abstract = dict[str, jax.ShapeDtypeStruct]
"""The shape, type and placement of each leaf."""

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
    """Yields this host's pieces of the arrays. Over all hosts, each element appears once."""
    return to_host(device_shards(arrays, leaves))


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
    """Starts to copy all the shards to the host, and yields their pieces as they arrive."""
    for shard in held:
        if shard.data.sharding.memory_kind != "pinned_host":
            shard.data.copy_to_host_async()
    for tensor_names, box, data in held:
        layers = np.asarray(data).reshape(-1, *extent(box))
        for tensor_name, layer in zip(tensor_names, layers, strict=True):
            yield Piece(tensor_name, box), np.asarray(layer)
