"""Exports a run's checkpoint: as a Hugging Face model, a PEFT adapter or a Levanter checkpoint.

A job that names another run as its model or teacher gets the weights by such an export, made before
any slice is paid for. Only the Levanter format imports JAX.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.origins import Role, RunModel, marker_url, prompting_of
from slicerl.checkpoints.store import Checkpoint, Choice
from slicerl.checkpoints.tensors import find_damage
from slicerl.checkpoints.trained import MASTER_DTYPE, TrainedModel, model_files, with_defaults
from slicerl.config import Config, ModelConfig
from slicerl.errors import DamageError, InputError
from slicerl.model.architecture import HEAD
from slicerl.model.spec import is_buffer
from slicerl.rundir.history import History, copy_folder
from slicerl.rundir.records import write_record
from slicerl.weights import hub, levanter, peft
from slicerl.weights.arrangement import Arrangement
from slicerl.weights.levanter_layout import check_same_maths
from slicerl.weights.pieces import layers_together
from slicerl.weights.source import as_json, resolve
from slicerl.weights.tensor_file import LazyTensor, ModelTensor, write_tensors
from slicerl.worker.job import Job

FORMATS = ("huggingface", "levanter")
DTYPES = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
_FILE_BYTES = 2 * 2**30
_WHOLE = (slice(None),)
_BASE_FOLDER = "base"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PendingTensor:
    """A tensor that is made only when its file is written."""

    nbytes: int
    make: Callable[[], np.ndarray]


def export(
    run_dir: str,
    out_dir: str,
    dtype: str = "float32",
    adapter: bool = False,
    step: Choice = None,
    format: str = "huggingface",
) -> int:
    """Writes a checkpoint to `out_dir`, and returns its step. With `adapter`, nothing is merged."""
    history = History.open(run_dir)
    checkpoint = store.choose(history, step)
    _check_options(history, dtype, adapter, format)
    prompting = prompting_of(history, checkpoint.step)
    files = model_files(history, dtype, merged=not adapter)
    files = with_defaults(files, prompting.get("template_args", {}))
    if "chat_template" in prompting:  # The prompts may have been through the model's own already.
        log.warning("The run's prompts were raw text, so prompt the export with no chat template.")
    if format == "levanter":
        check_same_maths(f"the model of {run_dir}", json.loads(files["config.json"]))
    out_dir = storage.absolute(out_dir)
    _check_empty(out_dir, format)
    _check_undamaged(history, checkpoint)
    storage.sweep(out_dir)

    model = TrainedModel(history, checkpoint)
    try:
        if format == "levanter":
            tensors = model.tensors()
            _write_files(f"{out_dir}/{levanter.BASE_FOLDER}", files)
            levanter.write(out_dir, model.architecture, tensors, DTYPES[dtype], checkpoint.step)
        elif adapter:
            _write_adapter(out_dir, model, files, DTYPES[dtype])
        else:
            _write_weights(out_dir, _hugging_face_tensors(model, model.tensors(), DTYPES[dtype]))
            _write_files(out_dir, files)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write to {out_dir}: {error}.", "Export to a folder that you may write to."
        ) from error
    return checkpoint.step


def own_weights(job: Job) -> Job:
    """Copies each checkpoint that the job names into its run directory, which must be claimed."""
    run_dir = job.config.run_dir

    def keep(model: RunModel, config: ModelConfig, role: Role) -> RunModel:
        log.info("The %s is %s.", role, model.origin)
        if not model.is_copied:
            storage.remove(marker_url(run_dir, role))  # First, so that half a copy never counts.
            storage.remove(copy_folder(run_dir, role))
            model = _copy(model, config, copy_folder(run_dir, role))
        write_record(marker_url(run_dir, role), model.origin.as_record())
        return model

    return _with_copies(job, keep)


@contextlib.contextmanager
def borrowed_weights(job: Job) -> Iterator[Job]:
    """Like `own_weights`, for a command with no run directory. The copies end with the block."""
    with contextlib.ExitStack() as stack:

        def borrow(model: RunModel, config: ModelConfig, _: Role) -> RunModel:
            if model.is_copied:
                return model
            return _copy(model, config, stack.enter_context(_scratch_folder(job.config, model)))

        yield _with_copies(job, borrow)


def _check_options(history: History, dtype: str, adapter: bool, format: str) -> None:
    for option, value, choices in ("dtype", dtype, DTYPES), ("format", format, FORMATS):
        if value not in choices:
            raise InputError(f"{option} is {value!r}.", f"Use one of {', '.join(choices)}.")
    if adapter and not history.run["lora"]:
        cause = f"{history.run_dir} trained all the weights, so it has no adapter."
        raise InputError(cause, "Leave out --adapter.")
    if adapter and format == "levanter":
        raise InputError(
            "An adapter is exported only in PEFT's format.",
            "Leave out --format, or leave out --adapter to export the merged model.",
        )


def _check_empty(out_dir: str, format: str) -> None:
    if format == "levanter":
        if not out_dir.startswith(("/", "gs://", "s3://")):
            cause = f"Levanter cannot write to {out_dir}."
            raise InputError(cause, "Use a local folder, or a gs:// or s3:// URL.")
        levanter.check_endpoint(out_dir)
    if storage.exists(out_dir) and (storage.names(out_dir) or not storage.is_folder(out_dir)):
        cause = f"{out_dir} is not an empty folder."
        raise InputError(cause, "Export to a new one, or remove it first.")


def _check_undamaged(history: History, checkpoint: Checkpoint) -> None:
    damage = find_damage(checkpoint.folder, checkpoint.files)
    if damage is not None:
        others = [
            f"--step {one.step}" for one in store.kept(history) if one.step != checkpoint.step
        ]
        or_another = f", or export another checkpoint: {', '.join(others)}" if others else ""
        raise DamageError(damage, f"Restore it from a copy{or_another}.")


def _write_files(folder: str, files: Mapping[str, bytes]) -> None:
    """The config goes last, so that an interrupted export does not open."""
    for name in sorted(files, key=lambda name: name in hub.CONFIGS):
        storage.write(f"{folder}/{name}", files[name])


def _hugging_face_tensors(
    model: TrainedModel, tensors: Mapping[str, ModelTensor], dtype: np.dtype
) -> dict[str, _PendingTensor]:
    """Returns `tensors` as the initial model's files name and arrange them."""
    needs_initial = bool(model.architecture.files.carried) or not model.is_saved_whole
    reads_levanter = needs_initial and model.initial_model.levanter is not None
    # An adapter on a tied head unties it in the merged model, and not in its base.
    architecture = dataclasses.replace(model.architecture, tied=HEAD not in tensors)
    arrangement = Arrangement.of(architecture, ())
    carried = {}
    if needs_initial and not reads_levanter:
        initial = model.initial_model.stored_model()
        arrangement = dataclasses.replace(
            initial.arrangement, architecture=architecture
        ).unquantised()
        carried = initial.carried
    elif model.architecture.files.carried:
        log.warning(
            "The run started from a Levanter checkpoint, which holds only the text model. "
            "So the export lacks any other part that its base has, such as a vision tower."
        )

    def dtype_of(name: str) -> np.dtype:
        return MASTER_DTYPE if is_buffer(name) else dtype

    def read(tensor: ModelTensor, dtype: np.dtype) -> np.ndarray:
        return tensor[_WHOLE].astype(dtype, copy=False)

    makers = arrangement.to_files(lambda name: read(tensors[name], dtype_of(name)))
    pending = {}
    for name in layers_together(makers) if reads_levanter else makers:
        nbytes = math.prod(arrangement.shapes[name]) * dtype_of(name).itemsize
        pending[name] = _PendingTensor(nbytes, makers[name])
    for name, tensor in carried.items():
        own = dtype if isinstance(tensor, LazyTensor) else tensor.dtype  # Widened from FP8.
        nbytes = math.prod(tensor.shape) * own.itemsize
        pending[name] = _PendingTensor(nbytes, functools.partial(read, tensor, own))
    return pending


