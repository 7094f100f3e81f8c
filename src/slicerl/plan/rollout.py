"""A rollout worker's bound and remedies."""

import math

from slicerl.devices.hardware import SliceType
from slicerl.model.architecture import Architecture
from slicerl.plan.bounds import GENERATIONS, full_lengths
from slicerl.plan.remedies import (
    Option,
    halves,
    more_chips,
    roomier,
    shorter_replies,
    that_fit,
)
from slicerl.sampler.sizes import CacheBytes, SamplerSizes, sampler_memory
from slicerl.worker.job import Job


def rollout_facts(sizes: dict[str, int]) -> dict[str, str]:
    """The worker's sizes, for people to read."""
    return {
        "slots": "{slots:,}, for sequences of up to {slot_tokens:,} tokens".format(**sizes),
        "cache": "{cache_tokens:,} tokens, in pages of {page_tokens:,}".format(**sizes),
    }


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """For a full pool or full slots. A step waits for weights and cache, or for arithmetic."""
    model = job.architecture
    chip = GENERATIONS[kind.chip.generation]
    prompt, reply = full_lengths(job)
    group = min(job.config.sampling.group_size, sizes.slots)
    held = prompt / group + reply / 2
    running = min(sizes.slots, sizes.pool_tokens / held)
    in_window = min(held, sizes.window or 0)
    if in_window:
        running = min(running, sizes.window_pages * sizes.page_tokens / in_window)

    head = model.vocab_size * model.hidden
    active = _layer_weights_used(model, 1)
    costs = CacheBytes.of(job, sizes)
    cache = held * costs.token + in_window * costs.window_token + 2 * costs.state
    read = job.item_bytes * (_layer_weights_used(model, running) + head) + running * cache
    decode = running * 2 * (active + head + _attention_work(model, prompt + reply / 2))
    prefill = running * 2 * active * prompt / (group * reply)
    chip_seconds = max(read / chip.bandwidth, decode / chip.flops) + prefill / chip.flops
    return kind.chips * running / chip_seconds


def sampler_remedies(job: Job, sizes: SamplerSizes, kind: SliceType, share: float) -> list[str]:
    slots = halves(sizes.slots * sizes.dp_ranks, sizes.dp_ranks)
    pools = halves(sizes.pool_tokens * sizes.dp_ranks, sizes.sequence_tokens * sizes.dp_ranks)
    options = [
        Option("a smaller cache", "sampling.cache_tokens", pools),
        Option("fewer slots", "sampling.slots", slots),
        more_chips("sampling.tensor_parallel", sizes.mesh.model),
        Option("a larger slice", "cluster.rollout_slice", roomier(kind)),
        shorter_replies(job),
    ]
    return list(that_fit(job, options, _sampler_share, share))


def _layer_weights_used(model: Architecture, tokens: float) -> float:
    """By at least one of so many tokens, if they are routed evenly."""
    unused = (1 - model.experts.chosen / model.experts.count) ** tokens if model.experts else 0
    return sum(map(math.prod, model.layer_matrices())) + (1 - unused) * model.expert_parameters


def _attention_work(model: Architecture, length: float) -> float:
    """The multiplications for one token at that length."""
    seen = sum(min(length, attention.window or length) for attention in model.attentions)
    return 2 * model.attention.heads * model.attention.head_dim * seen


def _sampler_share(job: Job) -> float:
    kind = SliceType.parse(str(job.config.cluster.rollout_slice))
    return sampler_memory(job, kind.hardware()) / kind.chip.memory
