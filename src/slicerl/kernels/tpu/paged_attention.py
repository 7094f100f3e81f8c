"""Paged attention on a TPU, as a Pallas kernel that also stores a decode step's tokens.

A step of the grid takes a tile of neighbouring tokens. The pages of all their spans form one list,
which the kernel fetches in rounds of a few MiB, each during the matmuls of the round before. Every
page meets all queries of the tile, under a mask, so a shared prompt is no special case.

JAX's ragged paged attention runs in neither of Pallas's interpreters, so it could not be tested
without a TPU. It also reads a shared prompt once for each sequence.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from slicerl.errors import InputError
from slicerl.kernels.attention_metadata import Contexts, in_tiles, is_visible
from slicerl.kernels.interface import MASK_VALUE, Sinks
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.paged_blocks import TPU_DECODING, TPU_PREFILL, TpuPagedBlocks
from slicerl.kernels.shapes import LANES
from slicerl.kernels.tpu.paged_write import (
    Interpret,
    PageWrites,
    hbm_output,
    list_page_writes,
    pinned_to_hbm,
    write_pages,
)

_SUBLANES = 8
_DEFAULT_VMEM_BYTES = 16 * 2**20


class _Span(NamedTuple):
    """A span as the kernel reads it from scalar memory."""

    first_row: Any
    stop_row: Any
    """Its tokens' queries, among those of the tile."""
    sequence: Any
    """Its row of the tile's block table."""
    first_page: Any
    begin: Any
    end: Any
    """Where its pages are in the tile's list."""
    new_offset: Any
    """Where in its last page a decoded token is stored."""


class _Tile(NamedTuple):
    """What scalar memory holds of each tile. It holds two tiles, however many slots there are."""

    spans: Int[Any, "*tile field span"]
    """In decoding, the slots' own spans come last."""
    block_table: Int[Any, "*tile sequence page"]

    def span(self, number: Array | int) -> _Span:
        return _Span(*(self.spans[field, number] for field in range(len(_Span._fields))))


class TileWork(eqx.Module):
    """This set's attention metadata."""

    tiles: _Tile
    lengths: Int[Array, "tile query lane"]
    """The length of each query's token, in every lane."""
    writes: PageWrites | None
    """None in decoding."""
    blocks: TpuPagedBlocks = eqx.field(static=True)
    tile_tokens: int = eqx.field(static=True)
    window: int | None = eqx.field(static=True)


def attention_metadata(
    contexts: Contexts, blocks: TpuPagedBlocks | None = None, *, interpret: Interpret
) -> TileWork:
    blocks = blocks or (TPU_DECODING if contexts.is_decoding else TPU_PREFILL)
    cores = _chip(interpret).num_cores
    group, page_tokens = contexts.group, contexts.page_tokens
    tile_tokens = blocks.tokens_in_tile(len(contexts.lengths), group, cores)
    by_tile = functools.partial(in_tiles, tile_tokens=tile_tokens, multiple=cores)

    kinds = [contexts.shared_spans(tile_tokens)] if contexts.shares_prompts else []
    kinds.append(contexts.own_spans(tile_tokens))
    spans = jax.tree.map(lambda *arrays: jnp.concatenate([*map(by_tile, arrays)], 1), *kinds)
    pages = spans.parts(page_tokens)
    first = spans.first % tile_tokens
    end = jnp.cumsum(pages, 1)
    fields = _Span(
        first_row=first * group,
        stop_row=(first + spans.stop - spans.first) * group,
        sequence=first if contexts.is_decoding else spans.sequence,
        first_page=spans.start // page_tokens,
        begin=end - pages,
        end=end,
        new_offset=(spans.end - 1) % page_tokens,
    )
    if contexts.is_decoding:
        block_table, writes = by_tile(contexts.pages), None
    else:
        block_table = jnp.broadcast_to(contexts.pages, (len(end), *contexts.pages.shape))
        writes = list_page_writes(contexts)
    lengths = _pad_rows(jnp.repeat(by_tile(contexts.lengths), group, 1)[..., None])
    lengths = jnp.broadcast_to(lengths, (*lengths.shape[:2], LANES))
    tiles = _Tile(jnp.stack(fields, 1), block_table)
    return TileWork(tiles, lengths, writes, blocks, tile_tokens, contexts.window)


