"""Sparse flash attention ("splash") for TPUs. `kernels/flash.py` explains the terms.

A kernel's grid is the list of the mask's tiles that are not empty, whose length is known only at
run time. So every step has work, and Pallas fetches the next step's blocks during this one. A step
takes several heads, which spreads its fixed cost and lets them share the keys.

JAX's own splash kernel walks the empty tiles too, and reads a run-time mask from memory, where it
is several times as large as the keys.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float32, Int

from slicerl.devices.mesh import AnyMesh
from slicerl.errors import InputError
from slicerl.kernels.flash import (
    LOG2_E,
    Backward,
    PerQuery,
    Ref,
    RowKeys,
    RowMask,
    RowQueries,
    attention_by,
    masked,
    row_masks,
)
from slicerl.kernels.interface import Attend, Window
from slicerl.kernels.shapes import LANES


class SplashBlocks(NamedTuple):
    """The sizes that can be tuned."""

    tile: int = 512
    """The number of queries, and of keys, in a tile."""
    window_tile: int = 256
    """The same under a window of at most `tile` tokens, which leaves large tiles nearly empty."""
    heads: int = 8
    """The most query heads in one step."""
    vector_memory: int = 24 * 2**20
    """The most bytes that a step of several heads may need."""


_LEAST_VECTOR_MEMORY = 16 * 2**20
# Every chip has 1 MiB of scalar memory, of which the compiler needs some.
_MAX_LISTED_TILES = 768 * 2**10 // 4
# The compiler holds about this many float32 arrays of a tile's scores at once.
_SCORE_ARRAYS = 6


def splash_attention(
    visible_until: Int[Array, "row token"],
    mesh: AnyMesh,
    query_indices: Int[Array, "row query"] | None = None,
    window: Window | None = None,
    *,
    interpret: bool | pltpu.InterpretParams,
    blocks: SplashBlocks = SplashBlocks(),  # noqa: B008
) -> Attend:
    """Returns attention over rows, one for each data shard. The lists are made once for all layers.

    With `query_indices`, the queries are only those whole tiles of each row.
    """
    if query_indices is None:
        query_indices = jnp.indices(visible_until.shape)[1]
    tile = _tile(query_indices.shape[1], visible_until.shape[1], window, blocks)
    masks = row_masks(visible_until, query_indices, window, tile, list_tiles)

    def kernels_for(head_dim: int, _: jnp.dtype) -> tuple[_Splash, int]:
        if interpret:
            cores, memory = getattr(interpret, "num_cores_or_threads", 1), _LEAST_VECTOR_MEMORY
        else:
            cores, memory = pltpu.get_tpu_info().num_cores, pltpu.get_tpu_info().vmem_capacity_bytes
        return _Splash(blocks._replace(tile=tile), cores, memory, interpret), head_dim

    return attention_by(kernels_for, masks, mesh)


def _tile(queries: int, keys: int, window: Window | None, blocks: SplashBlocks) -> int:
    """Returns the size of tiles, such that their list fits into scalar memory."""
    is_narrow = window is not None and window.size <= blocks.tile
    for most in [blocks.window_tile] * is_narrow + [blocks.tile]:
        tile = math.gcd(queries, most)
        if _most_tiles(queries // tile, keys // tile) <= _MAX_LISTED_TILES:
            return tile
    raise InputError(
        f"A TPU's scalar memory cannot list the attention of {queries:,} queries to {keys:,} keys.",
        "Divide each row among more chips with learner.sequence_parallel, or shorten it.",
    )


def _most_tiles(rows: int, columns: int) -> int:
    """Returns the longest list of a causal mask. Each tile of queries sees more than the last."""
    return rows * columns - math.comb(min(rows, columns), 2)


class TileList(NamedTuple):
    """The tiles of a mask that are not empty, row by row. A row is a tile of queries or of keys."""

    entries: Int[Ref, " entry"]
    """A tile's row in the upper 16 bits, then its column, and in the last whether it is partial."""
    bounds: Int[Ref, " 3"]
    """0, the start of the row that is nearest to the list's middle, and the list's length."""
    has_row: Bool[Array, " row"]

    @staticmethod
    def of(is_seen: Bool[Array, "row column"], is_full: Bool[Array, "row column"]) -> "TileList":
        rows, columns = is_seen.shape
        row, column = jnp.indices((rows, columns))
        # So that neither half of the list is empty, the first and the last row always have a tile.
        is_end = ((row == 0) | (row == rows - 1)) & (column == columns - 1)
        is_seen |= is_end & ~is_seen.any(1, keepdims=True)
        entries = jnp.where(is_seen, row << 16 | column << 1 | ~is_full, jnp.iinfo(jnp.int32).max)
        stops = is_seen.sum(1).cumsum()
        middle = stops[abs(2 * stops[: max(1, rows - 1)] - stops[-1]).argmin()]
        listed = jnp.sort(entries.ravel())[: _most_tiles(rows, columns)]
        return TileList(listed, jnp.stack([0, middle, stops[-1]]), is_seen.any(1))


