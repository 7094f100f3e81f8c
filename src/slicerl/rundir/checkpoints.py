"""Finds, commits and prunes checkpoints. One counts once its marker follows every host's files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from slicerl import storage
from slicerl.rundir.history import History
from slicerl.rundir.records import Record, read_record_if_any, write_record
from slicerl.types import Version

_MARKER = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    files: tuple[str, ...]
    state: Record
    """What the learner's controller needs to go on, beside the step."""


def checkpoint_folder(run_dir: str, version: Version) -> str:
    # Named by incarnation too, so that a host which outlived its run cannot write into a newer one.
    return f"{run_dir}/checkpoints/step-{version.step:08d}-{version.incarnation:06d}"


def commit(checkpoint: Checkpoint) -> None:
    record = {"step": checkpoint.step, "files": checkpoint.files, "state": checkpoint.state}
    write_record(f"{checkpoint.folder}/{_MARKER}", record)


def newest(history: History) -> Checkpoint | None:
    for folder, version in _newest_first(history):
        if checkpoint := _read(history, folder, version):
            return checkpoint
    return None


def kept(history: History) -> list[Checkpoint]:
    """The newest comes first."""
    found = [_read(history, folder, version) for folder, version in _newest_first(history)]
    return [checkpoint for checkpoint in found if checkpoint]


def prune(history: History, keep: int) -> None:
    """Removes all but the newest `keep`, and whatever is half written. Not during a save."""
    for folder, version in list(_newest_first(history)):
        if keep > 0 and _read(history, folder, version):
            keep -= 1
        else:
            storage.remove(f"{folder}/{_MARKER}")
            storage.remove(folder)


def _newest_first(history: History) -> Iterator[tuple[str, Version]]:
    for name in reversed(storage.names(f"{history.run_dir}/checkpoints")):
        if match := re.fullmatch(r"step-(\d{8})-(\d{6})", name):
            version = Version(incarnation=int(match[2]), step=int(match[1]))
            yield checkpoint_folder(history.run_dir, version), version


def _read(history: History, folder: str, version: Version) -> Checkpoint | None:
    """None if it was rolled back, or never finished."""
    if version.step > history.last_version(version.incarnation):
        return None
    marker = read_record_if_any(f"{folder}/{_MARKER}")
    if marker is None:
        return None
    return Checkpoint(folder, version.step, tuple(marker["files"]), marker["state"])
