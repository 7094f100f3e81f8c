"""What `slicerl plan` finds."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from slicerl.errors import InputError, raise_all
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
