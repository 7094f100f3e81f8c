"""`slicerl.load_model`: any model that a run can start from, as a module on the caller's mesh."""

import os
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from slicerl.checkpoints import store
from slicerl.checkpoints.origins import RunModel, find_model
from slicerl.checkpoints.trained import MASTER_DTYPE, TrainedModel
from slicerl.concurrency import in_background
from slicerl.config import ModelConfig
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import AXES, DATA, MODEL, build_mesh
from slicerl.model.skeleton import Skeleton
from slicerl.rundir.history import History
from slicerl.weights import loading, pieces, shards
from slicerl.weights.source import ModelSource
from slicerl.weights.tensor_file import ModelTensor

if TYPE_CHECKING:
    from levanter.models.lm_model import LmHeadModel


def load_model(
    name: str | os.PathLike[str],
    mesh: Mesh | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> "LmHeadModel":
    """Returns the float32 model that a worker would hold.

    `name`, `base` and `revision` are as the settings of `model`. A LoRA run's adapters are merged.

    The weights are sharded as the learner's are, over the axes of `mesh` that are named "data" and
    "model", and copied over any others. With no `mesh`, the active one is used. If none is active,
    all devices form one "data" axis. With several hosts, each must make the same call.
    """
    base = None if base is None else os.fspath(base)
    config = ModelConfig(name=os.fspath(name), base=base, revision=revision)
    source = find_model(config, streams=jax.process_count() > 1)
    if mesh is None:
        mesh = _default_mesh()
    # A new thread sees neither the caller's active mesh nor its mapping of Haliax's axes.
    return in_background("slicerl-load-model", _load, source, mesh).result()


def _default_mesh() -> Mesh:
    active = jax.sharding.get_mesh()
    if not active.empty:
        return active
    return build_mesh(jax.devices(), MeshShape(1, jax.device_count(), 1))


def _load(source: ModelSource, mesh: Mesh) -> "LmHeadModel":
    skeleton = Skeleton(source.architecture, stacked=True)
    targets = shards.abstract(skeleton.leaves.values(), _as_ours(mesh), MASTER_DTYPE, fsdp=True)
    weights = loading.load(pieces.from_model_files(_tensors(source)), skeleton.leaves, targets)
    return skeleton.fill({name: _relabelled(array, mesh) for name, array in weights.items()})


def _tensors(source: ModelSource) -> dict[str, ModelTensor]:
    if not isinstance(source, RunModel):
        return source.tensors()
    history = History.open(source.origin.run_dir)
    checkpoint = store.choose(history, source.origin.step)
    return TrainedModel(history, checkpoint, streams=source.streams).tensors()


def _sharding_axes(mesh: Mesh) -> list[str]:
    """Returns the axes that divide weights. On an explicit one, the model would not type-check."""
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return [axis for axis in (DATA, MODEL) if types.get(axis) == AxisType.Auto]


def _as_ours(mesh: Mesh) -> Mesh:
    """Returns the same devices under slicerl's three axes, with all other axes as replicas."""
    kept = _sharding_axes(mesh)
    positions = [mesh.axis_names.index(axis) for axis in kept]
    devices = np.moveaxis(mesh.devices, positions, range(-len(kept), 0))
    sizes = [mesh.shape[axis] if axis in kept else 1 for axis in (DATA, MODEL)]
    return Mesh(devices.reshape(-1, *sizes), AXES)


def _relabelled(array: jax.Array, mesh: Mesh) -> jax.Array:
    """Returns an array on `_as_ours(mesh)` as one on `mesh`. Each device keeps its shard."""
    assert isinstance(array.sharding, NamedSharding)
    kept = _sharding_axes(mesh)
    spec = PartitionSpec(*(axis if axis in kept else None for axis in array.sharding.spec))
    local = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, spec), local)
