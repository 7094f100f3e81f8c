"""Describes a TPU slice or some GPUs that are not here, so that JAX can compile for them."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from slicerl.devices.backend import configure_jax, environment
from slicerl.devices.hardware import MeshShape, SliceType

if TYPE_CHECKING:
    import jax

    from slicerl.devices.mesh import AnyMesh

# Without these, libtpu asks a cloud metadata address what it runs on, and takes a lock that a live
# run may hold.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# With no GPU there is nothing to time matmuls on, and the machine code will never run.
_UNTUNED = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


class TpuGeneration(NamedTuple):
    """What Google publishes of a TPU generation, and what libtpu calls it."""

    topology_name: str
    flops: float
    """One chip's peak in bfloat16, per second."""
    bandwidth: float
    """One chip's peak memory bandwidth, in bytes per second."""
    chip_config: str = "default"


GENERATIONS = {
    "v4": TpuGeneration("v4", 275e12, 1200e9, "megacore"),
    "v5litepod": TpuGeneration("v5e", 197e12, 819e9),
    "v5p": TpuGeneration("v5p", 459e12, 2765e9, "megacore"),
    "v6e": TpuGeneration("v6e", 918e12, 1638e9),
    "v7x": TpuGeneration("tpu7x", 2307e12, 7380e9),
}


def has_compiler() -> bool:
    """Returns whether libtpu, the TPU compiler, is installed."""
    return importlib.util.find_spec("libtpu") is not None


@contextlib.contextmanager
def without_chips() -> Iterator[None]:
    """Lets JAX compile for a chip without using one. Enter it before JAX is imported."""
    with environment(_OFFLINE):
        configure_jax("cpu")
        with _no_compile_cache():
            yield


@contextlib.contextmanager
def _no_compile_cache() -> Iterator[None]:
    """Turns off the compilation cache, which would warn that it cannot load the programs."""
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def switch(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        reset_cache()

    before = jax.config.jax_enable_compilation_cache
    switch(False)
    try:
        yield
    finally:
        switch(before)


def target_mesh(kind: SliceType, shape: MeshShape, slices: int = 1) -> "AnyMesh":
    """Returns the slice's mesh. Without libtpu it is abstract, and serves only for lowering."""
    from jax.sharding import AbstractDevice, AbstractMesh, AxisType

    from slicerl.devices.mesh import AXES, build_mesh

    if has_compiler():
        return build_mesh(absent_devices(kind, slices), shape)
    cores = 2 if GENERATIONS[kind.chip.generation].chip_config == "megacore" else 1
    device = AbstractDevice(kind.chip.kinds[0], cores, "tpu")
    return AbstractMesh(tuple(shape), AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def absent_devices(kind: SliceType, slices: int = 1) -> list["jax.Device"]:
    """Returns devices that libtpu can compile for, but that cannot run anything."""
    from jax.experimental.topologies import get_topology_desc

    generation = GENERATIONS[kind.chip.generation]
    shape = "x".join(map(str, kind.chip.topologies()[kind.chips]))
    return get_topology_desc(
        f"{generation.topology_name}:{shape}",
        "tpu",
        chip_config_name=generation.chip_config,
        chips_per_host_bounds=(1, 1, 1) if kind.chips == 1 else (2, 2, 1),
        num_slices=slices,
    ).devices


def absent_gpus(description: str, count: int) -> list["jax.Device"]:
    """Returns one host's GPUs for JAX's CUDA plug-in to compile for, from XLA's text about one."""
    from jax.experimental.topologies import get_topology_desc

    topology = f"1x1x{count}"
    return get_topology_desc(platform="cuda", target_config=description, topology=topology).devices


def device_of(mesh: "AnyMesh") -> "jax.sharding.AbstractDevice":
    """Returns the kind of device that a mesh has."""
    device = mesh.abstract_mesh.abstract_device
    assert device is not None
    return device


def lowering_platform(mesh: "AnyMesh") -> str:
    platform = device_of(mesh).platform
    return "cuda" if platform == "gpu" else platform


def compiler_options(mesh: "AnyMesh") -> dict[str, Any]:
    """Returns XLA's options for compiling with no chip."""
    return _UNTUNED if device_of(mesh).platform == "gpu" else {}
