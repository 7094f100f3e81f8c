"""Finds, commits and prunes checkpoints. One counts only once its marker is written, after every host's files."""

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
    # Named by incarnation too, so that a host which outlived its run cannot write into a newer checkpoint.
    return f"{run_dir}/checkpoints/step-{version.step:08d}-{version.incarnation:06d}"


def commit(checkpoint: Checkpoint) -> None:
    record = {"step": checkpoint.step, "files": checkpoint.files, "state": checkpoint.state}
    write_record(f"{checkpoint.folder}/{_MARKER}", record)


def newest(history: History) -> Checkpoint | None:
    return next((checkpoint for _, checkpoint in _newest_first(history) if checkpoint), None)


def prune(history: History, keep: int) -> None:
    """Removes all but the newest `keep`, and whatever was left half written. Not to be called during a save."""
    for folder, checkpoint in list(_newest_first(history)):
        if checkpoint and keep > 0:
            keep -= 1
        else:
            storage.remove(f"{folder}/{_MARKER}")
            storage.remove(folder)


def _newest_first(history: History) -> Iterator[tuple[str, Checkpoint | None]]:
    for name in reversed(storage.names(f"{history.run_dir}/checkpoints")):
        if match := re.fullmatch(r"step-(\d{8})-(\d{6})", name):
            folder, step = f"{history.run_dir}/checkpoints/{name}", int(match[1])
            survives = step <= history.last_version(int(match[2]))
            marker = read_record_if_any(f"{folder}/{_MARKER}") if survives else None
            yield (
                folder,
                Checkpoint(folder, step, tuple(marker["files"]), marker["state"])
                if marker
                else None,
            )
