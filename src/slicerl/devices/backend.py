"""Prepares a process that is about to own devices. Nothing else in a run may start a JAX back end."""

import contextlib
import ctypes
import glob
import importlib.util
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables, or with None removes them, for the length of the block."""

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


def local_tpu_chips() -> int:
    """Counted from device files and the PCI bus, since asking libtpu would claim the chips."""
    google_devices = any(
        Path(p).read_text().strip() == "0x1ae0" for p in glob.glob("/sys/bus/pci/devices/*/vendor")
    )
    return (
        len(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")) if google_devices else 0
    )


def local_gpus() -> int:
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        return 0
    present = len(glob.glob("/dev/nvidia[0-9]*"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        present
        if visible is None
        else min(present, len([name for name in visible.split(",") if name.strip()]))
    )


def cpu_devices() -> int:
    """How many virtual devices JAX will make of this host's CPU."""
    flag = re.search(r"force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(os.environ.get("JAX_NUM_CPU_DEVICES") or (flag[1] if flag else 1))


def local_platform(setting: str) -> str:
    """The JAX platform for `cluster.platform` on this host. JAX_PLATFORMS has the last word on auto."""
    if setting == "cpu":
        return "cpu"
    return os.environ.get("JAX_PLATFORMS") or (
        "tpu" if local_tpu_chips() else "cuda" if local_gpus() else "cpu"
    )


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, in this process and those that it starts. Call it before any thread starts.

    On CPU, XLA allocates gigabytes for each call. Fresh pages from the kernel then take a third of a step.
    """
    if platform.libc_ver()[0] != "glibc" or "GLIBC_TUNABLES" in os.environ:
        return
    # Each tunable's number for mallopt, and its value. Only the main arena can hold a large block.
    tunables = {"arena_max": (-8, 1), "mmap_max": (-4, 0), "trim_threshold": (-1, 2**31 - 1)}
    for number, value in tunables.values():
        ctypes.CDLL(None).mallopt(number, value)
    words = ["hugetlb=1", *(f"{name}={value}" for name, (_, value) in tunables.items())]
    os.environ["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{word}" for word in words)


def configure_jax(setting: str) -> Any:
    """Imports and returns JAX, set to one platform. Left to itself, libtpu asks a cloud metadata address."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Levanter imports transformers, which warns that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import jax

    jax.config.update("jax_platforms", local_platform(setting))
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slicerl" / "jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    return jax
