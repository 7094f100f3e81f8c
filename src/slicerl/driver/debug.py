"""Debug mode: the same controllers and engines in one process, each engine a gang of one. No Ray."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from slicerl.devices.backend import configure_jax
from slicerl.envs.protocol import Environment
from slicerl.learner import evaluator
from slicerl.learner.controller import Learner, Training
from slicerl.replay.service import BufferService
from slicerl.rollout.controller import RolloutWorker
from slicerl.rundir.records import Record
from slicerl.types import Problem
from slicerl.worker.job import Job
from slicerl.worker.tasks import until_done

_ALIGNMENT = 64


class LocalGang:
    """Engines share one thread, since they share the devices. The event loop stays free for graders and Ctrl-C."""

    def __init__(self, engine: object, thread: ThreadPoolExecutor) -> None:
        self._engine, self._thread = engine, thread

    async def call(self, method: str, *args: Any) -> list[Any]:
        return [
            await asyncio.wrap_future(self._thread.submit(getattr(self._engine, method), *args))
        ]


class LocalStore:
    def put(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [_aligned_copy(array) for array in arrays]

    def get(self, handle: list[np.ndarray]) -> list[np.ndarray]:
        return handle


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """On CPU, JAX takes over aligned memory without copying it again."""
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy


async def run(training: Training, env: Environment) -> None:
    with _Process(training.job) as process:
        learner = Learner(training, process.gang("learner"), process.buffer)
        await until_done(learner.run(), *process.rollout_workers(env))


async def evaluate(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    with _Process(job) as process:
        return await until_done(
            evaluator.evaluate(problems, process.buffer), *process.rollout_workers(env)
        )


class _Process(contextlib.ExitStack):
    """What the workers of this one process share."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._store, self.buffer = job, LocalStore(), BufferService(job.config)
        self._devices = configure_jax(job.config.cluster.platform).devices()
        self._thread = self.enter_context(ThreadPoolExecutor(1, "slicerl-engines"))

    def gang(self, role: str) -> LocalGang:
        # Imported only now that JAX has its platform.
        from slicerl.learner.engine import LearnerEngine
        from slicerl.sampler.engine import SamplerEngine

        kind = LearnerEngine if role == "learner" else SamplerEngine
        return LocalGang(kind(self._job, self._devices, self._store), self._thread)

    def rollout_workers(self, env: Environment) -> list[Coroutine[Any, Any, None]]:
        names = [f"rollout-{number}" for number in range(self._job.config.cluster.rollout_workers)]
        return [
            RolloutWorker(name, self._job, env, self.gang("sampler"), self.buffer).run()
            for name in names
        ]
