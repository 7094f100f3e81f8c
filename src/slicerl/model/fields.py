"""Checks a model's config.json. A field that changes the maths is honoured or refused by name."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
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
"""Maps each activation function's name in transformers to its name in Levanter."""

_MOST_LAYERS = 10_000
_MOST_EXPERTS = 4096
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")
_SWITCHES = (
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "use_sliding_window",
    "norm_topk_prob",
    "use_qk_norm",
    "rope_interleave",
    "attention_k_eq_v",
    "enable_moe_block",
    "use_double_wide_mlp",
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
_MUST_BE_OFF = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)


@dataclass(frozen=True, kw_only=True)
class ConfigFields:
    """The fields of config.json that one family reads, beyond those that all families share."""

    sizes: tuple[str, ...] = ("intermediate_size",)
    """Fields that must be positive whole numbers."""
    numbers: tuple[str, ...] = ()
    """Fields that must be positive numbers."""
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Fields that are honoured only at these values, or left out."""
    honoured: tuple[str, ...] = ()
    """Fields that other families refuse."""
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    activation: str = "hidden_act"
    """The field that names the activation function."""
    experts: str | None = None
    """The field that counts the experts, if the family has any."""
    quantisation: str | None = None
    """A `quant_method`, beside FP8, whose weights are widened as they are read."""


def head_sizes(config: ConfigJson) -> tuple[int, int]:
    """Returns the number of key-value heads, and the size of a head."""
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"] or heads
    return kv_heads, config["head_dim"] or config["hidden_size"] // heads


def malformed(config: ConfigJson, own: ConfigFields) -> Iterator[InputError]:
    """Yields an error for each field of the wrong type or size."""
    yield from list(_bad_sizes(config, own.sizes)) or _bad_proportions(config, own)
    for name in own.numbers:
        if type(config[name]) not in (int, float) or not 0 < config[name] < math.inf:
            yield wrong(config, name, "a positive number")
    if type(config["rms_norm_eps"]) not in (int, float) or not config["rms_norm_eps"] >= 0:
        yield wrong(config, "rms_norm_eps", "a number that is not negative")
    for name in _SWITCHES:
        if config.get(name) not in (None, True, False):
            yield wrong(config, name, "true or false")
    if not isinstance(config.get("sliding_window"), int | None):
        yield wrong(config, "sliding_window", "a whole number or null")
    if config.get("use_sliding_window") and not isinstance(config.get("max_window_layers", 0), int):
        yield wrong(config, "max_window_layers", "a whole number")


def unsupported(
    config: ConfigJson, own: ConfigFields, causal_classes: Collection[str]
) -> Iterator[InputError]:
    """Yields an error for each well-formed field that slicerl cannot honour."""
    classes = config.get("architectures")
    if classes and not any(_lists_class(classes, wanted) for wanted in causal_classes):
        remedy = f"Use a model that generates text: {' or '.join(causal_classes)}."
        yield refused(config, "architectures", remedy)
    yield from _unreadable_quantisation(config, own)
    if str(config[own.activation]) not in ACTIVATIONS:
        yield refused(config, own.activation, f"Use a model with one of {', '.join(ACTIVATIONS)}.")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind not in own.layer_types for kind in kinds):
        remedy = f"Use a model whose layers are all {' or '.join(own.layer_types)}."
        yield refused(config, "layer_types", remedy)
    if config.get("is_causal") is False:
        yield refused(config, "is_causal", "Use a causal language model.")
    for name in _MUST_BE_OFF if own.experts else (*_MUST_BE_OFF, *_EXPERT_COUNTS):
        if config.get(name) and name not in own.honoured:
            yield refused(config, name, "Use a model without it.")
    for name, honoured in own.fixed.items():
        if config.get(name) not in (None, *honoured):
            yield refused(config, name, f"Use a model in which it is {json.dumps(honoured[0])}.")


def fp8_block(config: ConfigJson) -> tuple[int, int] | None:
    """Returns the size of the blocks that share a scale, if a checked config's weights are FP8."""
    quantised = config.get("quantization_config") or {}
    if quantised.get("quant_method") != "fp8":
        return None
    rows, columns = quantised["weight_block_size"]
    return rows, columns


