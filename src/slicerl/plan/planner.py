"""Makes the plan of a run, and presents it as text or JSON.

The engines' real programs are lowered for each slice. With libtpu they are compiled too, which
gives their memory. Without it, memory is estimated. JAX is imported only once a plan is made.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from slicerl.devices.backend import LIBTPU
from slicerl.devices.hardware import GIB, MeshShape, SliceType
from slicerl.errors import InputError, raise_all
from slicerl.learner.sizes import learner_memory, learner_sizes, memory_estimate
from slicerl.plan.bounds import learner_bound, sampler_bound
from slicerl.plan.fit import learner_remedies, sampler_remedies
from slicerl.plan.forecast import (
    Assumptions,
    Forecast,
    checkpoint_bytes,
    checkpoint_line,
    episodes_under_way,
    make_forecast,
    require_slices,
)
from slicerl.plan.target import has_compiler, target_mesh, without_chips
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from slicerl.plan.programs import Workload

type Announce = Callable[[str], None]
type MemoryBasis = Literal["compiler", "estimate", "resident arrays"]

_ESTIMATE_NOTE = (
    "Memory is an estimate: the programs were lowered, but not compiled (compiled: false).",
    f"To have it from the TPU compiler, run `uv pip install {LIBTPU}` and plan again.",
)
_BOUNDS_NOTE = (
    "Speeds are upper bounds, from the chips' peak rates for prompts and replies of full length.",
    "They are not measurements, and a real run is slower.",
)
_FORECAST_HINT = (
    "For the time and cost of slices that fit, add --reply-tokens N, the median reply. "
    "To compare slices, add --search v6e."
)


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """The plan of the learner, or of one rollout worker. Its fields are the keys of `--json`."""

    slice: str
    fits: bool
    gib_per_chip: float
    gib_available: float
    gib_parts: dict[str, float]
    basis: MemoryBasis
    """Where `gib_per_chip` comes from. If the resident arrays alone are too large, it counts only
    those, and nothing is compiled."""
    mesh: dict[str, int]
    sizes: dict[str, Any]
    kernels: list[str]
    tokens_per_second_bound: int
    would_fit: list[str]

    @property
    def compiled(self) -> bool:
        return self.basis == "compiler"

    @property
    def needs(self) -> str:
        """`gib_per_chip` as text, with a word for how certain it is."""
        hedge = {"compiler": "", "estimate": "about ", "resident arrays": "more than "}
        return f"{hedge[self.basis]}{self.gib_per_chip:.2f}"

    def as_json(self) -> dict[str, object]:
        cache = {name: size for name, size in self.sizes.items() if name == "cache_tokens"}
        return {**dataclasses.asdict(self), **cache, "compiled": self.compiled}


@dataclass(frozen=True)
class Plan:
    """The plan of a run. A worker whose slice is not named is None."""

    job: Job
    learner: WorkerPlan | None
    rollout: WorkerPlan | None
    forecast: Forecast | None = None
    """The run's time and cost, if they were asked for and the workers fit."""

    @property
    def workers(self) -> list[WorkerPlan]:
        return [worker for worker in (self.learner, self.rollout) if worker]

    @property
    def fillable_rollout_workers(self) -> int:
        """The most rollout workers whose slots the batch can fill, and at least one."""
        assert self.rollout
        return max(1, episodes_under_way(self.job) // self.rollout.sizes["slots"])

    @property
    def balanced_rollout_workers(self) -> int | None:
        """How many rollout workers would keep up with the learner, if all ran at their bounds.

        It is never more than the batch can fill.
        """
        if not (self.learner and self.rollout and self.learner.fits and self.rollout.fits):
            return None
        ratio = self.learner.tokens_per_second_bound / self.rollout.tokens_per_second_bound
        return min(math.ceil(ratio), self.fillable_rollout_workers)

    def as_json(self) -> dict[str, object]:
        return {
            "compiled": all(worker.compiled for worker in self.workers),
            "learner": self.learner and self.learner.as_json(),
            "rollout": self.rollout and self.rollout.as_json(),
            "balanced_rollout_workers": self.balanced_rollout_workers,
            "checkpoint_bytes": checkpoint_bytes(self.job),
            **(self.forecast.as_json() if self.forecast else {}),
        }

    def as_text(self) -> str:
        model = self.job.architecture
        active = f" ({model.active_parameters / 1e9:.3g} active)" if model.experts else ""
        heading = (
            f"{self.job.source.name}: {model.parameters / 1e9:.3g} billion parameters{active}, "
            f"sequences of up to {self.job.episode_tokens:,} tokens"
        )
        lines = [heading, checkpoint_line(self.job), ""]
        lines += [*_learner_lines(self), "", *_rollout_lines(self), ""]
        if any(worker.basis == "estimate" for worker in self.workers):
            lines += _ESTIMATE_NOTE
        lines += [*_BOUNDS_NOTE, *_balance_lines(self), ""]
        return "\n".join([*lines, self.forecast.as_text() if self.forecast else _FORECAST_HINT])

    def require_fit(self) -> None:
        """Raises `InputError`, with remedies, if a worker does not fit."""
        named = ("The learner", self.learner), ("A rollout worker", self.rollout)
        raise_all(_too_large(name, worker) for name, worker in named if worker and not worker.fits)


def make_plan(
    job: Job, announce: Announce = lambda _: None, assumed: Assumptions | None = None
) -> Plan:
    """Plans each worker whose slice is named, and with `assumed` also the run's time and cost.

    `announce` is told as each compilation begins.
    """
    cluster = job.config.cluster
    if cluster.learner_slice is None and cluster.rollout_slice is None:
        raise InputError(
            "There is nothing to plan, because no TPU slice is named.",
            "Add, for example, "
            "--cluster.learner_slice v5litepod-32 --cluster.rollout_slice v5litepod-8. "
            "Or let --search v6e choose them.",
        )
    if assumed:
        require_slices(job)
    learner = SliceType.existing(cluster.learner_slice) if cluster.learner_slice else None
    rollout = SliceType.existing(cluster.rollout_slice) if cluster.rollout_slice else None
    with without_chips():
        plan = Plan(
            job,
            _plan_learner(job, learner, announce) if learner else None,
            _plan_rollout(job, rollout, announce) if rollout else None,
        )
    if assumed and all(worker.fits for worker in plan.workers):
        return dataclasses.replace(plan, forecast=make_forecast(job, assumed))
    return plan


def _plan_learner(job: Job, kind: SliceType, announce: Announce) -> WorkerPlan:
    from slicerl.plan.programs import learner_workload

    hardware = kind.hardware(job.config.cluster.learner_slices)
    sizes = learner_sizes(job, hardware)
    length = max(sizes.lengths)
    offloaded = memory_estimate(job, hardware, sizes).on_host(length) * kind.chip.devices
    return _plan_worker(
        kind,
        learner_workload(job, sizes, target_mesh(kind, sizes.mesh, hardware.slices)),
        announce,
        estimated_bytes=learner_memory(job, hardware),
        mesh=sizes.mesh,
        sizes={
            "microbatch_rows": sizes.rows,
            "microbatch_tokens": length,
            "sequence_parallel": sizes.layout.sequence_parallel,
            "offload_activations": sizes.layout.offload_activations,
            "expert_parallel": sizes.layout.expert_parallel,
            "keep_activations": sizes.layout.keep.name.lower(),
            "offloaded_bytes_per_chip": math.ceil(offloaded),
        },
        bound=learner_bound(job, kind),
        remedies=functools.partial(learner_remedies, job),
    )


def _plan_rollout(job: Job, kind: SliceType, announce: Announce) -> WorkerPlan:
    from slicerl.plan.programs import sampler_workload

    sizes = sampler_sizes(job, kind.hardware())
    return _plan_worker(
        kind,
        sampler_workload(job, sizes, target_mesh(kind, sizes.mesh)),
        announce,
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
        remedies=functools.partial(sampler_remedies, job),
    )


def _plan_worker(
    kind: SliceType,
    workload: "Workload",
    announce: Announce,
    *,
    estimated_bytes: float,
    mesh: MeshShape,
    sizes: dict[str, Any],
    bound: float,
    remedies: Callable[[float], list[str]],
) -> WorkerPlan:
    """Adds up a worker's memory. `remedies` takes the share of a device that the worker needs."""
    chip = kind.chip
    resident = sum(workload.resident.values())
    basis: MemoryBasis
    if not has_compiler():
        basis, working = "estimate", max(0, int(estimated_bytes) - resident)
    elif resident > chip.memory:
        basis, working = "resident arrays", 0
    else:
        announce(f"Compiling for {kind.name}: {', '.join(workload.programs)}")
        basis, working = "compiler", workload.working_bytes()

    def gib_per_chip(device_bytes: int) -> float:
        return round(device_bytes * chip.devices / GIB, 3)

    parts = {**workload.resident, "working memory": working}
    needed = resident + working
    fits = needed <= chip.memory
    return WorkerPlan(
        slice=kind.name,
        fits=fits,
        gib_per_chip=gib_per_chip(needed),
        gib_available=gib_per_chip(chip.memory),
        gib_parts={name: gib_per_chip(size) for name, size in parts.items() if size},
        basis=basis,
        mesh=mesh._asdict(),
        sizes=sizes,
        kernels=workload.kernels(),
        tokens_per_second_bound=math.ceil(bound),
        would_fit=[] if fits else remedies(needed / chip.memory),
    )


def _too_large(name: str, worker: WorkerPlan) -> InputError:
    cause = (
        f"{name} does not fit {worker.slice}: it needs {worker.needs} GiB on each chip, "
        f"and has {worker.gib_available:.2f}."
    )
    if not worker.would_fit:
        remedy = "No one change is enough. Combine LoRA, shorter sequences and a larger slice."
        return InputError(cause, remedy)
    lines = ["By estimate, any one of these fits. Plan again with it.", *worker.would_fit]
    return InputError(cause, "\n    ".join(lines))


def _learner_lines(plan: Plan) -> list[str]:
    if plan.learner is None:
        return ["Learner: not planned, since cluster.learner_slice is null"]
    sizes = plan.learner.sizes
    chips_to_a_row = sizes["sequence_parallel"]
    tokens_to_a_chip = sizes["microbatch_tokens"] // chips_to_a_row
    offloaded = f"true: {sizes['offloaded_bytes_per_chip'] / GIB:.2f} GiB of host memory per chip"
    facts = {
        "microbatch": "{microbatch_rows:,} x {microbatch_tokens:,} tokens".format(**sizes),
        "sequence_parallel": f"{chips_to_a_row}: {tokens_to_a_chip:,} tokens to a chip",
        "offload_activations": offloaded if sizes["offload_activations"] else "false",
        "keep_activations": sizes["keep_activations"],
    }
    if sizes["expert_parallel"] > 1:
        facts["expert_parallel"] = str(sizes["expert_parallel"])
    slices = plan.job.config.cluster.learner_slices
    title = f"Learner ({slices} slices)" if slices > 1 else "Learner"
    return _worker_lines(title, plan.learner, facts)


def _rollout_lines(plan: Plan) -> list[str]:
    if plan.rollout is None:
        return ["Rollout workers: not planned, since cluster.rollout_slice is null"]
    sizes = plan.rollout.sizes
    facts = {
        "slots": "{slots:,}, for sequences of up to {slot_tokens:,} tokens".format(**sizes),
        "cache": "{cache_tokens:,} tokens, in pages of {page_tokens:,}".format(**sizes),
    }
    return _worker_lines("Each rollout worker", plan.rollout, facts)


def _worker_lines(title: str, worker: WorkerPlan, own_facts: dict[str, str]) -> list[str]:
    facts = {
        "mesh": " x ".join(f"{axis} {size}" for axis, size in worker.mesh.items()),
        **own_facts,
        "kernels": ", ".join(worker.kernels) or "none",
        "upper bound": f"{worker.tokens_per_second_bound:,} sampled tokens/s",
    }
    return [
        f"{title} on {worker.slice}: {'fits' if worker.fits else 'DOES NOT FIT'}",
        f"  {'memory per chip':<22}{worker.needs} of {worker.gib_available:.2f} GiB",
        *(f"    {name:<20}{gib:.2f}" for name, gib in worker.gib_parts.items()),
        *(f"  {name:<22}{fact}" for name, fact in facts.items()),
    ]


def _balance_lines(plan: Plan) -> list[str]:
    workers = plan.balanced_rollout_workers
    if workers is None:
        return []
    lines = [
        f"At the bounds, the balanced cluster.rollout_workers is {workers}. "
        f"It is {plan.job.config.cluster.rollout_workers}."
    ]
    if workers == plan.fillable_rollout_workers:
        lines.append(
            f"Only {episodes_under_way(plan.job):,} episodes can be under way at once, which fill "
            "no more workers with this many slots. To use more, raise sampling.prompts_per_step "
            "or replay.max_lag."
        )
    return lines
