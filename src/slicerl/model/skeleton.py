"""A Levanter model with no weights in it, and the names under which its weights travel.

Weights are kept as a flat dict, which shards, saves and trains simply. `Skeleton.fill` makes the model of them.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import haliax as hax
import jax
from levanter.layers.attention import AttentionConfig
from levanter.layers.normalization import RmsNormConfig
from levanter.models.llama import LlamaConfig, LlamaLMHeadModel
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.model.architecture import Architecture
from slicerl.model.rotary import TableRopeConfig

type Weights = dict[str, jax.Array]

_RENAMED = {
    "transformer": "model",
    "embeddings": "model",
    "token_embeddings": "embed_tokens",
    "stacked": "*",
}
_WRAPPERS = ("blocks", "wrapped", "lora")
_FOLDED_AXES = ("q_heads_per_group", "head_size")


@dataclass(frozen=True)
class _DecoderConfig(LlamaConfig):
    """The families differ only in biases and norms. Levanter's one flag for all biases is here the MLP's alone."""

    qkv_bias: bool = False
    output_bias: bool = False

    @property
    def norm_config(self) -> RmsNormConfig:
        return RmsNormConfig(use_weight=True, use_bias=False, eps=self.layer_norm_epsilon)

    def attention_config(self) -> AttentionConfig:
        return dataclasses.replace(
            super().attention_config(), use_bias=self.qkv_bias, use_output_bias=self.output_bias
        )


@dataclass(frozen=True)
class Leaf:
    """One array of a model. With a "layer" axis, it stacks the tensors whose number replaces `*` in its name."""

    name: str
    axes: tuple[tuple[str, int], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    @property
    def stacked(self) -> bool:
        return bool(self.axes) and self.axes[0][0] == "layer"

    @property
    def tensor_names(self) -> list[str]:
        return (
            [self.name.replace("*", str(layer)) for layer in range(self.shape[0])]
            if self.stacked
            else [self.name]
        )

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.name

    def tensor_box(self, index: tuple[slice, ...]) -> tuple[tuple[int, int], ...]:
        """The part of each tensor that a shard holds. Hugging Face folds the axes of the heads into one."""
        box: list[tuple[int, int]] = []
        for (name, size), part in list(zip(self.axes, index, strict=True))[self.stacked :]:
            if box and name in _FOLDED_AXES:
                box[-1] = (box[-1][0] * size, box[-1][1] * size)
            else:
                box.append(part.indices(size)[:2])
        return tuple(box)


class Skeleton:
    """`stacked` layers suit a scan, which compiles fast. Separate ones suit decoding, where a scan copies each out."""

    def __init__(
        self, architecture: Architecture, *, stacked: bool, lora: tuple[int, float] | None = None
    ) -> None:
        self.architecture = architecture
        config = _DecoderConfig(
            max_seq_len=architecture.context,
            hidden_dim=architecture.hidden,
            intermediate_dim=architecture.intermediate,
            num_layers=architecture.layers,
            num_heads=architecture.heads,
            num_kv_heads=architecture.kv_heads,
            head_dim=architecture.head_dim,
            activation_function=ActivationFunctionEnum(architecture.activation),
            layer_norm_epsilon=architecture.norm_eps,
            tie_word_embeddings=architecture.tied,
            use_qk_norm=architecture.qk_norm,
            use_bias=architecture.mlp_bias,
            qkv_bias=architecture.qkv_bias,
            output_bias=architecture.output_bias,
            rope=TableRopeConfig(
                frequencies=architecture.rope_frequencies, scale=architecture.rope_scale
            ),
            scan_layers=stacked,
        )
        self._config = config
        self._lora = lora
        template = eqx.filter_eval_shape(lambda: self._random_model(jax.random.key(0)))
        paths, self._structure = jax.tree.flatten_with_path(template, is_leaf=hax.is_named_array)
        self.leaves = {
            _name(path): Leaf(_name(path), tuple((axis.name, axis.size) for axis in array.axes))
            for path, array in paths
            if hax.is_named_array(array)
        }
        self._contents = [self.leaves.get(_name(path), value) for path, value in paths]

    def fill(self, weights: Mapping[str, jax.Array]) -> LlamaLMHeadModel:
        def filled(leaf: Any) -> Any:
            return (
                hax.named(weights[leaf.name], [name for name, _ in leaf.axes])
                if isinstance(leaf, Leaf)
                else leaf
            )

        return jax.tree.unflatten(self._structure, map(filled, self._contents))

    def new_adapters(self, key: jax.Array) -> Weights:
        """Adapters that change nothing yet. Under a jit, the rest of the random model is never made."""
        paths = jax.tree.leaves_with_path(self._random_model(key), is_leaf=hax.is_named_array)
        return {
            _name(path): a.array
            for path, a in paths
            if hax.is_named_array(a) and self.leaves[_name(path)].is_adapter
        }

    def _random_model(self, key: jax.Array) -> LlamaLMHeadModel:
        model = LlamaLMHeadModel.init(
            hax.Axis("vocab", self.architecture.vocab_size), self._config, key=key
        )
        if self._lora is None:
            return model
        from levanter.adaptor.lora import LoraConfig, loraize  # It takes a second to import.

        rank, alpha = self._lora
        return loraize(
            model, LoraConfig(r=rank, alpha=alpha, a_init_mode="random", zero_init_b=True), key
        )


def _name(path: tuple[Any, ...]) -> str:
    parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return ".".join(_RENAMED.get(part, part) for part in parts if part not in _WRAPPERS)