def list_tiles(
    is_seen: Bool[Array, "query_tile key_tile"], is_full: Bool[Array, "query_tile key_tile"]
) -> tuple[TileList, TileList]:
    """Returns the lists by query and by key."""
    return TileList.of(is_seen, is_full), TileList.of(is_seen.T, is_full.T)


class _Step(NamedTuple):
    """What one step of a grid does."""

    head_block: Array
    kv_block: Array
    query_tile: Array
    key_tile: Array
    is_partial: Array
    is_live: Array
    """False where the shorter half of a list waits for the longer one."""
    is_first: Array
    is_last: Array
    """Whether it is the first and the last step that adds to its block of the results."""


@dataclass(frozen=True)
class _Grid:
    """A grid of (share, entry, pass), whose shares are independent, so two cores can divide them.

    A share is a block of heads. If their number is odd, it is one half of such a block's list. The
    keys' gradient takes several passes over an entry if a step has only a part of a group.
    """

    tile: int
    heads: int
    """The query heads in a step. They are a part of one group, or whole groups."""
    group: int
    by_key: bool
    halves: int = 1

    @property
    def kv_heads(self) -> int:
        return max(1, self.heads // self.group)

    @property
    def passes(self) -> int:
        return max(1, self.group // self.heads) if self.by_key else 1

    def step(self, share: Array, number: Array, pass_: Array, entries: Ref, bounds: Ref) -> _Step:
        half = lax.rem(share, self.halves)
        start, stop = bounds[half], bounds[half + 3 - self.halves]
        at = jnp.minimum(start + number, stop - 1)
        is_live = start + number < stop
        row, column = entries[at] >> 16, (entries[at] & 0xFFFF) >> 1
        starts_row = (at == start) | (entries[jnp.maximum(at - 1, start)] >> 16 != row)
        ends_row = (at == stop - 1) | (entries[jnp.minimum(at + 1, stop - 1)] >> 16 != row)
        head_block = lax.div(share, self.halves) * self.passes + pass_
        return _Step(
            head_block=head_block,
            kv_block=lax.div(head_block * self.heads, self.group * self.kv_heads),
            query_tile=column if self.by_key else row,
            key_tile=row if self.by_key else column,
            is_partial=entries[at] & 1 == 1,
            is_live=is_live,
            is_first=is_live & starts_row & (pass_ == 0),
            is_last=is_live & ends_row & (pass_ == self.passes - 1),
        )

    def spec(self, shape: tuple[int, ...], index: Callable[[_Step], Any]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *place: index(self.step(*place)))


class _Blocks(NamedTuple):
    """The kinds of block that a step has, each as its `BlockSpec`."""

    queries: pl.BlockSpec
    keys: pl.BlockSpec
    per_query: pl.BlockSpec
    query_mask: pl.BlockSpec
    key_mask: pl.BlockSpec

    @staticmethod
    def of(grid: _Grid, head_dim: int) -> "_Blocks":
        tile = grid.tile
        return _Blocks(
            grid.spec((grid.heads, tile, head_dim), lambda s: (s.head_block, s.query_tile, 0)),
            grid.spec((grid.kv_heads, tile, head_dim), lambda s: (s.kv_block, s.key_tile, 0)),
            grid.spec((grid.heads, 1, tile), lambda s: (s.head_block, 0, s.query_tile)),
            grid.spec((1, tile), lambda s: (0, s.query_tile)),
            grid.spec((1, tile), lambda s: (0, s.key_tile)),
        )


@dataclass(frozen=True)
class _Splash:
    """The three kernels. They take heads first, which XLA can fold into the layout of an array."""

    blocks: SplashBlocks
    cores: int
    vector_memory: int
    interpret: bool | pltpu.InterpretParams

    def forward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Float32[Array, " head"], mask: RowMask
    ) -> tuple[RowQueries, PerQuery]:
        grid, specs = self._grid(q, k, by_key=False)
        lse = jax.ShapeDtypeStruct((q.shape[1], 1, len(q)), jnp.float32)
        out, lse = self._launch(
            flash_forward,
            grid,
            specs,
            (q, k, v, mask),
            more=(sinks[None], pl.BlockSpec(memory_space=pltpu.SMEM)),
            results=((_heads_first(q), specs.queries), (lse, specs.per_query)),
            sums=[(grid.heads, grid.tile, width) for width in (q.shape[2], LANES, LANES)],
        )
        return _heads_first(out), lse[:, 0]

    def grad_q(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> RowQueries:
        grid, specs = self._grid(q, k, by_key=False)
        (grad_q,) = self._launch(
            flash_grad_q,
            grid,
            specs,
            (q, k, v, mask),
            more=_with_specs(backward, specs),
            results=((_heads_first(q), specs.queries),),
            sums=[(grid.heads, grid.tile, q.shape[2])],
        )
        return _heads_first(grad_q)

    def grad_kv(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowKeys, RowKeys]:
        grid, specs = self._grid(q, k, by_key=True)
        grad_k, grad_v = self._launch(
            flash_grad_kv,
            grid,
            specs,
            (q, k, v, mask),
            more=_with_specs(backward, specs),
            results=((_heads_first(k), specs.keys),) * 2,
            sums=[(grid.kv_heads, grid.tile, k.shape[2])] * 2,
        )
        if len(q) < len(k):
            # No step has written the keys that none of a part's queries sees.
            is_written = jnp.repeat(mask.by_key.has_row, grid.tile)[:, None]
            grad_k, grad_v = jnp.where(is_written, grad_k, 0), jnp.where(is_written, grad_v, 0)
        return _heads_first(grad_k), _heads_first(grad_v)

    def _grid(self, q: RowQueries, k: RowKeys, by_key: bool) -> tuple[_Grid, _Blocks]:
        """Gives a step as many heads as fit, and every core a share."""
        tile, all_heads = self.blocks.tile, q.shape[1]
        group = all_heads // k.shape[1]
        room = min(self.blocks.vector_memory, self.vector_memory // 2)
        for heads in range(self.blocks.heads, 0, -1):
            grid = _Grid(tile, heads, group, by_key)
            divides = all_heads % heads == 0 and (heads % group == 0 or group % heads == 0)
            if divides and _step_bytes(grid, q) <= room:
                break
        if _step_bytes(grid, q) > self.vector_memory:
            raise InputError(
                f"Attention with {q.dtype} heads of {q.shape[2]} does not fit this TPU's vector "
                f"memory of {self.vector_memory >> 20} MiB.",
                "Use bfloat16, or a TPU v5e or newer.",
            )
        is_odd = all_heads // grid.heads // grid.passes % self.cores != 0
        if is_odd and len(k if by_key else q) > tile:
            grid = _Grid(tile, grid.heads, group, by_key, halves=2)
        return grid, _Blocks.of(grid, q.shape[2])

    def _launch(
        self,
        kernel: Callable[..., None],
        grid: _Grid,
        specs: _Blocks,
        inputs: tuple[RowQueries, RowKeys, RowKeys, RowMask],
        more: tuple[Any, Any],
        results: tuple[tuple[Any, pl.BlockSpec], ...],
        sums: list[tuple[int, int, int]],
    ) -> Any:
        """Calls `kernel(step, q, k, v, more, *results, *sums)`."""
        q, k, v, mask = inputs
        entries, bounds, _ = mask.by_key if grid.by_key else mask.by_query
        steps = bounds[2] if grid.halves == 1 else jnp.diff(bounds).max()
        shares = q.shape[1] // grid.heads // grid.passes * grid.halves
        vectors = jax.tree.map(lambda array: array[None], (mask.queries, mask.keys))
        vector_specs = (
            jax.tree.map(lambda _: specs.query_mask, mask.queries),
            jax.tree.map(lambda _: specs.key_mask, mask.keys),
        )

        def run_step(entries: Ref, bounds: Ref, vectors: Any, *refs: Ref) -> None:
            step = grid.step(*map(pl.program_id, range(3)), entries, bounds)  # type: ignore[call-arg]
            kernel(_Work(grid, step, *vectors), *refs)

        # The count is rough, so the compiler gets twice as much where the chip has it.
        limit = min(self.vector_memory, max(_LEAST_VECTOR_MEMORY, 2 * _step_bytes(grid, q)))
        return pl.pallas_call(
            run_step,
            name=kernel.__name__,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(shares, steps, grid.passes),
                in_specs=(vector_specs, specs.queries, specs.keys, specs.keys, more[1]),
                out_specs=[spec for _, spec in results],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
            ),
            out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in results],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=limit
            ),
            interpret=self.interpret,
        )(entries, bounds, vectors, *map(_heads_first, (q, k, v)), more[0])


