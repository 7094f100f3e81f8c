"""Finds out whether a run fits its TPU slices, by compiling its programs for them on a host that has no TPU."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from slicerl.config import settings
from slicerl.devices.hardware import GIB, MeshShape, SliceType
from slicerl.envs.protocol import Environment
from slicerl.envs.registry import make_env
from slicerl.errors import InputError, raise_all
from slicerl.learner.sizes import learner_sizes
from slicerl.plan.bounds import learner_bound, sampler_bound
from slicerl.plan.remedies import learner_remedies, sampler_remedies
from slicerl.plan.target import absent_devices, tpu_compiler
from slicerl.preflight import combinations
from slicerl.sampler.sizes import sampler_sizes
from slicerl.weights.source import ModelSource, read_architecture
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from slicerl.plan.programs import Workload

type Announce = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """The learner, or one rollout worker."""

    slice: str
    fits: bool
    gib_per_chip: float
    gib_available: float
    gib_parts: dict[str, float]
    compiled: bool
    """False if the resident arrays alone are too large. `gib_per_chip` then counts only those."""
    mesh: dict[str, int]
    sizes: dict[str, int]
    kernels: list[str]
    tokens_per_second_bound: int
    would_fit: list[str]


@dataclass(frozen=True)
class Plan:
    """A worker whose slice is not named has no plan."""

    job: Job
    learner: WorkerPlan | None
    rollout: WorkerPlan | None

    @property
    def balanced_rollout_workers(self) -> int | None:
        """How many would keep up with the learner, if both ran at their bounds."""
        if not (self.learner and self.rollout and self.learner.fits and self.rollout.fits):
            return None
        return math.ceil(
            self.learner.tokens_per_second_bound / self.rollout.tokens_per_second_bound
        )

    def as_json(self) -> dict[str, Any]:
        workers = {"learner": self.learner, "rollout": self.rollout}
        plain = {
            name: dataclasses.asdict(worker) if worker else None for name, worker in workers.items()
        }
        return {**plain, "balanced_rollout_workers": self.balanced_rollout_workers}

    def require_fit(self) -> None:
        workers = {"The learner": self.learner, "A rollout worker": self.rollout}
        raise_all(
            _too_large(name, worker)
            for name, worker in workers.items()
            if worker and not worker.fits
        )


def plan(
    given: settings.Flat, env: Environment | None = None, announce: Announce = lambda _: None
) -> Plan:
    """`announce` hears of each compilation as it begins, since one can take minutes."""
    job = job_from_config_json(given, env)
    cluster = job.config.cluster
    if cluster.learner_slice is None and cluster.rollout_slice is None:
        raise InputError(
            "There is nothing to plan, because no TPU slice is named.",
            "Add, for example, --cluster.learner_slice v5litepod-32 --cluster.rollout_slice v5litepod-8.",
        )
    names = cluster.learner_slice, cluster.rollout_slice
    learner, rollout = (SliceType.existing(name) if name else None for name in names)
    with tpu_compiler():
        return Plan(
            job,
            _plan_learner(job, learner, announce) if learner else None,
            _plan_rollout(job, rollout, announce) if rollout else None,
        )


def job_from_config_json(given: settings.Flat, env: Environment | None = None) -> Job:
    """A job with the shapes of the real one. What only the tokenizer knows changes no shape, and is made up."""
    config = settings.build(given)
    architecture = read_architecture(config.model)
    if env is None and config.env.type != "dataset":
        env = make_env(config.env)
    turns = config.sampling.max_turns or getattr(env, "max_turns", 1)
    source = ModelSource(config.model.name, None, {}, architecture, fingerprint="", weights=())
    job = Job(
        config,
        source,
        template=None,
        stop_ids=(0,),
        real_tokens=architecture.vocab_size,
        max_turns=turns,
    )
    raise_all([*combinations.check_settings(config), *combinations.check_job(job)])
    return job


def _plan_learner(job: Job, kind: SliceType, announce: Announce) -> WorkerPlan:
    from slicerl.devices.mesh import build_mesh, describe
    from slicerl.plan.programs import learner_workload

    slices = job.config.cluster.learner_slices
    devices = absent_devices(kind, slices)
    sizes = learner_sizes(job, describe(devices, slices))
    return _measure(
        learner_workload(job, sizes, build_mesh(devices, sizes.mesh)),
        kind,
        sizes.mesh,
        {"microbatch_rows": sizes.mesh.rows, "microbatch_tokens": max(sizes.lengths)},
        learner_bound(job, kind),
        lambda share: learner_remedies(job, sizes, kind, share),
        announce,
    )


def _plan_rollout(job: Job, kind: SliceType, announce: Announce) -> WorkerPlan:
    from slicerl.devices.mesh import build_mesh, describe
    from slicerl.plan.programs import sampler_workload

    devices = absent_devices(kind)
    sizes = sampler_sizes(job, describe(devices))
    shapes = {
        "slots": sizes.banks * sizes.slots,
        "slot_tokens": sizes.slot_tokens,
        "prompts": sizes.banks * sizes.prompts,
        "prompt_tokens": sizes.prompt_tokens,
    }
    return _measure(
        sampler_workload(job, sizes, build_mesh(devices, sizes.mesh)),
        kind,
        sizes.mesh,
        shapes,
        sampler_bound(job, sizes, kind),
        lambda share: sampler_remedies(job, sizes, kind, share),
        announce,
    )


def _measure(
    workload: "Workload",
    kind: SliceType,
    mesh: MeshShape,
    sizes: dict[str, int],
    bound: float,
    remedies: Callable[[float], list[str]],
    announce: Announce,
) -> WorkerPlan:
    def gib(device_bytes: int) -> float:
        return round(device_bytes * kind.chip.devices / GIB, 3)

    parts = {name: size for name, size in workload.resident.items() if size}
    if compiled := sum(parts.values()) <= kind.chip.memory:
        announce(f"Compiling for {kind.name}: {', '.join(workload.programs)}")
        parts["working memory"] = workload.working_bytes()
    needed = sum(parts.values())
    fits = needed <= kind.chip.memory
    return WorkerPlan(
        slice=kind.name,
        fits=fits,
        gib_per_chip=gib(needed),
        gib_available=gib(kind.chip.memory),
        gib_parts={name: gib(size) for name, size in parts.items()},
        compiled=compiled,
        mesh=mesh._asdict(),
        sizes=sizes,
        kernels=workload.kernels(),
        tokens_per_second_bound=math.ceil(bound),
        would_fit=[] if fits else remedies(needed / kind.chip.memory),
    )


def _too_large(name: str, worker: WorkerPlan) -> InputError:
    needs = f"{'' if worker.compiled else 'more than '}{worker.gib_per_chip:.2f} GiB"
    cause = f"{name} does not fit {worker.slice}: it needs {needs} on each chip, and has {worker.gib_available:.2f}."
    if not worker.would_fit:
        return InputError(
            cause, "No one change is enough. Combine LoRA, shorter sequences and a larger slice."
        )
    return InputError(
        cause,
        "\n    ".join(
            ["By estimate, any one of these fits. Plan again with it.", *worker.would_fit]
        ),
    )
