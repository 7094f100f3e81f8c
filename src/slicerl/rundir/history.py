"""The layout of a run directory, and the history of steps, evaluations and transcripts in it.

Files are only added, and readers leave out what was rolled back. Each start or restart is an
incarnation with a folder of its own. It records the step that it starts from, which voids all that
earlier incarnations did from that step on.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from slicerl import storage
from slicerl.algorithms.credit import has_signal
from slicerl.config import settings
from slicerl.errors import DamageError, InputError
from slicerl.rundir.records import (
    COMPRESSED,
    Record,
    compress_arrays,
    read_record,
    read_record_if_any,
    read_record_if_sound,
    read_records,
    write_listing,
)
from slicerl.rundir.untrusted import check_links, is_foreign_address
from slicerl.types import Demonstration, Episode, Group, Problem, Split, Trace, Version

_SUFFIXES = {
    "steps": ".json",
    "evals": ".json",
    "rollouts": ".json.gz",
    "eval_rollouts": ".json.gz",
}
# Transcripts count once the record of their step or evaluation is written after them.
_COMMITTED_BY = {"rollouts": "steps", "eval_rollouts": "evals"}
_NEEDS = {"steps": ("step",), "evals": ("version", "scores"), "losses": ("time", "cause")}
_STEPS_AT_A_TIME = 32
# Step 0 can have two evaluations. These scores of the first are kept, as NAME_before.
_KEPT_FROM_BEFORE = {"eval_reward", "eval_loss", "eval_teacher_kl", "eval_margin", "eval_accuracy"}
# An answer may be a whole row, so only a group's first sequence stores these fields.
_GROUP_FIELDS = ("answer", "row", "lesson", "set")

type Cache = dict[str, Record | None]
"""Records by their URL, and None for a damaged one. These files never change."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """A run directory as it stood when it was opened. The run may be live."""

    run_dir: str
    run: Record
    """The contents of run.json."""
    starts: dict[int, Record]
    """For each incarnation that began training: its `step`, `time`, `cause` and `config`."""

    cache: Cache = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def open(run_dir: str, cache: Cache | None = None) -> "History":
        """Opens a run. Histories that share a `cache` read each step's file once between them."""
        run_dir = storage.absolute(run_dir)
        if storage.is_local(run_dir):
            check_links(run_dir)
        run = read_record_if_any(f"{run_dir}/run.json")
        if run is None:
            raise InputError(
                f"{run_dir} holds no run.",
                "Give the run_dir that `slicerl train` was started with.",
            )
        if run.get("origin"):  # The directory may have moved since.
            run["model_name"] = copy_folder(run_dir, "model")
        starts = {}
        for number in incarnations(run_dir):
            if start := _read_start(incarnation_folder(run_dir, number)):
                starts[number] = start
        return History(run_dir, run, starts, {} if cache is None else cache)

    def initial_model_name(self, key: str = "model_name") -> str:
        """Returns where to read the model that the run started from. Check its fingerprint."""
        name = str(self.run[key])
        if is_foreign_address(name, self.run_dir):
            raise InputError(
                f"The run in {self.run_dir} started from {name}, an address that is not read on "
                "the word of a run directory.",
                "If you trust it, copy that model to a folder or a bucket, and write the copy's "
                f"path as {key} in run.json.",
            )
        return name

    def settings_of_start(self, incarnation: int) -> settings.Flat:
        """Returns the settings that an incarnation began with, or none if they are not known."""
        start = self.starts.get(incarnation)
        return settings.flatten(start["config"]) if start else {}

    def last_version(self, incarnation: int) -> float:
        """Returns the newest version of an incarnation's weights that the run went on from."""
        later = [start["step"] for number, start in self.starts.items() if number > incarnation]
        return min(later, default=math.inf)

    def steps(self) -> list[Record]:
        """Returns the metrics of each step that was not rolled back, without evaluations."""
        return self._read("steps")

    def steps_backwards(self) -> Iterator[Record]:
        """Yields the steps from the newest on, and reads little more than is taken."""
        for folder, names in reversed(list(self._surviving("steps"))):
            for some in batched(reversed(names.values()), _STEPS_AT_A_TIME):
                yield from self._records(folder, some, _NEEDS["steps"])

    def evaluations(self) -> list[Record]:
        """Returns the last evaluation of each version that has one, in order of version."""
        by_version = {record["version"]: record for record in self._read("evals")}
        return [by_version[version] for version in sorted(by_version)]

    def failures(self) -> list[Record]:
        """Returns the `time` and `cause` of each lost rollout worker."""
        folder = f"{self.run_dir}/losses"
        names = [name for name in storage.names(folder) if name.endswith(".json")]
        return self._records(folder, names, _NEEDS["losses"])

    def metrics(self) -> list[Record]:
        """Returns each step with the evaluation of the weights that it made.

        Step 0 also has the evaluation of the starting weights.
        """
        rows = {row["step"]: row for row in self.steps()}
        for evaluation in self.evaluations():
            if row := rows.get(max(evaluation["version"] - 1, 0)):
                for name in sorted(row.keys() & _KEPT_FROM_BEFORE):
                    row[f"{name}_before"] = row[name]
                row |= evaluation_metrics(evaluation)
                row["eval_version"] = evaluation["version"]
        return list(rows.values())

    def rollout_files(self, split: Split = "train") -> dict[int, str]:
        """Returns the file of each step's transcripts, or of each evaluation's by its version."""
        files: dict[int, str] = {}
        if split == "train":
            for folder, names in self._surviving("rollouts"):
                files |= {step: f"{folder}/{name}" for step, name in names.items()}
            return files
        for folder, names in self._surviving("eval_rollouts"):
            stored = set(storage.names(folder))  # The first release kept none.
            files |= {step: f"{folder}/{name}" for step, name in names.items() if name in stored}
        return files

    def rollouts(self, step: int | None = None, split: Split = "train") -> Iterator[Record]:
        """Yields a record for each sequence of one step or evaluation, or of all."""
        files = self.rollout_files(split)
        if step is not None and step not in files:
            raise self._no_rollouts(step, split, sorted(files))
        for url in files.values() if step is None else [files[step]]:
            yield from map(with_token_advantages, readable_sequences(url))

    def _no_rollouts(self, step: int, split: Split, steps: Sequence[int]) -> InputError:
        if split == "train":
            known = f"from {steps[0]} to {steps[-1]}" if steps else "once the run has finished one"
            return InputError(f"{self.run_dir} has no step {step}.", f"Choose a step {known}.")
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        return InputError(
            f"{self.run_dir} has no replies of an evaluation after {step} steps.",
            f"Choose one such as {', '.join(map(str, nearest))}."
            if steps
            else "A run keeps them once it has evaluated by sampling.",
        )

    def _read(self, kind: str) -> list[Record]:
        records = []
        for folder, names in self._surviving(kind):
            records += self._records(folder, list(names.values()), _NEEDS[kind])
        return records

    def _records(self, folder: str, names: Sequence[str], needs: Sequence[str]) -> list[Record]:
        unread = [name for name in names if f"{folder}/{name}" not in self.cache]
        for name, record in zip(unread, read_records(folder, unread, needs), strict=True):
            self.cache[f"{folder}/{name}"] = record
        records = [self.cache[f"{folder}/{name}"] for name in names]
        return [dict(record) for record in records if record is not None]

    def _surviving(self, kind: str) -> Iterator[tuple[str, dict[int, str]]]:
        """Yields each incarnation's folder of this kind, with the files that still count."""
        for incarnation in self.starts:
            base = incarnation_folder(self.run_dir, incarnation)
            committed_by = _COMMITTED_BY.get(kind, kind)
            # Step s makes version s + 1, and an evaluation is named by its version.
            last = self.last_version(incarnation) - (committed_by != "evals")
            steps = _stored_steps(f"{base}/{committed_by}")
            yield f"{base}/{kind}", {step: entry_name(kind, step) for step in steps if step <= last}


