"""Paged attention on a GPU, as two Pallas kernels for Triton.

The first attends to the cache. As in flash-decoding, it cuts a long sequence into parts, so that a
few sequences can fill the GPU. The second merges each slot's parts with its new token, and stores
that token. JAX's own paged kernel for GPUs is deprecated, and cannot prefill.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.attention_metadata import Contexts, Spans, is_visible
from slicerl.kernels.interface import MASK_VALUE, Sinks
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.paged_blocks import largest_divisor
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE

_LOG2_E = math.log2(math.e)
_SUMS_PER_WARP = 2**12
_MOST_WARPS = 8
"""More of a program's weighted sums than these allow would not fit into its registers."""


class TritonPagedBlocks(NamedTuple):
    """The sizes by which the attention kernel cuts its work."""

    rows: int
    """The queries that read keys together: neighbouring tokens times the heads of a group."""
    keys: int = 64
    max_key_bytes: int = 2**14
    """The most keys in one turn of the loop. The next turns' keys are on their way meanwhile."""
    warps: int = 4
    stages: int = 5
    """Triton gives half of them to looking up the page. Five leave two buffers for the keys."""
    part_keys: int = 512
    max_parts: int = 16
    """A span is cut into equal parts of up to `part_keys`, or into `max_parts` longer ones."""
    programs: int = 512
    """The most programs for each head. Further work items take turns in them."""


DECODING = TritonPagedBlocks(rows=16)
PREFILL = TritonPagedBlocks(rows=64, max_parts=1)


class TritonWork(eqx.Module):
    """This set's attention metadata."""

    contexts: Contexts
    items: Int[Array, "6 item"]
    """The fields of `Spans`, and which of its tokens' partial results each item is."""
    live: Int[Array, " 1"]
    """The number of items that are not just padding."""
    slots: Int[Array, "3 token"]
    """Each token's page, its offset there, and the number of its partial results."""
    blocks: TritonPagedBlocks = eqx.field(static=True)
    max_parts: int = eqx.field(static=True)


class _Columns(NamedTuple):
    """Where keys or values lie in the cache. The part of a query that meets them lies alike."""

    side: int
    start: int
    size: int


class _Layout(NamedTuple):
    """The columns of keys and of values, in the order of their scales."""

    keys: _Columns
    values: _Columns

    @staticmethod
    def of(new: NewTokens) -> "_Layout":
        start = new.latent_start or 0
        values = _Columns(0 if start else 1, start, new.v.shape[-1])
        return _Layout(_Columns(0, 0, new.k.shape[-1]), values)

    @property
    def scored(self) -> tuple[_Columns, ...]:
        """What queries are multiplied with. That includes the values if they are latents."""
        return self if self.values.start else self[:1]


class _Partials(NamedTuple):
    """Attention over each part of each token's keys. Parts that a token lacks are not written."""

    outputs: Float[Any, "token kv_head part group head_size"]
    logsumexp: Float32[Any, "token kv_head part group"]


