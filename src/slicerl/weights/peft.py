"""Reads and writes PEFT's LoRA adapters, and merges an adapter into a model's tensors.

PEFT names each factor by its module in transformers' class. Routed experts are no modules there,
but two parameters, `gate_up_proj` and `down_proj`. PEFT wraps their module once for each, and
flattens all experts' factors: `lora_A` is [expert * rank, in], and `lora_B` [out, rank * expert].
Adapters made with transformers 4 have a module for each expert instead.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slicerl.errors import InputError
from slicerl.model.architecture import EMBEDDING, HEAD, Architecture
from slicerl.model.spec import FileSpec, Spelling, spelt
from slicerl.types import Box, Lora
from slicerl.weights.peft_config import FILE, MERGE_IN_PEFT, AdapterConfig
from slicerl.weights.stored import first_few
from slicerl.weights.tensor_file import LazyTensor, ModelTensor, StoredTensor

WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_INNER = ".base_layer"
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(\w+)")
_FLOAT32 = np.dtype(np.float32)
_WHOLE = (slice(None),)
_OTHER_BASE = "Set model.base to the model that the adapter was trained on."


class LowRank(NamedTuple):
    """The change `scale * up @ down` to a matrix, or to each expert's."""

    down: ModelTensor
    up: ModelTensor
    scale: float
    magnitude: ModelTensor | None = None
    """With DoRA, the length of each row after the change."""

    def added_to(self, weight: ModelTensor) -> LazyTensor:
        """Returns the changed weight, in float32. Only the parts that are read are computed."""

        def read(box: Box) -> np.ndarray:
            *experts, rows, wanted = (slice(*side) for side in box)
            columns = wanted if self.magnitude is None else slice(None)
            change = self.up[*experts, rows, :] @ self.down[*experts, :, columns]
            values = weight[*experts, rows, columns].astype(_FLOAT32) + self.scale * change
            if self.magnitude is None:
                return values
            factors = self.magnitude[(rows,)] / np.linalg.norm(values, axis=1)
            return values[:, wanted] * factors[:, None]

        return LazyTensor(_FLOAT32, weight.shape, read, weight.chunk_columns)


def with_changes(
    tensors: Mapping[str, ModelTensor], changes: Mapping[str, LowRank]
) -> dict[str, ModelTensor]:
    """Returns a model's tensors after the changes. A tied head starts from the embedding."""
    weights = {HEAD: tensors[EMBEDDING], **tensors}
    return weights | {name: change.added_to(weights[name]) for name, change in changes.items()}


@dataclass
class Adapter:
    """What a PEFT adapter does to its base's tensors, by slicerl's names for those."""

    base: Architecture
    is_tied: bool = False
    """Whether the head is still the embedding."""
    replaced: dict[str, StoredTensor] = field(default_factory=dict)
    changes: dict[str, LowRank] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """Its tensors outside the text model, such as a vision tower's."""

    @staticmethod
    def read(
        name: str, config: AdapterConfig, stored: Mapping[str, StoredTensor], base: Architecture
    ) -> "Adapter":
        """Places the file's tensors by their names and shapes. Raises InputError if any misfits."""
        return _Reader(name, config, stored, base).adapter

    @property
    def vocab_size(self) -> int:
        """The embedding's rows. An adapter that adds tokens holds the whole embedding."""
        embedding = self.replaced.get(EMBEDDING)
        return embedding.shape[0] if embedding and embedding.shape else self.base.vocab_size

    def merged(self, tensors: Mapping[str, ModelTensor]) -> dict[str, ModelTensor]:
        """Returns the base's tensors with the adapter in them. Nothing is read yet."""
        merged = with_changes({HEAD: tensors[EMBEDDING], **tensors, **self.replaced}, self.changes)
        if self.is_tied:
            del merged[HEAD]
        return merged


