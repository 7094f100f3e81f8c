"""Finds this host's accelerators, and starts JAX on them. Nothing else may start a JAX back end.

Only `configure_jax` and `start_devices` import JAX, so controllers can use the rest.
"""

import contextlib
import ctypes
import glob
import importlib.metadata
import importlib.util
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from slicerl.errors import InputError

LIBTPU = "libtpu==0.0.46"

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5litepod",
    "0x006f": "v6e",
    "0x0076": "v7x",
}
_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_MIB = 2**20
# CUDA's context, kernels and graphs lie outside JAX's pool, and so do NCCL's buffers.
_CUDA_BYTES = 1024 * _MIB
_CUDA_SHARE = 0.04
_NCCL_BYTES = 2048 * _MIB
_CUDA_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
_OR_CPU = "To run on the CPU instead, set cluster.platform to cpu, or JAX_PLATFORMS=cpu."
_INSTALL_CUDA = "Run `uv sync --extra gpu` or `pip install '.[gpu]'` in the checkout."


def configure_jax(setting: str) -> ModuleType:
    """Imports and returns JAX, set to compute on the platform that `cluster.platform` means here.

    Left to itself, JAX falls back to the CPU, and libtpu asks a cloud metadata address.
    """
    check_platform(setting)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Levanter imports transformers, which warns that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import jax

    # JAX computes on the first, and fails if it cannot start. `jax.debug.print` needs the CPU too.
    platforms = dict.fromkeys([*local_platform(setting).split(","), "cpu"])
    jax.config.update("jax_platforms", ",".join(platforms))
    if jax.config.jax_compilation_cache_dir is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "slicerl" / "jax"))
    return jax


def start_devices(setting: str) -> list[Any]:
    """Starts and returns the JAX devices of a process that computes without other hosts."""
    jax = configure_jax(setting)
    on_gpus = "cuda" in local_platform(setting)
    try:
        with environment(gpu_variables(local_accelerators(setting)) if on_gpus else {}):
            devices = jax.devices()
        # The one platform that JAX skips in silence is CUDA, where it sees no GPU.
        if devices[0].platform == "cpu" and "cpu" not in local_platform(setting).split(","):
            raise RuntimeError("it finds none, and would use the CPU")
        return devices
    except RuntimeError as error:
        raise InputError(
            f"JAX cannot start the {local_platform(setting)} devices of this host: {error}",
            f"Check that no other process holds them, and that their driver suits JAX. {_OR_CPU}",
        ) from error


def local_platform(setting: str) -> str:
    """Returns the JAX platform that this value of `cluster.platform` means on this host.

    It follows the hardware and not what is installed, so a missing library never means the CPU.
    """
    if setting == "cpu":
        return "cpu"
    if chosen := os.environ.get("JAX_PLATFORMS"):
        return chosen
    if local_tpu_chips():
        return "tpu"
    return "cuda" if local_gpus() else "cpu"


def check_platform(setting: str, who: str = "this host") -> None:
    """Raises InputError if JAX lacks the library for the accelerator, which is not touched."""
    platforms = local_platform(setting).split(",")
    if "tpu" in platforms:
        _check_libtpu(who)
    if "cuda" in platforms:
        _check_cuda_plugin(who)


def _check_libtpu(who: str) -> None:
    if importlib.util.find_spec("libtpu") or os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")):
        return
    raise InputError(
        f"JAX cannot use the TPU of {who}, because libtpu is not installed there.",
        f"Run `uv pip install {LIBTPU}` or `pip install {LIBTPU}` on every TPU host; "
        f"uv's `--extra tpu` leaves it out. {_OR_CPU}",
    )


def _check_cuda_plugin(who: str) -> None:
    wanted = importlib.metadata.version("jaxlib")
    reason = "its CUDA plug-in is not installed there"
    for plugin in _CUDA_PLUGINS:
        try:
            installed = importlib.metadata.version(plugin)
        except importlib.metadata.PackageNotFoundError:
            continue
        if installed == wanted:
            return
        reason = f"{plugin} is version {installed} and jaxlib is {wanted}"
    raise InputError(
        f"JAX cannot use the GPU of {who}, because {reason}.", f"{_INSTALL_CUDA} {_OR_CPU}"
    )


def local_accelerators(setting: str) -> list[str]:
    """Returns the ids of the TPU chips or GPUs that this process may use. A CPU has none."""
    platforms = local_platform(setting)
    if "tpu" in platforms:
        return _visible("TPU_VISIBLE_CHIPS", local_tpu_chips())
    return _visible("CUDA_VISIBLE_DEVICES", local_gpus()) if "cuda" in platforms else []


def _visible(variable: str, count: int) -> list[str]:
    """Returns the ids of the devices that `variable` allows, or of all if it is not set."""
    named = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    return named[:count] or [str(number) for number in range(count)]


def local_tpu_generation() -> str | None:
    """Returns the generation of this host's TPU chips by their PCI ids, if it is a known one."""
    for file in map(Path, _files("sys/bus/pci/devices/*/device")):
        generation = _TPU_PCI_DEVICES.get(file.read_text().strip())
        if generation and file.with_name("vendor").read_text().strip() == _GOOGLE_PCI_VENDOR:
            return generation
    return None


