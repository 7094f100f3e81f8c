"""The plain set: short, and the reference for the others, which override what they do better."""

from slicerl.kernels.interface import Kernels
from slicerl.kernels.xla.sampling import XlaSampling
from slicerl.kernels.xla.training import XlaTraining


class XlaKernels(XlaTraining, XlaSampling, Kernels):
    name = "xla"
