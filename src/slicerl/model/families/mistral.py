"""Mistral: no biases, and a sliding window unless config.json sets it to null."""

from slicerl.model.families.family import USUAL_DEFAULTS, Family, usual_layer, window_of
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return usual_layer(config, rope, window=window_of(config, index, slides_by_default=True))


FAMILY = Family(
    causal_class="MistralForCausalLM",
    defaults={
        **USUAL_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    layer=_layer,
)
