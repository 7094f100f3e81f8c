"""Brings a new version of the weights onto the sampler's chips, in two steps.

`fetch` reads this host's shards into host memory, while decoding goes on. `swap_in` then replaces
the old weights between two dispatches, a tensor at a time, so a chip never holds two versions.

If a layer is spread over more chips than it has key-value heads, each head is copied to several.
"""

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
"""The shard of one tensor that each of this host's devices is to hold."""

_READER_THREADS = 4


def with_copied_heads(tensors: Tensors, leaves: Mapping[str, Leaf], copies: int) -> Tensors:
    """Returns a view of the tensors in which each key-value head is repeated `copies` times."""
    if copies == 1:
        return tensors

    def load(name: str, box: Box, index: tuple[slice, ...]) -> np.ndarray:
        sides = zip(box, index, strict=True)
        wanted = tuple((start + part.start, start + part.stop) for (start, _), part in sides)
        return tensors.read(name, wanted)

    sources = _pieces_with_copied_heads(tensors, leaves, copies)
    return Tensors((piece, functools.partial(load, piece.name, box)) for piece, box in sources)


def files_with_copied_heads(
    files: FileTensors, leaves: Mapping[str, Leaf], copies: int
) -> FileTensors:
    """Like `with_copied_heads`, for a model's files. Each host still reads only its own share."""
    if copies == 1:
        return files

    def find(name: str, box: Box) -> ModelTensor:
        (part,) = files.parts(name, box)
        return part.stored.whole_rows(part.index)

    sources = _pieces_with_copied_heads(files, leaves, copies)
    return FileTensors((piece, functools.partial(find, piece.name, box)) for piece, box in sources)


def _pieces_with_copied_heads(
    tensors: Tensors, leaves: Mapping[str, Leaf], copies: int
) -> Iterator[tuple[Piece, Box]]:
    """Yields each piece of the model with copied heads, and the box of the original to read."""
    for name, shape in tensors.shapes().items():
        axes = dict(leaves[name].axes) if name in leaves else {}
        box = whole(shape)
        if "kv_head" not in axes or "q_heads_per_group" in axes:
            yield Piece(name, box), box
            continue
        size = axes["head_size"]
        for head in range(axes["kv_head"]):
            copy, original = (
                ((n * size, (n + 1) * size), *box[1:]) for n in (head, head // copies)
            )
            yield Piece(name, copy), original


def fetch(tensors: Tensors, leaves: Mapping[str, Leaf], targets: Abstract) -> dict[str, HostShards]:
    """Reads this host's shards of the `targets` into host memory. It touches no device."""

    def fetch_leaf(name: str) -> HostShards:
        target = targets[name]
        shape = target.sharding.shard_shape(target.shape)

        @functools.cache
        def read(box: Box) -> np.ndarray:
            return np.asarray(tensors.read(name, box), target.dtype, order="C").reshape(shape)

        indices = target.sharding.addressable_devices_indices_map(target.shape)
        return {device: read(leaves[name].tensor_box(index)) for device, index in indices.items()}

    with ThreadPoolExecutor(_READER_THREADS) as pool:
        return dict(zip(targets, pool.map(fetch_leaf, targets), strict=True))


def by_device(weights: Weights) -> dict[str, HostShards]:
    """Returns weights that are on the chips already in the form that `swap_in` takes."""
    return {
        name: {shard.device: shard.data for shard in array.addressable_shards}
        for name, array in weights.items()
    }


def swap_in(weights: Weights, fetched: dict[str, HostShards], targets: Abstract) -> None:
    """Replaces the `weights` in place, and frees each tensor before its successor takes room."""
    for name, target in targets.items():
        if name in weights:
            weights.pop(name).delete()
        shards = [jax.device_put(shard, device) for device, shard in fetched.pop(name).items()]
        weights[name] = jax.make_array_from_single_device_arrays(
            target.shape, target.sharding, shards
        )
    jax.block_until_ready(weights)
