"""Flash attention's kernels for Hopper GPUs, in Mosaic GPU. `kernels/flash.py` explains the terms.

As in FlashAttention-3, a program has three warpgroups. Two of them compute, each with 64 queries
or keys of its own in the registers. The third only copies the blocks of the other kind into a ring
of slots in shared memory, ahead of the other two.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from slicerl.kernels.flash import (
    LOG2_E,
    Backward,
    PerQuery,
    QueryMask,
    Ref,
    RowKeys,
    RowMask,
    RowQueries,
    masked,
)
from slicerl.kernels.gpu.flash_tiles import TILE, TileLists

_ROWS = 64
"""The rows of one warpgroup's matmul, which the hardware fixes."""
_WORKERS = TILE // _ROWS
_WIDEST_FOR_TWO_SUMS = 128
"""The widest head for which a worker's registers hold the gradients of both keys and values."""

type _Mask = Callable[[Array], Array]
"""Masks a block of scores."""


class Stream(NamedTuple):
    """How a kernel streams the blocks that it loops over."""

    block: int
    """The tokens in a block. It divides `TILE`."""
    slots: int


@dataclass(frozen=True)
class HopperFlash:
    """The kernels for 16-bit heads whose size is a multiple of 64."""

    forward_keys: Stream
    grad_q_keys: Stream
    grad_kv_queries: Stream
    interpret: bool = False

    def forward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Float32[Array, " head"], mask: RowMask
    ) -> tuple[RowQueries, PerQuery]:
        queries, heads, _ = q.shape
        block, slots = self.forward_keys
        return _launch(
            _forward,
            "flash_forward",
            grid=(k.shape[1], queries // TILE, heads // k.shape[1]),
            out=(_like(q), jax.ShapeDtypeStruct((heads, queries), jnp.float32)),
            scratch=(
                _matrices(_WORKERS, _ROWS, q, block),
                plgpu.SMEM((_WORKERS, _ROWS), jnp.float32),
                plgpu.Barrier(num_barriers=_WORKERS),
                plgpu.Barrier(num_arrivals=_WORKERS),
                *[_Ring.of(_matrices(slots, block, q, block))] * 2,
            ),
            interpret=self.interpret,
        )(q, k, v, sinks, mask)

    def backward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowQueries, RowKeys, RowKeys]:
        return self.grad_q(q, k, v, backward, mask), *self.grad_kv(q, k, v, backward, mask)

    def grad_q(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> RowQueries:
        queries, heads, _ = q.shape
        block, slots = self.grad_q_keys
        return _launch(
            _grad_q,
            "flash_grad_q",
            grid=(k.shape[1], queries // TILE, heads // k.shape[1]),
            out=(_like(q),),
            scratch=(
                *[_matrices(_WORKERS, _ROWS, q, block)] * 2,
                plgpu.Barrier(num_barriers=2 * _WORKERS),
                _Ring.of(*[_matrices(slots, block, q, block)] * 2),
            ),
            interpret=self.interpret,
        )(q, k, v, backward, mask)[0]

    def grad_kv(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowKeys, RowKeys]:
        _, kv_heads, head_dim = k.shape
        programs = len(mask.by_key.row)
        block, slots = self.grad_kv_queries
        is_wide = head_dim > _WIDEST_FOR_TWO_SUMS
        pieces = _launch(
            _grad_kv,
            "flash_grad_kv",
            grid=(kv_heads, programs, _WORKERS if is_wide else 1),
            out=(jax.ShapeDtypeStruct((programs * TILE, kv_heads, head_dim), k.dtype),) * 2,
            scratch=(
                _matrices(_WORKERS, _ROWS, q, block),
                _matrices(1 if is_wide else _WORKERS, _ROWS, q, block),
                plgpu.Barrier(num_barriers=2 * _WORKERS),
                _Ring.of(
                    *[_matrices(slots, block, q, block)] * 2,
                    *[plgpu.SMEM((slots, block), jnp.float32)] * 2,
                ),
            ),
            interpret=self.interpret,
        )(q, k, v, backward, mask)
        grad_k, grad_v = mask.by_key.sum_by_row(pieces, interpret=self.interpret)
        return grad_k, grad_v


HOPPER_KERNELS = {
    64: HopperFlash(Stream(128, 2), Stream(64, 4), Stream(64, 4)),
    128: HopperFlash(Stream(128, 2), Stream(64, 4), Stream(64, 3)),
    256: HopperFlash(Stream(64, 2), Stream(32, 3), Stream(64, 2)),
}
"""The kernels for each size of head."""


def _launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, int, int],
    out: Any,
    scratch: Any,
    interpret: bool,
) -> Callable[..., Any]:
    """Neighbours in the grid read the same keys and values, so those stay in the L2 cache."""
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types=scratch,
        grid=grid,
        grid_names=("kv_head", "program", "part"),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _matrices(count: int, rows: int, like: Array, block: int) -> Any:
    """Describes matrices of heads in shared memory, for matmuls that sum over `block` tokens."""
    width = min(64, block)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.SMEM((count, rows, like.shape[-1]), like.dtype, transforms=transforms)


