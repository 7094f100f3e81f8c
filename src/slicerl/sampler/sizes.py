"""The sampler's mesh and shapes, from the model and hardware alone, so hosts and `plan` agree."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.kernels.shapes import Shapes
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.85
# With long-tailed lengths a group outlives most of its replies, so more groups are live than fit
# into the slots when they are whole.
_LIVE_GROUPS_PER_FULL_ONE = 4


@dataclass(frozen=True, kw_only=True)
class SamplerSizes:
    """Each data-parallel rank has its own slots and prompt rows. The counts here are for one."""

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
    head_size: int
    """In the cache, where it may be padded."""
    prefill_tokens: int
    decode_steps: int

    @property
    def dp_ranks(self) -> int:
        return self.mesh.rows

    @property
    def cached_tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.slots * self.slot_tokens


def sampler_sizes(job: Job, hardware: Hardware) -> SamplerSizes:
    mesh = _mesh(job, hardware)
    shapes = job.kernel_shapes(hardware)
    if asked := job.config.sampling.slots:
        return _with_slots(job, shapes, mesh, math.ceil(asked / mesh.rows))
    usable = _USABLE_MEMORY * (hardware.memory or math.inf)
    sizes = _with_slots(job, shapes, mesh, _useful_slots(job, shapes, mesh))
    while sizes.slots > 1 and _estimate(job, sizes) > usable:
        sizes = _with_slots(job, shapes, mesh, sizes.slots - (8 if sizes.slots > 8 else 1))
    return sizes


def sampler_memory(job: Job, hardware: Hardware) -> float:
    """An estimate of the bytes on each accelerator."""
    return _estimate(job, sampler_sizes(job, hardware))


def cache_bytes_per_token(job: Job, sizes: SamplerSizes) -> int:
    heads = sum(layer.attention.kv_heads for layer in job.architecture.layers)
    return 2 * job.item_bytes * heads * sizes.head_size


def _estimate(job: Job, sizes: SamplerSizes) -> float:
    model = job.architecture
    # While a new version is staged, the chip holds two.
    weights = model.parameters * (1 if job.lora else 2)
    # XLA also lays the output projections out anew for its loop.
    for layer in model.layers:
        weights += layer.attention.heads * layer.attention.head_dim * model.hidden
    cache = sizes.cached_tokens * cache_bytes_per_token(job, sizes)
    logits = 3 * 4 * sizes.slots * model.vocab_size
    return (job.item_bytes * weights + cache) / sizes.mesh.model + logits


def _mesh(job: Job, hardware: Hardware) -> MeshShape:
    """Decoding is bound by reading weights, so they are spread until they take little of a chip."""
    asked = job.config.sampling.tensor_parallel
    possible = job.tensor_parallel_sizes(hardware, asked, "sampling.tensor_parallel")
    weight_bytes = job.item_bytes * job.architecture.parameters
    little = (hardware.memory or math.inf) / 8
    size = min((size for size in possible if weight_bytes / size <= little), default=max(possible))
    return MeshShape(1, hardware.devices // size, size)


def _useful_slots(job: Job, shapes: Shapes, mesh: MeshShape) -> int:
    config = job.config
    # Lag allows later steps to fill a wider batch.
    steps_at_once = config.replay.max_lag + 1 if shapes.gains_from_width else 1
    ranks = config.cluster.rollout_workers * mesh.rows
    groups = math.ceil(config.sampling.prompts_per_step * steps_at_once / ranks)
    return min(groups * config.sampling.group_size, shapes.most_slots)


def _with_slots(job: Job, shapes: Shapes, mesh: MeshShape, slots: int) -> SamplerSizes:
    sampling = job.config.sampling
    slot_tokens = sampling.max_new_tokens if job.max_turns == 1 else job.episode_tokens
    prompt_block = _block_for(sampling.max_prompt_tokens, shapes.prompt_blocks)
    slot_block = _block_for(slot_tokens, shapes.slot_blocks)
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
        head_size=_round_up(job.architecture.layer.attention.head_dim, shapes.head_size_unit),
        prefill_tokens=shapes.prefill_tokens,
        decode_steps=shapes.decode_steps,
    )


def _block_for(tokens: int, blocks: tuple[int, ...]) -> int:
    return min((block for block in blocks if block >= tokens), default=max(blocks))


def _round_up(value: int, unit: int) -> int:
    return math.ceil(value / unit) * unit
