"""Gemma 4: Gemma 3's norms, larger heads in the global layers, and a soft cap on the logits.

The small sizes have an embedding for each layer, and later layers that attend to earlier ones' keys
and values. One size has experts beside each MLP.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import family, gemma3
from slicerl.model.families.family import Family, LocalRope
from slicerl.model.fields import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    ConfigFields,
    ConfigJson,
    bad_expert_counts,
    head_sizes,
    not_whole,
    refused,
    wrong,
)
from slicerl.model.rope import Rope
from slicerl.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    FileSpec,
    LayerEmbeddingSpec,
    LayerSpec,
    MlpSpec,
)

_NAMES = replace(
    gemma3.NAMES,
    others=(
        ("per_layer.gate", "per_layer_input_gate"),
        ("per_layer.projection", "per_layer_projection"),
        ("per_layer.norm", "post_per_layer_input_norm"),
    ),
)
_NAMES_WITH_EXPERTS = replace(
    _NAMES,
    before_mlp=None,
    others=(
        *_NAMES.others,
        ("mlp.router", "router.proj"),
        ("mlp.router_scale", "router.scale"),
        ("mlp.expert_scale", "router.per_expert_scale"),
        ("mlp.experts", "experts"),
        ("mlp.shared_expert", "mlp"),
        ("mlp.before_shared", "pre_feedforward_layernorm"),
        ("mlp.after_shared", "post_feedforward_layernorm_1"),
        ("mlp.before_experts", "pre_feedforward_layernorm_2"),
        ("mlp.after_experts", "post_feedforward_layernorm_2"),
    ),
)
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_GLOBAL_FIELDS = {
    "head_dim": "global_head_dim",
    "num_key_value_heads": "num_global_key_value_heads",
}
_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")


def _layer(config: ConfigJson, rope: Rope, index: int) -> LayerSpec:
    attention = _attention(config, rope, index)
    activation, norm = ACTIVATIONS[config["hidden_activation"]], family.norm(config)
    is_wide = config["use_double_wide_mlp"] and attention.kv_layer is not None
    mlp = MlpSpec(width=config["intermediate_size"] * (2 if is_wide else 1), activation=activation)
    width = config["hidden_size_per_layer_input"]
    layer = LayerSpec(
        mixer=attention,
        mlp=mlp,
        norm=norm,
        names=_NAMES,
        per_layer=LayerEmbeddingSpec(width=width, activation=activation) if width else None,
        scales_output=True,
    )
    if not config["enable_moe_block"]:
        return layer
    experts = ExpertsSpec(
        count=config["num_experts"],
        chosen=config["top_k_experts"],
        width=config["moe_intermediate_size"],
        activation=activation,
        shared=mlp,
        norm=norm,
    )
    return replace(layer, mlp=experts, names=_NAMES_WITH_EXPERTS)


def _attention(config: ConfigJson, rope: Rope, index: int) -> AttentionSpec:
    kinds = config["layer_types"][: config["num_hidden_layers"]]
    kind, first_sharing = kinds[index], _first_sharing(config)
    lender = max(number for number in range(first_sharing) if kinds[number] == kind)
    kv_heads, head_dim = _heads(config, kind)
    return replace(
        family.windowed(config, rope, index),
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        values_from_keys=kind == FULL and bool(config["attention_k_eq_v"]),
        kv_layer=lender if index >= first_sharing else None,
        lends_kv=index == lender and kind in kinds[first_sharing:],
    )


def _heads(config: ConfigJson, kind: str) -> tuple[int, int]:
    """Returns the number of key-value heads in a type of layer, and their size."""
    kv_heads, head_dim = head_sizes(config)
    if kind == SLIDING:
        return kv_heads, head_dim
    has_own = config["attention_k_eq_v"] or config.get("per_layer_config")
    own = config["num_global_key_value_heads"] if has_own else None
    return own or kv_heads, config["global_head_dim"] or head_dim


def _first_sharing(config: ConfigJson) -> int:
    """Returns the number of the first layer that has no keys and values of its own."""
    return config["num_hidden_layers"] - config["num_kv_shared_layers"]


def _usual_type(config: ConfigJson, index: int) -> str:
    is_global = (index + 1) % 6 == 0 or index + 1 == config["num_hidden_layers"]
    return FULL if is_global else SLIDING


def _unused(config: ConfigJson, model: str = "model") -> list[str]:
    """The published files hold projections for layers that never compute keys or values."""
    return [
        f"{model}.layers.{number}.self_attn.{module}."
        for number in range(_first_sharing(config), config["num_hidden_layers"])
        for module in ("k_proj", "v_proj", "k_norm")
    ]


def _respell(config: ConfigJson) -> ConfigJson:
    """Later versions of transformers give the global layers' heads in `per_layer_config`."""
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _ROPES}
    by_layer = config.get("per_layer_config")
    if not isinstance(by_layer, dict):
        return config
    first = next(iter(by_layer.values()), None)
    own = first if isinstance(first, dict) else {}
    return config | {usual: own.get(name) for name, usual in _GLOBAL_FIELDS.items()}


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    sizes = [name for name in _GLOBAL_FIELDS.values() if config[name] is not None]
    if config["enable_moe_block"]:
        sizes += ["num_experts", "top_k_experts", "moe_intermediate_size"]
    errors = [*not_whole(config, *sizes)]
    errors += not_whole(config, "hidden_size_per_layer_input", "num_kv_shared_layers", least=0)
    yield from errors or _bad_proportions(config)
    cap = config.get("final_logit_softcapping")
    if cap is not None and (type(cap) not in (int, float) or not 0 < cap < math.inf):
        yield wrong(config, "final_logit_softcapping", "a positive number or null")


