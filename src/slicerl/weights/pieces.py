"""Tensors that lie in pieces: a model's files, a checkpoint, or published weights.

A piece is a box of a tensor under its Hugging Face name, so whoever reads it need not know the mesh
that wrote it.
"""

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from slicerl import storage
from slicerl.errors import DamageError, RunError, without_secrets
from slicerl.types import Box, Chunk, Piece
from slicerl.weights.tensor_file import StoredTensor, encode, read_header

CHUNK_BYTES = 128 * 2**20
_FILE_BYTES = 512 * 2**20
_CHECKED_BYTES = 16 * 2**20
_CHECKING_THREADS = 16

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
    """Writes safetensors files whose keys are `NAME@BOX`, and returns the files' names.

    Each is gathered and hashed while the one before it is written.
    """
    files = []
    with ThreadPoolExecutor(1) as writer:
        writing = None
        for number, batch in enumerate(batched(shards, _FILE_BYTES)):
            parts = encode({_key(piece): array for piece, array in batch.items()}, checksums=True)
            if writing is not None:
                writing.result()
            files.append(f"{prefix}-{number:04d}.safetensors")
            writing = writer.submit(storage.write, f"{folder}/{files[-1]}", *parts)
        if writing is not None:
            writing.result()
    return files


def from_folder(folder: str, files: Iterable[str]) -> Tensors:
    """Opening, or a later read of bytes that do not match their checksums, raises DamageError."""
    return _joined(_stored_pieces(folder, files))


def find_damage(folder: str, files: Iterable[str]) -> str | None:
    """Reads a whole checkpoint, and returns a sentence that names what is wrong with it, if any.

    In files with no checksums, it finds only what is missing or cut short.
    """
    try:
        stored = _stored_pieces(folder, files)
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            list(pool.map(_read_through, stored.values()))
    except DamageError as damage:
        return damage.cause
    held: Counter[str] = Counter()
    for piece, tensor in stored.items():
        held[piece.name] += math.prod(tensor.shape)
    for name, shape in _joined(stored).shapes().items():
        if held[name] != math.prod(shape):
            return without_secrets(f"{folder} is damaged: its pieces do not add up to {name}.")
    return None


def _read_through(tensor: StoredTensor) -> None:
    if tensor.checksums is not None:
        for start in range(0, tensor.nbytes, _CHECKED_BYTES):
            tensor.read(start, min(start + _CHECKED_BYTES, tensor.nbytes))


def _stored_pieces(folder: str, files: Iterable[str]) -> dict[Piece, StoredTensor]:
    stored = {}
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        for pieces in pool.map(_pieces_in, [f"{folder}/{file}" for file in files]):
            stored.update(pieces)
    return stored


def _pieces_in(url: str) -> dict[Piece, StoredTensor]:
    remedy = "Restore it from a copy."
    try:
        return {_piece(key): tensor for key, tensor in read_header(url).items()}
    except FileNotFoundError:
        raise DamageError(f"The checkpoint is damaged: {url} is missing.", remedy) from None
    except (ValueError, TypeError):
        raise DamageError(f"{url} is damaged, or not a checkpoint's file.", remedy) from None


def _joined(stored: Mapping[Piece, StoredTensor]) -> Tensors:
    return Tensors((piece, tensor.__getitem__) for piece, tensor in stored.items())


def _key(piece: Piece) -> str:
    return f"{piece.name}@{json.dumps(piece.box)}"


def _piece(key: str) -> Piece:
    name, _, box = key.rpartition("@")
    return Piece(name, tuple(map(tuple, json.loads(box))))
