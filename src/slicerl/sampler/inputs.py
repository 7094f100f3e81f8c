"""The scheduler's decisions as arrays of fixed shape, for the sampler's programs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slicerl.sampler.scheduler import Prefill, Slot
from slicerl.sampler.sizes import SamplerSizes

_MOST_TOP_K = np.iinfo(np.int32).max


class DecodeState[A](NamedTuple):
    """Each array is [dp_rank, slot]. A slot with nothing `remaining` is idle."""

    token: A
    remaining: A
    cached: A
    prompt_row: A
    prompt_length: A
    seat: A
    seed: A
    """With a last axis of two."""
    temperature: A
    top_p: A
    top_k: A
    """0 is no limit."""


class PrefillBatch[A](NamedTuple):
    """For each dp_rank, the next `length` tokens of one sequence, and what is cached so far."""

    tokens: A
    length: A
    prompt_row: A
    prompt_length: A
    slot: A
    cached: A


def decode_state(running: Iterable[Slot], sizes: SamplerSizes) -> DecodeState[np.ndarray]:
    shape = (sizes.dp_ranks, sizes.slots)
    state = DecodeState(
        token=np.zeros(shape, np.int32),
        remaining=np.zeros(shape, np.int32),
        cached=np.zeros(shape, np.int32),
        prompt_row=np.zeros(shape, np.int32),
        prompt_length=np.zeros(shape, np.int32),
        seat=np.zeros(shape, np.int32),
        seed=np.zeros((*shape, 2), np.uint32),
        temperature=np.ones(shape, np.float32),
        top_p=np.ones(shape, np.float32),
        top_k=np.zeros(shape, np.int32),
    )
    for slot in running:
        at = slot.dp_rank, slot.index
        params = slot.request.params
        state.token[at] = slot.next_input
        state.remaining[at] = slot.remaining
        state.cached[at] = slot.cached
        state.prompt_row[at] = slot.prompt.index
        state.prompt_length[at] = len(slot.prompt.tokens)
        state.seat[at] = slot.seat
        state.seed[at] = params.seed
        state.temperature[at] = params.temperature
        state.top_p[at] = params.top_p
        state.top_k[at] = min(params.top_k or 0, _MOST_TOP_K)
    return state


def prefill_batches(
    work: Sequence[Prefill], sizes: SamplerSizes
) -> Iterator[PrefillBatch[np.ndarray]]:
    """Each rank goes through its own work in order, a chunk in each batch."""
    queues: list[list[Prefill]] = [[] for _ in range(sizes.dp_ranks)]
    for prefill in work:
        for done in range(0, len(prefill.tokens), sizes.prefill_tokens):
            tokens = prefill.tokens[done : done + sizes.prefill_tokens]
            chunk = prefill._replace(start=prefill.start + done, tokens=tokens)
            queues[prefill.prompt.dp_rank].append(chunk)
    for chunks in itertools.zip_longest(*queues):
        yield prefill_batch(filter(None, chunks), sizes)


def prefill_batch(chunks: Iterable[Prefill], sizes: SamplerSizes) -> PrefillBatch[np.ndarray]:
    batch = PrefillBatch(
        tokens=np.zeros((sizes.dp_ranks, sizes.prefill_tokens), np.int32),
        length=np.zeros(sizes.dp_ranks, np.int32),
        prompt_row=np.zeros(sizes.dp_ranks, np.int32),
        prompt_length=np.zeros(sizes.dp_ranks, np.int32),
        slot=np.zeros(sizes.dp_ranks, np.int32),
        cached=np.zeros(sizes.dp_ranks, np.int32),
    )
    for chunk in chunks:
        dp_rank = chunk.prompt.dp_rank
        batch.tokens[dp_rank, : len(chunk.tokens)] = chunk.tokens
        batch.length[dp_rank] = len(chunk.tokens)
        batch.prompt_row[dp_rank] = chunk.prompt.index
        if chunk.slot is None:
            batch.prompt_length[dp_rank] = chunk.start
        else:
            batch.prompt_length[dp_rank] = len(chunk.prompt.tokens)
            batch.slot[dp_rank] = chunk.slot
            batch.cached[dp_rank] = chunk.start
    return batch
