"""Reads rows from any source: files, folders, Hub datasets, lists and other libraries' tables."""

import glob
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from slicerl import storage
from slicerl.envs.data.arrow import rows_of_batches, rows_of_frame, without_padding
from slicerl.envs.data.fields import Row
from slicerl.envs.data.formats import check_file_size, parse_rows
from slicerl.envs.data.problems import RowFormat
from slicerl.envs.data.splits import data_files, files_in_folder
from slicerl.errors import InputError
from slicerl.redaction import without_secrets
from slicerl.types import Split

type Source = str | os.PathLike[str] | Iterable[Any]
"""A path, a list of paths, a table, or anything that yields rows."""

_BARE_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(:[^/]*)?")
_FILE_ENDING = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)
_CHECK_ACCESS = "Check the path and your access."
_FORMS = "Give a path, a list of paths, a list of dicts, a DataFrame or a datasets.Dataset."


def read_rows(source: Source, split: Split, row_format: RowFormat) -> Iterator[Row]:
    """Yields the rows of any kind of source."""
    if isinstance(source, str | os.PathLike):
        yield from _rows_of_files(os.fspath(source), split, row_format)
    elif _is_list_of_files(source):
        for path in source:
            yield from read_rows(path, split, row_format)
    elif isinstance(source, Mapping) and split in source:  # A DatasetDict, or the like.
        yield from read_rows(source[split], split, row_format)
    else:
        for index, value in enumerate(_rows_in_memory(source, split)):
            yield Row(f"{split}[{index}]", value)


def rereadable[Given](source: Given) -> Given | list[Any]:
    """Returns `source`, as a list if it is an iterator that could be read only once."""
    return list(source) if isinstance(source, Iterator) else source


def for_other_hosts(source: object) -> object:
    """Returns `source` in a form that a host without its files can unpickle.

    Unpickling a `datasets.Dataset` opens its files. A worker may not have them, and reads no rows.
    """
    if isinstance(source, Mapping):
        return {name: for_other_hosts(part) for name, part in source.items()}
    if type(source).__module__.startswith("datasets."):
        return _PickledTable(cloudpickle.dumps(source))
    return source


def check_not_splits(held_out: object) -> None:
    """Refuses a `DatasetDict` whose training split would be taken for an evaluation set."""
    if type(held_out).__name__.endswith("DatasetDict") and isinstance(held_out, Mapping):
        others = [name for name in held_out if name != "train"]
        if len(others) < len(held_out):
            raise InputError(
                "The eval rows are a DatasetDict, with its training split.",
                f'Give one split, as in eval=dataset["{next(iter(others), "test")}"].',
            )


@dataclass(frozen=True)
class _PickledTable:
    """A table that stays pickled until its rows are read."""

    pickled: bytes


def _rows_of_files(source: str, split: Split, row_format: RowFormat) -> Iterator[Row]:
    """Yields the rows of a file, a folder, a pattern of files or a Hub dataset."""
    if source.startswith("hub:") or _is_bare_hub_name(source):
        # The Hub's client is slow to import, and workers never need it.
        from slicerl.envs.data.hub import download_split

        files = download_split(source, split)
    else:
        files = {without_secrets(url): url for url in _find_files(source, split)}
    whole = row_format.keeps_rows or bool(row_format.fields_in_system_prompt)
    for name, url in files.items():
        yield from parse_rows(_read(url, name), name, row_format.required, whole=whole)


def _is_bare_hub_name(source: str) -> bool:
    """Returns whether `source` is OWNER/NAME, and does not look like a mistyped path."""
    match = _BARE_HUB_NAME.fullmatch(source)
    if match is None:
        return False
    return not os.path.isdir(match["owner"]) and not _FILE_ENDING.search(match["name"])


def _find_files(source: str, split: Split) -> list[str]:
    """Returns the files that a path, a folder or a pattern stands for, in order of name."""
    fs, path = storage.locate(source)
    try:
        if storage.exists(source):
            if source.startswith("http") or not storage.is_folder(source):
                return [source]
            folder = path.rstrip("/") + "/"
            names = [file.removeprefix(folder) for file in storage.files_below(source)]
            found = [folder + name for name in files_in_folder(names, source, split)]
        else:
            found = storage.matching(source) if glob.has_magic(path) else []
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


def _read(url: str, name: str) -> bytes:
    try:
        check_file_size(storage.size(url) or 0, name)
        return storage.read(url)
    except (OSError, storage.StorageError) as error:
        raise InputError(f"Cannot read {name}: {error}", _CHECK_ACCESS) from error


def _is_list_of_files(source: object) -> bool:
    """Returns whether `source` lists paths, as opposed to rows or bare questions."""
    if not isinstance(source, list | tuple) or not source:
        return False
    if not all(isinstance(entry, str | os.PathLike) for entry in source):
        return False
    paths = list(map(os.fspath, source))
    names_data = any(path.startswith("hub:") or os.path.exists(path) for path in paths)
    return names_data or bool(data_files(paths))


def _rows_in_memory(source: Any, split: Split) -> Iterable[object]:
    """Returns a table's rows. Tables are recognized by their methods, so no library is imported."""
    if isinstance(source, Mapping):
        return _rows_of_columns(source, split)
    if hasattr(source, "itertuples"):  # pandas
        return rows_of_frame(source)
    if isinstance(source, _PickledTable):
        source = pickle.loads(source.pickled)
    if hasattr(source, "to_dicts"):  # Polars
        source = source.to_arrow()
    if hasattr(source, "to_pylist"):  # Arrow
        return rows_of_batches([source])
    if schema := getattr(getattr(source, "features", None), "arrow_schema", None):  # datasets
        return without_padding(source, schema, parses_json=False)
    if isinstance(source, Iterator):
        raise InputError(f"The {split} rows can be read only once.", "Give them as a list.")
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(f"The {split} rows are a {type(source).__name__}.", _FORMS)
    return source


def _rows_of_columns(columns: Mapping[str, Sequence[object]], split: Split) -> Iterable[object]:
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
