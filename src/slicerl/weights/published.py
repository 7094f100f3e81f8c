"""A version's weights on their way from the learner to the samplers.

The learner cuts each tensor where the samplers' chips divide it, and stores each tensor-parallel
(TP) shard in chunks of its own. So a host fetches only what its chips hold.
"""

import functools
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from slicerl.types import Box, Piece, TPShard, WeightChunk
from slicerl.weights.pieces import Loader, Shards, Tensors, cut_by_rows, within

CHUNK_BYTES = 128 * 2**20
_WRITER_THREADS = 4
_CARRIERS: dict[np.dtype, np.dtype] = {
    np.dtype(ml_dtypes.bfloat16): np.dtype(np.uint16),
    np.dtype(ml_dtypes.float8_e4m3fn): np.dtype(np.uint8),
}
"""Ray shares an array without copying only if its type is NumPy's own. No weight is unsigned."""
_CARRIED = {carrier: dtype for dtype, carrier in _CARRIERS.items()}


class Store(Protocol):
    """Where published chunks are kept: Ray's object store."""

    def put(self, arrays: list[np.ndarray]) -> Any:
        """Keeps a copy of the arrays, and returns a handle to it. Threads may call it at once."""

    def get(self, handles: Sequence[Any]) -> list[list[np.ndarray]]:
        """Fetches the chunks of one TP shard, side by side."""


class Cut(NamedTuple):
    """How the samplers' chips divide a tensor."""

    dimension: int
    size: int
    """The length of that dimension."""
    parts: int

    def divide(self, box: Box) -> Iterator[tuple[TPShard, Box]]:
        """Yields each TP shard that a box reaches into, with the part of the box that it has."""
        if self.parts == 1:
            yield TPShard(0, 1), box
            return
        width = self.size // self.parts
        start, stop = box[self.dimension]
        for part in range(start // width, math.ceil(stop / width)):
            sides = list(box)
            sides[self.dimension] = max(start, part * width), min(stop, (part + 1) * width)
            yield TPShard(part, self.parts), tuple(sides)


_UNCUT = Cut(0, 0, 1)


def to_store(
    shards: Shards, store: Store, cuts: Mapping[str, Cut] | None = None, limit: int = CHUNK_BYTES
) -> list[WeightChunk]:
    """Puts this host's shards in the store. A tensor that `cuts` lacks is whole on every chip.

    Chunks are stored side by side, each as soon as its shards have come.
    """
    filling: dict[TPShard, dict[Piece, np.ndarray]] = defaultdict(dict)
    sizes: Counter[TPShard] = Counter()

    def put(tp_shard: TPShard, batch: dict[Piece, np.ndarray]) -> WeightChunk:
        return WeightChunk(tp_shard, tuple(batch), store.put(list(map(_shareable, batch.values()))))

    with ThreadPoolExecutor(_WRITER_THREADS) as pool:
        chunks = []
        for piece, array in cut_by_rows(shards, limit):
            for tp_shard, box in (cuts or {}).get(piece.name, _UNCUT).divide(piece.box):
                part = array[within(box, piece.box)]
                if filling[tp_shard] and sizes[tp_shard] + part.nbytes > limit:
                    chunks.append(pool.submit(put, tp_shard, filling.pop(tp_shard)))
                    del sizes[tp_shard]
                filling[tp_shard][Piece(piece.name, box)] = part
                sizes[tp_shard] += part.nbytes
        chunks += [pool.submit(put, *last) for last in filling.items()]
        return [chunk.result() for chunk in chunks]


def from_store(chunks: Sequence[WeightChunk], store: Store) -> Tensors:
    """Returns the published tensors. A TP shard is fetched only when a part of it is read."""
    by_tp_shard = defaultdict(list)
    for chunk in chunks:
        by_tp_shard[chunk.tp_shard].append(chunk)
    pieces: list[tuple[Piece, Loader]] = []
    for members in by_tp_shard.values():
        tp_shard = _LazyTPShard(store, [chunk.handle for chunk in members])
        listed = itertools.chain.from_iterable(chunk.pieces for chunk in members)
        for position, piece in enumerate(listed):
            pieces.append((piece, functools.partial(tp_shard.load, position)))
    return Tensors(pieces)


class _LazyTPShard:
    """The arrays of one TP shard, which are all fetched when the first is read."""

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
        return array.view(_CARRIED.get(array.dtype, array.dtype))


def _shareable(array: np.ndarray) -> np.ndarray:
    """Ray shares an array without copying only if it is contiguous."""
    array = np.asarray(array, order="C")
    return array.view(_CARRIERS[array.dtype]) if array.dtype in _CARRIERS else array
