"""Levanter's checkpoints: finding one, checking it against a config.json, reading and writing it.

The model in one is of Levanter's own class, or is the `Decoder` that `load_model` returns.

Finding and checking read only small JSON files. Levanter, and with it JAX, is imported when an
array is opened or written.

Levanter's serialization module opens the arrays, and they are then read box by box like any other
model's tensors. Its `load_checkpoint` would put each whole stack of layers on the chips first, for
which a sampler has no room.
"""

import functools
import hashlib
import ipaddress
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil

from slicerl import storage
from slicerl.concurrency import in_background
from slicerl.errors import DamageError, InputError, raise_all
from slicerl.model.architecture import Architecture
from slicerl.model.exported_config import with_vocabulary
from slicerl.model.fields import ConfigJson
from slicerl.model.spec import Shapes
from slicerl.types import Box
from slicerl.weights.levanter_layout import (
    DECODER_EMBEDDING,
    HEAD_PATH,
    LEVANTER_EMBEDDING,
    ArrayLayout,
    Factors,
    array_layouts,
    check_same_maths,
    decoder_layouts,
)
from slicerl.weights.stored import first_few
from slicerl.weights.tensor_file import LazyTensor, ModelTensor

SUBPATH = "model"
"""Where a trainer's state holds the model."""
BASE_FOLDER = "base"
"""Where an export keeps the config and tokenizer, inside its checkpoint."""

