"""The process that owns one host's devices. It imports JAX only once it is briefed."""

import os
import socket
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray._private.accelerators.tpu import wait_for_tpu_vfio_ready
from ray.util.tpu import get_tpu_coordinator_env_vars

from slicerl.cluster.calls import reporting
from slicerl.cluster.handshake import Briefing, unpack
from slicerl.cluster.object_store import ObjectStore
from slicerl.cluster.watchdog import Watched
from slicerl.config import ClusterConfig
from slicerl.devices.activity import Effort
from slicerl.devices.backend import (
    check_platform,
    configure_jax,
    local_platform,
    start_devices,
)
from slicerl.errors import InputError, LostError

type Role = Literal["learner", "sampler"]


@dataclass(frozen=True)
class Seat:
    """One host's place in a gang."""

    rank: int = 0
    hosts: int = 1
    slice_number: int = 0
    slices: int = 1
    devices: int | None = None
    """How many devices a host of a slice has. None on the driver's own host."""
    variables: dict[str, str] = field(default_factory=dict)
    """On the driver's own host, what gives this process its share of the devices."""
    compile_cache: str | None = None
    """The folder in which the run's slices share compiled programs."""


@dataclass(frozen=True)
class EngineCall:
    """A call of an engine's method, on its way to the hosts."""

    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Host(Watched):
    def brief(self, who: str, briefing: Briefing) -> tuple[str, int]:
        """Returns an address and a free port, at which this host could lead the others."""
        self._who = who
        briefing.adopt(who)
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def start(
        self, role: Role, parcel: bytes, cluster: ClusterConfig, seat: Seat, leader: tuple[str, int]
    ) -> None:
        with reporting(self._who):
            devices = self._claim_devices(cluster, seat, leader)
            import jax

            from slicerl.devices.compile_cache import share_compile_cache

            self._effort = Effort(jax)
            if seat.compile_cache:
                share_compile_cache(seat.compile_cache)
            # Only now, since a JAX array in it would start a back end.
            job = unpack(parcel, self._who)
            self._engine: object
            if role == "learner":
                from slicerl.learner.engine import LearnerEngine

                self._engine = LearnerEngine(job, devices, ObjectStore(), seat.slices)
            else:
                from slicerl.sampler.engine import SamplerEngine

                self._engine = SamplerEngine(job, devices, ObjectStore())

    def call(self, call: EngineCall) -> object:
        with reporting(self._who):
            return getattr(self._engine, call.method)(*call.args, **call.kwargs)

    @ray.method(concurrency_group="watch")
    def effort(self) -> float:
        return self._effort.seconds()

    def _claim_devices(
        self, cluster: ClusterConfig, seat: Seat, leader: tuple[str, int]
    ) -> list[Any]:
        on_tpu = "tpu" in local_platform(cluster.platform)
        if seat.devices and not on_tpu and cluster.platform != "cpu":
            cause = (
                f"There is no TPU for {self._who}: it has no chips, or JAX_PLATFORMS hides them."
            )
            raise InputError(cause, "On pretend slices, set cluster.platform to cpu.")
        check_platform(cluster.platform, self._who)
        os.environ.update(seat.variables)
        if on_tpu:
            if seat.slices > 1:
                os.environ.update(
                    get_tpu_coordinator_env_vars(leader[0], seat.slices, seat.slice_number)
                )
            # The kernel takes seconds to free the chips of a process that was killed.
            wait_for_tpu_vfio_ready()

        if seat.devices is None:
            return start_devices(cluster.platform)
        jax = configure_jax(cluster.platform)
        if not on_tpu:
            jax.config.update("jax_num_cpu_devices", seat.devices)
        try:
            if seat.hosts > 1:
                _join(jax, seat, "{}:{}".format(*leader), cluster.watchdog_seconds)
            return jax.devices()
        except RuntimeError as error:
            raise LostError(f"{self._who} could not start its devices: {error}") from error


def _join(jax: Any, seat: Seat, leader: str, watchdog_seconds: float) -> None:
    from jax._src import distributed, xla_bridge
    from jax.extend.backend import register_backend_factory
    from jaxlib import _jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        leader,
        seat.hosts,
        seat.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=leader,
        # Later than the watchdog, which names the silent host. JAX would abort the healthy ones.
        heartbeat_timeout_seconds=int(100 + 2 * watchdog_seconds),
    )

    # Gloo would listen on whatever the host name resolves to, and peers are only known to reach
    # Ray's address. JAX has no public way to name it.
    def cpu_client() -> Any:
        client = distributed.global_state.client
        address = ray.util.get_node_ip_address()
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
