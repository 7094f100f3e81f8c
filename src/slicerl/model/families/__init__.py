"""The model families, one file each. Nothing outside this package knows one by name."""

import json

from slicerl.errors import InputError
from slicerl.model.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granitemoe,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    nemotron_h,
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
    "deepseek_v3": deepseek_v3.FAMILY,
    "gemma3": gemma3.WRAPPER,
    "gemma3_text": gemma3.FAMILY,
    "gemma4": gemma4.WRAPPER,
    "gemma4_text": gemma4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "kimi_k2": deepseek_v3.FAMILY,
    "llama": llama.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "mistral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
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
