"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and ordinary attention with rope on half of each head."""

from dataclasses import replace

from slicerl.model.families import deepseek_v3, family
from slicerl.model.families.family import Family
from slicerl.model.fields import ConfigJson
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    attention = replace(
        family.attention(config, rope),
        output_bias=False,
        qk_norm="head" if config["use_qk_norm"] else None,
    )
    return deepseek_v3.layer(config, attention, is_dense=index < config["first_k_dense_replace"])


FAMILY = Family(
    causal_classes=("Glm4MoeForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    },
    layer=_layer,
    fields=replace(
        deepseek_v3.FAMILY.fields, sizes=("intermediate_size", *deepseek_v3.EXPERT_SIZES)
    ),
    files=deepseek_v3.FAMILY.files,
    respell=lambda config: family.also_spelt(config, "n_routed_experts", "num_local_experts"),
    refusals=deepseek_v3.bad_layers,
    partial_rope=True,
    unused=family.draft_layers,
)
