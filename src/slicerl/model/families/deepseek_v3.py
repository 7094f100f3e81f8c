"""DeepSeek-V3 and Kimi K2: latent attention, a few dense layers, and then a sigmoid router."""

import math
from collections.abc import Iterator

from slicerl.errors import InputError
from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, ConfigFields, ConfigJson, not_whole, refused, wrong
from slicerl.model.rope import Rope, rope_parameters, yarn_magnitude
from slicerl.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    FileSpec,
    LatentSpec,
    LayerNames,
    LayerSpec,
    MlpSpec,
    NormSpec,
    SigmoidRouter,
)

EXPERT_SIZES = (
    "moe_intermediate_size",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
)
FIXED = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
_LATENT_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_LATENT_NORM = NormSpec(eps=1e-6)
"""transformers does not apply `rms_norm_eps` to the latents."""
_MOST_DRAFT_LAYERS = 64


def expert_names(block: str) -> tuple[tuple[str, str], ...]:
    return (
        ("mlp.router", f"{block}.gate"),
        ("mlp.selection_bias", f"{block}.gate.e_score_correction_bias"),
        ("mlp.shared_expert", f"{block}.shared_experts"),
    )


def experts(config: ConfigJson, shared: MlpSpec) -> ExpertsSpec:
    """Returns a sigmoid router's experts, which are like the `shared` one but for their width."""
    return ExpertsSpec(
        count=config["n_routed_experts"],
        chosen=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        activation=shared.activation,
        gated=shared.gated,
        sigmoid=SigmoidRouter(
            groups=config["n_group"],
            open_groups=config["topk_group"],
            scale=config["routed_scaling_factor"],
        ),
        normalised=bool(config["norm_topk_prob"]),
        shared=shared,
    )


def layer(config: ConfigJson, attention: AttentionSpec, *, is_dense: bool) -> LayerSpec:
    norm = family.norm(config)
    if is_dense:
        return LayerSpec(mixer=attention, mlp=family.mlp(config), norm=norm)
    width = config["moe_intermediate_size"] * config["n_shared_experts"]
    mlp = experts(config, MlpSpec(width=width, activation=family.activation(config)))
    names = LayerNames(others=expert_names("mlp"))
    return LayerSpec(mixer=attention, mlp=mlp, norm=norm, names=names)


def latent_attention(config: ConfigJson, rope: Rope) -> LatentSpec:
    key_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    scale = 1 / math.sqrt(key_dim)
    scaling = rope_parameters(config)
    if scaling["rope_type"] != "default" and scaling.get("mscale_all_dim"):
        scale *= yarn_magnitude(scaling.get("factor") or 1, scaling["mscale_all_dim"]) ** 2
    return LatentSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_attention_heads"],
        head_dim=max(key_dim, config["v_head_dim"]),
        rope=rope,
        scale=scale,
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        rank=config["kv_lora_rank"],
        query_rank=config["q_lora_rank"],
        plain_dim=config["qk_nope_head_dim"],
        rope_dim=config["qk_rope_head_dim"],
        value_dim=config["v_head_dim"],
        interleaved=bool(config["rope_interleave"]),
        latent_norm=_LATENT_NORM,
    )


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    is_dense = index < config["first_k_dense_replace"]
    return layer(config, latent_attention(config, rope), is_dense=is_dense)


def bad_groups(config: ConfigJson) -> Iterator[InputError]:
    """Yields an error unless the open groups hold enough experts for a token."""
    count, groups = config["n_routed_experts"], config["n_group"]
    if count % groups or count < 2 * groups:
        needed = f"a divisor of n_routed_experts ({count}) that leaves two or more in a group"
        yield wrong(config, "n_group", needed)
    elif not config["num_experts_per_tok"] <= config["topk_group"] * count // groups <= count:
        needed = f"at most n_group ({groups}), and enough groups to hold num_experts_per_tok"
        yield wrong(config, "topk_group", needed)


def bad_layers(config: ConfigJson) -> Iterator[InputError]:
    """Yields an error for each field that counts dense or draft layers, or groups, and is wrong."""
    errors = list(not_whole(config, "first_k_dense_replace", "num_nextn_predict_layers", least=0))
    yield from errors
    if not errors and config["num_nextn_predict_layers"] > _MOST_DRAFT_LAYERS:
        yield wrong(config, "num_nextn_predict_layers", f"at most {_MOST_DRAFT_LAYERS}")
    yield from bad_groups(config)


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    yield from bad_layers(config)
    if config["q_lora_rank"] is not None:
        yield from not_whole(config, "q_lora_rank")
    if config["kv_lora_rank"] % 2:
        yield wrong(config, "kv_lora_rank", "even")
    if config["num_key_value_heads"] not in (None, config["num_attention_heads"]):
        yield refused(config, "num_key_value_heads", "It must equal num_attention_heads.")


def _respell(config: ConfigJson) -> ConfigJson:
    """The rope turns a part of its own, whose size transformers takes for `head_dim`."""
    config = family.also_spelt(config, "n_routed_experts", "num_local_experts")
    return config | {"head_dim": config.get("qk_rope_head_dim", 64)}


FAMILY = Family(
    causal_classes=("DeepseekV3ForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=("intermediate_size", *EXPERT_SIZES, *_LATENT_SIZES),
        numbers=("routed_scaling_factor",),
        fixed=FIXED,
        layer_types=(FULL,),
        experts="n_routed_experts",
    ),
    files=FileSpec(expert_formats=("separate", "fused")),
    respell=_respell,
    refusals=_refusals,
    unused=family.draft_layers,
)