class _Ring(NamedTuple):
    """Slots in shared memory, which one warpgroup fills and the workers read, step by step."""

    buffers: Sequence[Ref]
    filled: Ref
    released: Ref

    @staticmethod
    def of(*buffers: Any) -> "_Ring":
        slots = buffers[0].shape[0]
        filled = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=slots)
        return _Ring(buffers, filled, plgpu.Barrier(num_arrivals=_WORKERS, num_barriers=slots))

    @property
    def block(self) -> int:
        return self.buffers[0].shape[1]

    @property
    def slots(self) -> int:
        return self.buffers[0].shape[0]

    def fill(self, step: Array, *sources: Ref) -> None:
        slot = lax.rem(step, self.slots)
        pl.when(step >= self.slots)(lambda: plgpu.barrier_wait(self.released.at[slot]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.filled.at[slot])

    def drain(self, steps: Array) -> None:
        """Waits for the last releases, since every arrival at a barrier must be awaited."""
        pl.loop(0, jnp.minimum(steps, self.slots))(
            lambda slot: plgpu.barrier_wait(self.released.at[slot])
        )

    def read(self, step: Array) -> list[Ref]:
        slot = lax.rem(step, self.slots)
        plgpu.barrier_wait(self.filled.at[slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Array) -> None:
        plgpu.barrier_arrive(self.released.at[lax.rem(step, self.slots)])


class _Steps(NamedTuple):
    """The steps of one program: for each tile in its list, each block of each of `heads` heads."""

    lists: TileLists
    program: Array
    block: int
    heads: int = 1

    @property
    def _per_tile(self) -> int:
        return TILE // self.block * self.heads

    @property
    def total(self) -> Array:
        return self.lists.total[self.program] * self._per_tile

    def tokens(self, step: Array) -> pl.Slice:
        tile = self.lists.tiles[self.program, lax.div(step, self._per_tile)]
        return pl.ds(tile * TILE + lax.rem(step, TILE // self.block) * self.block, self.block)

    def head(self, step: Array) -> Array:
        return lax.rem(lax.div(step, TILE // self.block), self.heads)

    def run[T](
        self, mask_of: Callable[[pl.Slice], _Mask], body: Callable[[_Mask, Array, T], T], carry: T
    ) -> T:
        """Runs `body(mask, step, carry)` for each step. A full tile's mask does nothing."""

        def partial_step(step: Array, carry: T) -> T:
            return body(mask_of(self.tokens(step)), step, carry)

        partial, total = self.lists.partial[self.program] * self._per_tile, self.total
        carry = lax.fori_loop(0, partial, partial_step, carry)
        return lax.fori_loop(partial, total, functools.partial(body, lambda scores: scores), carry)


def _specialise(work: Callable[[Array], None], copy: Callable[[], None]) -> None:
    """Runs `work` in each worker, and `copy` in the last warpgroup, which needs few registers."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < _WORKERS)
    def _() -> None:
        plgpu.set_max_registers(240, action="increase")
        work(warpgroup)

    @pl.when(warpgroup == _WORKERS)
    def _() -> None:
        plgpu.set_max_registers(24, action="decrease")
        copy()


def _query_program(q: Ref, k: Ref) -> tuple[Array, Array, Array]:
    """Returns a program's KV head, head and tile. Late tiles have most work, so they come first."""
    kv_head = lax.axis_index("kv_head")
    head = kv_head * (q.shape[1] // k.shape[1]) + lax.axis_index("part")
    return kv_head, head, q.shape[0] // TILE - 1 - lax.axis_index("program")


def _forward(
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    sinks: Ref,
    mask: RowMask,
    out: RowQueries,
    lse: PerQuery,
    own_rows: Ref,
    own_lse: Ref,
    arrived: Ref,
    turn: Ref,
    key_ring: _Ring,
    value_ring: _Ring,
) -> None:
    """Computes the output of one tile of one head's queries, by an online softmax over keys."""
    kv_head, head, tile = _query_program(q, k)
    steps = _Steps(mask.by_query, tile, key_ring.block)

    def copy() -> None:
        @pl.loop(0, steps.total)
        def _(step: Array) -> None:
            keys = steps.tokens(step)
            key_ring.fill(step, k.at[keys, kv_head])
            value_ring.fill(step, v.at[keys, kv_head])

        key_ring.drain(steps.total)
        value_ring.drain(steps.total)

    def swap_turns() -> None:
        """One worker multiplies while the other takes its softmax. Here they change places."""
        plgpu.barrier_arrive(turn)
        plgpu.barrier_wait(turn)

    def work(worker: Array) -> None:
        own = pl.ds(tile * TILE + worker * _ROWS, _ROWS)
        rows = own_rows.at[worker]
        _fetch(arrived, worker, (q.at[own, head], rows))

        def add_keys(hide: _Mask, step: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            weighted, peak, total = sums
            (keys,) = key_ring.read(step)

            def multiply(scores: Ref) -> Array:
                plgpu.wgmma(scores, rows, _transposed(keys))
                swap_turns()
                return scores[...]

            scores = pl.run_scoped(multiply, plgpu.ACC((_ROWS, steps.block)))
            key_ring.release(step)
            scores = hide(scores)
            new_peak = jnp.maximum(peak, scores.max(1) * LOG2_E)
            scale = jnp.exp2(peak - new_peak)
            weights = jnp.exp2(scores * LOG2_E - _along(0, new_peak, scores))
            weighted *= _along(0, scale, weighted)
            total = total * scale + weights.sum(1)
            weights = weights.astype(q.dtype)
            weighted, total, weights = lax.optimization_barrier((weighted, total, weights))
            swap_turns()
            (values,) = value_ring.read(step)
            add_values = pl.run_state(lambda sum_: plgpu.wgmma(sum_, weights, values))
            weighted = add_values(plgpu.ACC.init(weighted))
            value_ring.release(step)
            return weighted, new_peak, total

        per_row = plgpu.Layout.WGMMA.reduce(1)
        sums: tuple[Array, ...] = (
            plgpu.layout_cast(jnp.zeros(rows.shape, jnp.float32), plgpu.Layout.WGMMA),
            plgpu.layout_cast(jnp.full(_ROWS, sinks[head]), per_row),
            plgpu.layout_cast(jnp.ones(_ROWS, jnp.float32), per_row),
        )
        pl.when(worker == 1)(swap_turns)
        weighted, peak, total = steps.run(
            lambda keys: _load_mask(mask, own, keys, 0), add_keys, sums
        )
        pl.when(worker == 0)(swap_turns)
        _store(
            (weighted * _along(0, 1 / total, weighted), rows, out.at[own, head]),
            (peak + jnp.log(total) * LOG2_E, own_lse.at[worker], lse.at[head, own]),
        )

    _specialise(work, copy)


def _grad_q(
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    backward: Backward,
    mask: RowMask,
    grad_q: RowQueries,
    own_q: Ref,
    own_grad_out: Ref,
    arrived: Ref,
    ring: _Ring,
) -> None:
    """Computes the gradient of one tile of one head's queries, summed over the keys it sees."""
    kv_head, head, tile = _query_program(q, k)
    steps = _Steps(mask.by_query, tile, ring.block)

    def copy() -> None:
        @pl.loop(0, steps.total)
        def _(step: Array) -> None:
            keys = steps.tokens(step)
            ring.fill(step, k.at[keys, kv_head], v.at[keys, kv_head])

        ring.drain(steps.total)

    def work(worker: Array) -> None:
        own = pl.ds(tile * TILE + worker * _ROWS, _ROWS)
        queries, grad_out = own_q.at[worker], own_grad_out.at[worker]
        lse, delta = _load(backward.lse.at[head, own], 0), _load(backward.delta.at[head, own], 0)
        _fetch(
            arrived,
            worker,
            (q.at[own, head], queries),
            (backward.grad_out.at[own, head], grad_out),
        )

        def sum_over_keys(total: Ref) -> Array:
            def add_keys(hide: _Mask, step: Array, _: None) -> None:
                keys, values = ring.read(step)

                def probs_of(scores: Array) -> Array:
                    return jnp.exp2(hide(scores) * LOG2_E - _along(0, lse, scores))

                probs, grad_probs = _products([(queries, keys), (grad_out, values)], probs_of)
                grad_scores = probs * (grad_probs - _along(0, delta, probs))
                plgpu.wgmma(total, grad_scores.astype(q.dtype), keys)
                plgpu.wgmma_wait(0)
                ring.release(step)

            steps.run(lambda keys: _load_mask(mask, own, keys, 0), add_keys, None)
            return total[...]

        total = pl.run_scoped(sum_over_keys, plgpu.ACC(queries.shape))
        _store((total, queries, grad_q.at[own, head]))

    _specialise(work, copy)


def _grad_kv(
    q: RowQueries,
    k: RowKeys,
    v: RowKeys,
    backward: Backward,
    mask: RowMask,
    grad_k: RowKeys,
    grad_v: RowKeys,
    own_k: Ref,
    own_v: Ref,
    arrived: Ref,
    ring: _Ring,
) -> None:
    """Computes the gradients of one tile of one head's keys and values.

    It loops over the queries that see them, in all heads of the group. Its scores are transposed.
    With wide heads it takes half a tile, and each worker computes one of the two gradients.
    """
    kv_head, program = lax.axis_index("kv_head"), lax.axis_index("program")
    steps = _Steps(mask.by_key, program, ring.block, heads=q.shape[1] // k.shape[1])

    def copy() -> None:
        @pl.loop(0, steps.total)
        def _(step: Array) -> None:
            queries = steps.tokens(step)
            head = kv_head * steps.heads + steps.head(step)
            grad_out, lse, delta = backward
            blocks = q.at[queries, head], grad_out.at[queries, head]
            ring.fill(step, *blocks, lse.at[head, queries], delta.at[head, queries])

        ring.drain(steps.total)

    def compute(worker: Array, half: Array, values: Ref, names: str) -> None:
        own = pl.ds(mask.by_key.row[program] * TILE + half * _ROWS, _ROWS)
        place = pl.ds(program * TILE + half * _ROWS, _ROWS), kv_head
        keys = own_k.at[worker]
        copies = [(k.at[own, kv_head], keys)] + [(v.at[own, kv_head], values)] * ("k" in names)
        _fetch(arrived, worker, *copies)

        def sum_over_queries(*sums: Ref) -> None:
            def add_queries(hide: _Mask, step: Array, _: None) -> None:
                queries, grad_out, lse, delta = ring.read(step)

                def probs_of(scores: Array) -> Array:
                    return jnp.exp2(hide(scores) * LOG2_E - _along(1, _load(lse, 1), scores))

                pairs = [(keys, queries)] + [(values, grad_out)] * ("k" in names)
                probs, *grad_probs = _products(pairs, probs_of)
                terms = {"v": (probs.astype(q.dtype), grad_out)}
                if grad_probs:
                    grad_scores = probs * (grad_probs[0] - _along(1, _load(delta, 1), probs))
                    terms["k"] = grad_scores.astype(q.dtype), queries
                for name, total in zip(names, sums, strict=True):
                    plgpu.wgmma(total, *terms[name])
                plgpu.wgmma_wait(0)
                ring.release(step)

            steps.run(lambda queries: _load_mask(mask, queries, own, 1), add_queries, None)
            targets = [(grad_k if name == "k" else grad_v).at[place] for name in names]
            _store(*zip([total[...] for total in sums], (keys, values), targets, strict=False))

        pl.run_scoped(sum_over_queries, *[plgpu.ACC(keys.shape)] * len(names))

    def work(worker: Array) -> None:
        if k.shape[2] <= _WIDEST_FOR_TWO_SUMS:
            compute(worker, worker, own_v.at[worker], "kv")
        else:
            half = lax.axis_index("part")
            pl.when(worker == 0)(lambda: compute(worker, half, own_v.at[0], "k"))
            pl.when(worker == 1)(lambda: compute(worker, half, None, "v"))

    _specialise(work, copy)


def _products(pairs: Sequence[tuple[Ref, Ref]], meanwhile: Callable[[Array], Array]) -> list[Array]:
    """Returns `a @ b.T` of each pair. The first goes through `meanwhile` while the rest run."""

    def multiply(first: Ref, *rest: Ref) -> list[Array]:
        for product, (a, b) in zip((first, *rest), pairs, strict=True):
            plgpu.wgmma(product, a, _transposed(b))
        result = meanwhile(plgpu.wgmma_accumulator_load(first, wait_n=len(rest)))
        return [result, *(product[...] for product in rest)]

    return pl.run_scoped(multiply, *[plgpu.ACC((a.shape[0], b.shape[0])) for a, b in pairs])


def _load_mask(mask: RowMask, queries: pl.Slice, keys: pl.Slice, query_axis: int) -> _Mask:
    """Returns a function that masks scores. Its loads begin now, so a matmul can hide them."""
    key_axis = 1 - query_axis
    first_query = mask.queries.index[queries.start]
    position = jax.tree.map(lambda ref: _load(ref.at[queries], query_axis), mask.queries.position)
    key_mask = jax.tree.map(lambda ref: _load(ref.at[keys], key_axis), mask.keys)

    def apply(scores: Array) -> Array:
        def indices(first: Array | int, axis: int) -> Array:
            return first + lax.broadcasted_iota(jnp.int32, scores.shape, axis)

        def spread(vectors: Any, axis: int) -> Any:
            return jax.tree.map(lambda vector: _along(axis, vector, scores), vectors)

        query_mask = QueryMask(indices(first_query, query_axis), spread(position, query_axis))
        return masked(scores, query_mask, indices(keys.start, key_axis), spread(key_mask, key_axis))

    return apply


def _load(vector: Ref, axis: int) -> Array:
    """Loads a vector into the registers that hold that `axis` of a matmul's result."""
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def _along(axis: int, vector: Array, matrix: Array) -> Array:
    return lax.broadcast_in_dim(vector, matrix.shape, [axis])


def _transposed(matrix: Ref) -> Ref:
    return plgpu.transpose_ref(matrix, (1, 0))


def _fetch(arrived: Ref, worker: Array, *copies: tuple[Ref, Ref]) -> None:
    """Copies each source into its buffer in shared memory, and waits for them."""
    barriers = [arrived.at[number * _WORKERS + worker] for number in range(len(copies))]
    for (source, buffer), barrier in zip(copies, barriers, strict=True):
        plgpu.copy_gmem_to_smem(source, buffer, barrier)
    for barrier in barriers:
        plgpu.barrier_wait(barrier)


def _store(*results: tuple[Array, Ref, Ref]) -> None:
    """Writes each value to global memory, by way of a buffer in shared memory."""
    for value, buffer, _ in results:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, target in results:
        plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
