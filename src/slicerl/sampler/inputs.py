"""The scheduler's decisions as arrays of fixed shape, for the sampler's programs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slicerl.sampler.sequence import Copy, Prefill, SequenceState
from slicerl.sampler.sizes import SamplerSizes

NO_TOKEN = -1

_MOST_TOP_K = np.iinfo(np.int32).max


class DecodeState[A](NamedTuple):
    """Each array begins with [dp_rank, slot]. A slot with nothing `remaining` is idle."""

    token: A
    position: A
    remaining: A
    pages: A
    shared_pages: A
    """How many of them hold nothing but its group's prompt."""
    known: A
    """For each step, the token that it sampled there before a preemption, or NO_TOKEN."""
    seed: A
    temperature: A
    top_p: A
    top_k: A
    """0 is no limit."""
    window_pages: A | None
    states: A | None
    """The place of the state that the first step reads, and of the one that all steps write."""


class PrefillBatch[A](NamedTuple):
    """Chunks of several sequences, end to end. Each array is [dp_rank, token], unless noted."""

    tokens: A
    lengths: A
    """Of each token's sequence, up to and with it. 0 for padding."""
    sequence: A
    pages: A
    window_pages: A | None
    """Both are [dp_rank, sequence, page]."""
    states: A | None
    """[dp_rank, run, 2]: what each run of `delta_tokens` reads and writes. It has one sequence."""


class Copies[A](NamedTuple):
    """For each dp_rank, the first `live` pairs of a source and a target page."""

    pairs: A
    window_pairs: A | None
    live: A


def decode_state(
    by_rank: Sequence[Sequence[SequenceState]], width: int, sizes: SamplerSizes
) -> DecodeState[np.ndarray]:
    shape = (sizes.dp_ranks, width)
    state = DecodeState(
        token=np.zeros(shape, np.int32),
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
    for dp_rank, generations in enumerate(by_rank):
        for slot, generation in enumerate(generations):
            at = dp_rank, slot
            params = generation.request.params
            position = generation.cached
            token, *known = generation.tokens(position, position + 1 + sizes.decode_steps)
            state.token[at] = token
            state.position[at] = position
            state.remaining[at] = generation.remaining
            state.pages[at][: len(generation.pages)] = generation.page_table
            state.shared_pages[at] = generation.shared // sizes.page_tokens
            state.known[at][: len(known)] = known
            state.seed[at] = params.seed
            state.temperature[at] = params.temperature
            state.top_p[at] = params.top_p
            state.top_k[at] = min(params.top_k or 0, _MOST_TOP_K)
            if state.window_pages is not None:
                state.window_pages[at][: generation.in_window.stop] = generation.window_table
            if state.states is not None:
                state.states[at] = generation.state.index, generation.own_state.index
    return state


def prefill_batches(
    by_rank: Sequence[Sequence[Prefill]], sizes: SamplerSizes
) -> Iterator[PrefillBatch[np.ndarray]]:
    chunked = [_chunked(prefills, sizes) for prefills in by_rank]
    for chunks in itertools.zip_longest(*chunked, fillvalue=[]):
        yield prefill_batch(chunks, sizes)


def _chunked(prefills: Sequence[Prefill], sizes: SamplerSizes) -> Iterator[list[Prefill]]:
    """Cuts one rank's work into batches, and keeps its order."""
    chunks: list[Prefill] = []
    room = sizes.prefill_tokens
    for prefill in prefills:
        done = 0
        while done < len(prefill.tokens):
            chunk = prefill.part(done, done + room)
            chunks.append(chunk)
            done += len(chunk.tokens)
            room -= sizes.in_whole_runs(len(chunk.tokens))
            if not room or len(chunks) == sizes.prefill_sequences:
                yield chunks
                chunks = []
                room = sizes.prefill_tokens
    if chunks:
        yield chunks


def prefill_batch(
    by_rank: Sequence[Sequence[Prefill]], sizes: SamplerSizes
) -> PrefillBatch[np.ndarray]:
    shape = (sizes.dp_ranks, sizes.prefill_tokens)
    tables = (sizes.dp_ranks, sizes.prefill_sequences, sizes.sequence_pages)
    runs = sizes.prefill_tokens // sizes.delta_tokens
    batch = PrefillBatch(
        tokens=np.zeros(shape, np.int32),
        lengths=np.zeros(shape, np.int32),
        sequence=np.zeros(shape, np.int32),
        pages=np.zeros(tables, np.int32),
        window_pages=np.zeros(tables, np.int32) if sizes.window else None,
        states=np.zeros((sizes.dp_ranks, runs, 2), np.int32) if sizes.states else None,
    )
    for dp_rank, chunks in enumerate(by_rank):
        filled = 0
        for sequence, chunk in enumerate(chunks):
            at = dp_rank, slice(filled, filled + len(chunk.tokens))
            batch.tokens[at] = chunk.tokens
            batch.lengths[at] = chunk.start + 1 + np.arange(len(chunk.tokens))
            batch.sequence[at] = sequence
            batch.pages[dp_rank, sequence, : len(chunk.pages)] = chunk.pages
            if batch.window_pages is not None:
                batch.window_pages[dp_rank, sequence, : len(chunk.window)] = chunk.window
            if batch.states is not None:
                first = filled // sizes.delta_tokens
                count = math.ceil(len(chunk.tokens) / sizes.delta_tokens)
                batch.states[dp_rank, first : first + count] = chunk.target_state
                batch.states[dp_rank, first, 0] = chunk.source_state
            filled += sizes.in_whole_runs(len(chunk.tokens))
    return batch


def page_copies(by_rank: Sequence[Sequence[Copy]], sizes: SamplerSizes) -> Copies[np.ndarray]:
    indices = np.zeros((sizes.dp_ranks, sizes.slots, len(Copy._fields)), np.int32)
    live = np.zeros(sizes.dp_ranks, np.int32)
    for dp_rank, copies in enumerate(by_rank):
        indices[dp_rank, : len(copies)] = np.reshape(copies, (-1, len(Copy._fields)))
        live[dp_rank] = len(copies)
    pairs, window_pairs = np.split(indices, 2, -1)
    return Copies(pairs, window_pairs if sizes.window else None, live)
