"""The checkpoints in a run directory: listing, choosing, committing, verifying and removing them.

A checkpoint counts once its marker, checkpoint.json, is written after every host's files.
"""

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
from slicerl.rundir.history import (
    History,
    checkpoint_folder,
    checkpoint_versions,
    entry_name,
    incarnation_folder,
)
from slicerl.rundir.records import (
    Record,
    as_stored,
    read_record_if_any,
    read_record_if_sound,
    write_record,
)
from slicerl.types import Version

STRIKES_TO_DIVERGE = 2
"""A gradient that is not finite is one strike and no more, since its batch may be the cause."""

_MARKER = "checkpoint.json"
_READ_BACK_RESULT = "read-back.json"

type Choice = int | Literal["best"] | None
"""Names a checkpoint: the one after so many steps, the best, or with None the newest."""


@dataclass(frozen=True)
class Checkpoint:
    """The weights and the optimiser's state after `step` steps, in these files of a folder."""

    folder: str
    step: int
    files: tuple[str, ...]
    state: Record
    """What else the learner's controller needs to go on, such as the schedule's state."""

    def other_optimizer_error(self) -> InputError:
        """Returns the refusal for a run whose optimiser cannot go on from this state."""
        return InputError(
            f"The checkpoint {self.folder} holds the state of another optimiser.",
            "Set learner.optimizer back. To change it, start a new run with this one's run_dir "
            "as model.name.",
        )


@dataclass(frozen=True)
class Best:
    """The checkpoint that `keep_best` keeps, and its score."""

    step: int
    metric: str
    score: float


@dataclass(frozen=True)
class WeightsHealth:
    """What a run's steps have shown about its weights. Step s computes with version s.

    A finite loss alone shows little. Weights that overflow can make a norm's output 0. Every token
    is then equally likely and the loss is finite, but the gradient is not.
    """

    good_until: int = -1
    """The newest version with a finite loss and gradient. All older ones are good too."""
    strikes: int = 0
    """How many signs of divergence the versions after that have given."""

    @property
    def is_diverged(self) -> bool:
        return self.strikes >= STRIKES_TO_DIVERGE

    def has_diverged(self, version: int) -> bool:
        """All versions after `good_until` share one verdict: no step has updated them since."""
        return self.is_diverged and version > self.good_until

    def after(self, metrics: Record) -> "WeightsHealth":
        """Returns the health after one more step."""
        metrics = as_stored(metrics)
        if _is_good(metrics):
            return WeightsHealth(metrics["step"])
        return WeightsHealth(self.good_until, self.strikes + _strikes(metrics))

    def with_steps(self, steps_backwards: Iterable[Record]) -> "WeightsHealth":
        """Returns the health after stored steps, some of which it may have counted already."""
        strikes = 0
        for metrics in steps_backwards:
            if metrics["step"] < self.good_until:
                break
            if _is_good(metrics) and metrics["step"] > self.good_until:
                return WeightsHealth(metrics["step"], strikes)
            strikes += _strikes(metrics)
        return WeightsHealth(self.good_until, max(self.strikes, strikes))


@dataclass(frozen=True)
class SaveStatus:
    """What an incarnation knows about its checkpoints. It is stored outside them, in saved.json."""

    step: int
    """The newest checkpoint's step. It tells a lost marker from a save that was cut off."""
    health: WeightsHealth
    """The stored steps cannot always show this, since the one that did may be rolled back."""


@dataclass(frozen=True)
class CheckpointListing:
    """A run's checkpoints that were not rolled back, newest first, by their markers alone."""

    health: WeightsHealth
    usable: list[Checkpoint]
    diverged: list[Checkpoint]
    damaged: dict[str, str]
    """For the folder of each one that was committed and cannot be read, a sentence on why."""


def list_checkpoints(history: History) -> CheckpointListing:
    status = _read_status(history, max(history.starts, default=0))
    health = (status.health if status else WeightsHealth()).with_steps(history.steps_backwards())
    listing = CheckpointListing(health, usable=[], diverged=[], damaged={})
    for version in checkpoint_versions(history.run_dir):
        if version.step > history.last_version(version.incarnation):
            continue
        folder = checkpoint_folder(history.run_dir, version)
        try:
            marker = read_record_if_any(f"{folder}/{_MARKER}", needs=("files", "state"))
        except DamageError as damage:
            listing.damaged[folder] = damage.cause
            continue
        if marker:
            checkpoint = Checkpoint(folder, version.step, tuple(marker["files"]), marker["state"])
            is_diverged = health.has_diverged(version.step)
            (listing.diverged if is_diverged else listing.usable).append(checkpoint)
        elif _was_committed(history, version):
            listing.damaged[folder] = f"{folder}/{_MARKER} is missing."
    return listing


def kept(history: History) -> list[Checkpoint]:
    """Returns a run's checkpoints, newest first, without those known to be diverged."""
    return list_checkpoints(history).usable


