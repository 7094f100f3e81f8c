"""Reads a rotary embedding from config.json, and computes its frequencies as transformers does."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from slicerl.errors import InputError, raise_all
from slicerl.model.fields import ConfigJson

_DEFAULT_THETA = 10_000.0
_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
}
_POSITIVE = (
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    _ORIGINAL,
)
_ZERO_MEANS_UNSET = ("mscale", "mscale_all_dim", "beta_fast", "beta_slow")
# Other programs read these fields, but transformers, which is our reference, ignores them.
IGNORED = ("attn_factor", "extrapolation_factor")
_KNOWN = {
    *IGNORED,
    *_POSITIVE,
    *_ZERO_MEANS_UNSET,
    "type",
    "rope_type",
    "truncate",
    _SHARE,
    "finetuned",  # A note left by the first YaRN checkpoints. It matters only to dynamic YaRN.
}


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    frequencies: tuple[float, ...] = field(repr=False)
    """One for each pair of rotated entries. They may cover only the first part of a head."""
    scale: float
    """Multiplies the cosines and sines."""
    context: int
    """The longest sequence that it is meant for."""


def rope_parameters(config: ConfigJson) -> ConfigJson:
    """Returns the rope as transformers 5 writes it, from any of the spellings that `config` has."""
    key = _rope_key(config)
    given = config.get(key) or {}
    if not isinstance(given, dict):
        cause = f"config.json has {key} = {json.dumps(given)}, which is not a mapping."
        raise InputError(cause, "Correct it.")
    fallbacks = {"rope_type": given.get("type") or "default", "rope_theta": _DEFAULT_THETA}
    fallbacks |= _non_null(config, ["rope_theta"])
    return given | fallbacks | _non_null(given, fallbacks)


def rope_settings(config: ConfigJson, *, partial: bool) -> ConfigJson:
    """Returns all that `compute_rope` reads, and refuses any field that it would not honour.

    Only a family whose rope is `partial` may rotate less than the whole of a head.
    """
    given = rope_parameters(config)
    settings = (
        _non_null(config, [_SHARE]) | _non_null(given, given) | _non_null(config, [_ORIGINAL])
    )
    settings["truncate"] = given.get("truncate", True)
    errors = [*_bad_names(settings, given, _rope_key(config)), *_bad_numbers(settings)]
    errors += _bad_share(settings) if partial else _unwanted_share(config, given)
    raise_all(errors)
    return settings


def _rope_key(config: ConfigJson) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def _non_null(source: ConfigJson, names: Iterable[str]) -> ConfigJson:
    return {name: source[name] for name in names if source.get(name) is not None}


def _bad_names(settings: ConfigJson, given: ConfigJson, key: str) -> Iterator[InputError]:
    kind = settings["rope_type"]
    if not isinstance(kind, str) or kind not in _REQUIRED:
        yield InputError(
            f"config.json has the rope type {json.dumps(kind)} in {key}, which is not supported.",
            f"Use a model whose rope type is one of {', '.join(_REQUIRED)}.",
        )
        return
    # YaRN's factor may be null, but not missing.
    needed = ("factor",) if kind == "yarn" and "factor" not in given else _REQUIRED[kind]
    for name in needed:
        if name not in settings:
            yield InputError(f"config.json has {kind} rope with no {key}.{name}.", "Add it.")
    for name in sorted(settings.keys() - _KNOWN):
        cause = f"config.json has {key}.{name}, which is not supported."
        yield InputError(cause, "Use another model.")


def _unwanted_share(*sources: ConfigJson) -> Iterator[InputError]:
    for source in sources:
        if (share := source.get(_SHARE)) not in (None, 1):
            cause = f"config.json has partial_rotary_factor = {share}, which is not supported."
            yield InputError(cause, "Use a model that rotates the whole of each head.")
            return


def _bad_share(settings: ConfigJson) -> Iterator[InputError]:
    share = settings.get(_SHARE, 1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        cause = f"config.json has partial_rotary_factor = {json.dumps(share)}."
        yield InputError(cause, "It must be above 0 and at most 1.")


def _bad_numbers(settings: ConfigJson) -> Iterator[InputError]:
    for name in (*_POSITIVE, *_ZERO_MEANS_UNSET):
        value = settings.get(name, 1)
        is_number = type(value) in (int, float) and 0 <= value < math.inf
        if not is_number or (value == 0 and name in _POSITIVE):
            cause = f"config.json has {name} = {json.dumps(value)} for its rope."
            yield InputError(cause, "Make it a positive number.")


def compute_rope(settings: ConfigJson, head_dim: int, max_positions: int) -> Rope:
    """Computes the rope of checked `settings`, in float32 as when the model was trained."""
    share = settings.get(_SHARE, 1)
    is_proportional = settings["rope_type"] == "proportional"
    rotated = head_dim if is_proportional else int(head_dim * share)
    if rotated % 2 or not rotated:
        cause = f"config.json's {_SHARE} of {share} rotates {rotated} entries of a head."
        raise InputError(cause, "That number must be even and positive.")
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / rotated
    plain = 1 / (settings["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    original = settings.get(_ORIGINAL, max_positions)
    factor = settings.get("factor", max_positions / original)
    scale = 1.0
    context = max_positions
    match settings["rope_type"]:
        case "linear":
            stretched = np.ones_like(plain)
        case "llama3":
            stretched = _llama3_ramp(settings, plain, original)
        case "yarn":
            stretched = _yarn_ramp(settings, rotated, original)
            scale = _yarn_scale(settings, factor)
            context = max(max_positions, int(original * factor))
        case "proportional":  # It pairs the halves of the whole head, and stills the slowest pairs.
            plain[int(share * head_dim // 2) :] = 0
            stretched, factor = np.ones_like(plain), settings.get("factor", 1)
        case _:
            stretched = np.zeros_like(plain)
    frequencies = plain / factor * stretched + plain * (1 - stretched)
    return Rope(tuple(frequencies.tolist()), scale, context)


def _llama3_ramp(settings: ConfigJson, frequencies: np.ndarray, original: int) -> np.ndarray:
    """Returns how much of the scaling each frequency gets: none if it is high, all if it is low."""
    low = settings["low_freq_factor"]
    span = max(settings["high_freq_factor"] - low, 1e-9)
    rotations = original / (2 * math.pi / frequencies)
    return 1 - np.clip((rotations - low) / span, 0, 1)


def _yarn_ramp(settings: ConfigJson, head_dim: int, original: int) -> np.ndarray:
    """Returns how much of the scaling each frequency gets, on a ramp over their indices."""

    def index_of(rotations: float) -> float:
        wavelength = original / (rotations * 2 * math.pi)
        return head_dim * math.log(wavelength) / (2 * math.log(settings["rope_theta"]))

    low = index_of(settings.get("beta_fast") or 32)
    high = index_of(settings.get("beta_slow") or 1)
    if settings["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    """Returns by how much YaRN enlarges queries and keys when it stretches by `factor`."""
    return 0.1 * weight * math.log(max(factor, 1)) + 1


def _yarn_scale(settings: ConfigJson, factor: float) -> float:
    if "attention_factor" in settings:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        own, all_dims = settings["mscale"], settings["mscale_all_dim"]
        return yarn_magnitude(factor, own) / yarn_magnitude(factor, all_dims)
    return yarn_magnitude(factor)
