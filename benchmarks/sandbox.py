"""Times sandboxes: starting one and running a command, grading code, and holding many open.

uv run benchmarks/sandbox.py [--open 256]
"""

import argparse
import asyncio
import json
import os
import resource
import statistics
import time
from types import SimpleNamespace

import psutil

import slicerl
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import SandboxSpec

REPEATS = 40


def cpu_seconds() -> float:
    """Returns the CPU time of this process, and of its descendants that have ended."""
    return sum(os.times()[:4])


async def one_at_a_time(sandboxes: Sandboxes) -> dict[str, float]:
    """Returns medians in milliseconds, and the mean CPU time of a sandbox's whole life."""
    first, further, graded = [], [], []
    before = cpu_seconds()
    for _ in range(REPEATS):
        began = time.perf_counter()
        async with sandboxes.open() as box:
            await box.allow("http://127.0.0.1:8000/v1")  # As for an episode's endpoint.
            assert (await box.run("echo hi")).output == "hi\n"
            first.append(time.perf_counter() - began)
            began = time.perf_counter()
            await box.run("echo hi")
            further.append(time.perf_counter() - began)
    cpu = (cpu_seconds() - before) / REPEATS
    policy = SimpleNamespace(sandboxes=sandboxes)
    for _ in range(REPEATS):
        began = time.perf_counter()
        assert (await slicerl.run_tests(policy, "def f(): return 1", "assert f() == 1")).reward
        graded.append(time.perf_counter() - began)
    times = {"start_and_run": first, "further_command": further, "run_tests": graded}
    medians = {f"{name}_ms": 1000 * statistics.median(each) for name, each in times.items()}
    return medians | {"cpu_ms": 1000 * cpu}


async def many_at_once(sandboxes: Sandboxes, count: int) -> dict[str, float]:
    all_open, measured = asyncio.Barrier(count + 1), asyncio.Event()

    async def hold(number: int) -> None:
        async with sandboxes.open() as box:
            await box.write("mine", str(number))
            await all_open.wait()
            await measured.wait()
            assert await box.read("mine") == str(number)

    began = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number in range(count):
            group.create_task(hold(number))
        await all_open.wait()
        seconds = time.perf_counter() - began
        memory = [one.memory_info() for one in psutil.Process().children(recursive=True)]
        measured.set()
    private = sum(one.rss - one.shared for one in memory)
    return {"open": count, "seconds_to_open_all": seconds, "mib_each": private / count / 2**20}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--open", type=int, default=256, help="how many to hold at once")
    count = parser.parse_args().open
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # As a worker does.
    sandboxes = Sandboxes(SandboxSpec.of(slicerl.Config()))
    figures = await one_at_a_time(sandboxes) | await many_at_once(sandboxes, count)
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    asyncio.run(main())
