"""Qwen3: a norm on each head's queries and keys, and windows as in Qwen2."""

from slicerl.model.families import qwen2
from slicerl.model.families.family import Family, usual_layer
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    biased = bool(config.get("attention_bias"))
    window = qwen2.qwen_window(config, index)
    return usual_layer(
        config, rope, qkv_bias=biased, output_bias=biased, qk_norm=True, window=window
    )


FAMILY = Family(
    causal_class="Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    layer=_layer,
)
