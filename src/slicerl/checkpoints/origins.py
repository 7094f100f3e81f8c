"""Models that are another run's checkpoint: RUN_DIR, RUN_DIR@STEP or RUN_DIR@best.

A run keeps a copy of such a model in `origins/ROLE`, as a plain Hugging Face folder. It needs those
weights at every start, and the other run may have removed them by then. This module only reads, so
that a check stays quick. `export.own_weights` makes the copies.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.basis import start_of
from slicerl.checkpoints.store import Choice
from slicerl.checkpoints.trained import MASTER_DTYPE, TrainedModel, architecture_of, model_files
from slicerl.config import ModelConfig, settings
from slicerl.errors import InputError
from slicerl.model.architecture import Architecture
from slicerl.redaction import REDACTED, without_secrets
from slicerl.rundir.history import History, copy_folder
from slicerl.rundir.records import Record, read_record_if_sound
from slicerl.weights.source import ModelSource, read_architecture, resolve

type Role = Literal["model", "teacher"]

_COMPARED_ROWS = 8


@dataclass(frozen=True)
class RunReference:
    """A model's name, parsed into a run and a choice among its checkpoints."""

    run_dir: str
    choice: Choice


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model's name stood for when it was looked up."""

    name: str
    """The name as the user wrote it."""
    run_dir: str
    step: int
    began: float
    """When that run first started. It tells the run from a later one in the same directory."""
    prompting: Record = field(default_factory=dict)
    """The `model` settings of that run which shape a prompt, and which its files cannot hold."""

    def __str__(self) -> str:
        return f"{self.run_dir}@{self.step}"

    def as_record(self) -> Record:
        return dataclasses.asdict(self)

    def is_like(self, other: "Origin") -> bool:
        """Whether both are one step of one run, or of its copies, which may have gone apart."""
        return (self.began, self.step) == (other.began, other.step)

    def is_named(self, name: str) -> bool:
        """Whether `name` is this origin's, however its run directory or its step is spelt."""
        name = without_secrets(name)
        if name == self.name:
            return True
        run_dir, choice = _split(name)
        is_same_choice = choice in (str(self.step), _split(self.name)[1])
        return is_same_choice and storage.absolute(run_dir) == self.run_dir


@dataclass(frozen=True, kw_only=True)
class RunModel(ModelSource):
    """A model that is a run's checkpoint.

    Until it is copied it has no `weights` and no `fingerprint`, and its `name` is that run's.
    """

    origin: Origin

    @staticmethod
    def of(source: ModelSource, origin: Origin) -> "RunModel":
        values = {own.name: getattr(source, own.name) for own in dataclasses.fields(source)}
        return RunModel(**values, origin=origin)

    @property
    def is_copied(self) -> bool:
        return bool(self.weights)

    def prompted_as_trained(self, config: ModelConfig) -> ModelConfig:
        """Returns `config` with the format that the model was trained in, where it gives none."""
        given = settings.written(config)
        kept = {name: value for name, value in self.origin.prompting.items() if name not in given}
        if REDACTED in json.dumps(kept):
            raise InputError(
                f"{self.origin} was trained with a secret in model.template_args.",
                "Give that setting again, since secrets are not stored.",
            )
        return dataclasses.replace(config, **kept)


def find_model(
    config: ModelConfig, *, run_dir: str | None = None, role: Role = "model", streams: bool = False
) -> ModelSource:
    """Resolves any model's name, a run's too. `run_dir` is that of the run which wants it."""
    recorded = _recorded_origin(run_dir, role) if run_dir else None
    copy = None
    if run_dir and recorded and has_copy(run_dir, role):
        own = dataclasses.replace(config, name=copy_folder(run_dir, role), revision=None, base=None)
        copy = resolve(own, streams=streams)
    origin = _find_origin(config.name, recorded, run_dir, copy)
    if origin is None:
        return resolve(config, streams=streams)
    if config.revision is not None:
        raise InputError(
            f"model.revision is set, but {config.name} is a run, which has no revisions.",
            "Remove it. RUN_DIR@STEP chooses a checkpoint.",
        )
    if config.base is not None:
        raise InputError(
            f"model.base is set, but {config.name} is a run, which takes no base.",
            "Remove it. A run has its own config and tokenizer.",
        )
    if copy and (origin is recorded or _has_same_weights(copy, origin)):
        return RunModel.of(copy, origin)
    return _uncopied_model(origin, streams)


def find_architecture(config: ModelConfig) -> Architecture:
    """Returns the architecture of any model, a run's too, and reads as little as it can."""
    named = reference(config.name)
    return architecture_of(History.open(named.run_dir)) if named else read_architecture(config)


def is_run(name: str) -> bool:
    """Whether `name` is a run directory, or a checkpoint of one."""
    return _holds_run(name) or _holds_run(_split(name)[0])


