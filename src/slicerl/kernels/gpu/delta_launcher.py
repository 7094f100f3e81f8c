"""The launcher that runs the delta rule's chunked form as Pallas kernels for Triton."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, PyTree

from slicerl.devices.mesh import AnyMesh
from slicerl.kernels.delta_launcher import (
    MapFunction,
    Memories,
    MemoryPool,
    Operands,
    PallasLauncher,
    ScanFunction,
    Shortcut,
    Traced,
    loaded_type,
    stored,
    width_of,
)
from slicerl.kernels.interface import ZERO_STATE, StateIndices
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE


class DeltaProgram(NamedTuple):
    """How Triton runs one of the delta rule's kernels."""

    columns: int = 32
    """The most columns of a memory that a program works on at once."""
    warps: int = 4
    stages: int = 1
    """A loop loads the operands of this many rounds ahead, counting its own."""
    large_sum: int = 8192
    """A sum of this many values takes so many registers that it gets a launch of its own."""


class DeltaPrograms(NamedTuple):
    """The sizes of each kernel's programs. The defaults were timed on an H100."""

    convolve: DeltaProgram = DeltaProgram(stages=3)
    convolve_backward: DeltaProgram = DeltaProgram(stages=2)
    solve: DeltaProgram = DeltaProgram()
    solve_backward: DeltaProgram = DeltaProgram(warps=8)
    scan: DeltaProgram = DeltaProgram(columns=16, stages=3)
    scan_backward: DeltaProgram = DeltaProgram(columns=16, stages=3)
    terms_backward: DeltaProgram = DeltaProgram(stages=2)
    prefill: DeltaProgram = DeltaProgram(columns=16, stages=3)


def _all(program: DeltaProgram) -> DeltaPrograms:
    return DeltaPrograms(*[program] * len(DeltaPrograms._fields))


_LARGE_GPUS = re.compile(r"\bG?[HB](20|[1238]00)\b")
"""Those with 227 KiB of shared memory, which the tuned programs need for keys of 128."""
_MAX_TUNED_KEY_DIM = 128
_SMALL_PROGRAMS = _all(DeltaProgram(columns=16))
"""These fit into the 99 KiB that smaller GPUs have."""
_FLOAT32_PROGRAMS = _all(DeltaProgram(columns=16, warps=16))
"""Exact matmuls use no tensor cores. With many warps, each has less code to compile and spill."""


