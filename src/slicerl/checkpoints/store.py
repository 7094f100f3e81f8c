"""Finds, commits and removes checkpoints. One counts once its marker follows every host's files."""

import dataclasses
import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from slicerl import storage
from slicerl.checkpoints import tensors
from slicerl.checkpoints.ranking import Ranking, ranked_metrics
from slicerl.errors import DamageError, InputError
from slicerl.rundir.history import History, entry_name, incarnation_folder
from slicerl.rundir.records import (
    Record,
    as_stored,
    read_record_if_any,
    read_record_if_sound,
    write_record,
)
from slicerl.types import Version

# Part: What a run's steps say of its weights. Step s computes with version s.
#
# A finite loss alone shows little. Weights that overflow can make a norm's output 0, and then every
# token is equally likely, the loss is finite, and only the gradient is not.

RUIN = 2
"""So many strikes mean ruin. A gradient that is not finite is one, since its batch may be why."""


@dataclass(frozen=True)
class WeightsHealth:
    good_until: int = -1
    """The newest version with a finite loss and gradient. Ruin never heals: older ones are good."""
    strikes: int = 0
    """Against the versions after that."""

    @property
    def is_diverged(self) -> bool:
        return self.strikes >= RUIN

    def has_diverged(self, version: int) -> bool:
        """Only a step with a finite gradient updates the weights, so later versions are equal."""
        return self.is_diverged and version > self.good_until

    def after(self, metrics: Record) -> "WeightsHealth":
        metrics = as_stored(metrics)
        if _is_good(metrics):
            return WeightsHealth(metrics["step"])
        return WeightsHealth(self.good_until, self.strikes + _strikes(metrics))

    def with_steps(self, steps_backwards: Iterable[Record]) -> "WeightsHealth":
        """Adds what stored steps say, which this may or may not have seen."""
        strikes = 0
        for metrics in steps_backwards:
            if metrics["step"] < self.good_until:
                break
            if _is_good(metrics) and metrics["step"] > self.good_until:
                return WeightsHealth(metrics["step"], strikes)
            strikes += _strikes(metrics)
        return WeightsHealth(self.good_until, max(self.strikes, strikes))


def _is_good(metrics: Record) -> bool:
    """A stored value that is not finite is None."""
    values = [metrics.get(name) for name in ("loss", "grad_norm", "mismatch_kl")]
    return bool(metrics.get("trained_tokens")) and None not in values


def _strikes(metrics: Record) -> int:
    if _is_good(metrics):
        return 0
    is_nan_in_learner = metrics.get("mismatch_kl", 0) is None
    is_nan_in_sampler = bool(metrics.get("sampled_tokens")) and metrics.get("entropy") is None
    if is_nan_in_learner or is_nan_in_sampler:
        return RUIN
    # A loss that is not finite on finite log-probs is a fault of the loss.
    return int(metrics.get("loss") is not None and metrics.get("grad_norm", 0) is None)


_MARKER = "checkpoint.json"
_RECEIPT = "read-back.json"

type Choice = int | Literal["best"] | None
"""Of a checkpoint: the one after so many steps, the best, or the newest."""


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    files: tuple[str, ...]
    state: Record
    """What the learner's controller needs to go on, beside the step."""


@dataclass(frozen=True)
class Best:
    step: int
    metric: str
    score: float


@dataclass(frozen=True)
class Note:
    """What an incarnation knows of its checkpoints, stored outside them."""

    step: int
    """Of the newest. By this, a lost marker differs from a save that was cut off."""
    health: WeightsHealth
    """The steps cannot always tell it: the one that showed it may have been rolled back."""


@dataclass(frozen=True)
class Survey:
    """The checkpoints of the surviving history, by their markers alone. The newest come first."""

    health: WeightsHealth
    usable: list[Checkpoint]
    diverged: list[Checkpoint]
    lost: dict[str, str]
    """By folder, a sentence on each whose marker was written and cannot be read."""


def checkpoint_folder(run_dir: str, version: Version) -> str:
    # Named by incarnation too, so that a host which outlived its run cannot write into a newer one.
    return f"{run_dir}/checkpoints/step-{version.step:08d}-{version.incarnation:06d}"


def versions(run_dir: str) -> list[Version]:
    """Of every checkpoint's folder, whole or not. The newest comes first."""
    found = []
    for name in reversed(storage.names(f"{run_dir}/checkpoints")):
        if match := re.fullmatch(r"step-(\d{8})-(\d{6})", name):
            found.append(Version(incarnation=int(match[2]), step=int(match[1])))
    return found


def commit(checkpoint: Checkpoint) -> None:
    record = {"step": checkpoint.step, "files": checkpoint.files, "state": checkpoint.state}
    write_record(f"{checkpoint.folder}/{_MARKER}", record)


def write_note(run_dir: str, incarnation: int, note: Note) -> None:
    write_record(_note_url(run_dir, incarnation), dataclasses.asdict(note))


def newest(history: History) -> Checkpoint | None:
    return next(iter(kept(history)), None)


def kept(history: History) -> list[Checkpoint]:
    """The newest comes first. Those whose weights are known to be diverged are left out."""
    return survey(history).usable


def best(history: History) -> Best | None:
    """By the metric that `keep_best` named last."""
    metrics = ranked_metrics(history)
    if not metrics:
        return None
    ranking = Ranking.of(history, metrics[0])
    step = ranking.best([checkpoint.step for checkpoint in kept(history)])
    return None if step is None else Best(step, ranking.metric, ranking.score(step))


