"""The sampler's mesh and shapes, chosen from the model and the hardware alone, so every host and `plan` agree."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.85
_CPU_SLOTS = 64
_ACCELERATOR_SLOTS = 256
# With long-tailed lengths a group outlives most of its replies, so more groups are live than slots / group size.
_LIVE_GROUPS_PER_FULL_ONE = 4


@dataclass(frozen=True)
class SamplerSizes:
    """Slots and prompt rows are divided into banks, one for each data shard. The counts here are for one bank."""

    mesh: MeshShape
    slots: int
    prompts: int
    fanout: int
    """How many slots can share one prompt row."""
    prompt_tokens: int
    slot_tokens: int
    prompt_block: int
    slot_block: int
    """Attention reads each part of the cache in runs of this many tokens."""
    prefill_tokens: int
    decode_steps: int

    @property
    def banks(self) -> int:
        return self.mesh.rows

    @property
    def cached_tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.slots * self.slot_tokens


def sampler_sizes(job: Job, hardware: Hardware) -> SamplerSizes:
    sampling = job.config.sampling
    mesh = _mesh(job, hardware)
    if sampling.slots:
        return _with_slots(job, hardware, mesh, math.ceil(sampling.slots / mesh.rows))
    # On CPU a wider batch is no faster. On an accelerator it is, and lag allows later steps to fill it.
    steps_at_once = 1 if hardware.platform == "cpu" else job.config.replay.max_lag + 1
    groups = math.ceil(
        sampling.prompts_per_step * steps_at_once / (job.config.cluster.rollout_workers * mesh.rows)
    )
    slots = min(
        groups * sampling.group_size,
        _CPU_SLOTS if hardware.platform == "cpu" else _ACCELERATOR_SLOTS,
    )
    while hardware.memory is not None and slots > 1:
        if (
            sampler_memory(job, _with_slots(job, hardware, mesh, slots))
            <= _USABLE_MEMORY * hardware.memory
        ):
            break
        slots -= 8 if slots > 8 else 1
    return _with_slots(job, hardware, mesh, slots)


def sampler_memory(job: Job, sizes: SamplerSizes) -> float:
    """An estimate of the bytes on each accelerator. `plan` asks the compiler."""
    model = job.architecture
    # While a new version is staged, the chip holds two. XLA also lays the output projections out anew for its loop.
    held = (
        model.parameters * (1 if job.lora else 2)
        + model.layers * model.heads * model.head_dim * model.hidden
    )
    cache = sizes.cached_tokens * cache_bytes_per_token(job)
    return (
        item_bytes(job) * held + cache
    ) / sizes.mesh.model + 3 * 4 * sizes.slots * model.vocab_size


def cache_bytes_per_token(job: Job) -> int:
    model = job.architecture
    return 2 * item_bytes(job) * model.layers * model.kv_heads * tpu_head_size(model.head_dim)


def tpu_head_size(head_dim: int) -> int:
    """A TPU pads the last axis to whole lanes. Done openly, it gives XLA no cause to transpose the cache."""
    return _round_up(head_dim, 128)


def _mesh(job: Job, hardware: Hardware) -> MeshShape:
    model, asked = job.architecture, job.config.sampling.tensor_parallel
    possible = job.tensor_parallel_sizes(hardware, asked, "sampling.tensor_parallel")
    # Decoding is bound by reading weights, so they are spread until they are a small part of a chip's memory.
    weight_bytes = item_bytes(job) * model.parameters
    roomy = [
        size
        for size in possible
        if hardware.memory is None or weight_bytes / size <= hardware.memory / 8
    ]
    size = min(roomy, default=max(possible))
    return MeshShape(1, hardware.devices // size, size)


def _with_slots(job: Job, hardware: Hardware, mesh: MeshShape, slots: int) -> SamplerSizes:
    sampling = job.config.sampling
    on_cpu = hardware.platform == "cpu"
    slot_tokens = sampling.max_new_tokens if job.max_turns == 1 else job.episode_tokens
    # On CPU a block is copied out to be read, unless it is the whole row.
    prompt_block = min(_round_up(sampling.max_prompt_tokens, 32), 128) if on_cpu else 256
    slot_block = min(_round_up(slot_tokens, 16), 64) if on_cpu else 256
    fanout = min(sampling.group_size, slots)
    return SamplerSizes(
        mesh=mesh,
        slots=slots,
        prompts=min(slots, _LIVE_GROUPS_PER_FULL_ONE * math.ceil(slots / fanout)),
        fanout=fanout,
        prompt_tokens=_round_up(sampling.max_prompt_tokens, prompt_block),
        slot_tokens=_round_up(slot_tokens, slot_block),
        prompt_block=prompt_block,
        slot_block=slot_block,
        prefill_tokens=48 if on_cpu else 256,
        decode_steps=8 if on_cpu else 32,
    )


def item_bytes(job: Job) -> int:
    return 4 if job.config.model.dtype == "float32" else 2


def _round_up(value: int, unit: int) -> int:
    return math.ceil(value / unit) * unit
