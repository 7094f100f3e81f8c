"""Hands the learner's weights to the store that the samplers take them from."""

import functools
import math
from collections.abc import Callable, Iterable

import jax
from jax.sharding import AbstractMesh, Mesh

from slicerl.devices.hardware import SliceType
from slicerl.devices.mesh import AXES, MODEL, weight_sharding
from slicerl.learner.programs import LearnerPrograms
from slicerl.model.skeleton import Leaf, Skeleton, Weights
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Box, Version, WeightChunk, unscaled
from slicerl.weights import published, shards
from slicerl.weights.device_store import DeviceStore
from slicerl.weights.loading import tensor_shape
from slicerl.weights.pieces import extent, within
from slicerl.weights.published import Cut
from slicerl.weights.quantized import quantize_weights
from slicerl.weights.shards import DeviceShard
from slicerl.worker.job import Job

type Upload = Callable[[Version, Version | None], list[WeightChunk]]
"""Stores a version, given its name and that of the one being evaluated."""


class Publisher:
    """Publishes the trained weights as the samplers compute with them, which may be in 8 bits."""

    def __init__(
        self, job: Job, programs: LearnerPrograms, mesh: Mesh, store: published.Store | DeviceStore
    ) -> None:
        self._store = store
        self._trainable = job.trainable
        self._trained = list(programs.trained)
        self._as_stored = programs.head_order.as_stored
        leaves = programs.leaves
        # Adapters stay as they are, and the samplers quantise their base themselves.
        kind = None if job.lora or job.is_teacher else job.config.sampling.quantize_weights
        if kind:
            leaves = Skeleton(job.architecture, stacked=True, quantize=kind).leaves
        self._leaves = {
            name: leaf for name, leaf in leaves.items() if unscaled(name) in programs.trained
        }
        self._cuts = tensor_parallel_cuts(self._leaves.values(), _sampler_tensor_parallel(job))
        self._quantize = None
        if kind:
            targets = shards.abstract(self._leaves.values(), mesh, programs.dtype, fsdp=True)
            self._quantize = jax.jit(
                functools.partial(quantize_weights, leaves=self._leaves),
                out_shardings={name: target.sharding for name, target in targets.items()},
            )

    def prepare(self, rounded: Weights) -> Upload:
        """Runs the programs that publishing needs, and returns the function that does the rest."""
        arrays = self._as_stored({name: rounded[name] for name in self._trained})
        if self._quantize:
            arrays = self._quantize(arrays)
        store = self._store
        if isinstance(store, DeviceStore):
            return functools.partial(store.put, arrays, self._leaves)
        held = []
        for shard in shards.device_shards(arrays, self._leaves):
            held += _in_columns(shard, self._cuts.get(shard.tensor_names[0]))

        def upload(_version: Version, _evaluated: Version | None) -> list[WeightChunk]:
            arriving = shards.to_host(held)
            # Samplers read the frozen layers of a stack from the model's files, once.
            changed = ((piece, array) for piece, array in arriving if piece.name in self._trainable)
            return published.to_store(changed, store, self._cuts)

        return upload


def _in_columns(shard: DeviceShard, cut: Cut | None) -> list[DeviceShard]:
    """Cuts a shard between columns on its device. On the host, that would take a second copy."""
    boxes = tuple(box for _, box in cut.divide(shard.box)) if cut and cut.dimension else ()
    if len(boxes) < 2:
        return [shard]
    parts = zip(boxes, _slices(shard.data, shard.box, boxes), strict=True)
    return [DeviceShard(shard.tensor_names, box, data) for box, data in parts]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slices(data: jax.Array, held: Box, boxes: tuple[Box, ...]) -> list[jax.Array]:
    layers = data.reshape(-1, *extent(held))
    return [layers[:, *within(box, held)] for box in boxes]


def tensor_parallel_cuts(leaves: Iterable[Leaf], chips: int) -> dict[str, Cut]:
    """Returns where a sampler's `chips` TP shards divide each tensor, by the tensor's name.

    The learner publishes a tensor in those parts, so that a sampler's host fetches only its own.
    """
    cuts = {}
    for leaf in leaves:
        if cut := _cut(leaf, chips):
            cuts.update(dict.fromkeys(leaf.tensor_names, cut))
    return cuts


def _cut(leaf: Leaf, chips: int) -> Cut | None:
    one_chip = AbstractMesh((1,) * len(AXES), AXES)
    spec = weight_sharding(leaf.axes, one_chip, fsdp=False).spec
    if MODEL not in spec:
        return None
    axis = list(spec).index(MODEL)
    # An empty slice of that axis shows which dimension of the tensor it is folded into.
    everything = [slice(None)] * len(leaf.axes)
    nothing = [*everything[:axis], slice(0), *everything[axis + 1 :]]
    dimension = extent(leaf.tensor_box(tuple(nothing))).index(0)
    size = tensor_shape(leaf)[dimension]
    # No head is split. With more chips than heads, several chips hold the same one.
    head_size = dict(leaf.axes).get("head_size", 1)
    parts = math.gcd(size // head_size, chips)
    return Cut(dimension, size, parts) if parts > 1 else None


def _sampler_tensor_parallel(job: Job) -> int:
    """Returns the TP size of a rollout slice, or 1 for a lone host, which needs every part."""
    kind = job.config.cluster.rollout_slice
    return sampler_sizes(job, SliceType.parse(kind).hardware()).mesh.model if kind else 1
