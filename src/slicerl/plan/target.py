"""A TPU slice to compile for. libtpu describes its devices from a name, and needs none of them."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

from slicerl.devices.backend import configure_jax, environment
from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError


class Generation(NamedTuple):
    """`flops` and `bandwidth` are Google's peak figures for one chip, in bfloat16 FLOP/s and bytes/s."""

    topology_name: str
    flops: float
    bandwidth: float
    chip_config: str = "default"


GENERATIONS = {
    "v4": Generation("v4", 275e12, 1200e9, "megacore"),
    "v5litepod": Generation("v5e", 197e12, 819e9),
    "v5p": Generation("v5p", 459e12, 2765e9, "megacore"),
    "v6e": Generation("v6e", 918e12, 1638e9),
    "v7x": Generation("tpu7x", 2307e12, 7380e9),
}

# Without these, libtpu asks a cloud metadata address what it runs on, and takes a lock that a live run may hold.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@contextlib.contextmanager
def tpu_compiler() -> Iterator[None]:
    """Enter it before JAX is imported."""
    if importlib.util.find_spec("libtpu") is None:
        raise InputError(
            "`slicerl plan` needs the TPU compiler, libtpu, which is not installed.",
            "In the checkout, run `uv sync --extra tpu` or `pip install '.[tpu]'`. It needs Linux on x86-64.",
        )
    with environment(_OFFLINE), _no_compile_cache(configure_jax("cpu")):
        yield


@contextlib.contextmanager
def _no_compile_cache(jax: Any) -> Iterator[None]:
    """JAX would store these programs, and then warn that it cannot load them with no TPU."""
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


def absent_devices(kind: SliceType, slices: int = 1) -> list[Any]:
    """Devices that can be compiled for, and cannot run anything."""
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
