"""Tensors that lie in pieces: a model's files, a checkpoint, or published weights.

A piece is a box of a tensor under its Hugging Face name, so whoever reads it need not know the mesh
that wrote it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from slicerl.errors import RunError
from slicerl.types import Box, Piece
from slicerl.weights.tensor_file import StoredTensor

type Loader = Callable[[tuple[slice, ...]], np.ndarray]
type Shards = Iterable[tuple[Piece, np.ndarray]]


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


def overlap(first: Box, second: Box) -> Box | None:
    sides = zip(first, second, strict=True)
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in sides)
    return common if all(start < stop for start, stop in common) else None


class Tensors:
    """Reads any box of any tensor, and touches only the pieces that overlap it.

    A piece that lies `in_files` is slow to reach, and can be read only in whole rows.
    """

    def __init__(self, pieces: Iterable[tuple[Piece, Loader]], *, in_files: bool = False) -> None:
        self.in_files = in_files
        self._pieces: dict[str, list[tuple[Box, Loader]]] = defaultdict(list)
        for piece, load in pieces:
            self._pieces[piece.name].append((piece.box, load))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, pieces in self._pieces.items():
            far_corners = [_far_corner(box) for box, _ in pieces]
            shapes[name] = tuple(map(max, zip(*far_corners, strict=True)))
        return shapes

    def boxes(self, name: str) -> list[Box]:
        """Of the pieces of one tensor."""
        return [box for box, _ in self._pieces.get(name, ())]

    def read(self, name: str, box: Box) -> np.ndarray:
        boxes = []
        parts = []
        for held, load in self._pieces.get(name, ()):
            common = overlap(box, held)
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
    pieces = []
    for name, tensor in tensors.items():
        pieces.append((Piece(name, whole(tensor.shape)), tensor.__getitem__))
    return Tensors(pieces, in_files=True)
