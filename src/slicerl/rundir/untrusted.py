"""Keeps a run directory, which may come from someone else, from leading a reader out of it.

`records.py` checks the names in each record that it reads, and `History.open` checks the links.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from slicerl.errors import InputError

_LISTS_OF_FILES = ("base_files", "files")
# A name may have one subfolder. To fsspec, a colon may begin another URL.
_PART = r"(?!\.\.?(?:/|$))[^/\\:\x00-\x1f]{1,255}"
_FILE_NAME = re.compile(rf"(?:{_PART}/)?{_PART}")
_COMMIT = re.compile(r"\w+")
# What slicerl reads. Users keep files of their own beside these, and W&B makes links.
_ENTRIES = ("run.json", "report.html", "base", "origins", "incarnations", "losses", "problems")
_OWN_PROTOCOLS = ("file", "local", "gs", "gcs", "s3", "s3a")
_SYSTEM_PATH = re.compile(r"/(dev(?!/shm/)|etc|proc|sys)(/|$)")


def check_names(url: str, record: Mapping[str, object]) -> None:
    """Raises InputError if the record at `url` names a file outside its folder."""
    wrong = []
    for key in _LISTS_OF_FILES:
        names = record.get(key, [])
        if isinstance(names, list):
            wrong += [name for name in names if not _matches(_FILE_NAME, name)]
        else:
            wrong.append(names)
    commits = record.get("model_commit"), record.get("base_commit")
    wrong += [commit for commit in commits if commit is not None and not _matches(_COMMIT, commit)]
    if wrong:
        raise InputError(
            f"{url} names {wrong[0]!r:.200}, which is no name within its folder.",
            "slicerl did not write that. Restore the file from a copy that you trust.",
        )


def check_links(run_dir: str) -> None:
    """Raises InputError if a local run directory has a link that leads out of it, or a device.

    `checkpoints` itself may be a link, since users put it on a larger disk. Only the folders of
    checkpoints are read there.
    """
    checkpoints = f"{run_dir}/checkpoints"
    steps = tuple(glob.iglob("step-*", root_dir=checkpoints))
    for path in chain(_irregular_files(run_dir, _ENTRIES), _irregular_files(checkpoints, steps)):
        target = Path(os.path.realpath(path))
        if not (target.is_relative_to(run_dir) and target.is_file()):
            raise InputError(
                f"{path} is no plain file or folder of its run: it leads to {target}.",
                "Remove it. If you made that link yourself, put what it leads to in its place.",
            )


def is_foreign_address(location: str, run_dir: str) -> bool:
    """Whether reading `location` may contact a host that the writer of a run directory chose.

    The Hub and the services that hold buckets are this user's choice.
    """
    if location.startswith(f"{run_dir}/") and ":" not in location.removeprefix(run_dir):
        return False
    protocol, is_url, _ = location.partition("://")
    return "::" in location or bool(is_url and protocol not in _OWN_PROTOCOLS)


def is_private(location: str, run_dir: str) -> bool:
    """Whether a path or a pattern reaches a hidden or a system folder, where credentials are."""
    pattern = os.path.expanduser(re.sub("^(file|local):(//)?", "", location))
    if "://" in pattern:
        return False
    in_use = {*Path.cwd().parts, *Path(run_dir).parts}
    for name in chain([pattern], glob.iglob(pattern, recursive=True, include_hidden=True)):
        path = Path(os.path.realpath(name))
        is_hidden = any(part.startswith(".") and part not in in_use for part in path.parts)
        if is_hidden or _SYSTEM_PATH.match(str(path)):
            return True
    return False


def _matches(pattern: re.Pattern[str], name: object) -> bool:
    return isinstance(name, str) and pattern.fullmatch(name) is not None


def _irregular_files(folder: str, names: tuple[str, ...] | None = None) -> Iterator[str]:
    """Yields all below a folder that is neither a folder nor a plain file. It follows no link."""
    try:
        entries = list(os.scandir(folder))
    except OSError:  # A live run removes checkpoints. Other faults are reported by the read.
        return
    for entry in entries:
        if names is not None and entry.name not in names:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _irregular_files(entry.path)
        elif not entry.is_file(follow_symlinks=False):
            yield entry.path
