"""Downloads the files of one split of a Hub dataset.

The files go through the same readers as local ones. The `datasets` library would guess column types, which turns
"007" into 7, and it contacts hosts other than the Hub.
"""

import logging
import re
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hf
import yaml
from fsspec.utils import glob_translate
from huggingface_hub import errors

from slicerl.errors import InputError
from slicerl.types import Split

_SPEC = re.compile(
    r"(?:hub:)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^:]+))?(?P<parts>(?::[^:]+){0,2})"
)
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|config\.json$|state\.json$)")
_SPLIT_IN_NAME = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev)|(eval))(?![a-z])"
)
_SHARD_COUNT = re.compile(r"-\d{5}-of-(\d{5})")
_USUAL_SPLITS = {"train": ("train",), "eval": ("test", "validation", "eval", "dev")}
_TOKEN = "Set HF_TOKEN to a token that has access."

type _Layout = dict[str, dict[str, list[str]]]
"""The files of each split of each configuration."""

log = logging.getLogger(__name__)


def download_split(source: str, split: Split) -> dict[str, str]:
    """Maps the name to show for each file to its path in the Hub's cache."""
    setting = f"env.{split}"
    spec = _SPEC.fullmatch(source)
    if spec is None:
        raise InputError(
            f"{setting}: {source!r} names no dataset.", "Write hub:OWNER/NAME[:CONFIG][:SPLIT]."
        )
    repo = spec["repo"]
    try:
        revision, files, offline = _list_files(repo, spec["revision"])

        def fetch(file: str) -> str:
            return hf.hf_hub_download(
                repo, file, repo_type="dataset", revision=revision, local_files_only=offline
            )

        card = (hf.metadata_load(fetch("README.md")) if "README.md" in files else None) or {}
        layout, default = _layout(card, files)
        chosen = _choose(layout, default, spec["parts"].split(":")[1:], repo, split)
        shards = _SHARD_COUNT.search(chosen[0])
        if offline and shards and len(chosen) < int(shards[1]):
            raise errors.LocalEntryNotFoundError("only some of its files are in the cache")
        return {f"hub:{repo}/{file}": fetch(file) for file in chosen}
    except errors.GatedRepoError as error:
        raise InputError(
            f"{setting}: the dataset {repo} is gated.",
            f"Ask for access at {hf.constants.ENDPOINT}/datasets/{repo}. {_TOKEN}",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{setting}: the dataset {repo} has no revision {spec['revision']!r}.",
            "Name a branch, tag or commit.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{setting}: {repo} is neither a file nor a dataset that the Hub shows you.",
            f"Correct the name. If it is private: {_TOKEN}",
        ) from error
    except (httpx.HTTPError, OSError) as error:
        raise InputError(
            f"{setting}: cannot download the dataset {repo}: {str(error).partition(chr(10))[0]}",
            "Check the connection to the Hub, HF_HUB_OFFLINE and HF_TOKEN, or name a local file.",
        ) from error
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{setting}: cannot tell from the card of {repo} which files to read: {error}",
            f"Name the files, as in hf://datasets/{repo}/train.parquet.",
        ) from error


def _list_files(repo: str, revision: str | None) -> tuple[str | None, list[str], bool]:
    """The revision, its files, and whether they are only what the cache has."""
    try:
        info = hf.HfApi().dataset_info(repo, revision=revision, timeout=10)
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        try:
            cached = hf.snapshot_download(
                repo,
                repo_type="dataset",
                revision=revision,
                local_files_only=True,
                allow_patterns="README.md",
            )
        except errors.LocalEntryNotFoundError:
            raise error from None
        log.warning("The Hub is out of reach, so the cached copy of %s is used.", repo)
        folder = Path(cached)
        return (
            folder.name,
            sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()),
            True,
        )
    # Downloading by branch, not by commit, is what records the branch in the cache for use offline.
    return revision, sorted(sibling.rfilename for sibling in info.siblings or ()), False


def _layout(card: dict[str, Any], files: list[str]) -> tuple[_Layout, str | None]:
    """Follows the card's `configs`, or else the files' names. Also returns the default configuration."""
    data = [file for file in files if _DATA_FILE.search(file) and not _NOT_DATA.search(file)]
    configs = card.get("configs") or [{}]
    layout: _Layout = {}
    for config in configs:
        folder = config.get("data_dir", "").strip("/")
        entries = config.get("data_files")
        if entries is None:
            splits = _splits_by_name(_matching(data, folder, "**"))
        elif isinstance(entries, dict):
            splits = {
                split: _matching(data, folder, patterns) for split, patterns in entries.items()
            }
        elif isinstance(entries[0], dict):
            splits = {entry["split"]: _matching(data, folder, entry["path"]) for entry in entries}
        else:
            splits = {"train": _matching(data, folder, entries)}
        layout[str(config.get("config_name", "default"))] = splits
    defaults = [str(config["config_name"]) for config in configs if config.get("default")]
    defaults += [name for name in layout if name == "default" or len(layout) == 1]
    return layout, next(iter(defaults), None)


def _matching(files: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    regexes = [
        glob_translate(f"{folder}/{pattern.removeprefix('./')}".lstrip("/")) for pattern in patterns
    ]
    return [file for file in files if any(re.match(regex, file) for regex in regexes)]


def _splits_by_name(files: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for file in files:
        if words := _SPLIT_IN_NAME.findall(file.lower()):
            word = "".join(words[-1])
            splits.setdefault("validation" if word == "val" else word, []).append(file)
    return splits or {"train": files}


def _choose(
    layout: _Layout, default: str | None, parts: list[str], repo: str, split: Split
) -> list[str]:
    config = parts.pop(0) if len(parts) == 2 or (parts and parts[0] in layout) else default
    if config is None or config not in layout:
        cause = (
            "has no default configuration" if config is None else f"has no configuration {config!r}"
        )
        raise InputError(
            f"env.{split}: the dataset {repo} {cause}. It has {', '.join(layout)}.",
            f"Name one, as in hub:{repo}:{next(iter(layout))}.",
        )
    splits = layout[config]
    names = parts or _USUAL_SPLITS[split]
    name = next((name for name in names if name in splits), None)
    if name is None:
        raise InputError(
            f"env.{split}: the dataset {repo} has no split {' or '.join(map(repr, names))}. "
            f"It has {', '.join(splits)}.",
            f"Name one, as in hub:{repo}:{config}:{next(iter(splits))}.",
        )
    if not splits[name]:
        raise InputError(
            f"env.{split}: found no JSON, CSV, TSV or Parquet file for the split {name!r} of {repo}.",
            "Check the connection to the Hub. Loading scripts are never run: save such a dataset as a file.",
        )
    return splits[name]
