"""The TPU's set. On any other platform its Pallas kernels run in the interpreter."""

from slicerl.kernels.interface import Kernels
from slicerl.kernels.tpu.sampling import TpuSampling
from slicerl.kernels.tpu.training import TpuTraining


class TpuKernels(TpuTraining, TpuSampling, Kernels):
    name = "tpu"
