"""Finds the model that the settings name, and checks it. No weights are loaded.

A model is a Hugging Face one, on the Hub, in a folder or in a bucket. Or it has such a model as its
base: a PEFT adapter is merged into its base's weights as they are read, and a Levanter checkpoint
takes only the config and tokenizer from its base.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from slicerl import storage
from slicerl.config import ModelConfig, parsing
from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import Architecture
from slicerl.model.exported_config import with_head
from slicerl.weights import hub, levanter, peft, peft_config, stored, streaming
from slicerl.weights.levanter import LevanterCheckpoint
from slicerl.weights.peft_config import AdapterConfig
from slicerl.weights.tensor_file import File, ModelTensor, StorageFile, StoredTensor, read_header

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FOLDER_OR_BUCKET = re.compile(r"((gs|s3)://)?[^:]+")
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
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    f"{_TEMPLATES}/*.jinja",
)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt"}
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)

log = logging.getLogger(__name__)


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
            files = self._open_weights()
            return stored.read_model(self.name, self.architecture, files, thorough=not self.streams)

    def _open_weights(self) -> Sequence[File]:
        if self.streams:
            return streaming.open_files(self.name, self.commit, self.weights)
        return list(map(StorageFile, self.weight_files()))


@dataclass(frozen=True, kw_only=True)
class AdaptedSource(ModelSource):
    """A PEFT adapter on its `base`. The `architecture` and `files` are the merged model's."""

    base: ModelSource
    config: AdapterConfig

    def tensors(self) -> dict[str, ModelTensor]:
        with _readable(self.name):
            (header,) = map(read_header, self._open_weights())
        adapter = peft.Adapter.read(self.name, self.config, header, self.base.architecture)
        return adapter.merged(self.base.tensors())

    def stored_model(self) -> stored.StoredModel:
        """Returns the base's files, whose arrangement an export follows."""
        return self.base.stored_model()


@dataclass(frozen=True)
class _Repository:
    """The files of a Hugging Face model: a snapshot on the Hub, or a folder."""

    name: str
    file_names: Sequence[str]
    snapshot: hub.RepoSnapshot | None = None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    @property
    def is_adapter(self) -> bool:
        """Whether it is a PEFT adapter. A merged model may still have the adapter's files."""
        names = set(self.file_names)
        is_whole = "config.json" in names and bool(names & {_WEIGHTS, _INDEX})
        return peft_config.FILE in names and not is_whole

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


def resolve(
    config: ModelConfig, *, streams: bool = False, base_commit: str | None = None
) -> ModelSource:
    """Reads the small files, and checks that the weights are in reach and fit the config.

    `base_commit` pins the base of an adapter.
    """
    with _readable(config.name):
        if levanter.is_checkpoint(config.name):
            return _resolve_levanter(config, streams)
        repository = _find_named(config)
        if repository.is_adapter:
            return _resolve_adapter(_FoundAdapter(repository, config, base_commit), config, streams)
        return _resolve_hugging_face(repository, config, streams)


def resolve_classifier(config: ModelConfig, *, streams: bool = False) -> ModelSource:
    """Does what `resolve` does for a reward model, which must be a whole Hugging Face model."""
    with _readable(config.name):
        repository = _find(config.name, config.revision)
        if repository.is_adapter:
            cause = f"{repository.name} holds an adapter, not a whole model."
            raise InputError(cause, "Merge it into its base model first.")
        return _resolve_hugging_face(repository, config, streams, Architecture.of_classifier)


def read_architecture(config: ModelConfig) -> Architecture:
    """Returns the model's architecture. Of a Hugging Face model it reads only config.json."""
    with _readable(config.name):
        if levanter.is_checkpoint(config.name):
            return _resolve_levanter(config, streams=False).architecture
        repository = _find_named(config)
        if repository.is_adapter:
            return Architecture.from_config(_FoundAdapter(repository, config).config_json)
        return Architecture.from_config(repository.parse("config.json"))


def takes_base(name: str) -> bool:
    """Whether `name` is a folder or URL to which `model.base` applies."""
    return levanter.is_checkpoint(name) or _Repository(name, storage.names(name)).is_adapter


def as_json(content: Mapping[str, Any]) -> bytes:
    """Returns the bytes of one of a model's JSON files."""
    return json.dumps(content, indent=2).encode() + b"\n"


def _resolve_hugging_face(
    repository: _Repository,
    config: ModelConfig,
    streams: bool,
    describe: Callable[[dict[str, Any]], Architecture] = Architecture.from_config,
) -> ModelSource:
    if peft_config.FILE in repository.file_names:
        log.warning(
            "%s holds a whole model, so the adapter beside it is not read.", repository.name
        )
    errors = []
    try:
        architecture = describe(repository.parse("config.json"))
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


def _find_named(config: ModelConfig) -> _Repository:
    repository = _find(config.name, config.revision)
    if config.base is not None and not repository.is_adapter:
        raise InputError(
            f"model.base is set, but there is no Levanter checkpoint at {config.name}, "
            "and no adapter.",
            "Set model.name to a checkpoint's folder, which holds metadata.json, or to an "
            "adapter's. For a whole model, remove model.base.",
        )
    return repository


