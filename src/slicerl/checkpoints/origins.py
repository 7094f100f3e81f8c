"""Models that are another run's checkpoint: RUN_DIR, RUN_DIR@STEP or RUN_DIR@best.

A run keeps a copy of such a model in `origins/ROLE`, as a plain Hugging Face folder. It needs those
weights at every start, and their source may have pruned them by then. This module only reads, so
that a check stays quick. `checkpoints/export.py` makes the copies.
"""

import dataclasses
import json
import logging
import re
from dataclasses import dataclass
from typing import Literal

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.store import Choice
from slicerl.config import ModelConfig
from slicerl.errors import InputError, without_secrets
from slicerl.model.exported_config import exported_config
from slicerl.rundir.history import History, copy_folder
from slicerl.rundir.records import Record, read_record_if_sound
from slicerl.weights.source import ModelSource, read_architecture, resolve

# Part: What a run's weights need beside them to be a Hugging Face model: config and tokenizer.


def model_files(history: History, dtype: str) -> dict[str, bytes]:
    """The base model's own, since a config that is built anew loses rope fields and stop ids."""
    run = history.run
    files = {name: storage.read(f"{history.run_dir}/base/{name}") for name in run["base_files"]}

    def edit(name: str, **changes: object) -> None:
        files[name] = as_json(json.loads(files.get(name, b"{}")) | changes)

    files["config.json"] = as_json(exported_config(json.loads(files["config.json"]), dtype))
    generation = json.loads(files.get("generation_config.json") or files["config.json"])
    stated = generation.get("eos_token_id")
    stated_ids = stated if isinstance(stated, list) else [stated]
    if set(stated_ids) != set(run["stop_ids"]):
        edit("generation_config.json", eos_token_id=run["stop_ids"])
    if run["template"] is not None:
        files = {name: data for name, data in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = run["template"].encode()
        edit("tokenizer_config.json", chat_template=run["template"])
    return files


def as_json(value: Record) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


type Role = Literal["model", "teacher"]

COPY_DTYPE = "float32"
"""That of the master weights, so that nothing is rounded."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    run_dir: str
    choice: Choice


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a name stood for when it was looked up."""

    name: str
    """As the user wrote it."""
    run_dir: str
    step: int
    began: float
    """When that run first started. It tells the run from a later one in the same directory."""

    def __str__(self) -> str:
        return f"{self.run_dir}@{self.step}"

    def as_record(self) -> Record:
        return dataclasses.asdict(self) | {"run_dir": without_secrets(self.run_dir)}

    def has_weights_of(self, other: "Origin") -> bool:
        return (self.began, self.step) == (other.began, other.step)


@dataclass(frozen=True, kw_only=True)
class RunModel(ModelSource):
    """Until it is copied it has no `weights` and no `fingerprint`, and `name` is its run's."""

    origin: Origin

    @staticmethod
    def of(source: ModelSource, origin: Origin) -> "RunModel":
        values = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        return RunModel(**values, origin=origin)


def is_run(name: str) -> bool:
    """Whether it names a run directory, or a checkpoint of one."""
    return _holds_run(name) or _holds_run(_split(name)[0])


def reference(name: str) -> Reference | None:
    """None for the name of any other model."""
    if _holds_run(name):
        return Reference(storage.absolute(name), None)
    run_dir, choice = _split(name)
    if not choice or storage.exists(f"{name}/config.json"):
        return None
    if _holds_run(run_dir):
        return Reference(storage.absolute(run_dir), store.parse_choice(choice))
    raise InputError(
        f"{name} is no model, and {run_dir} holds no run.",
        "Before the @, give the run_dir that `slicerl train` was started with. "
        "A revision on the Hub goes in model.revision.",
    )


def _split(name: str) -> tuple[str, str]:
    """Into what may be a run directory and a choice of checkpoint. A URL's login has an @ too."""
    choice = r"[^/@]+" if "://" not in name else r"best|-?\d+"
    match = re.fullmatch(rf"(.+)@({choice})", name)
    return (match[1], match[2]) if match else (name, "")


def _holds_run(folder: str) -> bool:
    if not folder.strip() or not storage.exists(f"{folder}/run.json"):
        return False
    return not storage.exists(f"{folder}/config.json")


def find_model(
    config: ModelConfig, *, run_dir: str | None = None, role: Role = "model", streams: bool = False
) -> ModelSource:
    """Like `resolve`, and also for a run's checkpoint. `run_dir` is of the run that wants it."""
    held = _held(run_dir, role) if run_dir else None
    found = _look_up(config, held, run_dir)
    if found is None:
        return resolve(config, streams=streams)
    if config.revision is not None:
        raise InputError(
            f"model.revision is set, but {config.name} is a run, which has no revisions.",
            "Remove it. RUN_DIR@STEP chooses a checkpoint.",
        )
    if run_dir and held and held.has_weights_of(found) and _has_copy(run_dir, role):
        copy = dataclasses.replace(config, name=copy_folder(run_dir, role))
        return RunModel.of(resolve(copy, streams=streams), found)
    return _not_yet_copied(found, streams)


def config_holder(config: ModelConfig, run_dir: str) -> ModelConfig:
    """Names a folder that has the model's config.json, for those who need nothing else."""
    held = _held(run_dir, "model")
    if held and _answers_to(held, config.name) and _has_copy(run_dir, "model"):
        return dataclasses.replace(config, name=copy_folder(run_dir, "model"))
    if named := reference(config.name):
        return dataclasses.replace(config, name=f"{named.run_dir}/base")
    return config


def marker_url(run_dir: str, role: Role) -> str:
    """Of the copy's `Origin`. It is written last."""
    return f"{copy_folder(run_dir, role)}.json"


def _held(run_dir: str, role: Role) -> Origin | None:
    names = [field.name for field in dataclasses.fields(Origin)]
    record = read_record_if_sound(marker_url(run_dir, role), needs=names)
    return Origin(**{name: record[name] for name in names}) if record else None


def _has_copy(run_dir: str, role: Role) -> bool:
    return storage.exists(f"{copy_folder(run_dir, role)}/config.json")


def _look_up(config: ModelConfig, held: Origin | None, run_dir: str | None) -> Origin | None:
    """Once a run has trained, the name stands for what it did then, whatever the source has now."""
    if not (run_dir and held and _answers_to(held, config.name)):
        return _in_source(config.name, run_dir)
    if storage.names(f"{run_dir}/checkpoints"):
        _warn_if_replaced(held)
        return held
    try:
        return _in_source(config.name, run_dir) or held
    except InputError:
        return held


def _answers_to(origin: Origin, name: str) -> bool:
    name = without_secrets(name)
    if name == origin.name:
        return True
    run_dir, choice = _split(name)
    is_same_choice = choice in (str(origin.step), _split(origin.name)[1])
    return is_same_choice and storage.absolute(run_dir) == origin.run_dir


def _in_source(name: str, own_run_dir: str | None) -> Origin | None:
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
    return Origin(without_secrets(name), named.run_dir, step, _began(history))


def _began(history: History) -> float:
    return next((start["time"] for start in history.starts.values()), 0.0)


def _warn_if_replaced(held: Origin) -> None:
    try:
        is_replaced = _began(History.open(held.run_dir)) != held.began
    except InputError:  # It is gone or out of reach, and not needed.
        return
    if is_replaced:
        log.warning(
            "%s now holds another run. This one goes on with its copy of the earlier one.",
            held.run_dir,
        )


def _not_yet_copied(origin: Origin, streams: bool) -> RunModel:
    history = History.open(origin.run_dir)
    if _began(history) != origin.began:
        raise InputError(
            f"This run's copy of {origin} is missing, and {origin.run_dir} holds another run.",
            "Restore the folder origins/ in run_dir from a copy.",
        )
    store.choose(history, origin.step, form=f"{origin.run_dir}@{{}}")
    return RunModel(
        name=origin.run_dir,
        commit=None,
        files=model_files(history, COPY_DTYPE),
        architecture=read_architecture(ModelConfig(name=f"{origin.run_dir}/base")),
        fingerprint="",
        weights=(),
        streams=streams,
        origin=origin,
    )
