"""Runs the self-test on the slices that an experiment names: the learner's, and one sampler's."""

import asyncio
import contextlib
import uuid
from typing import Any, Protocol

import cloudpickle

from slicerl import storage
from slicerl.cluster.calls import reporting
from slicerl.cluster.gang import RayGang
from slicerl.cluster.handshake import Handshake
from slicerl.cluster.host import Host, HostSpec
from slicerl.cluster.object_store import ObjectStore
from slicerl.cluster.supervisor import Placement
from slicerl.concurrency import until_done
from slicerl.config import ClusterConfig
from slicerl.rundir.records import Record
from slicerl.worker.job import Job
from slicerl.worker.memory import Role


class _Bench(Protocol):
    """`Bench`, for a process that does not load JAX."""

    def examine(self) -> Record: ...

    def storage_problem(self, url: str) -> str | None: ...

    def publish(self, store: Any) -> object: ...

    def receive(self, store: Any, handle: object) -> float: ...


class BenchHost(Host):
    """A host that holds a `Bench` in place of an engine."""

    def start(
        self,
        role: Role,
        pickled_job: bytes,
        cluster: ClusterConfig,
        spec: HostSpec,
        leader: tuple[str, int],
    ) -> None:
        self._role = role
        with reporting(self._who):
            job, devices = self._prepare(pickled_job, cluster, spec, leader)
            from slicerl.cluster.bench import Bench
            from slicerl.devices.mesh import describe

            self._engine = Bench(job, role, devices, describe(devices, spec.slices))


async def examine_slices(job: Job) -> tuple[list[list[Record]], float | None]:
    """Returns what each host of each worker found, and the slowest transfer's bytes a second."""
    run_dir = job.config.run_dir
    compile_cache = f"{run_dir}/compiled" if run_dir else None
    placement = Placement(job.config.cluster, compile_cache, host=BenchHost)
    marker = f"{compile_cache}/selftest/probe-{uuid.uuid4().hex}" if run_dir else None
    with contextlib.ExitStack() as stack:
        if marker:
            storage.write(marker, b"")
            stack.callback(storage.remove, marker)
        return await until_done(_examine(job, placement, marker), placement.run())


async def _examine(
    job: Job, placement: Placement, marker: str | None
) -> tuple[list[list[Record]], float | None]:
    cluster = job.config.cluster
    roles: list[Role] = ["learner", "sampler"] if cluster.rollout_slice else ["learner"]
    handshake = Handshake.of_driver(compare_source=True)
    gangs: dict[Role, RayGang[_Bench]] = {}
    found: dict[Role, list[Record]] = {}
    everyone = asyncio.Barrier(len(roles))
    rates: list[float] = []

    async def work(worker: int, role: Role) -> None:
        async with placement.hosts(worker, f"the {role}") as placed:
            with contextlib.closing(RayGang[_Bench](placed.members, cluster)) as gang:
                gangs[role] = gang
                gang.guard(placed.watch())
                await gang.start(role, cloudpickle.dumps(job), handshake)
                hosts = found[role] = await gang.call(_Bench.examine)
                for host, member in zip(hosts, placed.members, strict=True):
                    host["who"] = member.who
                if marker:
                    problems = await gang.call(_Bench.storage_problem, marker)
                    for host, problem in zip(hosts, problems, strict=True):
                        host["storage_problem"] = problem
                await everyone.wait()
                if role == "sampler":
                    handles = await gangs["learner"].call(_Bench.publish, ObjectStore())
                    handle = next(filter(None, handles))
                    rates.extend(await gang.call(_Bench.receive, ObjectStore(), handle))
                await everyone.wait()

    workers = [asyncio.create_task(work(*worker)) for worker in enumerate(roles)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [found[role] for role in roles], min(rates, default=None)
