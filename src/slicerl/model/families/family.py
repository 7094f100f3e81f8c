"""What a family's file provides, and the parts that most families read alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slicerl.model.fields import ACTIVATIONS, ConfigJson, head_sizes
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, LayerNames, LayerSpec, MlpSpec

USUAL_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
USUAL_NAMES = LayerNames(
    attention="self_attn",
    mlp="mlp",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
)


@dataclass(frozen=True, kw_only=True)
class Family:
    causal_class: str
    """The class in transformers that generates text."""
    defaults: Mapping[str, object]
    """What transformers assumes for a key that config.json leaves out."""
    layer: Callable[[ConfigJson, Rope, int], LayerSpec]
    """Describes the layer of a given number, from a config that has been checked."""


def usual_layer(
    config: ConfigJson,
    rope: Rope,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    window: int | None = None,
) -> LayerSpec:
    kv_heads, head_dim = head_sizes(config)
    attention = AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        window=window,
    )
    activation = ACTIVATIONS[config["hidden_act"]]
    return LayerSpec(
        attention=attention,
        mlp=MlpSpec(width=config["intermediate_size"], activation=activation, bias=mlp_bias),
        norm_eps=float(config["rms_norm_eps"]),
        names=USUAL_NAMES,
    )


def window_of(config: ConfigJson, index: int, *, slides_by_default: bool) -> int | None:
    """`layer_types` decides which layers have the window, where config.json lists them."""
    kinds = config.get("layer_types")
    slides = kinds[index] == "sliding_attention" if kinds else slides_by_default
    return config["sliding_window"] if slides else None
