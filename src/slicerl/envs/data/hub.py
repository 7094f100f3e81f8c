"""Downloads the files of one split of a Hub dataset, which are then read like local files.

The Hub's client is slow to import, so this module is imported only when a source needs it.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import httpx
import huggingface_hub as hf
import yaml
from huggingface_hub import errors

from slicerl.envs.data.splits import read_hub_layout
from slicerl.errors import InputError
from slicerl.types import Split

_SPEC = re.compile(
    r"(?:hub:)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^:]+))?(?P<parts>(?::[^:]+){0,2})"
)

_SHARD_COUNT = re.compile(r"-\d{5}-of-(\d{5})")

_CARD = "README.md"

_SET_TOKEN = "Set HF_TOKEN to a token that has access."

log = logging.getLogger(__name__)


def download_split(source: str, split: Split) -> dict[str, str]:
    """Downloads the split's files, and maps the name to show for each to its local path.

    `source` is `[hub:]OWNER/NAME[@REVISION][:CONFIG][:SPLIT]`.
    """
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
            f"Ask for access at {hf.constants.ENDPOINT}/datasets/{repo}. {_SET_TOKEN}",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"env.{split}: the dataset {repo} has no revision {spec['revision']!r}.",
            "Name a branch, tag or commit.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"env.{split}: {repo} is neither a file nor a dataset that the Hub shows you.",
            f"Correct the name. If it is private: {_SET_TOKEN}",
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


@dataclass(frozen=True)
class _DatasetSnapshot:
    """One revision of a dataset. If it is `offline`, `files` lists only those in the cache."""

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


def _snapshot(repo: str, revision: str | None) -> _DatasetSnapshot:
    """Lists a dataset's files on the Hub, or in the cache if the Hub cannot be reached."""
    try:
        info = hf.HfApi().dataset_info(repo, revision=revision, timeout=10)
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        try:
            return _cached_snapshot(repo, revision)
        except errors.LocalEntryNotFoundError:
            raise error from None
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    # The revision is not resolved to a commit here, since the cache can find a branch offline
    # only if the files were fetched by that branch's name.
    return _DatasetSnapshot(repo, revision, files, offline=False)


def _cached_snapshot(repo: str, revision: str | None) -> _DatasetSnapshot:
    cached = hf.snapshot_download(
        repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=_CARD
    )
    log.warning("The Hub is out of reach, so the cached copy of %s is used.", repo)
    folder = Path(cached)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return _DatasetSnapshot(repo, folder.name, files, offline=True)


def _download(snapshot: _DatasetSnapshot, parts: list[str], split: Split) -> dict[str, str]:
    card = hf.metadata_load(snapshot.fetch(_CARD)) if _CARD in snapshot.files else None
    layout = read_hub_layout(snapshot.repo, card or {}, snapshot.files)
    files = layout.choose(parts, split)
    shards = _SHARD_COUNT.search(files[0])
    if snapshot.offline and shards and len(files) < int(shards[1]):
        raise errors.LocalEntryNotFoundError("only some of its files are in the cache")
    return {f"hub:{snapshot.repo}/{file}": snapshot.fetch(file) for file in files}
