"""What is known about accelerators without touching one. It imports no JAX.

That is the table of TPU generations, and the types of slice.
"""

import itertools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from slicerl.errors import InputError

GIB = 2**30
_TOPOLOGIES_2D = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_SMALL_TOPOLOGIES_3D = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
"""Each side of a larger three-dimensional slice is a multiple of 4."""
_HOST_BYTES_PER_CHIP = {"v4": 100e9, "v5litepod": 48e9, "v5p": 112e9, "v6e": 176e9, "v7x": 240e9}
_GENERATION_ALIASES = {"v5e": "v5litepod", "tpu7x": "v7x"}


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
    budget: float | None = None
    """The bytes of each device that one engine may take, if others share the devices."""

    def room(self, share: float = 1) -> float:
        """Returns an engine's budget, or with none this `share` of a device. A CPU has no limit."""
        return share * (self.memory or math.inf) if self.budget is None else self.budget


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