class _FoundAdapter:
    """An adapter whose config and header fit its base's config.json."""

    def __init__(
        self, repository: _Repository, settings: ModelConfig, base_commit: str | None = None
    ) -> None:
        self.repository = repository
        name = repository.name
        self.config = AdapterConfig.parse(name, repository.parse(peft_config.FILE))
        self.header = self._read_header()
        self.base = self._find_base(settings, base_commit)
        self.config_json = self.base.parse("config.json")
        """The merged model's."""
        base = Architecture.from_config(self.config_json)
        self.adapter = adapter = peft.Adapter.read(name, self.config, self.header, base)
        if (adapter.is_tied, adapter.vocab_size) != (base.tied, base.vocab_size):
            self.config_json = with_head(
                self.config_json, tied=adapter.is_tied, vocab_size=adapter.vocab_size
            )

    def _read_header(self) -> dict[str, StoredTensor]:
        repository = self.repository
        if peft.WEIGHTS in repository.file_names:
            (path,) = _paths(repository.name, repository.commit, [peft.WEIGHTS])
            return read_header(StorageFile(path))
        if "adapter_model.bin" in repository.file_names:
            raise InputError(
                f"{repository.name} has its weights only as a pickle (.bin), "
                "which can run code when it is read.",
                "Convert it to safetensors: load it in PEFT and call save_pretrained(folder).",
            )
        raise InputError(f"{repository.name} lacks {peft.WEIGHTS}.", "Copy the whole adapter.")

    def _find_base(self, settings: ModelConfig, commit: str | None) -> _Repository:
        adapter = self.repository
        # A folder has no revisions, so model.revision is then that of its base.
        revision = commit or (None if adapter.commit else settings.revision)
        if settings.base is not None:
            return _find_base(settings.base, revision)
        named = self.config.base_model_name_or_path
        remedy = f"Set model.base to {_where_base_is(adapter.name, 'it was trained on')}"
        if not named:
            raise InputError(f"The adapter {adapter.name} does not name its base model.", remedy)
        stated = f"The adapter {adapter.name} has the base_model_name_or_path {named:.200}"
        if not _FOLDER_OR_BUCKET.fullmatch(named):
            raise InputError(f"{stated}, an address that is not read on an adapter's word.", remedy)
        try:
            return _find_base(named, revision or self.config.revision)
        except hub.OutageError:
            raise
        except InputError as error:
            raise InputError(f"{stated}. {error.cause}", remedy) from None


def _resolve_adapter(found: _FoundAdapter, config: ModelConfig, streams: bool) -> AdaptedSource:
    repository = found.repository
    base = _resolve_hugging_face(found.base, config, streams)
    if skipped := found.adapter.skipped:
        log.warning(
            "The adapter %s also changes parts that slicerl does not run. Exports will lack %s.",
            repository.name,
            stored.first_few(skipped),
        )
    files = _with_tokenizer(base.files, repository.read_matching(_SMALL_FILES))
    if found.config_json != json.loads(base.files["config.json"]):
        files["config.json"] = as_json(found.config_json)
    digest = base.fingerprint + found.config.identity
    digest += stored.digest(dict(sorted(found.header.items())))
    small_files = {name: data for name, data in files.items() if not name.endswith(".py")}
    return AdaptedSource(
        repository.name,
        repository.commit,
        files,
        Architecture.from_config(found.config_json),
        _fingerprint(digest, small_files),
        (peft.WEIGHTS,),
        streams,
        base=base,
        config=found.config,
    )


def _with_tokenizer(base: dict[str, bytes], own: dict[str, bytes]) -> dict[str, bytes]:
    """Returns a base's files, with those of the tokenizer that an adapter was saved with."""
    own.pop("config.json", None)
    if own.keys() & _VOCABULARIES:  # Two tokenizers' files must not mix.
        kept = ("config.json", "generation_config.json", "*.py", *_PROCESSOR_FILES)
        base = {name: base[name] for name in base if any(fnmatchcase(name, one) for one in kept)}
    return base | own


def _resolve_levanter(config: ModelConfig, streams: bool) -> ModelSource:
    checkpoint = levanter.find(config.name)
    if config.base is None:
        raise InputError(
            f"{checkpoint.folder} is a Levanter checkpoint, which has no config or tokenizer.",
            f"Set model.base to {_where_base_is(checkpoint.folder, 'has them')}",
        )
    base = _find_base(config.base, config.revision)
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


def _where_base_is(folder: str, which: str) -> str:
    """Ends a remedy. An export whose base no library could find has that base beside it."""
    exported = f"{folder}/{levanter.BASE_FOLDER}"
    if storage.exists(f"{exported}/config.json"):
        return exported
    return f"the Hugging Face model that {which}, by its Hub id or its folder."


def _find_base(name: str, revision: str | None) -> _Repository:
    try:
        base = _find(name, revision)
    except InputError as error:
        cause = error.cause.replace("model.name", "model.base")
        raise type(error)(cause, error.remedy.replace("model.name", "model.base")) from None
    if base.is_adapter:
        cause = f"The base {base.name} holds an adapter, not a whole model."
        raise InputError(cause, "Set model.base to a whole model.")
    return base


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
    if set(hub.CONFIGS) & set(repository.file_names):
        return repository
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
    if revision is not None and not _Repository(folder, names).is_adapter:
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
