"""Translates between the tensors in a model's files and slicerl's own, in both directions.

They differ in the spelling of names, and in how a layer's experts are held. Slicerl has one tensor
for each projection, with the experts on its first axis and then the outputs.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from slicerl.model.architecture import Architecture
from slicerl.model.spec import ExpertFormat, ExpertsSpec, Shapes, Spelling, spelt
from slicerl.types import Box
from slicerl.weights.tensor_file import LazyTensor, ModelTensor

type Find = Callable[[str], ModelTensor]
"""Returns one of the files' tensors by its name."""
type Read = Callable[[str], np.ndarray]
"""Returns the values of one of slicerl's tensors by its name."""

_EXPERTS = ".experts."
_MXFP4_BLOCK = 32
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], -1)
"""For each value of a byte, the two numbers that it holds. The low half comes first."""
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Arrangement:
    """How one model's files name and arrange its tensors."""

    architecture: Architecture
    spelling: Spelling
    experts: "_ExpertCodec"

    @staticmethod
    def of(architecture: Architecture, stored_names: Collection[str]) -> "Arrangement":
        """Returns the arrangement that explains most of these names, or else the published one."""
        files = architecture.files
        candidates = []
        for spelling, name in itertools.product(files.spellings, files.expert_formats):
            candidates.append(Arrangement(architecture, spelling, _CODECS[name]))
        return max(candidates, key=lambda each: len(each.shapes.keys() & stored_names))

    def unquantised(self) -> "Arrangement":
        """Returns the arrangement of an export, since trained weights are not quantised again."""
        if self.experts is not _CODECS["mxfp4"]:
            return self
        return Arrangement(self.architecture, self.spelling, _CODECS["interleaved"])

    def spelt(self, name: str) -> str:
        """Returns the files' spelling of one of slicerl's names."""
        return spelt(name, self.spelling)

    @functools.cached_property
    def shapes(self) -> Shapes:
        """The shapes of the text model's tensors, by their names in the files."""
        return {self.spelt(name): shape for name, shape in self._unspelt_shapes.items()}

    def from_files(self, stored: Mapping[str, ModelTensor]) -> dict[str, ModelTensor]:
        """Returns the tensors of `Architecture.tensor_shapes`. Nothing is read yet."""

        def find(layer: str, name: str) -> ModelTensor:
            return stored[self.spelt(layer + _EXPERTS + name)]

        tensors: dict[str, ModelTensor] = {}
        for name, shape in self.architecture.tensor_shapes().items():
            layer, _, inner = name.partition(_EXPERTS)
            if not inner:
                tensors[name] = stored[self.spelt(name)]
                continue
            in_layer = functools.partial(find, layer)
            read = functools.partial(self.experts.read_box, inner, in_layer)
            tensors[name] = LazyTensor(self.experts.dtype(inner, in_layer), shape, read)
        return tensors

    def to_files(self, read: Read) -> dict[str, Callable[[], np.ndarray]]:
        """Returns, for each tensor of `shapes`, a function that makes it out of slicerl's."""
        read = functools.lru_cache(maxsize=1)(read)  # Separate experts come one after another.

        def make(name: str) -> np.ndarray:
            layer, _, inner = name.partition(_EXPERTS)
            if not inner:
                return read(name)
            return self.experts.written(inner, lambda own: read(layer + _EXPERTS + own))

        return {self.spelt(name): functools.partial(make, name) for name in self._unspelt_shapes}

    @functools.cached_property
    def _unspelt_shapes(self) -> Shapes:
        architecture = self.architecture
        ours = architecture.tensor_shapes()
        shapes = {name: shape for name, shape in ours.items() if _EXPERTS not in name}
        for number, layer in enumerate(architecture.layers):
            if isinstance(layer.mlp, ExpertsSpec):
                prefix = f"model.layers.{number}.{layer.names.of('mlp.experts')}."
                stored = self.experts.shapes(layer.mlp.routed(architecture.hidden))
                shapes |= {prefix + name: shape for name, shape in stored.items()}
        return shapes


class _ExpertCodec(abc.ABC):
    """One way in which files hold a layer's experts. A name here is what follows `experts.`."""

    @abc.abstractmethod
    def shapes(self, ours: Shapes) -> Shapes:
        """Returns the shapes of the files' tensors, given those of slicerl's."""

    @abc.abstractmethod
    def dtype(self, name: str, find: Find) -> np.dtype:
        """Returns the type of the values that `read` gives."""

    @abc.abstractmethod
    def read(self, name: str, expert: int, find: Find) -> np.ndarray:
        """Reads one expert of one of slicerl's tensors, and fetches no other expert's bytes."""

    @abc.abstractmethod
    def written(self, stored_name: str, read: Read) -> np.ndarray:
        """Makes one of the files' tensors out of slicerl's."""

    def read_box(self, name: str, find: Find, box: Box) -> np.ndarray:
        """Reads a box of one of slicerl's tensors, an expert at a time."""
        experts, *sides = box
        index = tuple(slice(*side) for side in sides)
        return np.stack([self.read(name, expert, find)[index] for expert in range(*experts)])


