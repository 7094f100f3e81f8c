"""Brings the weights onto the sampler's chips, in the form that its programs take.

A version from another process comes in two steps. `fetch` reads this host's shards into host
memory, while decoding goes on. `swap_in` then replaces the old weights between two dispatches, a
tensor at a time, so a chip never holds two versions. A learner on the same devices has its weights
converted there.

If a layer is spread over more chips than it has key-value heads, each head is copied to several.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from slicerl.model.architecture import Architecture
from slicerl.model.skeleton import Leaf, Weights
from slicerl.model.spec import AttentionSpec
from slicerl.sampler.model_runner import ModelRunner
from slicerl.types import Box, Manifest, Piece, Version
from slicerl.weights import published
from slicerl.weights.device_store import DeviceStore
from slicerl.weights.pieces import FileTensors, Tensors, from_model_files, whole
from slicerl.weights.quantized import load_quantized
from slicerl.weights.shards import Abstract
from slicerl.weights.tensor_file import ModelTensor
from slicerl.worker.job import Job

type HostShards = Mapping[jax.Device, np.ndarray | jax.Array]
"""The shard of one tensor that each of this host's devices is to hold."""
type _Copies = Mapping[str, int]
"""For each tensor whose key-value heads are repeated, how often they are."""

_READER_THREADS = 4


class Receiver:
    """Holds a sampler's weights, and replaces the trained ones with each version."""

    def __init__(self, job: Job, runner: ModelRunner, store: published.Store | DeviceStore) -> None:
        self._source = job.source
        self._runner = runner
        self._store = store
        self._head_copies = _head_copies(job.architecture, runner.leaves)
        self._staged: dict[Version, Callable[[], None]] = {}
        """The function that puts the staged version in place."""
        if isinstance(store, DeviceStore):
            store.convert = _Converter(runner, self._head_copies)
        self.arrays: Weights = {}
        """What the programs take. A swap changes it in place."""
        if runner.base:
            self._swap_in(_by_device(self._load_from_files(runner.base)), runner.base)

    def stage(self, manifest: Manifest) -> None:
        self._staged = {}  # A version that another host failed to stage must not take room.
        runner = self._runner
        if not manifest.chunks:
            # Loading files runs programs on the mesh. Only `slicerl eval` does, before it decodes.
            fetched = _by_device(self._load_from_files(runner.published))
        elif isinstance(self._store, DeviceStore):
            ready = self._store.get(manifest.version)
            self._staged = {manifest.version: functools.partial(self.arrays.update, ready)}
            return
        else:
            tensors = published.from_store(manifest.chunks, self._store)
            tensors = _with_copied_heads(tensors, runner.leaves, self._head_copies)
            fetched = fetch(tensors, runner.leaves, runner.published)
        self._staged = {manifest.version: lambda: self._swap_in(fetched, runner.published)}

    def swap(self, version: Version) -> None:
        self._staged.pop(version)()

    def _swap_in(self, fetched: dict[str, HostShards], targets: Abstract) -> None:
        runner = self._runner
        joined = {name: parts for name, parts in runner.joined.items() if parts[0] in targets}
        alone = dict(targets)
        for name, parts in joined.items():
            if name in self.arrays:
                self.arrays.pop(name).delete()
            placed: Weights = {}
            swap_in(placed, fetched, {part: alone.pop(part) for part in parts})
            self.arrays[name] = runner.join(name, [placed.pop(part) for part in parts])
        swap_in(self.arrays, fetched, alone)

    def _load_from_files(self, targets: Abstract) -> Weights:
        leaves = self._runner.leaves
        files = from_model_files(self._source.tensors())
        files = _files_with_copied_heads(files, leaves, self._head_copies)
        return load_quantized(files, leaves, targets, self._runner.dtype)


