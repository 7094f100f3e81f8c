"""Granite with experts. It has multipliers on the embedding, scores, residuals and logits."""

from dataclasses import replace

from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigFields, ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import ExpertsSpec, FileSpec, LayerNames, LayerSpec

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
_PUBLISHED = (
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.weight", ".router.layer.weight"),
)


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return LayerSpec(
        mixer=replace(family.attention(config, rope), scale=config["attention_multiplier"]),
        mlp=ExpertsSpec(
            count=config["num_local_experts"],
            chosen=config["num_experts_per_tok"],
            width=config["intermediate_size"],
            activation=family.activation(config),
        ),
        norm=family.norm(config),
        names=LayerNames(mlp="block_sparse_moe", others=()),
        residual_scale=config["residual_multiplier"],
    )


FAMILY = Family(
    causal_classes=("GraniteMoeForCausalLM",),
    defaults={
        **family.DEFAULTS,
        **dict.fromkeys(_MULTIPLIERS, 1.0),
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=("intermediate_size", "num_local_experts", "num_experts_per_tok"),
        numbers=_MULTIPLIERS,
        experts="num_local_experts",
    ),
    files=FileSpec(spellings=(_PUBLISHED, ())),
    embedding_scale=lambda config: config["embedding_multiplier"],
    logit_scale=lambda config: 1 / config["logits_scaling"],
)
