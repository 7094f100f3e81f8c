"""The forms in which a script can give rows: files, lists, and the tables of other libraries."""

import glob
import logging
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from slicerl import storage
from slicerl.envs.data.fields import Row, Wanted
from slicerl.envs.data.formats import (
    arrow_rows,
    check_file_size,
    csv_rows,
    decode,
    json_rows,
    parquet_rows,
    saved_shards,
    unpack,
)
from slicerl.envs.data.hub import data_files, splits_by_name
from slicerl.envs.data.problems import RowFormat
from slicerl.errors import InputError, without_secrets
from slicerl.types import Split

# Part: Finds the files that a setting names, and reads each with the reader for its format.

_BARE_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(:[^/]*)?")
_FILE_ENDING = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)
_STARTS_AS_JSON = re.compile(r'[\[\s]*\{\s*"')
_CHECK_ACCESS = "Check the path and your access."

log = logging.getLogger(__name__)


def read_rows(source: str, split: Split, wanted: Wanted, *, whole: bool = False) -> Iterator[Row]:
    """`source` is a file, a folder, a pattern of files, or a Hub dataset.

    Unless rows are to be `whole`, they may lack the fields that are not wanted.
    """
    if source.startswith("hub:") or _is_bare_hub_name(source):
        # Slow to import, and workers never need it.
        from slicerl.envs.data.hub import download_split

        files = download_split(source, split)
    else:
        files = {without_secrets(url): url for url in _expand(source, split)}
    for name, url in files.items():
        yield from _rows(_read(url, name), name, wanted, whole)


def _is_bare_hub_name(source: str) -> bool:
    """A mistyped path gets a message about the file, and is not sent to the Hub."""
    match = _BARE_HUB_NAME.fullmatch(source)
    if match is None:
        return False
    return not os.path.isdir(match["owner"]) and not _FILE_ENDING.search(match["name"])


def _expand(source: str, split: Split) -> list[str]:
    fs, path = storage.locate(source)
    try:
        if storage.exists(source):
            if source.startswith("http") or not fs.isdir(path):
                return [source]
            folder = path.rstrip("/") + "/"
            names = sorted(file.removeprefix(folder) for file in fs.find(path))
            found = [folder + name for name in _one_table(names, source, split)]
        else:
            found = sorted(fs.glob(path)) if glob.has_magic(path) else []
    except InputError:
        raise
    except Exception as error:  # Each file system has exceptions of its own.
        raise InputError(f"env.{split}: cannot reach {source}: {error}", _CHECK_ACCESS) from error

    local = storage.is_local(source)
    if not found:
        place = f" (looked for {path})" if local and path != source else ""
        raise InputError(
            f"env.{split}: there is no file {source}{place}.",
            "Correct the path. For a Hub dataset, write hub:OWNER/NAME.",
        )
    return found if local else [fs.unstrip_protocol(entry) for entry in found]


def _one_table(names: list[str], folder: str, split: Split) -> list[str]:
    """Of the files in a folder, those that hold its rows."""
    if shards := saved_shards(names, folder, split):
        return shards
    # Spark and others start the names of their own files with _.
    names = [name for name in data_files(names) if "/_" not in f"/{name}"]
    parquet = [name for name in names if _ending(name) == "parquet"]
    if parquet and (others := sorted(set(names) - set(parquet))):
        log.warning("Only the Parquet files of %s are read, and not %s.", folder, others[0])
    names = parquet or names

    endings = sorted(set(map(_ending, names)))
    splits = splits_by_name(names)
    if not names:
        fault = "with no JSON, CSV, TSV or Parquet file"
    elif len(endings) > 1:
        fault = f"with files of several kinds ({', '.join(endings)})"
    elif len(splits) > 1:
        fault = f"with files of several splits ({', '.join(splits)})"
    else:
        return names
    pattern = f"{folder.rstrip('/')}/train*.{endings[0] if endings else 'parquet'}"
    raise InputError(
        f"env.{split}: {folder} is a folder {fault}.",
        f"Name a file in it, or several with a pattern such as {pattern}.",
    )