def _step_bytes(grid: _Grid, q: RowQueries) -> int:
    """Returns the vector memory that a step of any of the kernels needs at most."""
    head = grid.tile * math.ceil(q.shape[2] / LANES) * LANES
    per_query = 2 * 4 * grid.tile * LANES * grid.heads
    # Each block has two buffers, and each result a sum in float32.
    queries, keys = grid.heads * head, grid.kv_heads * head
    results = 2 * keys if grid.by_key else queries
    blocks = 2 * q.dtype.itemsize * (2 * queries + 2 * keys + results) + 4 * results
    return blocks + per_query + _SCORE_ARRAYS * 4 * grid.tile**2


def _heads_first(array: Array) -> Array:
    """Swaps the axes of tokens and heads, so it also undoes itself."""
    return array.swapaxes(0, 1)


def _with_specs(backward: Backward, specs: _Blocks) -> tuple[Backward, Backward]:
    grad_out, lse, delta = backward
    arrays = Backward(_heads_first(grad_out), lse[:, None], delta[:, None])
    return arrays, Backward(specs.queries, specs.per_query, specs.per_query)


# The kernels.


class _Work(NamedTuple):
    """One step as a kernel sees it."""

    grid: _Grid
    step: _Step
    query_mask: Any
    key_mask: Any

    def each_head(self, q: Ref, k: Ref, body: Callable[[Array, Array, Array], None]) -> None:
        """Runs `body(head, kv_head, scores)` for each head. Scores are masked, and in base 2."""

        def run(is_partial: bool) -> None:
            @pl.loop(0, self.grid.heads)
            def _(head: Array) -> None:
                kv_head = lax.div(head, self.grid.group)
                pair = (k[kv_head], q[head]) if self.grid.by_key else (q[head], k[kv_head])
                scores = _times_transposed(*pair) * LOG2_E
                body(head, kv_head, self._masked(scores) if is_partial else scores)

        pl.when(self.step.is_live & self.step.is_partial)(functools.partial(run, True))
        pl.when(self.step.is_live & ~self.step.is_partial)(functools.partial(run, False))

    def _masked(self, scores: Array) -> Array:
        def spread(vectors: Any, axis: int) -> Any:
            return jax.tree.map(lambda ref: ref[...] if axis else ref[0][:, None], vectors)

        key_axis = 0 if self.grid.by_key else 1
        offsets = lax.broadcasted_iota(jnp.int32, scores.shape, key_axis)
        key_indices = self.step.key_tile * self.grid.tile + offsets
        queries = spread(self.query_mask, 1 - key_axis)
        return masked(scores, queries, key_indices, spread(self.key_mask, key_axis))


