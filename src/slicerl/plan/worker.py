"""What the planner needs to know of the learner, or of a rollout worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slicerl.devices.hardware import MeshShape, SliceType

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
