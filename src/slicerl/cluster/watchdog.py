"""Finds a process that is frozen. Ray finds only those that are dead."""

import asyncio
import math
import time
from typing import Any, NoReturn

import psutil
import ray
from ray._private.state import actors
from ray.actor import ActorHandle

from slicerl.cluster.calls import on_node, outcome
from slicerl.cluster.handshake import regain_working_directory
from slicerl.config import ClusterConfig
from slicerl.errors import LostError

# Ray allows this long for a node to install a job's packages, before the process exists.
START_SECONDS = 600.0
_TICK_SECONDS = 1.0


class FrozenError(LostError):
    """The process is still there, and must be killed."""


class Watched:
    """The base of every actor. Its pings have a thread of their own, so no call holds them up."""

    @classmethod
    def spawn(cls, *args: object, **options: object) -> ActorHandle:
        remote = ray.remote(num_cpus=0, concurrency_groups={"watch": 1})(cls)
        return remote.options(**options).remote(*args)

    @ray.method(concurrency_group="watch")
    def ping(self) -> None:
        regain_working_directory()


async def watch(actor: ActorHandle, who: str, cluster: ClusterConfig) -> NoReturn:
    """Raises LostError once the actor is dead or frozen."""
    half = cluster.watchdog_seconds / 2
    while True:
        ping = asyncio.ensure_future(outcome(actor.ping.remote(), who))
        try:
            unanswered = 0.0
            while not await _finishes(ping, half):
                record = await asyncio.to_thread(actors, actor._actor_id.hex())
                if record.get("State") == "ALIVE":
                    await _look_into(ping, record["Address"]["NodeID"], record["Pid"], who, cluster)
                    continue
                unanswered += half
                if unanswered > START_SECONDS:
                    raise FrozenError(f"{who} did not start within {START_SECONDS:.0f} s")
            ping.result()
        finally:
            ping.cancel()
        await asyncio.sleep(_TICK_SECONDS)


async def _look_into(
    ping: asyncio.Future[Any], node_id: str, pid: int, who: str, cluster: ClusterConfig
) -> None:
    """Looks at a silent process from outside, since a compiler can hold Python's lock for long."""
    half = cluster.watchdog_seconds / 2
    began = time.monotonic() - half
    look = _until_still.options(**on_node(node_id)).remote(pid, half)
    stillness = asyncio.ensure_future(outcome(look, who))
    either = asyncio.ensure_future(
        asyncio.wait([ping, stillness], return_when=asyncio.FIRST_COMPLETED)
    )
    try:
        await _finishes(either, 60 * cluster.call_timeout_minutes)
        if not await _finishes(ping, _TICK_SECONDS):
            silence = time.monotonic() - began
            raise FrozenError(
                f"{who} is frozen: process {pid} has not answered for {silence:.0f} s"
            )
    finally:
        if stillness.done():
            stillness.exception()  # A look that failed has lost its node, which comes to the same.
        stillness.cancel()
        either.cancel()
        ray.cancel(look)


async def _finishes(future: asyncio.Future[Any], seconds: float) -> bool:
    """Counts ticks and reads no clock, so a watcher that was itself held up blames nobody."""
    ticks = math.ceil(seconds / _TICK_SECONDS)
    for _ in range(ticks):
        done, _ = await asyncio.wait([future], timeout=seconds / ticks)
        if done:
            return True
    return False


@ray.remote(num_cpus=0, max_retries=0)
def _until_still(pid: int, seconds: float) -> None:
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
