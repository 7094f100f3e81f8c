"""Turns the scheduler's output into the inputs of the compiled programs.

Every array has a fixed shape, whatever the work, so that nothing is compiled twice. The first axis
is always the data-parallel rank. The type parameter `A` is a NumPy array here, and a JAX array
inside a program. A field that only window or delta-rule layers use is None for other models.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slicerl.sampler.block_manager import Sequence
from slicerl.sampler.scheduler import PageCopy, Prefill
from slicerl.sampler.sizes import SamplerSizes

NO_TOKEN = -1

_MOST_TOP_K = np.iinfo(np.int32).max


class DecodeState[A](NamedTuple):
    """A batch of sequences to decode. Each array begins with [dp_rank, slot]."""

    token: A
    """The input of the next step, or NO_TOKEN if the dispatch in flight has yet to sample it."""
    previous_slot: A
    """The slot that the sequence has in that dispatch."""
    previous_tokens: A
    """The last token of each slot of that dispatch, or NO_TOKEN if its reply ended. It stays on the
    device, and is as wide as the widest batch."""
    position: A
    remaining: A
    """How many more steps the sequence may take. A slot with 0 is idle."""
    pages: A
    """The page table, [dp_rank, slot, page]."""
    shared_pages: A
    """How many of those pages hold nothing but the group's prompt."""
    known: A
    """[dp_rank, slot, step]: the token that was sampled before a preemption, or NO_TOKEN."""
    seed: A
    temperature: A
    top_p: A
    top_k: A
    """0 is no limit."""
    window_pages: A | None
    states: A | None
    """[dp_rank, slot, 2]: the block that the first step reads, and the one that all steps write."""


class PrefillBatch[A](NamedTuple):
    """Chunks of several sequences, laid end to end. Each array is [dp_rank, token] unless noted."""

    tokens: A
    lengths: A
    """Each token's position plus one, or 0 for padding."""
    sequence: A
    """The row of the page tables that each token uses."""
    pages: A
    """The page tables, [dp_rank, sequence, page]."""
    window_pages: A | None
    states: A | None
    """[dp_rank, delta chunk, 2]: the blocks that each `delta_tokens` tokens read and write."""


class CopyBatch[A](NamedTuple):
    """Pages to copy, as [dp_rank, copy, 2] pairs of a source and a target."""

    pairs: A
    window_pairs: A | None
    live: A
    """[dp_rank]: how many of the pairs are real."""


