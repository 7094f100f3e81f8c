"""Safetensors files on any file system, read by byte range: a host fetches only its own rows.

The safetensors package does not serve. It opens only local files, so each host would download every
file of a bucket whole, and it writes only after copying all tensors twice.

A file may carry checksums in its metadata. `xxh3_block` is a number of bytes, and `xxh3:NAME` lists
the XXH3-64 of each such block of a tensor. A reader checks the blocks that it touches.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import ml_dtypes
import numpy as np
import xxhash

from slicerl import storage
from slicerl.config import parsing
from slicerl.errors import DamageError, InputError
from slicerl.types import Box

_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
    "U32": np.dtype(np.uint32),
    "BOOL": np.dtype(np.bool_),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000
_OPENING_BYTES = 2**14  # Most headers end within it, and then take one request.
# A reader fetches whole blocks, and on a large slice a piece has only some hundred KiB.
_BLOCK_BYTES = 2**16


class File(Protocol):
    """Bytes that can be read by range, from any thread."""

    @property
    def url(self) -> str: ...

    def size(self) -> int: ...

    def read(self, start: int, stop: int) -> bytes | memoryview: ...


@dataclass(frozen=True)
class StorageFile:
    """A file on a disk or in a bucket."""

    url: str

    def size(self) -> int:
        return storage.size(self.url)

    def read(self, start: int, stop: int) -> bytes:
        return storage.read(self.url, start, stop)


@dataclass(frozen=True)
class Checksums:
    """The digest of each block of one tensor's bytes."""

    block_bytes: int
    digests: tuple[str, ...]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. `offset` counts from the start of the file."""

    file: File
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    checksums: Checksums | None = None
    chunk_columns: ClassVar[None] = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        values = np.frombuffer(self.read(*self._bytes_of_rows(index)), self.dtype)
        if not self.shape:
            return values.reshape(())
        return values.reshape(-1, *self.shape[1:])[:, *index[1:]]

    def whole_rows(self, index: tuple[slice, ...]) -> "StoredTensor":
        """Returns the rows that `index` picks, as a tensor of their own with no checksums."""
        first, last, _ = index[0].indices(self.shape[0])
        offset = self.offset + self._bytes_of_rows(index)[0]
        return StoredTensor(self.file, self.dtype, (last - first, *self.shape[1:]), offset)

    def span(self, index: tuple[slice, ...]) -> tuple[int, int]:
        """Returns the range of the file's bytes that `self[index]` reads."""
        begin, end = self._rounded_to_blocks(*self._bytes_of_rows(index))
        return self.offset + begin, self.offset + end

    def values(self, start: int, stop: int) -> np.ndarray:
        """Reads a slice of the flattened tensor."""
        stop = min(stop, math.prod(self.shape))
        width = self.dtype.itemsize
        return np.frombuffer(self.read(start * width, stop * width), self.dtype)

    def read(self, start: int, stop: int) -> bytes | memoryview:
        """Reads a range of the tensor's bytes. Raises DamageError if a checksum does not match."""
        begin, end = self._rounded_to_blocks(start, stop)
        data = self.file.read(self.offset + begin, self.offset + end)
        if self.checksums is None:
            return data
        block = self.checksums.block_bytes
        if _digests(data, block) != self.checksums.digests[begin // block : math.ceil(end / block)]:
            raise DamageError(
                f"{self.file.url} is damaged: bytes {self.offset + begin:,} to "
                f"{self.offset + end:,} do not match their checksum.",
                "Restore it from a copy.",
            )
        return memoryview(data)[start - begin : stop - begin]

    def _bytes_of_rows(self, index: tuple[slice, ...]) -> tuple[int, int]:
        if not self.shape:
            return 0, self.nbytes
        first, last, _ = index[0].indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return first * row_bytes, last * row_bytes

    def _rounded_to_blocks(self, start: int, stop: int) -> tuple[int, int]:
        block = self.checksums.block_bytes if self.checksums else 1
        return start // block * block, min(math.ceil(stop / block) * block, self.nbytes)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that no safetensors file holds as it is. `read` makes any box of it."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[Box], np.ndarray]
    chunk_columns: int | None = None
    """If it comes from chunks that are fetched whole, how many lie along its second axis."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        index += (slice(None),) * (len(self.shape) - len(index))
        sides = zip(index, self.shape, strict=True)
        return self.read(tuple(part.indices(size)[:2] for part, size in sides))

    def values(self, start: int, stop: int) -> np.ndarray:
        """Makes a slice of the flattened tensor."""
        row = math.prod(self.shape[1:])
        rows = self[(slice(start // row, math.ceil(stop / row)),)]
        return rows.reshape(-1)[start % row :][: stop - start]

    def whole_rows(self, index: tuple[slice, ...]) -> "LazyTensor":
        """Returns the rows that `index` picks, as a tensor of their own."""
        first, last, _ = index[0].indices(self.shape[0])

        def read(box: Box) -> np.ndarray:
            (start, stop), *others = box
            return self.read(((first + start, first + stop), *others))

        return LazyTensor(self.dtype, (last - first, *self.shape[1:]), read, self.chunk_columns)


type ModelTensor = StoredTensor | LazyTensor


def read_header(file: File) -> dict[str, StoredTensor]:
    """Returns the tensors of a file, once it is known to be long enough for them. None is read."""
    url = file.url
    remedy = "Copy or download it again."
    unreadable = DamageError(f"{url} is damaged, cut short or not a safetensors file.", remedy)
    opening = file.read(0, _OPENING_BYTES)
    length = int.from_bytes(opening[:8], "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise unreadable
    header = b"".join([opening[8 : 8 + length], file.read(len(opening), 8 + length)])
    parsing.check_json(f"The header of {url}", header)
    try:
        entries = json.loads(header)
        metadata = entries.pop("__metadata__", None) or {}
        tensors = {}
        for name, entry in entries.items():
            if entry["dtype"] not in _DTYPES:
                raise InputError(
                    f"{name} in {url} is stored as {entry['dtype']}.",
                    "Use weights that are not quantised.",
                )
            tensors[name] = StoredTensor(
                file,
                _DTYPES[entry["dtype"]],
                tuple(entry["shape"]),
                offset=8 + length + entry["data_offsets"][0],
                checksums=_checksums(metadata, name),
            )
        end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise unreadable from error
    size = file.size()
    if size < end:
        raise DamageError(
            f"{url} is damaged: it is cut short, at {size:,} of {end:,} bytes.", remedy
        )
    return tensors


def write_tensors(url: str, tensors: Mapping[str, np.ndarray]) -> None:
    storage.write(url, *encode(tensors, checksums=False))


def encode(tensors: Mapping[str, np.ndarray], *, checksums: bool) -> list[bytes | memoryview]:
    """Returns the parts of a safetensors file, in order. The arrays' bytes are not copied."""
    metadata = {"format": "pt"}
    header: dict[str, object] = {"__metadata__": metadata}
    bodies = []
    offset = 0
    for name, array in tensors.items():
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        bodies.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        offset += array.nbytes
    if checksums:
        metadata["xxh3_block"] = str(_BLOCK_BYTES)
        for name, body in zip(tensors, bodies, strict=True):
            metadata[f"xxh3:{name}"] = " ".join(_digests(body, _BLOCK_BYTES))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *bodies]


def _digests(data: bytes | memoryview, block_bytes: int) -> tuple[str, ...]:
    view = memoryview(data)
    starts = range(0, len(view), block_bytes)
    return tuple(xxhash.xxh3_64_hexdigest(view[start : start + block_bytes]) for start in starts)


def _checksums(metadata: Mapping[str, str], name: str) -> Checksums | None:
    if "xxh3_block" not in metadata:
        return None
    return Checksums(int(metadata["xxh3_block"]), tuple(metadata[f"xxh3:{name}"].split()))
