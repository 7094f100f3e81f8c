"""Writes the config.json of an export, changing the original as little as possible."""

from slicerl.model.families import family_of
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, SLIDING, ConfigJson
from slicerl.model.rope import rope_parameters

_SHARE = "partial_rotary_factor"


def exported_config(config_json: ConfigJson, dtype: str) -> ConfigJson:
    """Returns the config for unquantised weights of `dtype`, readable by transformers 4 and 5."""
    family = family_of(config_json)
    types = {"dtype": dtype, "torch_dtype": dtype}
    rope = _rope_in_both_spellings(family, family.read(config_json))
    exported: ConfigJson = _with_text_fields(config_json, types | rope) | types
    if exported.get("rope_parameters", True) is None:
        del exported["rope_parameters"]
    exported.pop("quantization_config", None)
    if family.wraps:
        exported["text_config"].pop("quantization_config", None)
    return exported


def with_head(config_json: ConfigJson, *, tied: bool, vocab_size: int) -> ConfigJson:
    """Returns the config of a model whose adapter has untied its head, or has added tokens."""
    tying = {"tie_word_embeddings": tied}
    return _with_text_fields(with_vocabulary(config_json, vocab_size), tying) | tying


def with_vocabulary(config_json: ConfigJson, size: int) -> ConfigJson:
    """Returns the config of a model whose tables have so many rows."""
    fields = family_of(config_json).defaults
    return _with_text_fields(config_json, {name: size for name in fields if "vocab_size" in name})


def _with_text_fields(config_json: ConfigJson, changes: ConfigJson) -> ConfigJson:
    if family_of(config_json).wraps:
        changes = {"text_config": (config_json.get("text_config") or {}) | changes}
    return config_json | changes


def _rope_in_both_spellings(family: Family, config: ConfigJson) -> ConfigJson:
    """Returns the rope's fields for both versions, since 4 silently ignores `rope_parameters`."""
    if not family.in_transformers_4:
        return {}
    ropes = {kind: rope_parameters(fields) for kind, fields in family.rope_fields(config).items()}
    scaling = dict(ropes[FULL])
    spellings: ConfigJson = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "rope_parameters": ropes if family.local_rope else ropes[FULL],
    }
    if family.partial_rope:
        share = {_SHARE: scaling.pop(_SHARE, config.get(_SHARE) or 1.0)}
        spellings |= share | {"rope_parameters": ropes[FULL] | share}
    if local := family.local_rope:
        if local.key:
            spellings[local.key] = ropes[SLIDING]["rope_theta"]
        elif ropes[SLIDING] == {"rope_type": "default", "rope_theta": local.theta}:
            spellings["rope_parameters"] = None  # No single form of it loads in every version.
    return spellings
