"""Loads the real buffer actor with 256 workers that submit groups, and a learner that takes them.

The workers share one process. Nothing is sampled or trained, so all go as fast as they can.
"""

import asyncio
import json
import time
from typing import Any

import numpy as np
import psutil

from slicerl.cluster.connection import private_ray
from slicerl.config import settings
from slicerl.devices.backend import keep_freed_memory
from slicerl.replay.buffer import WorkerStatus
from slicerl.types import Episode, Group, Manifest, Problem, Ticket, Trace, Version

WORKERS = 256
GROUP_SIZE = 16
TOKENS = 2048
MAX_LAG = 2
STEPS = 45
WARM_UP = 5
PROBLEM = Problem("p", [{"role": "user", "content": "x" * 500}])


def episode(sample: int) -> Episode:
    trace = Trace(*(np.ones(TOKENS, kind) for kind in (np.int32, bool, np.float32, np.int32)))
    reply = {"role": "assistant", "content": str(sample % 10) * 4 * TOKENS}
    return Episode(sample, (trace,), [*PROBLEM.messages, reply], "stop", 1.0)


class Workers:
    async def run(self, buffer: Any) -> None:
        from slicerl.cluster.buffer import WorkerBufferClient

        episodes = tuple(map(episode, range(GROUP_SIZE)))

        async def work(name: str) -> None:
            end = WorkerBufferClient(buffer)
            loaded = None
            while True:
                lease = await end.lease(name, WorkerStatus(loaded, loaded, GROUP_SIZE))
                loaded = lease.manifest.version if lease.manifest else loaded
                for ticket in lease.tickets:
                    await end.submit(name, 1, Group(ticket, episodes))
                if not lease.tickets and not lease.manifest:
                    await end.wait_for_news(lease.revision)

        await asyncio.gather(*(work(str(number)) for number in range(WORKERS)))


def clocks() -> list[float]:
    """Returns the wall time, and the CPU seconds of the learner, buffer and workers."""
    processes = [psutil.Process()]
    children = processes[0].children(recursive=True)
    for name in ("ray::Buffer", "ray::Workers"):
        processes.append(next(child for child in children if child.name().startswith(name)))
    return [time.monotonic(), *(sum(process.cpu_times()[:2]) for process in processes)]


async def measure() -> dict[str, float]:
    import ray

    from slicerl.cluster.buffer import DriverBufferClient

    buffer = DriverBufferClient(
        settings.build({"sampling.group_size": GROUP_SIZE, "replay.max_lag": MAX_LAG})
    )
    await buffer.reset(1)
    workers = ray.remote(Workers).remote()
    workers.run.remote(buffer.actor)
    marks = []
    taken = []
    for step in range(STEPS):
        opened = range(MAX_LAG + 1) if step == 0 else [step + MAX_LAG]
        tickets = []
        for number in opened:
            tickets += [Ticket("train", number, index, PROBLEM) for index in range(WORKERS)]
        await buffer.publish(Manifest(Version(1, step), ()), tickets)
        while not (batch := await buffer.take(1, "train", step)):
            pass
        taken.append(sum(len(group.episodes) for group in batch.groups))
        if step + 1 in (WARM_UP, STEPS):
            marks.append(clocks())
    seconds, *used = np.subtract(marks[1], marks[0])
    cores = dict(
        zip(("learner_cores", "buffer_cores", "workers_cores"), used / seconds, strict=True)
    )
    return {"episodes_per_second": sum(taken[WARM_UP:]) / seconds, **cores}


if __name__ == "__main__":
    keep_freed_memory()  # As a run does.
    with private_ray():
        print(json.dumps(asyncio.run(measure())))
