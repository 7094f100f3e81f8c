"""Finds a model on the Hub, in a folder or in a bucket, and checks it. No weights are loaded."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from slicerl import storage
from slicerl.config import ModelConfig, parsing
from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import Architecture
from slicerl.weights import hub, stored, streaming
from slicerl.weights.tensor_file import File, ModelTensor, StorageFile

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TEMPLATES = "additional_chat_templates"
_MOST_CONFIG_BYTES = 32 * 2**20
_MOST_VOCABULARY_BYTES = 128 * 2**20
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    f"{_TEMPLATES}/*.jinja",
)
_OF_CARRIED_PARTS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class ModelSource:
    """A checked model, which means the same on every host.

    `name` is a Hub id if there is a `commit`, and otherwise an absolute path or URL. `files` holds
    all that an export needs besides weights; a key may name a subfolder. `weights` names the
    safetensors files. A host of a slice `streams` them: it reads only parts, keeps nothing on its
    disk, and waits out an outage.
    """

    name: str
    commit: str | None
    files: dict[str, bytes] = field(repr=False)
    architecture: Architecture
    fingerprint: str
    weights: tuple[str, ...]
    streams: bool = False

    def weight_files(self) -> list[str]:
        """The safetensors files' paths or URLs. Those of a Hub id are downloaded if need be."""
        return _paths(self.name, self.commit, self.weights)

    def tensors(self) -> dict[str, ModelTensor]:
        """Where each tensor of `architecture.tensor_shapes()` is stored."""
        model = self.stored_model()
        return model.arrangement.ours(model.text)

    def stored_model(self) -> stored.StoredModel:
        with _readable(self.name):
            files: Sequence[File]
            if self.streams:
                files = streaming.open_files(self.name, self.commit, self.weights)
            else:
                files = list(map(StorageFile, self.weight_files()))
            thorough = not self.streams
            return stored.read_model(self.name, self.architecture, files, thorough=thorough)


@dataclass(frozen=True)
class _Place:
    """Where a model's files are, and what they are called."""

    name: str
    names: Sequence[str]
    snapshot: hub.Snapshot | None = None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        paths = _paths(self.name, self.commit, names)
        return {name: self._read(name, path) for name, path in zip(names, paths, strict=True)}

    def _read(self, name: str, path: str) -> bytes:
        is_config = name.endswith(("config.json", "index.json"))
        limit = _MOST_CONFIG_BYTES if is_config else _MOST_VOCABULARY_BYTES
        data = storage.read(path, 0, limit + 1)
        if len(data) > limit:
            raise InputError(
                f"{name} of {self.name} is larger than the limit of {limit >> 20} MiB.",
                "Copy the model again.",
            )
        if name.endswith(".json"):
            parsing.check_json(f"{name} of {self.name}", data)
        return data

    def parse(self, name: str) -> dict[str, Any]:
        remedy = "Correct the file, or copy the model again."
        try:
            content = json.loads(self.read([name])[name])
        except ValueError as error:
            raise InputError(f"{name} of {self.name} is not valid JSON: {error}.", remedy) from None
        if not isinstance(content, dict):
            raise InputError(f"{name} of {self.name} is not a JSON object.", remedy)
        return content


def read_architecture(config: ModelConfig) -> Architecture:
    """Reads config.json and nothing else."""
    with _readable(config.name):
        return Architecture.from_config(_find(config).parse("config.json"))


def resolve(config: ModelConfig, *, streams: bool = False) -> ModelSource:
    """Reads the small files, and checks that the weights are in reach and fit the config."""
    with _readable(config.name):
        place = _find(config)
        errors = []
        try:
            architecture = Architecture.from_config(place.parse("config.json"))
        except InputError as error:
            errors.append(error)
        try:
            weights = _weight_names(place)
        except InputError as error:
            errors.append(error)
        raise_all(errors)

        identity = hashlib.sha256(_check_weights(place, architecture, weights).encode())
        files = place.read(list(filter(_is_small_file, place.names)))
        for name, content in sorted(files.items()):
            identity.update(name.encode() + hashlib.sha256(content).digest())
        if architecture.files.carried:
            files |= place.read([name for name in _OF_CARRIED_PARTS if name in place.names])
        if config.trust_remote_code:
            files |= place.read(list(filter(_is_code, place.names)))
        return ModelSource(
            place.name, place.commit, files, architecture, identity.hexdigest(), weights, streams
        )


