"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp."""

from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, SLIDING, ConfigFields, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import Clamp, ExpertsSpec, FileSpec, LayerNames, LayerSpec

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return LayerSpec(
        mixer=replace(family.windowed(config, rope, index), sinks=True),
        mlp=ExpertsSpec(
            count=config["num_local_experts"],
            chosen=config["num_experts_per_tok"],
            width=config["intermediate_size"],
            activation=family.activation(config),
            bias=True,
            clamp=Clamp(slope=config["swiglu_alpha"], limit=config["swiglu_limit"]),
        ),
        norm=family.norm(config),
        names=LayerNames(others=()),
    )


def _respell(config: ConfigJson) -> ConfigJson:
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _YARN}
    return family.also_spelt(config, "num_local_experts", "num_experts")


FAMILY = Family(
    causal_classes=("GptOssForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "max_position_embeddings": 131072,
        "rope_theta": 150_000.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=("intermediate_size", "num_local_experts", "num_experts_per_tok"),
        numbers=("swiglu_alpha", "swiglu_limit"),
        fixed={"hidden_act": ("silu", "swish")},
        experts="num_local_experts",
        quantisation="mxfp4",
    ),
    files=FileSpec(expert_formats=("interleaved", "mxfp4")),
    respell=_respell,
    usual_type=lambda config, index: FULL if index % 2 else SLIDING,
)
