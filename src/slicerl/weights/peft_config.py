"""A PEFT adapter's `adapter_config.json`. Each field is honoured as PEFT does, or refused by name.

The file may be a stranger's, so its regular expressions run under limits.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import regex

from slicerl.errors import InputError, raise_all

FILE = "adapter_config.json"
MERGE_IN_PEFT = (
    "Merge it in PEFT with merge_and_unload(), and name the saved model. "
    "docs/lora.md lists what slicerl reads."
)

_MOST_PATTERNS = 4096
_LONGEST_PATTERN = 10_000
_MOST_REPEATS = 1000
_MATCH_SECONDS = 1
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    # These options of training leave nothing in a trained adapter.
    *("lora_dropout", "eva_config", "megatron_config", "megatron_core", "qalora_group_size"),
    # PEFT overrides the first for linear layers. The biases that the second trains are in the file.
    *("fan_in_fan_out", "bias"),
)
_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA, also change the base's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
}

type _Kind = tuple[str, Callable[[Any], bool]]


def _list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(entry) is kind for entry in value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e9


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 1e9


def _mapping_to(is_right: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_right, value.values()))


def _is_revision(value: object) -> bool:
    return isinstance(value, str) and bool(regex.fullmatch(r"(?!.*\.\.)\w[\w./+-]*", value))


_FLAG: _Kind = "true or false", lambda value: isinstance(value, bool)
_NAMES: _Kind = "a list of names", functools.partial(_list_of, str)
_NAME_OR_NAMES: _Kind = "text or a list", lambda value: type(value) is str or _list_of(str, value)
_KINDS: dict[str, _Kind] = {
    "base_model_name_or_path": ("text", lambda value: isinstance(value, str)),
    "revision": ("a branch, tag or commit", _is_revision),
    "r": ("a positive whole number", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "rank_pattern": ("a mapping to ranks", _mapping_to(_is_rank)),
    "alpha_pattern": ("a mapping to numbers", _mapping_to(_is_number)),
    "layers_to_transform": ("layers", lambda value: type(value) is int or _list_of(int, value)),
    **dict.fromkeys(["use_rslora", "use_dora", "ensure_weight_tying"], _FLAG),
    **dict.fromkeys(["modules_to_save", "target_parameters"], _NAMES),
    **dict.fromkeys(["target_modules", "exclude_modules", "layers_pattern"], _NAME_OR_NAMES),
}


@dataclass(frozen=True)
class AdapterConfig:
    """The fields that decide what a LoRA adapter computes, under PEFT's names and defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    layers_pattern: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @staticmethod
    def parse(adapter: str, given: Mapping[str, Any]) -> "AdapterConfig":
        """Raises InputError for each field that is malformed or cannot be honoured."""
        raise_all(_errors(f"{FILE} of {adapter}", given))
        return AdapterConfig(
            **{name: given[name] for name in _KINDS if given.get(name) is not None}
        )

    @property
    def identity(self) -> str:
        """The fields that decide the merged weights, given the tensors and the base."""
        scaling = self.lora_alpha * 1.0, self.alpha_pattern, self.use_rslora
        return json.dumps([*scaling, sorted(self.modules_to_save), self.ensure_weight_tying])

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """Returns those of a module's adapter, or of a parameter's. The first pattern counts."""

        def chosen[T](patterns: dict[str, T], default: T) -> T:
            matching = (one for one in patterns if _match(rf"(.*\.)?({one})$", target))
            return next((patterns[one] for one in matching), default)

        rank = chosen(self.rank_pattern, self.r)
        alpha = chosen(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _is_among(name, self.target_parameters)

    def excluding_field(self, module: str) -> str | None:
        """Returns the field for which PEFT would give a module no adapter, if there is one."""
        if _is_among(module, self.exclude_modules):
            return "exclude_modules"
        if self.saves(module):
            return "modules_to_save"
        if self.target_modules in (None, "all-linear"):
            return None
        if not _is_among(module, self.target_modules):
            return "target_modules"
        is_by_suffix = isinstance(self.target_modules, list) and module not in self.target_modules
        return "layers_to_transform" if is_by_suffix and not self._is_in_layers(module) else None

    def saves(self, module: str) -> bool:
        """Whether the adapter has a copy of its own of this module."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def _is_in_layers(self, module: str) -> bool:
        layers = _as_list(self.layers_to_transform)
        if not layers:
            return True
        patterns = [rf"(?:^|.*?\.){one}" for one in _as_list(self.layers_pattern or None)]
        for pattern in patterns or [r".*?\.[^.]*"]:
            if found := _match(rf"{pattern}\.(?P<layer>\d+)\.", module):
                return int(found["layer"] or -1) in layers
        return False


def _errors(file: str, given: Mapping[str, Any]) -> Iterator[InputError]:
    if given.get("peft_type") != "LORA":  # Any other kind's fields would only add noise.
        given = {"peft_type": given.get("peft_type")}
    for name, value in given.items():
        stated = f"{file} has {name:.60}: {json.dumps(value):.100}"
        if name in _KINDS and value is not None:
            description, is_right = _KINDS[name]
            if not is_right(value):
                yield InputError(f"{stated}, which is not {description}.", "Correct the file.")
            elif name.endswith("_pattern") and len(value) > _MOST_PATTERNS:
                yield InputError(f"{stated}, of over {_MOST_PATTERNS:,} entries.", MERGE_IN_PEFT)
        elif not _is_harmless(name, value):
            yield InputError(f"{stated}, which slicerl cannot honour.", MERGE_IN_PEFT)


def _is_harmless(name: str, value: object) -> bool:
    """A field that is not known here, such as a newer PEFT's, must be switched off."""
    if name in _ONLY_VALUES:
        return value in _ONLY_VALUES[name]
    return name in _WITHOUT_EFFECT or not value


def _as_list[T](value: list[T] | T | None) -> list[T]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _is_among(name: str, targets: list[str] | str | None) -> bool:
    """Text is a regular expression for the whole name, and a list has names or their last parts."""
    if isinstance(targets, str):
        return bool(_match(rf"(?:{targets})\Z", name))
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def _match(pattern: str, name: str) -> Any:
    try:
        return _compiled(pattern).match(name, timeout=_MATCH_SECONDS)
    except (regex.error, TimeoutError, RecursionError) as error:
        raise InputError(
            f"{FILE} has a pattern that cannot be used: {pattern:.100} ({error}).",
            "Write a simpler regular expression, or list the modules' names.",
        ) from None


@functools.lru_cache(2 * _MOST_PATTERNS)
def _compiled(pattern: str) -> Any:
    # The compiler unrolls counted repeats, and has no time limit.
    counts = regex.findall(r"\{\s*(\d+)", pattern[:_LONGEST_PATTERN])
    repeats = math.prod(max(1, int(count.lstrip("0")[:9] or 0)) for count in counts)
    if len(pattern) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
        raise regex.error("too long")
    return regex.compile(pattern)
