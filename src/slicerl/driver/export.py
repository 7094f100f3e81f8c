"""Writes a run's checkpoint as a Hugging Face model folder. It needs no JAX."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from slicerl import storage
from slicerl.config import ModelConfig
from slicerl.errors import DamageError, InputError
from slicerl.rundir import checkpoints
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.weights import folders, pieces
from slicerl.weights.source import resolve
from slicerl.weights.tensor_file import write_tensors

DTYPES = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
_FILE_BYTES = 2 * 2**30
_DEFAULT_ROPE_THETA = 10_000.0
_CONFIGS = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class _Weights:
    """Tensors that are read one at a time."""

    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]


def export(
    run_dir: str,
    out_dir: str,
    dtype: str = "float32",
    adapter: bool = False,
    step: int | None = None,
) -> int:
    """Returns the checkpoint's step. With `adapter`, writes a PEFT adapter and no merged model."""
    history = History.open(run_dir)
    run = history.run
    kept = checkpoints.kept(history)
    checkpoint = _choose(run_dir, kept, step)
    if adapter and not run["lora"]:
        raise InputError(
            f"{run_dir} trained all the weights, so it has no adapter.", "Leave out --adapter."
        )
    out_dir = storage.absolute(out_dir)
    if storage.exists(out_dir) and (storage.names(out_dir) or not storage.is_folder(out_dir)):
        raise InputError(
            f"{out_dir} is not an empty folder.", "Export to a new one, or remove it first."
        )
    _check_sound(checkpoint, kept)
    storage.sweep(out_dir)

    trained = _trained(checkpoint)
    files = _small_files(history, dtype)
    try:
        if adapter:
            _write_adapter(out_dir, trained, DTYPES[dtype])
            del files["config.json"]
            files["adapter_config.json"] = _json(_adapter_config(run, trained))
        else:
            weights = _merged(run, trained) if run["lora"] else trained
            _write_weights(out_dir, weights, DTYPES[dtype])
        # The config goes last, so that an interrupted export does not open.
        for name in sorted(files, key=lambda name: name in _CONFIGS):
            storage.write(f"{out_dir}/{name}", files[name])
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write to {out_dir}: {error}.", "Export to a folder that you may write to."
        ) from error
    return checkpoint.step


def _choose(run_dir: str, kept: Sequence[Checkpoint], step: int | None) -> Checkpoint:
    if not kept:
        raise InputError(
            f"{run_dir} has no checkpoint yet.",
            "Wait for step checkpoint_every, or stop the run with Ctrl-C.",
        )
    for checkpoint in kept:
        if step is None or checkpoint.step == step:
            return checkpoint
    raise InputError(
        f"{run_dir} has no checkpoint after {step} steps.",
        f"Choose one that is kept: {_options(kept)}. keep_checkpoints says how many are.",
    )


def _check_sound(checkpoint: Checkpoint, kept: Sequence[Checkpoint]) -> None:
    damage = folders.find_damage(checkpoint.folder, checkpoint.files)
    if damage is not None:
        others = [other for other in kept if other.step != checkpoint.step]
        or_another = f", or export another checkpoint: {_options(others)}" if others else ""
        raise DamageError(damage, f"Restore it from a copy{or_another}.")


def _options(kept: Sequence[Checkpoint]) -> str:
    return ", ".join(f"--step {checkpoint.step}" for checkpoint in kept)


def _trained(checkpoint: Checkpoint) -> _Weights:
    saved = folders.from_folder(checkpoint.folder, checkpoint.files)
    shapes = {
        name: shape for name, shape in saved.shapes().items() if not name.startswith("optimizer/")
    }
    return _Weights(shapes, lambda name: saved.read(name, pieces.whole(shapes[name])))


def _small_files(history: History, dtype: str) -> dict[str, bytes]:
    """The base model's own, since a config that is built anew loses rope fields and stop ids."""
    run = history.run
    files = {name: storage.read(f"{history.run_dir}/base/{name}") for name in run["base_files"]}

    def edit(name: str, **changes: object) -> None:
        files[name] = _json(json.loads(files.get(name, b"{}")) | changes)

    rope = _rope_in_both_spellings(json.loads(files["config.json"]))
    edit("config.json", dtype=dtype, torch_dtype=dtype, **rope)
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


def _rope_in_both_spellings(config: Record) -> Record:
    """transformers 5 writes only `rope_parameters`, which 4 passes over for its defaults."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", None) or config.get("rope_theta") or _DEFAULT_ROPE_THETA
    scaling["rope_type"] = scaling.get("rope_type") or scaling.get("type") or "default"
    return {
        "rope_theta": theta,
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "rope_parameters": scaling | {"rope_theta": theta},
    }


def _merged(run: Record, adapters: _Weights) -> _Weights:
    source = resolve(ModelConfig(name=run["model_name"], revision=run["model_commit"]))
    if source.fingerprint != run["model"]:
        raise InputError(
            f"The base model {source.name} has changed since the run.",
            "Restore it, or use --adapter.",
        )
    base = source.tensors()
    rank, alpha = run["lora"]

    def merge(name: str) -> np.ndarray:
        weight = base[name][(slice(None),)].astype(np.float32)
        down = name.replace(".weight", ".lora_A.weight")
        up = name.replace(".weight", ".lora_B.weight")
        if down not in adapters.shapes:
            return weight
        return weight + alpha / rank * (adapters.read(up) @ adapters.read(down))

    return _Weights({name: tensor.shape for name, tensor in base.items()}, merge)


def _write_adapter(out_dir: str, adapters: _Weights, dtype: np.dtype) -> None:
    tensors = {}
    for name in adapters.shapes:
        tensors[f"base_model.model.{name}"] = adapters.read(name).astype(dtype)
    write_tensors(f"{out_dir}/adapter_model.safetensors", tensors)


def _adapter_config(run: Record, adapters: _Weights) -> Record:
    rank, alpha = run["lora"]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run["model_name"],
        "revision": run["model_commit"],
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted({name.split(".")[-3] for name in adapters.shapes}),
    }


def _write_weights(out_dir: str, weights: _Weights, dtype: np.dtype) -> None:
    """One file at a time, so that memory stays bounded whatever the model's size."""
    split = split_state_dict_into_shards_factory(
        dict(weights.shapes),
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        tensors = {name: weights.read(name).astype(dtype, copy=False) for name in names}
        write_tensors(f"{out_dir}/{file}", tensors)
        del tensors
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write(f"{out_dir}/model.safetensors.index.json", _json(index))


def _json(value: Record) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
