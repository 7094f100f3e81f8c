"""Runs an optimiser on the learner's weights, and gives its state names and shardings.

The learner holds each kind of tensor as one array, stacked over the layers. An optimiser such as
Muon must not mistake a stack for a tensor, so each kind of optimiser gets its own view of them:

- The built-in AdamW is elementwise, and works on the stacks as they are.
- An optax optimiser gets a dict of the tensors, under their Hugging Face names and shapes.
- A Levanter optimiser gets the model's module tree, whose stacks it maps over by itself.

State that mirrors a weight is sharded like it, and stored under a name that ends in the weight's.
"""

import abc
import contextlib
import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, AxisType
from jax.tree_util import DictKey, KeyPath
from jaxtyping import Array, Float32, PyTree

from slicerl.devices.mesh import AXES, DATA, AnyMesh
from slicerl.model.skeleton import Leaf, Skeleton, Weights
from slicerl.weights import shards
from slicerl.weights.loading import tensor_shape
from slicerl.worker.job import Job, Trainable

PREFIX = "optimizer/"
"""Begins the name of each array of optimiser state in a checkpoint."""

type Scalar = Float32[Array, ""] | float

log = logging.getLogger(__name__)


class OptimizerSpec(abc.ABC):
    """What `learner.optimizer` chooses, before it is applied to a model."""

    prefix = PREFIX
    clips_gradient = False
    """Whether it has a gradient clipping that replaces `learner.max_grad_norm`."""

    @abc.abstractmethod
    def build(self, learning_rate: Scalar) -> optax.GradientTransformation:
        """Returns the transformation for one update. The layout of its state never varies."""

    @abc.abstractmethod
    def view(self, skeleton: Skeleton, trained: list[Leaf], trainable: Trainable) -> "View":
        """Returns the form in which the transformation is to see the `trained` leaves."""

    def learning_rate(self, step: int) -> float | None:
        """Returns a step's rate, if a config in `learner.optimizer` has a say in it."""
        return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdamW(OptimizerSpec):
    """The default optimiser."""

    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float

    def build(self, learning_rate: Scalar) -> optax.GradientTransformation:
        return optax.adamw(
            learning_rate, self.beta1, self.beta2, self.epsilon, weight_decay=self.weight_decay
        )

    def view(self, skeleton: Skeleton, trained: list[Leaf], trainable: Trainable) -> "View":
        return View(trained)


@dataclass(frozen=True)
class OptaxOptimizer(OptimizerSpec):
    """The user's own transformation, which brings its own learning rate."""

    transformation: optax.GradientTransformation
    sees_stacks: bool = False
    """True to go on from a checkpoint of release 0.1, whose state is that of the stacks."""

    def build(self, learning_rate: Scalar) -> optax.GradientTransformation:
        return self.transformation

    def view(self, skeleton: Skeleton, trained: list[Leaf], trainable: Trainable) -> "View":
        if self.sees_stacks:
            return View(trained)
        tensors = PerTensorView(trained, trainable)
        params = jax.eval_shape(tensors.tree, _abstract(trained))
        # What `MuonConfig().build(steps)` returns finds no matrix outside a Linear module.
        state = jax.eval_shape(self.transformation.init, params)
        if any(map(_is_levanters, jax.tree.leaves(state, is_leaf=_is_levanters))):
            return ModuleTreeView(skeleton, trained)
        tensors.separate_experts(self.transformation, params)
        return tensors


