"""What is known about accelerators without touching one. It imports no JAX.

That is the table of TPU generations, the types of slice, and how the processes of a local run
divide one host's chips.
"""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slicerl.devices.backend import local_gpus, local_platform, local_tpu_chips
from slicerl.errors import InputError

GIB = 2**30
_TOPOLOGIES_2D = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_SMALL_TOPOLOGIES_3D = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
"""Each side of a larger three-dimensional slice is a multiple of 4."""
_HOST_BYTES_PER_CHIP = {"v4": 100e9, "v5litepod": 48e9, "v5p": 112e9, "v6e": 176e9, "v7x": 240e9}
_GENERATION_ALIASES = {"v5e": "v5litepod", "tpu7x": "v7x"}

_CHIP_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
"""libtpu's bounds for a process that has so many of a host's chips."""
_FIRST_TPU_PORT = 8476
_SHARED_GPU_MEMORY = 0.85
"""The part of a shared GPU's memory that is divided. The rest is for the CUDA contexts."""
_LEARNER_GPU_MEMORY = 0.6
"""The part of a GPU's memory that the learner gets if the rollout workers are on it too."""


class MeshShape(NamedTuple):
    """The sizes of the mesh's axes.

    A batch is divided over `replica` and `data`, and a layer over `model`. The learner also shards
    its weights over `data`.
    """

    replica: int
    data: int
    model: int

    @property
    def rows(self) -> int:
        """The number of parts into which a batch is divided."""
        return self.replica * self.data


@dataclass(frozen=True)
class Hardware:
    """The devices of one worker. `memory` is the usable bytes of each, or None on a CPU."""

    platform: str
    devices: int
    memory: int | None = None
    slices: int = 1
    reserved: float = 0
    """The bytes of each device that belong to other engines."""

    def room(self, share: float = 1) -> float:
        """Returns the bytes that an engine may take, if all engines are to stay within `share`.

        It is infinite on a CPU, and negative if the others take more than that already.
        """
        return share * (self.memory or math.inf) - self.reserved


@dataclass(frozen=True)
class Chip:
    """A TPU generation."""

    generation: str
    kinds: tuple[str, ...]
    """JAX's names for it."""
    memory: int
    """The usable bytes of one JAX device."""
    devices: int
    """How many JAX devices one chip is."""
    cores_in_name: int
    """What one chip counts for in a slice's type: a v5p-16 has 8 chips, and a v6e-16 has 16."""
    most_chips: int

    def topologies(self) -> dict[int, tuple[int, ...]]:
        """Returns the shape of a slice for each number of chips that exists, from the smallest.

        Where one number has several shapes, it is the one nearest to a cube.
        """
        shapes: list[tuple[int, ...]] = list(_TOPOLOGIES_2D)
        if self.cores_in_name > 1:
            cubes = itertools.combinations_with_replacement(range(4, 97, 4), 3)
            shapes = [*_SMALL_TOPOLOGIES_3D, *cubes]
        shapes.sort(key=lambda shape: (math.prod(shape), -sum(shape)))
        return {math.prod(shape): shape for shape in shapes if math.prod(shape) <= self.most_chips}


CHIPS = (
    # Generation, JAX's names for it, memory, devices, cores in a type's name, most chips.
    Chip("v4", ("TPU v4",), int(30.75 * GIB), 1, 2, 4096),
    Chip("v5litepod", ("TPU v5 lite", "TPU v5e"), int(15.75 * GIB), 1, 1, 256),
    Chip("v5p", ("TPU v5", "TPU v5p"), int(95.0 * GIB), 1, 2, 6144),
    Chip("v6e", ("TPU v6 lite", "TPU v6e"), int(31.25 * GIB), 1, 1, 256),
    Chip("v7x", ("TPU7x",), int(94.75 * GIB), 2, 2, 9216),
)


def host_memory(hardware: Hardware) -> float | None:
    """Returns the bytes of host memory for each device, or None if it is not a TPU."""
    for chip in CHIPS:
        if hardware.platform == "tpu" and hardware.memory == chip.memory:
            return _HOST_BYTES_PER_CHIP[chip.generation] / chip.devices
    return None


def chip_of_kind(device_kind: str) -> Chip:
    """Returns the TPU generation that JAX calls `device_kind`."""
    for chip in CHIPS:
        if device_kind in chip.kinds:
            return chip
    raise InputError(
        f"This host's accelerator, {device_kind}, is not supported.", "Use a TPU v4 or newer."
    )


