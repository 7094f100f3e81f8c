"""How a Levanter checkpoint holds the tensors, and which models its classes compute as we do.

Levanter's `from_hf_config` passes over several fields of config.json in silence. Weights that
crossed over for such a model would give other logits, so it is refused in both directions.
A checkpoint of slicerl's own `Decoder` has no such limit.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slicerl.errors import InputError, raise_all
from slicerl.model.architecture import EMBEDDING, Architecture
from slicerl.model.exported_config import exported_config
from slicerl.model.fields import ConfigJson
from slicerl.model.spec import AttentionSpec, LatentSpec, periodic_runs

FAMILIES = ("llama", "mistral", "olmo2", "olmo3", "qwen2", "qwen3", "qwen3_moe")

LEVANTER_EMBEDDING = "embeddings/token_embeddings/weight"
DECODER_EMBEDDING = "embed_tokens/weight"
HEAD_PATH = "lm_head/weight"

_LEVANTER_PATHS = {EMBEDDING: LEVANTER_EMBEDDING, "model.norm.weight": "transformer/norm/weight"}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"

type Factors = tuple[tuple[int, ...], ...]
"""For each axis of a Hugging Face tensor, the sizes of the axes that Levanter splits it into."""


@dataclass(frozen=True)
class ArrayLayout:
    """One array of a Levanter model, in terms of the Hugging Face tensors that it holds."""

    tensor_names: tuple[str, ...]
    is_stacked: bool
    """Whether its first axis counts the layers, with one tensor for each."""
    factors: Factors
    is_transposed: bool
    """Whether its last two axes are swapped. Levanter's experts have their inputs first."""

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.factors))

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = [size for axis in self.factors for size in axis]
        if self.is_transposed:
            sizes[-2:] = sizes[-1], sizes[-2]
        return (len(self.tensor_names), *sizes) if self.is_stacked else tuple(sizes)


def array_layouts(architecture: Architecture, *, scan_layers: bool) -> dict[str, ArrayLayout]:
    """Returns the arrays of Levanter's class by their paths, for its setting `scan_layers`."""
    is_stacked = scan_layers
    layers = "transformer/layers"
    if architecture.family == "olmo3":
        is_stacked = scan_layers and len(architecture.windows) == 1
        layers = "transformer/_layers"

    def path_in_layer(layer: int, name: str) -> str:
        return "/".join([layers, "stacked" if is_stacked else f"blocks/{layer}", *name.split(".")])

    return _layouts(architecture, _LEVANTER_PATHS, path_in_layer, transposes_experts=True)


def decoder_layouts(architecture: Architecture, *, scan_layers: bool) -> dict[str, ArrayLayout]:
    """Returns the arrays of slicerl's `Decoder` by their paths. It is `Skeleton` with no JAX."""
    stacks = {
        layer: f"{index}/{place}/stacked"
        for index, run in enumerate(periodic_runs(architecture.layers))
        for place, layers in enumerate(run)
        for layer in layers
    }

    def path_in_layer(layer: int, name: str) -> str:
        spec = architecture.layers[layer]
        paths = {spec.names.of(path): path for path in spec.shapes_by_path(architecture.hidden)}
        block = stacks[layer] if scan_layers else str(layer)
        return "/".join(["layers", block, *paths[name].split(".")])

    return _layouts(architecture, {}, path_in_layer, transposes_experts=False)


def _layouts(
    architecture: Architecture,
    renamed: dict[str, str],
    path_in_layer: Callable[[int, str], str],
    *,
    transposes_experts: bool,
) -> dict[str, ArrayLayout]:
    shapes = architecture.tensor_shapes()
    names_by_path: dict[str, list[str]] = {}
    for name in shapes:
        if match := _IN_LAYER.fullmatch(name):
            path = path_in_layer(int(match[1]), match[2])
        else:
            path = renamed.get(name, name.removeprefix("model.").replace(".", "/"))
        names_by_path.setdefault(path, []).append(name)

    return {
        path: ArrayLayout(
            tensor_names=tuple(names),
            is_stacked="/stacked/" in path,
            factors=_factors(names[0], shapes[names[0]], architecture),
            is_transposed=transposes_experts and "/experts/" in path,
        )
        for path, names in names_by_path.items()
    }


