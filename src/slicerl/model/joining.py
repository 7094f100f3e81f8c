"""Joins the projections that share an input, so that a layer of the sampler takes fewer matmuls.

Those are the queries, keys and values, an MLP's gate and up, and the delta rule's four inputs.
Their arrays are joined once, when they arrive. The parts are interleaved in blocks, one for each
key-value head or else for each chip, so no weight and no output moves between chips.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from slicerl.devices.mesh import MODEL, AnyMesh
from slicerl.model.decoder import Decoder
from slicerl.model.layers.attention import Attention
from slicerl.model.layers.delta import GatedDelta, by_head
from slicerl.model.layers.mamba import Mamba
from slicerl.model.layers.mlp import Mlp
from slicerl.model.layers.projections import Joined
from slicerl.model.lora import Adapted
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.model.spec import Fused

type _Abstract = Mapping[str, jax.ShapeDtypeStruct]

_WITH_SHARED_INPUT: dict[type, tuple[str, ...]] = {
    Attention: ("q_proj", "k_proj", "v_proj"),
    GatedDelta: ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    Mamba: ("in_proj",),
    Mlp: ("gate_proj", "up_proj"),
}


@dataclass(frozen=True)
class _Stored:
    """Stands for an array in the model's tree, by its name in the dict of weights."""

    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class _Recipe:
    """How to make a joined array. Layers of one kind have equal recipes, and share a program."""

    sharding: NamedSharding
    blocks: int
    inputs: int
    """How many trailing axes are inputs: one for a weight, and none for a bias or a scale."""
    is_diagonal: bool
    """Whether each part has inputs of its own, as the second matrices of adapters do."""
    fused: Fused | None
    """Set if the first part is itself fused, and is to be ordered by head."""

    def __call__(self, parts: Sequence[Array]) -> Array:
        if self.fused:
            parts = [by_head(self.fused, parts[0], 0), *parts[1:]]
        if self.is_diagonal:
            rank = parts[0].shape[-1]
            parts = [
                jnp.pad(part.reshape(-1, rank), ((0, 0), (n * rank, (len(parts) - 1 - n) * rank)))
                for n, part in enumerate(parts)
            ]
        inputs = parts[0].shape[parts[0].ndim - self.inputs :]
        by_block = [part.reshape(self.blocks, -1, *inputs) for part in parts]
        return jnp.concatenate(by_block, 1).reshape(-1, *inputs)


@functools.cache
def _program(recipe: _Recipe) -> Any:
    return jax.jit(recipe, out_shardings=recipe.sharding)


class JoinedSkeleton:
    """The structure of a `Decoder` whose projections are joined, and how to join their arrays.

    `tensors` are the arrays as they arrive. The `replaced` ones arrive again with each version, so
    they are joined only with each other.
    """

    def __init__(
        self, skeleton: Skeleton, tensors: _Abstract, replaced: Collection[str], mesh: AnyMesh
    ) -> None:
        self._tensors = tensors
        self._replaced = replaced
        self._mesh = mesh
        self._recipes: dict[str, _Recipe] = {}
        self.parts: dict[str, tuple[str, ...]] = {}
        """The names of the tensors in each joined array, by that array's name."""
        self.arrays = dict(tensors)
        """The arrays that `fill` takes: the joined ones, and the tensors that are in none."""

        def can_join(node: object) -> bool:
            return type(node) in _WITH_SHARED_INPUT

        def stored(leaf: object) -> object:
            is_array = isinstance(leaf, jax.ShapeDtypeStruct)
            return _Stored(name := next(names), tensors[name].shape) if is_array else leaf

        names = (name for name in skeleton.leaves if name in tensors)  # In the tree's own order.
        model = jax.tree.map(stored, eqx.filter_eval_shape(skeleton.fill, tensors))
        self._template = jax.tree.map(
            lambda node: self._joined_module(node) if can_join(node) else node,
            model,
            is_leaf=can_join,
        )

    def join(self, name: str, parts: Sequence[Array]) -> Array:
        """Returns the joined array of that name, given the tensors that `self.parts` lists."""
        return _program(self._recipes[name])(parts)

    def fill(self, weights: Weights) -> Decoder:
        """Returns the model that has these arrays. Nothing is copied."""
        return jax.tree.map(
            lambda leaf: weights[leaf.name] if isinstance(leaf, _Stored) else leaf, self._template
        )

    def _joined_module(self, module: Any) -> Any:
        """Joins the most projections that are alike. Not all may be adapted, or trained."""
        alike = defaultdict(list)
        for field in _WITH_SHARED_INPUT[type(module)]:
            if leaves := jax.tree.leaves(getattr(module, field)):
                alike[tuple(leaf.name in self._replaced for leaf in leaves)].append(field)
        fields = max(alike.values(), key=len)
        blocks = module.spec.kv_heads if isinstance(module, Attention) else self._mesh.shape[MODEL]
        fused = None
        if blocks > 1 and fields[0] == getattr(module.spec, "fused_projection", None):
            fused = module.spec.projected
            module = dataclasses.replace(module, is_by_head=True)
        elif len(fields) == 1:
            return module

        parts = [getattr(module, field) for field in fields]
        linears = [part.wrapped if isinstance(part, Adapted) else part for part in parts]
        projection: hax.nn.Linear | Adapted = self._joined_linear(linears, blocks, fused=fused)
        if isinstance(parts[0], Adapted):
            down = self._joined_linear([part.lora_A for part in parts], 1, "LORA_R")
            up = self._joined_linear(
                [part.lora_B for part in parts], blocks, In=down.Out, fused=fused
            )
            projection = dataclasses.replace(parts[0], wrapped=projection, lora_A=down, lora_B=up)
        outputs = tuple(zip(fields, (linear.Out for linear in linears), strict=True))
        joined = Joined(projection, outputs, blocks)
        return dataclasses.replace(module, joined=joined, **dict.fromkeys(fields))

    def _joined_linear(
        self,
        linears: Sequence[hax.nn.Linear],
        blocks: int,
        out_name: str = Joined.AXIS,
        In: Any = None,
        fused: Fused | None = None,
    ) -> hax.nn.Linear:
        """Returns one layer with the outputs of all. With `In`, their inputs are joined as well."""
        first = linears[0]
        inner = In or first.In
        Out = hax.Axis(out_name, sum(hax.axis_size(linear.Out) for linear in linears))
        sharding = NamedSharding(self._mesh, P(MODEL) if blocks > 1 else P())
        arrays = {}
        for field, array in vars(first).items():
            if hax.is_named_array(array):
                axes = (Out, inner) if field == "weight" else (Out,)
                recipe = _Recipe(sharding, blocks, len(axes) - 1, In is not None, fused)
                names = tuple(getattr(linear, field).array.name for linear in linears)
                stored: Any = self._joined_array(names, tuple(a.size for a in axes), recipe)
                arrays[field] = hax.NamedArray(stored, axes)
        return dataclasses.replace(first, In=inner, Out=Out, **arrays)

    def _joined_array(
        self, names: tuple[str, ...], shape: tuple[int, ...], recipe: _Recipe
    ) -> _Stored:
        name = "+".join(names)
        dtype = self._tensors[names[0]].dtype
        self.parts[name] = names
        self._recipes[name] = recipe
        for part in names:
            del self.arrays[part]
        self.arrays[name] = jax.ShapeDtypeStruct(shape, dtype, sharding=recipe.sharding)
        return _Stored(name, shape)
