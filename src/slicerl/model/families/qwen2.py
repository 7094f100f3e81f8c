"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window that later layers may have."""

from slicerl.model.families.family import USUAL_DEFAULTS, Family, usual_layer, window_of
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def qwen_window(config: ConfigJson, index: int) -> int | None:
    if not config["use_sliding_window"]:
        return None
    return window_of(config, index, slides_by_default=index >= config["max_window_layers"])


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return usual_layer(config, rope, qkv_bias=True, window=qwen_window(config, index))


FAMILY = Family(
    causal_class="Qwen2ForCausalLM",
    defaults={
        **USUAL_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    layer=_layer,
)