class Optimizer:
    """An optimiser for one model on one mesh. Its methods are traced into the learner's programs.

    Weights, gradients and state all come and go as flat dicts of named arrays.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        skeleton: Skeleton,
        trained: list[Leaf],
        trainable: Trainable,
        mesh: AnyMesh,
    ) -> None:
        self._spec = spec
        self._mesh = mesh
        self._layer_masks = _layer_masks(trained, trainable)
        with self._on_mesh():
            self._view = spec.view(skeleton, trained, trainable)
        state = jax.eval_shape(self._initial_state, _abstract(trained))
        paths, self._structure = jax.tree.flatten_with_path(state)
        self._state_shapes = [value.shape for _, value in paths]

        self.leaves: dict[str, Leaf] = {}
        """The name and axes of each array of state."""
        self.state: shards.Abstract = {}
        for path, value in paths:
            leaf = self._view.state_leaf(spec.prefix, path, value.shape)
            self.leaves[leaf.name] = leaf
            self.state |= shards.abstract([leaf], mesh, value.dtype, fsdp=True)

    @staticmethod
    def abstract(spec: OptimizerSpec, job: Job) -> "Optimizer":
        """Returns the optimiser of a job on an abstract mesh, for checks that have no device."""
        skeleton = Skeleton(job.architecture, stacked=True, lora=job.lora)
        trainable = job.trainable
        trained = [leaf for leaf in skeleton.leaves.values() if trainable.any_of(leaf.tensor_names)]
        mesh = AbstractMesh((1,) * len(AXES), AXES, (AxisType.Auto,) * len(AXES))
        return Optimizer(spec, skeleton, trained, trainable, mesh)

    def init(self, weights: Weights) -> Weights:
        """Returns the state before the first update."""
        return self._flattened(self._initial_state(weights))

    def norm(self, gradient: Weights) -> Float32[Array, ""]:
        """Returns the global norm of the gradient, without that of frozen layers."""
        return optax.tree.norm(self._without_frozen_layers(gradient))

    def update(
        self,
        weights: Weights,
        state: Weights,
        gradient: Weights,
        scale: Scalar,
        rate: Scalar,
        adamw: "AdamW | None" = None,
    ) -> tuple[Weights, Weights, Weights]:
        """Makes one update from `scale` times the gradient, at the learning rate `rate`.

        `adamw` has this update's own betas, epsilon and weight decay, if the optimiser is AdamW.
        Returns the new weights, the new state, and a zero gradient in the old one's memory.
        """
        view = self._view
        clipped = optax.tree.scale(scale, self._without_frozen_layers(gradient))
        with self._on_mesh():
            updates, new_state = view.adapt((adamw or self._spec).build(rate)).update(
                view.tree(clipped), self._unflattened(state), view.tree(weights)
            )
        updated = optax.apply_updates(weights, view.stacks(updates))
        # A frozen layer has no gradient, but weight decay would still move it.
        for name, is_trained in self._layer_masks.items():
            updated[name] = jnp.where(is_trained, updated[name], weights[name])
        return updated, self._flattened(new_state), jax.tree.map(jnp.zeros_like, gradient)

    def can_resume(self, saved: dict[str, tuple[int, ...]]) -> bool:
        """Returns whether a checkpoint with these tensors and shapes holds this state."""
        wanted: dict[str, tuple[int, ...]] = {}
        for leaf in self.leaves.values():
            wanted |= dict.fromkeys(leaf.tensor_names, tensor_shape(leaf))
        return wanted == {name: shape for name, shape in saved.items() if name.startswith(PREFIX)}

    def _initial_state(self, weights: Weights) -> optax.OptState:
        with self._on_mesh():
            return self._view.adapt(self._spec.build(0.0)).init(self._view.tree(weights))

    @contextlib.contextmanager
    def _on_mesh(self) -> Iterator[None]:
        """Levanter's optimisers shard their temporaries by the active mesh and axis mapping."""
        with (
            jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh),
            hax.axis_mapping({"embed": DATA}),
        ):
            yield

    def _without_frozen_layers(self, gradient: Weights) -> Weights:
        masked = dict(gradient)
        for name, is_trained in self._layer_masks.items():
            masked[name] = jnp.where(is_trained, gradient[name], 0)
        return masked

    def _flattened(self, state: optax.OptState) -> Weights:
        pairs = zip(self.state.items(), jax.tree.leaves(state), strict=True)
        return {
            name: jnp.asarray(array, target.dtype).reshape(target.shape)
            for (name, target), array in pairs
        }

    def _unflattened(self, state: Weights) -> optax.OptState:
        pairs = zip(self.leaves, self._state_shapes, strict=True)
        arrays = [state[name].reshape(shape) for name, shape in pairs]
        return jax.tree.unflatten(self._structure, arrays)


