"""The machines that Google builds each type of slice from, under the names of its APIs."""

from dataclasses import dataclass
from typing import NamedTuple

from slicerl.devices.hardware import SliceType

CHIPS_PER_HOST = 4
"""Every slice with several hosts has this many chips on each."""


class Machine(NamedTuple):
    """A machine type of GKE. The TPU API's hosts have the same sizes."""

    name: str
    cpus: int
    memory_gib: int


@dataclass(frozen=True)
class Offer:
    """How Google offers one generation."""

    runtime: str | None
    """The TPU API's software version. None if only GKE offers the generation."""
    accelerator: str
    """GKE's label for it."""
    zone: str
    """One of the zones that have it."""
    machines: dict[int, Machine]
    """By their number of chips."""
    needs_policy: bool = False
    """Whether a node pool of several hosts needs a workload policy."""


OFFERS = {
    "v4": Offer(
        "tpu-ubuntu2204-base",
        "tpu-v4-podslice",
        "us-central2-b",
        {4: Machine("ct4p-hightpu-4t", 240, 407)},
    ),
    "v5litepod": Offer(
        "v2-alpha-tpuv5-lite",
        "tpu-v5-lite-podslice",
        "us-central1-a",
        {
            1: Machine("ct5lp-hightpu-1t", 24, 48),
            4: Machine("ct5lp-hightpu-4t", 112, 192),
            8: Machine("ct5lp-hightpu-8t", 224, 384),
        },
    ),
    "v5p": Offer(
        "v2-alpha-tpuv5",
        "tpu-v5p-slice",
        "us-east5-a",
        {4: Machine("ct5p-hightpu-4t", 208, 448)},
    ),
    "v6e": Offer(
        "v2-alpha-tpuv6e",
        "tpu-v6e-slice",
        "us-east5-b",
        {
            1: Machine("ct6e-standard-1t", 44, 176),
            4: Machine("ct6e-standard-4t", 180, 720),
            8: Machine("ct6e-standard-8t", 180, 1440),  # It runs one thread on each core.
        },
    ),
    "v7x": Offer(
        None,
        "tpu7x",
        "us-central1-c",
        {4: Machine("tpu7x-standard-4t", 224, 960)},
        needs_policy=True,
    ),
}


@dataclass(frozen=True)
class SliceGroup:
    """A cluster's slices of one type, of which there may be up to `most`."""

    kind: SliceType
    most: int

    @property
    def offer(self) -> Offer:
        return OFFERS[self.kind.chip.generation]

    @property
    def chips_per_host(self) -> int:
        return self.kind.chips if self.kind.may_be_one_host else CHIPS_PER_HOST

    @property
    def hosts(self) -> int:
        return self.kind.chips // self.chips_per_host

    @property
    def machine(self) -> Machine:
        return self.offer.machines[self.chips_per_host]

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.kind.chip.topologies()[self.kind.chips]))

    @property
    def policy(self) -> str | None:
        """The name of the workload policy that places its hosts on GKE, if it needs one."""
        return f"slicerl-{self.kind.name}" if self.offer.needs_policy and self.hosts > 1 else None
