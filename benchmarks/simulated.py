"""Engines that only wait for a modelled time, for the real controllers and buffer to drive."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.learner.client import LearnerFacts, PassMetrics
from slicerl.learner.sizes import LearnerSizes
from slicerl.preflight.check import Findings, check
from slicerl.sampler.requests import Command, DispatchResult, Request
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Problem, Split, Version
from slicerl.worker.job import Job


@dataclass(frozen=True)
class Costs:
    """Modelled times in seconds. A decode step takes as long however many slots are live."""

    decode_step: float
    trained_token: float
    transfer: float
    median_length: float
    length_spread: float = 0.8
    """The standard deviation of a length's logarithm."""


class Lengths:
    """A task whose reward is the reply's length, so that every group has signal."""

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
    async def call(self, method: Callable[..., object], *args: object) -> list[object]:
        return [await getattr(self, method.__name__)(*args)]

    async def _nothing(self, *_: Any) -> tuple:
        return ()


class SimulatedSampler(_Gang):
    def __init__(self, job: Job, costs: Costs) -> None:
        self._costs = costs
        self._sizes = sampler_sizes(job, Hardware("tpu", 1, memory=2**50))
        self._scheduler = Scheduler(self._sizes, (), detokenize=str)
        self._version = Version(0, 0)

    async def slots(self) -> int:
        return self._sizes.slots

    async def stage(self, _: Any) -> None:
        await asyncio.sleep(self._costs.transfer)

    async def swap(self, version: Version) -> None:
        self._version = version

    async def run(self, command: Command) -> DispatchResult:
        began = time.monotonic()
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(self._shortened(request))
        (work,) = self._scheduler.schedule(self._version)
        progress = self._scheduler.progress()
        steps = 0
        for running in work.decodes:
            count = min(self._sizes.decode_steps, running.remaining)
            steps = max(steps, count)
            progress.sampled_tokens += count
            tokens = [100] * count
            if reply := self._scheduler.record(running, tokens, [-1.0] * count, self._version):
                progress.replies.append(reply)
        await asyncio.sleep(steps * self._costs.decode_step - (time.monotonic() - began))
        return progress

    def _shortened(self, request: Request) -> Request:
        params = request.params
        factor = np.random.default_rng(params.seed).lognormal(0, self._costs.length_spread)
        length = min(int(self._costs.median_length * factor) + 1, params.max_new_tokens)
        shortened = dataclasses.replace(params, max_new_tokens=length)
        return dataclasses.replace(request, params=shortened)


def trained(batches: list) -> PassMetrics:
    """Returns the metrics of a pass that only counts its tokens."""
    tokens = sum(int((batch.sequence > 0).sum()) for batch in batches)
    zeros = dict.fromkeys(["loss", "grad_norm", "clipped", "kl", "mismatch_kl"], 0.0)
    return PassMetrics(trained_tokens=tokens, mismatch_by_lag={}, own={}, routing={}, **zeros)


class SimulatedLearner(_Gang):
    restore = snapshot = save = set_aside = zero_grad = _Gang._nothing

    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    async def facts(self) -> LearnerFacts:
        return LearnerFacts(LearnerSizes(MeshShape(1, 1, 1), (8192,)), False, data_shards=(0,))

    async def upload(self, *_: Any) -> tuple:
        await asyncio.sleep(self._costs.transfer)
        return ()

    async def forward_backward(self, batches: list, *_: Any) -> PassMetrics:
        metrics = trained(batches)
        await asyncio.sleep(metrics.trained_tokens * self._costs.trained_token)
        return metrics

    async def repeat_good_batch(self) -> None:
        return None

    async def optim_step(self, *_: Any) -> bool:
        return True