def triton_launcher(
    mesh: AnyMesh, chunk: int, dtype: np.dtype, key_dim: int, *, interpret: bool
) -> "TritonLauncher":
    """Returns a launcher whose programs fit into the shared memory of the mesh's GPUs."""
    if dtype == np.float32:
        return TritonLauncher(chunk // 2, dtype, interpret=interpret, programs=_FLOAT32_PROGRAMS)
    device = mesh.abstract_mesh.abstract_device
    is_large = device is not None and _LARGE_GPUS.search(device.device_kind)
    programs = DeltaPrograms() if is_large and key_dim <= _MAX_TUNED_KEY_DIM else _SMALL_PROGRAMS
    return TritonLauncher(chunk, dtype, interpret=interpret, programs=programs)


@dataclass(frozen=True, kw_only=True)
class TritonLauncher(PallasLauncher):
    """`Launcher` says what each method computes."""

    interpret: bool
    programs: DeltaPrograms

    def padded(self, size: int) -> int:
        return triton_size(size)

    def map(
        self,
        name: str,
        function: MapFunction,
        whole: Operands,
        columns: Operands = (),
        shortcut: Shortcut | None = None,
    ) -> tuple[Operands, Operands]:
        """Gives each head's chunk a program, which loops over the blocks of columns."""
        program = self.program(name)
        sums, structure = jax.tree.flatten(self.trace(function, whole, columns).results[0])
        numbers = range(len(sums))
        large = [
            n for n in numbers if columns and math.prod(sums[n].shape[2:]) >= program.large_sum
        ]
        others = [n for n in numbers if n not in large]

        def launch(chosen: list[int], with_columns: bool) -> tuple[dict[int, Array], Operands]:
            def only_chosen(function: MapFunction, *operands: Operands) -> tuple[dict, PyTree]:
                terms, by_column = function(*operands)
                leaves = jax.tree.leaves(terms)
                return {n: leaves[n] for n in chosen}, by_column if with_columns else ()

            functions = [function, shortcut.function] if shortcut else [function]
            functions = [functools.partial(only_chosen, function) for function in functions]
            return self._map(name, functions, whole, columns, shortcut and shortcut.applies)

        found, by_column = launch(others, with_columns=True)
        for n in large:
            found |= launch([n], with_columns=False)[0]
        return jax.tree.unflatten(structure, [found[n] for n in numbers]), by_column

    def _map(
        self, name: str, functions: list, whole: Operands, columns: Operands, applies: PyTree
    ) -> tuple[Operands, Operands]:
        """Launches one kernel. A second of the `functions` is the shortcut."""
        traced = self.trace(functions[-1], whole, columns)
        width = width_of(columns) if columns else 1
        block = min(width, self.program(name).columns)

        def kernel(applies: PyTree, operands: Operands, results: PyTree) -> None:
            place = _Place(pl.program_id(1), pl.program_id(0), traced.grid.heads)

            def run(function: MapFunction) -> None:
                whole = place.load(operands[0])

                def add_block(number: Array, sums: PyTree) -> PyTree:
                    in_block = place._replace(columns=pl.ds(number * block, block))
                    terms, by_column = function(whole, in_block.load(operands[1]))
                    in_block.store(results[1], by_column)
                    return jax.tree.map(jnp.add, sums, terms)

                if columns:
                    zeros = jax.tree.map(lambda ref: jnp.zeros(ref.shape[2:]), results[0])
                    place.store(results[0], jax.lax.fori_loop(0, width // block, add_block, zeros))
                else:
                    place.store(results[0], function(whole, ())[0])

            branches = [functools.partial(run, function) for function in functions]
            if applies is None:
                branches[0]()
            else:
                jax.lax.cond(applies[place.chunk] != 0, branches[1], branches[0])

        call = self._call(name, traced, traced.grid[::-1], kernel)
        applies = jax.tree.map(jnp.int32, applies)
        return call(out_shape=[traced.results])(applies, (whole, columns))[0]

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
        """Gives each head's block of columns a program, with its memories in registers.

        Triton loads ahead only in a loop with no branch. So a program goes in stretches: a loop
        over chunks with the shortcut, and then one chunk without.
        """
        count, key_dim = memories
        scan = _Scan(self, name, function, whole, columns, count, key_dim)
        last = scan.traced.grid.chunks - 1
        applies = shortcut.applies[::-1] if reverse else shortcut.applies
        ends = jax.lax.cummin(jnp.where(applies, last, jnp.arange(last + 1)), reverse=True)

        def kernel(ends: Ref, operands: Operands, results: PyTree) -> None:
            step = scan.step(operands, results)

            def advance(function: ScanFunction, turn: Array, memories: Memories) -> Memories:
                return step(function, last - turn if reverse else turn, memories)

            def stretch(carry: tuple[Array, Memories]) -> tuple[Array, Memories]:
                start, memories = carry
                end = ends[start]
                short = functools.partial(advance, shortcut.function)
                memories = jax.lax.fori_loop(start, end, short, memories)
                return end + 1, advance(function, end, memories)

            empty = (jnp.zeros((key_dim, scan.block)),) * count
            jax.lax.while_loop(lambda carry: carry[0] <= last, stretch, (jnp.int32(0), empty))

        call = self._call(name, scan.traced, scan.grid, kernel)
        return call(out_shape=[scan.traced.results])(ends, (whole, columns))[0]

    def scan_pool(
        self,
        name: str,
        function: ScanFunction,
        whole: Operands,
        columns: Operands,
        pool: MemoryPool,
        indices: StateIndices,
    ) -> tuple[Operands, MemoryPool]:
        """Is like `scan`. A memory is loaded only where a chunk does not go on from the last."""
        key_dim = triton_size(pool.shape[2])
        scan = _Scan(self, name, function, whole, columns, 1, key_dim)

        def kernel(
            _: Ref, indices: StateIndices, operands: Operands, pool: Ref, results: PyTree
        ) -> None:
            step = scan.step(operands, results)
            part = MemoryPart(pl.program_id(0) * scan.block, scan.block)
            head = pl.program_id(1)

            def load(source: Array) -> Array:
                wait_for_threads(self.interpret)
                return part.load(pool, (jnp.maximum(source, 0), head), source != ZERO_STATE)

            def advance(chunk: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                held, memory = carry
                source, target = (ref[chunk] for ref in indices)
                memory = jax.lax.cond(source == held, lambda: memory, lambda: load(source))
                (memory,) = step(function, chunk, (memory,))
                part.store(pool, (target, head), memory)
                return target, memory

            empty = jnp.int32(ZERO_STATE), jnp.zeros((key_dim, scan.block))
            jax.lax.fori_loop(0, scan.traced.grid.chunks, advance, empty)

        call = self._call(name, scan.traced, scan.grid, kernel)
        out_shape = [jax.ShapeDtypeStruct(pool.shape, pool.dtype), scan.traced.results]
        in_place = call(out_shape=out_shape, input_output_aliases={0: 0})
        pool, results = in_place(pool, indices, (whole, columns))
        return results, pool

    def program(self, name: str) -> DeltaProgram:
        return getattr(self.programs, name)

    def _call(self, name: str, traced: Traced, grid: tuple, kernel: Callable) -> Callable[..., Any]:
        program = self.program(name)
        return functools.partial(
            pl.pallas_call,
            kernel,
            grid=grid,
            compiler_params=triton.CompilerParams(
                num_warps=program.warps, num_stages=program.stages
            ),
            cost_estimate=traced.cost,
            name=f"delta_{name}",
            interpret=self.interpret,
        )


def triton_size(size: int) -> int:
    """Returns the size that an axis takes in a kernel: a power of two that a matmul accepts."""
    return max(TRITON_MIN_DOT_SIZE, pl.next_power_of_2(size))


def masked_part(ref: Ref | Array, *index: Array | int | tuple[Array | int, int]) -> Any:
    """Returns a part of `ref` for a masked load or store. A pair is a start and a size.

    The part may pass the end of an axis. Pallas refuses that for an index of Python's integers.
    """
    return ref.at[
        *(pl.ds(jnp.int32(i[0]), i[1]) if isinstance(i, tuple) else jnp.int32(i) for i in index)
    ]


def wait_for_threads(interpret: bool) -> None:
    """Orders a program's loads and stores of one address, which other threads of it may make."""
    if not interpret:
        triton.debug_barrier()


class MemoryPart(NamedTuple):
    """Some columns of a memory in a pool. They may reach past its end, as may their rows."""

    start: Array | int
    columns: int

    def load(self, pool: Ref | Array, index: tuple, exists: Bool[Array, ""]) -> Array:
        """Returns that part of `pool[index]`, with zeros for what is not there."""
        part, inside = self._of(pool, index)
        return triton.load(part, mask=inside & exists, other=0)

    def store(self, pool: Ref | Array, index: tuple, memory: Array) -> None:
        part, inside = self._of(pool, index)
        triton.store(part, memory, mask=inside)

    def _of(self, pool: Ref | Array, index: tuple) -> tuple[Any, Array]:
        key_dim, value_dim = pool.shape[-2:]
        shape = triton_size(key_dim), self.columns
        row, column = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        part = masked_part(pool, *index, (0, shape[0]), (self.start, shape[1]))
        return part, (row < key_dim) & (self.start + column < value_dim)


class _Place(NamedTuple):
    """A program's part of the operands."""

    chunk: Array
    head: Array
    heads: int
    columns: Any = slice(None)

    def load(self, refs: Operands) -> Operands:
        return jax.tree.map(lambda ref: ref[self._in(ref)].astype(loaded_type(ref.dtype)), refs)

    def store(self, refs: Operands, values: PyTree) -> None:
        for ref, value in stored(refs, values):
            ref[self._in(ref)] = value.astype(ref.dtype)

    def _in(self, ref: Ref) -> tuple:
        chunks, heads = ref.shape[:2]
        head = jax.lax.div(self.head, self.heads // heads)
        return self.chunk if chunks > 1 else 0, head, ..., self.columns


class _Scan:
    """What the two scans share: a grid of (block of columns, head), and a program's step."""

    def __init__(
        self,
        launcher: TritonLauncher,
        name: str,
        function: ScanFunction,
        whole: Operands,
        columns: Operands,
        memories: int,
        key_dim: int,
    ) -> None:
        width = width_of(columns)
        memory = jax.ShapeDtypeStruct((key_dim, width), jnp.float32)
        self.traced = launcher.trace(function, whole, columns, (memory,) * memories)
        self.block = min(width, launcher.program(name).columns)
        self.grid = width // self.block, self.traced.grid.heads

    def step(self, operands: Operands, results: PyTree) -> Callable[..., Memories]:
        """Returns the function that takes this program's memories through one chunk."""
        head, columns = pl.program_id(1), pl.ds(pl.program_id(0) * self.block, self.block)

        def step(function: ScanFunction, chunk: Array, memories: Memories) -> Memories:
            place = _Place(chunk, head, self.traced.grid.heads)
            in_block = place._replace(columns=columns)
            loaded = place.load(operands[0]), in_block.load(operands[1])
            by_column, memories = function(*loaded, memories)
            in_block.store(results, by_column)
            return memories

        return step