def local_tpu_chips() -> int:
    """Counts this host's TPU chips by their device files. Asking libtpu would claim them."""
    vendors = [Path(file).read_text().strip() for file in _files("sys/bus/pci/devices/*/vendor")]
    if _GOOGLE_PCI_VENDOR not in vendors:
        return 0
    return len(_files("dev/accel[0-9]*") or set(map(_chip_of, _files("dev/vfio/[0-9]*"))))


def _chip_of(vfio_group: str) -> str:
    """Returns an id of the chip that a VFIO group belongs to.

    A v7x chip has two groups, whose PCI addresses differ only after the dot.
    """
    devices = _files(f"sys/kernel/iommu_groups/{Path(vfio_group).name}/devices/*")
    return Path(devices[0]).stem if devices else vfio_group


def local_gpus() -> int:
    """Counts the NVIDIA GPUs that this process may use, whether or not JAX can drive them."""
    present = len(_files("dev/nvidia[0-9]*"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    # CUDA stops reading the list at a negative number, which is how people hide every GPU.
    usable = re.split(r"(?:^|,)\s*-", visible)[0]
    return min(present, len(usable.replace(",", " ").split()))


class GpuMemory(NamedTuple):
    """The bytes of each of a process's GPUs, and how many of them no program holds."""

    total: int
    free: int
    gpus: int = 1

    @property
    def fraction(self) -> float:
        """The part that JAX gets: what the user has set, or else all that CUDA can spare.

        It is a whole percentage, so that a few megabytes more or less seldom change a run's sizes.
        """
        if asked := _asked_fraction():
            return asked
        outside = _CUDA_BYTES + _CUDA_SHARE * self.total + _NCCL_BYTES * (self.gpus > 1)
        return max(1, math.floor(100 * (self.free - outside) / self.total)) / 100

    @property
    def for_jax(self) -> int:
        return min(int(self.fraction * self.total), max(self.free, _MIB))


def gpu_memory(gpus: Sequence[str]) -> GpuMemory | None:
    """Returns the memory of the smallest and of the fullest of these GPUs, if the driver tells."""
    # The driver's own total also counts what it keeps for itself, and CUDA's does not.
    found = _ask_driver(gpus, "memory.used", "memory.free")
    if not found:
        return None
    total, free = min(map(sum, found)), min(free for _, free in found)
    return GpuMemory(int(total * _MIB), int(free * _MIB), len(gpus))


def gpu_capability(gpus: Sequence[str]) -> float | None:
    """Returns the lowest compute capability of these GPUs, if the driver tells."""
    return min((capability for (capability,) in _ask_driver(gpus, "compute_cap")), default=None)


def _ask_driver(gpus: Sequence[str], *fields: str) -> list[list[float]]:
    """Returns numbers for each GPU, or nothing if it lacks some, as for a MIG instance."""
    query = f"--query-gpu=index,uuid,{','.join(fields)}", "--format=csv,noheader,nounits"
    try:
        listed = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    found = []
    for index, uuid, numbers in re.findall(r"(?m)^(\d+), (\S+), ([\d., ]+)$", listed.stdout):
        if index in gpus or uuid.startswith(tuple(gpus)):
            found.append([float(number) for number in numbers.split(",")])
    return found if len(found) == len(gpus) else []


def gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    """Returns the variables that give JAX these GPUs' free memory, and not its usual 75%."""
    memory = None if _asked_fraction() else gpu_memory(gpus)
    return {_FRACTION_VARIABLES[0]: str(memory.fraction)} if memory else {}


def _asked_fraction() -> float | None:
    for name in _FRACTION_VARIABLES:
        if value := os.environ.get(name):
            try:
                return float(value)
            except ValueError:
                cause = f"{name} is {value!r}, which is not a number."
                raise InputError(cause, "Give a part of the GPU, as in 0.5, or unset it.") from None
    return None


def _files(pattern: str) -> list[str]:
    return glob.glob(str(_ROOT / pattern))


def cpu_devices() -> int:
    """Returns how many virtual devices JAX will make of this host's CPU."""
    if count := os.environ.get("JAX_NUM_CPU_DEVICES"):
        return int(count)
    flag = re.search(r"force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flag[1]) if flag else 1


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, here and in child processes. Call it before threads start.

    On a CPU, XLA allocates gigabytes for each call. Getting fresh pages from the kernel each time
    would take a third of a step.
    """
    if platform.libc_ver()[0] != "glibc" or "GLIBC_TUNABLES" in os.environ:
        return
    tunables = ["glibc.malloc.hugetlb=1"]
    for name, mallopt_number, value in (
        ("arena_max", -8, 1),  # Only the main arena can hold a large block.
        ("mmap_max", -4, 0),
        ("trim_threshold", -1, 2**31 - 1),
    ):
        ctypes.CDLL(None).mallopt(mallopt_number, value)
        tunables.append(f"glibc.malloc.{name}={value}")
    os.environ["GLIBC_TUNABLES"] = ":".join(tunables)


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables for the length of a block. A value of None removes one."""

    def assign(wanted: Mapping[str, str | None]) -> None:
        for name, value in wanted.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
