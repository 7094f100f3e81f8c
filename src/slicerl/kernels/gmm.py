"""The grouped matmul (gmm), which multiplies each block of rows by its own expert's weight.

Each expert's rows are padded to whole blocks, so no block spans two experts, and no kernel masks
rows. `Gmm` has the derivative, and the two operations that a set's kernels provide.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, Shaped

from slicerl.kernels.accumulation import TrainingWeight, Weight
from slicerl.kernels.interface import unrounded

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])

type Stack = Shaped[Array, "matrix out inner"]
"""The weights of one layer's experts, or of several layers' end to end. They may be in 8 bits."""


class Blocks(NamedTuple):
    """Which blocks of rows are whose. The blocks after the last expert's are spare."""

    bounds: Int[Array, " expert+1"]
    """The first block of each expert, and then the first spare one."""
    experts: Int[Array, " block"]
    """Each block's expert. A spare block names the last."""

    @staticmethod
    def of(bounds: Int[Array, " expert+1"], count: int) -> "Blocks":
        return Blocks(bounds, (jnp.arange(count)[:, None] >= bounds[1:-1]).sum(1))


@dataclass(frozen=True)
class Gmm:
    """The grouped matmul as XLA's `ragged_dot`. The sets with Pallas kernels subclass it.

    It sets its own precision, since the user of a loaded model takes the gradient at any other.
    """

    max_block_rows: int

    def __call__(
        self, x: Float[Array, "row inner"], weight: Weight, blocks: Blocks
    ) -> Float[Array, "row out"]:
        """Multiplies each block by `weight[expert].T`. A spare block may get anything, even NaN."""
        return _gmm(self, x, weight, blocks)

    def multiply(
        self,
        x: Float[Array, "row depth"],
        stack: Stack,
        first: Int[Array, ""],
        blocks: Blocks,
        *,
        transpose: bool,
    ) -> Float[Array, "row width"]:
        """Multiplies each block by `stack[first + expert]`, or by its transpose."""
        weight = jax.lax.dynamic_slice_in_dim(stack, first, len(blocks.bounds) - 1).astype(x.dtype)
        weight = weight.mT if transpose else weight
        return unrounded(x.dtype, jax.lax.ragged_dot)(x, weight, _group_sizes(x, blocks))

    def grad_weight(
        self, grad_out: Float[Array, "row out"], x: Float[Array, "row inner"], blocks: Blocks
    ) -> Float[Array, "expert out inner"]:
        """Returns `grad_out.T @ x` over each expert's rows."""
        ragged_dot = unrounded(x.dtype, jax.lax.ragged_dot_general)
        return ragged_dot(grad_out, x, _group_sizes(x, blocks), _OVER_ROWS)

    def add_grad_weight(
        self,
        grad_out: Float[Array, "row out"],
        x: Float[Array, "row inner"],
        blocks: Blocks,
        sums: Float32[Array, "matrix out inner"],
        first: Int[Array, ""],
    ) -> Float32[Array, "matrix out inner"]:
        """Adds `grad_weight` to the `sums` from matrix `first` on, in place."""
        gradient = self.grad_weight(grad_out, x, blocks)
        before = jax.lax.dynamic_slice_in_dim(sums, first, len(gradient))
        return jax.lax.dynamic_update_slice_in_dim(sums, before + gradient, first, 0)


def _group_sizes(x: Float[Array, "row depth"], blocks: Blocks) -> Int[Array, " expert"]:
    return jnp.diff(blocks.bounds) * (len(x) // len(blocks.experts))


def _in_stack(weight: Weight) -> tuple[Stack, Int[Array, ""]]:
    """Returns the array in which a layer's experts lie, and where in it they begin."""
    if not isinstance(weight, TrainingWeight):
        return weight, jnp.int32(0)
    layer = 0 if weight.layer is None else weight.layer
    return jax.lax.collapse(weight.values, 0, -2), jnp.int32(layer * weight.shape[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gmm(gmm: Gmm, x: Array, weight: Weight, blocks: Blocks) -> Array:
    return gmm.multiply(x, *_in_stack(weight), blocks, transpose=True)


def _forward(
    gmm: Gmm, x: Array, weight: Weight, blocks: Blocks
) -> tuple[Array, tuple[Array, Weight, Blocks]]:
    return _gmm(gmm, x, weight, blocks), (x, weight, blocks)


def _backward(
    gmm: Gmm, residuals: tuple[Array, Weight, Blocks], grad_out: Array
) -> tuple[Array, Array | None, None]:
    x, weight, blocks = residuals
    stack, first = _in_stack(weight)
    grad_x = gmm.multiply(grad_out, stack, first, blocks, transpose=False)
    if not isinstance(weight, TrainingWeight):
        return grad_x, gmm.grad_weight(grad_out, x, blocks), None
    if (total := weight.gradient_sum) is not None:
        sums = gmm.add_grad_weight(grad_out, x, blocks, total[...].reshape(stack.shape), first)
        total[...] = sums.reshape(total.shape)
    return grad_x, None, None


_gmm.defvjp(_forward, _backward)
