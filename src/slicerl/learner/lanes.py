"""Where the samplers' chips divide each tensor, so that the learner can publish it in lanes."""

import math
from collections.abc import Iterable

from jax.sharding import AbstractMesh

from slicerl.devices.hardware import SliceType
from slicerl.devices.mesh import AXES, MODEL, weight_sharding
from slicerl.model.skeleton import Leaf
from slicerl.sampler.sizes import sampler_sizes
from slicerl.weights.layout import tensor_shape
from slicerl.weights.pieces import extent
from slicerl.weights.published import Cut
from slicerl.worker.job import Job


def chips_per_layer(job: Job) -> int:
    """Of a rollout slice. A worker with no slice is one host, which needs every part."""
    kind = job.config.cluster.rollout_slice
    return sampler_sizes(job, SliceType.parse(kind).hardware()).mesh.model if kind else 1


def cuts_of(leaves: Iterable[Leaf], chips: int) -> dict[str, Cut]:
    """By tensor name, for those that `chips` which share a layer divide between them."""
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
    everything = [slice(None)] * len(leaf.axes)
    nothing = [*everything[:axis], slice(0), *everything[axis + 1 :]]
    dimension = extent(leaf.tensor_box(tuple(nothing))).index(0)
    size = tensor_shape(leaf)[dimension]
    # No head is split. With more chips than heads, several chips hold the same one.
    head_size = dict(leaf.axes).get("head_size", 1)
    parts = math.gcd(size // head_size, chips)
    return Cut(dimension, size, parts) if parts > 1 else None
