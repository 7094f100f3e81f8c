"""Writes a run's newest checkpoint as a Hugging Face model folder. It needs neither JAX nor an accelerator."""

import json
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from slicerl import storage
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.rundir import checkpoints
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.weights import pieces
from slicerl.weights.source import resolve
from slicerl.weights.tensor_file import write_tensors

DTYPES = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
_FILE_BYTES = 2 * 2**30

type _Shapes = Mapping[str, tuple[int, ...]]


def export(run_dir: str, out_dir: str, dtype: str = "float32", adapter: bool = False) -> int:
    """Returns the checkpoint's step. With `adapter`, writes a PEFT adapter rather than a merged model."""
    history = History.open(run_dir)
    run, checkpoint = history.run, checkpoints.newest(history)
    if checkpoint is None:
        raise InputError(
            f"{run_dir} has no checkpoint yet.",
            "Wait for step checkpoint_every, or stop the run with Ctrl-C.",
        )
    if adapter and not run["lora"]:
        raise InputError(
            f"{run_dir} trained all the weights, so it has no adapter.", "Leave out --adapter."
        )
    out_dir = storage.absolute(out_dir)
    if storage.exists(out_dir) and (storage.names(out_dir) or not storage.is_folder(out_dir)):
        raise InputError(
            f"{out_dir} is not an empty folder.", "Export to a new one, or remove it first."
        )
    storage.sweep(out_dir)

    saved = pieces.from_folder(checkpoint.folder, checkpoint.files)
    shapes = {
        name: shape for name, shape in saved.shapes().items() if not name.startswith("optimizer/")
    }
    files = _small_files(history, dtype)

    def read(name: str) -> np.ndarray:
        return saved.read(name, pieces.whole(shapes[name]))

    try:
        if adapter:
            tensors = {
                f"base_model.model.{name}": read(name).astype(DTYPES[dtype]) for name in shapes
            }
            write_tensors(f"{out_dir}/adapter_model.safetensors", tensors)
            del files["config.json"]
            files["adapter_config.json"] = _json(_adapter_config(run, shapes))
        else:
            _write_weights(
                out_dir,
                *(_merged(run, read, shapes) if run["lora"] else (read, shapes)),
                DTYPES[dtype],
            )
        # The config goes last, so that an interrupted export does not open.
        for name in sorted(files, key=lambda name: name in ("config.json", "adapter_config.json")):
            storage.write(f"{out_dir}/{name}", files[name])
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write to {out_dir}: {error}.", "Export to a folder that you may write to."
        ) from error
    return checkpoint.step


def _small_files(history: History, dtype: str) -> dict[str, bytes]:
    """The base model's own, since a config that is built anew loses rope fields and stop ids."""
    run = history.run
    files = {name: storage.read(f"{history.run_dir}/base/{name}") for name in run["base_files"]}

    def edit(name: str, **changes: object) -> None:
        files[name] = _json(json.loads(files.get(name, b"{}")) | changes)

    edit("config.json", dtype=dtype, torch_dtype=dtype)
    stated = json.loads(files.get("generation_config.json") or files["config.json"]).get(
        "eos_token_id"
    )
    if set(stated if isinstance(stated, list) else [stated]) != set(run["stop_ids"]):
        edit("generation_config.json", eos_token_id=run["stop_ids"])
    if run["template"] is not None:
        files = {name: data for name, data in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = run["template"].encode()
        edit("tokenizer_config.json", chat_template=run["template"])
    return files


def _merged(
    run: Record, read: Callable[[str], np.ndarray], adapters: _Shapes
) -> tuple[Callable[[str], np.ndarray], _Shapes]:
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
        first, second = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
        return weight + alpha / rank * (read(second) @ read(first)) if first in adapters else weight

    return merge, {name: tensor.shape for name, tensor in base.items()}


def _adapter_config(run: Record, adapters: _Shapes) -> Record:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run["model_name"],
        "revision": run["model_commit"],
        "r": run["lora"][0],
        "lora_alpha": run["lora"][1],
        "target_modules": sorted({name.split(".")[-3] for name in adapters}),
    }


def _write_weights(
    out_dir: str, read: Callable[[str], np.ndarray], shapes: _Shapes, dtype: np.dtype
) -> None:
    """One file at a time, so that memory stays bounded whatever the model's size."""
    groups: list[list[str]] = [[]]
    size = total = 0
    for name, shape in shapes.items():
        nbytes = int(np.prod(shape)) * dtype.itemsize
        if size and size + nbytes > _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size, total = size + nbytes, total + nbytes
    files = {
        f"model-{n:05d}-of-{len(groups):05d}.safetensors": group
        for n, group in enumerate(groups, 1)
    }
    for file, names in (files if len(groups) > 1 else {"model.safetensors": groups[0]}).items():
        write_tensors(
            f"{out_dir}/{file}", {name: read(name).astype(dtype, copy=False) for name in names}
        )
    if len(groups) > 1:
        index = {
            "metadata": {"total_size": total},
            "weight_map": {name: f for f in files for name in files[f]},
        }
        storage.write(f"{out_dir}/model.safetensors.index.json", _json(index))


def _json(value: Record) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