class View:
    """The tree in which an optimiser sees the trained weights. This one is the dict of stacks."""

    def __init__(self, trained: list[Leaf]) -> None:
        self._trained = trained
        self._leaf_at: dict[KeyPath, Leaf] = {(DictKey(leaf.name),): leaf for leaf in trained}

    def tree(self, stacks: Weights) -> PyTree:
        """Returns weights, or their gradient, as the optimiser is to see them."""
        return stacks

    def stacks(self, tree: PyTree) -> Weights:
        """The inverse of `tree`."""
        return tree

    def adapt(self, transformation: optax.GradientTransformation) -> optax.GradientTransformation:
        """Returns the transformation that is run on the tree."""
        return transformation

    def state_leaf(self, prefix: str, path: KeyPath, shape: tuple[int, ...]) -> Leaf:
        """Names an array of state by its path in the state, and chooses the axes that shard it."""
        for start in range(len(path)):
            if weight := self._leaf_at.get(path[start:]):
                name = prefix + _joined((*path[:start], DictKey(weight.name)))
                is_mirror = math.prod(shape) == math.prod(weight.shape)
                return Leaf(name, weight.axes if is_mirror else _anonymous_axes(shape))
        return Leaf(prefix + _joined(path), _anonymous_axes(shape))


class PerTensorView(View):
    """A dict of the trained tensors, each under its Hugging Face name and in that shape."""

    def __init__(self, trained: list[Leaf], trainable: Trainable) -> None:
        self._trained = trained
        self._tensors: dict[str, Leaf] = {}
        for leaf in trained:
            axes = leaf.axes[1:] if leaf.stacked else leaf.axes
            names = (name for name in leaf.tensor_names if name in trainable)
            self._tensors |= {name: Leaf(name, axes) for name in names}
        self._leaf_at = {(DictKey(name),): leaf for name, leaf in self._tensors.items()}
        self._experts: list[str] = []

    def separate_experts(self, optimizer: optax.GradientTransformation, params: PyTree) -> None:
        """Has each expert's matrix treated as a tensor of its own, if the optimiser allows it.

        A large model has too many to list, so the update is mapped over them. That is right only
        if no value flows from one tensor to another, and `vmap` refuses where one does.
        """
        experts = [name for name, leaf in self._tensors.items() if "expert" in dict(leaf.axes)]
        if not experts:
            return
        trial = _mapped_over(experts[:1], optimizer)
        try:
            jax.eval_shape(lambda params: trial.update(params, trial.init(params), params), params)
        except ValueError:
            log.warning(
                "learner.optimizer combines values across tensors, as a clip by the global norm "
                "does, so it sees a layer's experts as one [expert, out, in] array. For it to see "
                "each expert's matrix, clip with learner.max_grad_norm instead."
            )
        else:
            self._experts = experts

    def tree(self, stacks: Weights) -> Weights:
        tensors: Weights = {}
        for leaf in self._trained:
            layers = jnp.unstack(stacks[leaf.name].reshape(-1, *tensor_shape(leaf)))
            tensors |= dict(zip(leaf.tensor_names, layers, strict=True))
        return {name: tensors[name] for name in self._tensors}

    def stacks(self, tree: Weights) -> Weights:
        stacks = {}
        for leaf in self._trained:
            frozen = jnp.zeros(tensor_shape(leaf))
            layers = [tree.get(name, frozen) for name in leaf.tensor_names]
            stacks[leaf.name] = jnp.stack(layers).reshape(leaf.shape)
        return stacks

    def adapt(self, transformation: optax.GradientTransformation) -> optax.GradientTransformation:
        return _mapped_over(self._experts, transformation) if self._experts else transformation


