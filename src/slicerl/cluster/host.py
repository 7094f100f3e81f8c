"""The actor that owns one host's devices, and holds a learner's or a sampler's engine.

It imports JAX only after the handshake, which sets variables that libraries read on import.
"""

import os
import socket
import threading
import time
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.actor import ActorHandle
from ray.util.tpu import get_tpu_coordinator_env_vars

from slicerl.cluster import ray_compat
from slicerl.cluster.calls import reporting
from slicerl.cluster.handshake import Handshake, unpack
from slicerl.cluster.kept_routing import Records, RoutingStore
from slicerl.cluster.object_store import ObjectStore
from slicerl.cluster.watchdog import Watched
from slicerl.config import ClusterConfig
from slicerl.devices.backend import (
    check_platform,
    configure_jax,
    local_platform,
    start_devices,
)
from slicerl.errors import InputError, LostError
from slicerl.learner.packing import HostRows, RoutingSpan
from slicerl.types import Version
from slicerl.worker import progress
from slicerl.worker.memory import Role, explaining_memory

if TYPE_CHECKING:
    from slicerl.worker.job import Job

_COMPILE_EVENTS = "/jax/core/compile/"
"""The prefix of JAX's events for tracing, lowering and compiling, cache look-ups included."""


@dataclass(frozen=True)
class HostSpec:
    """One host's place in its gang, and what it needs to start its devices."""

    rank: int = 0
    hosts: int = 1
    slice_number: int = 0
    slices: int = 1
    devices: int | None = None
    """How many devices a host of a slice has. None on the driver's own host."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that give a process its share of the driver's own host."""
    compile_cache: str | None = None
    """The folder in which the run's slices share compiled programs."""
    worker: int = 0
    """Which of a `ColocatedHost`'s engines the gang calls."""


@dataclass(frozen=True)
class EngineCall:
    """A call of an engine's method, on its way to the hosts."""

    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    worker: int = 0


class Host(Watched):
    """One host of a gang. The gang calls `shake_hands` and `start` once, and then `call`."""

    _role: Role = "learner"

    def shake_hands(self, who: str, handshake: Handshake) -> tuple[str, int]:
        """Adopts the handshake. Returns an address and a free port at which it could be leader."""
        self._who = who
        handshake.adopt(who)
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            return address, probe.getsockname()[1]

    def start(
        self,
        role: Role,
        pickled_job: bytes,
        cluster: ClusterConfig,
        spec: HostSpec,
        leader: tuple[str, int],
    ) -> None:
        """Claims the devices, joins the gang's other hosts, and builds the engine."""
        self._role = role
        with reporting(self._who), explaining_memory(role, "start"):
            job, devices = self._prepare(pickled_job, cluster, spec, leader)
            self._engine: object
            if role == "learner":
                from slicerl.learner.engine import LearnerEngine

                self._engine = LearnerEngine(job, devices, ObjectStore(), spec.slices)
            else:
                from slicerl.sampler.engine import SamplerEngine

                self._engine = SamplerEngine(job, devices, ObjectStore())

    def call(self, call: EngineCall) -> object:
        with reporting(self._who), explaining_memory(self._role, call.method):
            args = [
                one.with_routing(self._routing.read) if isinstance(one, HostRows) else one
                for one in call.args
            ]
            return getattr(self._engine, call.method)(*args, **call.kwargs)

    def start_routing_store(self, rank: int, hosts: list[ActorHandle], lifetime: int) -> None:
        self._routing = RoutingStore(rank, hosts, lifetime)

    def keep_routing(self, step: Version, records: Records) -> None:
        self._routing.keep(step, records)

    def read_routing(self, spans: list[RoutingSpan]) -> list[np.ndarray]:
        return self._routing.read_own(spans)

    @ray.method(concurrency_group="watch")
    def busy_seconds(self, worker: int) -> float:
        """Returns the `BusyClock`'s time, also while a call is under way."""
        return self._busy_clock.seconds()

    def _prepare(
        self, pickled_job: bytes, cluster: ClusterConfig, spec: HostSpec, leader: tuple[str, int]
    ) -> tuple["Job", list[Any]]:
        """Starts JAX, and returns the job and the devices."""
        devices = self._claim_devices(cluster, spec, leader)
        import jax

        from slicerl.devices.compile_cache import share_compile_cache

        self._busy_clock = BusyClock(jax)
        if spec.compile_cache:
            share_compile_cache(spec.compile_cache)
        # The job is unpickled only now, since a JAX array in it would start a back end.
        return unpack(pickled_job, self._who), devices

    def _claim_devices(
        self, cluster: ClusterConfig, spec: HostSpec, leader: tuple[str, int]
    ) -> list[Any]:
        on_tpu = "tpu" in local_platform(cluster.platform)
        if spec.devices and not on_tpu and cluster.platform != "cpu":
            cause = (
                f"There is no TPU for {self._who}: it has no chips, or JAX_PLATFORMS hides them."
            )
            raise InputError(cause, "On pretend slices, set cluster.platform to cpu.")
        check_platform(cluster.platform, self._who)
        os.environ.update(spec.variables)
        if on_tpu:
            if spec.slices > 1:
                os.environ.update(
                    get_tpu_coordinator_env_vars(leader[0], spec.slices, spec.slice_number)
                )
            ray_compat.wait_for_tpu_chips()

        if spec.devices is None:
            return start_devices(cluster.platform)
        jax = configure_jax(cluster.platform)
        if not on_tpu:
            jax.config.update("jax_num_cpu_devices", spec.devices)
        try:
            if spec.hosts > 1:
                _join_gang(spec, leader, cluster.watchdog_seconds)
            return jax.devices()
        except RuntimeError as error:
            raise LostError(f"{self._who} could not start its devices: {error}") from error