class _Reader:
    """Makes an `Adapter` from the header of its file."""

    def __init__(
        self,
        name: str,
        config: AdapterConfig,
        stored: Mapping[str, StoredTensor],
        base: Architecture,
    ) -> None:
        self._name = name
        self._config = config
        self._ours = _our_names(base)
        self._fused = _fused(base)
        self._routed = _by_any_name(
            base, [name for name in base.adaptable() if ".experts." in name]
        )
        self._shapes = base.tensor_shapes()
        self._by_expert: dict[str, dict[int, LowRank]] = defaultdict(dict)
        self._modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        self.adapter = adapter = Adapter(base)

        copies = {}
        for key, tensor in stored.items():
            key = key.removeprefix(_PREFIX)
            if key.startswith(base.files.carried):
                adapter.skipped.append(key)
            elif "float" not in tensor.dtype.name:
                raise self._error(f"holds {key} as {tensor.dtype}", MERGE_IN_PEFT)
            elif factor := _FACTOR.fullmatch(key):
                self._modules[factor[1]][factor[2]] = tensor
            else:
                plain = _WRAPPER.sub("", key)
                ours = self._our_name(plain)
                if config.saves(plain) and ".original_module." not in key:
                    copies[ours] = tensor
                elif base.tied and ours in (EMBEDDING, HEAD):  # PEFT loads it into the shared one.
                    adapter.replaced |= dict.fromkeys((EMBEDDING, HEAD), tensor)
                else:
                    adapter.replaced[ours] = tensor
        adapter.replaced |= copies
        self._shapes[EMBEDDING] = self._shapes[HEAD] = (adapter.vocab_size, base.hidden)
        for module in self._modules:
            self._add_module(module)
        for ours, by_expert in self._by_expert.items():
            adapter.changes[ours] = _stacked(by_expert, self._shapes[ours])

        apart = {EMBEDDING, HEAD} & (copies.keys() | adapter.changes.keys())
        is_kept_tied = config.ensure_weight_tying and EMBEDDING in apart
        adapter.is_tied = base.tied and (is_kept_tied or not apart)
        self._check_replaced()

    def _error(self, what: str, remedy: str) -> InputError:
        return InputError(f"The adapter {self._name} {what:.400}.", remedy)

    def _our_name(self, theirs: str) -> str:
        ours = self._ours.get(theirs)
        if ours != HEAD and ours not in self._shapes:
            raise self._error(f"has {theirs}, for which its base has no place", _OTHER_BASE)
        return ours

    def _check_replaced(self) -> None:
        adapter = self.adapter
        if not (adapter.replaced or adapter.changes):
            raise self._error("has no tensor of the text model", "Save or copy it again.")
        shapes = {name: tensor.shape for name, tensor in adapter.replaced.items()}
        if not adapter.is_tied:
            shapes.setdefault(HEAD, (adapter.base.vocab_size, adapter.base.hidden))
        if wrong := [name for name, shape in shapes.items() if shape != self._shapes[name]]:
            said = [f"{name} is {shapes[name]} and not {self._shapes[name]}" for name in wrong]
            raise self._error(f"does not fit its base: {first_few(said)}", _OTHER_BASE)

    def _add_module(self, module: str) -> None:
        if parameter := self._fused_parameter(module):
            self._add_fused(module, parameter)
            return
        expert = _ONE_EXPERT.fullmatch(module)
        if expert and (ours := self._routed.get(f"{expert[1]}.{expert[3]}.weight")):
            count, outputs, inputs = self._shapes[ours]
            if int(expert[2]) < count:
                self._check_targeted(module)
                self._by_expert[ours][int(expert[2])] = self._factors(
                    module, module, outputs, inputs
                )
                return

        target = f"{module}.weight"
        ours = self._our_name(target)
        if len(self._shapes[ours]) != 2:
            raise self._error(f"adapts {module}, which is no matrix", MERGE_IN_PEFT)
        if not self._config.targets_parameter(target):
            target = module
            if not (self._config.ensure_weight_tying and ours in (EMBEDDING, HEAD)):
                self._check_targeted(module)
        outputs, inputs = self._shapes[ours]
        if ours != EMBEDDING:
            self.adapter.changes[ours] = self._factors(module, target, outputs, inputs, dora=True)
            return
        # To PEFT the ids are an embedding's inputs.
        down, up, scale, _ = self._factors(module, target, inputs, outputs)
        self.adapter.changes[ours] = LowRank(_transposed(up), _transposed(down), scale)

    def _check_targeted(self, module: str) -> None:
        if name := self._config.excluding_field(module):
            raise self._error(
                f"has weights for {module}, which {name} of its {FILE} leaves out",
                f"PEFT would skip them. Correct {name}, or remove those tensors.",
            )

    def _fused_parameter(self, module: str) -> str | None:
        """Returns the parameter of routed experts that the wrapper `module` adapts, if any."""
        bare = module.removesuffix(_INNER)
        if self._ours.get(f"{bare}.weight", "").endswith(tuple(self._fused)):
            return f"{bare}.weight"
        gate_up, down = (f"{bare}.{name}" for name in self._fused)
        if gate_up not in self._ours:
            return None
        is_outer = module + _INNER in self._modules
        is_gate_up = module != bare or (self._config.targets_parameter(gate_up) and not is_outer)
        return gate_up if is_gate_up else down

    def _add_fused(self, module: str, parameter: str) -> None:
        if not self._config.targets_parameter(parameter):
            raise self._error(
                f"has weights for {parameter}, which target_parameters of its {FILE} leaves out",
                "Correct target_parameters, or remove those tensors.",
            )
        layer, _, fused = self._ours[parameter].rpartition(".")
        names = [f"{layer}.{projection}.weight" for projection in self._fused[fused]]
        count, outputs, inputs = self._shapes[names[0]]
        flat = self._factors(module, parameter, len(names) * outputs, inputs, count)
        rank = flat.down.shape[0] // count
        down = _held((count, rank, inputs), lambda: flat.down[_WHOLE].reshape(count, rank, inputs))
        for name, rows in zip(names, _rows(self.adapter.base, fused, outputs), strict=True):
            own = _held((count, outputs, rank), functools.partial(_up_of, flat.up, rows, count))
            self.adapter.changes[name] = LowRank(down, own, flat.scale)

    def _factors(
        self,
        module: str,
        target: str,
        outputs: int,
        inputs: int,
        experts: int = 1,
        dora: bool = False,
    ) -> LowRank:
        """Returns a module's factors as they are stored, once they fit its config and its shape."""
        if self._config.use_dora and not dora:
            raise self._error(f"has use_dora on {module}, which is no linear layer", MERGE_IN_PEFT)
        rank, scale = self._config.rank_and_scale(target)
        wanted: dict[str, tuple[int, ...]] = {
            "A": (experts * rank, inputs),
            "B": (outputs, experts * rank),
        }
        if self._config.use_dora:
            wanted["magnitude_vector"] = (outputs,)
        stored = self._modules[module]
        if (found := {part: tensor.shape for part, tensor in stored.items()}) != wanted:
            raise self._error(
                f"has {found} for {module}, where its base and the fields r, rank_pattern and "
                f"use_dora of its {FILE} need {wanted}",
                f"{_OTHER_BASE} If it is that one, copy the adapter again.",
            )
        down, up, *magnitude = (_in_memory(stored[part]) for part in wanted)
        return LowRank(down, up, scale, *magnitude)


