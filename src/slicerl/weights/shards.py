"""Between pieces on hosts and sharded arrays on a mesh. No jit runs here, so no active mesh can get in the way."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from slicerl.devices.mesh import weight_sharding
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import Piece
from slicerl.weights.pieces import Shards, Tensors, extent, within

_READERS = 4


def abstract(
    leaves: Iterable[Leaf], mesh: Mesh, dtype: np.dtype, *, fsdp: bool
) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape, type and placement of each leaf."""
    return {
        leaf.name: jax.ShapeDtypeStruct(
            leaf.shape, dtype, sharding=weight_sharding(leaf.axes, mesh, fsdp=fsdp)
        )
        for leaf in leaves
    }


def place(
    tensors: Tensors, leaves: Mapping[str, Leaf], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> Weights:
    """Builds each target from `tensors`. A host reads only what its own devices hold."""
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = pool.map(lambda name: _place(tensors, leaves[name], targets[name]), targets)
        return dict(zip(targets, arrays, strict=True))


def _place(tensors: Tensors, leaf: Leaf, target: jax.ShapeDtypeStruct) -> jax.Array:
    sharding: NamedSharding = target.sharding
    boxes = {
        leaf.tensor_box(index or ())
        for index in sharding.addressable_devices_indices_map(leaf.shape).values()
    }
    span = tuple(
        (min(start for start, _ in side), max(stop for _, stop in side))
        for side in zip(*boxes, strict=True)
    )
    parts: dict = {box: [] for box in boxes}
    for name in leaf.tensor_names:
        held = tensors.read(name, span)
        for box in boxes:
            parts[box].append(np.asarray(held[within(box, span)], target.dtype, order="C"))

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        layers = parts[leaf.tensor_box(index or ())]
        return (np.stack(layers) if leaf.stacked else layers[0]).reshape(
            sharding.shard_shape(leaf.shape)
        )

    return jax.make_array_from_callback(leaf.shape, sharding, shard).block_until_ready()


def local_shards(arrays: Mapping[str, jax.Array], leaves: Mapping[str, Leaf]) -> Shards:
    """This host's share. Over all hosts, every element appears exactly once."""
    for name, array in arrays.items():
        leaf = leaves[name]
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                box = leaf.tensor_box(shard.index)
                layers = np.asarray(shard.data).reshape(-1, *extent(box))
                for tensor_name, layer in zip(leaf.tensor_names, layers, strict=True):
                    yield Piece(tensor_name, box), np.asarray(layer)
