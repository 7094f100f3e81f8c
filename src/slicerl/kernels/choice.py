"""Chooses the set of kernels that a worker runs."""

import logging

from slicerl.devices.mesh import AnyMesh
from slicerl.kernels.cpu import CpuKernels
from slicerl.kernels.gpu import GpuKernels
from slicerl.kernels.interface import Kernels
from slicerl.kernels.shapes import set_name
from slicerl.kernels.tpu import TpuKernels
from slicerl.kernels.xla import XlaKernels

SETS: dict[str, type[Kernels]] = {
    "xla": XlaKernels,
    "cpu": CpuKernels,
    "tpu": TpuKernels,
    "gpu": GpuKernels,
}

log = logging.getLogger(__name__)


def choose(setting: str, mesh: AnyMesh, platform: str) -> Kernels:
    """Returns the kernels that the setting `model.kernels` names, for one mesh.

    `platform` is the mesh's, not the default back end's, so a CPU host can compile for a TPU.
    """
    name = set_name(setting, platform)
    if name not in ("xla", platform):
        log.warning("The %s kernels are slow on this %s.", name, platform.upper())
    return SETS[name](mesh, platform)
