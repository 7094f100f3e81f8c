"""Mixtral: Mistral's attention, and experts in every layer."""

from dataclasses import replace

from slicerl.model.families import family, mistral
from slicerl.model.fields import ConfigFields, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import ExpertsSpec, FileSpec, LayerSpec

_PUBLISHED = (
    (".mlp.", ".block_sparse_moe."),
    (".gate_proj.", ".w1."),
    (".down_proj.", ".w2."),
    (".up_proj.", ".w3."),
)


def experts(config: ConfigJson) -> ExpertsSpec:
    return ExpertsSpec(
        count=config["num_local_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        activation=family.activation(config),
    )


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return replace(mistral.FAMILY.layer(config, rope, index), mlp=experts(config))


FAMILY = replace(
    mistral.FAMILY,
    causal_classes=("MixtralForCausalLM",),
    defaults={
        **mistral.FAMILY.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=("intermediate_size", "num_local_experts", "num_experts_per_tok"),
        experts="num_local_experts",
    ),
    files=FileSpec(spellings=(_PUBLISHED, ()), expert_formats=("separate", "fused")),
    respell=lambda config: family.also_spelt(config, "num_local_experts", "num_experts"),
)
