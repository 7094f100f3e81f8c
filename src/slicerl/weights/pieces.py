"""Tensors that lie in pieces: a model's files, a checkpoint, or published weights.

A piece is a box of a tensor under its Hugging Face name, so whoever reads it need not know the mesh
that wrote it.
"""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slicerl.errors import RunError
from slicerl.types import Box, Piece
from slicerl.weights.tensor_file import File, ModelTensor, StoredTensor

type Loader = Callable[[tuple[slice, ...]], np.ndarray]
"""Reads a part of one piece, by an index that counts from the piece's own corner."""
type Shards = Iterable[tuple[Piece, np.ndarray]]

_ALIGNMENT = 64


def whole(shape: tuple[int, ...]) -> Box:
    """Returns the box that covers a tensor of this shape."""
    return tuple((0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    """Returns the shape of a box."""
    return tuple(stop - start for start, stop in box)


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Returns the index that picks `inner` out of an array that holds `outer`."""
    return tuple(
        slice(start - base, stop - base)
        for (start, stop), (base, _) in zip(inner, outer, strict=True)
    )


def overlap(first: Box, second: Box) -> Box | None:
    sides = zip(first, second, strict=True)
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in sides)
    return common if all(start < stop for start, stop in common) else None


class Tensors:
    """Tensors in pieces. Any box can be read, which touches only the pieces that overlap it."""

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
            common = overlap(box, held)
            if common is not None:
                boxes.append(common)
                parts.append(np.asarray(load(within(common, held))))
        _check_covered(name, box, boxes)
        if len(parts) == 1:
            return parts[0]
        result = np.empty(extent(box), parts[0].dtype)
        for common, part in zip(boxes, parts, strict=True):
            result[within(common, box)] = part
        return result


@dataclass(frozen=True)
class StoredPart:
    """A box of a tensor that lies within one piece. `stored[index]` gives its values."""

    name: str
    box: Box
    stored: ModelTensor
    index: tuple[slice, ...]


class FileTensors(Tensors):
    """Tensors whose pieces lie in files, which are slow to reach and give only whole rows.

    Each piece comes with a function that finds it, so that a file is opened only if it is needed.
    """

    def __init__(self, pieces: Iterable[tuple[Piece, Callable[[], ModelTensor]]]) -> None:
        self._finders = dict(pieces)
        super().__init__((piece, functools.partial(self._load, piece)) for piece in self._finders)

    def _load(self, piece: Piece, index: tuple[slice, ...]) -> np.ndarray:
        return self._finders[piece]()[index]

    def boxes(self, name: str) -> list[Box]:
        """Returns the boxes of one tensor's pieces."""
        return [box for box, _ in self._pieces.get(name, ())]

    def chunk_columns(self, name: str) -> int | None:
        """Returns `LazyTensor.chunk_columns` of a tensor that is one piece, and else None."""
        boxes = self.boxes(name)
        return self._finders[Piece(name, boxes[0])]().chunk_columns if len(boxes) == 1 else None

    def parts(self, name: str, box: Box) -> list[StoredPart]:
        """Divides a box of a tensor among the pieces that hold it."""
        parts = []
        for held in self.boxes(name):
            common = overlap(box, held)
            if common is not None:
                stored = self._finders[Piece(name, held)]()
                parts.append(StoredPart(name, common, stored, within(common, held)))
        _check_covered(name, box, [part.box for part in parts])
        return parts


def batched(shards: Shards, limit: int) -> Iterator[dict[Piece, np.ndarray]]:
    """Gathers shards into batches of at most `limit` bytes. A larger shard is cut by rows."""
    batch: dict[Piece, np.ndarray] = {}
    size = 0
    for piece, array in cut_by_rows(shards, limit):
        if batch and size + array.nbytes > limit:
            yield batch
            batch = {}
            size = 0
        batch[piece] = array
        size += array.nbytes
    if batch:
        yield batch


def from_model_files(tensors: Mapping[str, ModelTensor]) -> FileTensors:
    """Returns a model's tensors as one piece each."""
    return FileTensors(
        (Piece(name, whole(tensor.shape)), functools.partial(tensors.__getitem__, name))
        for name, tensor in tensors.items()
    )


def layers_together(names: Iterable[str]) -> list[str]:
    """Orders tensors so that those which differ only in their layer follow each other.

    A chunk of a Levanter checkpoint holds a part of every layer. In this order it is fetched once.
    """
    by_kind = defaultdict(list)
    for name in names:
        by_kind[re.sub(r"\d+", "", name)].append(name)
    return [name for alike in by_kind.values() for name in alike]


def empty_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an empty array that a CPU device can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class ReadAheadFile:
    """A buffered file for one thread that reads front to back. It fetches at least `nbytes`."""

    def __init__(self, file: File, nbytes: int) -> None:
        self.url = file.url
        self._file = file
        self._nbytes = nbytes
        self._start = 0
        self._held = memoryview(b"")

    def size(self) -> int:
        return self._file.size()

    def read(self, start: int, stop: int) -> memoryview:
        if start < self._start or stop > self._start + len(self._held):
            self._start = start
            self._held = memoryview(self._file.read(start, max(stop, start + self._nbytes)))
        return self._held[start - self._start : stop - self._start]


def read_parts(parts: Iterable[StoredPart]) -> Iterator[tuple[StoredPart, np.ndarray]]:
    """Yields the parts' values. Neighbours in a file share a request, and no more is read."""
    by_file = defaultdict(list)
    for part in parts:
        if isinstance(part.stored, StoredTensor):
            by_file[part.stored.file].append(
                _ByteRange(*part.stored.span(part.index), part, part.stored)
            )
        else:
            yield part, part.stored[part.index]
    for file, spans in by_file.items():
        for run in _adjacent(spans):
            ahead = ReadAheadFile(file, run[-1].stop - run[0].start)
            for span in run:
                yield span.part, dataclasses.replace(span.stored, file=ahead)[span.part.index]


class _ByteRange(NamedTuple):
    """The range of a file's bytes that holds a part."""

    start: int
    stop: int
    part: StoredPart
    stored: StoredTensor


def _adjacent(spans: list[_ByteRange]) -> list[list[_ByteRange]]:
    runs: list[list[_ByteRange]] = []
    for span in sorted(spans, key=lambda span: (span.start, span.stop)):
        if runs and runs[-1][-1].stop == span.start:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _check_covered(name: str, box: Box, parts: Iterable[Box]) -> None:
    if sum(math.prod(extent(part)) for part in parts) != math.prod(extent(box)):
        raise RunError(f"The stored weights do not cover {name} {list(box)}.")


def _far_corner(box: Box) -> tuple[int, ...]:
    return tuple(stop for _, stop in box)


def cut_by_rows(shards: Shards, limit: int) -> Shards:
    """Yields the shards, with any of more than `limit` bytes in several runs of rows."""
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