def decode_state(
    by_rank: list[list[Sequence]], width: int, sizes: SamplerSizes
) -> DecodeState[np.ndarray]:
    """Lays each rank's sequences into `width` slots, and leaves the other slots idle."""
    shape = (sizes.dp_ranks, width)
    state = DecodeState(
        token=np.zeros(shape, np.int32),
        previous_slot=np.zeros(shape, np.int32),
        previous_tokens=np.zeros((sizes.dp_ranks, sizes.widths[-1]), np.int32),
        position=np.zeros(shape, np.int32),
        remaining=np.zeros(shape, np.int32),
        pages=np.zeros((*shape, sizes.sequence_pages), np.int32),
        shared_pages=np.zeros(shape, np.int32),
        known=np.full((*shape, sizes.decode_steps), NO_TOKEN, np.int32),
        seed=np.zeros((*shape, 2), np.uint32),
        temperature=np.ones(shape, np.float32),
        top_p=np.ones(shape, np.float32),
        top_k=np.zeros(shape, np.int32),
        window_pages=np.zeros((*shape, sizes.sequence_pages), np.int32) if sizes.window else None,
        states=np.zeros((*shape, 2), np.int32) if sizes.states else None,
    )
    for dp_rank, seqs in enumerate(by_rank):
        if not seqs:
            continue
        used = dp_rank, slice(len(seqs))
        params = [seq.request.params for seq in seqs]
        state.token[used] = NO_TOKEN
        state.previous_slot[used] = [seq.slot for seq in seqs]
        state.position[used] = [seq.cached + seq.in_flight for seq in seqs]
        state.remaining[used] = [seq.remaining - seq.in_flight for seq in seqs]
        state.shared_pages[used] = [seq.shared // sizes.page_tokens for seq in seqs]
        state.seed[used] = [each.seed for each in params]
        state.temperature[used] = [each.temperature for each in params]
        state.top_p[used] = [each.top_p for each in params]
        state.top_k[used] = [min(each.top_k or 0, _MOST_TOP_K) for each in params]
        for slot, seq in enumerate(seqs):
            at = dp_rank, slot
            position = seq.cached + seq.in_flight
            if position < seq.length:
                state.token[at], *known = seq.tokens(position, position + 1 + sizes.decode_steps)
                state.known[at][: len(known)] = known
            state.pages[at][: len(seq.pages)] = seq.page_table
            if state.window_pages is not None:
                state.window_pages[at][: seq.in_window.stop] = seq.window_table
            if state.states is not None:
                first = seq.own_state if seq.in_flight else seq.state
                state.states[at] = first.index, seq.own_state.index
    return state


def prefill_batches(
    by_rank: list[list[Prefill]], sizes: SamplerSizes
) -> Iterator[PrefillBatch[np.ndarray]]:
    """Yields as many batches as the busiest rank needs. They must run in this order."""
    chunked = [chunk_prefills(prefills, sizes) for prefills in by_rank]
    for batch in itertools.zip_longest(*chunked, fillvalue=[]):
        needed = max(
            sum(sizes.pad_to_delta_chunks(len(chunk.tokens)) for chunk in chunks)
            for chunks in batch
        )
        yield prefill_batch(list(batch), narrowest(sizes.prefill_widths, needed), sizes)


def narrowest(widths: tuple[int, ...], needed: int) -> int:
    return min(width for width in widths if width >= needed)


def chunk_prefills(prefills: list[Prefill], sizes: SamplerSizes) -> Iterator[list[Prefill]]:
    """Cuts one rank's prefills into lists of chunks that each fit a batch, keeping their order."""
    chunks: list[Prefill] = []
    room = sizes.prefill_tokens
    for prefill in prefills:
        done = 0
        while done < len(prefill.tokens):
            chunk = prefill.chunk(done, done + room)
            chunks.append(chunk)
            done += len(chunk.tokens)
            room -= sizes.pad_to_delta_chunks(len(chunk.tokens))
            if not room or len(chunks) == sizes.prefill_sequences:
                yield chunks
                chunks = []
                room = sizes.prefill_tokens
    if chunks:
        yield chunks


def prefill_batch(
    by_rank: list[list[Prefill]], width: int, sizes: SamplerSizes
) -> PrefillBatch[np.ndarray]:
    """Lays each rank's chunks end to end. They must fit into `width` tokens."""
    shape = (sizes.dp_ranks, width)
    tables = (sizes.dp_ranks, sizes.prefill_sequences, sizes.sequence_pages)
    delta_chunks = width // sizes.delta_tokens
    batch = PrefillBatch(
        tokens=np.zeros(shape, np.int32),
        lengths=np.zeros(shape, np.int32),
        sequence=np.zeros(shape, np.int32),
        pages=np.zeros(tables, np.int32),
        window_pages=np.zeros(tables, np.int32) if sizes.window else None,
        states=np.zeros((sizes.dp_ranks, delta_chunks, 2), np.int32) if sizes.states else None,
    )
    for dp_rank, chunks in enumerate(by_rank):
        filled = 0
        for row, chunk in enumerate(chunks):
            at = dp_rank, slice(filled, filled + len(chunk.tokens))
            batch.tokens[at] = chunk.tokens
            batch.lengths[at] = chunk.start + 1 + np.arange(len(chunk.tokens))
            batch.sequence[at] = row
            batch.pages[dp_rank, row, : len(chunk.page_table)] = chunk.page_table
            if batch.window_pages is not None:
                batch.window_pages[dp_rank, row, : len(chunk.window_table)] = chunk.window_table
            if batch.states is not None:
                first = filled // sizes.delta_tokens
                count = math.ceil(len(chunk.tokens) / sizes.delta_tokens)
                batch.states[dp_rank, first : first + count] = chunk.target_state
                batch.states[dp_rank, first, 0] = chunk.source_state
            filled += sizes.pad_to_delta_chunks(len(chunk.tokens))
    return batch


def page_copies(by_rank: list[list[PageCopy]], sizes: SamplerSizes) -> CopyBatch[np.ndarray]:
    """Pads each rank's copies to one for each slot, which is the most that a dispatch makes."""
    fields = len(PageCopy._fields)
    indices = np.zeros((sizes.dp_ranks, sizes.slots, fields), np.int32)
    live = np.zeros(sizes.dp_ranks, np.int32)
    for dp_rank, copies in enumerate(by_rank):
        indices[dp_rank, : len(copies)] = np.reshape(copies, (-1, fields))
        live[dp_rank] = len(copies)
    pairs, window_pairs = np.split(indices, 2, -1)
    return CopyBatch(pairs, window_pairs if sizes.window else None, live)
