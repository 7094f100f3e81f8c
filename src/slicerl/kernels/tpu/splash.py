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
from typing import Any, Literal, NamedTuple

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
    one_backward_kernel: bool = True
    """Whether the backward pass takes one kernel where it can: 5 matmuls in place of 7."""


_LEAST_VECTOR_MEMORY = 16 * 2**20
# The count of vector memory is rough, so a kernel leaves this much room and asks for a margin.
_MOST_OF_VECTOR_MEMORY = 0.65
_MARGIN = 12 * 2**20
# Every chip has 1 MiB of scalar memory, of which the compiler needs some.
_MAX_LISTED_TILES = 768 * 2**10 // 4
# The compiler holds about this many float32 arrays of a tile's scores at once.
_SCORE_ARRAYS = 6

type _Inputs = tuple[RowQueries, RowKeys, RowKeys, RowMask]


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


class _GridStep(NamedTuple):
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
    """Whether it is the first and the last step of its row of tiles."""
    begins_share: Array
    ends_share: Array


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
    results: Literal["out", "q", "kv", "qkv"]
    """The output, or the arrays whose gradients the kernel computes."""
    halves: int = 1

    @property
    def by_key(self) -> bool:
        return self.results == "kv"

    @property
    def key_axis(self) -> int:
        """Which axis of the scores has the keys. Their gradients need them first."""
        return 0 if "kv" in self.results else 1

    @property
    def kv_heads(self) -> int:
        return max(1, self.heads // self.group)

    @property
    def passes(self) -> int:
        return max(1, self.group // self.heads) if self.by_key else 1

    def step(
        self, share: Array, number: Array, pass_: Array, entries: Ref, bounds: Ref
    ) -> _GridStep:
        half = lax.rem(share, self.halves)
        start, stop = bounds[half], bounds[half + 3 - self.halves]
        at = jnp.minimum(start + number, stop - 1)
        is_live = start + number < stop
        row, column = entries[at] >> 16, (entries[at] & 0xFFFF) >> 1
        starts_row = (at == start) | (entries[jnp.maximum(at - 1, start)] >> 16 != row)
        ends_row = (at == stop - 1) | (entries[jnp.minimum(at + 1, stop - 1)] >> 16 != row)
        head_block = lax.div(share, self.halves) * self.passes + pass_
        return _GridStep(
            head_block=head_block,
            kv_block=lax.div(head_block * self.heads, self.group * self.kv_heads),
            query_tile=column if self.by_key else row,
            key_tile=row if self.by_key else column,
            is_partial=entries[at] & 1 == 1,
            is_live=is_live,
            is_first=is_live & starts_row & (pass_ == 0),
            is_last=is_live & ends_row & (pass_ == self.passes - 1),
            begins_share=at == start,
            ends_share=at == stop - 1,
        )

    def spec(self, shape: tuple[int, ...], index: Callable[[_GridStep], Any]) -> pl.BlockSpec:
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
    """The kernels. They take heads first, which XLA can fold into the layout of an array."""

    blocks: SplashBlocks
    cores: int
    vector_memory: int
    interpret: bool | pltpu.InterpretParams

    def forward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, sinks: Float32[Array, " head"], mask: RowMask
    ) -> tuple[RowQueries, PerQuery]:
        grid = self._grid(q, k, "out")
        specs = _Blocks.of(grid, q.shape[2])
        lse = jax.ShapeDtypeStruct((q.shape[1], 1, len(q)), jnp.float32)
        out, lse = self._launch(
            flash_forward,
            grid,
            (q, k, v, mask),
            more=(sinks[None], pl.BlockSpec(memory_space=pltpu.SMEM)),
            results=[(_heads_first(q), specs.queries), (lse, specs.per_query)],
            sums=[(grid.heads, grid.tile, width) for width in (q.shape[2], LANES, LANES)],
        )
        return _heads_first(out), lse[:, 0]

    def backward(
        self, q: RowQueries, k: RowKeys, v: RowKeys, backward: Backward, mask: RowMask
    ) -> tuple[RowQueries, RowKeys, RowKeys]:
        def gradients(grid: _Grid) -> list[Array]:
            return self._gradients(grid, (q, k, v, mask), backward)

        if grid := self._grid_for_all_gradients(q, k):
            grad_q, grad_k, grad_v = gradients(grid)
            return grad_q, grad_k, grad_v
        (grad_q,) = gradients(self._grid(q, k, "q"))
        grad_k, grad_v = gradients(self._grid(q, k, "kv"))
        if len(q) < len(k):
            # No step has written the keys that none of a part's queries sees.
            is_written = jnp.repeat(mask.by_key.has_row, self.blocks.tile)[:, None, None]
            grad_k, grad_v = jnp.where(is_written, grad_k, 0), jnp.where(is_written, grad_v, 0)
        return grad_q, grad_k, grad_v

    def _gradients(self, grid: _Grid, inputs: _Inputs, backward: Backward) -> list[Array]:
        """Returns those that the grid names. The kernel writes them as [head, tile, token, dim]."""
        q, k, *_ = inputs
        specs = _Blocks.of(grid, q.shape[2])

        def in_tiles(
            like: Array, heads: int, index: Callable[[_GridStep], Any], tiles: int = 1
        ) -> Any:
            shape = like.shape[1], len(like) // grid.tile, grid.tile, like.shape[2]
            spec = grid.spec((heads, tiles, *shape[2:]), lambda step: (*index(step), 0, 0))
            return jax.ShapeDtypeStruct(shape, like.dtype), spec

        of_q = in_tiles(q, grid.heads, lambda s: (s.head_block, s.query_tile))
        of_k = in_tiles(k, grid.kv_heads, lambda s: (s.kv_block, s.key_tile))
        if grid.results == "qkv":
            of_k = in_tiles(k, grid.kv_heads, lambda s: (s.kv_block, 0), len(k) // grid.tile)
        results = [of_q if name == "q" else of_k for name in grid.results]
        grad_out, lse, delta = backward
        gradients = self._launch(
            flash_backward,
            grid,
            inputs,
            more=(
                Backward(_heads_first(grad_out), lse[:, None], delta[:, None]),
                Backward(specs.queries, specs.per_query, specs.per_query),
            ),
            results=results,
            sums=[spec.block_shape for _, spec in results],
        )
        return [_heads_first(array.reshape(len(array), -1, q.shape[2])) for array in gradients]

    def _grid(self, q: RowQueries, k: RowKeys, results: Literal["out", "q", "kv"]) -> _Grid:
        """Gives a step as many heads as fit, and every core a share."""
        tile, all_heads = self.blocks.tile, q.shape[1]
        group = all_heads // k.shape[1]
        room = min(self.blocks.vector_memory, self.vector_memory // 2)
        for heads in range(self.blocks.heads, 0, -1):
            grid = _Grid(tile, heads, group, results)
            divides = all_heads % heads == 0 and (heads % group == 0 or group % heads == 0)
            if divides and _step_bytes(grid, q, k) <= room:
                break
        if _step_bytes(grid, q, k) > self.vector_memory:
            raise InputError(
                f"Attention with {q.dtype} heads of {q.shape[2]} does not fit this TPU's vector "
                f"memory of {self.vector_memory >> 20} MiB.",
                "Use bfloat16, or a TPU v5e or newer.",
            )
        is_odd = all_heads // grid.heads // grid.passes % self.cores != 0
        if is_odd and len(k if grid.by_key else q) > tile:
            return _Grid(tile, grid.heads, group, results, halves=2)
        return grid

    def _grid_for_all_gradients(self, q: RowQueries, k: RowKeys) -> _Grid | None:
        """Returns the grid of a single backward kernel, if there is room for it.

        Its steps take whole groups, and it holds the gradients of all their keys and values.
        """
        group = q.shape[1] // k.shape[1]
        for kv_heads in range(max(1, self.blocks.heads // group), 0, -1):
            grid = _Grid(self.blocks.tile, kv_heads * group, group, "qkv")
            fits = _step_bytes(grid, q, k) <= _MOST_OF_VECTOR_MEMORY * self.vector_memory
            if (
                self.blocks.one_backward_kernel
                and fits
                and k.shape[1] % (kv_heads * self.cores) == 0
            ):
                return grid
        return None

    def _launch(
        self,
        kernel: Callable[..., None],
        grid: _Grid,
        inputs: _Inputs,
        more: tuple[Any, Any],
        results: list[tuple[Any, pl.BlockSpec]],
        sums: list[tuple[int, ...]],
    ) -> Any:
        """Calls `kernel(step, q, k, v, more, *results, *sums)`."""
        q, k, v, mask = inputs
        specs = _Blocks.of(grid, q.shape[2])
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

        limit = min(self.vector_memory, _step_bytes(grid, q, k) + _MARGIN)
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


def _step_bytes(grid: _Grid, q: RowQueries, k: RowKeys) -> int:
    """Returns the vector memory that a step needs at most."""
    width = math.ceil(q.shape[2] / LANES) * LANES
    queries, keys = grid.heads * grid.tile * width, grid.kv_heads * grid.tile * width
    all_keys = grid.kv_heads * len(k) * width
    results = {"kv": 2 * keys, "qkv": queries + 2 * all_keys}.get(grid.results, queries)
    # Each block has two buffers, and each result a sum in float32.
    blocks = 2 * q.dtype.itemsize * (2 * queries + 2 * keys + results) + 4 * results
    per_query = 2 * 4 * grid.tile * LANES * grid.heads
    return blocks + per_query + _SCORE_ARRAYS * 4 * grid.tile**2


def _heads_first(array: Array) -> Array:
    """Swaps the axes of tokens and heads, so it also undoes itself."""
    return array.swapaxes(0, 1)


# The kernels.


class _Work(NamedTuple):
    """One step as a kernel sees it."""

    grid: _Grid
    step: _GridStep
    query_mask: Any
    key_mask: Any

    def each_head(self, q: Ref, k: Ref, body: Callable[[Array, Array, Array], None]) -> None:
        """Runs `body(head, kv_head, scores)` for each head. Scores are masked, and in base 2."""

        def run(is_partial: bool) -> None:
            @pl.loop(0, self.grid.heads)
            def _(head: Array) -> None:
                kv_head = lax.div(head, self.grid.group)
                pair = (k[kv_head], q[head]) if self.grid.key_axis == 0 else (q[head], k[kv_head])
                scores = _times_transposed(*pair) * LOG2_E
                body(head, kv_head, self._masked(scores) if is_partial else scores)

        pl.when(self.step.is_live & self.step.is_partial)(functools.partial(run, True))
        pl.when(self.step.is_live & ~self.step.is_partial)(functools.partial(run, False))

    def _masked(self, scores: Array) -> Array:
        def spread(vectors: Any, axis: int) -> Any:
            return jax.tree.map(lambda ref: ref[...] if axis else ref[0][:, None], vectors)

        key_axis = self.grid.key_axis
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


def flash_backward(work: _Work, q: Ref, k: Ref, v: Ref, backward: Backward, *refs: Ref) -> None:
    """Adds a tile to the gradients that the grid names. `refs` are those, and then their sums."""
    step, names = work.step, work.grid.results
    grad_out, lse, delta = backward
    results = dict(zip(names, refs[: len(names)], strict=True))
    sums = dict(zip(names, refs[len(names) :], strict=True))
    holds_all_keys = names == "qkv"

    def add(head: Array, kv_head: Array, scores: Array) -> None:
        if names == "q":
            probs = jnp.exp2(scores - lse[head, 0][:, None])
            grad_probs = _times_transposed(grad_out[head], v[kv_head])
            sums["q"][head, 0] += _times(probs * (grad_probs - delta[head, 0][:, None]), k[kv_head])
            return
        probs = jnp.exp2(scores - lse[head])
        grad_scores = probs * (_times_transposed(v[kv_head], grad_out[head]) - delta[head])
        keys = kv_head, step.key_tile if holds_all_keys else 0
        sums["v"][keys] += _times(probs, grad_out[head])
        sums["k"][keys] += _times(grad_scores, q[head])
        if holds_all_keys:
            sums["q"][head, 0] += _times(grad_scores.T, k[kv_head])

    def clear(name: str, tile: Array) -> None:
        sums[name][:, tile] = jnp.zeros_like(sums[name].at[:, tile])

    def store(name: str, tile: Array) -> None:
        results[name][:, tile] = sums[name][:, tile].astype(q.dtype)

    def for_each_tile(action: Callable[[str, Array], None], of_row: Array, of_share: Array) -> None:
        for name, total in sums.items():
            is_due = of_share if holds_all_keys and name != "q" else of_row
            loop = pl.loop(0, total.shape[1])
            pl.when(is_due)(functools.partial(loop, functools.partial(action, name)))

    for_each_tile(clear, step.is_first, step.begins_share)
    work.each_head(q, k, add)
    for_each_tile(store, step.is_last, step.ends_share)


def _times(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _times_transposed(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _widened(same_in_all_lanes: Float32[Array, "query lane"], width: int) -> Array:
    return jnp.tile(same_in_all_lanes, (1, pl.cdiv(width, LANES)))[:, :width]
