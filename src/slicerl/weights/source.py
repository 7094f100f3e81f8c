"""Finds the model that the settings name, and checks it. No weights are loaded.

A model is a Hugging Face one, on the Hub, in a folder or in a bucket. Or it is a Levanter
checkpoint, with such a model as its base. Of a base, only the config and tokenizer are read.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from slicerl import storage
from slicerl.config import ModelConfig, parsing
from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import Architecture
from slicerl.weights import hub, levanter, stored, streaming
from slicerl.weights.levanter import LevanterCheckpoint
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
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked. It means the same on every host."""

    name: str
    """A Hub id if there is a `commit`, and otherwise an absolute path or URL."""
    commit: str | None
    files: dict[str, bytes] = field(repr=False)
    """All that an export needs besides weights. A key may name a subfolder."""
    architecture: Architecture
    fingerprint: str
    """A hash that changes with the weights, the config and the tokenizer."""
    weights: tuple[str, ...]
    """The names of the safetensors files. A Levanter checkpoint has none."""
    streams: bool = False
    """Whether it is read as on a slice: in parts, with nothing kept on disk, through outages."""
    levanter: LevanterCheckpoint | None = None

    def weight_files(self) -> list[str]:
        """Returns the safetensors files' paths or URLs. Those on the Hub are downloaded first."""
        return _paths(self.name, self.commit, self.weights)

    def tensors(self) -> dict[str, ModelTensor]:
        """Returns each tensor of `architecture.tensor_shapes()`, ready to be read in parts."""
        if self.levanter:
            return self.levanter.tensors(self.architecture)
        model = self.stored_model()
        return model.arrangement.from_files(model.text)

    def stored_model(self) -> stored.StoredModel:
        """Returns the tensors as the safetensors files name and arrange them."""
        with _readable(self.name):
            files: Sequence[File]
            if self.streams:
                files = streaming.open_files(self.name, self.commit, self.weights)
            else:
                files = list(map(StorageFile, self.weight_files()))
            thorough = not self.streams
            return stored.read_model(self.name, self.architecture, files, thorough=thorough)


