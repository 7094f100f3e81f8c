"""The array shapes that suit each set of kernels."""

from dataclasses import dataclass

from slicerl.kernels.shapes import cpu_training, sampling, training
from slicerl.kernels.shapes.lanes import LANES

__all__ = ["LANES", "SHAPES", "Shapes", "set_name"]


@dataclass(frozen=True, kw_only=True)
class Shapes(training.TrainingShapes, sampling.SamplingShapes):
    """Of a whole set."""


SHAPES = {
    "xla": Shapes(**vars(training.XLA_TRAINING), **vars(sampling.XLA_SAMPLING)),
    "cpu": Shapes(**vars(cpu_training.CPU_TRAINING), **vars(sampling.CPU_SAMPLING)),
    "tpu": Shapes(**vars(training.TPU_TRAINING), **vars(sampling.TPU_SAMPLING)),
    "gpu": Shapes(**vars(training.GPU_TRAINING), **vars(sampling.GPU_SAMPLING)),
}


def set_name(setting: str, platform: str) -> str:
    """Which set `model.kernels` means on a platform. Each platform has a set of its own name."""
    return platform if setting == "auto" else setting
