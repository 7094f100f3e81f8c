"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which of them are dense."""

from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import deepseek_v3
from slicerl.model.fields import ConfigJson, wrong
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerSpec

_DENSE, _SPARSE = "dense", "sparse"


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    kinds = config["mlp_layer_types"]
    is_dense = kinds[index] == _DENSE if kinds else index < config["first_k_dense_replace"]
    return deepseek_v3.layer(config, deepseek_v3.latent_attention(config, rope), is_dense=is_dense)


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    yield from deepseek_v3.FAMILY.refusals(config)
    kinds = config["mlp_layer_types"]
    if kinds is None:
        if config["first_k_dense_replace"] != 1:  # transformers would ignore it.
            yield wrong(config, "first_k_dense_replace", "1, unless there are mlp_layer_types")
    elif (
        not isinstance(kinds, list)
        or len(kinds) < config["num_hidden_layers"]
        or any(kind not in (_DENSE, _SPARSE) for kind in kinds)
    ):
        yield wrong(
            config, "mlp_layer_types", f'a list of "{_DENSE}" or "{_SPARSE}" for each layer'
        )


FAMILY = replace(
    deepseek_v3.FAMILY,
    causal_classes=("Glm4MoeLiteForCausalLM",),
    defaults={
        **deepseek_v3.FAMILY.defaults,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
    layer=_layer,
    refusals=_refusals,
)
