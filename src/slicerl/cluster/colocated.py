"""The engines that share one host's devices, and therefore one process. It needs no Ray.

They have one budget of memory, run one program at a time, and pass weights on the devices. Debug
mode holds them in the driver, and local mode in one actor.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from slicerl.devices.mesh import describe
from slicerl.errors import raise_all
from slicerl.learner.budget import divide
from slicerl.learner.engine import LearnerEngine
from slicerl.plan.fit import check_shared_fit
from slicerl.sampler.engine import SamplerEngine
from slicerl.weights.device_store import DeviceStore
from slicerl.worker.gang import LONG_RUNNING
from slicerl.worker.job import Job
from slicerl.worker.memory import Role, explaining_memory

_LEARNER = 0


class ColocatedEngines:
    """A job's engines, by their workers' numbers: the learner is 0, and samplers count from 1.

    There is no learner unless it `trains`. A reward model then takes its place.
    """

    def __init__(self, job: Job, devices: Sequence[jax.Device], *, trains: bool = True) -> None:
        hardware = describe(devices)
        raise_all(check_shared_fit(job, hardware, trains=trains))
        self._job = job
        self._learner_job = job if trains else job.teacher
        self._devices = list(devices)
        self._budget = divide(job, hardware, trains=trains)
        self._store = DeviceStore()
        self._thread = ThreadPoolExecutor(1, "slicerl-engines")
        self._beside = ThreadPoolExecutor(thread_name_prefix="slicerl-long-calls")
        self._seconds: dict[int, float] = defaultdict(float)
        """How long each worker's finished calls have held the devices."""
        self._under_way: tuple[int, float] | None = None
        """The worker whose call holds the devices, and since when."""
        self.engines: dict[int, Any] = {}
        for worker in range(_LEARNER if trains or job.teacher else 1, 1 + job.rollout_workers):
            self._build(worker)

    def submit(
        self, worker: int, method: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Future[Any]:
        """Queues a call of a worker's engine. Calls that run programs take turns, in order."""

        def run() -> Any:
            if method == "profile" and worker != _LEARNER:
                return None  # A process has one profile, and the learner's covers every engine.
            with explaining_memory(_role(worker), method, shares_devices=len(self.engines) > 1):
                return getattr(self.engines[worker], method)(*args, **kwargs)

        def in_turn() -> Any:
            began = time.monotonic()
            self._under_way = worker, began
            try:
                return run()
            finally:
                self._under_way = None
                self._seconds[worker] += time.monotonic() - began

        if any(method == other.__name__ for other in LONG_RUNNING):
            return self._beside.submit(run)
        return self._thread.submit(in_turn)

    def renew(self, worker: int) -> None:
        """Replaces a sampler's engine, whose requests are those of a controller that is lost."""
        self._thread.submit(self._build, worker).result()

    def others_seconds(self, worker: int) -> float:
        """Returns how long the other workers' calls have held the devices so far."""
        seconds = dict(self._seconds)
        if under_way := self._under_way:
            holder, began = under_way
            seconds[holder] = seconds.get(holder, 0) + time.monotonic() - began
        return sum(held for other, held in seconds.items() if other != worker)

    def close(self) -> None:
        """Waits for the calls under way, and frees the devices' memory."""
        self._thread.shutdown(cancel_futures=True)
        self._beside.shutdown()
        self.engines.clear()
        self._store = DeviceStore()

    def _build(self, worker: int) -> None:
        if self.engines.pop(worker, None):
            gc.collect()  # The devices have no room for two caches.
        job, devices, budget = self._job, self._devices, self._budget
        with explaining_memory(_role(worker), "start", shares_devices=True):
            if worker == _LEARNER:
                job = self._learner_job or job
                self.engines[worker] = LearnerEngine(job, devices, self._store, 1, budget.learner)
            else:
                self.engines[worker] = SamplerEngine(job, devices, self._store, budget.sampler)


def _role(worker: int) -> Role:
    return "learner" if worker == _LEARNER else "sampler"
