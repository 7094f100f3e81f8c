"""Safetensors files on any file system, read by byte range: a host fetches only its own rows.

The safetensors package does not serve. It opens only local files, so each host would download every
file of a bucket whole, and it writes only after copying all tensors twice.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from slicerl import storage
from slicerl.errors import InputError

_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U32": np.dtype(np.uint32),
    "BOOL": np.dtype(np.bool_),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. `offset` counts from the start of the file."""

    url: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if not self.shape:
            return self.values(0, 1).reshape(())
        first, last, _ = index[0].indices(self.shape[0])
        row_shape = self.shape[1:]
        row_size = math.prod(row_shape)
        rows = self.values(first * row_size, last * row_size).reshape(-1, *row_shape)
        return rows[:, *index[1:]]

    def values(self, start: int, stop: int) -> np.ndarray:
        """A slice of the flattened tensor."""
        stop = min(stop, math.prod(self.shape))
        width = self.dtype.itemsize
        data = storage.read(self.url, self.offset + start * width, self.offset + stop * width)
        return np.frombuffer(data, self.dtype)


def read_header(url: str) -> dict[str, StoredTensor]:
    """The tensors of a file. None is read, but the file is known to be long enough for them."""
    damaged = InputError(
        f"{url} is damaged, cut short or not a safetensors file.", "Copy or download it again."
    )
    length = int.from_bytes(storage.read(url, 0, 8), "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise damaged
    tensors = {}
    end = 0
    try:
        for name, entry in json.loads(storage.read(url, 8, 8 + length)).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise InputError(
                    f"{name} in {url} is stored as {entry['dtype']}.",
                    "Use weights that are not quantised.",
                )
            offset = 8 + length + entry["data_offsets"][0]
            tensor = StoredTensor(url, _DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)
            tensors[name] = tensor
            end = max(end, offset + tensor.nbytes)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged from error
    if end > storage.size(url):
        raise damaged
    return tensors


def write_tensors(url: str, tensors: Mapping[str, np.ndarray]) -> None:
    """Streams the arrays into one file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    bodies = []
    offset = 0
    for name, array in tensors.items():
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        bodies.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    storage.write(url, len(text).to_bytes(8, "little"), text, *bodies)