def _bad_proportions(config: ConfigJson) -> Iterator[InputError]:
    if config["enable_moe_block"]:
        yield from bad_expert_counts(config, "num_experts", "top_k_experts")
    if config["num_attention_heads"] % _heads(config, FULL)[0]:
        yield wrong(config, "num_global_key_value_heads", "a divisor of num_attention_heads")
    has_embeddings = config["hidden_size_per_layer_input"]
    if has_embeddings and config["vocab_size_per_layer_input"] != config["vocab_size"]:
        yield refused(config, "vocab_size_per_layer_input", "It must equal vocab_size.")
    kinds = FAMILY.layer_types(config)[: config["num_hidden_layers"]]
    if kinds[-1] != FULL:  # transformers would change it.
        yield wrong(config, "layer_types", f"a list that ends in {FULL}")
    if set(kinds[: max(0, _first_sharing(config))]) != set(kinds):
        yield wrong(config, "num_kv_shared_layers", "so few that each type of layer has keys")
    if by_layer := config.get("per_layer_config"):
        own = {name: config[usual] for name, usual in _GLOBAL_FIELDS.items() if config[usual]}
        expected = {str(number): own for number, kind in enumerate(kinds) if kind == FULL}
        given = by_layer.items() if isinstance(by_layer, dict) else ()
        if {str(number).lstrip("0") or "0": fields for number, fields in given} != expected:
            remedy = (
                "It may give only head_dim and num_key_value_heads, alike for all global layers."
            )
            yield refused(config, "per_layer_config", remedy)


FAMILY = Family(
    causal_classes=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    },
    layer=_layer,
    fields=ConfigFields(
        # Only the tokens of an image see each other both ways.
        fixed={"use_bidirectional_attention": ("vision",)},
        honoured=(
            "final_logit_softcapping",
            "num_experts",
            "per_layer_config",
            "use_bidirectional_attention",
        ),
        activation="hidden_activation",
    ),
    respell=_respell,
    refusals=_refusals,
    usual_type=_usual_type,
    local_rope=LocalRope(theta=10_000.0),
    partial_rope=True,
    in_transformers_4=False,
    rope_dim=lambda config, kind: _heads(config, kind)[1],
    unused=_unused,
    embedding_scale=gemma3.FAMILY.embedding_scale,
)
WRAPPER = replace(
    FAMILY,
    wraps=True,
    files=FileSpec(
        spellings=((("model.", "model.language_model."),),),
        carried=tuple(f"model.{tower}." for tower in _TOWERS),
        text_models=("model.language_model",),
    ),
    unused=lambda config: _unused(config, "model.language_model"),
)