def incarnation_folder(run_dir: str, incarnation: int) -> str:
    return f"{run_dir}/incarnations/{incarnation:06d}"


def incarnations(run_dir: str) -> list[int]:
    return [int(name) for name in storage.names(f"{run_dir}/incarnations") if name.isdigit()]


def checkpoint_folder(run_dir: str, version: Version) -> str:
    # Named by incarnation too, so that a host which outlived its run cannot write into a newer one.
    return f"{run_dir}/checkpoints/step-{version.step:08d}-{version.incarnation:06d}"


def checkpoint_versions(run_dir: str) -> list[Version]:
    """Returns the version of every checkpoint's folder, committed or not, the newest first."""
    found = []
    for name in reversed(storage.names(f"{run_dir}/checkpoints")):
        if match := re.fullmatch(r"step-(\d{8})-(\d{6})", name):
            found.append(Version(incarnation=int(match[2]), step=int(match[1])))
    return found


def entry_name(kind: str, step: int) -> str:
    """Returns the name of a step's file in one of an incarnation's folders, such as evals/."""
    return f"{step:08d}{_SUFFIXES[kind]}"


def base_folder(run_dir: str) -> str:
    """Returns where a run keeps the config and tokenizer of the model that it started from."""
    return f"{run_dir}/base"


def copy_folder(run_dir: str, role: str) -> str:
    """Returns where a run keeps the checkpoint of another that is its model or its teacher."""
    return f"{run_dir}/origins/{role}"


def evaluation_metrics(evaluation: Record) -> Record:
    """Returns an evaluation's scores, by the names that they have among a step's metrics."""
    metrics = {f"eval_{name}": value for name, value in evaluation["scores"].items()}
    for own, scores in evaluation.get("sets", {}).items():
        metrics |= {f"eval/{own}/{name}": value for name, value in scores.items()}
    return metrics


