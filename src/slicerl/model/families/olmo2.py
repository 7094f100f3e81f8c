"""OLMo 2: norms after attention and the MLP, not before, and a QK norm over all heads at once."""

from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigJson
from slicerl.model.spec import AttentionSpec, LayerNames, LayerSpec

_NAMES = LayerNames(
    before_mixer=None,
    before_mlp=None,
    after_mixer="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def layer(config: ConfigJson, attention: AttentionSpec) -> LayerSpec:
    mixer = replace(attention, qk_norm="whole")
    return LayerSpec(mixer=mixer, mlp=family.mlp(config), norm=family.norm(config), names=_NAMES)


FAMILY = Family(
    causal_classes=("Olmo2ForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 50304,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
    },
    layer=lambda config, rope, index: layer(config, family.attention(config, rope)),
)
