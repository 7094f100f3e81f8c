"""What two cores cannot show with real engines: the gain from lag, and a very long run.

Both are simulated. The buffer actor, controllers and scheduler are real, and the engines only wait.
"""

import argparse
import asyncio
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import psutil
from simulated import Costs, SimulatedLearner, SimulatedSampler, prepare

from slicerl.checkpoints.journal import Journal
from slicerl.cluster.connection import private_ray
from slicerl.concurrency import until_done
from slicerl.devices.backend import keep_freed_memory
from slicerl.learner.controller import Learner
from slicerl.learner.training import Training
from slicerl.replay.schedule import Schedule
from slicerl.rollout.controller import RolloutWorker
from slicerl.rollout.runner import LoopThread
from slicerl.rundir.claim import Claim

FAST_FORWARD = 12


async def simulate(given: dict[str, Any], costs: Costs, on_step: Callable[[dict], None]) -> None:
    from slicerl.cluster.buffer import DriverBufferClient, WorkerBufferClient

    with tempfile.TemporaryDirectory() as run_dir, Claim(run_dir) as claim, LoopThread() as loop:
        found = prepare(given | {"run_dir": run_dir, "cluster.mode": "debug"})
        job, config, buffer = found.job, found.job.config, DriverBufferClient(found.job.config)
        schedule = functools.partial(
            Schedule, found.env, found.problems["train"], 0, config.sampling.prompts_per_step
        )
        training = Training(job, schedule, [], Journal(job, claim, found.identity), on_step, print)
        workers = [
            RolloutWorker(
                str(number),
                job,
                found.env,
                SimulatedSampler(job, costs),
                WorkerBufferClient(buffer.actor),
                loop,  # The simulated workers share this process, and so do their episodes.
            )
            for number in range(config.cluster.rollout_workers)
        ]
        await until_done(
            Learner(training, SimulatedLearner(costs), buffer).run(), *(w.run() for w in workers)
        )


def processes() -> dict[str, psutil.Process]:
    driver = psutil.Process()
    (buffer,) = [
        child for child in driver.children(recursive=True) if child.name().startswith("ray::Buffer")
    ]
    return {"driver": driver, "buffer": buffer}


def lags() -> None:
    """Times the same learner and two workers of 128 slots at each value of `replay.max_lag`."""
    costs = Costs(0.02 / FAST_FORWARD, 1 / 9000 / FAST_FORWARD, 1 / FAST_FORWARD, median_length=400)
    given = {
        "sampling.prompts_per_step": 32,
        "sampling.max_new_tokens": 2048,
        "sampling.slots": 128,
        "cluster.rollout_workers": 2,
    }
    synchronous = None
    for lag in (0, 1, 2, 4, 8):
        rows: list[dict] = []
        warm_up = 4 if lag else 1
        steps = warm_up + (12 if lag else 4)
        with private_ray():
            asyncio.run(
                simulate(given | {"replay.max_lag": lag, "steps": steps}, costs, rows.append)
            )
        seconds, waited = (
            statistics.fmean(row[name] for row in rows[warm_up:])
            for name in ("step_seconds", "learner_wait_seconds")
        )
        synchronous = synchronous or seconds
        figures = {
            "step_seconds": seconds * FAST_FORWARD,
            "speed_up": synchronous / seconds,
            "idle": waited / seconds,
        }
        print(json.dumps({"max_lag": lag, **figures}), flush=True)


def long_run(steps: int = 10_000) -> None:
    marks = [time.monotonic()]

    def on_step(row: dict) -> None:
        if (row["step"] + 1) % 1000 == 0:
            marks.append(time.monotonic())
            memory = {
                f"{name}_mib": process.memory_info().rss >> 20
                for name, process in processes().items()
            }
            print(
                json.dumps(
                    {"step": row["step"] + 1, "ms_per_step": marks[-1] - marks[-2], **memory}
                ),
                flush=True,
            )

    given = {
        "steps": steps,
        "sampling.prompts_per_step": 1,
        "sampling.group_size": 2,
        "checkpoint_every": 100,
    }
    with private_ray():
        asyncio.run(simulate(given, Costs(0, 0, 0, median_length=8), on_step))


if __name__ == "__main__":
    parts = {"lags": lags, "long-run": long_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    keep_freed_memory()  # As a run does.
    parts[parser.parse_args().part]()
