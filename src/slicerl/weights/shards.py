"""Where each leaf lies on a mesh, and which pieces of it this host holds."""

import threading
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from slicerl.devices.mesh import AnyMesh, weight_sharding
from slicerl.model.skeleton import Leaf
from slicerl.types import Piece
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


def local_shards(arrays: Mapping[str, jax.Array], leaves: Mapping[str, Leaf]) -> Shards:
    """Yields this host's pieces of the arrays. Over all hosts, each element appears once."""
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
