"""A checkpoint's tensors, as files of pieces in a folder.

Each host writes many small files at once, and an index of the pieces in them. A reader opens
the indexes, and of the files only those that it needs.

A run's checkpoints are not TensorStore, on which Orbax's and Levanter's rest. It reaches buckets
with clients of its own, so fsspec's settings and the retries and errors of `storage` would not
apply. And both libraries import JAX, which the driver, where a checkpoint is exported, must not.
"""

import dataclasses
import functools
import gzip
import json
import logging
import math
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from slicerl import storage
from slicerl.errors import DamageError
from slicerl.redaction import without_secrets
from slicerl.types import Piece
from slicerl.weights.pieces import FileTensors, ReadAheadFile, Shards, batched
from slicerl.weights.tensor_file import StorageFile, StoredTensor, encode, read_header

OPTIMIZER_PREFIX = "optimizer/"
"""Begins the name of each tensor that is the optimiser's state, and no weight."""

# Small enough that both s3fs and gcsfs send a file in one request.
_FILE_BYTES = 32 * 2**20
_REMEDY = "Restore it from a copy."

log = logging.getLogger(__name__)


@dataclasses.dataclass
class FilesReport:
    """What reading some of a checkpoint's files has shown."""

    damage: str | None = None
    """A sentence on the first file that is not as it was written."""
    is_finite: bool = True
    values: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many of each tensor's values they hold."""
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """The least shape of each tensor in which their pieces fit."""

    def add(self, name: str, values: int, shape: tuple[int, ...]) -> None:
        self.values[name] += values
        self.shapes[name] = tuple(map(max, self.shapes.get(name, shape), shape))


type FileChecker = Callable[[str, Sequence[str]], Iterable[FilesReport]]
"""Has these files of a folder read, on any machines, and returns reports that cover each once."""


def to_folder(shards: Shards, folder: str, prefix: str) -> list[str]:
    """Writes safetensors files whose keys are `NAME@BOX`, and returns the files' names.

    Shards are taken only as fast as files are written, so that memory stays bounded.
    """
    index: dict[str, list[Piece]] = {}
    with ThreadPoolExecutor(storage.CONNECTIONS) as pool:
        writing: set[Future[None]] = set()
        for number, batch in enumerate(batched(shards, _FILE_BYTES)):
            if len(writing) == storage.CONNECTIONS:
                written, writing = wait(writing, return_when=FIRST_COMPLETED)
                for write in written:
                    write.result()
            file = f"{prefix}-{number:04d}.safetensors"
            index[file] = list(batch)
            writing.add(pool.submit(_write_file, f"{folder}/{file}", batch))
        if len(index) > 1:  # One file's header is its own index.
            writing.add(pool.submit(_write_index, _index_url(folder, prefix), index))
        for write in writing:
            write.result()
    return list(index)


def from_folder(folder: str, files: Iterable[str]) -> FileTensors:
    """Returns the tensors in these files. A file that is damaged raises DamageError when read."""
    opened = {name: _PieceFile(f"{folder}/{name}") for name in files}
    file_counts = Counter(name.rpartition("-")[0] for name in opened)
    indexes = [_index_url(folder, host) for host, count in file_counts.items() if count > 1]
    listed: dict[str, list[Piece]] = {}
    with ThreadPoolExecutor(storage.CONNECTIONS) as pool:
        for index in pool.map(_read_index, indexes):
            listed |= index
        unlisted = [name for name in opened if name not in listed]
        headers = pool.map(lambda name: list(opened[name].pieces()), unlisted)
        listed.update(zip(unlisted, headers, strict=True))
    pieces = []
    for name, file in opened.items():
        for piece in listed[name]:
            pieces.append((piece, functools.partial(file.find, piece)))
    return FileTensors(pieces)


def find_damage(folder: str, files: Iterable[str]) -> str | None:
    """Reads a whole checkpoint, and returns a sentence that names what is wrong with it, if any."""
    try:
        read_back(folder, files)
    except DamageError as damage:
        return damage.cause
    return None