class _SeparateCodec(_ExpertCodec):
    """A tensor for each expert and projection."""

    def shapes(self, ours: Shapes) -> Shapes:
        shapes: Shapes = {}
        for name, (count, *shape) in ours.items():
            shapes |= {f"{expert}.{name}": tuple(shape) for expert in range(count)}
        return shapes

    def dtype(self, name: str, find: Find) -> np.dtype:
        return find(f"0.{name}").dtype

    def read(self, name: str, expert: int, find: Find) -> np.ndarray:
        return find(f"{expert}.{name}")[(slice(None),)]

    def written(self, stored_name: str, read: Read) -> np.ndarray:
        expert, _, name = stored_name.partition(".")
        return read(name)[int(expert)]


class _FusedCodec(_ExpertCodec):
    """All experts in one tensor, and in each the rows of the gate and then those of `up_proj`."""

    def shapes(self, ours: Shapes) -> Shapes:
        shapes = {}
        for name, (count, outputs, *inputs) in ours.items():
            halves = 1 if _half(name) is None else 2
            shapes[_fused_name(name)] = (count, halves * outputs, *inputs)
        return shapes

    def dtype(self, name: str, find: Find) -> np.dtype:
        return find(_fused_name(name)).dtype

    def read(self, name: str, expert: int, find: Find) -> np.ndarray:
        stored = find(_fused_name(name))
        half = _half(name)
        if half is None:
            return _read_expert(stored, expert)
        _, outputs, inputs = stored.shape
        size = outputs // 2 * inputs
        start = (2 * expert + half) * size
        return stored.values(start, start + size).reshape(-1, inputs)

    def written(self, stored_name: str, read: Read) -> np.ndarray:
        return np.concatenate([read(name) for name in _parts(stored_name)], 1)


class _InterleavedCodec(_FusedCodec):
    """Fused with the inputs first, and the outputs of the gate and of `up_proj` in turns."""

    def shapes(self, ours: Shapes) -> Shapes:
        fused = super().shapes(ours)
        return {name: (count, *reversed(shape)) for name, (count, *shape) in fused.items()}

    def read(self, name: str, expert: int, find: Find) -> np.ndarray:
        both = self._outputs_first(_fused_name(name), expert, find)
        return both if _half(name) is None else both[_half(name) :: 2]

    def written(self, stored_name: str, read: Read) -> np.ndarray:
        parts = [np.moveaxis(read(name), 1, -1) for name in _parts(stored_name)]
        return np.stack(parts, -1).reshape(*parts[0].shape[:-1], -1)

    def _outputs_first(self, stored_name: str, expert: int, find: Find) -> np.ndarray:
        return _read_expert(find(stored_name), expert).T


class _Mxfp4Codec(_InterleavedCodec):
    """Weights of four bits, with a power of two for each 32 inputs. bfloat16 holds them exactly."""

    def shapes(self, ours: Shapes) -> Shapes:
        shapes = {}
        for name, shape in super().shapes(ours).items():
            if name.endswith("_bias"):
                shapes[name] = shape
                continue
            count, inputs, outputs = shape
            shapes[f"{name}_scales"] = (count, outputs, -(-inputs // _MXFP4_BLOCK))
            shapes[f"{name}_blocks"] = (*shapes[f"{name}_scales"], _MXFP4_BLOCK // 2)
        return shapes

    def dtype(self, name: str, find: Find) -> np.dtype:
        return super().dtype(name, find) if name.endswith(".bias") else np.dtype(ml_dtypes.bfloat16)

    def _outputs_first(self, stored_name: str, expert: int, find: Find) -> np.ndarray:
        if stored_name.endswith("_bias"):
            return super()._outputs_first(stored_name, expert, find)
        blocks = _read_expert(find(f"{stored_name}_blocks"), expert)
        exponents = _read_expert(find(f"{stored_name}_scales"), expert).astype(np.int32)
        values = _FP4_PAIRS.take(blocks, axis=0)
        values *= np.ldexp(np.float32(1), exponents - _EXPONENT_BIAS)[..., None, None]
        return values.reshape(len(blocks), -1).astype(ml_dtypes.bfloat16)


_CODECS: dict[ExpertFormat, _ExpertCodec] = {
    "separate": _SeparateCodec(),
    "fused": _FusedCodec(),
    "interleaved": _InterleavedCodec(),
    "mxfp4": _Mxfp4Codec(),
}


def is_packed(stored_name: str) -> bool:
    """Whether a tensor that fits the architecture is one of MXFP4's, and so holds bytes."""
    return stored_name.endswith(("_blocks", "_scales"))


def _half(name: str) -> int | None:
    """Returns which half of a fused tensor a projection is, or None for `down_proj`."""
    return {"gate_proj": 0, "up_proj": 1}.get(name.partition(".")[0])


def _fused_name(name: str) -> str:
    stem = "down_proj" if _half(name) is None else "gate_up_proj"
    return f"{stem}_bias" if name.endswith(".bias") else stem


def _parts(stored_name: str) -> list[str]:
    """Returns the names of the tensors that a fused one is made of."""
    stems = ["down_proj"] if stored_name.startswith("down_proj") else ["gate_proj", "up_proj"]
    kind = "bias" if stored_name.endswith("_bias") else "weight"
    return [f"{stem}.{kind}" for stem in stems]


def _read_expert(stored: ModelTensor, expert: int) -> np.ndarray:
    return stored[(slice(expert, expert + 1),)][0]