class _Inputs(NamedTuple):
    """The kernel's inputs for one step, but for the cache."""

    tile: _Tile
    next_tile: _Tile
    lengths: Int[Any, "query lane"]
    q: Float[Any, "head query width"]
    sinks: Float32[Any, "head query lane"] | None
    new: KVCache | None
    """What decoding stores, in float32: [token, head, side, 1, width], [token, head, 2, key]."""


class _Scratch(NamedTuple):
    """What the kernel keeps from step to step. It has two buffers, which take turns."""

    pages: Any
    """A `KVCache` whose arrays begin with [buffer, page]."""
    labels: Int[Any, " buffer*page*3"]
    """The first key of each of those pages, and the `first_row` and `stop_row` of its span."""
    buffer: Int[Any, " 1"]
    """The buffer of the next round."""
    fetched: Any
    stored: Any
    """The semaphores of each buffer's fetches, and that of the writes."""
    weighted: Float32[Any, "head query width"]
    peak: Float32[Any, "head query lane"]
    """The highest score so far, in every lane. It is finite, so a masked key's weight is 0."""
    total: Float32[Any, "head query lane"]
    """The sum over the lanes is the softmax's denominator."""


def paged_attention(
    new: NewTokens, cache: KVCache, work: TileWork, sinks: Sinks | None, *, interpret: Interpret
) -> tuple[Float[Array, "token kv_head group head_dim"], KVCache]:
    """Stores a batch's tokens and attends. A page's sides are multiples of `LANES`."""
    tokens, kv_heads, group, _ = new.q.shape
    head_dim, width = new.v.shape[-1], cache.entries.shape[-1]
    new = new.padded(cache.head_size)
    tiles, tile_rows = len(work.lengths), work.tile_tokens * group
    by_tile = functools.partial(in_tiles, tile_tokens=work.tile_tokens, multiple=tiles)
    # If a row holds a key and its value, zeros in q skip the value, and the output is its part.
    value_start = width - new.v.shape[-1]
    q = jnp.pad(new.q, [(0, 0)] * 3 + [(0, width - new.q.shape[-1])])
    q = _pad_rows(jax.lax.collapse(by_tile(q).swapaxes(1, 2), 2, 4))
    if sinks is not None:
        sinks = _pad_rows(jnp.tile(sinks.astype(jnp.float32), (1, work.tile_tokens))[..., None])
        sinks = jnp.broadcast_to(sinks, (*sinks.shape[:2], LANES))

    stored = None
    if work.writes is None:
        entries, scales = jax.tree.map(by_tile, cache.rows(new))
        if scales is not None:
            scales = jnp.broadcast_to(scales[..., None], (*scales.shape, cache.page_tokens))
        stored = KVCache(entries[..., None, :].astype(jnp.float32), scales)
    else:
        cache = write_pages(cache, new, work.writes, interpret=interpret)

    inputs = _Inputs(work.tiles, work.tiles, work.lengths, q, sinks, stored)
    outputs, cache = _attend(inputs, cache, work, new.latent_start, interpret)
    outputs = outputs[:, :, :tile_rows, value_start : value_start + head_dim]
    outputs = outputs.reshape(tiles, kv_heads, -1, group, head_dim)
    return jax.lax.collapse(outputs.swapaxes(1, 2), 0, 2)[:tokens], cache


