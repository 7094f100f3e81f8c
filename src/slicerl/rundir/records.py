"""The JSON files of a run directory. Each carries the format version that wrote it.

Every record passes through here. It loses its secrets when it is written, and also when it is read,
since earlier releases stored some. One that names a file outside its folder is refused.
"""

import gzip
import io
import json
import logging
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slicerl import storage
from slicerl.errors import DamageError, InputError
from slicerl.redaction import redacted
from slicerl.rundir.untrusted import check_names

FORMAT = 1
COMPRESSED = "compressed"
"""The key under which an item of a listing may hold the result of `compress_arrays`."""
_COMPRESSION = 3
_NUMBERS_AT_A_TIME = 2048
_ENCODER = json.JSONEncoder(allow_nan=False, default=lambda value: redacted(repr(value)))

type Record = dict[str, Any]

log = logging.getLogger(__name__)


def write_record(url: str, record: Record, *, exclusive: bool = False) -> None:
    """Writes a record as JSON. With `exclusive`, an existing file raises FileExistsError."""
    storage.write(url, _json({"format": FORMAT, **record}).encode(), exclusive=exclusive)


def write_listing(url: str, name: str, items: Iterable[Record]) -> None:
    """Writes a gzipped record with one long list, whose items may hold NumPy arrays.

    The text is made a little at a time, so it takes no memory and never holds Python's lock long.
    """
    packed = io.BytesIO()
    file = _gzip_member(packed)
    file.write(f'{{"format": {FORMAT}, "{name}": ['.encode())
    for number, item in enumerate(items):
        file.write(f"{', ' if number else ''}{''.join(_open_json(item))}".encode())
        if COMPRESSED in item:
            file.close()
            packed.write(item[COMPRESSED])
            file = _gzip_member(packed)
        file.write(b"}")
    file.write(b"]}")
    file.close()
    storage.write(url, packed.getbuffer())


def compress_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns arrays as further fields of a listing's item, gzipped. Any process can do this."""
    return gzip.compress("".join(_array_fields(arrays)).encode(), _COMPRESSION, mtime=0)


def as_stored(record: Record) -> Record:
    """Returns the record as it would be read back. A value that is not finite becomes None."""
    return json.loads(_json(record))


def read_record(url: str, needs: Sequence[str] = ()) -> Record:
    """Reads a record. Raises DamageError if it cannot be parsed, or lacks a key of `needs`."""
    return _parse(url, storage.read(url), needs)


def read_record_if_any(url: str, needs: Sequence[str] = ()) -> Record | None:
    """Like `read_record`, but returns None if there is no such file."""
    try:
        return read_record(url, needs)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_record_if_sound(url: str, needs: Sequence[str] = ()) -> Record | None:
    """Like `read_record_if_any`, but a damaged file also gives None, with a warning."""
    try:
        return read_record_if_any(url, needs)
    except DamageError:
        _warn_of_damage(url)
        return None


def read_records(folder: str, names: list[str], needs: Sequence[str]) -> list[Record | None]:
    """Reads many records at once. A damaged one gives None, with a warning."""
    records: list[Record | None] = []
    for name, data in zip(names, storage.read_many(folder, names), strict=True):
        try:
            records.append(_parse(f"{folder}/{name}", data, needs))
        except DamageError:
            _warn_of_damage(f"{folder}/{name}")
            records.append(None)
    return records


def _gzip_member(packed: io.BytesIO) -> gzip.GzipFile:
    """A gzip file may be several, one after another, and is read as all their text together."""
    return gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=_COMPRESSION, mtime=0)


def _open_json(item: Record) -> Iterator[str]:
    """Yields an item's JSON in parts, without the closing brace."""
    arrays = {key: value for key, value in item.items() if isinstance(value, np.ndarray)}
    others = {key: value for key, value in item.items() if key not in (*arrays, COMPRESSED)}
    yield _json(others).removesuffix("}")
    yield from _array_fields(arrays)


def _array_fields(arrays: Mapping[str, np.ndarray]) -> Iterator[str]:
    for key, array in arrays.items():
        yield f', "{key}": ['
        for start in range(0, len(array), _NUMBERS_AT_A_TIME):
            text = json.dumps(array[start : start + _NUMBERS_AT_A_TIME].tolist())
            for not_finite in "NaN", "-Infinity", "Infinity":
                text = text.replace(not_finite, "null")
            yield (", " if start else "") + text[1:-1]
        yield "]"


def _warn_of_damage(url: str) -> None:
    log.warning("%s is damaged, and is left out.", url)


def _json(record: object) -> str:
    cleaned = redacted(record)
    try:
        return _ENCODER.encode(cleaned)
    except ValueError:  # Few records hold a number that is not finite.
        return _ENCODER.encode(_finite(cleaned))


def _parse(url: str, data: bytes, needs: Sequence[str]) -> Record:
    try:
        if url.endswith(".gz"):
            # `gzip.decompress` would copy all the rest of the file after each member.
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read()
        record = redacted(json.loads(data))
        is_newer = record["format"] > FORMAT
    except (
        ValueError,
        OSError,
        EOFError,
        KeyError,
        TypeError,
        RecursionError,
        zlib.error,
    ) as error:
        raise _damaged(url) from error
    if is_newer:
        raise InputError(
            f"{url} has format {record['format']}, and this release reads formats up to {FORMAT}.",
            "Upgrade slicerl.",
        )
    if not all(key in record for key in needs):
        raise _damaged(url)
    check_names(url, record)
    del record["format"]
    return record


def _damaged(url: str) -> DamageError:
    cause = f"{url} is damaged, or was not written by slicerl."
    return DamageError(cause, "Restore it from a copy.")


def _finite(value: object) -> object:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
