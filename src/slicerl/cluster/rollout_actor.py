"""The process of a rollout worker and the user's environment, on the first host of its slice."""

import os
from collections.abc import Sequence
from typing import Any

from slicerl.cluster.buffer import WorkerEnd
from slicerl.cluster.calls import reporting
from slicerl.cluster.gang import Member, RayGang
from slicerl.cluster.handshake import Briefing, unpack
from slicerl.cluster.watchdog import Watched
from slicerl.concurrency import until_done
from slicerl.sampler.client import SamplerHost


def _give_up() -> None:
    """The supervisor then replaces this worker, and its tickets are dealt again."""
    os._exit(1)


class Controller(Watched):
    async def start(
        self, name: str, briefing: Briefing, job: bytes, env: bytes, members: Sequence[Member]
    ) -> None:
        self._name = name
        briefing.adopt(name)
        # An environment that uses JAX must not claim this host's chips.
        os.environ["JAX_PLATFORMS"] = "cpu"
        self._job = unpack(job, name)
        self._env = unpack(env, name)
        self._gang: RayGang[SamplerHost] = RayGang(members, self._job.config.cluster)
        await self._gang.start("sampler", job, briefing)

    async def run(self, buffer: Any) -> None:
        # After the briefing, since clients of the Hub and of buckets read variables on import.
        from slicerl.rollout.controller import RolloutWorker

        end: Any = WorkerEnd(buffer)
        with reporting(self._name):
            worker = RolloutWorker(self._name, self._job, self._env, self._gang, end, _give_up)
            await until_done(worker.run(), self._gang.failure())

    async def pulse(self) -> None:
        """Unlike `ping`, this needs the event loop that the environment runs on."""
