"""`TrainingWeight`, a weight whose gradient the backward pass adds straight into the step's sum.

Left to itself, JAX returns a gradient as large as the model, which it first zeroes and then fills
layer by layer. Only then could that be added to the sum. Here each weight brings a `jax.Ref` to its
sum, the backward rule of whatever reads the weight adds to that, and JAX's own gradient stays zero.

JAX runs a backward rule only if an input is differentiated, so the caller must differentiate with
respect to the `values`. It cannot pass a `Ref` through the derivative of `lax.cond`.
"""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainingWeight:
    """A weight, or one layer of a stack of them. A kernel may use either without copying it."""

    values: Float[Array, "..."]
    """The weight or the whole stack, rounded to the compute dtype."""
    gradient_sum: jax.Ref | None
    """A float32 array of the same shape. None if the weight is frozen."""
    layer: Int[Array, ""] | None = None
    """Which layer of the stack is meant."""
    sharding: NamedSharding | None = dataclasses.field(default=None, metadata={"static": True})
    """That of `values` and of the sum, if there are several chips."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape if self.layer is None else self.values.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def at_layer(self, layer: Int[Array, ""]) -> "TrainingWeight":
        return dataclasses.replace(self, layer=layer)

    def add_gradient(self, gradient: Float[Array, "..."]) -> None:
        """Adds to the sum in place. It is for a backward rule to call.

        The gradient may have any shape of the weight's size, such as that of the matmul it is from.
        """
        if self.gradient_sum is None:
            return
        whole = self.gradient_sum[...]
        if self.sharding is not None:  # The chips exchange the gradient before it is widened.
            gradient = _as_stored(self, gradient.reshape(self.shape))
        before = _layer_of(whole, self.layer).reshape(gradient.shape)
        total = (before + gradient.astype(jnp.float32)).reshape(self.shape)
        if self.layer is not None:
            total = jax.lax.dynamic_update_index_in_dim(
                whole, total, self.layer, 0, allow_negative_indices=False
            )
        self.gradient_sum[...] = total


type Weight = Float[Array, "..."] | TrainingWeight
"""A plain array gets its gradient from JAX in the ordinary way."""


def is_training_weight(node: object) -> bool:
    return isinstance(node, TrainingWeight)


def read(weights: PyTree) -> PyTree:
    """Replaces each `TrainingWeight` by a plain array, whose gradient is then added to its sum."""

    def plain(weight: Weight) -> Array:
        return _read(weight) if isinstance(weight, TrainingWeight) else weight

    return jax.tree.map(plain, weights, is_leaf=is_training_weight)


def take_rows(table: Weight, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
    """Returns `table[ids]`. The many gradients of a frequent id are summed in float32."""
    if isinstance(table, TrainingWeight):
        return _take_rows(table, ids)
    return table.astype(jnp.float32)[ids].astype(table.dtype)


def _layer_of(stack: Array, layer: Int[Array, ""] | None) -> Array:
    if layer is None:
        return stack
    # XLA adds in place only at the very same index, which a check for negatives would undo.
    return jax.lax.dynamic_index_in_dim(stack, layer, keepdims=False, allow_negative_indices=False)


def _as_stored(weight: TrainingWeight, array: Array) -> Array:
    """Lays out one layer like its stack. XLA might otherwise move the whole stack for each."""
    if weight.sharding is None:
        return array
    spec = weight.sharding.spec if weight.layer is None else P(*weight.sharding.spec[1:])
    array = jax.lax.with_sharding_constraint(array, weight.sharding.update(spec=spec))
    device = weight.sharding.mesh.abstract_mesh.abstract_device
    if device is None or device.platform != "gpu":
        return array
    # A GPU gathers along the outermost axis, for which XLA would transpose a copy of the stack.
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


@jax.custom_vjp
def _read(weight: TrainingWeight) -> Array:
    return _as_stored(weight, _layer_of(weight.values, weight.layer))


def _read_backward(weight: TrainingWeight, gradient: Array) -> tuple[None]:
    weight.add_gradient(gradient)
    return (None,)


_read.defvjp(lambda weight: (_read(weight), weight), _read_backward)


@jax.custom_vjp
def _take_rows(table: TrainingWeight, ids: Array) -> Array:
    return table.values[ids]


def _take_rows_backward(
    residuals: tuple[TrainingWeight, Array], grad_rows: Array
) -> tuple[None, None]:
    table, ids = residuals
    if table.gradient_sum is not None:
        table.gradient_sum[...] = table.gradient_sum[...].at[ids].add(grad_rows.astype(jnp.float32))
    return None, None


_take_rows.defvjp(lambda table, ids: (_take_rows(table, ids), (table, ids)), _take_rows_backward)
