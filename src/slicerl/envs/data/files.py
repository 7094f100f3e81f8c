"""Finds the files that a setting names, and reads each with the reader for its format."""

import glob
import os
import re
from collections.abc import Iterator

from slicerl import storage
from slicerl.envs.data.csv_rows import csv_rows
from slicerl.envs.data.decoding import check_file_size, decode, unpack
from slicerl.envs.data.fields import Row, Wanted, plain_name
from slicerl.envs.data.json_rows import json_rows
from slicerl.errors import InputError
from slicerl.types import Split

_BARE_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(:[^/]*)?")
_FILE_ENDING = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)


def read_rows(source: str, split: Split, wanted: Wanted) -> Iterator[Row]:
    """`source` is a file, a pattern of files, or a Hub dataset."""
    if source.startswith("hub:") or _is_bare_hub_name(source):
        from slicerl.envs.data.hub import (
            download_split,  # Slow to import, and workers never need it.
        )

        files = download_split(source, split)
    else:
        files = {url: url for url in _expand(source, split)}
    for name, url in files.items():
        yield from _rows(_read(url, name), name, wanted)


def _is_bare_hub_name(source: str) -> bool:
    """A mistyped path gets a message about the file, and is not sent to the Hub."""
    match = _BARE_HUB_NAME.fullmatch(source)
    return (
        match is not None
        and not os.path.isdir(match["owner"])
        and not _FILE_ENDING.search(match["name"])
    )


def _expand(source: str, split: Split) -> list[str]:
    fs, path = storage.locate(source)
    try:
        if storage.exists(source):
            if source.startswith("http") or not fs.isdir(path):
                return [source]
            raise InputError(
                f"env.{split}: {source} is a folder.",
                f"Name a file in it, or several with a pattern such as {source.rstrip('/')}/*.jsonl.",
            )
        found = sorted(fs.glob(path)) if glob.has_magic(path) else []
    except InputError:
        raise
    except Exception as error:  # Each file system has exceptions of its own.
        raise InputError(
            f"env.{split}: cannot reach {source}: {error}", "Check the path and your access."
        ) from error
    if not found:
        place = f" (looked for {path})" if storage.is_local(source) and path != source else ""
        raise InputError(
            f"env.{split}: there is no file {source}{place}.",
            "Correct the path. For a Hub dataset, write hub:OWNER/NAME.",
        )
    return found if storage.is_local(source) else [fs.unstrip_protocol(entry) for entry in found]


def _read(url: str, name: str) -> bytes:
    fs, path = storage.locate(url)
    try:
        check_file_size(fs.size(path) or 0, name)
        return unpack(storage.read(url), name)
    except (OSError, storage.StorageError) as error:
        raise InputError(
            f"Cannot read {name}: {error}", "Check the path and your access."
        ) from error


def _rows(data: bytes, name: str, wanted: Wanted) -> Iterator[Row]:
    ending = name.lower().removesuffix(".gz").rpartition(".")[2]
    if data.startswith(b"PAR1") or ending == "parquet":
        return _parquet_rows(data, name, wanted)
    text = decode(data, name)
    first = re.search(r"\S", text)
    if first is None:
        return iter(())
    if ending in ("json", "jsonl", "ndjson") or re.compile(r'[\[\s]*\{\s*"').match(
        text, first.start()
    ):
        return json_rows(text, name, wanted)
    return csv_rows(text, name, wanted)


def _parquet_rows(data: bytes, name: str, wanted: Wanted) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        # Columns that nothing uses may be large. With one missing, all are read, so that the message can list them.
        needed = {plain_name(field.partition(".")[0]) for field in wanted}
        columns = [column for column in names if plain_name(column) in needed]
        narrow = "env.answer_field" in wanted.values() and len(columns) == len(needed)
        batches = file.iter_batches(batch_size=8192, columns=columns if narrow else None)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{name} is not a readable Parquet file: {error}", "Copy or write it again."
        ) from error
