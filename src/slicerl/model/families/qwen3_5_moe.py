"""Qwen3.5-MoE: Qwen3.5 with routed experts and a shared one in every layer."""

from dataclasses import replace

from slicerl.model.families import family, qwen3_5
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import ExpertsSpec, LayerSpec, MlpSpec

_SIZES = {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_FIXED = {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    activation = family.activation(config)
    experts = ExpertsSpec(
        count=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        activation=activation,
        shared=MlpSpec(width=config["shared_expert_intermediate_size"], activation=activation),
        shared_gate=True,
    )
    return qwen3_5.layer(config, rope, index, experts)


FAMILY = replace(
    qwen3_5.FAMILY,
    causal_classes=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
    defaults={
        **qwen3_5.FAMILY.defaults,
        **_SIZES,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
    },
    layer=_layer,
    fields=replace(
        qwen3_5.FAMILY.fields,
        sizes=(*qwen3_5.SIZES, *_SIZES),
        fixed={**qwen3_5.FAMILY.fields.fixed, **_FIXED},
        experts="num_experts",
    ),
    files=replace(qwen3_5.FAMILY.files, expert_formats=("fused", "separate")),
)
WRAPPER = qwen3_5.wrapper(FAMILY)
