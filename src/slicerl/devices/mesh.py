"""The device mesh, and the one table from a tensor's named axes to the mesh's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from slicerl.devices.hardware import Hardware, MeshShape, chip_of_kind

REPLICA, DATA, MODEL = "replica", "data", "model"
ROWS = (REPLICA, DATA)
"""The mesh axes that a batch is divided over."""

_TENSOR_PARALLEL = {"kv_head": MODEL, "heads": MODEL, "mlp": MODEL, "vocab": MODEL}
_FSDP = {**_TENSOR_PARALLEL, "embed": DATA}


def describe(devices: Sequence[Any], slices: int = 1) -> Hardware:
    device = devices[0]
    memory: int | None
    if device.platform == "tpu":
        memory = chip_of_kind(device.device_kind).memory
    else:
        memory = device.memory_stats()["bytes_limit"] if device.platform == "gpu" else None
    return Hardware(device.platform, len(devices), memory, slices)


def build_mesh(devices: Sequence[Any], shape: MeshShape) -> Mesh:
    """Slices lie along the replica axis, so only gradient sums cross the slower network between them."""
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
    return Mesh(grid, (REPLICA, DATA, MODEL))


def platform_of(mesh: Mesh) -> str:
    """Kernels follow the mesh rather than the default back end, so that a CPU host can compile for a TPU."""
    return mesh.devices.flat[0].platform


def compiler_options(mesh: Mesh) -> dict[str, str]:
    """On a TPU, XLA would split a large product over the shards of its weight, and add up the parts in bfloat16."""
    return (
        {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"}
        if platform_of(mesh) == "tpu"
        else {}
    )


def compute_dtype(setting: str, mesh: Mesh) -> np.dtype:
    automatic = "float32" if platform_of(mesh) == "cpu" else "bfloat16"
    return jnp.dtype(automatic if setting == "auto" else setting)


def weight_sharding(axes: Sequence[tuple[str, int]], mesh: Mesh, *, fsdp: bool) -> NamedSharding:
    """An axis that the mesh does not divide, such as an odd vocabulary, is held whole on each chip."""
    is_matrix = sum(name != "layer" for name, _ in axes) > 1
    table = _FSDP if fsdp and is_matrix else _TENSOR_PARALLEL
    spec = [
        table[name] if name in table and size % mesh.shape[table[name]] == 0 else None
        for name, size in axes
    ]
    return NamedSharding(mesh, P(*spec))


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(ROWS))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def distribute[T](tree: T, sharding: NamedSharding) -> T:
    """Puts arrays that every host holds alike onto the mesh, with no traffic between hosts."""
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(
            np.shape(array), sharding, np.asarray(array).__getitem__
        ),
        tree,
    )


def collect[T](tree: T) -> T:
    """Brings replicated arrays to this host."""
    return jax.tree.map(lambda array: np.asarray(array.addressable_data(0)), tree)
