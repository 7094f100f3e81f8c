"""Keeps the buffer, the learner, the teacher and the rollout workers running on Ray.

Each worker has a loop that places it on hosts, runs it until it is lost, and places it again. A
lost rollout worker or teacher is only replaced. A lost learner or buffer rolls the run back to its
last checkpoint, which begins a new incarnation.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, NoReturn, cast

import cloudpickle
import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slicerl.checkpoints.journal import Journal
from slicerl.cluster.buffer import DriverBufferClient
from slicerl.cluster.calls import HungError, Options, on_node, outcome
from slicerl.cluster.gang import FailoverGang, Member, RayGang
from slicerl.cluster.handshake import Handshake
from slicerl.cluster.host import ColocatedHost, Host, HostSpec
from slicerl.cluster.rollout_actor import Controller
from slicerl.cluster.slices import NoSliceError, Reservation, SliceAllocator
from slicerl.cluster.watchdog import watch
from slicerl.concurrency import until_done
from slicerl.config import ClusterConfig
from slicerl.devices.backend import local_accelerators
from slicerl.devices.hardware import SliceType
from slicerl.devices.shares import is_colocated, local_shares, variables_for
from slicerl.envs.protocol import Environment
from slicerl.errors import LostError, RunError
from slicerl.learner import evaluations
from slicerl.learner.client import LearnerHost
from slicerl.learner.controller import Learner
from slicerl.learner.own_loop.verbs import Verbs
from slicerl.learner.training import Training
from slicerl.monitor.text import plural
from slicerl.replay.service import BufferService
from slicerl.rundir.records import Record
from slicerl.sampler.client import SamplerHost
from slicerl.sampler.pool import SamplerPool
from slicerl.types import Problem
from slicerl.worker.job import Job

type _Spawn = Callable[[str, HostSpec, Options], Member]
type _Incarnation = Callable[[RayGang[LearnerHost], str | None], Awaitable[None]]
"""Trains on these hosts from the last checkpoint. The text says why the one before it ended."""

_LEARNER = 0
"""Workers are known by number: the learner is 0, and the rollout workers count from 1."""
_TEACHER = -1
_SHARED_HOST = "the process of the engines"
_PULSE_SECONDS = 5.0
_CALLS_AT_ONCE = 6
"""For each engine: weights, routing records and a checkpoint move while a program runs."""

log = logging.getLogger(__name__)


async def run(training: Training, env: Environment) -> None:
    """Trains to the end. The learner's controller runs in this process, which owns the run."""
    supervisor = _Supervisor(training.job, env, training.journal)
    buffer = cast(BufferService, supervisor.buffer)

    async def train(gang: RayGang[LearnerHost], cause: str | None) -> None:
        await Learner(training, gang, buffer, supervisor.teacher).run(cause)

    with contextlib.closing(supervisor):
        background = map(training.beside, supervisor.background_tasks())
        await until_done(supervisor.run_learner(train), *background)


async def run_own_loop(verbs: Verbs) -> None:
    """Takes a trainer's calls until it is cancelled. The samplers are driven from this process."""
    supervisor = _Supervisor(verbs.job, verbs.pool, verbs.journal)

    async def take_calls(gang: RayGang[LearnerHost], cause: str | None) -> None:
        await verbs.run(gang, cause, gang.failure, supervisor.buffer.forget_relays)

    with contextlib.closing(supervisor):
        background = map(verbs.beside, supervisor.background_tasks())
        await until_done(supervisor.run_learner(take_calls), *background)


