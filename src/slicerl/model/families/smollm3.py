"""SmolLM3: Llama, with no rope in every fourth layer. Those layers may have a window."""

from collections.abc import Iterator

from slicerl.errors import InputError
from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, SLIDING, ConfigFields, ConfigJson, wrong
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _has_rope(config: ConfigJson, index: int) -> bool:
    if config["no_rope_layers"] is None:
        return bool((index + 1) % config["no_rope_layer_interval"])
    return bool(config["no_rope_layers"][index])  # Despite the name, 1 means rope.


def _usual_type(config: ConfigJson, index: int) -> str:
    return SLIDING if config["use_sliding_window"] and not _has_rope(config, index) else FULL


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    attention = family.windowed(config, rope if _has_rope(config, index) else None, index)
    mlp = family.mlp(config, bias=bool(config.get("mlp_bias")))
    return LayerSpec(mixer=attention, mlp=mlp, norm=family.norm(config))


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    listed = config["no_rope_layers"]
    layers = config["num_hidden_layers"]
    if listed is None:
        return
    if not isinstance(listed, list) or len(listed) < layers or any(n not in (0, 1) for n in listed):
        yield wrong(config, "no_rope_layers", f"a list with 0 or 1 for each of the {layers} layers")


FAMILY = Family(
    causal_classes=("SmolLM3ForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    layer=_layer,
    fields=ConfigFields(sizes=("intermediate_size", "no_rope_layer_interval")),
    refusals=_refusals,
    usual_type=_usual_type,
)
