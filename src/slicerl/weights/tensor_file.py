"""Safetensors files on any file system, read by byte range so that a host fetches only the rows it holds."""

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
            return np.frombuffer(
                storage.read(self.url, self.offset, self.offset + self.nbytes), self.dtype
            ).reshape(())
        first, last, _ = index[0].indices(self.shape[0])
        row = self.nbytes // self.shape[0]
        data = storage.read(self.url, self.offset + first * row, self.offset + last * row)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])[
            (slice(None), *index[1:])
        ]


def read_header(url: str) -> dict[str, StoredTensor]:
    """The tensors of a file. No tensor is read, but the file is known to be long enough to hold them."""
    damaged = InputError(
        f"{url} is damaged, cut short or not a safetensors file.", "Copy or download it again."
    )
    length = int.from_bytes(storage.read(url, 0, 8), "little")
    if not 0 < length <= _LONGEST_HEADER:
        raise damaged
    tensors = {}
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
            tensors[name] = StoredTensor(
                url, _DTYPES[entry["dtype"]], tuple(entry["shape"]), offset
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged from error
    if max(
        (tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0
    ) > storage.size(url):
        raise damaged
    return tensors


def write_tensors(url: str, tensors: Mapping[str, np.ndarray]) -> None:
    """Streams the arrays into one file. The safetensors package would first copy them all, twice."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, array in tensors.items():
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    bodies = [
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in tensors.values()
    ]
    storage.write(url, len(text).to_bytes(8, "little"), text, *bodies)
