"""Writes a run's checkpoint as a Hugging Face model folder. It needs no JAX."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints import tensors as folders
from slicerl.checkpoints.origins import COPY_DTYPE, Role, RunModel, as_json, marker_url, model_files
from slicerl.checkpoints.store import Checkpoint, Choice
from slicerl.config import Config, ModelConfig
from slicerl.errors import DamageError, InputError
from slicerl.model.architecture import Architecture
from slicerl.rundir.history import History, copy_folder
from slicerl.rundir.records import Record, write_record
from slicerl.weights import pieces
from slicerl.weights.arrangement import Arrangement
from slicerl.weights.source import ModelSource, resolve
from slicerl.weights.tensor_file import ModelTensor, write_tensors
from slicerl.worker.job import Job, Trainable

DTYPES = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
_FILE_BYTES = 2 * 2**30
_ALL = (slice(None),)
_CONFIGS = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class _Weights:
    """Tensors that are read one at a time."""

    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], np.ndarray]


@dataclass(frozen=True)
class _Output:
    """A tensor that is made only when its file is written."""

    nbytes: int
    make: Callable[[], np.ndarray]


def export(
    run_dir: str,
    out_dir: str,
    dtype: str = "float32",
    adapter: bool = False,
    step: Choice = None,
) -> int:
    """Returns the checkpoint's step. With `adapter`, writes a PEFT adapter and no merged model."""
    history = History.open(run_dir)
    run = history.run
    kept = store.kept(history)
    checkpoint = store.choose(history, step)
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

    trained = _trained(run, checkpoint)
    files = model_files(history, dtype)
    architecture = Architecture.from_config(json.loads(files["config.json"]))
    try:
        if adapter:
            adapters = _in_peft(trained, architecture)
            _write_adapter(out_dir, adapters, DTYPES[dtype])
            del files["config.json"]
            files["adapter_config.json"] = as_json(_adapter_config(run, architecture, adapters))
        else:
            _write_weights(out_dir, _whole_model(run, architecture, trained, DTYPES[dtype]))
        # The config goes last, so that an interrupted export does not open.
        for name in sorted(files, key=lambda name: name in _CONFIGS):
            storage.write(f"{out_dir}/{name}", files[name])
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write to {out_dir}: {error}.", "Export to a folder that you may write to."
        ) from error
    return checkpoint.step


def _check_sound(checkpoint: Checkpoint, kept: Sequence[Checkpoint]) -> None:
    damage = folders.find_damage(checkpoint.folder, checkpoint.files)
    if damage is not None:
        others = [other for other in kept if other.step != checkpoint.step]
        or_another = f", or export another checkpoint: {_options(others)}" if others else ""
        raise DamageError(damage, f"Restore it from a copy{or_another}.")


def _options(kept: Sequence[Checkpoint]) -> str:
    return ", ".join(f"--step {checkpoint.step}" for checkpoint in kept)


def _trained(run: Record, checkpoint: Checkpoint) -> _Weights:
    saved = folders.from_folder(checkpoint.folder, checkpoint.files)
    shapes = {
        name: shape for name, shape in saved.shapes().items() if not name.startswith("optimizer/")
    }
    if run["lora"]:
        # A checkpoint holds whole stacks, and so empty adapters of layers that were left out.
        targets = run.get("lora_targets")
        trainable = Trainable(True, tuple(run.get("freeze") or ()), targets and tuple(targets))
        shapes = {name: shape for name, shape in shapes.items() if name in trainable}
    return _Weights(shapes, lambda name: saved.read(name, pieces.whole(shapes[name])))


def _base_model(run: Record) -> ModelSource:
    source = resolve(ModelConfig(name=run["model_name"], revision=run["model_commit"]))
    if source.fingerprint != run["model"]:
        raise InputError(
            f"The base model {source.name} has changed since the run.",
            "Restore it, or use --adapter." if run["lora"] else "Restore it.",
        )
    return source


def _whole_model(
    run: Record, architecture: Architecture, trained: _Weights, dtype: np.dtype
) -> dict[str, _Output]:
    """The base model is opened only for what the checkpoint lacks."""
    read = trained.read
    arrangement = Arrangement.of(architecture, ())
    carried = {}
    if architecture.files.carried or architecture.tensor_shapes().keys() - trained.shapes.keys():
        base = _base_model(run).stored_model()
        read = functools.partial(_merged, run, base.arrangement.ours(base.text), trained)
        arrangement = base.arrangement.widened()
        carried = base.carried

    outputs = {}
    for name, make in arrangement.theirs(lambda own: read(own).astype(dtype, copy=False)).items():
        outputs[name] = _Output(math.prod(arrangement.shapes[name]) * dtype.itemsize, make)
    for name, tensor in carried.items():
        outputs[name] = _Output(tensor.nbytes, functools.partial(tensor.__getitem__, _ALL))
    return outputs


