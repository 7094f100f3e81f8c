"""A rollout worker's part of a plan. JAX is imported only to lower its programs."""

import functools

from slicerl.devices.hardware import SliceType
from slicerl.plan.bounds import attention_product, full_lengths, layer_weights
from slicerl.plan.remedies import (
    LORA,
    Option,
    halves,
    more_chips,
    roomier,
    shorter_replies,
    that_fit,
)
from slicerl.plan.target import GENERATIONS, target_mesh
from slicerl.plan.worker import Worker
from slicerl.sampler.sizes import SamplerSizes, cache_bytes_per_token, sampler_memory, sampler_sizes
from slicerl.worker.job import Job


def rollout_worker(job: Job, kind: SliceType) -> Worker:
    from slicerl.plan.rollout_programs import sampler_workload

    sizes = sampler_sizes(job, kind.hardware())
    return Worker(
        kind=kind,
        workload=sampler_workload(job, sizes, target_mesh(kind, sizes.mesh)),
        estimated_bytes=sampler_memory(job, kind.hardware()),
        mesh=sizes.mesh,
        sizes={
            "slots": sizes.dp_ranks * sizes.slots,
            "slot_tokens": sizes.slot_tokens,
            "prompts": sizes.dp_ranks * sizes.prompts,
            "prompt_tokens": sizes.prompt_tokens,
        },
        bound=sampler_bound(job, sizes, kind),
        remedies=functools.partial(sampler_remedies, job, sizes, kind),
    )


def rollout_facts(sizes: dict[str, int]) -> dict[str, str]:
    """The worker's sizes, for people to read."""
    slots = "{slots:,} of {slot_tokens:,} tokens, "
    slots += "which share {prompts:,} prompts of {prompt_tokens:,}"
    return {"slots": slots.format(**sizes)}


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """For a worker with every slot busy. A step waits for weights and cache, or for arithmetic."""
    model = job.architecture
    chip = GENERATIONS[kind.chip.generation]
    prompt, reply = full_lengths(job)
    weights = layer_weights(model) + model.vocab_size * model.hidden
    live = sizes.slots * (prompt / sizes.fanout + reply / 2)
    read = job.item_bytes * weights + live * cache_bytes_per_token(job, sizes)
    decode = sizes.slots * 2 * (weights + attention_product(model) * (prompt + reply / 2))
    prefill = sizes.slots * 2 * layer_weights(model) * prompt / (sizes.fanout * reply)
    chip_seconds = max(read / chip.bandwidth, decode / chip.flops) + prefill / chip.flops
    return kind.chips * sizes.slots / chip_seconds


def sampler_remedies(job: Job, sizes: SamplerSizes, kind: SliceType, share: float) -> list[str]:
    slots = halves(sizes.slots * sizes.dp_ranks, sizes.dp_ranks)
    options = [
        Option("fewer slots", "sampling.slots", slots),
        LORA,
        more_chips("sampling.tensor_parallel", sizes.mesh.model),
        Option("a larger slice", "cluster.rollout_slice", roomier(kind)),
        shorter_replies(job),
    ]
    return list(that_fit(job, options, _sampler_share, share))


def _sampler_share(job: Job) -> float:
    kind = SliceType.parse(str(job.config.cluster.rollout_slice))
    return sampler_memory(job, kind.hardware()) / kind.chip.memory
