"""What the planner needs to know of the learner, or of a rollout worker.

JAX is imported only to lower their programs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slicerl.devices.hardware import MeshShape, SliceType
from slicerl.learner.sizes import estimate_of, learner_memory, learner_sizes
from slicerl.plan.learner import learner_bound, learner_remedies
from slicerl.plan.rollout import sampler_bound, sampler_remedies
from slicerl.plan.target import target_mesh
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from slicerl.plan.programs import Workload


@dataclass(frozen=True, kw_only=True)
class Worker:
    kind: SliceType
    workload: "Workload"
    estimated_bytes: float
    mesh: MeshShape
    sizes: dict[str, int]
    bound: float
    remedies: Callable[[float], list[str]]
    """Takes the share of a device's memory that the worker needs."""


def learner_worker(job: Job, kind: SliceType) -> Worker:
    from slicerl.plan.programs import learner_workload

    hardware = kind.hardware(job.config.cluster.learner_slices)
    sizes = learner_sizes(job, hardware)
    length = max(sizes.lengths)
    offloaded = estimate_of(job, hardware, sizes).on_host(length) * kind.chip.devices
    return Worker(
        kind=kind,
        workload=learner_workload(job, sizes, target_mesh(kind, sizes.mesh, hardware.slices)),
        estimated_bytes=learner_memory(job, hardware),
        mesh=sizes.mesh,
        sizes={
            "microbatch_rows": sizes.rows,
            "microbatch_tokens": length,
            **dataclasses.asdict(sizes.layout),
            "offloaded_bytes_per_chip": math.ceil(offloaded),
        },
        bound=learner_bound(job, kind),
        remedies=functools.partial(learner_remedies, job, sizes, kind),
    )


def rollout_worker(job: Job, kind: SliceType) -> Worker:
    from slicerl.plan.programs import sampler_workload

    sizes = sampler_sizes(job, kind.hardware())
    return Worker(
        kind=kind,
        workload=sampler_workload(job, sizes, target_mesh(kind, sizes.mesh)),
        estimated_bytes=sampler_memory(job, kind.hardware()),
        mesh=sizes.mesh,
        sizes={
            "slots": sizes.dp_ranks * sizes.slots,
            "cache_tokens": sizes.dp_ranks * sizes.pool_tokens,
            "page_tokens": sizes.page_tokens,
            "slot_tokens": sizes.sequence_tokens,
            "prompts": sizes.dp_ranks * sizes.slots,
            "prompt_tokens": sizes.prompt_tokens,
        },
        bound=sampler_bound(job, sizes, kind),
        remedies=functools.partial(sampler_remedies, job, sizes, kind),
    )