async def evaluate(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Evaluates a model on the problems, with rollout workers and no learner."""
    supervisor = _Supervisor(job, env, None)
    buffer = cast(BufferService, supervisor.buffer)
    with contextlib.closing(supervisor):
        evaluation = evaluations.evaluate(problems, job, buffer, supervisor.teacher)
        return await until_done(evaluation, *supervisor.background_tasks())


@dataclasses.dataclass(frozen=True)
class _PlacedWorker:
    """The host actors of one worker, which are ready to be started."""

    where: str
    """A description for the log."""
    members: Sequence[Member]
    first_host: Options
    """The options that place another actor on the first member's host."""
    watch: Callable[[], Coroutine[Any, Any, None]]
    """Raises LostError once a machine is taken away."""


class _Supervisor:
    """Owns the actors of one run or evaluation, and counts their failures.

    The rollout workers play the environment that is their `work`, or sample for that pool.
    """

    def __init__(self, job: Job, work: Environment | SamplerPool, journal: Journal | None) -> None:
        self._journal = journal
        self._cluster = dataclasses.replace(job.config.cluster, rollout_workers=job.rollout_workers)
        self._handshake = Handshake.of_driver(
            compare_source=self._cluster.learner_slice is not None
        )
        self._job = cloudpickle.dumps(job)
        self._work = work if isinstance(work, SamplerPool) else cloudpickle.dumps(work)
        self._unpickled_job = job
        # An evaluation writes nothing.
        compile_cache = f"{job.config.run_dir}/compiled" if journal else None
        teacher_slice = job.config.teacher.slice if job.teacher else None
        trains = journal is not None
        self._placement: Placement | _SharedPlacement
        if is_colocated(job.config, job.rollout_workers, trains=trains):
            self._placement = _SharedPlacement(self._cluster, trains)
        else:
            self._placement = Placement(self._cluster, compile_cache, teacher_slice)
        # With no learner to be beside, a reward model takes the learner's place.
        is_apart = job.teacher and (teacher_slice or not trains)
        self.teacher = FailoverGang[LearnerHost]() if is_apart else None
        self._teacher_place = _TEACHER if teacher_slice else _LEARNER
        self._teacher_role = job.teacher_role
        self._teacher_job = job if isinstance(self._placement, _SharedPlacement) else job.teacher
        self.buffer = DriverBufferClient(job.config)
        self._placed: set[int] = set()
        """The rollout workers that have hosts at present."""
        self._failures: Counter[tuple[int, int]] = Counter()
        """Counted for each worker and checkpoint, so that many slices may be preempted at once."""
        self._log_start = log.info if self._cluster.learner_slice else log.debug

    def background_tasks(self) -> list[Coroutine[None, None, None]]:
        """Returns the loops that keep everything but the learner running."""
        workers = map(self._run_rollout_worker, range(1, self._cluster.rollout_workers + 1))
        teachers = [self._run_teacher(self.teacher)] if self.teacher else []
        return [*workers, *teachers, self.buffer.guard(), self._placement.run()]

    def close(self) -> None:
        ray.kill(self.buffer.actor)

    async def run_learner(self, incarnation: _Incarnation) -> None:
        """Runs the learner until training is done, on new hosts whenever its own are lost."""
        cause = None
        while True:
            try:
                async with self._placement.hosts(_LEARNER, "the learner") as placed:
                    gang = RayGang[LearnerHost](placed.members, self._cluster)
                    with contextlib.closing(gang):
                        gang.guard(placed.watch())
                        self.buffer.check_learner = gang.check
                        await gang.start("learner", self._job, self._handshake)
                        await self._start_routing_stores(self._unpickled_job, gang)
                        self._log_start("The learner is up on %s.", placed.where)
                        while cause := await self._run_incarnation(incarnation, gang, cause):
                            pass
                        return
            except LostError as error:
                cause = await self._count_failure(_LEARNER, error)

    async def _start_routing_stores(self, job: Job, gang: RayGang[LearnerHost]) -> None:
        if self._cluster.learner_slice and job.architecture.experts:
            lifetime = job.config.replay.max_lag + job.config.replay.reuse_age
            self.buffer.learner_hosts = await gang.start_routing_stores(lifetime)

    async def _run_incarnation(
        self, incarnation: _Incarnation, gang: RayGang[LearnerHost], cause: str | None
    ) -> str | None:
        """Trains from the last checkpoint. `cause` says why the previous incarnation ended.

        Returns None if the run is done, or the cause of another rollback on the same hosts. Raises
        LostError if the hosts are lost.
        """
        try:
            # A failure reaches the learner through its calls. Cancelling it instead might leave a
            # write to the run directory under way.
            await incarnation(gang, cause)
        except LostError as error:
            await gang.settle()
            return await self._count_failure(_LEARNER, error)
        return None

    async def _run_teacher(self, teacher: FailoverGang[LearnerHost]) -> None:
        """Keeps a teacher running. It has no state to lose, so the learner just waits for it."""
        pickled_job = cloudpickle.dumps(self._teacher_job)
        role = self._teacher_role
        while True:
            try:
                async with self._placement.hosts(self._teacher_place, f"the {role}") as placed:
                    gang = RayGang[LearnerHost](placed.members, self._cluster)
                    with contextlib.closing(gang):
                        gang.guard(placed.watch())
                        await gang.start("learner", pickled_job, self._handshake)
                        await gang.call(LearnerHost.restore, None)
                        self._log_start("The %s is up on %s.", role, placed.where)
                        await teacher.serve(gang)
            except LostError as error:
                await self._count_failure(_TEACHER, error)

    async def _run_rollout_worker(self, worker: int) -> None:
        """Keeps one rollout worker running. Each replacement has a new name."""
        for attempt in itertools.count():
            name = f"rollout-{worker - 1}" + (f".{attempt}" if attempt else "")
            try:
                async with self._placement.hosts(worker, name) as placed:
                    self._placed.add(worker)
                    if isinstance(self._work, SamplerPool):
                        await self._run_sampler(name, placed, self._work)
                    else:
                        await self._run_controller(name, placed)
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

    async def _run_sampler(self, name: str, placed: _PlacedWorker, pool: SamplerPool) -> None:
        """Has a rollout worker's hosts sample for the pool, until they are lost."""
        gang = RayGang[SamplerHost](placed.members, self._cluster)
        with contextlib.closing(gang):
            gang.guard(placed.watch())
            await gang.start("sampler", self._job, self._handshake)
            self._log_start("%s is up on %s.", name, placed.where)
            await until_done(pool.serve(gang), gang.failure())

    async def _run_controller(self, name: str, placed: _PlacedWorker) -> None:
        """Runs a rollout worker's controller on its first host, until either is lost."""
        who = f"the controller of {name}"
        controller = Controller.spawn(name=f"slicerl/{name}/controller", **placed.first_host)

        async def work() -> None:
            arguments = name, self._handshake, self._job, self._work, placed.members
            await outcome(controller.start.remote(*arguments), who)
            self._log_start("%s is up on %s.", name, placed.where)
            await until_done(
                outcome(controller.run.remote(self.buffer.actor), who),
                self._watch_event_loop(controller, who),
            )

        try:
            await until_done(work(), watch(controller, who, self._cluster), placed.watch())
        finally:
            ray.kill(controller)

    async def _watch_event_loop(self, controller: ActorHandle, who: str) -> NoReturn:
        """Raises LostError if the controller's event loop is blocked for too long."""
        minutes = self._cluster.call_timeout_minutes
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            try:
                await asyncio.wait_for(outcome(controller.pulse.remote(), who), 60 * minutes)
            except TimeoutError:
                cause = f"{who} was blocked for cluster.call_timeout_minutes ({minutes:g})"
                example = "a grader that hangs while env.grader_processes is 0"
                raise LostError(f"{cause}, as by {example}") from None

    async def _count_failure(self, worker: int, error: LostError) -> str:
        """Reports a failure and returns its cause, or ends the run after too many in a row."""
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
        if worker == _LEARNER:
            log.warning("%s Rolling back to step %d.", cause, step)
        else:
            subject = "It" if worker == _TEACHER else "Its open tickets are dealt again, and it"
            log.warning("%s %s is replaced.", cause, subject)
            if journal:
                await asyncio.to_thread(journal.write_failure, cause)
        return cause


class Placement:
    """Starts workers' host actors: on slices of their own, or on a share of the driver's host."""

    def __init__(
        self,
        cluster: ClusterConfig,
        compile_cache: str | None,
        teacher_slice: str | None = None,
        host: type[Host] = Host,
    ) -> None:
        self._host = host
        self._slice_types = {_LEARNER: cluster.learner_slice, _TEACHER: teacher_slice}
        self._cluster = cluster
        self._compile_cache = compile_cache
        self._hangs: Counter[int] = Counter()
        self._slices = SliceAllocator(cluster.slice_timeout_minutes)
        self._attempts = itertools.count()
        self._variables: list[dict[str, str]] = []
        if not (cluster.learner_slice or cluster.rollout_slice):
            # Now, since a lost process may still hold its GPU's memory when the next one starts.
            shares = local_shares(cluster.platform, cluster.rollout_workers)
            self._variables = [variables_for(cluster.platform, share) for share in shares]

    async def run(self) -> None:
        if self._cluster.learner_slice:
            await self._slices.run()

    @contextlib.asynccontextmanager
    async def hosts(self, worker: int, name: str) -> AsyncIterator[_PlacedWorker]:
        """Yields new host actors. On every way out they are killed, and their slices released."""
        # The name that the actors have in Ray's dashboard.
        prefix = f"slicerl/{name.removeprefix('the ')}/{next(self._attempts)}"
        stack = contextlib.AsyncExitStack()

        def spawn(who: str, spec: HostSpec, options: Options) -> Member:
            label = f"{prefix}/host-{spec.rank}"
            actor = self._host.spawn(name=label, max_concurrency=_CALLS_AT_ONCE, **options)
            stack.callback(ray.kill, actor)
            # A call that seemed to hang may only be slow, and comes again after the rollback.
            return Member(who, actor, spec, patience=2 ** self._hangs[worker])

        slice_type = self._slice_types.get(worker, self._cluster.rollout_slice)
        try:
            async with stack:
                if slice_type is None:
                    yield self._on_this_host(worker, name, spawn)
                    return
                count = self._cluster.learner_slices if worker == _LEARNER else 1
                is_urgent = worker in (_LEARNER, _TEACHER)
                reservation = await stack.enter_async_context(
                    self._slices.reserve(name, SliceType.parse(slice_type), count, urgent=is_urgent)
                )
                yield self._on_slices(reservation, name, spawn)
        except HungError:
            self._hangs[worker] += 1
            raise

    def _on_this_host(self, worker: int, name: str, spawn: _Spawn) -> _PlacedWorker:
        spec = HostSpec(variables=self._variables[worker] if self._variables else {})
        member = spawn(f"the engine of {name}", spec, on_node())
        return _PlacedWorker("this host", [member], on_node(), _never_lost)

    def _on_slices(self, reservation: Reservation, name: str, spawn: _Spawn) -> _PlacedWorker:
        slices = reservation.slices
        hosts = sum(len(tpu_slice.hosts) for tpu_slice in slices)
        members: list[Member] = []
        for slice_number, tpu_slice in enumerate(slices):
            for host_number, host in enumerate(tpu_slice.hosts):
                spec = HostSpec(
                    rank=len(members),
                    hosts=hosts,
                    slice_number=slice_number,
                    slices=len(slices),
                    devices=host.chips * tpu_slice.type.chip.devices,
                    compile_cache=self._compile_cache,
                )
                who = f"host {host_number} of {name} (slice {tpu_slice.name})"
                chips = {"resources": {"TPU": host.resources["TPU"]}}
                members.append(spawn(who, spec, _in_bundle(reservation, spec.rank) | chips))
        names = " and ".join(tpu_slice.name for tpu_slice in slices)
        where = f"slice{'s' * (len(slices) > 1)} {names} ({plural(hosts, 'host')})"
        first_host = _in_bundle(reservation, 0)
        return _PlacedWorker(where, members, first_host, lambda: self._slices.watch(reservation))


class _SharedPlacement:
    """Gives every worker the one actor that holds all engines, and replaces it once it is lost."""

    def __init__(self, cluster: ClusterConfig, trains: bool) -> None:
        self._cluster = cluster
        self._trains = trains
        self._variables = variables_for(cluster.platform, local_accelerators(cluster.platform))
        self._actor: ActorHandle | None = None
        self._attempts = itertools.count()
        self._hangs = 0

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._discard(self._actor)

    @contextlib.asynccontextmanager
    async def hosts(self, worker: int, name: str) -> AsyncIterator[_PlacedWorker]:
        """Yields the actor. It outlives a rollout worker that has lost only its controller."""
        actor = self._actor = self._actor or ColocatedHost.spawn(
            self._trains,
            name=f"slicerl/engines/{next(self._attempts)}/host-0",
            max_concurrency=_CALLS_AT_ONCE * (1 + self._cluster.rollout_workers),
            **on_node(),
        )
        spec = HostSpec(variables=self._variables, worker=worker)
        member = Member(_SHARED_HOST, actor, spec, patience=2**self._hangs)
        try:
            yield _PlacedWorker("this host", [member], on_node(), _never_lost)
        except LostError as error:
            self._hangs += isinstance(error, HungError)
            # A gang names the member that it blames.
            if worker == _LEARNER or _SHARED_HOST in str(error):
                self._discard(actor)
            raise

    def _discard(self, actor: ActorHandle | None) -> None:
        if actor is not None and actor is self._actor:
            self._actor = None
            ray.kill(actor)


def _in_bundle(reservation: Reservation, index: int) -> Options:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(reservation.group, index)}


async def _never_lost() -> None:
    """Stands in for watching the driver's own host, which the driver cannot outlive."""