def newest(history: History) -> Checkpoint | None:
    return next(iter(kept(history)), None)


def best(history: History) -> Best | None:
    """Returns the best kept checkpoint by the metric that `keep_best` named last, if any."""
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
    """Returns the chosen checkpoint. An error lists the others in `form`, with {} for the step."""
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


def last_saved_step(history: History) -> int:
    """Returns the step of the newest checkpoint that the run is known to have had, or 0."""
    if not history.starts:
        return 0
    incarnation = max(history.starts)
    status = _read_status(history, incarnation)
    return status.step if status else history.starts[incarnation]["step"]


def commit(checkpoint: Checkpoint) -> None:
    """Writes the marker. Every host must have written its files."""
    record = {"step": checkpoint.step, "files": checkpoint.files, "state": checkpoint.state}
    write_record(f"{checkpoint.folder}/{_MARKER}", record)


def write_status(run_dir: str, incarnation: int, status: SaveStatus) -> None:
    write_record(_status_url(run_dir, incarnation), dataclasses.asdict(status))


def read_back(checkpoint: Checkpoint, checker: tensors.FileChecker | None = None) -> bool:
    """Returns whether its weights are finite. Raises DamageError if it is not as it was written.

    It reads every byte, unless the bucket shows that no file has changed since that was last done.
    """
    url = f"{checkpoint.folder}/{_READ_BACK_RESULT}"
    stamp = _bucket_stamp(checkpoint)
    earlier = read_record_if_sound(url, needs=("stamp", "is_finite")) if stamp else None
    if earlier and earlier["stamp"] == stamp:
        return earlier["is_finite"]
    is_finite = tensors.read_back(checkpoint.folder, checkpoint.files, checker)
    if stamp:
        write_record(url, {"stamp": stamp, "is_finite": is_finite})
    return is_finite


def remove(folder: str) -> None:
    storage.remove(f"{folder}/{_MARKER}")  # First, so that half a checkpoint never counts.
    storage.remove(folder)


def remove_others(run_dir: str, wanted: Collection[str]) -> None:
    """Removes every checkpoint whose folder is not in `wanted`, half-written ones too."""
    for version in checkpoint_versions(run_dir):
        folder = checkpoint_folder(run_dir, version)
        if folder not in wanted:
            remove(folder)


def _is_good(metrics: Record) -> bool:
    """Whether a stored step had finite results. A value that was not finite is stored as None."""
    values = [metrics.get(name) for name in ("loss", "grad_norm", "mismatch_kl")]
    return bool(metrics.get("trained_tokens")) and None not in values


def _strikes(metrics: Record) -> int:
    if _is_good(metrics):
        return 0
    is_nan_in_learner = metrics.get("mismatch_kl", 0) is None
    is_nan_in_sampler = bool(metrics.get("sampled_tokens")) and metrics.get("entropy") is None
    if is_nan_in_learner or is_nan_in_sampler:
        return STRIKES_TO_DIVERGE
    # If the log-probs are finite and the loss is not, the loss function is at fault.
    return int(metrics.get("loss") is not None and metrics.get("grad_norm", 0) is None)


def _best_step(history: History, options: str) -> int:
    if found := best(history):
        return found.step
    metrics = ranked_metrics(history)
    why = f"none has a score of {metrics[0]}" if metrics else "it was trained without keep_best"
    raise InputError(
        f"{history.run_dir} has no best checkpoint: {why}.", f"Choose one that is kept: {options}."
    )


def _read_status(history: History, incarnation: int) -> SaveStatus | None:
    url = _status_url(history.run_dir, incarnation)
    record = read_record_if_sound(url, needs=("step", "health"))
    return SaveStatus(record["step"], WeightsHealth(**record["health"])) if record else None


def _status_url(run_dir: str, incarnation: int) -> str:
    return f"{incarnation_folder(run_dir, incarnation)}/saved.json"


def _was_committed(history: History, version: Version) -> bool:
    """Whether a checkpoint with no marker once had one. If not, its save was cut off."""
    if version.step == 0:  # The status cannot tell, and the starting weights hold no work.
        return False
    if status := _read_status(history, version.incarnation):
        return status.step >= version.step
    if version.incarnation not in history.starts:
        return True
    # The first release wrote no status. It wrote each of these files only once the save was done.
    base = incarnation_folder(history.run_dir, version.incarnation)
    later = [f"{base}/{kind}/{entry_name(kind, version.step)}" for kind in ("steps", "evals")]
    return any(map(storage.exists, [*later, f"{history.run_dir}/report.html"]))


def _bucket_stamp(checkpoint: Checkpoint) -> str | None:
    """Returns a hash that changes with any byte of the files, or None on a disk, which has none."""
    stamps = storage.stamps(checkpoint.folder)
    if not stamps.keys() >= set(checkpoint.files):
        return None
    listed = " ".join(stamps[file] for file in checkpoint.files)
    return hashlib.sha256(listed.encode()).hexdigest()
