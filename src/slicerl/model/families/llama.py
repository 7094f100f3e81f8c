"""Llama 1 to 3, and the many models that share its layout, such as SmolLM2."""

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    mlp = family.mlp(config, bias=bool(config.get("mlp_bias")))
    return LayerSpec(mixer=family.attention(config, rope), mlp=mlp, norm=family.norm(config))


FAMILY = Family(
    causal_classes=("LlamaForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
    },
    layer=_layer,
)
