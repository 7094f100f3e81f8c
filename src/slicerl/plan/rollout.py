"""A rollout worker's bound and remedies."""

from slicerl.devices.hardware import SliceType
from slicerl.plan.bounds import attention_product, full_lengths, layer_weights
from slicerl.plan.generations import GENERATIONS
from slicerl.plan.remedies import (
    Option,
    halves,
    more_chips,
    roomier,
    shorter_replies,
    that_fit,
)
from slicerl.sampler.sizes import SamplerSizes, cache_bytes_per_token, sampler_memory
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
    weights = layer_weights(model) + model.vocab_size * model.hidden
    group = min(job.config.sampling.group_size, sizes.slots)
    held = prompt / group + reply / 2
    running = min(sizes.slots, sizes.pool_tokens / held)
    read = job.item_bytes * weights + running * held * cache_bytes_per_token(job, sizes)
    decode = running * 2 * (weights + attention_product(model) * (prompt + reply / 2))
    prefill = running * 2 * layer_weights(model) * prompt / (group * reply)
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


def _sampler_share(job: Job) -> float:
    kind = SliceType.parse(str(job.config.cluster.rollout_slice))
    return sampler_memory(job, kind.hardware()) / kind.chip.memory
