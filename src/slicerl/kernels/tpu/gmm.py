"""The grouped matmul on a TPU and its gradients, as Pallas kernels.

A grid step takes one block of rows, and spare blocks get no step. An expert's blocks follow each
other, so its tile of the weight, or of the gradient, stays in vector memory for all of them.

JAX's megablox kernels are not used. They take no 8-bit weights, cannot add to one layer of a stack,
and compute a block again for each expert that has rows in it.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.gmm import Blocks, Gmm, Stack
from slicerl.kernels.shapes import LANES

_NO_BLOCK = -1


@dataclass(frozen=True)
class TpuGmm(Gmm):
    """`Gmm` says what each method computes.

    With two buffers for each operand, the tiles keep a kernel within 16 MiB of vector memory for
    matrices of up to 4,096 by 4,096 in bfloat16.
    """

    interpret: bool
    weight_tile_bytes: int = 3 * 2**20
    """The most that a tile of a weight takes, in the type of the computation."""
    gradient_tile_bytes: int = 9 * 2**18

    def multiply(
        self,
        x: Float[Array, "row depth"],
        stack: Stack,
        first: Int[Array, ""],
        blocks: Blocks,
        *,
        transpose: bool,
    ) -> Float[Array, "row width"]:
        rows, depth = len(x) // len(blocks.experts), x.shape[1]
        width = stack.shape[1 if transpose else 2]
        columns = _even_tile(width, self.weight_tile_bytes // (depth * x.itemsize))
        if transpose:
            weight = pl.BlockSpec((None, columns, depth), lambda c, b, matrix: (matrix[b], c, 0))
        else:
            weight = pl.BlockSpec((None, depth, columns), lambda c, b, matrix: (matrix[b], 0, c))
        return pl.pallas_call(
            functools.partial(_multiply_kernel, transpose),
            name="gmm_forward" if transpose else "gmm_grad_x",
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(pl.cdiv(width, columns), jnp.maximum(blocks.bounds[-1], 1)),
                in_specs=[pl.BlockSpec((rows, depth), lambda c, b, _: (b, 0)), weight],
                out_specs=pl.BlockSpec((rows, columns), lambda c, b, _: (b, c)),
            ),
            out_shape=jax.ShapeDtypeStruct((len(x), width), x.dtype),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary"),
                vmem_limit_bytes=_vector_memory(
                    x.itemsize * (2 * rows * depth + 2 * depth * columns + 4 * rows * columns)
                ),
            ),
            interpret=self.interpret,
        )(first + blocks.experts, x, stack)

    def grad_weight(
        self, grad_out: Float[Array, "row out"], x: Float[Array, "row inner"], blocks: Blocks
    ) -> Float[Array, "expert out inner"]:
        shape = len(blocks.bounds) - 1, grad_out.shape[1], x.shape[1]
        # An expert with no rows gets one step too, which writes its zeros.
        steps = jnp.cumulative_sum(jnp.maximum(jnp.diff(blocks.bounds), 1), include_initial=True)
        experts = Blocks.of(steps, len(blocks.experts) + shape[0]).experts
        own = blocks.bounds[experts] + jnp.arange(len(experts)) - steps[experts]
        visited = jnp.where(own < blocks.bounds[experts + 1], own, _NO_BLOCK)
        result = jax.ShapeDtypeStruct(shape, x.dtype)
        return self._gradient(grad_out, x, blocks, steps[-1], experts, visited, result, None)

    def add_grad_weight(
        self,
        grad_out: Float[Array, "row out"],
        x: Float[Array, "row inner"],
        blocks: Blocks,
        sums: Float32[Array, "matrix out inner"],
        first: Int[Array, ""],
    ) -> Float32[Array, "matrix out inner"]:
        used = blocks.bounds[-1]
        numbers = jnp.arange(len(blocks.experts))
        visited = jnp.where(numbers < used, numbers, _NO_BLOCK)
        matrices = first + blocks.experts
        return self._gradient(
            grad_out, x, blocks, jnp.maximum(used, 1), matrices, visited, sums, sums
        )

    def _gradient(
        self,
        grad_out: Float[Array, "row out"],
        x: Float[Array, "row inner"],
        blocks: Blocks,
        steps: Int[Array, ""],
        matrices: Int[Array, " step"],
        visited: Int[Array, " step"],
        result: Array | jax.ShapeDtypeStruct,
        sums: Array | None,
    ) -> Array:
        """In each step, adds the gradient of the `visited` block to one of the `matrices`."""
        rows = len(x) // len(blocks.experts)
        _, out, inner = result.shape
        side = math.isqrt(self.gradient_tile_bytes // result.dtype.itemsize)
        height, width = _even_tile(out, side), _even_tile(inner, side)
        is_rounded = result.dtype != jnp.float32
        tile = pl.BlockSpec((None, height, width), lambda o, i, s, matrix, _: (matrix[s], o, i))
        return pl.pallas_call(
            _gradient_kernel,
            name="gmm_grad_weight",
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(pl.cdiv(out, height), pl.cdiv(inner, width), steps),
                in_specs=[
                    pl.BlockSpec((rows, height), lambda o, i, s, _, b: (jnp.maximum(b[s], 0), o)),
                    pl.BlockSpec((rows, width), lambda o, i, s, _, b: (jnp.maximum(b[s], 0), i)),
                    None if sums is None else tile,
                ],
                out_specs=tile,
                scratch_shapes=[pltpu.VMEM((height, width), jnp.float32)] if is_rounded else [],
            ),
            out_shape=jax.ShapeDtypeStruct(result.shape, result.dtype),
            input_output_aliases={} if sums is None else {4: 0},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            interpret=self.interpret,
        )(matrices, visited, grad_out, x, sums)


def _even_tile(size: int, most: int) -> int:
    """Returns the side of tiles that cut `size` as evenly as whole vectors allow."""
    tiles = math.ceil(size / max(LANES, most - most % LANES))
    return size if tiles == 1 else math.ceil(size / tiles / LANES) * LANES


def _vector_memory(buffers: int) -> int | None:
    """Returns the limit to ask for, or None if the default of 16 MiB has room for the buffers."""
    return None if buffers <= 14 * 2**20 else buffers + 4 * 2**20


# The kernels. Their arguments are references to tiles.


def _multiply_kernel(
    transpose: bool,
    matrices: Int[Array, " block"],
    x: Float[Array, "row depth"],
    weight: Array,
    result: Float[Array, "row column"],
) -> None:
    terms = ((1,), (1 if transpose else 0,)), ((), ())
    product = jax.lax.dot_general(
        x[...], weight[...].astype(x.dtype), terms, preferred_element_type=jnp.float32
    )
    result[...] = product.astype(result.dtype)


def _gradient_kernel(
    matrices: Int[Array, " step"],
    visited: Int[Array, " step"],
    grad_out: Float[Array, "row out"],
    x: Float[Array, "row inner"],
    sums: Float32[Array, "out inner"] | None,
    result: Float[Array, "out inner"],
    scratch: Float32[Array, "out inner"] | None = None,
) -> None:
    """Sums in the result itself if that is float32, and otherwise in `scratch`."""
    total = result if scratch is None else scratch
    step, last = pl.program_id(2), pl.num_programs(2) - 1
    matrix = matrices[step]

    @pl.when((step == 0) | (matrices[jnp.maximum(step - 1, 0)] != matrix))
    def begin() -> None:
        total[...] = jnp.zeros_like(total) if sums is None else sums[...]

    @pl.when(visited[step] != _NO_BLOCK)
    def add() -> None:
        over_rows = ((0,), (0,)), ((), ())
        total[...] += jax.lax.dot_general(
            grad_out[...], x[...], over_rows, preferred_element_type=jnp.float32
        )

    if scratch is not None:

        @pl.when((step == last) | (matrices[jnp.minimum(step + 1, last)] != matrix))
        def end() -> None:
            result[...] = total[...].astype(result.dtype)
