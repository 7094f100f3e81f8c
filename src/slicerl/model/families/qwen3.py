"""Qwen3: a norm on each head's queries and keys, and windows as in Qwen2."""

from dataclasses import replace

from slicerl.model.families import family, qwen2
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    attention = replace(qwen2.attention(config, rope, index), qk_norm="head")
    return LayerSpec(mixer=attention, mlp=family.mlp(config), norm=family.norm(config))


FAMILY = replace(
    qwen2.FAMILY,
    causal_classes=("Qwen3ForCausalLM",),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    layer=_layer,
)