def _ending(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _read(url: str, name: str) -> bytes:
    fs, path = storage.locate(url)
    try:
        check_file_size(fs.size(path) or 0, name)
        return unpack(storage.read(url), name)
    except (OSError, storage.StorageError) as error:
        raise InputError(f"Cannot read {name}: {error}", _CHECK_ACCESS) from error


def _rows(data: bytes, name: str, wanted: Wanted, whole: bool) -> Iterator[Row]:
    ending = _ending(name)
    if data.startswith(b"PAR1") or ending == "parquet":
        return parquet_rows(data, name, wanted, whole=whole)
    if data.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow_rows(data, name)
    text = decode(data, name)
    if not text or text.isspace():
        return iter(())
    if ending in ("json", "jsonl", "ndjson") or _STARTS_AS_JSON.match(text):
        return json_rows(text, name, wanted)
    return csv_rows(text, name, wanted)


type Source = str | os.PathLike[str] | Iterable[Any]
"""A path, a list of paths, a table, or anything that yields rows."""

_FORMS = "Give a path, a list of paths, a list of dicts, a DataFrame or a datasets.Dataset."


def rereadable[Given](source: Given) -> Given | list[Any]:
    return list(source) if isinstance(source, Iterator) else source


@dataclass(frozen=True)
class _Sealed:
    """A pickled table, which is opened only when its rows are read."""

    pickled: bytes

    def __iter__(self) -> Iterator[object]:
        return iter(pickle.loads(self.pickled))


def for_other_hosts(source: object) -> object:
    """Unpickling a datasets.Dataset opens its files, which a worker lacks and does not need."""
    if isinstance(source, Mapping):
        return {name: for_other_hosts(part) for name, part in source.items()}
    if type(source).__module__.startswith("datasets."):
        return _Sealed(cloudpickle.dumps(source))
    return source


def rows_of(source: Source, split: Split, recipe: RowFormat) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        whole = recipe.keeps_rows or bool(recipe.fields_in_system)
        yield from read_rows(os.fspath(source), split, recipe.wanted, whole=whole)
    elif _is_list_of_files(source):
        for path in source:
            yield from rows_of(path, split, recipe)
    elif isinstance(source, Mapping) and split in source:  # As a DatasetDict is.
        yield from rows_of(source[split], split, recipe)
    else:
        for index, value in enumerate(_in_memory(source, split)):
            yield Row(f"{split}[{index}]", value)


def check_not_splits(held_out: object) -> None:
    """A mapping of evaluation sets must not be a whole DatasetDict."""
    if type(held_out).__name__.endswith("DatasetDict") and isinstance(held_out, Mapping):
        others = [name for name in held_out if name != "train"]
        if len(others) < len(held_out):
            raise InputError(
                "The eval rows are a DatasetDict, with its training split.",
                f'Give one split, as in eval=dataset["{next(iter(others), "test")}"].',
            )


def _is_list_of_files(source: object) -> bool:
    """A list of bare questions is none, and gets a message about rows."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if not all(isinstance(entry, str | os.PathLike) for entry in source):
        return False
    paths = list(map(os.fspath, source))
    names_data = any(path.startswith("hub:") or os.path.exists(path) for path in paths)
    return names_data or bool(data_files(paths))


def _in_memory(source: Any, split: Split) -> Iterable[object]:
    """Tables are known by their methods, so that none of their libraries is imported."""
    if isinstance(source, Mapping):
        return _from_columns(source, split)
    if hasattr(source, "itertuples"):  # pandas
        return map(_with_lists, source.to_dict("records"))
    if hasattr(source, "to_dicts"):  # Polars
        return source.to_dicts()
    if hasattr(source, "to_pylist"):  # Arrow
        return source.to_pylist()
    if isinstance(source, Iterator):
        raise InputError(f"The {split} rows can be read only once.", "Give them as a list.")
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(f"The {split} rows are a {type(source).__name__}.", _FORMS)
    return source


def _with_lists(value: object) -> object:
    """pandas holds the lists of a Parquet file as arrays, which a grader would take for text."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_with_lists, value))
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value


def _from_columns(columns: Mapping[str, Sequence[object]], split: Split) -> Iterable[object]:
    names = ", ".join(f"{name!r:.40}" for name in list(columns)[:20])
    if not all(isinstance(column, list | tuple) for column in columns.values()):
        raise InputError(
            f"The {split} rows are a {type(columns).__name__} with the keys {names}.",
            f"If those are splits, give one of them, as in {split}=dataset[NAME]. {_FORMS}",
        )
    if len(set(map(len, columns.values()))) > 1:
        cause = f"The {split} columns {names} differ in length."
        raise InputError(cause, "Give each column one entry for each row.")
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, cells, strict=True)) for cells in rows]
