"""The GPU's set. On any other platform its Pallas kernels run in the interpreter."""

from slicerl.kernels.gpu.sampling import GpuSampling
from slicerl.kernels.gpu.training import GpuTraining
from slicerl.kernels.interface import Kernels


class GpuKernels(GpuTraining, GpuSampling, Kernels):
    name = "gpu"
