"""The grouped product on a GPU, as two Triton kernels.

XLA's own `ragged_dot` would multiply every row with every expert there.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from slicerl.kernels.gpu.flash_kernels import Ref

_ROWS = 64
_MOST_SIDE = 128
_MOST_INNER = 64
_LEAST_SIDE = 16
"""Of a product in Triton."""


class _Stretches(NamedTuple):
    """Rows that belong to one expert."""

    expert: Ref
    start: Ref
    stop: Ref


def triton_product(
    x: Float[Array, "pair inner"],
    weight: Float[Array, "expert out inner"],
    sizes: Int[Array, " expert"],
    *,
    interpret: bool,
) -> Float[Array, "pair out"]:
    _, out, inner = weight.shape
    more_inner = 0, -inner % _LEAST_SIDE
    # An expert's last block reaches past its rows.
    padded = jnp.pad(x, [(0, _ROWS), more_inner])
    weight = jnp.pad(weight, [(0, 0), (0, -out % _LEAST_SIDE), more_inner])
    return _product(interpret, padded, weight, sizes)[: len(x), :out]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(interpret: bool, x: Array, weight: Array, sizes: Array) -> Array:
    return _by_blocks(interpret, x, weight, sizes, transposed=True)


def _forward(interpret: bool, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _product(interpret, *inputs), inputs


def _backward(
    interpret: bool, inputs: tuple[Array, ...], of_result: Array
) -> tuple[Array, Array, None]:
    x, weight, sizes = inputs
    experts, out, inner = weight.shape
    block = None, math.gcd(out, _MOST_SIDE), math.gcd(inner, _MOST_INNER)
    stops = sizes.cumsum()
    of_weight = _call(
        grouped_weight_gradient,
        interpret,
        grid=(experts, out // block[1], inner // block[2]),
        out_specs=pl.BlockSpec(block, lambda *index: index),
        out_shape=jax.ShapeDtypeStruct(weight.shape, weight.dtype),
    )(stops - sizes, stops, of_result, x)
    return _by_blocks(interpret, of_result, weight, sizes, transposed=False), of_weight, None


_product.defvjp(_forward, _backward)


def _by_blocks(interpret: bool, x: Array, weight: Array, sizes: Array, transposed: bool) -> Array:
    out = weight.shape[1 if transposed else 2]
    blocks = _blocks(sizes, len(x) // _ROWS + len(sizes))
    return _call(
        grouped_product if transposed else grouped_input_gradient,
        interpret,
        grid=(len(blocks.expert), out // math.gcd(out, _MOST_SIDE)),
        out_shape=jax.ShapeDtypeStruct((len(x), out), x.dtype),
    )(blocks, x, weight)


def _blocks(sizes: Array, most: int) -> _Stretches:
    """Each expert's rows in blocks. The spare blocks begin after they end."""
    counts = -(-sizes // _ROWS)
    numbers = jnp.arange(most)
    expert = jnp.minimum((numbers[:, None] >= counts.cumsum()).sum(1), len(sizes) - 1)
    before = numbers - (counts.cumsum() - counts)[expert]
    stop = sizes.cumsum()[expert]
    return _Stretches(expert, stop - sizes[expert] + before * _ROWS, stop)


def _call(kernel: Any, interpret: bool, **layout: Any) -> Any:
    options = triton.CompilerParams(num_warps=4, num_stages=2)
    return pl.pallas_call(kernel, compiler_params=options, interpret=interpret, **layout)


def grouped_product(blocks: _Stretches, x: Ref, weight: Ref, result: Ref) -> None:
    _multiply(blocks, x, lambda expert, inner, out: weight[expert, out, inner].T, result)


def grouped_input_gradient(blocks: _Stretches, x: Ref, weight: Ref, result: Ref) -> None:
    _multiply(blocks, x, lambda expert, inner, out: weight[expert, inner, out], result)


def _multiply(blocks: _Stretches, x: Ref, weight_block: Any, result: Ref) -> None:
    expert, start, stop = (ref[pl.program_id(0)] for ref in blocks)
    width = math.gcd(result.shape[1], _MOST_SIDE)
    depth = math.gcd(x.shape[1], _MOST_INNER)
    rows = pl.ds(start, _ROWS)
    out = pl.ds(pl.program_id(1) * width, width)

    def add(step: Array, total: Array) -> Array:
        inner = pl.ds(step * depth, depth)
        return total + triton.dot(x[rows, inner], weight_block(expert, inner, out))

    @pl.when(start < stop)
    def store() -> None:
        total = jax.lax.fori_loop(0, x.shape[1] // depth, add, jnp.zeros((_ROWS, width)))
        is_mine = jnp.broadcast_to(start + jnp.arange(_ROWS)[:, None] < stop, total.shape)
        triton.store(result.at[rows, out], total.astype(result.dtype), mask=is_mine)


def grouped_weight_gradient(
    starts: Ref, stops: Ref, of_result: Ref, x: Ref, of_weight: Ref
) -> None:
    start = starts[pl.program_id(0)]
    stop = stops[pl.program_id(0)]
    width, depth = of_weight.shape
    out = pl.ds(pl.program_id(1) * width, width)
    inner = pl.ds(pl.program_id(2) * depth, depth)

    def add(step: Array, total: Array) -> Array:
        first = start + step * _ROWS
        rows = pl.ds(first, _ROWS)
        is_mine = first + jnp.arange(_ROWS)[:, None] < stop
        return total + triton.dot(jnp.where(is_mine, of_result[rows, out], 0).T, x[rows, inner])

    total = jax.lax.fori_loop(0, pl.cdiv(stop - start, _ROWS), add, jnp.zeros(of_weight.shape))
    of_weight[...] = total.astype(of_weight.dtype)
