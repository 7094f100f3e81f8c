"""Checks the tensors in a model's files against its architecture, and identifies their values."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import EMBEDDING, HEAD, Architecture
from slicerl.model.spec import Shapes
from slicerl.weights import fp8
from slicerl.weights.arrangement import Arrangement, is_packed
from slicerl.weights.tensor_file import File, ModelTensor, StoredTensor, read_header

_SAMPLED_VALUES = 2**14
_COMPARED_AT_A_TIME = 2**24
_THREADS = 16
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REMEDY = "Make sure that config.json and the weights come from the same model."


@dataclass(frozen=True)
class StoredModel:
    """The tensors in a model's files, under the names that the files give them."""

    arrangement: Arrangement
    text: dict[str, ModelTensor]
    """The tensors of the text model. Here and in `carried`, any in FP8 are widened."""
    carried: dict[str, ModelTensor]
    """The others, such as a vision tower's. They are never loaded, and an export copies them."""


def check_shapes(model: str, architecture: Architecture, shapes: Shapes) -> Arrangement:
    """Returns how the files arrange these tensors. Raises InputError if they do not fit."""
    arrangement = Arrangement.of(architecture, shapes)
    expected = dict(arrangement.shapes)
    if architecture.fp8_block:
        expected |= fp8.scale_shapes(shapes, architecture.fp8_block)
    found = {}
    for name, shape in shapes.items():
        # Old checkpoints saved the rotary frequencies, which follow from the config.
        is_unread = name.endswith("rotary_emb.inv_freq") or _is_carried(name, architecture)
        if name in expected or not is_unread:
            found[name] = tuple(shape)
    head, embedding = map(arrangement.spelt, (HEAD, EMBEDDING))
    if architecture.tied and head in found:
        expected[head] = expected[embedding]
        found.setdefault(embedding, found[head])
    raise_all(_misfits(model, expected, found, head))
    return arrangement


def read_model(
    model: str, architecture: Architecture, files: Sequence[File], *, thorough: bool
) -> StoredModel:
    """Reads the files' headers, and checks them against the architecture.

    A tied head that is stored twice is compared in full if `thorough`, and else by a sample.
    """
    stored: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for header in pool.map(read_header, files):
            if repeated := sorted(header.keys() & stored.keys()):
                cause = f"{model} holds {first_few(repeated)} in more than one file."
                raise InputError(cause, "Save the model again.")
            stored |= header
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    arrangement = check_shapes(model, architecture, shapes)
    block = architecture.fp8_block
    tensors: dict[str, ModelTensor] = fp8.widened(stored, block) if block else dict(stored)
    head_name, embedding_name = map(arrangement.spelt, (HEAD, EMBEDDING))
    if architecture.tied and head_name in tensors:
        head = tensors[head_name]
        embedding = tensors.setdefault(embedding_name, head)  # Some writers keep only the head.
        if embedding is not head and not _equal(embedding, head, thorough):
            raise InputError(
                f"The config.json of {model} ties the head to the embedding, "
                f"but {head_name} differs from {embedding_name}.",
                "Set tie_word_embeddings to false in config.json to keep both.",
            )
    text = {name: tensors[name] for name in arrangement.shapes}
    _check_floats(model, text)
    carried = {name: tensors[name] for name in sorted(tensors) if _is_carried(name, architecture)}
    return StoredModel(arrangement, text, carried)


def digest(tensors: Mapping[str, ModelTensor]) -> str:
    """Hashes a sample of every tensor. It does not depend on where or in which files they lie."""
    total = hashlib.sha256()
    with ThreadPoolExecutor(_THREADS) as pool:
        samples = pool.map(_sample, tensors.values())
        for (name, tensor), sample in zip(tensors.items(), samples, strict=True):
            total.update(f"{name} {tensor.dtype.name} {tensor.shape}".encode())
            total.update(sample.tobytes())
    return total.hexdigest()


def first_few(items: Sequence[str]) -> str:
    """Lists the first three items for a message, and counts the rest."""
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _is_carried(name: str, architecture: Architecture) -> bool:
    return name.startswith(architecture.files.carried)


def _misfits(model: str, expected: Shapes, found: Shapes, head: str) -> Iterator[InputError]:
    missing = [name for name in expected if name not in found]
    if missing == [head]:
        yield InputError(
            f"{model} has no {head}, but its config.json does not tie the head to the embedding.",
            "If the model is tied, set tie_word_embeddings to true in config.json.",
        )
    elif missing:
        yield InputError(f"The weights of {model} lack {first_few(missing)}.", _REMEDY)

    extra = [name for name in found if name not in expected]
    if extra:
        cause = f"{model} has tensors that its config.json has no place for: {first_few(extra)}."
        yield InputError(cause, _REMEDY)

    wrong = []
    for name, shape in expected.items():
        if name in found and found[name] != shape:
            wrong.append(f"{name} is {found[name]} and not {shape}")
    if wrong:
        cause = f"{model} has shapes other than its config.json gives: {first_few(wrong)}."
        yield InputError(cause, _REMEDY)


def _check_floats(model: str, tensors: Mapping[str, ModelTensor]) -> None:
    quantised = []
    for name, tensor in tensors.items():
        if tensor.dtype.name not in (("uint8",) if is_packed(name) else _FLOATS):
            quantised.append(f"{name} ({tensor.dtype})")
    if quantised:
        cause = f"{model} has quantised tensors: {first_few(quantised)}."
        raise InputError(cause, "Use the model they were quantised from.")


def _sample(tensor: ModelTensor) -> np.ndarray:
    """Reads values from the middle, as an embedding's first and last rows are often untrained."""
    start = max(math.prod(tensor.shape) - _SAMPLED_VALUES, 0) // 2
    return tensor.values(start, start + _SAMPLED_VALUES)


def _equal(first: ModelTensor, second: ModelTensor, thorough: bool) -> bool:
    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return np.array_equal(one.astype(np.float32), other.astype(np.float32), equal_nan=True)

    if not thorough:
        return same(_sample(first), _sample(second))
    for start in range(0, math.prod(first.shape), _COMPARED_AT_A_TIME):
        stop = start + _COMPARED_AT_A_TIME
        if not same(first.values(start, stop), second.values(start, stop)):
            return False
    return True
