"""A version's weights on their way from the learner to the samplers."""

import functools
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from slicerl.types import Chunk, Piece
from slicerl.weights.pieces import Loader, Shards, Tensors, batched

CHUNK_BYTES = 128 * 2**20


class Store(Protocol):
    """Where published chunks are kept: Ray's object store, or this process in debug mode."""

    def put(self, arrays: list[np.ndarray]) -> Any:
        """Keeps a copy of the arrays, and returns a handle to it."""

    def get(self, handle: Any) -> list[np.ndarray]: ...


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