class ColocatedHost(Host):
    """The one host of all workers, if they share the devices. Each worker's gang starts it."""

    def __init__(self, trains: bool) -> None:
        self._trains = trains
        self._starting = threading.Lock()
        self._started: set[int] = set()

    def start(
        self,
        role: Role,
        pickled_job: bytes,
        cluster: ClusterConfig,
        spec: HostSpec,
        leader: tuple[str, int],
    ) -> None:
        """Builds all the engines for the first gang, and a new one for a gang's replacement."""
        with self._starting, reporting(self._who):
            if not self._started:
                job, devices = self._prepare(pickled_job, cluster, spec, leader)
                from slicerl.cluster.colocated import ColocatedEngines

                self._engines = ColocatedEngines(job, devices, trains=self._trains)
            elif spec.worker in self._started:
                self._engines.renew(spec.worker)
            self._started.add(spec.worker)

    def call(self, call: EngineCall) -> object:
        with reporting(self._who):
            return self._engines.submit(call.worker, call.method, call.args, call.kwargs).result()

    @ray.method(concurrency_group="watch")
    def busy_seconds(self, worker: int) -> float:
        """Also counts the other workers' turns, since a call that waits for one is not hung."""
        return self._busy_clock.seconds() + self._engines.others_seconds(worker)


def _join_gang(spec: HostSpec, leader: tuple[str, int], watchdog_seconds: float) -> None:
    from slicerl.devices import jax_compat

    # JAX would abort the healthy hosts, so the watchdog must come first and name the silent one.
    heartbeat_seconds = int(100 + 2 * watchdog_seconds)
    address = ray.util.get_node_ip_address()
    coordinator = "{}:{}".format(*leader)
    jax_compat.join_hosts(coordinator, spec.hosts, spec.rank, address, heartbeat_seconds)


class BusyClock:
    """A clock that runs only while this process compiles, ends programs, or computes on the CPU.

    It tells a slow host from one that waits for a program that will never end. With an accelerator,
    CPU time is left out, since a device's driver may spin while it waits.
    """

    def __init__(self, jax: ModuleType) -> None:
        self._is_on_cpu = jax.default_backend() == "cpu"
        self._lock = threading.Lock()
        self._open_events = 0
        self._busy_seconds = 0.0
        self._read_at = time.monotonic()
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)

    def seconds(self) -> float:
        self._advance(0, has_moved=progress.has_moved())
        return self._busy_seconds + (time.process_time() if self._is_on_cpu else 0.0)

    def _on_start(self, event: str, _value: float, **_: object) -> None:
        if event.startswith(_COMPILE_EVENTS):
            self._advance(1)

    def _on_end(self, event: str, _seconds: float, **_: object) -> None:
        if event.startswith(_COMPILE_EVENTS):
            self._advance(-1)

    def _advance(self, change: int, *, has_moved: bool = False) -> None:
        with self._lock:
            now = time.monotonic()
            if self._open_events or has_moved:
                self._busy_seconds += now - self._read_at
            self._read_at = now
            self._open_events += change
