"""Launchers, which run a function of one head's chunk of tokens over all chunks and heads.

The delta rule's chunked form is written once, as such functions. A launcher knows nothing of what
they compute. `Launcher` runs them as array operations, and the `gpu` and `tpu` sets each have one
that runs them as Pallas kernels.

An *operand* is an array of shape [chunk, head, ...] whose further axes are a vector or a matrix. If
it has one chunk, all chunks share that. If it has fewer heads than others, neighbouring heads share
them. A function is given its part of each operand, with floats in float32. Its operands come in two
trees, `whole` and `columns`. The last axis of all `columns` is the same, and the function must give
the right results for any block of that axis.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float32, Int, PyTree

from slicerl.kernels.delta_rule import Memory, Pairs, invert_by_blocks
from slicerl.kernels.interface import DeltaState, StateIndices

type Operands = PyTree
type Memories = tuple[Memory, ...]
type MapFunction = Callable[[Operands, Operands], tuple[PyTree, PyTree]]
"""Takes `whole` and `columns`. Returns sums over the columns, and results for each column."""
type ScanFunction = Callable[[Operands, Operands, Memories], tuple[PyTree, Memories]]
"""Takes `whole`, `columns` and the memories. Returns results for each column, and new memories."""
type MemoryPool = Float32[Array, "state head key_dim value_dim"]


class Shortcut(NamedTuple):
    """A cheaper function for some chunks. It may give None for results that nothing will read."""

    applies: Bool[Array, " chunk"]
    function: Callable[..., Any]


class Grid(NamedTuple):
    """The numbers of chunks and heads of a launch."""

    chunks: int
    heads: int

    @staticmethod
    def of(*operands: Operands) -> "Grid":
        sizes = [array.shape[:2] for array in jax.tree.leaves(operands)]
        return Grid(*map(max, zip(*sizes, strict=True)))


@dataclass(frozen=True)
class Launcher:
    """Runs the functions as array operations, with `vmap` and `scan`. It takes no shortcuts."""

    chunk: int
    """The tokens in a chunk of a packed row. It is a power of two."""
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    """The type of matmuls' operands, and of results that are matrices. Vectors are float32."""

    def padded(self, size: int) -> int:
        """Returns the size that the caller must pad an axis of an operand to."""
        return size

    def dot(self, a: Array, b: Array, axes: tuple[int, int] = (1, 0), /) -> Array:
        numbers = ((axes[0],), (axes[1],)), ((), ())
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        return jax.lax.dot_general(a, b, numbers, preferred_element_type=jnp.float32)

    def differentiable_dot(self, a: Array, b: Array, axes: tuple[int, int] = (1, 0), /) -> Array:
        """Returns `dot`, for functions that take a gradient.

        JAX's own rule would multiply float32 by `dtype`, and transpose some of the results.
        """
        return _differentiable_dot(self, a, b, axes)

    def invert(self, overlap: Pairs) -> Pairs:
        """Returns the inverse of `1 + overlap`."""
        identity = jnp.eye(len(overlap))
        return jax.scipy.linalg.solve_triangular(overlap, identity, lower=True, unit_diagonal=True)

    def take(
        self, dot: Any, tables: tuple[Float32[Array, "_ dim"], ...], indices: Int[Array, " token"]
    ) -> Float32[Array, "token dim"]:
        """Returns rows of the tables, which are numbered through. An index of -1 gives zeros."""
        rows = jnp.concatenate(tables).at[indices]
        return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def map(
        self,
        name: str,
        function: MapFunction,
        whole: Operands,
        columns: Operands = (),
        shortcut: Shortcut | None = None,
    ) -> tuple[Operands, Operands]:
        """Applies `function` to each chunk of each head."""
        return jax.vmap(jax.vmap(function))(*_spread((whole, columns)))

    def scan(
        self,
        name: str,
        function: ScanFunction,
        whole: Operands,
        columns: Operands,
        memories: tuple[int, int],
        shortcut: Shortcut,
        reverse: bool = False,
    ) -> Operands:
        """Carries memories through each head's chunks. `memories` is their count and `key_dim`."""

        def step(memories: Memories, operands: Operands) -> tuple[Memories, PyTree]:
            whole, columns = operands
            return jax.vmap(function)(whole, columns, memories)[::-1]

        count, key_dim = memories
        empty = jnp.zeros((Grid.of(whole, columns).heads, key_dim, width_of(columns)))
        return jax.lax.scan(step, (empty,) * count, _spread((whole, columns)), reverse=reverse)[1]

    def scan_pool(
        self,
        name: str,
        function: ScanFunction,
        whole: Operands,
        columns: Operands,
        pool: MemoryPool,
        indices: StateIndices,
    ) -> tuple[Operands, MemoryPool]:
        """Takes the chunks in order. Each reads one memory from the pool, and writes one to it."""

        def step(pool: MemoryPool, chunk: Any) -> tuple[MemoryPool, PyTree]:
            (whole, columns), places = chunk
            results, (memory,) = jax.vmap(function)(whole, columns, (places.read(pool),))
            return places.write(pool, memory), results

        return jax.lax.scan(step, pool, (_spread((whole, columns)), indices))[::-1]


