"""A checkpoint's tensors, as files of pieces in a folder."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from slicerl import storage
from slicerl.errors import DamageError, without_secrets
from slicerl.types import Piece
from slicerl.weights.pieces import Shards, Tensors, batched
from slicerl.weights.tensor_file import StoredTensor, encode, read_header

_FILE_BYTES = 512 * 2**20
_CHECKED_BYTES = 16 * 2**20
_CHECKING_THREADS = 16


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
