"""Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention, an MLP or experts. No rope."""

import math
from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import deepseek_v3, family
from slicerl.model.families.family import Family
from slicerl.model.fields import (
    ACTIVATIONS,
    FULL,
    LINEAR,
    ConfigFields,
    ConfigJson,
    not_whole,
    refused,
    wrong,
)
from slicerl.model.rope import Rope
from slicerl.model.spec import FileSpec, LayerNames, LayerSpec, MambaSpec, MlpSpec

_MLP, _EXPERTS = "mlp", "moe"
_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _EXPERTS}
_OLDER_TYPES = {"mamba": LINEAR, "attention": FULL}
_OLDER_FIELDS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_norm_epsilon": "rms_norm_eps",
}
_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])

_MIXER_NAMES = LayerNames(mixer="mixer", before_mixer="norm", before_mlp=None)
_MLP_NAMES = LayerNames(
    mlp="mixer",
    before_mixer=None,
    before_mlp="norm",
    others=(
        *deepseek_v3.expert_names("mixer"),
        ("mlp.to_latent", "mixer.fc1_latent_proj"),
        ("mlp.from_latent", "mixer.fc2_latent_proj"),
    ),
)
_IN_TRANSFORMERS = (("model.embed_tokens.", "model.embeddings."), ("model.norm.", "model.norm_f."))
_PUBLISHED = (*_IN_TRANSFORMERS, ("model.", "backbone."))
_RESAVED = (*_PUBLISHED, ("embeddings.", "embedding."))


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    kind, norm = config["layer_types"][index], family.norm(config)
    if kind in (FULL, LINEAR):
        mixer = family.attention(config, None) if kind == FULL else _mamba(config)
        return LayerSpec(mixer=mixer, mlp=None, norm=norm, names=_MIXER_NAMES)
    activation = ACTIVATIONS[config["mlp_hidden_act"]]
    mlp = MlpSpec(width=config["intermediate_size"], activation=activation, gated=False)
    if kind == _MLP:
        return LayerSpec(mixer=None, mlp=mlp, norm=norm, names=_MLP_NAMES)
    shared = replace(mlp, width=config["moe_shared_expert_intermediate_size"])
    experts = replace(deepseek_v3.experts(config, shared), latent=config["moe_latent_size"])
    return LayerSpec(mixer=None, mlp=experts, norm=norm, names=_MLP_NAMES)


def _mamba(config: ConfigJson) -> MambaSpec:
    return MambaSpec(
        key_heads=config["n_groups"],
        value_heads=config["mamba_num_heads"],
        key_dim=config["ssm_state_size"],
        value_dim=config["mamba_head_dim"],
        taps=config["conv_kernel"],
    )


def _respell(config: ConfigJson) -> ConfigJson:
    """Makes `layer_types` of a list or a pattern. transformers counts the layers by that."""
    config = config | {usual: config[old] for old, usual in _OLDER_FIELDS.items() if old in config}
    kinds = config.get("layers_block_type") or config.get("layer_types")
    pattern = config.get("hybrid_override_pattern", "ME*-")
    if kinds is None:
        if not isinstance(pattern, str) or not pattern or set(pattern) - _LETTERS.keys():
            raise wrong(config, "hybrid_override_pattern", f"made of {', '.join(_LETTERS)}")
        kinds = [_LETTERS[letter] for letter in pattern]
    if not isinstance(kinds, list) or not kinds:
        raise wrong({"layers_block_type": kinds}, "layers_block_type", "a list of layers' types")
    kinds = [_OLDER_TYPES.get(str(kind), kind) for kind in kinds]
    return config | {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    yield from deepseek_v3.bad_groups(config)
    if config["mamba_num_heads"] % config["n_groups"]:
        yield wrong(config, "mamba_num_heads", f"a multiple of n_groups ({config['n_groups']})")
    if config["moe_latent_size"] is not None:
        yield from not_whole(config, "moe_latent_size")
    limit = config.get("time_step_limit")
    if limit is not None and (list(limit) if isinstance(limit, tuple) else limit) not in _NO_LIMIT:
        yield refused(config, "time_step_limit", "Use a model whose time steps have no limit.")


_SIZES = {
    "intermediate_size": 21504,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
FAMILY = Family(
    causal_classes=("NemotronHForCausalLM",),
    defaults={
        **family.DEFAULTS,
        **_SIZES,
        "vocab_size": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "mlp_hidden_act": "relu2",
        "moe_latent_size": None,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    layer=_layer,
    fields=ConfigFields(
        sizes=tuple(_SIZES),
        numbers=("routed_scaling_factor",),
        fixed={
            **dict.fromkeys(
                ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), (False,)
            ),
            "mamba_hidden_act": ("silu", "swish"),
            "n_shared_experts": (1,),
            "residual_in_fp32": (False,),
            "sliding_window": (None,),
            "use_conv_bias": (True,),
        },
        layer_types=tuple(_LETTERS.values()),
        activation="mlp_hidden_act",
        experts="n_routed_experts",
    ),
    files=FileSpec(
        spellings=(_PUBLISHED, _RESAVED, _IN_TRANSFORMERS),
        expert_formats=("separate",),
        carried=("mtp.",),
    ),
    respell=_respell,
    refusals=_refusals,
)
