"""Finds out whether a run fits its TPU slices, on a host that has no TPU.

The real programs are lowered for each slice. With libtpu they are compiled too, which gives their
memory. Without it, memory is estimated.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slicerl.config import settings
from slicerl.devices.hardware import GIB, MeshShape, SliceType
from slicerl.envs.protocol import Environment
from slicerl.envs.registry import make_env
from slicerl.errors import InputError, raise_all
from slicerl.learner.sizes import learner_memory, learner_sizes
from slicerl.plan.bounds import learner_bound, sampler_bound
from slicerl.plan.remedies import learner_remedies, sampler_remedies
from slicerl.plan.result import Basis, Plan, WorkerPlan
from slicerl.plan.target import has_compiler, target_mesh, without_chips
from slicerl.preflight import combinations
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from slicerl.weights.source import ModelSource, read_architecture
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from slicerl.plan.programs import Workload

type Announce = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class _Worker:
    kind: SliceType
    workload: "Workload"
    estimated_bytes: float
    mesh: MeshShape
    sizes: dict[str, int]
    bound: float
    remedies: Callable[[float], list[str]]
    """Takes the share of a device's memory that the worker needs."""


def plan(
    given: settings.Flat, env: Environment | None = None, announce: Announce = lambda _: None
) -> Plan:
    """`announce` hears of each compilation as it begins, since one can take minutes."""
    job = job_from_config_json(given, env)
    cluster = job.config.cluster
    if cluster.learner_slice is None and cluster.rollout_slice is None:
        raise InputError(
            "There is nothing to plan, because no TPU slice is named.",
            "Add, for example, "
            "--cluster.learner_slice v5litepod-32 --cluster.rollout_slice v5litepod-8.",
        )
    learner = SliceType.existing(cluster.learner_slice) if cluster.learner_slice else None
    rollout = SliceType.existing(cluster.rollout_slice) if cluster.rollout_slice else None
    with without_chips():
        return Plan(
            job,
            _measure(_learner(job, learner), announce) if learner else None,
            _measure(_rollout(job, rollout), announce) if rollout else None,
        )


def job_from_config_json(given: settings.Flat, env: Environment | None = None) -> Job:
    """A job with the real one's shapes. What only the tokenizer knows is made up."""
    config = settings.build(given)
    architecture = read_architecture(config.model)
    if env is None and config.env.type != "dataset":
        env = make_env(config.env)
    job = Job(
        config,
        ModelSource(config.model.name, None, {}, architecture, fingerprint="", weights=()),
        template=None,
        stop_ids=(0,),
        real_tokens=architecture.vocab_size,
        max_turns=config.sampling.max_turns or getattr(env, "max_turns", 1),
    )
    raise_all([*combinations.check_settings(config), *combinations.check_job(job)])
    return job


def _learner(job: Job, kind: SliceType) -> _Worker:
    from slicerl.plan.programs import learner_workload

    hardware = kind.hardware(job.config.cluster.learner_slices)
    sizes = learner_sizes(job, hardware)
    return _Worker(
        kind=kind,
        workload=learner_workload(job, sizes, target_mesh(kind, sizes.mesh, hardware.slices)),
        estimated_bytes=learner_memory(job, hardware),
        mesh=sizes.mesh,
        sizes={"microbatch_rows": sizes.mesh.rows, "microbatch_tokens": max(sizes.lengths)},
        bound=learner_bound(job, kind),
        remedies=functools.partial(learner_remedies, job, sizes, kind),
    )


def _rollout(job: Job, kind: SliceType) -> _Worker:
    from slicerl.plan.programs import sampler_workload

    sizes = sampler_sizes(job, kind.hardware())
    return _Worker(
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


def _measure(worker: _Worker, announce: Announce) -> WorkerPlan:
    chip = worker.kind.chip

    def gib(device_bytes: int) -> float:
        return round(device_bytes * chip.devices / GIB, 3)

    basis, working = _working_memory(worker, announce)
    parts = {**worker.workload.resident, "working memory": working}
    needed = sum(parts.values())
    fits = needed <= chip.memory
    return WorkerPlan(
        slice=worker.kind.name,
        fits=fits,
        gib_per_chip=gib(needed),
        gib_available=gib(chip.memory),
        gib_parts={name: gib(size) for name, size in parts.items() if size},
        basis=basis,
        mesh=worker.mesh._asdict(),
        sizes=worker.sizes,
        kernels=worker.workload.kernels(),
        tokens_per_second_bound=math.ceil(worker.bound),
        would_fit=[] if fits else worker.remedies(needed / chip.memory),
    )


def _working_memory(worker: _Worker, announce: Announce) -> tuple[Basis, int]:
    resident = sum(worker.workload.resident.values())
    if not has_compiler():
        return "estimate", max(0, int(worker.estimated_bytes) - resident)
    if resident > worker.kind.chip.memory:
        return "resident arrays", 0
    announce(f"Compiling for {worker.kind.name}: {', '.join(worker.workload.programs)}")
    return "compiler", worker.workload.working_bytes()