def _merged(
    run: Record, base: Mapping[str, ModelTensor], trained: _Weights, name: str
) -> np.ndarray:
    if name in trained.shapes:
        return trained.read(name)
    weight = base[name][_ALL].astype(np.float32)
    down = name.removesuffix(".weight") + ".lora_A.weight"
    up = name.removesuffix(".weight") + ".lora_B.weight"
    if down not in trained.shapes:
        return weight
    rank, alpha = run["lora"]
    return weight + alpha / rank * (trained.read(up) @ trained.read(down))


def _in_peft(adapters: _Weights, architecture: Architecture) -> _Weights:
    """Under the names that the modules have in transformers' class."""
    text_model = architecture.files.text_model
    ours = {name.replace("model", text_model, 1): name for name in adapters.shapes}
    shapes = {name: adapters.shapes[own] for name, own in ours.items()}
    return _Weights(shapes, lambda name: adapters.read(ours[name]))


def _write_adapter(out_dir: str, adapters: _Weights, dtype: np.dtype) -> None:
    tensors = {}
    for name in adapters.shapes:
        tensors[f"base_model.model.{name}"] = adapters.read(name).astype(dtype)
    write_tensors(f"{out_dir}/adapter_model.safetensors", tensors)


def _adapter_config(run: Record, architecture: Architecture, adapters: _Weights) -> Record:
    rank, alpha = run["lora"]
    modules = {name.rsplit(".", 2)[0] for name in adapters.shapes}
    last_names = {module.rpartition(".")[2] for module in modules}
    # A last name such as q_proj stands for every module of that name, a vision tower's included.
    namesakes = {name.removesuffix(".weight") for name in architecture.tensor_shapes()}
    namesakes = {name for name in namesakes if name.rpartition(".")[2] in last_names}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run["model_name"],
        "revision": run["model_commit"],
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(last_names if namesakes == modules else modules),
    }


def _write_weights(out_dir: str, outputs: Mapping[str, _Output]) -> None:
    """One file at a time, so that memory stays bounded whatever the model's size."""
    split = split_state_dict_into_shards_factory(
        dict(outputs),
        get_storage_size=lambda output: output.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(f"{out_dir}/{file}", {name: outputs[name].make() for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write(f"{out_dir}/model.safetensors.index.json", as_json(index))


# Part: Gives a job the weights of the checkpoints that it names, as model folders that hosts can
# read.
#
# This happens before any slice is paid for.

log = logging.getLogger(__name__)


def own_weights(job: Job) -> Job:
    """The copies stay in the run's directory, which must be claimed."""
    run_dir = job.config.run_dir

    def keep(model: RunModel, config: ModelConfig, role: Role) -> RunModel:
        log.info("The %s is %s.", role, model.origin)
        if not model.weights:
            storage.remove(marker_url(run_dir, role))  # First, so that half a copy never counts.
            storage.remove(copy_folder(run_dir, role))
            model = _copy(model, config, copy_folder(run_dir, role))
        write_record(marker_url(run_dir, role), model.origin.as_record())
        return model

    return _with_models(job, keep)


@contextlib.contextmanager
def borrowed_weights(job: Job) -> Iterator[Job]:
    """For a command that has no run directory. The copies last as long as the block."""
    with contextlib.ExitStack() as stack:

        def borrow(model: RunModel, config: ModelConfig, _: Role) -> RunModel:
            if model.weights:
                return model
            return _copy(model, config, stack.enter_context(_scratch(job.config, model)))

        yield _with_models(job, borrow)


def _with_models(
    job: Job, provide: Callable[[RunModel, ModelConfig, Role], RunModel], role: Role = "model"
) -> Job:
    if isinstance(job.source, RunModel):
        job = dataclasses.replace(job, source=provide(job.source, job.config.model, role))
    if job.teacher:
        job = dataclasses.replace(job, teacher=_with_models(job.teacher, provide, "teacher"))
    return job


def _copy(model: RunModel, config: ModelConfig, folder: str) -> RunModel:
    log.info("Copying the weights of %s to %s.", model.origin, folder)
    export(model.origin.run_dir, folder, COPY_DTYPE, False, model.origin.step)
    source = resolve(dataclasses.replace(config, name=folder), streams=model.streams)
    return RunModel.of(source, model.origin)


@contextlib.contextmanager
def _scratch(config: Config, model: RunModel) -> Iterator[str]:
    if config.cluster.rollout_slice is None or config.cluster.platform == "cpu":
        with tempfile.TemporaryDirectory(prefix="slicerl-weights-") as folder:
            yield folder
        return
    shared = [url for url in (config.run_dir, model.origin.run_dir) if not storage.is_local(url)]
    if not shared:
        raise InputError(
            f"The weights of {model.origin} are on this machine, where no slice can read them.",
            "Set run_dir to a gs:// or s3:// URL, which then holds a copy for a while.",
        )
    folder = f"{storage.absolute(shared[0])}/scratch/{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        storage.remove(folder)