@dataclass(frozen=True)
class SliceType:
    """A type of TPU slice, such as v5litepod-32."""

    chip: Chip
    chips: int

    @staticmethod
    def parse(name: str) -> "SliceType":
        if match := re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower()):
            generation = _GENERATION_ALIASES.get(match[1], match[1])
            cores = int(match[2])
            for chip in CHIPS:
                if chip.generation == generation and cores % chip.cores_in_name == 0:
                    return SliceType(chip, cores // chip.cores_in_name)
        raise InputError(
            f"{name!r} is not a TPU type.",
            "Use one such as v4-8, v5litepod-32, v5p-16, v6e-8 or v7x-8.",
        )

    @staticmethod
    def existing(name: str, setting: str = "The slice") -> "SliceType":
        """Like `parse`, but also refuses a size that the generation does not come in."""
        kind = SliceType.parse(name)
        sizes = kind.chip.topologies()
        if kind.chips in sizes:
            return kind
        smaller = [SliceType(kind.chip, chips) for chips in sizes if chips < kind.chips]
        nearest = " or ".join(other.name for other in smaller[-1:] + kind.larger()[:1])
        raise InputError(
            f"{setting} is {name}, but there is no slice of that size.", f"Use {nearest}."
        )

    @property
    def name(self) -> str:
        """The name that Ray uses in labels and resources."""
        return f"{self.chip.generation}-{self.chips * self.chip.cores_in_name}"

    @property
    def may_be_one_host(self) -> bool:
        return self.chips <= (8 if self.chip.cores_in_name == 1 else 4)

    def larger(self) -> list["SliceType"]:
        """Returns the larger types of the same generation, from the smallest."""
        return [
            SliceType(self.chip, chips) for chips in self.chip.topologies() if chips > self.chips
        ]

    def hardware(self, slices: int = 1) -> Hardware:
        return Hardware("tpu", self.chips * self.chip.devices * slices, self.chip.memory, slices)


def local_shares(platform_setting: str, rollout_workers: int) -> list[dict[str, str]]:
    """Divides this host's accelerators between the learner and the rollout workers.

    Returns the environment variables that confine each process to its share, the learner's first.
    """
    platform = local_platform(platform_setting)
    if "tpu" in platform:
        return divide_tpu_chips(_visible("TPU_VISIBLE_CHIPS", local_tpu_chips()), rollout_workers)
    if "cuda" in platform and local_gpus():
        return divide_gpus(_visible("CUDA_VISIBLE_DEVICES", local_gpus()), rollout_workers)
    return [{} for _ in range(1 + rollout_workers)]


def _visible(variable: str, count: int) -> list[str]:
    """Returns the ids of the devices that `variable` allows, or of all if it is not set."""
    named = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    return named[:count] or [str(number) for number in range(count)]


def divide_tpu_chips(chips: Sequence[str], rollout_workers: int) -> list[dict[str, str]]:
    """Returns each process's environment variables. No two processes can share a TPU chip."""
    if len(chips) <= rollout_workers:
        raise InputError(
            f"This host has {len(chips)} TPU chip{'s' * (len(chips) != 1)}, but the learner and "
            f"each of cluster.rollout_workers ({rollout_workers}) need one of their own.",
            "Use fewer workers, or set cluster.mode to debug, where they share the chips in one "
            "process.",
        )
    return [
        {
            "TPU_VISIBLE_CHIPS": ",".join(share),
            # libtpu knows the bounds under two names, and a TPU VM or GKE may have set either.
            "TPU_CHIPS_PER_HOST_BOUNDS": _CHIP_GRIDS[len(share)],
            "TPU_CHIPS_PER_PROCESS_BOUNDS": _CHIP_GRIDS[len(share)],
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_PROCESS_BOUNDS": "1,1,1",
            "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
            "TPU_PROCESS_PORT": str(port),
            "CLOUD_TPU_TASK_ID": "0",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
        for port, share in enumerate(_shares(chips, rollout_workers), _FIRST_TPU_PORT)
    ]


def divide_gpus(gpus: Sequence[str], rollout_workers: int) -> list[dict[str, str]]:
    """Returns each process's environment variables. With too few GPUs, some share one."""
    if len(gpus) > rollout_workers:
        return [
            {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in _shares(gpus, rollout_workers)
        ]
    if len(gpus) == 1:
        for_worker = (_SHARED_GPU_MEMORY - _LEARNER_GPU_MEMORY) / rollout_workers
        workers = [_gpu_fraction(gpus[0], for_worker) for _ in range(rollout_workers)]
        return [_gpu_fraction(gpus[0], _LEARNER_GPU_MEMORY), *workers]
    assigned = list(itertools.islice(itertools.cycle(gpus[1:]), rollout_workers))
    workers = [_gpu_fraction(gpu, _SHARED_GPU_MEMORY / assigned.count(gpu)) for gpu in assigned]
    return [_gpu_fraction(gpus[0], _SHARED_GPU_MEMORY), *workers]


def _gpu_fraction(gpu: str, memory: float) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": gpu, "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{memory:.3f}"}


def _shares(devices: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Gives the learner up to half of the devices, and each rollout worker an equal share.

    The sizes are powers of two, largest first, so that each share is a block of the chips' grid.
    """
    learner = _power_of_two_within(min(len(devices) // 2, len(devices) - workers))
    each = min(learner, _power_of_two_within((len(devices) - learner) // workers))
    shares = [devices[:learner]]
    for start in range(learner, learner + workers * each, each):
        shares.append(devices[start : start + each])
    return shares


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
