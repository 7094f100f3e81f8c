"""The array shapes that suit each set of kernels."""

from dataclasses import dataclass

from slicerl.kernels.shapes import cpu_training, sampling, training
from slicerl.kernels.shapes.lanes import LANES

__all__ = ["LANES", "SHAPES", "Shapes", "set_name"]


@dataclass(frozen=True, kw_only=True)
class Shapes(training.TrainingShapes, sampling.SamplingShapes):
    """Of a whole set."""


SHAPES = {
    "xla": Shapes(**vars(training.XLA), **vars(sampling.XLA)),
    "cpu": Shapes(**vars(cpu_training.CPU), **vars(sampling.CPU)),
    "tpu": Shapes(**vars(training.TPU), **vars(sampling.TPU)),
    "gpu": Shapes(**vars(training.GPU), **vars(sampling.GPU)),
}


def set_name(setting: str, platform: str) -> str:
    """Which set `model.kernels` means on a platform. Each platform has a set of its own name."""
    return platform if setting == "auto" else setting
