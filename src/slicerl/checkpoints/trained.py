"""A run's checkpoint as a whole model: its config, its tokenizer and all its tensors."""

import functools
import json
from collections.abc import Mapping

import numpy as np

from slicerl import storage
from slicerl.checkpoints.store import Checkpoint
from slicerl.checkpoints.tensors import OPTIMIZER_PREFIX, from_folder
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.model.architecture import Architecture
from slicerl.model.exported_config import exported_config
from slicerl.redaction import REDACTED
from slicerl.rundir.history import History, base_folder
from slicerl.types import Box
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
        self.architecture: Architecture = read_architecture(ModelConfig(name=self._base_folder))

        pieces = from_folder(checkpoint.folder, checkpoint.files)
        self.saved = {
            name: LazyTensor(MASTER_DTYPE, shape, functools.partial(pieces.read, name))
            for name, shape in pieces.shapes().items()
            if self._is_trained(name)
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
        # The run has its own copy of a Levanter checkpoint's config and tokenizer.
        base = self._base_folder if run.get("model_base") else None
        name = self._history.initial_model_name()
        config = ModelConfig(name=name, revision=run["model_commit"], base=base)
        remedy = "Restore it, or use --adapter." if run["lora"] else "Restore it."
        if base and not storage.exists(config.name):
            raise InputError(f"The run started from {config.name}, which is gone.", remedy)
        source = resolve(config, streams=self._streams)
        if source.fingerprint != run["model"]:
            raise InputError(f"The base model {source.name} has changed since the run.", remedy)
        return source

    def tensors(self) -> dict[str, ModelTensor]:
        """Returns each tensor of `architecture.tensor_shapes()`, with any adapter merged in."""
        initial = {} if self.is_saved_whole else self.initial_model.tensors()
        return {
            name: self.saved.get(name) or self._with_adapter(name, initial[name])
            for name in self.architecture.tensor_shapes()
        }

    def _is_trained(self, name: str) -> bool:
        if name.startswith(OPTIMIZER_PREFIX):
            return False
        if not self.run["lora"]:
            return True
        # A checkpoint holds whole stacks, and so empty adapters of layers that were left out.
        freeze = tuple(self.run.get("freeze") or ())
        targets = self.run.get("lora_targets")
        return name in Trainable(True, freeze, targets and tuple(targets))

    def _with_adapter(self, name: str, weight: ModelTensor) -> ModelTensor:
        module = name.removesuffix(".weight")
        down = self.saved.get(f"{module}.lora_A.weight")
        if down is None:
            return weight
        up = self.saved[f"{module}.lora_B.weight"]
        rank, alpha = self.run["lora"]

        def read_merged(box: Box) -> np.ndarray:
            rows, columns = (slice(*side) for side in box)
            change = up[rows, :] @ down[:, columns]
            return weight[rows, columns].astype(MASTER_DTYPE) + alpha / rank * change

        return LazyTensor(MASTER_DTYPE, weight.shape, read_merged, weight.chunk_columns)


def model_files(history: History, dtype: str) -> dict[str, bytes]:
    """Returns the config and tokenizer files of a run's model, with its stop ids and template.

    They are the initial model's own, since a config that is built anew loses rope fields.
    """
    run = history.run
    folder = base_folder(history.run_dir)
    files = {name: storage.read(f"{folder}/{name}") for name in run["base_files"]}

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