class ModuleTreeView(View):
    """The model's module tree, with None in place of all that is not trained."""

    def __init__(self, skeleton: Skeleton, trained: list[Leaf]) -> None:
        self._trained = trained
        by_name = {leaf.name: leaf for leaf in trained}
        model = jax.eval_shape(skeleton.fill, _abstract(skeleton.leaves.values()))
        # The skeleton lists its leaves in the tree's order. Here each name stands for its array.
        named = jax.tree.unflatten(jax.tree.structure(model), skeleton.leaves)
        paths, self._structure = jax.tree.flatten_with_path(_trained_modules(named, by_name))
        self._leaf_at = {path: by_name[name] for path, name in paths}

    def tree(self, stacks: Weights) -> PyTree:
        arrays = [stacks[leaf.name] for leaf in self._leaf_at.values()]
        return jax.tree.unflatten(self._structure, arrays)

    def stacks(self, tree: PyTree) -> Weights:
        names = (leaf.name for leaf in self._leaf_at.values())
        return dict(zip(names, jax.tree.leaves(tree), strict=True))


def _trained_modules(model: PyTree, trained: dict[str, Leaf]) -> PyTree:
    """Returns a model's trained modules, in the classes by which Levanter's optimisers know them.

    The model has the name of each leaf in place of its array. Routed experts become a stack of
    Linear modules.
    """

    def is_module_with_weight(node: object) -> bool:
        return isinstance(node, eqx.Module) and hax.is_named_array(getattr(node, "weight", None))

    def pruned(node: PyTree) -> PyTree:
        if hax.is_named_array(node):
            return node if node.array in trained else None
        kept = hax.tree_util.tree_map(pruned, node)
        if kept.weight is None:
            # Levanter cannot take a Linear with no weight.
            bias = getattr(kept, "bias", None)
            return None if bias is None else {"bias": bias}
        if isinstance(kept, hax.nn.RmsNorm):
            # Levanter spares a norm from weight decay by its class's name, so no subclass will do.
            return hax.nn.RmsNorm(kept.axis, kept.weight, kept.bias)
        axes = [hax.Axis(*axis) for axis in trained[node.weight.array].axes if axis[0] != "layer"]
        if axes[0].name != "expert":
            return kept
        expert, outputs, inputs = axes
        linear = hax.nn.Linear(kept.weight, kept.bias, inputs, outputs)
        return hax.nn.Stacked(linear, expert, hax.ScanCheckpointPolicy(disable=True))

    return hax.tree_util.tree_map(pruned, model, is_leaf=is_module_with_weight)


def _mapped_over(
    names: Collection[str], optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Maps an optimiser over the first axis of the tensors `names`, and of their state."""
    keys = set(map(DictKey, names))

    def axes(tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: 0 if keys & set(path) else None, tree)

    def init(params: Weights) -> optax.OptState:
        first = params | {name: params[name][0] for name in names}
        state = jax.eval_shape(optimizer.init, first)
        return jax.vmap(optimizer.init, (axes(params),), axes(state))(params)

    def update(gradient: PyTree, state: optax.OptState, params: PyTree = None) -> PyTree:
        arguments = gradient, state, params
        return jax.vmap(optimizer.update, axes(arguments), axes((gradient, state)))(*arguments)

    return optax.GradientTransformation(init, update)


def _layer_masks(trained: list[Leaf], trainable: Trainable) -> dict[str, np.ndarray]:
    """Returns which layers are trained, for each stack in which only some are."""
    masks = {}
    for leaf in trained:
        is_trained = np.array([name in trainable for name in leaf.tensor_names])
        if not is_trained.all():
            masks[leaf.name] = is_trained.reshape(-1, *(1 for _ in leaf.shape[1:]))
    return masks


def _anonymous_axes(shape: tuple[int, ...]) -> tuple[tuple[str, int], ...]:
    """Returns axes for state that mirrors no weight. The longest is sharded, as "embed" is."""
    longest = max(range(len(shape)), key=lambda axis: (shape[axis], axis), default=None)
    return tuple(
        ("embed" if axis == longest else f"axis{axis}", size) for axis, size in enumerate(shape)
    )


def _abstract(leaves: Collection[Leaf]) -> shards.Abstract:
    return {leaf.name: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for leaf in leaves}


def _joined(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_levanters(node: object) -> bool:
    return type(node).__module__.startswith("levanter.")