def parse_choice(text: str) -> Choice:
    if text == "best":
        return "best"
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{text!r:.60} names no checkpoint.", "Give a number of steps, or best.")
    return int(text)


def choose(history: History, choice: Choice, form: str = "--step {}") -> Checkpoint:
    """`form` is how the user would name another, with {} for its step."""
    usable = kept(history)
    if not usable:
        raise InputError(
            f"{history.run_dir} has no checkpoint yet.",
            "Wait for step checkpoint_every, or stop the run with Ctrl-C.",
        )
    options = ", ".join(form.replace("{}", str(checkpoint.step)) for checkpoint in usable)
    step = _best_step(history, options) if choice == "best" else choice
    for checkpoint in usable:
        if step is None or checkpoint.step == step:
            return checkpoint
    raise InputError(
        f"{history.run_dir} has no checkpoint after {step} steps.",
        f"Choose one that is kept: {options}. keep_checkpoints and keep_every say which are.",
    )


def _best_step(history: History, options: str) -> int:
    if found := best(history):
        return found.step
    metrics = ranked_metrics(history)
    why = f"none has a score of {metrics[0]}" if metrics else "it was trained without keep_best"
    raise InputError(
        f"{history.run_dir} has no best checkpoint: {why}.", f"Choose one that is kept: {options}."
    )


def survey(history: History) -> Survey:
    note = _read_note(history, max(history.starts, default=0))
    health = (note.health if note else WeightsHealth()).with_steps(history.steps_backwards())
    found = Survey(health, usable=[], diverged=[], lost={})
    for version in versions(history.run_dir):
        if version.step > history.last_version(version.incarnation):
            continue
        folder = checkpoint_folder(history.run_dir, version)
        try:
            marker = read_record_if_any(f"{folder}/{_MARKER}", needs=("files", "state"))
        except DamageError as damage:
            found.lost[folder] = damage.cause
            continue
        if marker:
            checkpoint = Checkpoint(folder, version.step, tuple(marker["files"]), marker["state"])
            is_diverged = found.health.has_diverged(version.step)
            (found.diverged if is_diverged else found.usable).append(checkpoint)
        elif _was_committed(history, version):
            found.lost[folder] = f"{folder}/{_MARKER} is missing."
    return found


def last_saved(history: History) -> int:
    """The step of the newest checkpoint that the run is known to have had, or 0."""
    if not history.starts:
        return 0
    incarnation = max(history.starts)
    note = _read_note(history, incarnation)
    return note.step if note else history.starts[incarnation]["step"]


def _read_note(history: History, incarnation: int) -> Note | None:
    url = _note_url(history.run_dir, incarnation)
    record = read_record_if_sound(url, needs=("step", "health"))
    return Note(record["step"], WeightsHealth(**record["health"])) if record else None


def _note_url(run_dir: str, incarnation: int) -> str:
    return f"{incarnation_folder(run_dir, incarnation)}/saved.json"


def _was_committed(history: History, version: Version) -> bool:
    if version.step == 0:  # A note cannot tell, and these weights hold no work.
        return False
    if note := _read_note(history, version.incarnation):
        return note.step >= version.step
    if version.incarnation not in history.starts:
        return True
    # Release 0.1.0 wrote no note. It wrote each of these only once the save was done.
    base = incarnation_folder(history.run_dir, version.incarnation)
    later = [f"{base}/{kind}/{entry_name(kind, version.step)}" for kind in ("steps", "evals")]
    return any(map(storage.exists, [*later, f"{history.run_dir}/report.html"]))


def read_back(checkpoint: Checkpoint) -> bool:
    """Returns whether its weights are finite. Raises DamageError if it is not as it was written.

    It reads all of it, unless its bucket vouches that no file has changed since that was done.
    """
    stamp = _stamp(checkpoint)
    if receipt := _receipt(checkpoint, stamp):
        return receipt["is_finite"]
    is_finite = tensors.read_back(checkpoint.folder, checkpoint.files)
    if stamp:
        write_record(f"{checkpoint.folder}/{_RECEIPT}", {"stamp": stamp, "is_finite": is_finite})
    return is_finite


def _stamp(checkpoint: Checkpoint) -> str | None:
    """Changes with any byte of the files. None on a disk, which cannot tell."""
    stamps = storage.stamps(checkpoint.folder)
    if not stamps.keys() >= set(checkpoint.files):
        return None
    listed = " ".join(stamps[file] for file in checkpoint.files)
    return hashlib.sha256(listed.encode()).hexdigest()


def _receipt(checkpoint: Checkpoint, stamp: str | None) -> Record | None:
    if stamp is None:
        return None
    receipt = read_record_if_sound(f"{checkpoint.folder}/{_RECEIPT}", needs=("stamp", "is_finite"))
    return receipt if receipt and receipt["stamp"] == stamp else None


def remove(folder: str) -> None:
    storage.remove(f"{folder}/{_MARKER}")  # First, so that half a checkpoint never counts.
    storage.remove(folder)


def remove_others(run_dir: str, wanted: Collection[str]) -> None:
    """Removes every checkpoint but these, also what is half written. Not during a save."""
    for version in versions(run_dir):
        folder = checkpoint_folder(run_dir, version)
        if folder not in wanted:
            remove(folder)