class _Converter:
    """Makes a sampler's arrays from the stacks of a learner on the same devices, in one program."""

    def __init__(self, runner: ModelRunner, head_copies: _Copies) -> None:
        self._runner = runner
        self._head_copies = head_copies
        arrays, _ = runner.resident().values()
        shardings = {
            name: array.sharding
            for name, array in arrays.items()
            if runner.joined.get(name, [name])[0] in runner.published
        }
        self._program = jax.jit(self._convert, static_argnums=0, out_shardings=shardings)

    def __call__(self, weights: Weights, leaves: Mapping[str, Leaf]) -> Weights:
        mesh = next(iter(self._runner.published.values())).sharding.mesh
        stacks = [_in_order_of(mesh, stack) for stack in weights.values()]
        return jax.block_until_ready(self._program(tuple(map(leaves.get, weights)), stacks))

    def _convert(self, leaves: tuple[Leaf, ...], stacks: list[jax.Array]) -> Weights:
        targets = self._runner.published
        tensors = {}
        for leaf, stack in zip(leaves, stacks, strict=True):
            for layer, name in enumerate(leaf.tensor_names):
                if name not in targets:  # A frozen layer of a stack.
                    continue
                tensor = stack[layer] if leaf.stacked else jnp.copy(stack)
                if name in self._head_copies:
                    tensor = jnp.repeat(tensor, self._head_copies[name], axis=0)
                tensors[name] = tensor.reshape(targets[name].shape)
        for name, parts in self._runner.joined.items():
            if parts[0] in targets:
                tensors[name] = self._runner.join(name, [tensors.pop(part) for part in parts])
        return tensors


def _in_order_of(mesh: Mesh, array: jax.Array) -> jax.Array:
    """Moves an array's shards so that its devices are in the mesh's order, as one program needs."""
    assert isinstance(array.sharding, NamedSharding)
    own = array.sharding.mesh
    reordered = Mesh(mesh.devices.reshape(own.axis_sizes), own.axis_names)
    return jax.device_put(array, NamedSharding(reordered, array.sharding.spec))


def _head_copies(stored: Architecture, leaves: Mapping[str, Leaf]) -> _Copies:
    copies = {}
    for name, leaf in leaves.items():
        axes = dict(leaf.axes)
        if "kv_head" in axes and "q_heads_per_group" not in axes:
            mixer = stored.layers[int(name.split(".")[2])].mixer
            assert isinstance(mixer, AttentionSpec)
            copies[name] = axes["kv_head"] // mixer.kv_heads
    return {name: count for name, count in copies.items() if count > 1}


def _with_copied_heads(tensors: Tensors, leaves: Mapping[str, Leaf], copies: _Copies) -> Tensors:
    """Returns a view of the tensors in which each key-value head is repeated."""
    if not copies:
        return tensors

    def load(name: str, box: Box, index: tuple[slice, ...]) -> np.ndarray:
        sides = zip(box, index, strict=True)
        wanted = tuple((start + part.start, start + part.stop) for (start, _), part in sides)
        return tensors.read(name, wanted)

    sources = _pieces_with_copied_heads(tensors, leaves, copies)
    return Tensors((piece, functools.partial(load, piece.name, box)) for piece, box in sources)


def _files_with_copied_heads(
    files: FileTensors, leaves: Mapping[str, Leaf], copies: _Copies
) -> FileTensors:
    """Like `_with_copied_heads`, for a model's files. Each host still reads only its own share."""
    if not copies:
        return files

    def find(name: str, box: Box) -> ModelTensor:
        (part,) = files.parts(name, box)
        return part.stored.whole_rows(part.index)

    sources = _pieces_with_copied_heads(files, leaves, copies)
    return FileTensors((piece, functools.partial(find, piece.name, box)) for piece, box in sources)


def _pieces_with_copied_heads(
    tensors: Tensors, leaves: Mapping[str, Leaf], copies: _Copies
) -> Iterator[tuple[Piece, Box]]:
    """Yields each piece of the model with copied heads, and the box of the original to read."""
    for name, shape in tensors.shapes().items():
        box = whole(shape)
        if name not in copies:
            yield Piece(name, box), box
            continue
        axes = dict(leaves[name].axes)
        size = axes["head_size"]
        for head in range(axes["kv_head"]):
            copy, original = (
                ((n * size, (n + 1) * size), *box[1:]) for n in (head, head // copies[name])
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


def _by_device(weights: Weights) -> dict[str, HostShards]:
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
