"""The maths of a model, read from its config.json. A field that changes the maths is honoured or refused by name."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from slicerl.errors import InputError, raise_all
from slicerl.model.rope import compute_rope, rope_settings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# What transformers assumes for a key that config.json leaves out.
_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _COMMON
    | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mistral": _COMMON
    | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
}
# From the name in transformers to the name of the same function in Levanter.
_ACTIVATIONS = {
    **{name: name for name in ("silu", "relu", "relu2", "gelu", "gelu_new", "quick_gelu", "tanh")},
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_new",
}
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


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder of the Llama kind. `rope_scale` multiplies the cosines and sines."""

    family: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    context: int
    window: int | None
    rope_frequencies: tuple[float, ...] = field(repr=False)
    rope_scale: float

    @classmethod
    def from_config(cls, config_json: dict[str, Any]) -> "Architecture":
        family = config_json.get("model_type")
        if not isinstance(family, str) or family not in _DEFAULTS:
            raise InputError(
                f"config.json has model_type = {json.dumps(family)}, which is not supported.",
                f"Use a model of one of these types: {', '.join(_DEFAULTS)}.",
            )
        config = _DEFAULTS[family] | config_json
        errors = [*_malformed(config), *_unsupported(config)]
        try:
            settings = rope_settings(config)
        except InputError as error:
            errors.append(error)
        raise_all(errors)

        kv_heads, head_dim = _head_sizes(config)
        rope = compute_rope(settings, head_dim, config["max_position_embeddings"])
        attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return cls(
            family=family,
            vocab_size=config["vocab_size"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=float(config["rms_norm_eps"]),
            activation=_ACTIVATIONS[config["hidden_act"]],
            tied=bool(config["tie_word_embeddings"]),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family == "qwen3",
            context=rope.context,
            window=_window(config),
            rope_frequencies=rope.frequencies,
            rope_scale=rope.scale,
        )

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under the name and in the shape that Hugging Face gives it."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {}
        for name, outputs, inputs, biased in (
            ("self_attn.q_proj", queries, self.hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.o_proj", self.hidden, queries, self.output_bias),
            ("mlp.gate_proj", self.intermediate, self.hidden, self.mlp_bias),
            ("mlp.up_proj", self.intermediate, self.hidden, self.mlp_bias),
            ("mlp.down_proj", self.hidden, self.intermediate, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if biased:
                layer[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (self.hidden,)

        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.hidden)}
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes["model.norm.weight"] = (self.hidden,)
        if not self.tied:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def check_length(self, tokens: int) -> list[InputError]:
        """What is wrong with sequences of this many tokens, prompt and replies together."""
        causes = []
        if tokens > self.context:
            causes.append(
                (self.context, f"the model's context (max_position_embeddings) is {self.context:,}")
            )
        if self.window is not None and tokens > self.window:
            limit = f"the model has a sliding_window of {self.window:,}, and longer sequences are not supported"
            causes.append((self.window, limit))
        return [
            InputError(
                f"A sequence can reach {tokens:,} tokens, but {cause}.",
                "Lower sampling.max_prompt_tokens, sampling.max_new_tokens or sampling.max_episode_tokens "
                f"so that a sequence has at most {most:,} tokens.",
            )
            for most, cause in causes
        ]


def _head_sizes(config: dict[str, Any]) -> tuple[int, int]:
    heads = config["num_attention_heads"]
    return config["num_key_value_heads"] or heads, config["head_dim"] or config[
        "hidden_size"
    ] // heads


def _window(config: dict[str, Any]) -> int | None:
    family = config["model_type"]
    if family == "llama" or (family != "mistral" and not config["use_sliding_window"]):
        return None
    if config.get("layer_types"):
        slides = "sliding_attention" in config["layer_types"]
    else:
        slides = family == "mistral" or config["max_window_layers"] < config["num_hidden_layers"]
    return config["sliding_window"] if slides else None


def _malformed(config: dict[str, Any]) -> Iterator[InputError]:
    def wrong(name: str, needed: str) -> InputError:
        return InputError(
            f"config.json has {name} = {json.dumps(config[name])}.", f"It must be {needed}."
        )

    sizes = [*_SIZES, *(name for name in _OPTIONAL_SIZES if config[name] is not None)]
    bad = [name for name in sizes if type(config[name]) is not int or config[name] < 1]
    yield from (wrong(name, "a positive whole number") for name in bad)
    if not bad:
        kv_heads, head_dim = _head_sizes(config)
        if config["num_attention_heads"] % kv_heads:
            yield wrong(
                "num_key_value_heads",
                f"a divisor of num_attention_heads ({config['num_attention_heads']})",
            )
        if head_dim % 2 or not head_dim:
            yield InputError(
                f"config.json gives a head_dim of {head_dim}.", "It must be even and positive."
            )
    if type(config["rms_norm_eps"]) not in (int, float) or not config["rms_norm_eps"] >= 0:
        yield wrong("rms_norm_eps", "a number that is not negative")
    yield from (
        wrong(name, "true or false")
        for name in _SWITCHES
        if config.get(name) not in (None, True, False)
    )
    if not isinstance(config.get("sliding_window"), int | None):
        yield wrong("sliding_window", "a whole number or null")
    if config.get("use_sliding_window") and not isinstance(config.get("max_window_layers", 0), int):
        yield wrong("max_window_layers", "a whole number")


def _unsupported(config: dict[str, Any]) -> Iterator[InputError]:
    def refused(name: str, remedy: str) -> InputError:
        return InputError(
            f"config.json has {name} = {json.dumps(config[name])}, which is not supported.", remedy
        )

    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    causal, classes = f"{config['model_type'].capitalize()}ForCausalLM", config.get("architectures")
    if classes and not (
        isinstance(classes, list) and causal.lower() in [str(name).lower() for name in classes]
    ):
        yield refused("architectures", f"Use a model that generates text: {causal}.")
    if config.get("quantization_config"):
        yield InputError(
            "config.json has a quantization_config, and quantised weights cannot be trained.",
            "Use the model that this one was quantised from.",
        )
    if str(config["hidden_act"]) not in _ACTIVATIONS:
        yield refused("hidden_act", f"Use a model with one of {', '.join(_ACTIVATIONS)}.")
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(
        kind not in ("full_attention", "sliding_attention") for kind in kinds
    ):
        yield refused(
            "layer_types", "Use a model whose layers are all full_attention or sliding_attention."
        )
    if config.get("is_causal") is False:
        yield refused("is_causal", "Use a causal language model.")
    yield from (
        refused(name, "Use a model without it.") for name in _MUST_BE_OFF if config.get(name)
    )