def _attend(
    inputs: _Inputs, cache: KVCache, work: TileWork, latent_start: int | None, interpret: Interpret
) -> tuple[Float[Array, "tile kv_head query width"], KVCache]:
    """Runs the kernel on a grid of (core, block of heads, tile). The cores take tiles in turn."""
    tiles, kv_heads, rows, width = inputs.q.shape
    chip = _chip(interpret)
    cores = chip.num_cores
    head_bytes = 2 * cache.page_tokens * cache.head_size * cache.entries.dtype.itemsize
    scores = rows * cache.page_tokens
    heads = work.blocks.heads_in_step(kv_heads, head_bytes, scores)
    unrolled = work.blocks.unrolled(scores) // heads
    most_pages = work.tile_tokens * inputs.tile.block_table.shape[-1]
    pages = min(work.blocks.pages_in_fetch(heads, head_bytes), most_pages)

    def tile_spec(array: Array, head_axis: int = 0, ahead: int = 0, **space: Any) -> pl.BlockSpec:
        def index(core: Array, head: Array, step: Array) -> tuple[Array | int, ...]:
            tile = jnp.minimum((step + ahead) * cores + core, tiles - 1)
            return tile, *(head if axis == head_axis else 0 for axis in range(1, array.ndim))

        shape = [heads if axis == head_axis else size for axis, size in enumerate(array.shape)]
        return pl.BlockSpec((None, *shape[1:]), index, **space)

    in_smem = functools.partial(tile_spec, memory_space=pltpu.SMEM)
    sinks_spec = pl.BlockSpec((heads, rows, LANES), lambda _, head, __: (head, 0, 0))
    specs = _Inputs(
        tile=jax.tree.map(in_smem, inputs.tile),
        next_tile=jax.tree.map(functools.partial(in_smem, ahead=1), inputs.tile),
        lengths=tile_spec(inputs.lengths),
        q=tile_spec(inputs.q, head_axis=1),
        sinks=None if inputs.sinks is None else sinks_spec,
        new=jax.tree.map(functools.partial(tile_spec, head_axis=2), inputs.new),
    )
    scratch = _Scratch(
        pages=jax.tree.map(
            lambda pool: pltpu.VMEM((2, pages, heads, *pool.shape[2:]), pool.dtype), cache
        ),
        labels=pltpu.SMEM((2 * pages * 3,), jnp.int32),
        buffer=pltpu.SMEM((1,), jnp.int32),
        fetched=pltpu.SemaphoreType.DMA((2,)),
        stored=pltpu.SemaphoreType.DMA((1,)),
        weighted=pltpu.VMEM((heads, rows, width), jnp.float32),
        peak=pltpu.VMEM((heads, rows, LANES), jnp.float32),
        total=pltpu.VMEM((heads, rows, LANES), jnp.float32),
    )
    in_hbm = jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), cache)
    new_cache = None
    if inputs.new is not None:
        new_cache = jax.tree.map(lambda pool: hbm_output(pool, interpret), cache)

    kernel = pl.pallas_call(
        lambda *refs: _Step(unrolled, work.window, latent_start, *refs).run(),
        grid=(cores, kv_heads // heads, tiles // cores),
        in_specs=[in_hbm, specs],
        out_specs=[new_cache and in_hbm, specs.q],
        out_shape=[new_cache, jax.ShapeDtypeStruct(inputs.q.shape, inputs.q.dtype)],
        scratch_shapes=cast(Any, [scratch]),
        input_output_aliases={index: index for index in range(len(jax.tree.leaves(new_cache)))},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=_vmem_limit(specs, scratch, unrolled, chip),
        ),
        name="paged_attention",
        interpret=interpret,
    )
    pinned = jax.tree.map(lambda pool: pinned_to_hbm(pool, interpret), cache)
    new_cache, outputs = kernel(pinned, inputs)
    return outputs, new_cache or cache


