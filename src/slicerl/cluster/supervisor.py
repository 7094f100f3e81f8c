"""Keeps the buffer, the learner and the rollout workers running on Ray, through failures."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import NoReturn, cast

import cloudpickle
import ray
from ray.actor import ActorHandle

from slicerl.cluster.buffer import DriverEnd
from slicerl.cluster.calls import outcome
from slicerl.cluster.gang import RayGang, Relieved
from slicerl.cluster.handshake import Briefing
from slicerl.cluster.placement import LEARNER, TEACHER, Placed, Placement
from slicerl.cluster.rollout_actor import Controller
from slicerl.cluster.slices import NoSliceError
from slicerl.cluster.watchdog import watch
from slicerl.concurrency import until_done
from slicerl.envs.protocol import Environment
from slicerl.errors import LostError, RunError
from slicerl.learner import evaluations
from slicerl.learner.client import LearnerHost
from slicerl.learner.controller import Learner, Training
from slicerl.replay.service import BufferService
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import Record
from slicerl.types import Problem
from slicerl.worker.job import Job

_PULSE_SECONDS = 5.0

log = logging.getLogger(__name__)


async def run(training: Training, env: Environment) -> None:
    """The learner's controller runs here, in the driver, which owns the run directory."""
    supervisor = _Supervisor(training.job, env, training.journal)
    with contextlib.closing(supervisor):
        await until_done(supervisor.learn(training), *map(training.beside, supervisor.parts()))