def _our_names(architecture: Architecture) -> dict[str, str]:
    """Maps the names that any class or version of transformers has for a tensor to slicerl's.

    Routed experts are there as fused parameters, such as `model.layers.0.mlp.experts.down_proj`.
    """
    names, parameters = [HEAD], _fused(architecture)
    for name in architecture.tensor_shapes():
        layer, is_routed, _ = name.partition(".experts.")
        names += [f"{layer}.experts.{fused}" for fused in parameters] if is_routed else [name]
    return _by_any_name(architecture, names)


def _by_any_name(architecture: Architecture, names: list[str]) -> dict[str, str]:
    files = architecture.files
    spellings = [(), *files.spellings, *_places(files)]
    return {spelt(name, spelling): name for spelling in spellings for name in names}


def _fused(architecture: Architecture) -> dict[str, tuple[str, ...]]:
    """Returns the projections in each of the experts' parameters, in PEFT's order of those."""
    if architecture.experts and not architecture.experts.gated:
        return {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
    return {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _places(files: FileSpec) -> list[Spelling]:
    return [(("model.", f"{place}."),) for place in files.text_models]


def _rows(architecture: Architecture, fused: str, outputs: int) -> list[slice]:
    """Returns which outputs of a fused parameter each of its projections has."""
    parts = len(_fused(architecture)[fused])
    if "interleaved" in architecture.files.expert_formats:
        return [slice(part, None, parts) for part in range(parts)]
    return [slice(part * outputs, (part + 1) * outputs) for part in range(parts)]


def _held(shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> LazyTensor:
    """Returns a tensor that is made at its first read. Every part of a weight needs its factors."""
    values = functools.cache(make)
    return LazyTensor(_FLOAT32, shape, lambda box: values()[tuple(slice(*side) for side in box)])


def _in_memory(stored: StoredTensor) -> LazyTensor:
    return _held(stored.shape, lambda: stored[_WHOLE].astype(_FLOAT32, copy=False))


def _transposed(factor: ModelTensor) -> LazyTensor:
    return _held(factor.shape[::-1], lambda: factor[_WHOLE].T)


def _up_of(flat: ModelTensor, rows: slice, experts: int) -> np.ndarray:
    """Returns some rows of a flat `lora_B`, as [expert, out, rank]."""
    own = flat[_WHOLE][rows]
    return np.moveaxis(own.reshape(len(own), -1, experts), 2, 0)


def _stacked(by_expert: Mapping[int, LowRank], shape: tuple[int, ...]) -> LowRank:
    """Joins the changes to single experts. Zeros fill in for smaller ranks and absent experts."""
    count, outputs, inputs = shape
    rank = max(change.down.shape[0] for change in by_expert.values())

    @functools.cache
    def factors() -> tuple[np.ndarray, np.ndarray]:
        down = np.zeros((count, rank, inputs), _FLOAT32)
        up = np.zeros((count, outputs, rank), _FLOAT32)
        for expert, change in by_expert.items():
            own = change.down.shape[0]
            down[expert, :own] = change.down[_WHOLE]
            up[expert, :, :own] = change.scale * change.up[_WHOLE]
        return down, up

    down = _held((count, rank, inputs), lambda: factors()[0])
    return LowRank(down, _held((count, outputs, rank), lambda: factors()[1]), 1.0)


# Writing.


def to_peft(
    architecture: Architecture, changes: Mapping[str, LowRank], lora: Lora
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns a run's adapters as PEFT's tensors, and the fields of its config that place them.

    PEFT skips the names of any class but the one that it loads. So each tensor is there under its
    name in every class and version of transformers that loads the base.
    """
    files = architecture.files
    tensors = {}

    def add(module: str, down: np.ndarray, up: np.ndarray) -> None:
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = down
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = up

    modules = set()
    for name, change in changes.items():
        for place in _places(files) if ".experts." not in name else ():
            modules.add(module := spelt(name, place).removesuffix(".weight"))
            add(module, change.down[_WHOLE], change.up[_WHOLE])

    # A last name such as q_proj stands for every module of that name, a vision tower's included.
    last_names = {module.rpartition(".")[2] for module in modules}
    all_modules = {name.removesuffix(".weight") for name in (*architecture.tensor_shapes(), HEAD)}
    namesakes = {module for module in all_modules if module.rpartition(".")[2] in last_names}
    config: dict[str, Any] = {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted(last_names if namesakes == modules else modules),
    }

    parameters = dict(_fused_factors(architecture, changes))
    for ours, (down, up) in parameters.items():
        layer = ours.rpartition(".")[0]
        for name in _parameter_names(files, ours):
            module, _, last = name.rpartition(".")
            is_inner = last != "down_proj" and f"{layer}.down_proj" in parameters
            add(module + _INNER * is_inner, down.reshape(-1, down.shape[2]), _flat_up(up))
            config.setdefault("target_parameters", []).append(name)
            if (parts := down.shape[1] // lora.rank) > 1:
                pattern = ".".join(name.split(".")[-2:])
                config.setdefault("rank_pattern", {})[pattern] = parts * lora.rank
                config.setdefault("alpha_pattern", {})[pattern] = parts * lora.alpha
    return tensors, config


def _fused_factors(
    architecture: Architecture, changes: Mapping[str, LowRank]
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Yields the factors of each fused parameter. Those of `gate_up_proj` have twice the rank."""
    layers = dict.fromkeys(name.rsplit(".", 2)[0] for name in changes if ".experts." in name)
    for layer in layers:
        for fused, projections in _fused(architecture).items():
            parts = [changes.get(f"{layer}.{projection}.weight") for projection in projections]
            if not (first := next(filter(None, parts), None)):
                continue
            count, outputs, rank = first.up.shape
            down = np.zeros((count, len(parts) * rank, first.down.shape[2]), _FLOAT32)
            up = np.zeros((count, len(parts) * outputs, len(parts) * rank), _FLOAT32)
            for part, rows in enumerate(_rows(architecture, fused, outputs)):
                if change := parts[part]:
                    ranks = slice(part * rank, (part + 1) * rank)
                    down[:, ranks], up[:, rows, ranks] = change.down[_WHOLE], change.up[_WHOLE]
            yield f"{layer}.{fused}", (down, up)


def _flat_up(up: np.ndarray) -> np.ndarray:
    return np.moveaxis(up, 0, 2).reshape(up.shape[1], -1)


def _parameter_names(files: FileSpec, ours: str) -> list[str]:
    """Returns transformers' names for a fused parameter. Older versions use the files' spelling."""
    older = [pair for spelling in files.spellings for pair in spelling if ".experts." in pair[0]]
    names = dict.fromkeys([ours, spelt(ours, tuple(older))])
    return [spelt(name, place) for place in _places(files) for name in names]