_COMMIT_MARKER = "metadata.json"
_ARRAY_LIST = "manifest.json"
_DATABASE = "manifest.ocdbt"
_STEP_FOLDER = re.compile(r"step-(\d+)")
_EMBEDDING_PATHS = (LEVANTER_EMBEDDING, DECODER_EMBEDDING)
_PER_LAYER_TABLE = "embed_tokens_per_layer/weight"
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# Levanter rounds the vocabulary up to a multiple of the number of chips that divide it.
_MOST_PADDING_ROWS = 256
_SPARE_CACHE_BYTES = 2**30
_REFUSED = re.compile(r"^(PERMISSION_DENIED|UNAUTHENTICATED)|http_response_code='40[013]'")
_PASSING_STATUSES = ("ABORTED", "DEADLINE_EXCEEDED", "UNAVAILABLE")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LevanterCheckpoint:
    """The model in a finished Levanter checkpoint."""

    folder: str
    prefix: str
    """What the paths of the model's arrays begin with. It is empty for a bare model."""
    shapes: Shapes = field(repr=False)
    """The shapes of the model's arrays, by their paths after the prefix."""
    digest: str
    """Identifies this save. A copy of the folder has the same digest, and no other save has."""

    def fit_config(
        self, base: str, config_json: ConfigJson, count_tokens: Callable[[], int | None]
    ) -> ConfigJson:
        """Returns the base's config.json as it holds for these weights, or raises InputError.

        Levanter sizes the vocabulary by the tokenizer, and pads it. Rows beyond the config's are
        left out. If there are fewer, but enough for all tokens, the config takes their number.
        """
        if not self._holds_decoder:
            check_same_maths(base, config_json)
        vocabulary = Architecture.from_config(config_json).vocab_size
        rows = self._vocabulary_rows
        if rows < vocabulary and rows >= (count_tokens() or vocabulary):
            config_json = with_vocabulary(config_json, rows)
        raise_all(self._misfits(base, Architecture.from_config(config_json)))
        if rows > vocabulary:
            message = "%s has %d rows of padding beyond the %d of %s. They are left out."
            log.info(message, self.folder, rows - vocabulary, vocabulary, base)
        return config_json

    def tensors(self, architecture: Architecture) -> dict[str, ModelTensor]:
        """Opens the arrays, and returns them as the tensors of `architecture.tensor_shapes()`."""
        layouts = self._layouts(architecture)
        # A chunk is fetched whole, and holds a part of every layer. So while one array's layers
        # are read, its chunks must stay in memory. Its last reads overlap the next array's first.
        largest = 4 * max(math.prod(layout.shape) for layout in layouts.values())
        cache_bytes = min(2 * largest + _SPARE_CACHE_BYTES, psutil.virtual_memory().available // 2)
        stores = _open_arrays(self.folder, [self.prefix + path for path in layouts], cache_bytes)

        tensors: dict[str, ModelTensor] = {}
        for layout, store in zip(layouts.values(), stores, strict=True):
            for layer, name in enumerate(layout.tensor_names):
                tensors[name] = self._lazy_tensor(store, layout, layer)
        return tensors

    @property
    def _holds_decoder(self) -> bool:
        return DECODER_EMBEDDING in self.shapes

    @property
    def _vocabulary_rows(self) -> int:
        return self.shapes[DECODER_EMBEDDING if self._holds_decoder else LEVANTER_EMBEDDING][0]

    def _layouts(self, architecture: Architecture) -> dict[str, ArrayLayout]:
        if self._holds_decoder:
            scan_layers = any("/stacked/" in path for path in self.shapes)
            return decoder_layouts(architecture, scan_layers=scan_layers)
        scan_layers = not any("/blocks/" in path for path in self.shapes)
        return array_layouts(architecture, scan_layers=scan_layers)

    def _misfits(self, base: str, architecture: Architecture) -> Iterator[InputError]:
        remedy = "Set model.base to the model whose config the checkpoint was trained with."
        expected = {path: layout.shape for path, layout in self._layouts(architecture).items()}
        if 0 < self._vocabulary_rows - architecture.vocab_size < _MOST_PADDING_ROWS:
            for path in expected.keys() & {*_EMBEDDING_PATHS, HEAD_PATH, _PER_LAYER_TABLE}:
                expected[path] = (self._vocabulary_rows, expected[path][1])

        if missing := [path for path in expected if path not in self.shapes]:
            cause = f"{self.folder} lacks arrays that {base} needs: {first_few(missing)}."
            yield InputError(cause, remedy)
        if extra := [path for path in self.shapes if path not in expected]:
            cause = f"{self.folder} has arrays that {base} has no place for: {first_few(extra)}."
            yield InputError(cause, remedy)
        wrong = [
            f"{path} is {self.shapes[path]} and not {shape}"
            for path, shape in expected.items()
            if self.shapes.get(path, shape) != shape
        ]
        if wrong:
            cause = f"{self.folder} has other shapes than {base} gives: {first_few(wrong)}."
            yield InputError(cause, remedy)

    def _lazy_tensor(self, store: Any, layout: ArrayLayout, layer: int) -> LazyTensor:
        if store.dtype.name not in _FLOATS:
            cause = f"{self.folder} holds {layout.tensor_names[layer]} as {store.dtype.name}."
            raise InputError(cause, "Use a checkpoint that is not quantised.")
        if layout.is_stacked:
            store = store[layer]
        if layout.is_transposed:
            store = store.transpose([0, 2, 1])
        chunk_columns = None
        if len(layout.factors) > 1:
            axis = len(layout.factors[0])
            chunk_columns = math.ceil(store.shape[axis] / store.chunk_layout.read_chunk.shape[axis])
        read = functools.partial(_read_box, self.folder, store, layout.factors)
        return LazyTensor(store.dtype.numpy_dtype, layout.tensor_shape, read, chunk_columns)


def is_checkpoint(name: str) -> bool:
    """Whether a model's name is a Levanter checkpoint, finished or not, or a folder of them."""
    if not name.strip() or not storage.exists(name):
        return False
    names = set(storage.names(name))
    if _DATABASE in names:
        return True
    if names & {"config.json", "adapter_config.json"}:
        return False
    return bool(names & {_COMMIT_MARKER, _ARRAY_LIST}) or any(map(_STEP_FOLDER.fullmatch, names))


def find(name: str) -> LevanterCheckpoint:
    """Returns the model in the checkpoint, or raises InputError if there is no finished one."""
    folder = storage.absolute(name)
    check_endpoint(folder)
    names = set(storage.names(folder))
    if not names & {_COMMIT_MARKER, _ARRAY_LIST, _DATABASE}:
        raise _no_step_chosen(folder, names)
    if _COMMIT_MARKER not in names:
        raise InputError(
            f"The Levanter checkpoint {folder} is unfinished: it has no {_COMMIT_MARKER}, "
            "which Levanter writes last.",
            "Wait for the save to end, or use an earlier step.",
        )
    if _DATABASE not in names:
        raise InputError(
            f"{folder} has no {_DATABASE}, so it is incomplete or in Levanter's older format.",
            "Copy the whole checkpoint. Load one of the older format in Levanter, and save it.",
        )

    shapes = _listed_shapes(folder) if _ARRAY_LIST in names else _stored_shapes(folder)
    prefix = f"{SUBPATH}/" if any(f"{SUBPATH}/{one}" in shapes for one in _EMBEDDING_PATHS) else ""
    if not any(len(shapes.get(prefix + path, ())) == 2 for path in _EMBEDDING_PATHS):
        raise InputError(
            f"{folder} has no {' or '.join(_EMBEDDING_PATHS)}, at its top or under {SUBPATH}/. "
            f"It holds {first_few(list(shapes)) or 'nothing'}.",
            "Use a checkpoint of a whole language model. Merge any adapters first.",
        )
    # Levanter also saves a module's flags, as arrays with no axis.
    of_model = {
        path.removeprefix(prefix): shape
        for path, shape in shapes.items()
        if path.startswith(prefix) and shape
    }
    # The database's manifest holds the time of the save, and the random names of its files.
    digest = hashlib.sha256(storage.read(f"{folder}/{_DATABASE}")).hexdigest()
    return LevanterCheckpoint(folder, prefix, of_model, digest)


def check_endpoint(folder: str) -> None:
    """Raises InputError if the folder is on an S3 server that Levanter cannot address."""
    if not folder.startswith("s3://"):
        return
    endpoint = urlsplit(os.environ.get("AWS_ENDPOINT_URL", ""))
    try:
        address = ipaddress.ip_address(endpoint.hostname or "")
    except ValueError:
        return
    raise InputError(
        f"Levanter cannot reach {folder}: it puts the bucket's name before the host of "
        f"AWS_ENDPOINT_URL, and that is the IP address {address}.",
        "Give the server by a name under which BUCKET.NAME resolves, or use a local folder.",
    )


def write(
    folder: str,
    architecture: Architecture,
    tensors: Mapping[str, ModelTensor],
    dtype: np.dtype,
    step: int,
) -> None:
    """Saves the tensors as a model at `SUBPATH`, with one stack of layers in memory at a time."""
    from levanter.checkpoint import save_checkpoint
    from levanter.tensorstore_serialization import TensorStoreWriteConfig

    # Levanter names an array by the keys that lead to it, with a slash for each dot.
    model = {
        path.replace("/", "."): _DeferredArray(layout, tensors, dtype)
        for path, layout in array_layouts(architecture, scan_layers=True).items()
    }
    # Its write cache would keep every array alive.
    one_at_a_time = TensorStoreWriteConfig(max_staged_host_bytes=1, cache_pool_bytes=0)
    save = functools.partial(save_checkpoint, is_temporary=False, write_config=one_at_a_time)
    # It starts an event loop, which a notebook's thread has already.
    in_background("slicerl-levanter-save", save, {SUBPATH: model}, step, folder).result()


class _DeferredArray:
    """Stands for an array in `save_checkpoint`, which asks for its values when it writes them."""

    def __init__(
        self, layout: ArrayLayout, tensors: Mapping[str, ModelTensor], dtype: np.dtype
    ) -> None:
        self.shape = layout.shape
        self.size = math.prod(layout.shape)
        self.dtype = dtype
        self._layout = layout
        self._tensors = tensors

    def __array__(self, dtype: None = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        layers = array if self._layout.is_stacked else array[np.newaxis]
        for layer, name in zip(layers, self._layout.tensor_names, strict=True):
            tensor = self._tensors[name][(slice(None),)]
            if self._layout.is_transposed:
                tensor = tensor.swapaxes(-1, -2)
            layer[...] = tensor.reshape(layer.shape)
        return array

    __jax_array__ = __array__  # Equinox takes only what has this for an array.


def _no_step_chosen(folder: str, names: set[str]) -> InputError:
    """The newest is not taken by default, since it would be another at each resume."""
    steps = {int(match[1]): name for name in names if (match := _STEP_FOLDER.fullmatch(name))}
    newest_first = (f"{folder}/{steps[step]}" for step in sorted(steps, reverse=True))
    newest = next((one for one in newest_first if storage.exists(f"{one}/{_COMMIT_MARKER}")), None)
    if newest is None:
        cause = f"None of the Levanter checkpoints in {folder} is finished."
        return InputError(cause, "Wait for a save to end, and set model.name to its folder.")
    return InputError(
        f"{folder} is a folder of Levanter checkpoints, and not one of them.",
        f"Set model.name to one. The newest that is finished is {newest}",
    )


def _listed_shapes(folder: str) -> Shapes:
    url = f"{folder}/{_ARRAY_LIST}"
    try:
        arrays = json.loads(storage.read(url))["arrays"]
        return {array["path"]: tuple(array["shape"]) for array in arrays}
    except (ValueError, LookupError, TypeError) as error:
        cause = f"{url} is damaged, or was not written by Levanter."
        raise DamageError(cause, "Copy the checkpoint again.") from error


def _stored_shapes(folder: str) -> Shapes:
    """Asks the arrays themselves, since older releases of Levanter wrote no list of them."""
    import tensorstore

    def list_keys() -> list[bytes]:
        return tensorstore.KvStore.open(_spec(folder, None)["kvstore"]).result().list().result()

    keys = [key.decode() for key in _fetch(folder, list_keys)]
    paths = [key.removesuffix("/zarr.json") for key in keys if key.endswith("/zarr.json")]
    stores = _open_arrays(folder, paths, cache_bytes=0)
    return {path: store.shape for path, store in zip(paths, stores, strict=True)}


def _spec(folder: str, path: str | None) -> dict[str, Any]:
    """Returns the TensorStore spec by which Levanter opens an array."""
    from levanter.tensorstore_serialization import _create_ocdbt_spec

    return _create_ocdbt_spec(folder, path)


def _open_arrays(folder: str, paths: list[str], cache_bytes: int) -> list[Any]:
    import tensorstore

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})

    def open_all() -> list[Any]:
        opening = [
            tensorstore.open(_spec(folder, path), read=True, context=context, recheck_cached=False)
            for path in paths
        ]
        return [future.result() for future in opening]

    return _fetch(folder, open_all)