async def evaluate(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Only the rollout workers are placed."""
    supervisor = _Supervisor(job, env, None)
    buffer = cast(BufferService, supervisor.buffer)
    with contextlib.closing(supervisor):
        evaluation = evaluations.evaluate(problems, job.config, buffer)
        return await until_done(evaluation, *supervisor.parts())


class _Supervisor:
    def __init__(self, job: Job, env: Environment, journal: Journal | None) -> None:
        self._journal = journal
        self._cluster = dataclasses.replace(job.config.cluster, rollout_workers=job.rollout_workers)
        self._briefing = Briefing.of_driver(compare_source=self._cluster.learner_slice is not None)
        self._job = cloudpickle.dumps(job)
        self._env = cloudpickle.dumps(env)
        # An evaluation writes nothing.
        compile_cache = f"{job.config.run_dir}/compiled" if journal else None
        teacher_slice = job.config.teacher.slice if job.teacher else None
        self._placement = Placement(self._cluster, compile_cache, teacher_slice)
        self._teacher = Relieved[LearnerHost]() if teacher_slice else None
        self._teacher_job = job.teacher
        self.buffer = DriverEnd(job.config)
        self._placed: set[int] = set()
        self._failures: Counter[tuple[int, int]] = Counter()
        """By worker and newest checkpoint, so that many slices may be preempted at once."""
        self._announce = log.info if self._cluster.learner_slice else log.debug

    def parts(self) -> list[Coroutine[None, None, None]]:
        """What keeps the rollout workers, the teacher and the buffer going."""
        workers = [self._roll_out(worker) for worker in range(1, self._cluster.rollout_workers + 1)]
        teachers = [self._teach(self._teacher)] if self._teacher else []
        return [*workers, *teachers, self.buffer.guard(), self._placement.run()]

    def close(self) -> None:
        ray.kill(self.buffer.actor)

    async def learn(self, training: Training) -> None:
        cause = None
        while True:
            try:
                async with self._placement.hosts(LEARNER, "the learner") as placed:
                    gang = RayGang[LearnerHost](placed.members, self._cluster)
                    with contextlib.closing(gang):
                        gang.guard(placed.watch())
                        self.buffer.check_learner = gang.check
                        await gang.start("learner", self._job, self._briefing)
                        self._announce("The learner is up on %s.", placed.where)
                        while cause := await self._incarnation(training, gang, cause):
                            pass
                        return
            except LostError as error:
                cause = await self._count_failure(LEARNER, error)

    async def _incarnation(
        self, training: Training, gang: RayGang[LearnerHost], cause: str | None
    ) -> str | None:
        """Returns None when the run is done, or why it must roll back if the gang is still good."""
        try:
            # A failure never cancels it, which might leave a write to the run directory under way.
            buffer = cast(BufferService, self.buffer)
            await Learner(training, gang, buffer, self._teacher).run(cause)
        except LostError as error:
            await gang.settle()
            return await self._count_failure(LEARNER, error)
        return None

    async def _teach(self, teacher: Relieved[LearnerHost]) -> None:
        """A teacher holds nothing that could be lost, so the learner only waits for the next."""
        parcel = cloudpickle.dumps(self._teacher_job)
        while True:
            try:
                async with self._placement.hosts(TEACHER, "the teacher") as placed:
                    gang = RayGang[LearnerHost](placed.members, self._cluster)
                    with contextlib.closing(gang):
                        gang.guard(placed.watch())
                        await gang.start("learner", parcel, self._briefing)
                        await gang.call(LearnerHost.restore, None)
                        self._announce("The teacher is up on %s.", placed.where)
                        await teacher.serve(gang)
            except LostError as error:
                await self._count_failure(TEACHER, error)

    async def _roll_out(self, worker: int) -> None:
        for attempt in itertools.count():
            name = f"rollout-{worker - 1}" + (f".{attempt}" if attempt else "")
            try:
                async with self._placement.hosts(worker, name) as placed:
                    self._placed.add(worker)
                    await self._control(name, placed)
            except LostError as error:
                self._placed.discard(worker)
                await self.buffer.retire(name)
                await self._count_failure(worker, error)
            except NoSliceError:
                if not self._placed:
                    raise
                log.warning(
                    "There is still no slice for %s. The run goes on with the other rollout "
                    "workers.",
                    name,
                )

    async def _control(self, name: str, placed: Placed) -> None:
        who = f"the controller of {name}"
        controller = Controller.spawn(name=f"slicerl/{name}/controller", **placed.first_host)

        async def work() -> None:
            await outcome(
                controller.start.remote(name, self._briefing, self._job, self._env, placed.members),
                who,
            )
            self._announce("%s is up on %s.", name, placed.where)
            await until_done(
                outcome(controller.run.remote(self.buffer.actor), who),
                self._feel_pulse(controller, who),
            )

        try:
            await until_done(work(), watch(controller, who, self._cluster), placed.watch())
        finally:
            ray.kill(controller)

    async def _feel_pulse(self, controller: ActorHandle, who: str) -> NoReturn:
        minutes = self._cluster.call_timeout_minutes
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            try:
                await asyncio.wait_for(outcome(controller.pulse.remote(), who), 60 * minutes)
            except TimeoutError:
                cause = f"{who} was blocked for cluster.call_timeout_minutes ({minutes:g})"
                raise LostError(f"{cause}, as by an env.play that never awaits") from None

    async def _count_failure(self, worker: int, error: LostError) -> str:
        """Records it and returns its cause, or ends the run if failures allow no progress."""
        journal = self._journal
        cause = f"{str(error)[0].upper()}{str(error)[1:]}."
        step = journal.saved_step if journal else 0
        self._failures[worker, step] += 1
        count = self._failures[worker, step]
        if count > self._cluster.max_restarts:
            raise RunError(
                f"{cause} That is failure number {count} of this worker with no step saved in "
                f"between, and cluster.max_restarts is {self._cluster.max_restarts}. Run the same "
                "command again to resume."
            ) from error
        if worker == LEARNER:
            log.warning("%s Rolling back to step %d.", cause, step)
        else:
            dealt = "It" if worker == TEACHER else "Its open tickets are dealt again, and it"
            log.warning("%s %s is replaced.", cause, dealt)
            if journal:
                await asyncio.to_thread(journal.write_failure, cause)
        return cause
