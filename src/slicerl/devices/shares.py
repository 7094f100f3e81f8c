"""How the workers of a run with no slices use this host's accelerators. It imports no JAX.

Either each has a process with devices of its own, or one process holds all engines on all devices.
"""

from collections.abc import Sequence

from slicerl.config import Config
from slicerl.devices.backend import (
    gpu_memory,
    gpu_variables,
    local_accelerators,
    local_platform,
    local_tpu_generation,
)
from slicerl.devices.hardware import CHIPS, Hardware

_CHIP_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
"""libtpu's bounds for a process that has so many of a host's chips."""
_FIRST_TPU_PORT = 8476


def is_colocated(config: Config, rollout_workers: int, *, trains: bool = True) -> bool:
    """Returns whether the engines share all of this host's devices, in one process.

    They do if there are too few to go round, or if each share would idle while another works.
    """
    cluster = config.cluster
    if cluster.mode == "debug":
        return True
    accelerators = len(local_accelerators(cluster.platform))
    if cluster.learner_slice or cluster.rollout_slice or not accelerators or not rollout_workers:
        return False
    overlaps = trains and config.replay.max_lag > 0 and not config.learner.is_supervised
    return accelerators <= rollout_workers or (rollout_workers == 1 and not overlaps)


def local_shares(platform_setting: str, workers: int) -> list[Sequence[str]]:
    """Returns the ids of the learner's accelerators, and then those of each rollout worker.

    The learner gets up to half, and each worker an equal share. The sizes are powers of two,
    largest first, so that each share is a block of the chips' grid.
    """
    devices = local_accelerators(platform_setting)
    if not devices or not workers:
        return [devices] * (1 + workers)
    learner = _power_of_two_within(min(len(devices) // 2, len(devices) - workers))
    each = min(learner, _power_of_two_within((len(devices) - learner) // workers))
    starts = range(learner, learner + workers * each, each)
    return [devices[:learner], *(devices[start : start + each] for start in starts)]


def variables_for(platform_setting: str, share: Sequence[str]) -> dict[str, str]:
    """Returns the environment variables that give a process this share of the accelerators."""
    if not share:
        return {}
    if "tpu" not in local_platform(platform_setting):
        return {"CUDA_VISIBLE_DEVICES": ",".join(share)} | gpu_variables(share)
    chips = local_accelerators(platform_setting)
    if len(share) == len(chips):
        return {}
    port = _FIRST_TPU_PORT + chips.index(share[0])
    return {
        "TPU_VISIBLE_CHIPS": ",".join(share),
        # libtpu knows the bounds under two names, and a TPU VM or GKE may have set either.
        "TPU_CHIPS_PER_HOST_BOUNDS": _CHIP_GRIDS[len(share)],
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _CHIP_GRIDS[len(share)],
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def hardware_of(platform_setting: str, share: Sequence[str]) -> Hardware | None:
    """Returns what a process would find on a share, or None if that cannot be told without JAX."""
    if not share:
        return None
    if "tpu" not in local_platform(platform_setting):
        memory = gpu_memory(share)
        return Hardware("gpu", len(share), memory.for_jax) if memory else None
    for chip in CHIPS:
        if chip.generation == local_tpu_generation():
            return Hardware("tpu", len(share) * chip.devices, chip.memory)
    return None


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
