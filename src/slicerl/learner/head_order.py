"""`HeadOrder`, the order in which tensor-parallel passes hold a recurrent layer's projection.

Hugging Face stores the queries, keys and values as one matrix, one after another, so its shards do
not follow the heads. Chips would have to exchange every token's. With the matrix's rows ordered by
head, they exchange weights once a step instead.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jaxtyping import Array

from slicerl.devices.mesh import MODEL, AnyMesh, weight_sharding
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder
from slicerl.model.layers import delta
from slicerl.model.layers.mamba import Mamba
from slicerl.model.skeleton import Leaf, Weights
from slicerl.model.spec import Fused

type _Reorder = Callable[[Fused, Array, int], Array]


class HeadOrder:
    """Converts weights and gradients. Without tensor parallelism, it leaves them as they are."""

    def __init__(self, architecture: Architecture, leaves: Iterable[Leaf], mesh: AnyMesh) -> None:
        self._spec = architecture.delta
        self._mesh = mesh
        self._leaves = {}
        if self._spec and mesh.shape[MODEL] > 1:
            fused = (leaf for leaf in leaves if f".{self._spec.fused_projection}." in leaf.name)
            self._leaves = {leaf.name: leaf for leaf in fused if "delta" in dict(leaf.axes)}
        self._reordered = jax.jit(self._reorder, static_argnums=0)

    def by_head(self, weights: Weights) -> Weights:
        """Returns stored weights as the passes take them. Most are the very same arrays."""
        return self._converted(delta.by_head, weights)

    def as_stored(self, weights: Weights) -> Weights:
        """The inverse of `by_head`."""
        return self._converted(delta.as_stored, weights)

    def marked(self, model: Decoder) -> Decoder:
        """Returns a model of weights from `by_head`, whose layers have been told so."""

        def is_delta(node: object) -> bool:
            return isinstance(node, delta.GatedDelta | Mamba)

        def mark(node: Any) -> object:
            return dataclasses.replace(node, is_by_head=True) if is_delta(node) else node

        return jax.tree.map(mark, model, is_leaf=is_delta) if self._leaves else model

    def _converted(self, reorder: _Reorder, weights: Weights) -> Weights:
        own = {name: weights[name] for name in self._leaves if name in weights}
        return weights | self._reordered(reorder, own) if own else weights

    def _reorder(self, reorder: _Reorder, weights: Weights) -> Weights:
        assert self._spec is not None
        reordered = {}
        for name, array in weights.items():
            axes = self._leaves[name].axes
            reordered[name] = jax.lax.with_sharding_constraint(
                reorder(self._spec.projected, array, list(dict(axes)).index("delta")),
                weight_sharding(axes, self._mesh, fsdp=True),
            )
        return reordered
