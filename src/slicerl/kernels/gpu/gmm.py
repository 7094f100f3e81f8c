"""The grouped matmul on a GPU and its gradients, as Pallas kernels for Triton.

XLA's own `ragged_dot` would multiply every row by every expert there. Here a program computes one
tile of the result. The programs that start together have the same expert, so its weight comes from
memory once, and from the cache after that.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.gmm import Blocks, Gmm, Stack
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE


@dataclass(frozen=True)
class Tile:
    """The part of a result that one program computes, `depth` terms at a time, in 16 bits."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def fitted(self, height: int, width: int, depth: int, itemsize: int) -> "Tile":
        """Returns the tile for a matmul that may be smaller than it, or have a wider type."""

        def side(most: int, size: int) -> int:
            return max(TRITON_MIN_DOT_SIZE, min(most, pl.next_power_of_2(size)))

        return replace(
            self,
            height=side(self.height, height),
            width=side(self.width * 2 // itemsize, width),
            depth=side(self.depth * 2 // itemsize, depth),
        )

    @property
    def params(self) -> triton.CompilerParams:
        return triton.CompilerParams(num_warps=self.warps, num_stages=self.stages)


@dataclass(frozen=True)
class TritonGmm(Gmm):
    """`Gmm` says what each method computes.

    The tiles were timed on an H100. Each takes at most 96 KiB of shared memory, which every GPU
    since Ampere has. Tiles of twice that multiply up to an eighth faster on the H100.
    """

    interpret: bool
    many_rows: Tile = Tile(128, 128, 64, warps=4, stages=3)
    few_rows: Tile = Tile(32, 64, 128, warps=4, stages=3)
    """For blocks no taller than it, whose matmuls wait for the weights."""
    gradient: Tile = Tile(128, 128, 64, warps=4, stages=3)

    def multiply(
        self,
        x: Float[Array, "row depth"],
        stack: Stack,
        first: Int[Array, ""],
        blocks: Blocks,
        *,
        transpose: bool,
    ) -> Float[Array, "row width"]:
        rows = len(x) // len(blocks.experts)
        width = stack.shape[1 if transpose else 2]
        tile = self.many_rows
        if rows <= self.few_rows.height:
            # A step reads as many bytes of an 8-bit weight as of any other.
            tile = replace(
                self.few_rows, depth=self.few_rows.depth * max(1, 2 // stack.dtype.itemsize)
            )
        tile = tile.fitted(rows, width, x.shape[1], x.itemsize)
        return pl.pallas_call(
            functools.partial(_multiply_kernel, tile, transpose),
            name="gmm_forward" if transpose else "gmm_grad_x",
            grid=(pl.cdiv(width, tile.width), len(x) // tile.height),
            out_shape=jax.ShapeDtypeStruct((len(x), width), x.dtype),
            compiler_params=tile.params,
            interpret=self.interpret,
        )(blocks, first[None], x, stack)

    def grad_weight(
        self, grad_out: Float[Array, "row out"], x: Float[Array, "row inner"], blocks: Blocks
    ) -> Float[Array, "expert out inner"]:
        return self._gradient(grad_out, x, blocks, None, jnp.int32(0))

    def add_grad_weight(
        self,
        grad_out: Float[Array, "row out"],
        x: Float[Array, "row inner"],
        blocks: Blocks,
        sums: Float32[Array, "matrix out inner"],
        first: Int[Array, ""],
    ) -> Float32[Array, "matrix out inner"]:
        return self._gradient(grad_out, x, blocks, sums, first)

    def _gradient(
        self, grad_out: Array, x: Array, blocks: Blocks, sums: Array | None, first: Array
    ) -> Array:
        rows = len(x) // len(blocks.experts)
        shape = experts, out, inner = len(blocks.bounds) - 1, grad_out.shape[1], x.shape[1]
        tile = self.gradient.fitted(out, inner, rows, x.itemsize)
        return pl.pallas_call(
            functools.partial(_gradient_kernel, tile, rows),
            name="gmm_grad_weight",
            grid=(pl.cdiv(inner, tile.width), pl.cdiv(out, tile.height), experts),
            out_shape=jax.ShapeDtypeStruct(shape, x.dtype) if sums is None else sums,
            input_output_aliases={} if sums is None else {4: 0},
            compiler_params=tile.params,
            interpret=self.interpret,
        )(blocks.bounds, first[None], grad_out, x, sums)


# The kernels. Their arguments are references to whole arrays.


def _multiply_kernel(
    tile: Tile,
    transpose: bool,
    blocks: Blocks,
    first: Int[Array, " 1"],
    x: Float[Array, "row depth"],
    stack: Stack,
    result: Float[Array, "row width"],
) -> None:
    block = jax.lax.div(pl.program_id(1), len(x) // len(blocks.experts) // tile.height)
    rows = pl.ds(pl.program_id(1) * tile.height, tile.height)
    columns = pl.ds(pl.program_id(0) * tile.width, tile.width)

    @pl.when(block < blocks.bounds[len(blocks.bounds) - 1])
    def compute() -> None:
        matrix = first[0] + blocks.experts[block]

        def add(step: Array, total: Array) -> Array:
            terms = pl.ds(step * tile.depth, tile.depth)
            weight = load_tile(
                stack, matrix, *((columns, terms) if transpose else (terms, columns))
            )
            weight = weight.astype(x.dtype)
            return total + triton.dot(load_tile(x, rows, terms), weight, trans_b=transpose)

        zeros = jnp.zeros((tile.height, tile.width), jnp.float32)
        total = jax.lax.fori_loop(0, pl.cdiv(x.shape[1], tile.depth), add, zeros)
        store_tile(result, total, rows, columns)


def _gradient_kernel(
    tile: Tile,
    block_rows: int,
    bounds: Int[Array, " expert+1"],
    first: Int[Array, " 1"],
    grad_out: Float[Array, "row out"],
    x: Float[Array, "row inner"],
    sums: Float32[Array, "matrix out inner"] | None,
    result: Float[Array, "matrix out inner"],
) -> None:
    expert = pl.program_id(2)
    out = pl.ds(pl.program_id(1) * tile.height, tile.height)
    inner = pl.ds(pl.program_id(0) * tile.width, tile.width)
    start, stop = (bounds[n] * (block_rows // tile.depth) for n in (expert, expert + 1))

    def add(step: Array, total: Array) -> Array:
        rows = pl.ds(step * tile.depth, tile.depth)
        return total + triton.dot(
            load_tile(grad_out, rows, out), load_tile(x, rows, inner), trans_a=True
        )

    @pl.when(sums is None or start < stop)
    def compute() -> None:
        index = first[0] + expert, out, inner
        zeros = jnp.zeros((tile.height, tile.width), jnp.float32)
        total = jax.lax.fori_loop(start, stop, add, zeros)
        store_tile(result, total if sums is None else total + load_tile(sums, *index), *index)


def load_tile(array: Any, *index: Any) -> Array:
    """Reads a tile, with zeros where it reaches past the array."""
    mask = _is_inside(array, *index[-2:])
    zero = 0 if jnp.issubdtype(array.dtype, jnp.integer) else 0.0
    return triton.load(array.at[index], mask=mask, other=None if mask is None else zero)


def store_tile(array: Any, tile: Array, *index: Any) -> None:
    """Writes the part of a tile that lies within the array."""
    triton.store(array.at[index], tile.astype(array.dtype), mask=_is_inside(array, *index[-2:]))


def _is_inside(array: Any, rows: pl.Slice, columns: pl.Slice) -> Array | None:
    """Returns the mask of a tile of the last two axes, or None if such tiles divide them evenly."""
    height, width = array.shape[-2:]
    if height % rows.size == 0 and width % columns.size == 0:
        return None
    inside_rows = rows.start + jnp.arange(rows.size) < height
    return inside_rows[:, None] & (columns.start + jnp.arange(columns.size) < width)
