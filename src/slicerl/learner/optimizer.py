"""An optax optimiser whose state is a flat dict of named arrays, as the weights are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath
from jaxtyping import Array

from slicerl.devices.mesh import AnyMesh
from slicerl.learner.spec import AdamW
from slicerl.model.skeleton import Leaf, Weights
from slicerl.weights import shards
from slicerl.worker.job import Trainable

PREFIX = "optimizer/"


class Optimizer:
    def __init__(
        self,
        chosen: AdamW | optax.GradientTransformation,
        weights: shards.Abstract,
        weight_leaves: dict[str, Leaf],
        trainable: Trainable,
        mesh: AnyMesh,
    ) -> None:
        # AdamW's learning rate is applied outside, so that it is no part of the saved state.
        self._takes_rate = isinstance(chosen, AdamW)
        if isinstance(chosen, AdamW):
            chosen = optax.adamw(
                1.0, chosen.beta1, chosen.beta2, chosen.epsilon, weight_decay=chosen.weight_decay
            )
        self._optax = chosen
        self._trained_layers = _trained_layers([weight_leaves[name] for name in weights], trainable)
        paths, self._structure = jax.tree.flatten_with_path(jax.eval_shape(chosen.init, weights))
        self.leaves: dict[str, Leaf] = {}
        self.moments: shards.Abstract = {}
        for path, value in paths:
            leaf = _leaf(path, value.shape, weight_leaves)
            self.leaves[leaf.name] = leaf
            self.moments |= shards.abstract([leaf], mesh, value.dtype, fsdp=True)

    def init(self, weights: Weights) -> Weights:
        return self._named(self._optax.init(weights))

    def norm(self, gradient: Weights) -> Array:
        return optax.tree.norm(self._of_trained_layers(gradient))

    def update(
        self, weights: Weights, moments: Weights, gradient: Weights, clipping: Array, rate: Array
    ) -> tuple[Weights, Weights, Weights]:
        """The new weights and moments, and the gradient's memory, zeroed for the next step."""
        state = jax.tree.unflatten(self._structure, [moments[name] for name in self.leaves])
        clipped = optax.tree.scale(clipping, self._of_trained_layers(gradient))
        updates, state = self._optax.update(clipped, state, weights)
        if self._takes_rate:
            updates = optax.tree.scale(rate, updates)
        updated = optax.apply_updates(weights, updates)
        # With no gradient a weight would still decay.
        for name, is_trained in self._trained_layers.items():
            updated[name] = jnp.where(is_trained, updated[name], weights[name])
        return updated, self._named(state), jax.tree.map(jnp.zeros_like, gradient)

    def _of_trained_layers(self, gradient: Weights) -> Weights:
        masked = dict(gradient)
        for name, is_trained in self._trained_layers.items():
            masked[name] = jnp.where(is_trained, gradient[name], 0)
        return masked

    def _named(self, state: optax.OptState) -> Weights:
        return dict(zip(self.leaves, jax.tree.leaves(state), strict=True))


def _trained_layers(leaves: list[Leaf], trainable: Trainable) -> dict[str, np.ndarray]:
    """A mask for each stack in which only some layers are trained."""
    masks = {}
    for leaf in leaves:
        is_trained = np.array([name in trainable for name in leaf.tensor_names])
        if not is_trained.all():
            masks[leaf.name] = is_trained.reshape(-1, *(1 for _ in leaf.shape[1:]))
    return masks


def _leaf(path: KeyPath, shape: tuple[int, ...], weight_leaves: dict[str, Leaf]) -> Leaf:
    """State that mirrors a weight is sharded and stored like it."""
    name = PREFIX + jax.tree_util.keystr(path, simple=True, separator="/")
    weight = weight_leaves.get(name.rpartition("/")[2])
    if weight is not None and weight.shape == shape:
        return Leaf(name, weight.axes)
    return Leaf(name, tuple((f"axis{number}", size) for number, size in enumerate(shape)))
