"""The model families, one file each. Nothing outside this package knows one by name."""

import json

from slicerl.errors import InputError
from slicerl.model.families import (
    gemma3,
    gpt_oss,
    granitemoe,
    llama,
    mistral,
    olmo2,
    olmo3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigJson

FAMILIES: dict[str, Family] = {
    "gemma3": gemma3.WRAPPER,
    "gemma3_text": gemma3.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.WRAPPER,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.WRAPPER,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "smollm3": smollm3.FAMILY,
}
"""Each family, by the `model_type` of config.json."""


def family_of(config_json: ConfigJson) -> Family:
    name = config_json.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(
            f"config.json has model_type = {json.dumps(name)}, which is not supported.",
            f"Use a model of one of these types: {', '.join(FAMILIES)}.",
        )
    return FAMILIES[name]
