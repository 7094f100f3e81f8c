"""Debug mode: the same controllers and engines in one process, each a gang of one. No Ray."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate

import numpy as np

from slicerl.concurrency import until_done
from slicerl.devices.backend import start_devices
from slicerl.envs.protocol import Environment
from slicerl.learner import evaluations
from slicerl.learner.client import LearnerHost
from slicerl.learner.controller import Learner
from slicerl.learner.training import Training
from slicerl.replay.service import BufferService
from slicerl.rollout.controller import RolloutWorker
from slicerl.rollout.runner import LoopThread
from slicerl.rundir.records import Record
from slicerl.sampler.client import SamplerHost
from slicerl.types import Problem
from slicerl.weights.pieces import empty_aligned
from slicerl.worker.gang import LONG_RUNNING
from slicerl.worker.job import Job


class LocalGang[Engine]:
    """A gang of one engine in this process. Engines share one thread, as they do devices."""

    def __init__(self, engine: Engine, thread: ThreadPoolExecutor) -> None:
        self._engine = engine
        self._thread = thread

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        bound = getattr(self._engine, method.__name__)
        if method in LONG_RUNNING:
            return [await asyncio.to_thread(bound, *args, **kwargs)]
        return [await asyncio.wrap_future(self._thread.submit(bound, *args, **kwargs))]


class LocalStore:
    """Passes published weights between engines in this process, as copies in host memory."""

    def put(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [_aligned_copy(array) for array in arrays]

    def get(self, handles: Sequence[list[np.ndarray]]) -> list[list[np.ndarray]]:
        return list(handles)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = empty_aligned(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


async def run(training: Training, env: Environment) -> None:
    """Trains until the run ends."""
    with Process(training.job) as process:
        learner = Learner(training, process.learner(), process.buffer)
        workers = map(training.beside, process.rollout_workers(env))
        await until_done(learner.run(), *workers)


async def evaluate(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Evaluates the job's model on `problems`."""
    with Process(job) as process:
        evaluation = evaluations.evaluate(problems, job.config, process.buffer)
        return await until_done(evaluation, *process.rollout_workers(env))


class Process(contextlib.ExitStack):
    """Makes the workers of debug mode, and holds what they share.

    Engines are imported late, once JAX has a platform.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._store = LocalStore()
        self._devices = start_devices(job.config.cluster.platform)
        self._thread = self.enter_context(ThreadPoolExecutor(1, "slicerl-engines"))
        self._episodes = self.enter_context(LoopThread())
        self.buffer = BufferService(job.config)

    def learner(self) -> LocalGang[LearnerHost]:
        from slicerl.learner.engine import LearnerEngine

        return LocalGang(LearnerEngine(self._job, self._devices, self._store), self._thread)

    def sampler(self) -> LocalGang[SamplerHost]:
        from slicerl.sampler.engine import SamplerEngine

        return LocalGang(SamplerEngine(self._job, self._devices, self._store), self._thread)

    def rollout_workers(self, env: Environment) -> list[Coroutine[None, None, None]]:
        workers = []
        for number in range(self._job.rollout_workers):
            name = f"rollout-{number}"
            worker = RolloutWorker(
                name, self._job, env, self.sampler(), self.buffer, self._episodes
            )
            workers.append(worker.run())
        return workers