def flash_forward(
    work: _Work,
    q: Ref,
    k: Ref,
    v: Ref,
    sinks: Ref,
    out: Ref,
    lse: Ref,
    weighted: Float32[Ref, "head query head_dim"],
    peak: Float32[Ref, "head query lane"],
    total: Float32[Ref, "head query lane"],
) -> None:
    """Adds a tile of keys to the online softmax of a tile of queries."""
    heads, tile, head_dim = q.shape

    @pl.when(work.step.is_first)
    def _() -> None:
        weighted[...] = jnp.zeros_like(weighted)
        total[...] = jnp.ones_like(total)
        for head in range(heads):
            peak[head] = jnp.full((tile, LANES), sinks[0, work.step.head_block * heads + head])

    def add_keys(head: Array, kv_head: Array, scores: Array) -> None:
        new_peak = jnp.maximum(peak[head], scores.max(1, keepdims=True))
        scale = jnp.exp2(peak[head] - new_peak)
        weights = jnp.exp2(scores - _widened(new_peak, tile))
        peak[head] = new_peak
        total[head] = total[head] * scale + weights.sum(1, keepdims=True)
        weighted[head] = weighted[head] * _widened(scale, head_dim) + _times(weights, v[kv_head])

    work.each_head(q, k, add_keys)

    @pl.when(work.step.is_last)
    def _() -> None:
        @pl.loop(0, heads)
        def _(head: Array) -> None:
            out[head] = (weighted[head] * _widened(1 / total[head], head_dim)).astype(out.dtype)
            lse[head] = (peak[head] + jnp.log(total[head]) * LOG2_E).T[:1]