@dataclass
class _Step:
    """One step of the kernel's grid: a block of heads of one tile."""

    unrolled: int
    """The pages in one turn of the innermost loop."""
    window: int | None
    latent_start: int | None
    cache: KVCache
    inputs: _Inputs
    new_cache: KVCache | None
    outputs: Float[Ref, "head query width"]
    scratch: _Scratch

    def __post_init__(self) -> None:
        heads = self.outputs.shape[0]
        self.heads = pl.ds(pl.program_id(1) * heads, heads)
        self.buffer_pages = self.scratch.pages.entries.shape[1]

    def run(self) -> None:
        tile, scratch = self.inputs.tile, self.scratch
        step, steps = pl.program_id(2), pl.num_programs(2)

        @pl.when(step == 0)
        def fetch_first_round() -> None:
            scratch.buffer[0] = 0
            self.start_fetching(tile, 0, 0)

        self.begin_softmax()
        rounds = self.rounds(tile)

        @pl.loop(0, rounds)
        def run_round(number: Array) -> None:
            buffer = scratch.buffer[0]
            scratch.buffer[0] = 1 - buffer
            is_last = number + 1 == rounds
            pl.when(~is_last)(lambda: self.start_fetching(tile, number + 1, 1 - buffer))
            pl.when(is_last & (step + 1 < steps))(
                lambda: self.start_fetching(self.inputs.next_tile, 0, 1 - buffer)
            )
            begin, end = self.bounds(tile, number)

            @pl.loop(0, end - begin)
            def wait_for_page(place: Array) -> None:
                for copy in self.fetches(0, buffer, place):
                    copy.wait()

            self.for_new_tokens(begin, end, functools.partial(self.start_storing, buffer))
            self.attend(buffer, end - begin)
            self.for_new_tokens(begin, end, functools.partial(self.finish_storing, buffer))

        total = scratch.total[...].sum(-1, keepdims=True)
        outputs = scratch.weighted[...] / jnp.where(total > 0, total, 1)
        self.outputs[...] = outputs.astype(self.outputs.dtype)

    # Fetching.

    def rounds(self, tile: _Tile) -> Array:
        """Returns a tile's number of rounds. An idle tile has one, to fetch for the next tile."""
        listed = tile.span(tile.spans.shape[1] - 1).end
        return jnp.maximum(jax.lax.div(listed + self.buffer_pages - 1, self.buffer_pages), 1)

    def bounds(self, tile: _Tile, number: Array | int) -> tuple[Array, Array]:
        """Returns a round's part of the list. Equal rounds hide each other's fetches best."""
        listed, rounds = tile.span(tile.spans.shape[1] - 1).end, self.rounds(tile)
        return jax.lax.div(listed * number, rounds), jax.lax.div(listed * (number + 1), rounds)

    def fetches(self, page: Array | int, buffer: Array | int, place: Array) -> list[Any]:
        semaphore = self.scratch.fetched.at[buffer]
        return [
            pltpu.make_async_copy(pool.at[page, self.heads], held.at[buffer, place], semaphore)
            for pool, held in zip(self.cache, self.scratch.pages, strict=True)
            if pool is not None
        ]

    def start_fetching(self, tile: _Tile, number: Array | int, buffer: Array | int) -> None:
        begin, end = self.bounds(tile, number)

        def fetch_span(span_number: Array) -> Array:
            span = tile.span(span_number)

            @pl.loop(jnp.maximum(span.begin, begin), jnp.minimum(span.end, end))
            def fetch_page(listed: Array) -> None:
                in_sequence, place = span.first_page + listed - span.begin, listed - begin
                page = tile.block_table[span.sequence, in_sequence]
                for copy in self.fetches(page, buffer, place):
                    copy.start()
                label = in_sequence * self.cache.page_tokens, span.first_row, span.stop_row
                for field, value in enumerate(label):
                    self.scratch.labels[self.label_index(buffer, place) + field] = value

            return span_number + 1

        def has_more(span_number: Array) -> Array:
            before = tile.span(jnp.maximum(span_number - 1, 0)).end
            return (span_number == 0) | (before < end)

        # Most spans of a tile in prefill are empty, and follow the others.
        jax.lax.while_loop(has_more, fetch_span, jnp.int32(0))

    def label_index(self, buffer: Array | int, place: Array) -> Array:
        return (buffer * self.buffer_pages + place) * 3

    # Storing. A slot's last page is in the buffer anyway, so its new token is put in there.

    def for_new_tokens(
        self, begin: Array, end: Array, action: Callable[[Array, _Span, Array], None]
    ) -> None:
        """Calls `action(token, span, place)` for each live slot whose last page is in the round."""
        if self.inputs.new is None:
            return
        tile, tokens = self.inputs.tile, self.inputs.new.entries.shape[0]

        @pl.loop(0, tokens)
        def for_token(token: Array) -> None:
            span = tile.span(tile.spans.shape[1] - tokens + token)
            ends_here = (span.begin < span.end) & (begin < span.end) & (span.end <= end)
            pl.when(ends_here)(lambda: action(token, span, span.end - 1 - begin))

    def rewritten(self, span: _Span) -> pl.Slice:
        """Returns the hardware tile of tokens around the new one: the least that can be written."""
        size = _SUBLANES * 4 // self.cache.entries.dtype.itemsize
        return pl.ds(pl.multiple_of(jax.lax.div(span.new_offset, size) * size, size), size)

    def stores(self, buffer: Array, span: _Span, place: Array) -> list[Any]:
        assert self.new_cache is not None
        in_sequence = span.first_page + span.end - span.begin - 1
        page = self.inputs.tile.block_table[span.sequence, in_sequence]
        parts = (slice(None), self.rewritten(span)), ()
        return [
            pltpu.make_async_copy(
                held.at[buffer, place, :, *part],
                pool.at[page, self.heads, *part],
                self.scratch.stored.at[0],
            )
            for pool, held, part in zip(self.new_cache, self.scratch.pages, parts, strict=True)
            if pool is not None
        ]

    def start_storing(self, buffer: Array, token: Array, span: _Span, place: Array) -> None:
        def put(held: Ref, at: tuple[Any, ...], new: Array, offset: Array) -> None:
            old = held[at].astype(jnp.float32)
            is_new = jax.lax.broadcasted_iota(jnp.int32, old.shape, 2) == offset
            held[at] = jnp.where(is_new, new, old).astype(held.dtype)

        held, new, tokens = self.scratch.pages, self.inputs.new, self.rewritten(span)
        assert new is not None
        at = buffer, place, slice(None), slice(None), tokens
        put(held.entries, at, new.entries[token], span.new_offset - tokens.start)
        if held.scales is not None and new.scales is not None:
            put(held.scales, (buffer, place), new.scales[token], span.new_offset)
        for copy in self.stores(buffer, span, place):
            copy.start()

    def finish_storing(self, buffer: Array, _token: Array, span: _Span, place: Array) -> None:
        for copy in self.stores(buffer, span, place):
            copy.wait()

    # The online softmax. It advances page by page, so the rounds' bounds do not change its bits.

    def begin_softmax(self) -> None:
        scratch, sinks = self.scratch, self.inputs.sinks
        shape = scratch.peak.shape
        scratch.weighted[...] = jnp.zeros(scratch.weighted.shape, jnp.float32)
        scratch.peak[...] = jnp.full(shape, MASK_VALUE) if sinks is None else sinks[...]
        scratch.total[...] = jnp.full(shape, 0 if sinks is None else 1 / LANES, jnp.float32)

    def attend(self, buffer: Array, pages: Array) -> None:
        @pl.loop(0, jax.lax.div(pages + self.unrolled - 1, self.unrolled))
        def add_pages(turn: Array) -> None:
            def add_page(number: Array, _: None) -> None:
                place = turn * self.unrolled + number
                # A turn that runs past the last page takes that again, with every key masked.
                self.add_page(buffer, jnp.minimum(place, pages - 1), place < pages)

            jax.lax.fori_loop(0, self.unrolled, add_page, None, unroll=True)

    def add_page(self, buffer: Array, place: Array, is_real: Array) -> None:
        scratch, q = self.scratch, self.inputs.q
        heads, rows, width = q.shape
        page_tokens = self.cache.page_tokens
        label = self.label_index(buffer, place)
        first_key, first_row, stop_row = (scratch.labels[label + field] for field in range(3))
        row = jax.lax.broadcasted_iota(jnp.int32, (rows, LANES), 0)
        in_span = (first_row <= row) & (row < jnp.where(is_real, stop_row, 0))
        lengths = _widened(jnp.where(in_span, self.inputs.lengths[...], 0), page_tokens)
        key = first_key + jax.lax.broadcasted_iota(jnp.int32, lengths.shape, 1)
        mask = is_visible(key, lengths, self.window)

        def add_head(head: Array, _: None) -> None:
            def entries(side: int) -> Array:
                held = scratch.pages.entries[buffer, place, head, side % self.cache.sides]
                return held if held.dtype == q.dtype else held.astype(jnp.float32).astype(q.dtype)

            def scaled(array: Array, side: int) -> Array:
                if scratch.pages.scales is None:
                    return array
                return array * scratch.pages.scales[buffer, place, head, pl.ds(side, 1)]

            def score(columns: slice, side: int) -> Array:
                operands = q[head][:, columns], entries(0)[:, columns], (((1,), (1,)), ((), ()))
                return scaled(jax.lax.dot_general(*operands, None, jnp.float32), side)

            scores = score(slice(self.latent_start), 0)
            if self.latent_start:
                scores += score(slice(self.latent_start, None), 1)
            scores = jnp.where(mask, scores, -jnp.inf)
            peak = jnp.maximum(scratch.peak[head], scores.max(-1)[:, None])
            weights = jnp.exp(scores - _widened(peak, page_tokens))
            decay = jnp.exp(scratch.peak[head] - peak)
            more = jnp.dot(
                scaled(weights, 1).astype(q.dtype), entries(1), preferred_element_type=jnp.float32
            )
            by_lane = functools.reduce(jnp.add, jnp.split(weights, page_tokens // LANES, 1))
            scratch.weighted[head] = scratch.weighted[head] * _widened(decay, width) + more
            scratch.total[head] = scratch.total[head] * decay + by_lane
            scratch.peak[head] = peak

        jax.lax.fori_loop(0, heads, add_head, None, unroll=True)


def _chip(interpret: Interpret) -> pltpu.TpuInfo:
    """Describes the chip. The interpreter plays a v4, which has two cores and the least memory."""
    if interpret:
        return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 2)
    return pltpu.get_tpu_info()


def _vmem_limit(specs: _Inputs, scratch: _Scratch, unrolled: int, chip: pltpu.TpuInfo) -> int:
    """Returns the vector memory to ask for, or refuses a step that the chip cannot hold."""

    def padded_bytes(shape: tuple[int | None, ...], item_bytes: int = 4) -> int:
        *leading, rows, columns = (size or 1 for size in shape)
        return item_bytes * math.prod(leading) * (rows + -rows % _SUBLANES) * columns

    heads, rows, width = scratch.weighted.shape
    page_tokens = scratch.pages.page_tokens
    kept = jax.tree.leaves((scratch.pages, scratch.weighted, scratch.peak, scratch.total))
    blocks = jax.tree.leaves((specs.lengths, specs.q, specs.q, specs.sinks, specs.new))
    # The matmuls that overlap have a few arrays of scores each, and one has its page in float32.
    temporaries = 4 * page_tokens * (4 * heads * unrolled * rows + 2 * width)
    needed = temporaries + 2 * sum(padded_bytes(spec.block_shape) for spec in blocks)
    needed += sum(padded_bytes(array.shape, jnp.dtype(array.dtype).itemsize) for array in kept)
    if needed > chip.vmem_capacity_bytes:
        raise InputError(
            f"Attention to pages of {page_tokens:,} tokens with heads of {width} needs "
            f"{needed / 2**20:.0f} MiB of vector memory, and this TPU has "
            f"{chip.vmem_capacity_bytes // 2**20}.",
            "Lower sampling.max_new_tokens or sampling.max_prompt_tokens, or use a newer TPU.",
        )
    return min(chip.vmem_capacity_bytes, max(_DEFAULT_VMEM_BYTES, 2 * needed))


def _pad_rows(array: Array) -> Array:
    """Pads the last axis but one to whole vectors."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, -array.shape[-2] % _SUBLANES), (0, 0)])


def _widened(column: Array, width: int) -> Array:
    """Repeats a vector of equal lanes to that width."""
    return jnp.tile(column, (1, width // LANES))