def reference(name: str) -> RunReference | None:
    """Parses the name of a run's checkpoint. Returns None for the name of any other model."""
    if _holds_run(name):
        return RunReference(storage.absolute(name), None)
    run_dir, choice = _split(name)
    if not choice or storage.exists(name):
        return None
    if _holds_run(run_dir):
        return RunReference(storage.absolute(run_dir), store.parse_choice(choice))
    raise InputError(
        f"{name} is no model, and {run_dir} holds no run.",
        "Before the @, give the run_dir that `slicerl train` was started with. "
        "A revision on the Hub goes in model.revision.",
    )


def has_copy(run_dir: str, role: Role) -> bool:
    return storage.exists(f"{copy_folder(run_dir, role)}/config.json")


def marker_url(run_dir: str, role: Role) -> str:
    """Returns where a copy's `Origin` is stored. That file is written last."""
    return f"{copy_folder(run_dir, role)}.json"


def _split(name: str) -> tuple[str, str]:
    """Splits a name at the @ before a choice of checkpoint. A URL's login has an @ too."""
    choice = r"[^/@]+" if "://" not in name else r"best|-?\d+"
    match = re.fullmatch(rf"(.+)@({choice})", name)
    return (match[1], match[2]) if match else (name, "")


def _holds_run(folder: str) -> bool:
    if not folder.strip() or not storage.exists(f"{folder}/run.json"):
        return False
    return not storage.exists(f"{folder}/config.json")


def _recorded_origin(run_dir: str, role: Role) -> Origin | None:
    names = ("name", "run_dir", "step", "began")
    record = read_record_if_sound(marker_url(run_dir, role), needs=names)
    if not record:
        return None
    return Origin(**{name: record[name] for name in names}, prompting=record.get("prompting", {}))


def _has_same_weights(copy: ModelSource, origin: Origin) -> bool:
    """Compares some rows from the middle of every tensor, as a model's fingerprint does."""
    history = History.open(origin.run_dir)
    trained = TrainedModel(history, store.choose(history, origin.step), streams=copy.streams)
    if trained.architecture.tensor_shapes() != copy.architecture.tensor_shapes():
        return False
    copied = copy.tensors()
    for name, tensor in trained.tensors().items():
        first = max(tensor.shape[0] - _COMPARED_ROWS, 0) // 2
        rows = (slice(first, first + _COMPARED_ROWS),) if len(tensor.shape) > 1 else (slice(None),)
        # Merging an adapter may round the last bit in another way on another machine.
        if not np.allclose(tensor[rows].astype(MASTER_DTYPE), copied[name][rows], 3e-7, 1e-9):
            return False
    return True


def _find_origin(
    name: str, recorded: Origin | None, run_dir: str | None, copy: ModelSource | None
) -> Origin | None:
    """Returns the checkpoint that `name` means.

    Once a run has trained, that changes only if other weights are put in the source's place.
    """
    if not (run_dir and recorded and recorded.is_named(name)):
        return _current_origin(name, run_dir)
    try:
        if storage.names(f"{run_dir}/checkpoints") and not _is_replaced(recorded, copy):
            return recorded
        return _current_origin(name, run_dir) or recorded
    except InputError:  # The other run is gone, out of reach or pruned, and is not needed.
        return recorded


def _is_replaced(origin: Origin, copy: ModelSource | None) -> bool:
    if _first_start_time(History.open(origin.run_dir)) != origin.began:
        return True
    return copy is not None and not _has_same_weights(copy, origin)


def _current_origin(name: str, own_run_dir: str | None) -> Origin | None:
    """Returns the checkpoint that `name` means in the other run as it stands now."""
    named = reference(name)
    if named is None:
        return None
    if own_run_dir and named.run_dir == storage.absolute(own_run_dir):
        raise InputError(
            f"{name} is a checkpoint of this very run.",
            "Give the new run a run_dir of its own. To resume, name the model that it began with.",
        )
    history = History.open(named.run_dir)
    step = store.choose(history, named.choice, form=f"{_split(name)[0]}@{{}}").step
    began = _first_start_time(history)
    return Origin(without_secrets(name), named.run_dir, step, began, prompting_of(history, step))


def prompting_of(history: History, step: int) -> Record:
    """Returns the model settings, beyond its files, with which a checkpoint was prompted."""
    stored = history.settings_of_start(start_of(history, step))
    found = {}
    if stored.get("model.chat_template") == "none":
        found["chat_template"] = "none"
    if arguments := stored.get("model.template_args"):
        found["template_args"] = arguments
    return found


def _first_start_time(history: History) -> float:
    return next((start["time"] for start in history.starts.values()), 0.0)


def _uncopied_model(origin: Origin, streams: bool) -> RunModel:
    history = History.open(origin.run_dir)
    store.choose(history, origin.step, form=f"{origin.run_dir}@{{}}")  # It may have been removed.
    return RunModel(
        name=origin.run_dir,
        commit=None,
        files=model_files(history, MASTER_DTYPE.name),
        architecture=architecture_of(history),
        fingerprint="",
        weights=(),
        streams=streams,
        origin=origin,
    )
