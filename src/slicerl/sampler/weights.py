"""A version's weights on their way onto the sampler's chips, which never hold two versions."""

import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import Box, Piece
from slicerl.weights.pieces import FileTensors, Tensors, whole
from slicerl.weights.shards import Abstract
from slicerl.weights.tensor_file import ModelTensor

type HostShards = Mapping[jax.Device, np.ndarray | jax.Array]
"""What each of this host's devices is to hold of one leaf."""

_READERS = 4


def with_copied_heads(tensors: Tensors, leaves: Mapping[str, Leaf], copies: int) -> Tensors:
    """The model's tensors, as the `leaves` of a model with so many copies of each head."""
    if copies == 1:
        return tensors

    def load(name: str, box: Box, index: tuple[slice, ...]) -> np.ndarray:
        sides = zip(box, index, strict=True)
        wanted = tuple((start + part.start, start + part.stop) for (start, _), part in sides)
        return tensors.read(name, wanted)

    sources = _sources(tensors, leaves, copies)
    return Tensors((piece, functools.partial(load, piece.name, box)) for piece, box in sources)


def files_with_copied_heads(
    files: FileTensors, leaves: Mapping[str, Leaf], copies: int
) -> FileTensors:
    """The same for a model's files, which stay files, so that each host reads only its share."""
    if copies == 1:
        return files

    def find(name: str, box: Box) -> ModelTensor:
        (part,) = files.parts(name, box)
        return part.stored.whole_rows(part.index)

    sources = _sources(files, leaves, copies)
    return FileTensors((piece, functools.partial(find, piece.name, box)) for piece, box in sources)


def _sources(
    tensors: Tensors, leaves: Mapping[str, Leaf], copies: int
) -> Iterator[tuple[Piece, Box]]:
    """The pieces of the model with copied heads, each with the box of the original that it is."""
    for name, shape in tensors.shapes().items():
        axes = dict(leaves[name].axes) if name in leaves else {}
        box = whole(shape)
        if "kv_head" not in axes or "q_heads_per_group" in axes:
            yield Piece(name, box), box
            continue
        size = axes["head_size"]
        for head in range(axes["kv_head"]):
            here, there = (((n * size, (n + 1) * size), *box[1:]) for n in (head, head // copies))
            yield Piece(name, here), there


def fetch(tensors: Tensors, leaves: Mapping[str, Leaf], targets: Abstract) -> dict[str, HostShards]:
    """Reads this host's shards into its memory, ready to be put on the chips. It touches none."""

    def of_leaf(name: str) -> HostShards:
        target = targets[name]
        shape = target.sharding.shard_shape(target.shape)

        @functools.cache
        def read(box: Box) -> np.ndarray:
            return np.asarray(tensors.read(name, box), target.dtype, order="C").reshape(shape)

        indices = target.sharding.addressable_devices_indices_map(target.shape)
        return {device: read(leaves[name].tensor_box(index)) for device, index in indices.items()}

    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(targets, pool.map(of_leaf, targets), strict=True))


def by_device(weights: Weights) -> dict[str, HostShards]:
    """For `swap_in`, weights that are on the chips already."""
    return {
        name: {shard.device: shard.data for shard in array.addressable_shards}
        for name, array in weights.items()
    }


def swap_in(weights: Weights, fetched: dict[str, HostShards], targets: Abstract) -> None:
    """Replaces one tensor after another, and frees each before its successor takes any room."""
    for name, target in targets.items():
        if name in weights:
            weights.pop(name).delete()
        shards = [jax.device_put(shard, device) for device, shard in fetched.pop(name).items()]
        weights[name] = jax.make_array_from_single_device_arrays(
            target.shape, target.sharding, shards
        )
    jax.block_until_ready(weights)
