"""Qwen3.5: three delta-rule layers to one of gated attention, with rope on part of a head."""

from collections.abc import Iterator
from dataclasses import replace

from slicerl.errors import InputError
from slicerl.model.families import family
from slicerl.model.families.family import Family
from slicerl.model.fields import FULL, LINEAR, ConfigFields, ConfigJson, wrong
from slicerl.model.rope import Rope
from slicerl.model.spec import DeltaSpec, ExpertsSpec, FileSpec, LayerNames, LayerSpec, MlpSpec

SIZES = (
    "full_attention_interval",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)
_WRAPPED = (("model.", "model.language_model."),)
_CARRIED = ("model.visual.", "mtp.")
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")


def layer(config: ConfigJson, rope: Rope, index: int, mlp: MlpSpec | ExpertsSpec) -> LayerSpec:
    norm = family.norm(config, plus_one=True)
    if config["layer_types"][index] == FULL:
        attention = replace(family.attention(config, rope), qk_norm="head", gated=True)
        return LayerSpec(mixer=attention, mlp=mlp, norm=norm)
    delta = DeltaSpec(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    return LayerSpec(mixer=delta, mlp=mlp, norm=norm, names=LayerNames(mixer="linear_attn"))


def _respell(config: ConfigJson) -> ConfigJson:
    """Drops the rope's fields for images. For text its three axes are equal, so it is plain."""
    plain = dict(config)
    for key in "rope_parameters", "rope_scaling":
        if isinstance(rope := config.get(key), dict):
            plain[key] = {name: rope[name] for name in rope if name not in _FOR_IMAGES}
    return plain


def _refusals(config: ConfigJson) -> Iterator[InputError]:
    key_heads = config["linear_num_key_heads"]
    if config["linear_num_value_heads"] % key_heads:
        needed = f"a multiple of linear_num_key_heads ({key_heads})"
        yield wrong(config, "linear_num_value_heads", needed)


def _usual_type(config: ConfigJson, index: int) -> str:
    return LINEAR if (index + 1) % config["full_attention_interval"] else FULL


def wrapper(text: Family) -> Family:
    """Returns the multimodal family that wraps the family `text`."""
    # AutoModelForCausalLM loads a wrapper's files into the text model's own class.
    places = ("model.language_model", "model")
    files = replace(text.files, spellings=(_WRAPPED,), text_models=places)
    return replace(text, wraps=True, files=files)


FAMILY = Family(
    causal_classes=("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    defaults={
        **family.DEFAULTS,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    layer=lambda config, rope, index: layer(config, rope, index, family.mlp(config)),
    fields=ConfigFields(
        sizes=("intermediate_size", *SIZES),
        fixed={
            "hidden_act": ("silu", "swish"),
            "output_gate_type": ("swish", "silu"),
            "attn_output_gate": (True,),
        },
        layer_types=(FULL, LINEAR),
    ),
    files=FileSpec(spellings=((), _WRAPPED), carried=_CARRIED),
    respell=_respell,
    refusals=_refusals,
    usual_type=_usual_type,
    partial_rope=True,
    in_transformers_4=False,
)
WRAPPER = wrapper(FAMILY)
