"""Debug mode: the same controllers and engines in one process, each a gang of one. No Ray."""

import asyncio
import contextlib
import gc
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Concatenate

from slicerl.concurrency import until_done
from slicerl.devices.backend import start_devices
from slicerl.envs.protocol import Environment
from slicerl.learner import evaluations
from slicerl.learner.client import LearnerHost
from slicerl.learner.controller import Learner
from slicerl.learner.own_loop.verbs import Verbs
from slicerl.learner.training import Training
from slicerl.replay.service import BufferService
from slicerl.rollout.controller import RolloutWorker
from slicerl.rollout.runner import LoopThread
from slicerl.rundir.records import Record
from slicerl.sampler.client import SamplerHost
from slicerl.types import Problem
from slicerl.worker.job import Job

if TYPE_CHECKING:
    from slicerl.cluster.colocated import ColocatedEngines


class LocalGang[Engine]:
    """A gang of one engine in this process."""

    def __init__(self, engines: "ColocatedEngines", worker: int) -> None:
        self._engines = engines
        self._worker = worker

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        call = self._engines.submit(self._worker, method.__name__, args, kwargs)
        return [await asyncio.wrap_future(call)]


async def run(training: Training, env: Environment) -> None:
    """Trains until the run ends."""
    with Process(training.job, trains=True) as process:
        learner = Learner(training, process.learner(), process.buffer)
        workers = map(training.beside, process.rollout_workers(env))
        await until_done(learner.run(), *workers)


async def run_own_loop(verbs: Verbs) -> None:
    """Takes a trainer's calls until it is cancelled."""
    gc.collect()  # An earlier trainer's engines are in cycles, and still hold device memory.
    with Process(verbs.job, trains=True) as process:
        gangs = map(process.sampler, range(verbs.job.rollout_workers))
        samplers = (verbs.beside(verbs.pool.serve(gang)) for gang in gangs)
        await until_done(verbs.run(process.learner()), *samplers)


async def evaluate(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Evaluates the job's model on `problems`."""
    with Process(job) as process:
        scorer = process.learner() if job.teacher else None
        if scorer:
            await scorer.call(LearnerHost.restore, None)
        evaluation = evaluations.evaluate(problems, job, process.buffer, scorer)
        return await until_done(evaluation, *process.rollout_workers(env))


class Process(contextlib.ExitStack):
    """Makes the workers of debug mode, and holds what they share."""

    def __init__(self, job: Job, *, trains: bool = False) -> None:
        super().__init__()
        self._job = job
        devices = start_devices(job.config.cluster.platform)
        from slicerl.cluster.colocated import ColocatedEngines  # Only once JAX has a platform.

        self._engines = ColocatedEngines(job, devices, trains=trains)
        self.callback(self._engines.close)
        self._episodes = self.enter_context(LoopThread())
        self.buffer = BufferService(job.config)

    def learner(self) -> LocalGang[LearnerHost]:
        return LocalGang(self._engines, 0)

    def sampler(self, number: int = 0) -> LocalGang[SamplerHost]:
        return LocalGang(self._engines, 1 + number)

    def rollout_workers(self, env: Environment) -> list[Coroutine[None, None, None]]:
        workers = []
        for number in range(self._job.rollout_workers):
            gang = self.sampler(number)
            name = f"rollout-{number}"
            worker = RolloutWorker(name, self._job, env, gang, self.buffer, self._episodes)
            workers.append(worker.run())
        return workers