def attention_metadata(contexts: Contexts, blocks: TritonPagedBlocks | None = None) -> TritonWork:
    blocks = blocks or (DECODING if contexts.is_decoding else PREFILL)
    page_tokens, tokens = contexts.page_tokens, len(contexts.lengths)
    tile_tokens = max(1, blocks.rows // contexts.group)
    part_pages = pl.cdiv(blocks.part_keys, page_tokens)

    def most_parts(pages: int) -> int:
        return min(blocks.max_parts, pl.cdiv(pages, part_pages))

    def part_keys(spans: Spans) -> Array:
        pages = spans.parts(page_tokens)
        parts = jnp.clip(pl.cdiv(pages, part_pages), 1, blocks.max_parts)
        return jnp.maximum(pl.cdiv(pages, parts), 1) * page_tokens

    spans = own = contexts.own_spans(tile_tokens)
    max_parts = most_parts(contexts.pages_in_view())
    if contexts.is_decoding:
        # The new token is not in the cache yet.
        spans = own = own._replace(end=jnp.maximum(own.end - 1, own.start))
    parts = own.parts(part_keys(own))
    first_part = jnp.zeros_like(parts)
    if contexts.shares_prompts:
        shared = contexts.shared_spans(tile_tokens)
        spans = jax.tree.map(jnp.append, shared, own)
        prompts = shared._replace(end=own.start)
        first_part = jnp.append(first_part, prompts.parts(part_keys(prompts)))
        parts += first_part[tokens:]
        max_parts += most_parts(contexts.max_shared_pages)

    work = spans.split(part_keys(spans), contexts.most_runs(tile_tokens) * max_parts)
    items = jnp.stack([*work.items, first_part[work.span] + work.part])
    slots = jnp.stack([*contexts.destinations(), parts])
    return TritonWork(contexts, items, work.live[None], slots, blocks, max_parts)


def paged_attention(
    new: NewTokens, cache: KVCache, work: TritonWork, sinks: Sinks | None, *, interpret: bool
) -> tuple[Float[Array, "token kv_head group head_dim"], KVCache]:
    """Stores a batch's tokens and attends. The sizes of pages and heads are powers of two."""
    head_dim = new.v.shape[-1]
    new = new.padded(cache.head_size)
    layout = _Layout.of(new)
    if work.contexts.is_decoding:
        # As one array, all three come out of one launch, which also applies the rotary embedding.
        sides = [jnp.concatenate([new.k, new.v], -1)] if new.latent_start else [new.k, new.v]
        qkv = jnp.concatenate([new.q, *(side[:, :, None] for side in sides)], 2)
        partials = _attend(qkv, cache, layout, work, interpret)
        outputs, cache = _merge_and_store(qkv, cache, layout, partials, work, sinks, interpret)
        return outputs[..., :head_dim], cache

    cache = cache.scatter(new, *work.slots[:2])
    partials = _attend(new.q, cache, layout, work, interpret)
    outputs, logsumexp = (array[:, :, 0] for array in partials)
    if sinks is not None:
        outputs *= jax.nn.sigmoid(logsumexp - sinks)[..., None]
    is_real = work.contexts.lengths[:, None, None, None] > 0
    return jnp.where(is_real, outputs[..., :head_dim], 0).astype(new.q.dtype), cache


def _attend(
    q: Float[Array, "token kv_head group head_size"],
    cache: KVCache,
    layout: _Layout,
    work: TritonWork,
    interpret: bool,
) -> _Partials:
    """Whatever follows a group's queries in `q` is ignored."""
    tokens, kv_heads, *_ = q.shape
    contexts = work.contexts
    most = max(work.blocks.rows, _MOST_WARPS * _SUMS_PER_WARP // layout.values.size)
    group = largest_divisor(contexts.group, most)  # Several programs divide a very large one.
    rows = max(work.blocks.rows, pl.next_power_of_2(group))
    warps = max(work.blocks.warps, rows * layout.values.size // _SUMS_PER_WARP)
    blocks = work.blocks._replace(rows=rows, warps=warps)
    shape = (tokens, kv_heads, work.max_parts, contexts.group)
    outputs = jax.ShapeDtypeStruct((*shape, layout.values.size), q.dtype)
    kernel = pl.pallas_call(
        functools.partial(
            _attention_kernel, layout=layout, group=group, blocks=blocks, window=contexts.window
        ),
        grid=(kv_heads * contexts.group // group, min(blocks.programs, work.items.shape[1])),
        out_shape=[_Partials(outputs, jax.ShapeDtypeStruct(shape, jnp.float32))],
        compiler_params=triton.CompilerParams(num_warps=blocks.warps, num_stages=blocks.stages),
        name="paged_attention",
        interpret=interpret,
    )
    (partials,) = kernel(work.items, work.live, contexts.pages, contexts.lengths, q, cache)
    return partials


def _attention_kernel(
    items: Int[Ref, "6 item"],
    live: Int[Ref, " 1"],
    block_table: Int[Ref, "sequence page"],
    lengths: Int[Ref, " token"],
    q_ref: Float[Ref, "token kv_head group head_size"],
    cache: KVCache,
    partials: _Partials,
    *,
    layout: _Layout,
    group: int,
    blocks: TritonPagedBlocks,
    window: int | None,
) -> None:
    """Computes an online softmax for `group` queries of a KV head, in each of its work items."""
    program, programs, dtype = pl.program_id(1), pl.num_programs(1), q_ref.dtype
    shares = partials.logsumexp.shape[-1] // group
    head, share = jax.lax.div(pl.program_id(0), shares), jax.lax.rem(pl.program_id(0), shares)
    page_tokens, rows = cache.page_tokens, blocks.rows
    fitting = blocks.max_key_bytes // (layout.values.size * cache.entries.dtype.itemsize)
    keys = max(min(blocks.keys, fitting), TRITON_MIN_DOT_SIZE)

    @pl.loop(0, jax.lax.div(live[0] - program + programs - 1, programs))
    def attend_item(turn: Array) -> None:
        item = program + turn * programs
        first, stop, sequence, start, end, part = (items[field, item] for field in range(6))
        token = first + jax.lax.div(jnp.arange(rows), group)
        in_group = share * group + jax.lax.rem(jnp.arange(rows), group)
        is_real = token < stop
        in_q = (_vectors(q_ref, token, head, in_group, columns=own) for own in layout.scored)
        queries = [triton.load(at, mask=is_real[:, None], other=0) for at in in_q]
        length = triton.load(lengths.at[token], mask=is_real, other=0)

        def add_keys(step: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            weighted, peak, totals = sums
            first_key = start + step * keys
            key = first_key + jnp.arange(keys)
            is_read = key < end
            if keys > page_tokens:
                number = jax.lax.div(key, page_tokens)
                page = triton.load(block_table.at[sequence, number], mask=is_read, other=0)
                offset = jax.lax.rem(key, page_tokens)
            else:
                page = block_table[sequence, jax.lax.div(first_key, page_tokens)]
                offset = pl.multiple_of(jax.lax.rem(first_key, page_tokens), keys) + jnp.arange(
                    keys
                )

            @functools.cache
            def entries(side: int) -> Array:
                own = layout[side]
                at = _vectors(cache.entries, page, head, own.side, offset, columns=own)
                return triton.load(at, mask=is_read[:, None], other=0.0).astype(dtype)

            def scaled(array: Array, side: int) -> Array:
                if cache.scales is None:
                    return array
                at: Any = cache.scales.at[page, head, side, offset]
                return array * triton.load(at, mask=is_read, other=0)[None]

            mask = is_read[None] & is_visible(key[None], length[:, None], window)
            terms = (
                scaled(triton.dot(q, entries(side), trans_b=True), side)
                for side, q in enumerate(queries)
            )
            scores = jnp.where(mask, functools.reduce(jnp.add, terms), -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1))
            weights = jnp.exp2((scores - new_peak[:, None]) * _LOG2_E)
            decay = jnp.exp2((peak - new_peak) * _LOG2_E)[:, None]
            more = triton.dot(scaled(weights, 1).astype(dtype), entries(1))
            return weighted * decay + more, new_peak, totals * decay + weights

        # The peak is finite, so a masked key's weight is 0. The weights are summed over a turn's
        # keys only at the end, since that makes the warps wait for each other.
        zeros = jnp.zeros((rows, layout.values.size))
        empty = zeros, jnp.full(rows, MASK_VALUE, jnp.float32), jnp.zeros((rows, keys))
        steps = jax.lax.div(end - start + keys - 1, keys)
        weighted, peak, totals = jax.lax.fori_loop(0, steps, add_keys, empty)
        total = totals.sum(-1)
        total = jnp.where(total > 0, total, 1)
        at = token, head, part, in_group
        outputs = (weighted / total[:, None]).astype(partials.outputs.dtype)
        triton.store(_vectors(partials.outputs, *at), outputs, mask=is_real[:, None])
        triton.store(partials.logsumexp.at[at], peak + jnp.log(total), mask=is_real)


def _merge_and_store(
    qkv: Float[Array, "token kv_head group+side width"],
    cache: KVCache,
    layout: _Layout,
    partials: _Partials,
    work: TritonWork,
    sinks: Sinks | None,
    interpret: bool,
) -> tuple[Float[Array, "token kv_head group head_size"], KVCache]:
    group = work.contexts.group
    queries = min(pl.next_power_of_2(group), pl.cdiv(_SUMS_PER_WARP // 2, layout.values.size))
    kernel = pl.pallas_call(
        functools.partial(_merge_kernel, layout, queries),
        grid=(*qkv.shape[:2], pl.cdiv(group, queries)),
        out_shape=jax.eval_shape(lambda: (cache, partials.outputs[:, :, 0])),
        input_output_aliases={index: index for index in range(len(jax.tree.leaves(cache)))},
        compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
        name="paged_merge",
        interpret=interpret,
    )
    cache, outputs = kernel(cache, work.slots, qkv, partials, sinks)
    return outputs, cache


def _merge_kernel(
    layout: _Layout,
    queries: int,
    _old_cache: KVCache,
    slots: Int[Ref, "3 token"],
    qkv: Float[Ref, "token kv_head group+side width"],
    partials: _Partials,
    sinks: Float32[Ref, "kv_head group"] | None,
    cache: KVCache,
    outputs: Float[Ref, "token kv_head group head_size"],
) -> None:
    """Stores one head of one slot's new token, and merges attention to it with the other parts.

    The programs that divide a large group's `queries` all store the same values.
    """
    slot, head = pl.program_id(0), pl.program_id(1)
    page, offset, parts = (slots[field, slot] for field in range(3))
    group = outputs.shape[2]
    rows = pl.program_id(2) * queries + jnp.arange(queries)
    is_real = rows < group
    shape = rows.size, layout.values.size

    def of_group(ref: Any, *at: Array, columns: _Columns | None = None) -> Array:
        if len(ref.shape) == len(at) + 1:
            return triton.load(ref.at[*at, rows], mask=is_real, other=0)
        vectors = _vectors(ref, *at, rows, columns=columns)
        return triton.load(vectors, mask=is_real[:, None], other=0).astype(jnp.float32)

    def store(side: int) -> Array:
        """Returns the new key or value as later steps will read it."""
        own = layout[side]
        columns = pl.ds(own.start, own.size)
        entry, scale = cache.encode(qkv[slot, head, group + own.side, columns])
        cache.entries[page, head, own.side, offset, columns] = entry
        if cache.scales is None or scale is None:
            return entry.astype(jnp.float32)
        cache.scales[page, head, side, offset] = scale
        return entry.astype(jnp.float32) * scale

    def add_part(part: Array, merged: tuple[Array, Array]) -> tuple[Array, Array]:
        output, logsumexp = merged
        own_output, own_logsumexp = (of_group(ref, slot, head, part) for ref in partials)
        peak = jnp.maximum(logsumexp, own_logsumexp)
        old, own = jnp.exp(logsumexp - peak), jnp.exp(own_logsumexp - peak)
        share = (own / (old + own))[:, None]
        return output + share * (own_output - output), peak + jnp.log(old + own)

    def attend() -> Array:
        k, v = store(0), store(1)
        pairs = zip(layout.scored, (k, v), strict=False)
        terms = ((of_group(qkv, slot, head, columns=own) * new).sum(-1) for own, new in pairs)
        to_itself = jnp.broadcast_to(v, shape), functools.reduce(jnp.add, terms)
        output, logsumexp = jax.lax.fori_loop(0, parts, add_part, to_itself)
        if sinks is None:
            return output
        return output / (1 + jnp.exp(of_group(sinks, head) - logsumexp))[:, None]

    output = jax.lax.cond(page > 0, attend, lambda: jnp.zeros(shape))
    at = _vectors(outputs, slot, head, rows)
    triton.store(at, output.astype(outputs.dtype), mask=is_real[:, None])


def _vectors(ref: Any, *indices: Any, columns: _Columns | None = None) -> Any:
    """Returns `ref.at[indices]` with no slice beside an array, which the interpreter cannot do."""
    _, start, size = columns or _Columns(0, 0, ref.shape[-1])
    rows = (index[:, None] if jnp.ndim(index) else index for index in indices)
    return ref.at[*rows, start + jnp.arange(size)[None]]
