"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2."""

from slicerl.model.families.family import USUAL_DEFAULTS, Family, usual_layer
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    biased = bool(config.get("attention_bias"))
    mlp_bias = bool(config.get("mlp_bias"))
    return usual_layer(config, rope, qkv_bias=biased, output_bias=biased, mlp_bias=mlp_bias)


FAMILY = Family(
    causal_class="LlamaForCausalLM",
    defaults={
        **USUAL_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
    },
    layer=_layer,
)
