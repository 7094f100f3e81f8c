"""The launcher that runs the delta rule's chunked form as Pallas kernels for TPUs.

The grid is (block of heads, chunk), and the two cores of a v4 or v5p divide the blocks of heads. A
grid step has all columns. Its heads are unrolled, so that one's matmuls overlap another's.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, PyTree

from slicerl.kernels.delta_launcher import (
    MapFunction,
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
from slicerl.kernels.shapes import LANES
from slicerl.kernels.tpu.paged_write import Interpret, hbm_output, pinned_to_hbm

CORES = 2
"""The most cores that share a kernel's grid."""
_TILE_BYTES = 32
"""A tile of vector memory has this many bytes in each lane."""


class DeltaBlocks(NamedTuple):
    """The limits on a grid step of the delta rule's kernels."""

    heads: int = 4
    """The most heads in a step of the chunked form."""
    buffer_bytes: int = 5 * 2**20
    """The most vector memory for a step's operands and results, with two buffers for each.

    Every TPU gives a kernel 16 MiB. The rest of that is for the values in between.
    """


@dataclass(frozen=True, kw_only=True)
class MosaicLauncher(PallasLauncher):
    """`Launcher` says what each method computes."""

    interpret: Interpret
    blocks: DeltaBlocks = DeltaBlocks()  # noqa: RUF009

    def padded(self, size: int) -> int:
        """A block has whole axes, which need no padding. But a matmul's should fill a tile."""
        return size + -size % (_TILE_BYTES // self.dtype.itemsize)

    def map(
        self,
        name: str,
        function: MapFunction,
        whole: Operands,
        columns: Operands = (),
        shortcut: Shortcut | None = None,
    ) -> tuple[Operands, Operands]:
        launch = _Launch(self, name, self.trace(function, whole, columns), (whole, columns))

        def kernel(applies: PyTree, operands: Operands, results: PyTree) -> None:
            def run(function: MapFunction) -> None:
                @launch.for_each_head
                def _(head: Array) -> None:
                    launch.store(results, head, function(*launch.load(operands, head)))

            launch.choose(run, function, shortcut, applies)

        return launch.run(kernel, "parallel", _applies(shortcut))[0]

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
        """Keeps the memories in vector memory from one grid step to the next."""
        count, key_dim = memories
        memory = jax.ShapeDtypeStruct((key_dim, width_of(columns)), jnp.float32)
        traced = self.trace(function, whole, columns, (memory,) * count)
        launch = _Launch(self, name, traced, (whole, columns), reverse)

        def kernel(applies: PyTree, operands: Operands, results: PyTree, *held: Ref) -> None:
            @pl.when(pl.program_id(1) == 0)
            def begin() -> None:
                for ref in held:
                    ref[...] = jnp.zeros(ref.shape)

            run = functools.partial(launch.advance, operands, results, held)
            launch.choose(run, function, shortcut, applies)

        held = pltpu.VMEM((launch.heads, *memory.shape), memory.dtype)
        return launch.run(kernel, "arbitrary", _applies(shortcut), [held] * count)[0]

    def scan_pool(
        self,
        name: str,
        function: ScanFunction,
        whole: Operands,
        columns: Operands,
        pool: MemoryPool,
        indices: StateIndices,
    ) -> tuple[Operands, MemoryPool]:
        """Copies memories by hand, since the pipeline would fetch one before it is written."""
        key_dim, value_dim = pool.shape[2:]
        memory = jax.ShapeDtypeStruct((self.padded(key_dim), width_of(columns)), jnp.float32)
        traced = self.trace(function, whole, columns, (memory,))
        launch = _Launch(self, name, traced, (whole, columns))

        def kernel(
            indices: StateIndices, operands: Operands, _: Ref, *outputs_and_scratch: Any
        ) -> None:
            results, pool, held = outputs_and_scratch
            sources, targets = indices
            heads, chunk = pl.ds(pl.program_id(0) * launch.heads, launch.heads), pl.program_id(1)
            source, target = sources[chunk], targets[chunk]
            unpadded = held.at[:, :key_dim, :value_dim]
            is_held = (chunk > 0) & (source == targets[jnp.maximum(chunk - 1, 0)])

            @pl.when(~is_held)
            def clear() -> None:
                held[...] = jnp.zeros(held.shape)

            @pl.when(~is_held & (source != ZERO_STATE))
            def load() -> None:
                pltpu.sync_copy(pool.at[source, heads], unpadded)

            launch.advance(operands, results, (held,), function)
            following = jnp.minimum(chunk + 1, traced.grid.chunks - 1)
            goes_on = (sources[following] == target) & (targets[following] == target)

            @pl.when((target != 0) & ~(goes_on & (following > chunk)))
            def store() -> None:
                pltpu.sync_copy(unpadded, pool.at[target, heads])

        held = pltpu.VMEM((launch.heads, *memory.shape), memory.dtype)
        return launch.run(kernel, "arbitrary", indices, [held], pool)


def buffer_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """Returns the vector memory of a block's two buffers. Its last two axes fill whole tiles."""
    *outer, rows, lanes = shape
    lane_bytes = rows * jnp.dtype(dtype).itemsize
    padded = (lane_bytes + -lane_bytes % _TILE_BYTES) * (lanes + -lanes % LANES)
    return 2 * math.prod(outer) * padded


class _Launch:
    """One kernel's grid and blocks. A vector is passed as a matrix of one row."""

    def __init__(
        self,
        launcher: MosaicLauncher,
        name: str,
        traced: Traced,
        operands: Operands,
        reverse: bool = False,
    ) -> None:
        self._launcher = launcher
        self._name = name
        self._traced = traced
        self._operands = operands
        self._reverse = reverse
        self.heads = self._heads_in_a_step()

    def run(
        self,
        kernel: Callable[..., None],
        chunks_are: Any,
        scalars: PyTree,
        scratch: list | None = None,
        *pools: MemoryPool,
    ) -> Any:
        """Returns the results and the `pools`, which stay in HBM and are updated in place."""
        interpret = self._launcher.interpret
        grid, results, cost = self._traced
        operands = jax.tree.map(lambda array: array.reshape(_as_matrices(array)), self._operands)
        out_shape = jax.tree.map(lambda x: jax.ShapeDtypeStruct(_as_matrices(x), x.dtype), results)
        in_hbm = [pl.BlockSpec(memory_space=pl.ANY) for _ in pools]
        before_pools = len(jax.tree.leaves((scalars, operands)))
        found, *new_pools = pl.pallas_call(
            kernel,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(grid.heads // self.heads, grid.chunks),
                in_specs=[jax.tree.map(self._spec, operands), *in_hbm],
                out_specs=[jax.tree.map(self._spec, out_shape), *in_hbm],
                scratch_shapes=scratch or (),
            ),
            out_shape=[out_shape, *(hbm_output(pool, interpret) for pool in pools)],
            input_output_aliases={
                before_pools + n: len(jax.tree.leaves(results)) + n for n in range(len(pools))
            },
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", chunks_are)),
            cost_estimate=cost,
            name=f"delta_{self._name}",
            interpret=interpret,
        )(scalars, operands, *(pinned_to_hbm(pool, interpret) for pool in pools))
        return jax.tree.map(lambda x, like: x.reshape(like.shape), found, results), *new_pools

    def choose(
        self, run: Callable[..., None], function: Callable, shortcut: Shortcut | None, applies: Any
    ) -> None:
        """Calls `run` with the function that this step's chunk needs."""
        if shortcut is None:
            run(function)
        else:
            is_short = applies[self._chunk(pl.program_id(1))] != 0
            jax.lax.cond(is_short, lambda: run(shortcut.function), lambda: run(function))

    def for_each_head(self, body: Callable[[Array], None]) -> None:
        pl.loop(0, self.heads, unroll=not self._launcher.interpret)(body)

    def load(self, refs: Operands, head: Array) -> Operands:
        def load(ref: Ref, operand: Array) -> Array:
            own = jax.lax.div(head, self.heads // ref.shape[0])
            part = ref[own] if operand.ndim == 4 else ref[own, 0]
            return part.astype(loaded_type(ref.dtype))

        return jax.tree.map(load, refs, self._operands)

    def store(self, refs: PyTree, head: Array, values: PyTree) -> None:
        for ref, value in stored(refs, values):
            ref[head] = jnp.atleast_2d(value).astype(ref.dtype)

    def advance(
        self, operands: Operands, results: PyTree, held: tuple[Ref, ...], function: ScanFunction
    ) -> None:
        """Takes the memories in `held` through this step's chunk."""

        @self.for_each_head
        def _(head: Array) -> None:
            whole, columns = self.load(operands, head)
            found, new = function(whole, columns, tuple(ref[head] for ref in held))
            self.store((results, held), head, (found, new))

    def _heads_in_a_step(self) -> int:
        """Returns the most that fit, leave work for both cores, and suit the shared operands."""
        heads = self._traced.grid.heads
        arrays = jax.tree.leaves((self._operands, self._traced.results))
        each = sum(buffer_bytes(_as_matrices(array)[2:], array.dtype) for array in arrays)
        limits = self._launcher.blocks
        most = max(1, min(limits.heads, limits.buffer_bytes // each, heads // CORES))
        sharing = {heads // array.shape[1] for array in arrays}
        return max(
            count
            for count in range(1, most + 1)
            if all(count % size == 0 or size % count == 0 for size in sharing)
            and heads % count == 0
        )

    def _chunk(self, step: Array) -> Array:
        return self._traced.grid.chunks - 1 - step if self._reverse else step

    def _spec(self, array: Any) -> pl.BlockSpec:
        chunks, own_heads, *matrix = array.shape
        sharing = self._traced.grid.heads // own_heads

        def index(block: Array, step: Array, *_: Ref) -> tuple:
            own_block = jax.lax.div(block, max(1, sharing // self.heads))
            return self._chunk(step) if chunks > 1 else 0, own_block, 0, 0

        return pl.BlockSpec((None, max(1, self.heads // sharing), *matrix), index)


def _applies(shortcut: Shortcut | None) -> PyTree:
    return () if shortcut is None else shortcut.applies.astype(jnp.int32)


def _as_matrices(array: Any) -> tuple[int, ...]:
    return array.shape if array.ndim == 4 else (*array.shape[:2], 1, array.shape[2])
