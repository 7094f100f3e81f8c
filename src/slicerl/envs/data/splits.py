"""Decides which files of a folder or a Hub dataset hold the rows of a split.

The `datasets` library is not used. Its loader contacts hosts other than the Hub, and its patterns
put Test.csv into the training split and merge dev.csv with validation.csv.
"""

import logging
import re
from dataclasses import dataclass
from typing import Any

from fsspec.utils import glob_translate

from slicerl.envs.data.formats import file_ending
from slicerl.errors import InputError
from slicerl.types import Split

type _FilesBySplit = dict[str, list[str]]

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|config\.json$|state\.json$)")
_SPLIT_IN_NAME = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev)|(eval))(?![a-z])"
)
_USUAL_SPLITS = {"train": ["train"], "eval": ["test", "validation", "eval", "dev"]}
"""The names under which datasets usually store each split, in order of preference."""
_SAVED_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")

log = logging.getLogger(__name__)


def data_files(files: list[str]) -> list[str]:
    """Returns the files whose names show a readable format, without hidden files and metadata."""
    return [file for file in files if _DATA_FILE.search(file) and not _NOT_DATA.search(file)]


def files_in_folder(names: list[str], folder: str, split: Split) -> list[str]:
    """Returns those of a folder's files, given by their relative `names`, that hold its rows."""
    if shards := _saved_shards(names, folder, split):
        return shards
    # Spark and other writers start the names of their bookkeeping files with _.
    names = [name for name in data_files(names) if "/_" not in f"/{name}"]
    parquet = [name for name in names if file_ending(name) == "parquet"]
    if parquet and (others := sorted(set(names) - set(parquet))):
        log.warning("Only the Parquet files of %s are read, and not %s.", folder, others[0])
    names = parquet or names

    endings = sorted(set(map(file_ending, names)))
    splits = _splits_by_name(names)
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


def _saved_shards(names: list[str], folder: str, split: Split) -> list[str]:
    """Returns a split's Arrow files if `save_to_disk` wrote the folder, or else nothing."""
    if "dataset_dict.json" not in names:
        return list(filter(_SAVED_SHARD.fullmatch, names))
    by_split: dict[str, list[str]] = {}
    for name in names:
        subfolder, _, file = name.partition("/")
        if _SAVED_SHARD.fullmatch(file):
            by_split.setdefault(subfolder, []).append(name)
    for usual in _USUAL_SPLITS[split]:
        if usual in by_split:
            return by_split[usual]
    raise InputError(
        f"env.{split}: {folder} has no split {' or '.join(_USUAL_SPLITS[split])}. "
        f"It has {', '.join(by_split) or 'none'}.",
        f"Name the folder of one split, as in {folder.rstrip('/')}/{next(iter(by_split), 'NAME')}.",
    )


def _splits_by_name(files: list[str]) -> _FilesBySplit:
    """Groups files by the split that their paths name. If none names one, all are for training."""
    splits: _FilesBySplit = {}
    for file in files:
        if words := _SPLIT_IN_NAME.findall(file.lower()):
            word = "".join(words[-1])
            split = "validation" if word == "val" else word
            splits.setdefault(split, []).append(file)
    return splits or {"train": files}


@dataclass(frozen=True)
class HubLayout:
    """The files of each split, for each configuration of a Hub dataset."""

    repo: str
    configs: dict[str, _FilesBySplit]
    default: str | None
    """The configuration to use if the source names none."""

    def choose(self, parts: list[str], split: Split) -> list[str]:
        """Returns the files to read for `split`.

        `parts` follow the dataset's name in the source: a configuration, a split, both or neither.
        """
        if len(parts) == 2 or (parts and parts[0] in self.configs):
            return self._files(parts[0], parts[1:], split)
        return self._files(self.default, parts, split)

    def _files(self, config: str | None, names: list[str], split: Split) -> list[str]:
        has_no = f"env.{split}: the dataset {self.repo} has no"
        if config is None or config not in self.configs:
            what = "default configuration" if config is None else f"configuration {config!r}"
            raise InputError(
                f"{has_no} {what}. It has {', '.join(self.configs)}.",
                f"Name one, as in hub:{self.repo}:{next(iter(self.configs))}.",
            )
        splits = self.configs[config]
        names = names or _USUAL_SPLITS[split]
        name = next((name for name in names if name in splits), None)
        if name is None:
            raise InputError(
                f"{has_no} split {' or '.join(map(repr, names))}. It has {', '.join(splits)}.",
                f"Name one, as in hub:{self.repo}:{config}:{next(iter(splits))}.",
            )
        if not splits[name]:
            raise InputError(
                f"env.{split}: found no JSON, CSV, TSV or Parquet file "
                f"for the split {name!r} of {self.repo}.",
                "Check the connection to the Hub. "
                "Loading scripts are never run: save such a dataset as a file.",
            )
        return splits[name]


def read_hub_layout(repo: str, card: dict[str, Any], files: list[str]) -> HubLayout:
    """Returns a dataset's layout, from the `configs` of its card or else from its files' names."""
    data = data_files(files)
    entries = card.get("configs") or [{}]
    configs = {
        str(entry.get("config_name", "default")): _splits_of_config(entry, data)
        for entry in entries
    }
    marked = [str(entry["config_name"]) for entry in entries if entry.get("default")]
    implied = [name for name in configs if name == "default" or len(configs) == 1]
    return HubLayout(repo, configs, default=next(iter(marked + implied), None))


def _splits_of_config(config: dict[str, Any], files: list[str]) -> _FilesBySplit:
    """Returns the files of each split, for one entry of a card's `configs`."""
    folder = config.get("data_dir", "").strip("/")
    listed = config.get("data_files")
    if listed is None:
        return _splits_by_name(_matching(files, folder, "**"))
    if isinstance(listed, dict):
        patterns = listed
    elif isinstance(listed[0], dict):
        patterns = {entry["split"]: entry["path"] for entry in listed}
    else:
        patterns = {"train": listed}
    return {split: _matching(files, folder, patterns[split]) for split in patterns}


def _matching(files: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = f"{folder}/{pattern.removeprefix('./')}".lstrip("/")
        found.update(filter(re.compile(glob_translate(path)).match, files))
    return sorted(found)
