"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window that later layers may have."""

from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, SLIDING, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, LayerSpec


def attention(config: ConfigJson, rope: Rope, index: int) -> AttentionSpec:
    if config["use_sliding_window"]:
        return family.windowed(config, rope, index)
    return family.attention(config, rope)


def _usual_type(config: ConfigJson, index: int) -> str:
    slides = config["use_sliding_window"] and index >= config["max_window_layers"]
    return SLIDING if slides else FULL


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    mixer = replace(attention(config, rope, index), qkv_bias=True, output_bias=False)
    return LayerSpec(mixer=mixer, mlp=family.mlp(config), norm=family.norm(config))


FAMILY = Family(
    causal_classes=("Qwen2ForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    layer=_layer,
    usual_type=_usual_type,
)
