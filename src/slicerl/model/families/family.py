"""The `Family` that each family's file defines, and the parts of a layer that most read alike."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from slicerl.errors import InputError
from slicerl.model.fields import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    ConfigFields,
    ConfigJson,
    head_sizes,
    malformed,
    unsupported,
    wrong,
)
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, FileSpec, LayerSpec, MlpSpec, NormSpec

DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
"""The defaults of transformers that most families share."""

# In a multimodal config, these fields stand beside `text_config` and not in it.
_WRAPPER_FIELDS = ("architectures", "quantization_config", "tie_word_embeddings")


@dataclass(frozen=True, kw_only=True)
class LocalRope:
    """The separate rope of layers with a window, to which `rope_scaling` does not apply."""

    theta: float
    key: str | None = None
    """The field in which transformers 4 gives its theta, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """Says how to read the config.json and the files of one `model_type`."""

    causal_classes: tuple[str, ...]
    """The classes in transformers that generate text.

    A wrapper and its text model accept each other's. Tools that prune a model leave the old class
    in config.json, and transformers goes by `model_type`.
    """
    defaults: Mapping[str, object]
    """What transformers assumes for a key that config.json leaves out."""
    layer: Callable[[ConfigJson, Rope, int], LayerSpec]
    """Describes the layer of a given number, from a checked config that has `layer_types`."""
    fields: ConfigFields = field(default_factory=ConfigFields)
    files: FileSpec = field(default_factory=FileSpec)
    wraps: bool = False
    """Whether the text model is one part of several, with its fields under `text_config`."""
    respell: Callable[[ConfigJson], ConfigJson] = lambda config: config
    """Rewrites the family's unusual spellings into the usual ones, before any check."""
    refusals: Callable[[ConfigJson], Iterator[InputError]] = lambda config: iter(())
    """Checks that `fields` cannot express. They run only on an otherwise sound config."""
    usual_type: Callable[[ConfigJson, int], str] = lambda config, index: FULL
    """The type of a layer, where config.json has no `layer_types`."""
    local_rope: LocalRope | None = None
    partial_rope: bool = False
    """Whether the rope may rotate only a part of each head."""
    in_transformers_4: bool = True
    """Whether that version may load it, so that an export must spell the rope in its way too."""
    rope_dim: Callable[[ConfigJson, str], int] = lambda config, kind: head_sizes(config)[1]
    """The size of the heads that the rope of a type of layer turns."""
    unused: Callable[[ConfigJson], Iterable[str]] = lambda config: ()
    """More prefixes for `FileSpec.carried`, which depend on the config."""
    embedding_scale: Callable[[ConfigJson], float] = lambda config: 1.0
    logit_scale: Callable[[ConfigJson], float] = lambda config: 1.0

    def read(self, config_json: ConfigJson) -> ConfigJson:
        """Returns the text model's fields, with the defaults filled in."""
        given = config_json
        if self.wraps:
            text = config_json.get("text_config") or {}
            if not isinstance(text, dict):
                raise wrong(config_json, "text_config", "a mapping")
            outer = {name: config_json[name] for name in _WRAPPER_FIELDS if name in config_json}
            given = text | {"architectures": None} | outer
        return {**self.defaults, **self.respell(given)}

    def errors(self, config: ConfigJson) -> list[InputError]:
        errors = list(malformed(config, self.fields))
        errors += unsupported(config, self.fields, self.causal_classes)
        return errors or list(self.refusals(config))

    def layer_types(self, config: ConfigJson) -> list[str]:
        indices = range(config["num_hidden_layers"])
        return config.get("layer_types") or [self.usual_type(config, index) for index in indices]

    def rope_fields(self, config: ConfigJson) -> dict[str, ConfigJson]:
        """Returns the config that describes each layer type's rope. Other types use FULL's."""
        if self.local_rope is None:
            return {FULL: config}
        by_type = config.get("rope_parameters") or {FULL: {}}
        is_nested = isinstance(by_type, dict) and by_type.keys() & {FULL, SLIDING}
        if not is_nested or not all(_is_mapping(by_type.get(kind)) for kind in (FULL, SLIDING)):
            needed = f"a mapping with one for {FULL} and one for {SLIDING}"
            raise wrong(config, "rope_parameters", needed)
        if not _is_mapping(scaling := config.get("rope_scaling")):
            raise wrong(config, "rope_scaling", "a mapping")
        unscaled = config | {"rope_scaling": None}
        theta = config.get(self.local_rope.key or "", self.local_rope.theta)
        local = {"rope_theta": theta, "rope_parameters": by_type.get(SLIDING)}
        return {
            FULL: unscaled | {"rope_parameters": (by_type.get(FULL) or {}) | (scaling or {})},
            SLIDING: unscaled | local,
        }


def _is_mapping(value: object) -> bool:
    return isinstance(value, dict | None)


def attention(config: ConfigJson, rope: Rope | None) -> AttentionSpec:
    """Returns Llama's attention, which has no window."""
    kv_heads, head_dim = head_sizes(config)
    biased = bool(config.get("attention_bias"))
    return AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        scale=1 / math.sqrt(head_dim),
        qkv_bias=biased,
        output_bias=biased,
    )


def windowed(config: ConfigJson, rope: Rope | None, index: int) -> AttentionSpec:
    """Returns attention that has the sliding window if the layer's type says so."""
    slides = config["layer_types"][index] == SLIDING
    return replace(attention(config, rope), window=config["sliding_window"] if slides else None)


def draft_layers(config: ConfigJson) -> list[str]:
    """Returns the prefixes of the layers for multi-token prediction, which follow the model's."""
    first = config["num_hidden_layers"]
    return [f"model.layers.{first + n}." for n in range(config["num_nextn_predict_layers"])]


def activation(config: ConfigJson) -> str:
    return ACTIVATIONS[config["hidden_act"]]


def mlp(config: ConfigJson, *, bias: bool = False) -> MlpSpec:
    return MlpSpec(width=config["intermediate_size"], activation=activation(config), bias=bias)


def norm(config: ConfigJson, *, plus_one: bool = False) -> NormSpec:
    return NormSpec(eps=float(config["rms_norm_eps"]), plus_one=plus_one)


def also_spelt(config: ConfigJson, name: str, other: str) -> ConfigJson:
    """Returns the config with `other` standing in for `name`, if that is left out."""
    return {name: config[other], **config} if other in config else config
