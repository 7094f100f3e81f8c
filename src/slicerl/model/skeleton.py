"""Converts between a `Decoder` and the flat dict in which its weights are stored and sent.

The dict's keys are Hugging Face's tensor names, and it is simple to shard, save and publish.
`Skeleton.fill` puts its arrays into the model without copying them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import equinox as eqx
import haliax as hax
import jax
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PRNGKeyArray

from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, DecoderConfig
from slicerl.model.lora import with_adapters, without_empty_adapters
from slicerl.model.quantized import stored_dtype, with_scales
from slicerl.model.spec import periodic_runs
from slicerl.types import Box, Lora

type Weights = dict[str, jax.Array]

_FOLDED_AXES = ("q_heads_per_group", "head_size")
_LAYER_NUMBERS = re.compile(r"(?:(\d+)\+(\d+))?\*")


@dataclass(frozen=True)
class Leaf:
    """The name and axes of one array of a model.

    An array with a "layer" axis stacks one tensor of each of several layers. In its name, `*` then
    stands for layers 0, 1, 2 and so on, and `3+4*` for layers 3, 7, 11 and so on.
    """

    name: str
    axes: tuple[tuple[str, int], ...]
    dtype: np.dtype | None = None
    """That of a weight in 8 bits, of its scales, or of a buffer. None: the engine's own."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    @property
    def stacked(self) -> bool:
        return bool(self.axes) and self.axes[0][0] == "layer"

    @property
    def tensor_names(self) -> list[str]:
        """The Hugging Face names of the tensors that the array holds."""
        if not self.stacked:
            return [self.name]
        before, first, step, after = _LAYER_NUMBERS.split(self.name)
        numbers = (int(first or 0) + int(step or 1) * count for count in range(self.shape[0]))
        return [f"{before}{number}{after}" for number in numbers]

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.name

    def tensor_box(self, index: tuple[slice, ...]) -> Box:
        """Returns the part of each tensor that the shard at `index` holds.

        In Hugging Face's tensors, the axes of heads and of their entries are folded into one.
        """
        box: list[tuple[int, int]] = []
        for (name, size), part in zip(self.axes, index, strict=True):
            if name == "layer":
                continue
            if box and name in _FOLDED_AXES:
                start, stop = box.pop()
                box.append((start * size, stop * size))
            else:
                box.append(part.indices(size)[:2])
        return tuple(box)


class Skeleton:
    """The structure of a `Decoder`, with a `Leaf` in place of each array.

    The learner's layers are `stacked` and the sampler's are not: see `DecoderConfig.scan_layers`.
    `quantize` is a value of `sampling.quantize_weights`.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        stacked: bool,
        lora: Lora | None = None,
        quantize: str | None = None,
    ) -> None:
        self._architecture = architecture
        self._stacked = stacked
        self._lora = lora
        self._quantize = quantize
        self._runs = periodic_runs(architecture.layers)
        template = eqx.filter_eval_shape(lambda: self._random_model(jax.random.key(0)))
        paths, self._structure = jax.tree.flatten_with_path(template, is_leaf=hax.is_named_array)
        self.leaves: dict[str, Leaf] = {}
        """By name, in the order in which the model's tree flattens. Optimisers rely on that."""
        self._contents: list[object] = []
        for path, value in paths:
            if hax.is_named_array(value):
                name = self._name(path)
                axes = tuple((axis.name, axis.size) for axis in value.axes)
                value = Leaf(name, axes, stored_dtype(name, value.array))
                self.leaves[value.name] = value
            self._contents.append(value)

    def fill(self, weights: Mapping[str, jax.Array]) -> Decoder:
        """Returns the model that has these weights. An adapter that they lack is left out."""

        def filled(content: object) -> object:
            if not isinstance(content, Leaf):
                return content
            if content.is_adapter and content.name not in weights:
                return None
            return hax.named(weights[content.name], [name for name, _ in content.axes])

        model = jax.tree.unflatten(self._structure, map(filled, self._contents))
        return without_empty_adapters(model) if self._lora else model

    def new_adapters(self, key: PRNGKeyArray) -> Weights:
        """Returns the initial weights of the adapters. Under a jit, no other weight is made."""
        values = jax.tree.leaves(self._random_model(key), is_leaf=hax.is_named_array)
        adapters = {}
        for content, value in zip(self._contents, values, strict=True):
            if isinstance(content, Leaf) and content.is_adapter:
                adapters[content.name] = value.array
        return adapters

    def _random_model(self, key: PRNGKeyArray) -> Decoder:
        architecture = self._architecture
        config = DecoderConfig(architecture.context, architecture, scan_layers=self._stacked)
        model = config.build(hax.Axis("vocab", architecture.vocab_size), key=key)
        if self._quantize:
            model = with_scales(model, self._quantize)
        return with_adapters(model, self._lora, key) if self._lora else model

    def _name(self, path: KeyPath) -> str:
        """Returns the name of the array at this path in the model's tree."""
        parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        parts = [part.removesuffix("_adapter") for part in parts if part != "wrapped"]
        if parts[0] == "layers":
            parts[1:] = self._in_layers(parts[1:])
        return ".".join(parts if parts[0] == "lm_head" else ["model", *parts])

    def _in_layers(self, parts: list[str]) -> list[str]:
        """Numbers the layers, and gives their parts the family's names."""
        if self._stacked:
            run, place, _, *inner = parts
            numbers = self._runs[int(run)][int(place)]
            first = numbers.start
            label = "*" if (first, numbers.step) == (0, 1) else f"{first}+{numbers.step}*"
        else:
            label, *inner = parts
            first = int(label)
        return [label, self._architecture.layers[first].names.of(".".join(inner))]
