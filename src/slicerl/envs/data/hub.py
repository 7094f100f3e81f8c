"""Downloads the files of one split of a Hub dataset, for the same readers as local files."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hf
import yaml
from fsspec.utils import glob_translate
from huggingface_hub import errors

from slicerl.errors import InputError
from slicerl.types import Split

# Part: Which of a Hub dataset's files belong to which configuration and split.

# Not `datasets`: its loader contacts hosts other than the Hub, and its file patterns put Test.csv
# into the training split, and dev.csv and validation.csv into one.


_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|config\.json$|state\.json$)")
_SPLIT_IN_NAME = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev)|(eval))(?![a-z])"
)
USUAL_SPLITS = {"train": ["train"], "eval": ["test", "validation", "eval", "dev"]}

type _Splits = dict[str, list[str]]
"""The files of each split."""


@dataclass(frozen=True)
class RepoLayout:
    repo: str
    configs: dict[str, _Splits]
    default: str | None

    def choose(self, parts: list[str], split: Split) -> list[str]:
        """`parts` are what follows the dataset's name: a configuration, a split, both or none."""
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
        names = names or USUAL_SPLITS[split]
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


def read_layout(repo: str, card: dict[str, Any], files: list[str]) -> RepoLayout:
    """Follows the card's `configs`, or else the files' names."""
    data = data_files(files)
    entries = card.get("configs") or [{}]
    configs = {str(entry.get("config_name", "default")): _splits(entry, data) for entry in entries}
    marked = [str(entry["config_name"]) for entry in entries if entry.get("default")]
    implied = [name for name in configs if name == "default" or len(configs) == 1]
    return RepoLayout(repo, configs, default=next(iter(marked + implied), None))


def data_files(files: list[str]) -> list[str]:
    return [file for file in files if _DATA_FILE.search(file) and not _NOT_DATA.search(file)]


def _splits(config: dict[str, Any], files: list[str]) -> _Splits:
    folder = config.get("data_dir", "").strip("/")
    listed = config.get("data_files")
    if listed is None:
        return splits_by_name(_matching(files, folder, "**"))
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


def splits_by_name(files: list[str]) -> _Splits:
    splits: _Splits = {}
    for file in files:
        if words := _SPLIT_IN_NAME.findall(file.lower()):
            word = "".join(words[-1])
            split = "validation" if word == "val" else word
            splits.setdefault(split, []).append(file)
    return splits or {"train": files}


_SPEC = re.compile(
    r"(?:hub:)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^:]+))?(?P<parts>(?::[^:]+){0,2})"
)
_SHARD_COUNT = re.compile(r"-\d{5}-of-(\d{5})")
_CARD = "README.md"
_TOKEN = "Set HF_TOKEN to a token that has access."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Snapshot:
    """One revision of a dataset. If `offline`, its `files` are only those in the cache."""

    repo: str
    revision: str | None
    files: list[str]
    offline: bool

    def fetch(self, file: str) -> str:
        return hf.hf_hub_download(
            self.repo,
            file,
            repo_type="dataset",
            revision=self.revision,
            local_files_only=self.offline,
        )


def download_split(source: str, split: Split) -> dict[str, str]:
    """Maps the name to show for each file to its path in the Hub's cache."""
    spec = _SPEC.fullmatch(source)
    if spec is None:
        cause = f"env.{split}: {source!r} names no dataset."
        raise InputError(cause, "Write hub:OWNER/NAME[:CONFIG][:SPLIT].")
    repo = spec["repo"]
    try:
        snapshot = _snapshot(repo, spec["revision"])
        return _download(snapshot, spec["parts"].split(":")[1:], split)
    except errors.GatedRepoError as error:
        raise InputError(
            f"env.{split}: the dataset {repo} is gated.",
            f"Ask for access at {hf.constants.ENDPOINT}/datasets/{repo}. {_TOKEN}",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"env.{split}: the dataset {repo} has no revision {spec['revision']!r}.",
            "Name a branch, tag or commit.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"env.{split}: {repo} is neither a file nor a dataset that the Hub shows you.",
            f"Correct the name. If it is private: {_TOKEN}",
        ) from error
    except (httpx.HTTPError, OSError) as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(
            f"env.{split}: cannot download the dataset {repo}: {first_line}",
            "Check the connection to the Hub, HF_HUB_OFFLINE and HF_TOKEN, or name a local file.",
        ) from error
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"env.{split}: cannot tell from the card of {repo} which files to read: {error}",
            f"Name the files, as in hf://datasets/{repo}/train.parquet.",
        ) from error


def _snapshot(repo: str, revision: str | None) -> _Snapshot:
    try:
        info = hf.HfApi().dataset_info(repo, revision=revision, timeout=10)
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        try:
            return _cached_snapshot(repo, revision)
        except errors.LocalEntryNotFoundError:
            raise error from None
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    # The cache records a branch for use offline only if files are fetched by that branch.
    return _Snapshot(repo, revision, files, offline=False)


def _cached_snapshot(repo: str, revision: str | None) -> _Snapshot:
    cached = hf.snapshot_download(
        repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=_CARD
    )
    log.warning("The Hub is out of reach, so the cached copy of %s is used.", repo)
    folder = Path(cached)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return _Snapshot(repo, folder.name, files, offline=True)


def _download(snapshot: _Snapshot, parts: list[str], split: Split) -> dict[str, str]:
    card = hf.metadata_load(snapshot.fetch(_CARD)) if _CARD in snapshot.files else None
    layout = read_layout(snapshot.repo, card or {}, snapshot.files)
    files = layout.choose(parts, split)
    shards = _SHARD_COUNT.search(files[0])
    if snapshot.offline and shards and len(files) < int(shards[1]):
        raise errors.LocalEntryNotFoundError("only some of its files are in the cache")
    return {f"hub:{snapshot.repo}/{file}": snapshot.fetch(file) for file in files}