def _unreadable_quantisation(config: ConfigJson, own: ConfigFields) -> Iterator[InputError]:
    quantised = config.get("quantization_config")
    method = quantised.get("quant_method") if isinstance(quantised, dict) else None
    remedy = "Use the model that this one was quantised from."
    if quantised and method == "fp8":
        block = quantised.get("weight_block_size")
        is_pair = isinstance(block, list) and len(block) == 2
        if not is_pair or any(type(size) is not int or size < 1 for size in block):
            cause = "config.json's quantization_config has no weight_block_size of two sizes."
            yield InputError(f"{cause} FP8 is read only with a scale for each block.", remedy)
        if quantised.get("activation_scheme", "dynamic") != "dynamic":
            cause = (
                "config.json's quantization_config has an activation_scheme that is not dynamic."
            )
            yield InputError(cause, remedy)
    elif quantised and (method is None or method != own.quantisation):
        yield InputError(
            "config.json has a quantization_config, and quantised weights cannot be trained.",
            f"{remedy} Block-scaled FP8 can be read too.",
        )


def not_a_scorer(config: ConfigJson) -> Iterator[InputError]:
    """Yields an error unless the model gives one score for a sequence."""
    classes = config.get("architectures")
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 1)
    if classes and "ForSequenceClassification" not in str(classes):
        yield refused(config, "architectures", "Use a ...ForSequenceClassification model.")
    elif count != 1:
        cause = f"config.json gives {count!r:.20} labels, and a reward is one number."
        yield InputError(cause, "Use a model with one label.")


def not_whole(config: ConfigJson, *names: str, least: int = 1) -> Iterator[InputError]:
    """Yields an error for each of these fields that is no whole number of at least `least`."""
    for name in names:
        if type(config[name]) is not int or config[name] < least:
            needed = "a positive whole number" if least else "a whole number that is not negative"
            yield wrong(config, name, needed)


def _bad_sizes(config: ConfigJson, own: tuple[str, ...]) -> Iterator[InputError]:
    given = [name for name in _OPTIONAL_SIZES if config[name] is not None]
    return not_whole(config, *_SIZES, *own, *given)


def _bad_proportions(config: ConfigJson, own: ConfigFields) -> Iterator[InputError]:
    heads = config["num_attention_heads"]
    kv_heads, head_dim = head_sizes(config)
    if heads % kv_heads:
        yield wrong(config, "num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2 or not head_dim:
        cause = f"config.json gives a head_dim of {head_dim}."
        yield InputError(cause, "It must be even and positive.")
    layers = config["num_hidden_layers"]
    if layers > _MOST_LAYERS:
        yield wrong(config, "num_hidden_layers", f"at most {_MOST_LAYERS:,}")
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and 0 < len(kinds) < layers:
        yield wrong(config, "layer_types", f"a list with an entry for each of the {layers} layers")
    if own.experts:
        yield from bad_expert_counts(config, own.experts, "num_experts_per_tok")


def bad_expert_counts(config: ConfigJson, count: str, chosen: str) -> Iterator[InputError]:
    """Yields an error unless the fields that count all experts and the chosen ones agree."""
    if config[count] > _MOST_EXPERTS:
        yield wrong(config, count, f"at most {_MOST_EXPERTS:,}")
    if config[chosen] > config[count]:
        yield wrong(config, chosen, f"at most {count} ({config[count]})")
    for name in _EXPERT_COUNTS:
        if config.get(name, config[count]) != config[count]:
            yield wrong(config, name, f"equal to {count} ({config[count]})")


def _lists_class(classes: object, wanted: str) -> bool:
    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    return isinstance(classes, list) and any(str(n).lower() == wanted.lower() for n in classes)


def wrong(config: ConfigJson, name: str, needed: str) -> InputError:
    """Returns the error for a malformed field. `needed` completes "It must be ..."."""
    cause = f"config.json has {name} = {json.dumps(config[name])}."
    return InputError(cause, f"It must be {needed}.")


def refused(config: ConfigJson, name: str, remedy: str) -> InputError:
    """Returns the error for a field whose value slicerl cannot honour."""
    cause = f"config.json has {name} = {json.dumps(config[name])}, which is not supported."
    return InputError(cause, remedy)
