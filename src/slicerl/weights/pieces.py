"""Tensors that lie in pieces: a model's files, a checkpoint, or published weights.

A piece is a box of a tensor under its Hugging Face name, so whoever reads it need not know the mesh
that wrote it.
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


def _overlap(first: Box, second: Box) -> Box | None:
    sides = zip(first, second, strict=True)
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in sides)
    return common if all(start < stop for start, stop in common) else None


class Tensors:
    """Reads any box of any tensor, and touches only the pieces that overlap it."""

    def __init__(self, pieces: Iterable[tuple[Piece, Loader]]) -> None:
        self._pieces: dict[str, list[tuple[Box, Loader]]] = defaultdict(list)
        for piece, load in pieces:
            self._pieces[piece.name].append((piece.box, load))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, pieces in self._pieces.items():
            far_corners = [_far_corner(box) for box, _ in pieces]
            shapes[name] = tuple(map(max, zip(*far_corners, strict=True)))
        return shapes

    def read(self, name: str, box: Box) -> np.ndarray:
        boxes = []
        parts = []
        for held, load in self._pieces.get(name, ()):
            common = _overlap(box, held)
            if common is not None:
                boxes.append(common)
                parts.append(np.asarray(load(within(common, held))))
        if sum(part.size for part in parts) != math.prod(extent(box)):
            raise RunError(f"The stored weights do not cover {name} {list(box)}.")
        if len(parts) == 1:
            return parts[0]
        result = np.empty(extent(box), parts[0].dtype)
        for common, part in zip(boxes, parts, strict=True):
            result[within(common, box)] = part
        return result


def _far_corner(box: Box) -> tuple[int, ...]:
    return tuple(stop for _, stop in box)


def batched(shards: Shards, limit: int) -> Iterator[dict[Piece, np.ndarray]]:
    """Gathers shards into batches of at most `limit` bytes. A larger shard is cut by rows."""
    batch: dict[Piece, np.ndarray] = {}
    size = 0
    for piece, array in _cut(shards, limit):
        if batch and size + array.nbytes > limit:
            yield batch
            batch = {}
            size = 0
        batch[piece] = array
        size += array.nbytes
    if batch:
        yield batch


def _cut(shards: Shards, limit: int) -> Shards:
    for piece, array in shards:
        if array.nbytes <= limit:
            yield piece, array
            continue
        rows = max(1, limit * len(array) // array.nbytes)
        (first_row, _), *other_sides = piece.box
        for start in range(0, len(array), rows):
            part = array[start : start + rows]
            side = (first_row + start, first_row + start + len(part))
            yield Piece(piece.name, (side, *other_sides)), part


def from_model_files(tensors: Mapping[str, StoredTensor]) -> Tensors:
    return Tensors(
        (Piece(name, whole(tensor.shape)), tensor.__getitem__) for name, tensor in tensors.items()
    )


def to_store(shards: Shards, store: Store, limit: int = CHUNK_BYTES) -> list[Chunk]:
    chunks = []
    for batch in batched(shards, limit):
        arrays = [_shareable(array) for array in batch.values()]
        chunks.append(Chunk(tuple(batch), store.put(arrays)))
    return chunks


def _shareable(array: np.ndarray) -> np.ndarray:
    """Ray shares a bfloat16 array without copying only as its uint16 view."""
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def from_store(chunks: tuple[Chunk, ...], store: Store) -> Tensors:
    """A chunk is fetched when it is first needed, and never if this host holds no part of it."""
    fetch = functools.cache(lambda number: store.get(chunks[number].handle))

    def load(number: int, position: int, index: tuple[slice, ...]) -> np.ndarray:
        array = fetch(number)[position][index]
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array

    pieces: list[tuple[Piece, Loader]] = []
    for number, chunk in enumerate(chunks):
        for position, piece in enumerate(chunk.pieces):
            pieces.append((piece, functools.partial(load, number, position)))
    return Tensors(pieces)


def to_folder(shards: Shards, folder: str, prefix: str) -> list[str]:
    """Writes safetensors files whose keys are `NAME@BOX`, and returns the files' names."""
    files = []
    for number, batch in enumerate(batched(shards, 4 * CHUNK_BYTES)):
        file = f"{prefix}-{number:04d}.safetensors"
        write_tensors(f"{folder}/{file}", {_key(piece): array for piece, array in batch.items()})
        files.append(file)
    return files


def from_folder(folder: str, files: Iterable[str]) -> Tensors:
    pieces = []
    for file in files:
        url = f"{folder}/{file}"
        if not storage.exists(url):
            raise RunError(
                f"{url} is missing. Restore it, or delete {folder} to use an older checkpoint."
            )
        for key, tensor in read_header(url).items():
            pieces.append((_piece(key), tensor.__getitem__))
    return Tensors(pieces)


def _key(piece: Piece) -> str:
    return f"{piece.name}@{json.dumps(piece.box)}"


def _piece(key: str) -> Piece:
    name, _, box = key.rpartition("@")
    return Piece(name, tuple(map(tuple, json.loads(box))))
