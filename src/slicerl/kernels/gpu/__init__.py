"""The GPU's set: attention and the head in blocks, as on a CPU, with XLA's own products."""

from slicerl.kernels.gpu.sampling import GpuSampling
from slicerl.kernels.gpu.training import GpuTraining
from slicerl.kernels.interface import Kernels


class GpuKernels(GpuTraining, GpuSampling, Kernels):
    name = "gpu"
