"""Gemma 3: five local layers to a global one, each with its own rope, and four norms in a layer."""

import math
from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family, LocalRope
from slicerl.model.fields import ACTIVATIONS, FULL, SLIDING, ConfigFields, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import FileSpec, LayerNames, LayerSpec, MlpSpec

NAMES = LayerNames(
    before_mlp="pre_feedforward_layernorm",
    after_mixer="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    scale = 1 / math.sqrt(config["query_pre_attn_scalar"])
    activation = ACTIVATIONS[config["hidden_activation"]]
    return LayerSpec(
        mixer=replace(family.windowed(config, rope, index), qk_norm="head", scale=scale),
        mlp=MlpSpec(width=config["intermediate_size"], activation=activation),
        norm=family.norm(config, plus_one=True),
        names=NAMES,
    )


def _usual_type(config: ConfigJson, index: int) -> str:
    return SLIDING if (index + 1) % config["sliding_window_pattern"] else FULL


FAMILY = Family(
    causal_classes=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=("intermediate_size", "sliding_window_pattern"),
        numbers=("query_pre_attn_scalar",),
        activation="hidden_activation",
    ),
    usual_type=_usual_type,
    local_rope=LocalRope(theta=10_000.0, key="rope_local_base_freq"),
    embedding_scale=lambda config: math.sqrt(config["hidden_size"]),
)
WRAPPER = replace(
    FAMILY,
    wraps=True,
    files=FileSpec(
        spellings=(
            (("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")),
            (("model.", "model.language_model."),),
        ),
        carried=(
            "vision_tower.",
            "multi_modal_projector.",
            "model.vision_tower.",
            "model.multi_modal_projector.",
        ),
        text_models=("model.language_model",),
    ),
)