def _is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _SMALL_FILES)


def _is_code(name: str) -> bool:
    return name.endswith(".py") and "/" not in name


def _paths(name: str, commit: str | None, files: Sequence[str]) -> list[str]:
    return hub.download(name, commit, files) if commit else [f"{name}/{file}" for file in files]


@contextmanager
def _readable(model: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot read the model {model}: {type(error).__name__}: {error}",
            "Make sure that its files are there, and that every host of the run may read them.",
        ) from error


def _find(config: ModelConfig) -> _Place:
    if not config.name.strip():
        raise InputError("model.name is empty.", "Set it to a Hub id, folder or bucket URL.")
    if _HUB_ID.fullmatch(config.name) and not storage.exists(config.name):
        snapshot = hub.pin(config.name, config.revision)
        place = _Place(config.name, snapshot.names, snapshot)
    else:
        place = _find_folder(config)
    if "config.json" in place.names:
        return place
    if "adapter_config.json" in place.names:
        raise InputError(
            f"{place.name} holds an adapter, not a whole model.",
            "Merge it into its base model first.",
        )
    raise InputError(
        f"{place.name} has no config.json, so it is not a Hugging Face model.",
        "Set model.name to the folder that holds config.json. "
        "`slicerl export` makes one from a run.",
    )


def _find_folder(config: ModelConfig) -> _Place:
    folder = storage.absolute(config.name)
    names = storage.names(folder)
    if not names and not storage.exists(folder):
        raise InputError(
            f"The model folder {folder} does not exist.",
            "Set model.name to a Hub id, folder or URL.",
        )
    if config.revision is not None:
        raise InputError(
            f"model.revision is set, but {folder} is a folder, which has no revisions.",
            "Remove it.",
        )
    if _TEMPLATES in names:
        names += [f"{_TEMPLATES}/{name}" for name in storage.names(f"{folder}/{_TEMPLATES}")]
    return _Place(folder, names)


def _weight_names(place: _Place) -> tuple[str, ...]:
    """The files that transformers would load, once it is certain that they can be read."""
    weights: tuple[str, ...] = (_WEIGHTS,)
    if _WEIGHTS not in place.names and _INDEX in place.names:
        index = place.parse(_INDEX).get("weight_map")
        if not isinstance(index, dict) or not index:
            raise InputError(
                f"{_INDEX} of {place.name} has no weight_map.", "Copy the model again."
            )
        weights = tuple(sorted({str(name) for name in index.values()}))
    missing = [name for name in weights if name not in place.names]
    if not missing:
        if place.snapshot and place.snapshot.online:
            hub.check_access(place.snapshot, weights[0])
        return weights
    if place.snapshot and not place.snapshot.online:
        raise InputError(
            f"The weights of {place.name} are not in the Hugging Face cache, "
            "and the Hub is offline or out of reach.",
            f"Go online and run `hf download {place.name}`, "
            "or set model.name to a folder that holds the model.",
        )
    has_pickles = any(name.endswith((".bin", ".pt", ".pth")) for name in place.names)
    if weights == (_WEIGHTS,) and has_pickles:
        raise InputError(
            f"{place.name} has its weights only as pickles (.bin), "
            "which can run code when they are read.",
            "Convert them to safetensors: "
            "load the model in transformers and call save_pretrained(folder).",
        )
    raise InputError(
        f"{place.name} lacks the weight file {missing[0]}.", "Copy the whole model, or use another."
    )


def _check_weights(place: _Place, architecture: Architecture, weights: Sequence[str]) -> str:
    """Checks the headers if they are in reach, and returns what identifies the weights' values."""
    snapshot = place.snapshot
    if snapshot and not all(hub.cached(place.name, snapshot.commit, name) for name in weights):
        if (shapes := hub.remote_shapes(snapshot, weights)) is not None:
            stored.check_shapes(place.name, architecture, shapes)
        return snapshot.commit
    files = list(map(StorageFile, _paths(place.name, place.commit, weights)))
    model = stored.read_model(place.name, architecture, files, thorough=False)
    return place.commit or stored.digest(model.text | model.carried)
