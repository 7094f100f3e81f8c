"""Every use of JAX's private modules, and every patch to JAX. Review it when JAX is upgraded."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
from jax._src import compilation_cache, compiler, distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax

log = logging.getLogger(__name__)


def join_hosts(leader: str, hosts: int, rank: int, address: str, heartbeat_seconds: int) -> None:
    """Makes this process one of `hosts` that compute together. Call it before a back end starts.

    `leader` is the "address:port" of the process with rank 0, and `address` is this host's own.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        leader,
        hosts,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=leader,
        heartbeat_timeout_seconds=heartbeat_seconds,
    )

    # Gloo would listen on whatever the host's name resolves to, which its peers may not reach.
    # JAX has no public way to give it an address.
    def cpu_client() -> Any:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


def wrap_compilation_cache(wrap: Callable[[Any], Any]) -> None:
    """Makes JAX use `wrap(its own cache)` as its persistent compilation cache.

    A cache has `get(key) -> bytes | None` and `put(key, program)`.
    """
    get_file_cache = compilation_cache.get_file_cache

    def get_wrapped_cache(path: str) -> tuple[Any, str] | None:
        found = get_file_cache(path)
        if found is None:
            return None
        own, _ = found
        wrapped = wrap(own)
        wrapped._path = own._path  # JAX logs it.
        return wrapped, path

    compilation_cache.get_file_cache = get_wrapped_cache
    compilation_cache.reset_cache()


def allow_cache_writes() -> None:
    """Lets this process write to the compilation cache, as JAX lets only the one with rank 0."""

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any) -> None:
        if seconds < jax.config.jax_persistent_cache_min_compile_time_secs:
            return
        try:
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))
        except Exception as error:
            log.warning("Cannot keep the compiled program %s: %s", name, error)

    compiler._cache_write = write  # type: ignore[assignment]


def widen_triton_offsets() -> None:
    """Makes Pallas kernels for Triton index 8-bit arrays of 2 to 4 GiB with 64 bits.

    JAX does so only above 4 GiB. But offsets are signed, so theirs would point before the array.
    """
    from jax._src.pallas.triton import lowering

    compute_offsets = lowering._compute_offsets_from_indices

    def as_if_in_16_bits(block: Any, indexer: Any) -> Any:
        array = block.full_shape_dtype
        if array.dtype.itemsize == 1:
            block = dataclasses.replace(block, full_shape_dtype=array.update(dtype="int16"))
        return compute_offsets(block, indexer)

    lowering._compute_offsets_from_indices = as_if_in_16_bits  # type: ignore[assignment]
