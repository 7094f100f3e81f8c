"""A run's checkpoint as a whole model: its config, its tokenizer and all its tensors."""

import dataclasses
import functools
import json
from collections.abc import Mapping

import numpy as np

from slicerl import storage
from slicerl.checkpoints.store import Checkpoint
from slicerl.checkpoints.tensors import OPTIMIZER_PREFIX, from_folder
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.model.architecture import HEAD, Architecture
from slicerl.model.exported_config import exported_config, with_head
from slicerl.redaction import REDACTED
from slicerl.rundir.history import History, base_folder
from slicerl.types import Lora
from slicerl.weights.peft import LowRank, with_changes
from slicerl.weights.source import ModelSource, as_json, read_architecture, resolve
from slicerl.weights.tensor_file import LazyTensor, ModelTensor
from slicerl.worker.job import Trainable

MASTER_DTYPE = np.dtype(np.float32)


class TrainedModel:
    """The model that a run had at one of its checkpoints.

    A checkpoint holds only what the run trained. The rest comes from the model that the run started
    from, which is opened only if something is missing.
    """

    def __init__(self, history: History, checkpoint: Checkpoint, *, streams: bool = False) -> None:
        self.run = history.run
        self._history = history
        self._base_folder = base_folder(history.run_dir)
        self._streams = streams
        self.architecture = architecture_of(history)
        self.lora = Lora(*self.run["lora"]) if self.run["lora"] else None

        pieces = from_folder(checkpoint.folder, checkpoint.files)
        trainable = _trainable(history)
        self.saved = {
            name: LazyTensor(MASTER_DTYPE, shape, functools.partial(pieces.read, name))
            for name, shape in pieces.shapes().items()
            # A checkpoint holds whole stacks, and so empty adapters of layers that were left out.
            if not name.startswith(OPTIMIZER_PREFIX) and (not self.lora or name in trainable)
        }
        """The checkpoint's own tensors: weights, or a LoRA run's adapters."""

    @property
    def is_saved_whole(self) -> bool:
        """Whether the checkpoint holds every tensor of the text model."""
        return self.saved.keys() >= self.architecture.tensor_shapes().keys()

    @functools.cached_property
    def initial_model(self) -> ModelSource:
        """The model that the run started from. Raises InputError if it has changed since."""
        run = self.run
        base = None
        if "base_commit" in run:  # It started from an adapter.
            base = self._history.initial_model_name("model_base")
        elif run.get("model_base"):
            base = self._base_folder  # Its copy of a Levanter checkpoint's config and tokenizer.
        name = self._history.initial_model_name()
        config = ModelConfig(name=name, revision=run["model_commit"], base=base)
        remedy = "Restore it, or use --adapter." if run["lora"] else "Restore it."
        if base and not config.revision and not storage.exists(config.name):
            raise InputError(f"The run started from {config.name}, which is gone.", remedy)
        source = resolve(config, streams=self._streams, base_commit=run.get("base_commit"))
        if source.fingerprint != run["model"]:
            raise InputError(f"The base model {source.name} has changed since the run.", remedy)
        return source

    @property
    def changes(self) -> dict[str, LowRank]:
        """What a LoRA run's adapters add, by the name of the weight."""
        changes = {}
        for name in self.architecture.adaptable():
            down, up = (f"{name.removesuffix('.weight')}.lora_{part}.weight" for part in "AB")
            if self.lora and down in self.saved:
                changes[name] = LowRank(
                    self.saved[down], self.saved[up], self.lora.alpha / self.lora.rank
                )
        return changes

    def tensors(self) -> dict[str, ModelTensor]:
        """Returns each tensor of `architecture.tensor_shapes()`, with any adapter merged in."""
        initial = {} if self.is_saved_whole else self.initial_model.tensors()
        tensors = with_changes(initial | self.saved, self.changes)
        return {name: tensors[name] for name in self.architecture.tensor_shapes()}


def architecture_of(history: History) -> Architecture:
    """Returns the architecture of a run's model, once any adapters are merged into it."""
    initial = read_architecture(ModelConfig(name=base_folder(history.run_dir)))
    return dataclasses.replace(initial, tied=False) if _trainable(history).adapts(HEAD) else initial


def _trainable(history: History) -> Trainable:
    run = history.run
    targets = run.get("lora_targets")
    return Trainable(bool(run["lora"]), tuple(run.get("freeze") or ()), targets and tuple(targets))


def model_files(history: History, dtype: str, *, merged: bool = True) -> dict[str, bytes]:
    """Returns the config and tokenizer files of a run's model, with its stop ids and template.

    They are the initial model's own, since a config that is built anew loses rope fields. A head
    that is `merged` with an adapter is no longer tied.
    """
    run = history.run
    folder = base_folder(history.run_dir)
    files = {name: storage.read(f"{folder}/{name}") for name in run["base_files"]}

    def edit(name: str, **changes: object) -> None:
        files[name] = as_json(json.loads(files.get(name, b"{}")) | changes)

    config = exported_config(json.loads(files["config.json"]), dtype)
    if merged and _trainable(history).adapts(HEAD):
        config = with_head(config, tied=False, vocab_size=architecture_of(history).vocab_size)
    if not any(name.endswith(".py") for name in files):
        config.pop("auto_map", None)  # It names code that the export lacks.
    files["config.json"] = as_json(config)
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


def with_defaults(files: dict[str, bytes], variables: Mapping[str, object]) -> dict[str, bytes]:
    """Returns a model's files, with these variables as the defaults of each of its chat templates.

    A secret was not stored, and `strftime_now` is a function to every other program.
    """
    defaults = "".join(
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in variables.items()
        if name.isidentifier() and name != "strftime_now" and REDACTED not in repr(value)
    )
    changed = {}
    for name, data in files.items() if defaults else ():
        if name.endswith(".jinja"):
            changed[name] = defaults.encode() + data
        elif name in ("tokenizer_config.json", "chat_template.json"):
            content = json.loads(data)
            if isinstance(own := content.get("chat_template"), list):
                for named in own:
                    named["template"] = defaults + named["template"]
            elif own:
                content["chat_template"] = defaults + own
            changed[name] = as_json(content)
    return files | changed
