"""What is published of each TPU generation."""

from typing import NamedTuple


class Generation(NamedTuple):
    """`flops` and `bandwidth` are Google's peaks for one chip, in bfloat16 FLOP/s and bytes/s."""

    topology_name: str
    flops: float
    bandwidth: float
    chip_config: str = "default"


GENERATIONS = {
    "v4": Generation("v4", 275e12, 1200e9, "megacore"),
    "v5litepod": Generation("v5e", 197e12, 819e9),
    "v5p": Generation("v5p", 459e12, 2765e9, "megacore"),
    "v6e": Generation("v6e", 918e12, 1638e9),
    "v7x": Generation("tpu7x", 2307e12, 7380e9),
}