def write_sequences(url: str, step: int, groups: Sequence[Group]) -> None:
    """Stores the transcripts of a step or an evaluation, as a record for each sequence."""
    write_listing(url, "sequences", _sequence_records(step, groups))


def with_compressed_arrays(trace: Trace) -> Trace:
    """Does most of the work of storing a trace, so that the driver need not do it for a pod."""
    return dataclasses.replace(trace, compressed=compress_arrays(_arrays(trace)))


def readable_sequences(url: str) -> list[Record]:
    """Returns the transcripts in a file. Users may delete one, and it then gives none."""
    try:
        return _with_group_fields(read_record(url)["sequences"])
    except FileNotFoundError:
        log.warning("%s is missing, so its transcripts are left out.", url)
    except DamageError:
        log.warning("%s is damaged, so its transcripts are left out.", url)
    return []


def with_token_advantages(sequence: Record) -> Record:
    """Returns a stored sequence with `advantages`: one for each token, and 0 if it is not trained.

    Only distillation stores that list. Otherwise it follows from the few numbers that are stored.
    """
    stored = sequence.get("advantages")
    if isinstance(stored, list) or "sampled" not in sequence:
        return sequence
    found = np.zeros(len(sequence["sampled"]))
    if "replies" not in sequence:
        found[:] = stored or sequence["advantage"] or 0.0
    for reply in sequence.get("replies", ()):
        if reply["part"] == sequence["part"]:
            found[reply["start"] : reply["stop"]] = reply["advantage"] or 0.0
    return sequence | {"advantages": np.where(sequence["sampled"], found, 0.0).tolist()}


def _stored_steps(folder: str) -> list[int]:
    return [int(name[:8]) for name in storage.names(folder) if re.fullmatch(r"\d{8}\.json", name)]


def _read_start(folder: str) -> Record | None:
    """Returns an incarnation's start.json, or what its steps tell of a lost one, or else None."""
    needs = ("step", "time", "cause", "config")
    if start := read_record_if_sound(f"{folder}/start.json", needs):
        return start
    steps = _stored_steps(f"{folder}/steps")
    if not steps:
        return None
    first = read_record_if_sound(f"{folder}/steps/{entry_name('steps', steps[0])}") or {}
    return {"step": steps[0], "time": first.get("time", 0.0), "cause": None, "config": {}}


def _with_group_fields(sequences: list[Record]) -> list[Record]:
    """Gives each sequence its group's fields. One that the first release did not store is None."""
    shared: dict[int, Record] = {}
    for sequence in sequences:
        own = {name: sequence.get(name) for name in _GROUP_FIELDS}
        sequence |= shared.setdefault(sequence["index"], own)
        sequence.setdefault("advantage", None)
        sequence.setdefault("other_transcripts", [])
    return sequences


def _sequence_records(step: int, groups: Sequence[Group]) -> Iterator[Record]:
    for index, group in enumerate(groups):
        problem = group.ticket.problem
        shared = _group_fields(problem)
        is_imitated = isinstance(problem, Demonstration) and group.ticket.split == "train"
        if is_imitated and isinstance(problem.answer, Mapping):
            shared["answer"] = None  # It would be the conversation once more.
        signal = any(one.replies for one in group.episodes) and has_signal(group.episodes)
        for episode in group.episodes:
            credit = _credit_fields(episode, signal, is_imitated)
            by_token = episode.token_advantages
            for part, trace in enumerate(episode.traces):
                yield {
                    "step": step,
                    "index": index,
                    "problem": problem.id,
                    "sample": episode.sample,
                    "part": part,
                    "reward": episode.reward,
                    "advantage": episode.advantage,
                    "finish": episode.finish,
                    "metrics": dict(episode.metrics),
                    "error": episode.error,
                    "messages": episode.messages,
                    "other_transcripts": [] if part else list(episode.other_transcripts),
                    **({"extra": dict(episode.extra)} if episode.extra else {}),
                    **credit,
                    **({"advantages": by_token[part]} if by_token else {}),
                    **({COMPRESSED: trace.compressed} if trace.compressed else _arrays(trace)),
                    **shared,
                }
                shared = {}


def _credit_fields(episode: Episode, signal: bool, is_imitated: bool) -> Record:
    if episode.replies:
        return {"replies": [one._asdict() for one in episode.replies], "signal": signal}
    return {"advantages": 1.0} if is_imitated and episode.advantage is None else {}


def _arrays(trace: Trace) -> Record:
    return {name: getattr(trace, name) for name in ("tokens", "sampled", "logprobs", "versions")}


def _group_fields(problem: Problem) -> Record:
    try:
        answer = _as_json_value(problem.answer)
    except RecursionError:
        answer = repr(problem.answer)
    return {
        "answer": answer,
        "row": problem.origin or None,
        "lesson": problem.lesson or None,
        "set": problem.eval_set or None,
    }


def _as_json_value(value: object) -> object:
    """Turns an answer, which may be any object, into something that JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): _as_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json_value(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _as_json_value(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
