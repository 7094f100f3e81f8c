"""Checks a model's config.json. A field that changes the maths is honoured or refused by name."""

import json
from collections.abc import Iterator
from typing import Any

from slicerl.errors import InputError

type ConfigJson = dict[str, Any]

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "quick_gelu": "quick_gelu",
    "tanh": "tanh",
}
"""From the name in transformers to the name of the same function in Levanter."""

MOST_LAYERS = 10_000

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")
_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_MUST_BE_OFF = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "num_experts",
    "num_local_experts",
    "rope_interleaved",
    "use_bidirectional_attention",
)


def head_sizes(config: ConfigJson) -> tuple[int, int]:
    """The number of key-value heads, and the size of a head."""
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"] or heads
    return kv_heads, config["head_dim"] or config["hidden_size"] // heads


def malformed(config: ConfigJson) -> Iterator[InputError]:
    yield from list(_bad_sizes(config)) or _bad_proportions(config)
    if type(config["rms_norm_eps"]) not in (int, float) or not config["rms_norm_eps"] >= 0:
        yield _wrong(config, "rms_norm_eps", "a number that is not negative")
    for name in _SWITCHES:
        if config.get(name) not in (None, True, False):
            yield _wrong(config, name, "true or false")
    if not isinstance(config.get("sliding_window"), int | None):
        yield _wrong(config, "sliding_window", "a whole number or null")
    if config.get("use_sliding_window") and not isinstance(config.get("max_window_layers", 0), int):
        yield _wrong(config, "max_window_layers", "a whole number")


def unsupported(config: ConfigJson, causal_class: str) -> Iterator[InputError]:
    classes = config.get("architectures")
    if classes and not _lists(classes, causal_class):
        yield _refused(config, "architectures", f"Use a model that generates text: {causal_class}.")
    if config.get("quantization_config"):
        yield InputError(
            "config.json has a quantization_config, and quantised weights cannot be trained.",
            "Use the model that this one was quantised from.",
        )
    if str(config["hidden_act"]) not in ACTIVATIONS:
        yield _refused(config, "hidden_act", f"Use a model with one of {', '.join(ACTIVATIONS)}.")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind not in _LAYER_TYPES for kind in kinds):
        remedy = f"Use a model whose layers are all {' or '.join(_LAYER_TYPES)}."
        yield _refused(config, "layer_types", remedy)
    if config.get("is_causal") is False:
        yield _refused(config, "is_causal", "Use a causal language model.")
    for name in _MUST_BE_OFF:
        if config.get(name):
            yield _refused(config, name, "Use a model without it.")


def _bad_sizes(config: ConfigJson) -> Iterator[InputError]:
    for name in (*_SIZES, *_OPTIONAL_SIZES):
        value = config[name]
        is_left_out = value is None and name in _OPTIONAL_SIZES
        if not is_left_out and (type(value) is not int or value < 1):
            yield _wrong(config, name, "a positive whole number")


def _bad_proportions(config: ConfigJson) -> Iterator[InputError]:
    heads = config["num_attention_heads"]
    kv_heads, head_dim = head_sizes(config)
    if heads % kv_heads:
        yield _wrong(config, "num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2 or not head_dim:
        cause = f"config.json gives a head_dim of {head_dim}."
        yield InputError(cause, "It must be even and positive.")
    layers = config["num_hidden_layers"]
    if layers > MOST_LAYERS:
        yield _wrong(config, "num_hidden_layers", f"at most {MOST_LAYERS:,}")
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and 0 < len(kinds) < layers:
        yield _wrong(config, "layer_types", f"a list with an entry for each of the {layers} layers")


def _lists(classes: object, wanted: str) -> bool:
    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    return isinstance(classes, list) and any(str(n).lower() == wanted.lower() for n in classes)


def _wrong(config: ConfigJson, name: str, needed: str) -> InputError:
    cause = f"config.json has {name} = {json.dumps(config[name])}."
    return InputError(cause, f"It must be {needed}.")


def _refused(config: ConfigJson, name: str, remedy: str) -> InputError:
    cause = f"config.json has {name} = {json.dumps(config[name])}, which is not supported."
    return InputError(cause, remedy)
