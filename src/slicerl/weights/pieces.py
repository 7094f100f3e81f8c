"""Tensors that lie in pieces. A model's files, a checkpoint and published weights are all read this way.

A piece is a box of a tensor under its Hugging Face name, so whoever reads it need not know the mesh that wrote it.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from slicerl import storage
from slicerl.errors import RunError
from slicerl.types import Box, Chunk, Piece
from slicerl.weights.tensor_file import StoredTensor, read_header, write_tensors

CHUNK_BYTES = 128 * 2**20

type Loader = Callable[[tuple[slice, ...]], np.ndarray]
type Shards = Iterable[tuple[Piece, np.ndarray]]


class Store(Protocol):
    """Where published chunks are kept: Ray's object store, or this process in debug mode."""

    def put(self, arrays: list[np.ndarray]) -> Any:
        """Keeps a copy of the arrays, and returns a handle to it."""

    def get(self, handle: Any) -> list[np.ndarray]: ...


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index that picks `inner` out of an array that holds `outer`."""
    return tuple(
        slice(start - base, stop - base)
        for (start, stop), (base, _) in zip(inner, outer, strict=True)
    )


class Tensors:
    """Reads any box of any tensor, and touches only the pieces that overlap it."""

    def __init__(self, pieces: Iterable[tuple[Piece, Loader]]) -> None:
        self._pieces: dict[str, list[tuple[Box, Loader]]] = defaultdict(list)
        for piece, load in pieces:
            self._pieces[piece.name].append((piece.box, load))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(
                max(stop for _, stop in side)
                for side in zip(*(box for box, _ in pieces), strict=True)
            )
            for name, pieces in self._pieces.items()
        }

    def read(self, name: str, box: Box) -> np.ndarray:
        found = []
        for held, load in self._pieces.get(name, ()):
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, held, strict=True))
            if all(start < stop for start, stop in common):
                found.append((common, np.asarray(load(within(common, held)))))
        if sum(part.size for _, part in found) != math.prod(extent(box)):
            raise RunError(f"The stored weights do not cover {name} {list(box)}.")
        if len(found) == 1:
            return found[0][1]
        result = np.empty(extent(box), found[0][1].dtype)
        for common, part in found:
            result[within(common, box)] = part
        return result


def batched(shards: Shards, limit: int) -> Iterator[dict[Piece, np.ndarray]]:
    """Gathers shards into batches of at most `limit` bytes, cutting a larger shard into runs of rows."""
    batch: dict[Piece, np.ndarray] = {}
    size = 0
    for piece, array in (part for shard in shards for part in _cut(*shard, limit)):
        if batch and size + array.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[piece] = array
        size += array.nbytes
    if batch:
        yield batch


def _cut(piece: Piece, array: np.ndarray, limit: int) -> Shards:
    if array.nbytes <= limit:
        yield piece, array
        return
    rows = max(1, limit * len(array) // array.nbytes)
    base = piece.box[0][0]
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        yield Piece(piece.name, ((base + start, base + start + len(part)), *piece.box[1:])), part


def from_model_files(tensors: Mapping[str, StoredTensor]) -> Tensors:
    return Tensors(
        (Piece(name, whole(tensor.shape)), tensor.__getitem__) for name, tensor in tensors.items()
    )


def to_store(shards: Shards, store: Store, limit: int = CHUNK_BYTES) -> list[Chunk]:
    # Ray shares a bfloat16 array without copying only as its uint16 view.
    return [
        Chunk(
            tuple(batch),
            store.put(
                [a.view(np.uint16) if a.dtype == ml_dtypes.bfloat16 else a for a in batch.values()]
            ),
        )
        for batch in batched(shards, limit)
    ]


def from_store(chunks: tuple[Chunk, ...], store: Store) -> Tensors:
    """A chunk is fetched when it is first needed, and never if this host holds no part of it."""
    fetch = functools.cache(lambda number: store.get(chunks[number].handle))

    def load(number: int, position: int, index: tuple[slice, ...]) -> np.ndarray:
        array = fetch(number)[position][index]
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array

    return Tensors(
        (piece, functools.partial(load, number, position))
        for number, chunk in enumerate(chunks)
        for position, piece in enumerate(chunk.pieces)
    )


def to_folder(shards: Shards, folder: str, prefix: str) -> list[str]:
    """Writes safetensors files whose keys are `NAME@BOX`, and returns the files' names."""
    files = []
    for number, batch in enumerate(batched(shards, 4 * CHUNK_BYTES)):
        files.append(f"{prefix}-{number:04d}.safetensors")
        write_tensors(
            f"{folder}/{files[-1]}",
            {f"{p.name}@{json.dumps(p.box)}": array for p, array in batch.items()},
        )
    return files


def from_folder(folder: str, files: Iterable[str]) -> Tensors:
    pieces = []
    for file in files:
        if not storage.exists(f"{folder}/{file}"):
            raise RunError(
                f"{folder}/{file} is missing. Restore it, or delete {folder} to use an older checkpoint."
            )
        for key, tensor in read_header(f"{folder}/{file}").items():
            name, _, box = key.rpartition("@")
            pieces.append(
                (Piece(name, tuple(tuple(side) for side in json.loads(box))), tensor.__getitem__)
            )
    return Tensors(pieces)