@dataclass(frozen=True)
class PallasLauncher(Launcher):
    """What the launchers for Pallas share. A kernel cannot gather or substitute, but multiplies."""

    def invert(self, overlap: Pairs) -> Pairs:
        return invert_by_blocks(self.dot, overlap)

    def take(
        self, dot: Any, tables: tuple[Float32[Array, "_ dim"], ...], indices: Int[Array, " token"]
    ) -> Float32[Array, "token dim"]:
        """Multiplies by one-hot rows. That is exact, since the tables came in `dtype`."""
        first, *others = tables
        rows = jax.lax.broadcasted_iota(jnp.int32, (len(indices), len(first)), 1)
        taken = dot(jnp.where(indices[:, None] == rows, 1.0, 0.0), first)
        return taken + self.take(dot, tuple(others), indices - len(first)) if others else taken

    def trace(
        self, function: Callable[..., Any], whole: Operands, columns: Operands, *memories: PyTree
    ) -> "Traced":
        """Finds what launching `function` gives and costs."""
        grid = Grid.of(whole, columns)

        def part(array: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape[2:], loaded_type(array.dtype))

        def operand(part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            dtype = self.dtype if part.ndim == 2 else jnp.float32
            return jax.ShapeDtypeStruct((*grid, *part.shape), dtype)

        parts = jax.tree.map(part, (whole, columns))
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*parts, *memories)
        results = jax.tree.map(operand, results[0] if memories else results)
        arrays = jax.tree.leaves((whole, columns, results))
        cost = pl.CostEstimate(
            flops=math.prod(grid) * _matmul_flops(jaxpr.jaxpr),
            transcendentals=0,
            bytes_accessed=sum(array.size * array.dtype.itemsize for array in arrays),
        )
        return Traced(grid, results, cost)


class Traced(NamedTuple):
    """What is known of a launch before its kernel is built."""

    grid: Grid
    results: PyTree
    """The shapes of the results for all chunks and heads."""
    cost: pl.CostEstimate


def decoding_cost(pool: DeltaState, slots: int) -> pl.CostEstimate:
    """Returns the cost of a decode step in which all `slots` are live."""
    state_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in pool)
    flops = 7 * slots * math.prod(pool.memory.shape[1:])
    return pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=2 * slots * state_bytes)


def loaded_type(dtype: np.dtype) -> np.dtype:
    """Returns the type in which a function is given an operand of this type."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def stored(refs: PyTree, results: PyTree) -> list[tuple[Any, Array]]:
    """Pairs each result with its reference, leaving out those that a shortcut gave as None."""
    values, structure = jax.tree.flatten(results, is_leaf=lambda value: value is None)
    pairs = zip(structure.flatten_up_to(refs), values, strict=True)  # type: ignore[attr-defined]
    return [(ref, value) for ref, value in pairs if value is not None]


def width_of(columns: Operands) -> int:
    """Returns the length of the axis that all `columns` share."""
    return jax.tree.leaves(columns)[0].shape[-1]


def _spread(operands: Operands) -> Operands:
    """Gives each operand all chunks and all heads."""
    chunks, heads = Grid.of(operands)

    def spread(array: Array) -> Array:
        _, own_heads, *rest = array.shape
        copies = jnp.broadcast_to(array[:, :, None], (chunks, own_heads, heads // own_heads, *rest))
        return copies.reshape(chunks, heads, *rest).astype(loaded_type(array.dtype))

    return jax.tree.map(spread, operands)


def _matmul_flops(jaxpr: Any) -> int:
    """Counts the matmuls that the results depend on. A gradient leaves many others unused."""
    needed = set(map(id, jaxpr.outvars))
    flops = 0
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(map(id, equation.outvars)):
            continue
        needed.update(map(id, equation.invars))
        if equation.primitive is jax.lax.dot_general_p:
            ((summed,), _), _ = equation.params["dimension_numbers"]
            flops += 2 * equation.outvars[0].aval.size * equation.invars[0].aval.shape[summed]
    return flops


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def _differentiable_dot(launcher: Launcher, a: Array, b: Array, axes: tuple[int, int]) -> Array:
    return launcher.dot(a, b, axes)


def _dot_forward(
    launcher: Launcher, a: Array, b: Array, axes: tuple[int, int]
) -> tuple[Array, tuple[Array, Array]]:
    return launcher.dot(a, b, axes), (a, b)


def _dot_backward(
    launcher: Launcher, axes: tuple[int, int], operands: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    a, b = operands
    free_a, free_b = (1 - axis for axis in axes)
    dot = launcher.dot
    grad_a = dot(b, grad, (free_b, 1)) if free_a else dot(grad, b, (1, free_b))
    grad_b = dot(a, grad, (free_a, 0)) if free_b else dot(grad, a, (0, free_a))
    return grad_a, grad_b


_differentiable_dot.defvjp(_dot_forward, _dot_backward)