def flash_grad_q(
    work: _Work, q: Ref, k: Ref, v: Ref, backward: Backward, grad_q: Ref, total: Ref
) -> None:
    """Adds a tile of keys to the gradient of a tile of queries."""
    grad_out, lse, delta = backward

    def add_keys(head: Array, kv_head: Array, scores: Array) -> None:
        probs = jnp.exp2(scores - lse[head, 0][:, None])
        grad_probs = _times_transposed(grad_out[head], v[kv_head])
        total[head] += _times(probs * (grad_probs - delta[head, 0][:, None]), k[kv_head])

    _sum_into(work.step, [(grad_q, total)], lambda: work.each_head(q, k, add_keys))


def flash_grad_kv(
    work: _Work,
    q: Ref,
    k: Ref,
    v: Ref,
    backward: Backward,
    grad_k: Ref,
    grad_v: Ref,
    k_sum: Ref,
    v_sum: Ref,
) -> None:
    """Adds a tile of queries to the gradients of a tile of keys. Its scores are transposed."""
    grad_out, lse, delta = backward

    def add_queries(head: Array, kv_head: Array, scores: Array) -> None:
        probs = jnp.exp2(scores - lse[head])
        v_sum[kv_head] += _times(probs, grad_out[head])
        grad_probs = _times_transposed(v[kv_head], grad_out[head])
        k_sum[kv_head] += _times(probs * (grad_probs - delta[head]), q[head])

    sums = [(grad_k, k_sum), (grad_v, v_sum)]
    _sum_into(work.step, sums, lambda: work.each_head(q, k, add_queries))


def _sum_into(step: _Step, results: list[tuple[Ref, Ref]], add: Callable[[], None]) -> None:
    """Runs `add`. Each result's sum is cleared before its first step, and stored after its last."""

    @pl.when(step.is_first)
    def _() -> None:
        for _, total in results:
            total[...] = jnp.zeros_like(total)

    add()

    @pl.when(step.is_last)
    def _() -> None:
        for result, total in results:
            result[...] = total[...].astype(result.dtype)


def _times(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _times_transposed(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _widened(same_in_all_lanes: Float32[Array, "query lane"], width: int) -> Array:
    return jnp.tile(same_in_all_lanes, (1, pl.cdiv(width, LANES)))[:, :width]
