"""What a set of kernels provides. Nothing outside this package asks what it runs on."""

from slicerl.kernels.interface.common import Dense, Keys, Queries, ToLogits
from slicerl.kernels.interface.sampling import SamplingKernels
from slicerl.kernels.interface.training import (
    Attend,
    LayerStep,
    Targets,
    TokenScores,
    TrainingKernels,
)

__all__ = [
    "Attend",
    "Dense",
    "Kernels",
    "Keys",
    "LayerStep",
    "Queries",
    "SamplingKernels",
    "Targets",
    "ToLogits",
    "TokenScores",
    "TrainingKernels",
]


class Kernels(TrainingKernels, SamplingKernels):
    """A whole set. Each set's package has a module for either half."""
