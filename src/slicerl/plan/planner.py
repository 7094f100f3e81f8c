"""Finds out whether a run fits its TPU slices, on a host that has no TPU.

The real programs are lowered for each slice. With libtpu they are compiled too, which gives their
memory. Without it, memory is estimated.
"""

import math
from collections.abc import Callable

from slicerl.checkpoints.origins import config_holder
from slicerl.config import settings
from slicerl.devices.hardware import GIB, SliceType
from slicerl.envs.protocol import Environment
from slicerl.envs.registry import make_env
from slicerl.errors import InputError, raise_all
from slicerl.plan.result import Basis, Plan, WorkerPlan
from slicerl.plan.target import has_compiler, without_chips
from slicerl.plan.worker import Worker, learner_worker, rollout_worker
from slicerl.preflight import settings as combinations
from slicerl.weights.source import ModelSource, read_architecture
from slicerl.worker.job import Job

type Announce = Callable[[str], None]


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
            _measure(learner_worker(job, learner), announce) if learner else None,
            _measure(rollout_worker(job, rollout), announce) if rollout else None,
        )


def job_from_config_json(given: settings.Flat, env: Environment | None = None) -> Job:
    """A job with the real one's shapes. What only the tokenizer knows is made up."""
    config = settings.build(given)
    architecture = read_architecture(config_holder(config.model, config.run_dir))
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


def _measure(worker: Worker, announce: Announce) -> WorkerPlan:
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


def _working_memory(worker: Worker, announce: Announce) -> tuple[Basis, int]:
    resident = sum(worker.workload.resident.values())
    if not has_compiler():
        return "estimate", max(0, int(worker.estimated_bytes) - resident)
    if resident > worker.kind.chip.memory:
        return "resident arrays", 0
    announce(f"Compiling for {worker.kind.name}: {', '.join(worker.workload.programs)}")
    return "compiler", worker.workload.working_bytes()