def _write_weights(out_dir: str, tensors: dict[str, _PendingTensor]) -> None:
    """Writes one file at a time, so that memory stays bounded whatever the model's size."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(f"{out_dir}/{file}", {name: tensors[name].make() for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write(f"{out_dir}/model.safetensors.index.json", as_json(index))


def _write_adapter(
    out_dir: str, model: TrainedModel, files: Mapping[str, bytes], dtype: np.dtype
) -> None:
    base = _provide_base(out_dir, model, files, dtype)
    assert model.lora is not None
    tensors, placing = peft.to_peft(model.architecture, model.changes, model.lora)
    rounded = {name: tensor.astype(dtype, copy=False) for name, tensor in tensors.items()}
    write_tensors(f"{out_dir}/{peft.WEIGHTS}", rounded)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": model.run["model_commit"] if base == model.run["model_name"] else None,
        **placing,
    }
    tokenizer_files = {name: data for name, data in files.items() if name != "config.json"}
    _write_files(out_dir, tokenizer_files | {"adapter_config.json": as_json(config)})


def _provide_base(
    out_dir: str, model: TrainedModel, files: Mapping[str, bytes], dtype: np.dtype
) -> str:
    """Returns the name of an adapter's base, and says what PEFT needs before it can load that.

    Another run's checkpoint, a Levanter one or an adapter is no model that PEFT could take as a
    base, so it is written beside the adapter.
    """
    base = model.run["model_name"]
    if model.run.get("origin") or model.run.get("model_base"):
        try:
            tensors = model.initial_model.tensors()
        except InputError as error:  # The adapter is still worth having.
            log.warning("The adapter needs %s as a Hugging Face model. %s", base, error.cause)
            return base
        base = f"{out_dir}/{_BASE_FOLDER}"
        _write_weights(base, _hugging_face_tensors(model, tensors, dtype))
        _write_files(base, files)
        log.info("The adapter needs the model that the run started from. That is now in %s.", base)
    if not storage.is_local(base) or (base.startswith("/") and not storage.exists(base)):
        log.warning(
            "The adapter needs the model %s, which PEFT cannot read there. Put it in a local "
            "folder, and name that as base_model_name_or_path in adapter_config.json.",
            base,
        )
    return base


def _with_copies(
    job: Job, provide: Callable[[RunModel, ModelConfig, Role], RunModel], role: Role = "model"
) -> Job:
    if isinstance(job.source, RunModel):
        job = dataclasses.replace(job, source=provide(job.source, job.config.model, role))
    if job.teacher:
        job = dataclasses.replace(job, teacher=_with_copies(job.teacher, provide, "teacher"))
    return job


def _copy(model: RunModel, config: ModelConfig, folder: str) -> RunModel:
    log.info("Copying the weights of %s to %s.", model.origin, folder)
    export(model.origin.run_dir, folder, MASTER_DTYPE.name, step=model.origin.step)
    source = resolve(dataclasses.replace(config, name=folder), streams=model.streams)
    return RunModel.of(source, model.origin)


@contextlib.contextmanager
def _scratch_folder(config: Config, model: RunModel) -> Iterator[str]:
    """Gives a temporary folder that the rollout workers can read."""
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
