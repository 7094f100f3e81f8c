"""What `slicerl plan` finds."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from slicerl.devices.backend import LIBTPU
from slicerl.errors import InputError, raise_all
from slicerl.plan.learner import learner_facts
from slicerl.plan.rollout import rollout_facts
from slicerl.worker.job import Job

type Basis = Literal["compiler", "estimate", "resident arrays"]


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    """The learner, or one rollout worker."""

    slice: str
    fits: bool
    gib_per_chip: float
    gib_available: float
    gib_parts: dict[str, float]
    basis: Basis
    """Of `gib_per_chip`. If the resident arrays alone are too large, nothing is compiled."""
    mesh: dict[str, int]
    sizes: dict[str, int]
    kernels: list[str]
    tokens_per_second_bound: int
    would_fit: list[str]

    @property
    def compiled(self) -> bool:
        return self.basis == "compiler"

    @property
    def needs(self) -> str:
        hedge = {"compiler": "", "estimate": "about ", "resident arrays": "more than "}
        return f"{hedge[self.basis]}{self.gib_per_chip:.2f}"

    def as_json(self) -> dict[str, object]:
        pool = {name: size for name, size in self.sizes.items() if name == "cache_tokens"}
        return {**dataclasses.asdict(self), **pool, "compiled": self.compiled}


@dataclass(frozen=True)
class Plan:
    """A worker whose slice is not named has no plan."""

    job: Job
    learner: WorkerPlan | None
    rollout: WorkerPlan | None

    @property
    def workers(self) -> list[WorkerPlan]:
        return [worker for worker in (self.learner, self.rollout) if worker]

    @property
    def balanced_rollout_workers(self) -> int | None:
        """How many would keep up with the learner, if both ran at their bounds."""
        if not (self.learner and self.rollout and self.learner.fits and self.rollout.fits):
            return None
        ratio = self.learner.tokens_per_second_bound / self.rollout.tokens_per_second_bound
        return math.ceil(ratio)

    def as_json(self) -> dict[str, object]:
        return {
            "compiled": all(worker.compiled for worker in self.workers),
            "learner": self.learner and self.learner.as_json(),
            "rollout": self.rollout and self.rollout.as_json(),
            "balanced_rollout_workers": self.balanced_rollout_workers,
        }

    def require_fit(self) -> None:
        errors = []
        for name, worker in ("The learner", self.learner), ("A rollout worker", self.rollout):
            if worker and not worker.fits:
                errors.append(_too_large(name, worker))
        raise_all(errors)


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


# Part: A plan, for people to read.

_ESTIMATED = (
    "Memory is an estimate: the programs were lowered, but not compiled (compiled: false).",
    f"To have it from the TPU compiler, run `uv pip install {LIBTPU}` and plan again.",
)
_BOUNDED = (
    "Speeds are upper bounds, from the chips' peak rates for prompts and replies of full length.",
    "They are not measurements, and a real run is slower.",
)


def as_text(plan: Plan) -> str:
    job = plan.job
    model = job.architecture
    active = f" ({model.active_parameters / 1e9:.3g} active)" if model.experts else ""
    heading = (
        f"{job.source.name}: {model.parameters / 1e9:.3g} billion parameters{active}, "
        f"sequences of up to {job.episode_tokens:,} tokens"
    )
    lines = [heading, "", *_learner(plan), "", *_rollout(plan), ""]
    if any(worker.basis == "estimate" for worker in plan.workers):
        lines += _ESTIMATED
    return "\n".join([*lines, *_BOUNDED, *_balance(plan)])


def _learner(plan: Plan) -> list[str]:
    if plan.learner is None:
        return ["Learner: not planned, since cluster.learner_slice is null"]
    slices = plan.job.config.cluster.learner_slices
    title = f"Learner ({slices} slices)" if slices > 1 else "Learner"
    return _worker(title, plan.learner, learner_facts(plan.learner.sizes))


def _rollout(plan: Plan) -> list[str]:
    if plan.rollout is None:
        return ["Rollout workers: not planned, since cluster.rollout_slice is null"]
    return _worker("Each rollout worker", plan.rollout, rollout_facts(plan.rollout.sizes))


def _worker(title: str, worker: WorkerPlan, sizes: dict[str, str]) -> list[str]:
    facts = {
        "mesh": " x ".join(f"{axis} {size}" for axis, size in worker.mesh.items()),
        **sizes,
        "kernels": ", ".join(worker.kernels) or "none",
        "upper bound": f"{worker.tokens_per_second_bound:,} sampled tokens/s",
    }
    return [
        f"{title} on {worker.slice}: {'fits' if worker.fits else 'DOES NOT FIT'}",
        f"  {'memory per chip':<22}{worker.needs} of {worker.gib_available:.2f} GiB",
        *(f"    {name:<20}{gib:.2f}" for name, gib in worker.gib_parts.items()),
        *(f"  {name:<22}{fact}" for name, fact in facts.items()),
    ]


def _balance(plan: Plan) -> list[str]:
    workers = plan.balanced_rollout_workers
    if workers is None or plan.rollout is None:
        return []
    config = plan.job.config
    lines = [
        f"At the bounds, the balanced cluster.rollout_workers is {workers}. "
        f"It is {config.cluster.rollout_workers}."
    ]
    slots = workers * plan.rollout.sizes["slots"]
    in_a_step = config.sampling.prompts_per_step * config.sampling.group_size
    in_flight = (config.replay.max_lag + 1) * in_a_step
    if in_flight < slots:
        lines.append(
            f"So many have {slots:,} slots, but only {in_flight:,} sequences can be under way at "
            "once. To fill them, raise sampling.prompts_per_step or replay.max_lag."
        )
    return lines
