"""Builds the device mesh, and says how each tensor is sharded over it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from slicerl.devices.hardware import Hardware, MeshShape, chip_of_kind

type AnyMesh = Mesh | AbstractMesh
"""Programs can be lowered for an abstract mesh, which has no devices."""

AXES = REPLICA, DATA, MODEL = "replica", "data", "model"
ROWS = (REPLICA, DATA)
"""The mesh axes that a batch is divided over."""

_TENSOR_PARALLEL = dict.fromkeys(("kv_head", "heads", "mlp", "vocab", "delta", "key_head"), MODEL)
# An expert is too narrow to divide, so chips that share a layer each take whole ones.
_EXPERT_PARALLEL = {"expert": MODEL}


def describe(devices: Sequence[jax.Device], slices: int = 1) -> Hardware:
    """Returns the `Hardware` that these JAX devices are."""
    device = devices[0]
    memory = None
    if device.platform == "tpu":
        memory = chip_of_kind(device.device_kind).memory
    elif device.platform == "gpu":
        memory = device.memory_stats()["bytes_limit"]
    return Hardware(device.platform, len(devices), memory, slices)


def build_mesh(devices: Sequence[jax.Device], shape: MeshShape) -> Mesh:
    """Arranges the devices in a mesh of this shape.

    Slices lie along the replica axis, so only gradient sums cross the slower network between them.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform != "tpu":
        grid = np.array(devices).reshape(shape)
    elif slices > 1:
        within = (shape.replica // slices, shape.data, shape.model)
        grid = mesh_utils.create_hybrid_device_mesh(
            within, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES)


def weight_sharding(axes: Sequence[tuple[str, int]], mesh: AnyMesh, *, fsdp: bool) -> NamedSharding:
    """Returns the sharding of a weight, given the name and size of each of its axes.

    With `fsdp`, matrices are also sharded over the data axis. An axis that the mesh does not divide
    evenly, such as an odd vocabulary, is held whole.
    """
    is_matrix = sum(name != "layer" for name, _ in axes) > 1
    table = _EXPERT_PARALLEL if "expert" in dict(axes) else _TENSOR_PARALLEL
    if fsdp and is_matrix:
        # Half of the factors of experts' adapters have no "embed", and are too many to copy.
        is_factor = {"expert", "LORA_R"} <= dict(axes).keys()
        inputs = "embed" if "embed" in dict(axes) else "latent"
        table = table | {inputs: DATA} | ({"mlp": DATA} if is_factor else {})
    spec = []
    for name, size in axes:
        divides = name in table and size % mesh.shape[table[name]] == 0
        spec.append(table[name] if divides else None)
    return NamedSharding(mesh, P(*spec))


def by_rows(mesh: AnyMesh) -> NamedSharding:
    """Returns the sharding that divides an array's first axis as a batch is divided."""
    return NamedSharding(mesh, P(ROWS))


def for_each_row(tree: PyTree, rows: int) -> PyTree:
    """Broadcasts each array along a new first axis of length `rows`.

    Weights enter a `shard_map` in this form, so that their gradients are summed outside it.
    """
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (rows, *array.shape)), tree)


def everywhere(mesh: AnyMesh) -> NamedSharding:
    """Returns the sharding that replicates an array on every device."""
    return NamedSharding(mesh, P())


def distribute(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Puts NumPy arrays that are equal on every host onto the mesh, with no network traffic."""

    def place(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(place, tree)


def own_data_shards(mesh: Mesh) -> tuple[int, ...]:
    """Returns which of the shards that `by_rows` makes lie on this host's devices, in order."""
    is_own = [device.process_index == jax.process_index() for device in mesh.devices.flat]
    return tuple(np.flatnonzero(np.reshape(is_own, (-1, mesh.shape[MODEL])).any(1)).tolist())


def distribute_own_rows(tree: PyTree, mesh: Mesh) -> PyTree:
    """Puts arrays onto the mesh as [shard, ...], given only what `own_data_shards` hold of them."""
    places = {shard: place for place, shard in enumerate(own_data_shards(mesh))}

    def place(array: np.ndarray) -> jax.Array:
        own = array.reshape(len(places), 1, -1)
        shape = mesh.size // mesh.shape[MODEL], own.shape[-1]

        def stretch(index: Any) -> np.ndarray:
            return own[places[index[0].start or 0]]

        return jax.make_array_from_callback(shape, by_rows(mesh), stretch)

    return jax.tree.map(place, tree)


def page_locked_memory(shard: jax.Array) -> SingleDeviceSharding | None:
    """Returns the memory through which a GPU's shard should reach the host, or else None.

    A GPU writes to ordinary memory at a twentieth of the speed.
    """
    (device,) = shard.devices()
    if device.platform != "gpu":
        return None
    return SingleDeviceSharding(device, memory_kind="pinned_host")


def collect(tree: PyTree) -> PyTree:
    """Returns replicated arrays as NumPy arrays."""
    return jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), tree)
