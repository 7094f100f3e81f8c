"""Checks the tensors in a model's files against its architecture, and identifies their values cheaply."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from slicerl import storage
from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import EMBEDDING, HEAD, Architecture
from slicerl.weights.tensor_file import StoredTensor, read_header

_SAMPLE = 1 << 14
_BLOCK = 1 << 24
_THREADS = 16
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REMEDY = "Make sure that config.json and the weights come from the same model."


def check_shapes(
    model: str, architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    expected = architecture.tensor_shapes()
    # Old checkpoints saved the rotary frequencies, which follow from the config.
    found = {
        name: tuple(shape)
        for name, shape in shapes.items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    if architecture.tied and HEAD in found:
        expected[HEAD] = expected[EMBEDDING]
        found.setdefault(EMBEDDING, found[HEAD])

    errors = []
    missing = [name for name in expected if name not in found]
    if missing == [HEAD]:
        cause = (
            f"{model} has no {HEAD}, but its config.json does not tie the head to the embedding."
        )
        errors.append(
            InputError(
                cause, "If the model is tied, set tie_word_embeddings to true in config.json."
            )
        )
    elif missing:
        errors.append(InputError(f"The weights of {model} lack {_some(missing)}.", _REMEDY))
    if extra := [name for name in found if name not in expected]:
        errors.append(
            InputError(
                f"{model} has tensors that its config.json has no place for: {_some(extra)}.",
                _REMEDY,
            )
        )
    if wrong := [
        f"{n} is {found[n]} and not {shape}"
        for n, shape in expected.items()
        if found.get(n, shape) != shape
    ]:
        errors.append(
            InputError(
                f"{model} has shapes other than its config.json gives: {_some(wrong)}.", _REMEDY
            )
        )
    raise_all(errors)


def read_tensors(
    model: str, architecture: Architecture, files: Sequence[str], *, thorough: bool
) -> dict[str, StoredTensor]:
    """Exactly the tensors of `tensor_shapes()`. Unless `thorough`, a duplicate head is compared only by a sample."""
    tensors: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for header in pool.map(read_header, files):
            if repeated := sorted(header.keys() & tensors.keys()):
                raise InputError(
                    f"{model} holds {_some(repeated)} in more than one file.",
                    "Save the model again.",
                )
            tensors |= header
    check_shapes(model, architecture, {name: tensor.shape for name, tensor in tensors.items()})
    if other := [
        f"{name} ({tensor.dtype})"
        for name, tensor in tensors.items()
        if tensor.dtype.name not in _FLOATS
    ]:
        raise InputError(
            f"{model} has quantised tensors: {_some(other)}.",
            "Use the model they were quantised from.",
        )
    if architecture.tied and HEAD in tensors:
        # Some writers keep only the head of a tied pair.
        embedding, head = tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]
        if embedding is not head and not _equal(embedding, head, thorough):
            raise InputError(
                f"The config.json of {model} ties the head to the embedding, but {HEAD} differs from {EMBEDDING}.",
                "Set tie_word_embeddings to false in config.json to keep both.",
            )
    return {name: tensors[name] for name in architecture.tensor_shapes()}


def digest(tensors: Mapping[str, StoredTensor]) -> str:
    """A hash of a sample of every tensor. It does not depend on where the files are or how they are sharded."""
    total = hashlib.sha256()
    with ThreadPoolExecutor(_THREADS) as pool:
        for (name, tensor), sample in zip(
            tensors.items(), pool.map(_sample, tensors.values()), strict=True
        ):
            total.update(
                f"{name} {tensor.dtype.name} {tuple(tensor.shape)}".encode() + sample.tobytes()
            )
    return total.hexdigest()


def _values(tensor: StoredTensor, start: int, count: int) -> np.ndarray:
    stop, width = min(start + count, math.prod(tensor.shape)), tensor.dtype.itemsize
    data = storage.read(tensor.url, tensor.offset + start * width, tensor.offset + stop * width)
    return np.frombuffer(data, tensor.dtype)


def _sample(tensor: StoredTensor) -> np.ndarray:
    """From the middle, since the first and last rows of an embedding are often tokens that are never trained."""
    return _values(tensor, max(math.prod(tensor.shape) - _SAMPLE, 0) // 2, _SAMPLE)


def _equal(first: StoredTensor, second: StoredTensor, thorough: bool) -> bool:
    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return np.array_equal(one.astype(np.float32), other.astype(np.float32), equal_nan=True)

    if not thorough:
        return same(_sample(first), _sample(second))
    starts = range(0, math.prod(first.shape), _BLOCK)
    return all(
        same(_values(first, start, _BLOCK), _values(second, start, _BLOCK)) for start in starts
    )


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
