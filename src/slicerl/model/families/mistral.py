"""Mistral: no biases, and a sliding window unless config.json sets it to null."""

from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import SLIDING, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    attention = replace(family.windowed(config, rope, index), qkv_bias=False, output_bias=False)
    return LayerSpec(mixer=attention, mlp=family.mlp(config), norm=family.norm(config))


FAMILY = Family(
    causal_classes=("MistralForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    layer=_layer,
    usual_type=lambda config, index: SLIDING,
)