def _read_box(folder: str, store: Any, factors: Factors, box: Box) -> np.ndarray:
    """Reads the whole heads that the box touches, folds their axes, and cuts the box out."""
    in_store: list[slice] = []
    folded_shape = []
    in_folded = []
    for (start, stop), (_, *inner) in zip(box, factors, strict=True):
        unit = math.prod(inner)
        first, last = start // unit, math.ceil(stop / unit)
        in_store += [slice(first, last), *[slice(None)] * len(inner)]
        folded_shape.append((last - first) * unit)
        in_folded.append(slice(start - first * unit, stop - first * unit))
    values = _fetch(folder, lambda: store[tuple(in_store)].read().result())
    return values.reshape(folded_shape)[tuple(in_folded)]


def _fetch[T](folder: str, request: Callable[[], T]) -> T:
    """Makes a request of TensorStore, and waits out a bucket's faults as other reads do."""

    def attempt() -> T:
        try:
            return request()
        except ValueError as error:
            # It raises ValueError for every fault: a status, and then details in brackets.
            reason = str(error).partition(" [")[0]
            if _REFUSED.search(str(error)) and not storage.is_local(folder):
                raise PermissionError(reason) from None
            if reason.startswith(_PASSING_STATUSES):
                raise ConnectionError(reason) from None
            raise DamageError(
                f"Cannot read the Levanter checkpoint {folder}: {reason}",
                "Make sure that all its files are there, and that every host may read them.",
            ) from error

    return storage.retry("read", folder, attempt)
