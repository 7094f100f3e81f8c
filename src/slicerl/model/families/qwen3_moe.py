"""Qwen3-MoE: Qwen3's attention, and experts in all layers or some. A window is in all or none."""

from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigFields, ConfigJson, wrong
from slicerl.model.rope import Rope
from slicerl.model.spec import ExpertsSpec, FileSpec, LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    attention = replace(family.attention(config, rope), qk_norm="head", window=window)
    if index in (config["mlp_only_layers"] or ()) or (index + 1) % config["decoder_sparse_step"]:
        return LayerSpec(mixer=attention, mlp=family.mlp(config), norm=family.norm(config))
    experts = ExpertsSpec(
        count=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        activation=family.activation(config),
        normalised=bool(config["norm_topk_prob"]),
    )
    return LayerSpec(mixer=attention, mlp=experts, norm=family.norm(config))


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    dense = config["mlp_only_layers"] or []
    if not isinstance(dense, list) or any(type(index) is not int for index in dense):
        yield wrong(config, "mlp_only_layers", "a list of layers' numbers")


FAMILY = Family(
    causal_classes=("Qwen3MoeForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=(
            "intermediate_size",
            "moe_intermediate_size",
            "decoder_sparse_step",
            "num_experts",
            "num_experts_per_tok",
        ),
        experts="num_experts",
    ),
    files=FileSpec(expert_formats=("separate", "fused")),
    respell=lambda config: family.also_spelt(config, "num_experts", "num_local_experts"),
    refusals=_refusals,
)
