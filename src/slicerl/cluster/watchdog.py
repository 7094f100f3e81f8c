"""Finds actors whose process is frozen. Ray itself finds only those that are dead.

An actor that does not answer a ping may only be busy, since a compiler can hold Python's lock for
long. So it counts as frozen only once its process has stopped using the CPU and the disk too.
"""

import asyncio
import math
import time
from typing import Any, NoReturn

import psutil
import ray
from ray.actor import ActorHandle

from slicerl.cluster import ray_compat
from slicerl.cluster.calls import on_node, outcome
from slicerl.cluster.handshake import regain_working_directory
from slicerl.config import ClusterConfig
from slicerl.errors import LostError

START_SECONDS = 600.0
"""How long an actor may take to start. Ray allows a node this long to install a job's packages."""
_TICK_SECONDS = 1.0


class FrozenError(LostError):
    """A process has stopped answering but is still there, so it must be killed."""


class Watched:
    """The base class of every actor. Its pings have their own thread, so no call delays them."""

    @classmethod
    def spawn(cls, *args: object, **options: object) -> ActorHandle:
        """Starts an actor of this class that takes no CPU resource. `options` are Ray's."""
        # With task events, each of the many tiny calls would be reported to the dashboard.
        define = ray.remote(num_cpus=0, concurrency_groups={"watch": 1}, enable_task_events=False)
        return define(cls).options(**options).remote(*args)

    @ray.method(concurrency_group="watch")
    def ping(self) -> None:
        regain_working_directory()


async def watch(actor: ActorHandle, who: str, cluster: ClusterConfig) -> NoReturn:
    """Pings an actor for ever, and raises LostError once it is dead or frozen."""
    half = cluster.watchdog_seconds / 2
    while True:
        ping = asyncio.ensure_future(outcome(actor.ping.remote(), who))
        try:
            unanswered = 0.0
            while not await _finishes_within(ping, half):
                if process := await asyncio.to_thread(ray_compat.actor_process, actor):
                    await _wait_while_busy(ping, process.node_id, process.pid, who, cluster)
                    continue
                unanswered += half
                if unanswered > START_SECONDS:
                    raise FrozenError(f"{who} did not start within {START_SECONDS:.0f} s")
            ping.result()
        finally:
            ping.cancel()
        await asyncio.sleep(_TICK_SECONDS)


async def _wait_while_busy(
    ping: asyncio.Future[Any], node_id: str, pid: int, who: str, cluster: ClusterConfig
) -> None:
    """Returns once the ping is answered, or raises FrozenError if the process goes idle first.

    It watches the process from another one on the same node.
    """
    half = cluster.watchdog_seconds / 2
    began = time.monotonic() - half
    probe = _wait_until_idle.options(**on_node(node_id)).remote(pid, half)
    is_idle = asyncio.ensure_future(outcome(probe, who))
    either = asyncio.ensure_future(
        asyncio.wait([ping, is_idle], return_when=asyncio.FIRST_COMPLETED)
    )
    try:
        await _finishes_within(either, 60 * cluster.call_timeout_minutes)
        if not await _finishes_within(ping, _TICK_SECONDS):
            silence = time.monotonic() - began
            raise FrozenError(
                f"{who} is frozen: process {pid} has not answered for {silence:.0f} s"
            )
    finally:
        if is_idle.done():
            is_idle.exception()  # If the probe failed, the node is lost, and the process too.
        is_idle.cancel()
        either.cancel()
        ray.cancel(probe)


async def _finishes_within(future: asyncio.Future[Any], seconds: float) -> bool:
    """Returns whether the future is done within this time.

    It counts ticks and reads no clock, so a delay of the watcher itself does not count.
    """
    ticks = math.ceil(seconds / _TICK_SECONDS)
    for _ in range(ticks):
        done, _ = await asyncio.wait([future], timeout=seconds / ticks)
        if done:
            return True
    return False


@ray.remote(num_cpus=0, max_retries=0)
def _wait_until_idle(pid: int, seconds: float) -> None:
    """Returns once the process has neither computed nor waited for a disk in this long."""
    process = psutil.Process(pid)
    used = None
    active_at = time.monotonic()
    while time.monotonic() - active_at < seconds:
        time.sleep(0.2)
        times = process.cpu_times()
        if times.user + times.system != used or process.status() == psutil.STATUS_DISK_SLEEP:
            used = times.user + times.system
            active_at = time.monotonic()
