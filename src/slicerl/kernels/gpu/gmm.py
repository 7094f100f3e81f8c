"""The grouped matmul on a GPU and its two gradients, as Pallas kernels for Triton.

XLA's own `ragged_dot` would multiply every row by every expert there. Here a block of rows never
spans two experts: each expert's blocks begin at its first row, and its last block is masked.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE

_BLOCK_ROWS = 64
_MAX_BLOCK_OUT = 128
_MAX_BLOCK_INNER = 64

_triton_call = functools.partial(
    pl.pallas_call, compiler_params=triton.CompilerParams(num_warps=4, num_stages=2)
)

type _Inputs = Float[Array, "pair inner"]
type _Weight = Float[Array, "expert out inner"]
type _GroupSizes = Int[Array, " expert"]
type _Outputs = Float[Array, "pair out"]


def triton_gmm(
    x: _Inputs, weight: _Weight, group_sizes: _GroupSizes, *, interpret: bool
) -> _Outputs:
    """Computes the grouped matmul that `experts.Gmm` describes."""
    _, out, inner = weight.shape
    inner_padding = 0, -inner % TRITON_MIN_DOT_SIZE
    # An expert's last block reaches past its rows.
    padded = jnp.pad(x, [(0, _BLOCK_ROWS), inner_padding])
    weight = jnp.pad(weight, [(0, 0), (0, -out % TRITON_MIN_DOT_SIZE), inner_padding])
    return _gmm(interpret, padded, weight, group_sizes)[: len(x), :out]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gmm(interpret: bool, x: _Inputs, weight: _Weight, group_sizes: _GroupSizes) -> _Outputs:
    return _over_row_blocks(gmm_forward, x, weight, group_sizes, weight.shape[1], interpret)


def _forward(interpret: bool, *inputs: Array) -> tuple[_Outputs, tuple[Array, ...]]:
    return _gmm(interpret, *inputs), inputs


def _backward(
    interpret: bool, residuals: tuple[Array, ...], grad_out: _Outputs
) -> tuple[_Inputs, _Weight, None]:
    x, weight, group_sizes = residuals
    experts, out, inner = weight.shape
    block_out = math.gcd(out, _MAX_BLOCK_OUT)
    block_inner = math.gcd(inner, _MAX_BLOCK_INNER)
    stops = group_sizes.cumsum()
    grad_weight = _triton_call(
        gmm_grad_weight,
        grid=(experts, out // block_out, inner // block_inner),
        out_specs=pl.BlockSpec((None, block_out, block_inner), lambda *index: index),
        out_shape=jax.ShapeDtypeStruct(weight.shape, weight.dtype),
        interpret=interpret,
    )(stops - group_sizes, stops, grad_out, x)
    grad_x = _over_row_blocks(gmm_grad_x, grad_out, weight, group_sizes, inner, interpret)
    return grad_x, grad_weight, None


_gmm.defvjp(_forward, _backward)


class _RowBlocks(NamedTuple):
    """The expert of each block of rows, the block's first row, and the end of that expert's rows.

    There are as many blocks as the worst case needs. A spare one has `start >= stop`.
    """

    expert: Int[Array, " block"]
    start: Int[Array, " block"]
    stop: Int[Array, " block"]


def _over_row_blocks(
    kernel: Callable[..., None],
    x: Float[Array, "pair depth"],
    weight: _Weight,
    group_sizes: _GroupSizes,
    width: int,
    interpret: bool,
) -> Float[Array, "pair width"]:
    """Launches a kernel with one program for each block of rows and block of output columns."""
    counts = -(-group_sizes // _BLOCK_ROWS)
    numbers = jnp.arange(len(x) // _BLOCK_ROWS + len(group_sizes))
    expert = jnp.minimum((numbers[:, None] >= counts.cumsum()).sum(1), len(group_sizes) - 1)
    within_expert = numbers - (counts.cumsum() - counts)[expert]
    stop = group_sizes.cumsum()[expert]
    blocks = _RowBlocks(expert, stop - group_sizes[expert] + within_expert * _BLOCK_ROWS, stop)
    return _triton_call(
        kernel,
        grid=(len(numbers), width // math.gcd(width, _MAX_BLOCK_OUT)),
        out_shape=jax.ShapeDtypeStruct((len(x), width), x.dtype),
        interpret=interpret,
    )(blocks, x, weight)


# The kernels. Their arguments are references to arrays of the shapes that are given.


def gmm_forward(blocks: _RowBlocks, x: _Inputs, weight: _Weight, result: _Outputs) -> None:
    """Computes one block of `x @ weight[expert].T`."""
    _matmul_block(blocks, x, lambda expert, inner, out: weight[expert, out, inner].T, result)


def gmm_grad_x(blocks: _RowBlocks, grad_out: _Outputs, weight: _Weight, grad_x: _Inputs) -> None:
    """Computes one block of `grad_out @ weight[expert]`."""
    _matmul_block(blocks, grad_out, lambda expert, out, inner: weight[expert, out, inner], grad_x)


def _matmul_block(
    blocks: _RowBlocks,
    x: Float[Array, "pair depth"],
    load_weight: Callable[[Array, Any, Any], Float[Array, "block_depth block_width"]],
    result: Float[Any, "pair width"],
) -> None:
    """Sums one block of the result over `depth`, and stores the rows that are its expert's own."""
    expert, start, stop = (ref[pl.program_id(0)] for ref in blocks)
    width = math.gcd(result.shape[1], _MAX_BLOCK_OUT)
    depth = math.gcd(x.shape[1], _MAX_BLOCK_INNER)
    rows = pl.ds(start, _BLOCK_ROWS)
    columns = pl.ds(pl.program_id(1) * width, width)

    def add(step: Array, total: Array) -> Array:
        summed = pl.ds(step * depth, depth)
        return total + triton.dot(x[rows, summed], load_weight(expert, summed, columns))

    @pl.when(start < stop)
    def store() -> None:
        total = jax.lax.fori_loop(0, x.shape[1] // depth, add, jnp.zeros((_BLOCK_ROWS, width)))
        is_own = jnp.broadcast_to(start + jnp.arange(_BLOCK_ROWS)[:, None] < stop, total.shape)
        triton.store(result.at[rows, columns], total.astype(result.dtype), mask=is_own)


def gmm_grad_weight(
    starts: Int[Array, " expert"],
    stops: Int[Array, " expert"],
    grad_out: _Outputs,
    x: _Inputs,
    grad_weight: Float[Array, "block_out block_inner"],
) -> None:
    """Computes one block of an expert's `grad_out.T @ x`, in a loop over that expert's rows."""
    start = starts[pl.program_id(0)]
    stop = stops[pl.program_id(0)]
    block_out, block_inner = grad_weight.shape
    out = pl.ds(pl.program_id(1) * block_out, block_out)
    inner = pl.ds(pl.program_id(2) * block_inner, block_inner)

    def add(step: Array, total: Array) -> Array:
        first = start + step * _BLOCK_ROWS
        rows = pl.ds(first, _BLOCK_ROWS)
        is_own = first + jnp.arange(_BLOCK_ROWS)[:, None] < stop
        return total + triton.dot(jnp.where(is_own, grad_out[rows, out], 0).T, x[rows, inner])

    steps = pl.cdiv(stop - start, _BLOCK_ROWS)
    total = jax.lax.fori_loop(0, steps, add, jnp.zeros(grad_weight.shape))
    grad_weight[...] = total.astype(grad_weight.dtype)
