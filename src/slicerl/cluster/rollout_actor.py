"""The process of a rollout worker's controller, on the first host of its slice."""

import gc
import os
from collections.abc import Sequence
from typing import Any

from slicerl.cluster.buffer import WorkerBufferClient
from slicerl.cluster.calls import reporting
from slicerl.cluster.gang import Member, RayGang
from slicerl.cluster.handshake import Handshake, unpack
from slicerl.cluster.watchdog import Watched
from slicerl.concurrency import until_done
from slicerl.sampler.client import SamplerHost


class Controller(Watched):
    """The Ray actor that holds a `RolloutWorker`. Users' code runs in its child processes."""

    async def start(
        self, name: str, handshake: Handshake, job: bytes, env: bytes, members: Sequence[Member]
    ) -> None:
        self._name = name
        handshake.adopt(name)
        # An environment that uses JAX must not claim this host's chips.
        os.environ["JAX_PLATFORMS"] = "cpu"
        # Python's default of 700 has cheap episodes spend a tenth of their time here collecting.
        gc.set_threshold(10_000)
        self._job = unpack(job, name)
        self._env = unpack(env, name)
        self._gang: RayGang[SamplerHost] = RayGang(members, self._job.config.cluster)
        await self._gang.start("sampler", job, handshake)

    async def run(self, buffer: Any) -> None:
        # After the handshake, since clients of the Hub and of buckets read variables on import.
        from slicerl.rollout.controller import RolloutWorker

        has_slices = self._job.config.cluster.learner_slice is not None
        end: Any = WorkerBufferClient(buffer, learner_has_slices=has_slices)
        with reporting(self._name):
            worker = RolloutWorker(self._name, self._job, self._env, self._gang, end)
            await until_done(worker.run(), self._gang.failure())

    async def pulse(self) -> None:
        """Returns at once. Unlike `ping`, it shows that the event loop is not blocked."""
