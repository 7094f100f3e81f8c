"""A TPU slice to lower and compile for, from its name alone."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slicerl.devices.backend import configure_jax, environment
from slicerl.devices.hardware import MeshShape, SliceType
from slicerl.plan.bounds import GENERATIONS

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


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@contextlib.contextmanager
def without_chips() -> Iterator[None]:
    """Lets JAX lower and compile for a TPU, and touch none. Enter it before JAX is imported."""
    with environment(_OFFLINE):
        configure_jax("cpu")
        with _no_compile_cache():
            yield


@contextlib.contextmanager
def _no_compile_cache() -> Iterator[None]:
    """JAX would store these programs, and then warn that it cannot load them with no TPU."""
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
    """Without libtpu it is abstract, which is enough to lower a program but not to compile it."""
    from jax.sharding import AbstractDevice, AbstractMesh, AxisType

    from slicerl.devices.mesh import AXES, build_mesh

    if has_compiler():
        return build_mesh(absent_devices(kind, slices), shape)
    cores = 2 if GENERATIONS[kind.chip.generation].chip_config == "megacore" else 1
    device = AbstractDevice(kind.chip.kinds[0], cores, "tpu")
    return AbstractMesh(tuple(shape), AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def absent_devices(kind: SliceType, slices: int = 1) -> list["jax.Device"]:
    """Devices that libtpu can compile for, and that cannot run anything."""
    from jax.experimental.topologies import get_topology_desc

    known = GENERATIONS[kind.chip.generation]
    shape = "x".join(map(str, kind.chip.topologies()[kind.chips]))
    return get_topology_desc(
        f"{known.topology_name}:{shape}",
        "tpu",
        chip_config_name=known.chip_config,
        chips_per_host_bounds=(1, 1, 1) if kind.chips == 1 else (2, 2, 1),
        num_slices=slices,
    ).devices
