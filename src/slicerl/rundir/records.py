"""The JSON files of a run directory. Each carries the format version that wrote it."""

import gzip
import json
import math
import zlib
from typing import Any

from slicerl import storage
from slicerl.errors import DamageError, InputError

FORMAT = 1

type Record = dict[str, Any]


def write_record(url: str, record: Record, *, exclusive: bool = False) -> None:
    data = json.dumps(_finite({"format": FORMAT, **record}), default=repr).encode()
    if url.endswith(".gz"):
        data = gzip.compress(data, compresslevel=3, mtime=0)
    storage.write(url, data, exclusive=exclusive)


def read_record(url: str) -> Record:
    return _parse(url, storage.read(url))


def read_record_if_any(url: str) -> Record | None:
    try:
        return read_record(url)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_records(folder: str, names: list[str]) -> list[Record]:
    contents = storage.read_many(folder, names)
    return [_parse(f"{folder}/{name}", data) for name, data in zip(names, contents, strict=True)]


def _parse(url: str, data: bytes) -> Record:
    try:
        record = json.loads(gzip.decompress(data) if url.endswith(".gz") else data)
        is_newer = record["format"] > FORMAT
    except (ValueError, OSError, EOFError, KeyError, TypeError, zlib.error) as error:
        raise DamageError(
            f"{url} is damaged, or was not written by slicerl.", "Restore it from a copy."
        ) from error
    if is_newer:
        raise InputError(
            f"{url} has format {record['format']}, and this release reads formats up to {FORMAT}.",
            "Upgrade slicerl.",
        )
    del record["format"]
    return record


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they are stored as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], int):
            return value  # Long lists of ids and flags hold no floats.
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
