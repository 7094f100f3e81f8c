"""Engines that only wait for a modelled time, for the real controllers and buffer actor to drive."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.learner.sizes import LearnerSizes
from slicerl.preflight.check import Findings, check
from slicerl.sampler.requests import Command, Progress
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Problem, Split, Version
from slicerl.worker.job import Job


@dataclass(frozen=True)
class Costs:
    """In seconds. A decode step takes as long however many slots are live, since the weights set its pace."""

    decode_step: float
    trained_token: float
    transfer: float
    median_length: float
    length_spread: float = 0.8
    """The standard deviation of a length's logarithm."""


class Lengths:
    """The reward is the reply's length, so groups have signal."""

    def problems(self, split: Split) -> list[Problem]:
        return [
            Problem(str(n), [{"role": "user", "content": f"Problem {n}"}])
            for n in range(500 * (split == "train"))
        ]

    async def play(self, problem: Problem, policy: Any) -> float:
        return len(await policy.reply(problem.messages))


def prepare(settings: dict[str, Any]) -> Findings:
    found = check(settings | {"alarms.no_signal_steps": 0}, Lengths())
    if found.errors:
        raise found.errors[0]
    return found


class _Gang:
    async def call(self, method: str, *args: Any) -> list[Any]:
        return [await getattr(self, method)(*args)]

    async def _nothing(self, *_: Any) -> tuple:
        return ()


class SimulatedSampler(_Gang):
    def __init__(self, job: Job, costs: Costs) -> None:
        self._costs = costs
        self._sizes = sampler_sizes(job, Hardware("tpu", 1, memory=2**50))
        self._scheduler = Scheduler(self._sizes, ())
        self._version = Version(0, 0)

    async def slots(self) -> int:
        return self._sizes.slots

    async def stage(self, _: Any) -> None:
        await asyncio.sleep(self._costs.transfer)

    async def swap(self, version: Version) -> None:
        self._version = version

    async def run(self, command: Command) -> Progress:
        began, costs = time.monotonic(), self._costs
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            length = costs.median_length * np.random.default_rng(request.seed).lognormal(
                0, costs.length_spread
            )
            self._scheduler.submit(
                dataclasses.replace(
                    request, max_new_tokens=min(int(length) + 1, request.max_new_tokens)
                )
            )
        self._scheduler.schedule(self._version)
        replies, counts = [], [0]
        for slot in list(self._scheduler.running.values()):
            counts.append(
                min(self._sizes.decode_steps, slot.request.max_new_tokens - len(slot.reply.tokens))
            )
            replies.append(
                self._scheduler.record(slot, [100] * counts[-1], [-1.0] * counts[-1], self._version)
            )
        await asyncio.sleep(max(counts) * costs.decode_step - (time.monotonic() - began))
        return Progress(
            list(filter(None, replies)), sum(counts), max(counts) * self._sizes.slots, 0
        )


class SimulatedLearner(_Gang):
    restore = snapshot = save = is_exact = _Gang._nothing

    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    async def sizes(self) -> LearnerSizes:
        return LearnerSizes(MeshShape(1, 1, 1), (8192,), 512)

    async def upload(self) -> tuple:
        await asyncio.sleep(self._costs.transfer)
        return ()

    async def train(self, batches: list, *_: Any) -> dict[str, Any]:
        tokens = sum(int((batch.sequence > 0).sum()) for batch in batches)
        await asyncio.sleep(tokens * self._costs.trained_token)
        return {"updated": True, "trained_tokens": tokens}