def read_back(folder: str, files: Iterable[str], checker: FileChecker | None = None) -> bool:
    """Reads each byte once, and returns whether the weights are finite. Raises DamageError.

    With no `checker`, this process reads them. In files with no checksums, the only damage that it
    finds is what is missing or cut short.
    """
    whole = FilesReport()
    for report in checker(folder, list(files)) if checker else [check_files(folder, files)]:
        if report.damage:
            raise DamageError(report.damage, _REMEDY)
        whole.is_finite &= report.is_finite
        for name, shape in report.shapes.items():
            whole.add(name, report.values[name], shape)
    for name, shape in whole.shapes.items():
        if whole.values[name] != math.prod(shape):
            cause = f"{folder} is damaged: its pieces do not add up to {name}."
            raise DamageError(cause, _REMEDY)
    return whole.is_finite


def check_files(folder: str, files: Iterable[str]) -> FilesReport:
    """Reads some of a checkpoint's files, and reports what they hold."""
    report = FilesReport()
    urls = [f"{folder}/{file}" for file in files]
    try:
        with ThreadPoolExecutor(storage.CONNECTIONS) as pool:
            for stored, is_finite in pool.map(_check_file, urls):
                report.is_finite &= is_finite
                for piece, values in stored.items():
                    report.add(piece.name, values, tuple(stop for _, stop in piece.box))
    except DamageError as damage:
        return FilesReport(damage.cause)
    return report


class _PieceFile:
    """A file of pieces. Its header is read when it is first needed, and only once."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._opening = threading.Lock()
        self._pieces: dict[Piece, StoredTensor] | None = None

    def pieces(self) -> dict[Piece, StoredTensor]:
        with self._opening:
            if self._pieces is None:
                self._pieces = _pieces_in(self._url)
            return self._pieces

    def find(self, piece: Piece) -> StoredTensor:
        if piece not in self.pieces():
            raise DamageError(f"{self._url} is damaged: it lacks {piece.name}.", _REMEDY)
        return self.pieces()[piece]


def _write_file(url: str, batch: Mapping[Piece, np.ndarray]) -> None:
    parts = encode({_key(piece): array for piece, array in batch.items()}, checksums=True)
    storage.write(url, *parts, has_checksums=True)


def _write_index(url: str, index: Mapping[str, list[Piece]]) -> None:
    keys = {file: list(map(_key, pieces)) for file, pieces in index.items()}
    storage.write(url, gzip.compress(json.dumps(keys).encode(), mtime=0))


def _index_url(folder: str, prefix: str) -> str:
    return f"{folder}/{prefix}.index.json.gz"


def _read_index(url: str) -> dict[str, list[Piece]]:
    """Returns the pieces in each of a host's files. With no index, their headers are read."""
    try:
        keys = json.loads(gzip.decompress(storage.read(url)))
    except FileNotFoundError:
        return {}
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError):
        log.warning("%s is damaged, so each of its files is opened.", without_secrets(url))
        return {}
    return {file: list(map(_piece, in_file)) for file, in_file in keys.items()}


def _check_file(url: str) -> tuple[dict[Piece, int], bool]:
    """Reads a file, and returns its pieces' sizes and whether the weights among them are finite."""
    stored = _pieces_in(url)
    ahead = ReadAheadFile(StorageFile(url), _FILE_BYTES)
    is_finite = True
    for piece, tensor in stored.items():
        is_weight = not piece.name.startswith(OPTIMIZER_PREFIX)
        if is_weight or tensor.checksums:
            buffered = dataclasses.replace(tensor, file=ahead)
            step = _FILE_BYTES // tensor.dtype.itemsize
            for start in range(0, math.prod(tensor.shape), step):
                values = buffered.values(start, start + step)
                is_finite &= not is_weight or bool(np.isfinite(values).all())
    return {piece: math.prod(tensor.shape) for piece, tensor in stored.items()}, is_finite


def _pieces_in(url: str) -> dict[Piece, StoredTensor]:
    try:
        return {_piece(key): tensor for key, tensor in read_header(StorageFile(url)).items()}
    except FileNotFoundError:
        raise DamageError(f"The checkpoint is damaged: {url} is missing.", _REMEDY) from None
    except (ValueError, TypeError):
        raise DamageError(f"{url} is damaged, or not a checkpoint's file.", _REMEDY) from None


def _key(piece: Piece) -> str:
    return f"{piece.name}@{json.dumps(piece.box)}"


def _piece(key: str) -> Piece:
    name, _, box = key.rpartition("@")
    return Piece(name, tuple(map(tuple, json.loads(box))))
