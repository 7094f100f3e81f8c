"""Hands the learner's weights to the store that the samplers take them from."""

import functools
import math
from collections.abc import Iterable

import jax
from jax.sharding import AbstractMesh, Mesh

from slicerl.devices.hardware import SliceType
from slicerl.devices.mesh import AXES, MODEL, weight_sharding
from slicerl.learner.programs import LearnerPrograms
from slicerl.model.skeleton import Leaf, Skeleton, Weights
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import SCALE_SUFFIX, Version, WeightChunk
from slicerl.weights import published, shards
from slicerl.weights.device_store import DeviceStore
from slicerl.weights.loading import tensor_shape
from slicerl.weights.pieces import extent
from slicerl.weights.published import Cut
from slicerl.weights.quantized import quantize_weights
from slicerl.worker.job import Job


class Publisher:
    """Publishes the trained weights as the samplers compute with them, which may be in 8 bits."""

    def __init__(
        self, job: Job, programs: LearnerPrograms, mesh: Mesh, store: published.Store | DeviceStore
    ) -> None:
        self._store = store
        self._trainable = job.trainable
        self._trained = list(programs.trained)
        leaves = programs.leaves
        # Adapters stay as they are, and the samplers quantise their base themselves.
        kind = None if job.lora or job.is_teacher else job.config.sampling.quantize_weights
        if kind:
            leaves = Skeleton(job.architecture, stacked=True, quantize=kind).leaves
        self._leaves = {
            name: leaf
            for name, leaf in leaves.items()
            if name.removesuffix(SCALE_SUFFIX) in programs.trained
        }
        self._cuts = tensor_parallel_cuts(self._leaves.values(), _sampler_tensor_parallel(job))
        self._quantize = None
        if kind:
            targets = shards.abstract(self._leaves.values(), mesh, programs.dtype, fsdp=True)
            self._quantize = jax.jit(
                functools.partial(quantize_weights, leaves=self._leaves),
                out_shardings={name: target.sharding for name, target in targets.items()},
            )

    def prepare(self, rounded: Weights) -> Weights:
        """Returns the arrays to publish. It may run a program on the mesh."""
        trained = {name: rounded[name] for name in self._trained}
        return self._quantize(trained) if self._quantize else trained

    def put(
        self, arrays: Weights, version: Version, evaluated: Version | None
    ) -> list[WeightChunk]:
        """Puts this host's part of the prepared arrays in the store."""
        if isinstance(self._store, DeviceStore):
            return self._store.put(version, arrays, self._leaves, evaluated)
        held = shards.local_shards(arrays, self._leaves)
        # Samplers read the frozen layers of a stack from the model's files, once.
        changed = ((piece, array) for piece, array in held if piece.name in self._trainable)
        return published.to_store(changed, self._store, self._cuts)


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