def _factors(name: str, shape: tuple[int, ...], architecture: Architecture) -> Factors:
    """Both Levanter and `Decoder` keep the heads of attention on axes of their own."""
    factors: list[tuple[int, ...]] = [(size,) for size in shape]
    in_layer = _IN_LAYER.fullmatch(name)
    attention = architecture.layers[int(in_layer[1])].mixer if in_layer else None
    if not isinstance(attention, AttentionSpec):
        return tuple(factors)
    keys = (attention.kv_heads, attention.head_dim)
    heads = (attention.kv_heads, attention.heads // attention.kv_heads)
    queries = (*heads, shape[0] // attention.heads)  # A gate doubles the size of each.
    by_module: dict[str, tuple[int, ...]] = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    if attention.qk_norm == "whole":
        by_module |= {"q_norm": queries, "k_norm": keys}
    if isinstance(attention, LatentSpec):
        by_head = attention.heads, shape[0] // attention.heads
        by_module = dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), by_head)

    module = name.split(".")[-2]
    if module in by_module:
        factors[0] = by_module[module]
    elif name.endswith("o_proj.weight"):
        factors[1] = (attention.heads, shape[1] // attention.heads)
    elif name.endswith(".sinks"):
        factors[0] = heads
    return tuple(factors)


def check_same_maths(model: str, config_json: ConfigJson) -> None:
    """Raises InputError unless Levanter's class computes what this config.json describes."""
    architecture = Architecture.from_config(config_json)
    remedy = "Move this model's weights in the Hugging Face format instead."
    if architecture.family not in FAMILIES:
        raise InputError(
            f"{model} is of the family {architecture.family}, for which Levanter has no class "
            f"that computes the same. It has one for {', '.join(FAMILIES)}.",
            remedy,
        )
    fields = [*_unread_fields(architecture), *_unread_rope_fields(architecture, config_json)]
    raise_all(
        InputError(
            f"Levanter's {architecture.family} class does not honour {field} in the config.json "
            f"of {model}, so it would compute another function.",
            remedy,
        )
        for field in fields
    )


def _unread_fields(architecture: Architecture) -> Iterator[str]:
    family = architecture.family
    attention = architecture.attention
    has_own_head_size = attention.heads * attention.head_dim != architecture.hidden
    if has_own_head_size and not family.startswith("qwen3"):
        yield "head_dim"
    # Where Levanter's Qwen3 reads this field, it also gives the norms and the MLP a bias.
    if attention.output_bias and not family.startswith("olmo"):
        yield "attention_bias"
    if any(layer.mlp and layer.mlp.bias for layer in architecture.layers):
        yield "mlp_bias"
    window = architecture.window
    if window is not None and window < architecture.context and family != "olmo3":
        yield "sliding_window"
    if architecture.tied and family == "mistral":
        yield "tie_word_embeddings"
    if family == "qwen3_moe" and architecture.routed_layers < len(architecture.layers):
        yield "mlp_only_layers or decoder_sparse_step"


def _unread_rope_fields(architecture: Architecture, config_json: ConfigJson) -> Iterator[str]:
    if len({attention.rope for attention in architecture.attentions}) > 1:
        yield "the separate rope of layers with a window (rope_scaling, rope_parameters)"
        return
    config = exported_config(config_json, "float32")
    scaling = config["rope_scaling"]
    if scaling is None:
        given = config_json.get("rope_scaling") or config_json.get("rope_parameters") or {}
        if given.get("factor") not in (None, 1):  # Levanter would apply it to a plain rope.
            yield "rope_scaling.rope_type"
    elif architecture.family == "mistral":
        yield "rope_scaling"
    elif scaling["rope_type"] in ("llama3", "yarn"):
        # Levanter looks for it only among the rope's own fields, and has other defaults.
        original = scaling.get(_ORIGINAL_CONTEXT)
        if original is None or config.get(_ORIGINAL_CONTEXT) not in (None, original):
            yield _ORIGINAL_CONTEXT
        elif scaling["rope_type"] == "yarn":
            head_dim = architecture.attention.head_dim
            fields = _unread_yarn_fields(scaling, config["rope_theta"], original, head_dim)
            yield from (f"rope_scaling.{field}" for field in fields)


def _unread_yarn_fields(
    yarn: ConfigJson, theta: float, original_context: int, head_dim: int
) -> Iterator[str]:
    if yarn["factor"] is None:
        yield "factor"
    if yarn.get("attention_factor") is not None:
        yield "attention_factor"
    elif yarn.get("mscale") and yarn.get("mscale_all_dim"):
        yield "mscale_all_dim"
    elif yarn.get("mscale", 1) != 1:  # transformers reads it only beside mscale_all_dim.
        yield "mscale"
    if not yarn.get("truncate", True):
        yield "truncate"
    # Levanter ends the ramp at the last frequency at the latest, and transformers further out.
    wavelength = original_context / (2 * math.pi * (yarn.get("beta_slow") or 1))
    ramp_end = math.ceil(head_dim * math.log(wavelength) / (2 * math.log(theta)))
    if ramp_end >= head_dim // 2:
        yield "beta_slow"
