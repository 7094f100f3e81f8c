"""MiniMax-M2: Mixtral's files, a sigmoid router, a QK norm over all heads, and a partial rope."""

from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import family, mixtral
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, ConfigJson, not_whole, refused
from slicerl.model.rope import Rope
from slicerl.model.spec import LayerNames, LayerSpec, SigmoidRouter

_NAMES = LayerNames(
    others=(("mlp.router", "mlp.gate"), ("mlp.selection_bias", "mlp.e_score_correction_bias"))
)


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    return LayerSpec(
        mixer=replace(family.attention(config, rope), qk_norm="whole"),
        mlp=replace(mixtral.experts(config), sigmoid=SigmoidRouter()),
        norm=family.norm(config),
        names=_NAMES,
    )


def _respell(config: ConfigJson) -> ConfigJson:
    config = mixtral.FAMILY.respell(config)
    rotated, head_dim = config.get("rotary_dim"), config.get("head_dim", 128)
    if type(rotated) is int and type(head_dim) is int and head_dim > 0:
        return {"partial_rotary_factor": rotated / head_dim} | config
    return config


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    if config.get("rotary_dim") is not None:
        yield from not_whole(config, "rotary_dim")
    kinds = config.get("attn_type_list") or []
    if not isinstance(kinds, list) or any(kind != 1 for kind in kinds):
        yield refused(config, "attn_type_list", "Use a model with full attention in every layer.")


FAMILY = Family(
    causal_classes=("MiniMaxM2ForCausalLM",),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5_000_000.0,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    layer=_layer,
    fields=replace(
        mixtral.FAMILY.fields,
        fixed={
            "attention_bias": (False,),
            "qk_norm_type": ("per_layer",),
            "scoring_func": ("sigmoid",),
            "shared_intermediate_size": (0,),
            "sliding_window": (None,),
            "use_qk_norm": (True,),
            "use_routing_bias": (True,),
        },
        layer_types=(FULL,),
    ),
    files=mixtral.FAMILY.files,
    respell=_respell,
    refusals=_refusals,
    partial_rope=True,
)
