"""Rotary frequencies from a Hugging Face config, with the values that transformers computes."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicerl.errors import InputError, raise_all

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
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
# `finetuned` is a note left by the first YaRN checkpoints. It matters only to dynamic YaRN.
_KNOWN = {
    *_POSITIVE,
    *_ZERO_MEANS_UNSET,
    "type",
    "rope_type",
    "truncate",
    "partial_rotary_factor",
    "finetuned",
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float
    context: int


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The rope fields of `config` in one mapping, wherever it spells them. Refuses those that are not honoured."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict):
        raise InputError(
            f"config.json has {key} = {json.dumps(given)}, which is not a mapping.", "Correct it."
        )
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    settings: dict[str, Any] = {"rope_theta": 10_000.0, "rope_type": given.get("type") or "default"}
    for layer in (outer, given, {_ORIGINAL: config.get(_ORIGINAL)}):
        settings |= {name: value for name, value in layer.items() if value is not None}
    settings["truncate"] = given.get("truncate", True)

    kind, errors = settings["rope_type"], []
    if not isinstance(kind, str) or kind not in _REQUIRED:
        cause = (
            f"config.json has the rope type {json.dumps(kind)} in {key}, which is not supported."
        )
        errors.append(
            InputError(cause, f"Use a model whose rope type is one of {', '.join(_REQUIRED)}.")
        )
    else:
        needed = ("factor",) if kind == "yarn" and "factor" not in given else _REQUIRED[kind]
        for name in needed:
            if name not in settings:
                errors.append(
                    InputError(f"config.json has {kind} rope with no {key}.{name}.", "Add it.")
                )
        for name in sorted(settings.keys() - _KNOWN):
            errors.append(
                InputError(
                    f"config.json has {key}.{name}, which is not supported.", "Use another model."
                )
            )
    for partial in (outer["partial_rotary_factor"], given.get("partial_rotary_factor")):
        if partial not in (None, 1):
            cause = f"config.json has partial_rotary_factor = {partial}, which is not supported."
            errors.append(InputError(cause, "Use a model that rotates the whole of each head."))
            break
    for name in (*_POSITIVE, *_ZERO_MEANS_UNSET):
        value = settings.get(name, 1)
        if (
            type(value) not in (int, float)
            or not 0 <= value < math.inf
            or (value == 0 and name in _POSITIVE)
        ):
            cause = f"config.json has {name} = {json.dumps(value)} for its rope."
            errors.append(InputError(cause, "Make it a positive number."))
    raise_all(errors)
    return settings


def compute_rope(settings: dict[str, Any], head_dim: int, positions: int) -> Rope:
    """`positions` is max_position_embeddings. The arithmetic is float32, as it was when the model was trained."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    plain = 1 / (settings["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    original = settings.get(_ORIGINAL, positions)
    factor = settings.get("factor", positions / original)
    scale, context = 1.0, positions
    match settings["rope_type"]:
        case "linear":
            stretched = np.ones_like(plain)
        case "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            turns = original / (2 * math.pi / plain)
            stretched = 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        case "yarn":
            stretched = _yarn_ramp(settings, head_dim, original)
            scale, context = _yarn_scale(settings, factor), max(positions, int(original * factor))
        case _:
            stretched = np.zeros_like(plain)
    frequencies = plain / factor * stretched + plain * (1 - stretched)
    return Rope(tuple(frequencies.tolist()), scale, context)


def _yarn_ramp(settings: dict[str, Any], head_dim: int, original: int) -> np.ndarray:
    """How much of the stretch each frequency takes: none for the fast ones, all for the slow ones."""

    def index_of(turns: float) -> float:
        return (
            head_dim
            * math.log(original / (turns * 2 * math.pi))
            / (2 * math.log(settings["rope_theta"]))
        )

    low, high = index_of(settings.get("beta_fast") or 32), index_of(settings.get("beta_slow") or 1)
    if settings["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _yarn_scale(settings: dict[str, Any], factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    if "attention_factor" in settings:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return magnitude(settings["mscale"]) / magnitude(settings["mscale_all_dim"])
    return magnitude(1)
