"""Every use of Ray's private modules, and every patch to Ray. Review it when Ray is upgraded."""

import os
from typing import NamedTuple

from ray._common.usage.usage_constants import KUBERAY_ENV
from ray._private import ray_constants, services, state, worker
from ray._private.accelerators import tpu
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.actor import ActorHandle
from ray.experimental import internal_kv


class ActorProcess(NamedTuple):
    node_id: str
    pid: int


def stay_on_loopback() -> None:
    """Does what RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does, even if Ray was imported without it."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def pids_started_by_ray() -> list[int]:
    """Returns the ids of the processes that `ray.init` started on this host."""
    by_kind = worker._global_node.all_processes
    return [info.process.pid for infos in by_kind.values() for info in infos]


def print_only_workers_output() -> None:
    """Stops Ray from printing all that libtpu ever logged on any host. Those lines have no pid."""
    printers = worker.global_worker_stdstream_dispatcher
    for name, show in list(printers.handlers):
        printers.remove_handler(name)
        printers.add_handler(name, lambda lines, show=show: lines.get("pid") and show(lines))


def on_kuberay() -> bool:
    """Returns whether this process runs in a pod of KubeRay, whose operator sets a variable."""
    return KUBERAY_ENV in os.environ


def available_resources() -> dict[str, dict[str, float]]:
    """Returns the unclaimed resources of each node that has reported them, by its id."""
    return state.available_resources_per_node()


def actor_process(actor: ActorHandle) -> ActorProcess | None:
    """Returns where an actor runs, or None if it has not started or is dead."""
    record = state.actors(actor._actor_id.hex())
    if record.get("State") != "ALIVE":
        return None
    return ActorProcess(record["Address"]["NodeID"], record["Pid"])


def wait_for_tpu_chips() -> None:
    """Waits until this host's chips are free. That takes seconds after their process is killed."""
    tpu.wait_for_tpu_vfio_ready()


def put_key(key: str, value: str) -> None:
    """Writes to the cluster's key-value store, which outlives the run."""
    internal_kv._internal_kv_put(key, value)


def delete_key(key: str) -> None:
    internal_kv._internal_kv_del(key)


def connect_to_head() -> GcsClient:
    """Returns a client of the control store of the Ray head on this host. It starts no driver."""
    return GcsClient(address=services.canonicalize_bootstrap_address_or_die("auto"))