@dataclass(frozen=True)
class _Repository:
    """The files of a Hugging Face model: a snapshot on the Hub, or a folder."""

    name: str
    file_names: Sequence[str]
    snapshot: hub.Snapshot | None = None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        paths = _paths(self.name, self.commit, names)
        return {name: self._read(name, path) for name, path in zip(names, paths, strict=True)}

    def read_matching(self, patterns: Sequence[str]) -> dict[str, bytes]:
        def matches(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        return self.read(list(filter(matches, self.file_names)))

    def read_code(self) -> dict[str, bytes]:
        return self.read([name for name in self.file_names if re.fullmatch(r"[^/]*\.py", name)])

    def parse(self, name: str) -> dict[str, Any]:
        remedy = "Correct the file, or copy the model again."
        try:
            content = json.loads(self.read([name])[name])
        except ValueError as error:
            raise InputError(f"{name} of {self.name} is not valid JSON: {error}.", remedy) from None
        if not isinstance(content, dict):
            raise InputError(f"{name} of {self.name} is not a JSON object.", remedy)
        return content

    def count_tokens(self) -> int | None:
        """Returns how many ids the tokenizer has, or None if there is no tokenizer.json."""
        if "tokenizer.json" not in self.file_names:
            return None
        tokenizer = self.parse("tokenizer.json")
        added = [token["id"] + 1 for token in tokenizer.get("added_tokens", ())]
        return max([len(tokenizer.get("model", {}).get("vocab", ())), *added])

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


def resolve(config: ModelConfig, *, streams: bool = False) -> ModelSource:
    """Reads the small files, and checks that the weights are in reach and fit the config."""
    with _readable(config.name):
        if _is_levanter(config):
            return _resolve_levanter(config, streams)
        return _resolve_hugging_face(config, streams)


def read_architecture(config: ModelConfig) -> Architecture:
    """Returns the model's architecture. Of a Hugging Face model it reads only config.json."""
    with _readable(config.name):
        if _is_levanter(config):
            return _resolve_levanter(config, streams=False).architecture
        return Architecture.from_config(_find(config.name, config.revision).parse("config.json"))


def as_json(content: Mapping[str, Any]) -> bytes:
    """Returns the bytes of one of a model's JSON files."""
    return json.dumps(content, indent=2).encode() + b"\n"


def _resolve_hugging_face(config: ModelConfig, streams: bool) -> ModelSource:
    repository = _find(config.name, config.revision)
    errors = []
    try:
        architecture = Architecture.from_config(repository.parse("config.json"))
    except InputError as error:
        errors.append(error)
    try:
        weights = _weight_names(repository)
    except InputError as error:
        errors.append(error)
    raise_all(errors)

    weights_digest = _check_weights(repository, architecture, weights)
    files = repository.read_matching(_SMALL_FILES)
    fingerprint = _fingerprint(weights_digest, files)
    if architecture.files.carried:
        files |= repository.read_matching(_PROCESSOR_FILES)
    if config.trust_remote_code:
        files |= repository.read_code()
    return ModelSource(
        repository.name, repository.commit, files, architecture, fingerprint, weights, streams
    )


def _is_levanter(config: ModelConfig) -> bool:
    if levanter.is_checkpoint(config.name):
        return True
    if config.base is not None:
        raise InputError(
            f"model.base is set, but there is no Levanter checkpoint at {config.name}.",
            "Set model.name to a checkpoint's folder, which holds metadata.json. "
            "For any other model, remove model.base.",
        )
    return False


def _resolve_levanter(config: ModelConfig, streams: bool) -> ModelSource:
    checkpoint = levanter.find(config.name)
    base = _find_base(config, checkpoint)
    given = base.parse("config.json")
    config_json = checkpoint.fit_config(base.name, given, base.count_tokens)

    files = base.read_matching(_SMALL_FILES)
    if config_json != given:
        files["config.json"] = as_json(config_json)
    fingerprint = _fingerprint(checkpoint.digest, files)
    if config.trust_remote_code:
        files |= base.read_code()
    architecture = Architecture.from_config(config_json)
    return ModelSource(
        checkpoint.folder, None, files, architecture, fingerprint, (), streams, checkpoint
    )


def _find_base(config: ModelConfig, checkpoint: LevanterCheckpoint) -> _Repository:
    if config.base is None:
        exported = f"{checkpoint.folder}/{levanter.BASE_FOLDER}"
        is_export = storage.exists(f"{exported}/config.json")
        usual = "the Hugging Face model that has them, by its Hub id or its folder."
        raise InputError(
            f"{checkpoint.folder} is a Levanter checkpoint, which has no config or tokenizer.",
            f"Set model.base to {exported if is_export else usual}",
        )
    try:
        return _find(config.base, config.revision)
    except InputError as error:
        cause = error.cause.replace("model.name", "model.base")
        raise InputError(cause, error.remedy.replace("model.name", "model.base")) from None


def _fingerprint(weights_digest: str, small_files: Mapping[str, bytes]) -> str:
    total = hashlib.sha256(weights_digest.encode())
    for name, content in sorted(small_files.items()):
        total.update(name.encode() + hashlib.sha256(content).digest())
    return total.hexdigest()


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


def _find(name: str, revision: str | None) -> _Repository:
    if not name.strip():
        raise InputError("model.name is empty.", "Set it to a Hub id, folder or bucket URL.")
    if _HUB_ID.fullmatch(name) and not storage.exists(name):
        snapshot = hub.pin(name, revision)
        repository = _Repository(name, snapshot.names, snapshot)
    else:
        repository = _find_folder(name, revision)
    if "config.json" in repository.file_names:
        return repository
    if "adapter_config.json" in repository.file_names:
        raise InputError(
            f"{repository.name} holds an adapter, not a whole model.",
            "Merge it into its base model first.",
        )
    raise InputError(
        f"{repository.name} has no config.json, so it is not a Hugging Face model.",
        "Set model.name to the folder that holds config.json. "
        "`slicerl export` makes one from a run.",
    )


def _find_folder(name: str, revision: str | None) -> _Repository:
    folder = storage.absolute(name)
    names = storage.names(folder)
    if not names and not storage.exists(folder):
        raise InputError(
            f"The model folder {folder} does not exist.",
            "Set model.name to a Hub id, folder or URL.",
        )
    if revision is not None:
        raise InputError(
            f"model.revision is set, but {folder} is a folder, which has no revisions.",
            "Remove it.",
        )
    if _TEMPLATES in names:
        names += [f"{_TEMPLATES}/{file}" for file in storage.names(f"{folder}/{_TEMPLATES}")]
    return _Repository(folder, names)


def _weight_names(repository: _Repository) -> tuple[str, ...]:
    """Returns the files that transformers would load, once it is certain that they can be read."""
    model = repository.name
    snapshot = repository.snapshot
    weights: tuple[str, ...] = (_WEIGHTS,)
    if _WEIGHTS not in repository.file_names and _INDEX in repository.file_names:
        index = repository.parse(_INDEX).get("weight_map")
        if not isinstance(index, dict) or not index:
            raise InputError(f"{_INDEX} of {model} has no weight_map.", "Copy the model again.")
        weights = tuple(sorted({str(name) for name in index.values()}))

    missing = [name for name in weights if name not in repository.file_names]
    if not missing:
        if snapshot and snapshot.online:
            # Even a cached file is asked for, since the hosts of a slice start with empty caches.
            hub.find(model, snapshot.commit, weights[0])
        return weights
    if snapshot and not snapshot.online:
        raise InputError(
            f"The weights of {model} are not in the Hugging Face cache, "
            "and the Hub is offline or out of reach.",
            f"Go online and run `hf download {model}`, "
            "or set model.name to a folder that holds the model.",
        )
    has_pickles = any(name.endswith((".bin", ".pt", ".pth")) for name in repository.file_names)
    if weights == (_WEIGHTS,) and has_pickles:
        raise InputError(
            f"{model} has its weights only as pickles (.bin), "
            "which can run code when they are read.",
            "Convert them to safetensors: "
            "load the model in transformers and call save_pretrained(folder).",
        )
    raise InputError(
        f"{model} lacks the weight file {missing[0]}.", "Copy the whole model, or use another."
    )


def _check_weights(
    repository: _Repository, architecture: Architecture, weights: Sequence[str]
) -> str:
    """Checks the headers if they are in reach, and returns what identifies the weights' values."""
    model = repository.name
    snapshot = repository.snapshot
    if snapshot and not all(hub.cached(model, snapshot.commit, name) for name in weights):
        if (shapes := hub.remote_shapes(snapshot, weights)) is not None:
            stored.check_shapes(model, architecture, shapes)
        return snapshot.commit
    files = list(map(StorageFile, _paths(model, repository.commit, weights)))
    found = stored.read_model(model, architecture, files, thorough=False)
    return repository.commit or stored.digest(found.text | found.carried)
