"""A version's weights on their way from the learner to the samplers.

The learner cuts its shards where the samplers' chips divide a layer, and stores each such lane in
chunks of its own. So a host fetches only what its chips hold.
"""

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from slicerl.types import Chunk, Piece, TPShard
from slicerl.weights.pieces import Loader, Shards, Tensors, batched, within

CHUNK_BYTES = 128 * 2**20
_UNDIVIDED = TPShard(0, 1)


class Store(Protocol):
    """Where published chunks are kept: Ray's object store, or this process in debug mode."""

    def put(self, arrays: list[np.ndarray]) -> Any:
        """Keeps a copy of the arrays, and returns a handle to it."""

    def get(self, handles: Sequence[Any]) -> list[list[np.ndarray]]:
        """Fetches the chunks of one lane, side by side."""


class Cut(NamedTuple):
    """How the samplers' chips divide a tensor."""

    dimension: int
    size: int
    """Of that dimension."""
    parts: int


def to_store(
    shards: Shards, store: Store, cuts: Mapping[str, Cut] | None = None, limit: int = CHUNK_BYTES
) -> list[Chunk]:
    """A tensor with no entry in `cuts` is held whole by every chip."""
    lanes = defaultdict(list)
    for piece, array in shards:
        for lane, part in _parts(piece, (cuts or {}).get(piece.name)):
            lanes[lane].append((part, array[within(part.box, piece.box)]))
    chunks = []
    for lane, held in lanes.items():
        for batch in batched(held, limit):
            arrays = [_shareable(array) for array in batch.values()]
            chunks.append(Chunk(lane, tuple(batch), store.put(arrays)))
    return chunks


def _parts(piece: Piece, cut: Cut | None) -> Iterator[tuple[TPShard, Piece]]:
    if cut is None:
        yield _UNDIVIDED, piece
        return
    width = cut.size // cut.parts
    start, stop = piece.box[cut.dimension]
    for part in range(start // width, math.ceil(stop / width)):
        box = list(piece.box)
        box[cut.dimension] = max(start, part * width), min(stop, (part + 1) * width)
        yield TPShard(part, cut.parts), Piece(piece.name, tuple(box))


def _shareable(array: np.ndarray) -> np.ndarray:
    """Ray shares an array without copying only if it is contiguous, and bfloat16 only as uint16."""
    array = np.asarray(array, order="C")
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def from_store(chunks: Sequence[Chunk], store: Store) -> Tensors:
    """A lane is fetched when it is first needed, and never if this host holds no part of it."""
    lanes = defaultdict(list)
    for chunk in chunks:
        lanes[chunk.lane].append(chunk)
    pieces: list[tuple[Piece, Loader]] = []
    for members in lanes.values():
        lane = _LazyLane(store, [chunk.handle for chunk in members])
        listed = itertools.chain.from_iterable(chunk.pieces for chunk in members)
        for position, piece in enumerate(listed):
            pieces.append((piece, functools.partial(lane.load, position)))
    return Tensors(pieces)


class _LazyLane:
    def __init__(self, store: Store, handles: Sequence[Any]) -> None:
        self._store = store
        self._handles = handles
        self._arrays: list[np.ndarray] = []
        self._fetching = threading.Lock()

    def load(self, position: int, index: tuple[slice, ...]) -> np.ndarray:
        with self._fetching:
            if not self._arrays:
                self._arrays = list(itertools.chain.from_iterable(self._store.get(self._handles)))
        array = self._arrays[position][index]
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
