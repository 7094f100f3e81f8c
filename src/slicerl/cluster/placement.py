"""Where a worker's processes run: on slices of its own, or on a share of the driver's host."""

import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slicerl.cluster.calls import HungError, Options, on_node
from slicerl.cluster.gang import Member
from slicerl.cluster.host import Host, Seat
from slicerl.cluster.slices import Reservation, Slices
from slicerl.config import ClusterConfig
from slicerl.devices.hardware import SliceType, local_shares
from slicerl.monitor.text import counted

LEARNER = 0
"""Workers are numbered, and the rollout workers follow the learner."""
TEACHER = -1


@dataclass(frozen=True)
class Placed:
    where: str
    members: Sequence[Member]
    first_host: Options
    """Options that place another actor beside the first member."""
    watch: Callable[[], Coroutine[Any, Any, None]]
    """Raises LostError once a machine is taken away."""


class Placement:
    def __init__(
        self, cluster: ClusterConfig, compile_cache: str | None, teacher_slice: str | None = None
    ) -> None:
        self._kinds = {LEARNER: cluster.learner_slice, TEACHER: teacher_slice}
        self._cluster = cluster
        self._compile_cache = compile_cache
        self._hangs: Counter[int] = Counter()
        self._slices = Slices(cluster.slice_timeout_minutes)
        self._attempts = itertools.count()

    async def run(self) -> None:
        if self._cluster.learner_slice:
            await self._slices.run()

    @contextlib.asynccontextmanager
    async def hosts(self, worker: int, name: str) -> AsyncIterator[Placed]:
        """New host processes. They are killed, and their slices released, on every way out."""
        try:
            async with self._place(worker, name) as placed:
                yield placed
        except HungError:
            self._hangs[worker] += 1
            raise

    @contextlib.asynccontextmanager
    async def _place(self, worker: int, name: str) -> AsyncIterator[Placed]:
        cluster = self._cluster
        is_learner = worker == LEARNER
        kind = self._kinds.get(worker, cluster.rollout_slice)
        # The name that the actors have in Ray's dashboard.
        prefix = f"slicerl/{name.removeprefix('the ')}/{next(self._attempts)}"
        async with contextlib.AsyncExitStack() as stack:

            def spawn(who: str, seat: Seat, options: Options) -> Member:
                # Weights move and a checkpoint is written while a program runs.
                actor = Host.spawn(name=f"{prefix}/host-{seat.rank}", max_concurrency=4, **options)
                stack.callback(ray.kill, actor)
                # In case the call was only slow, and comes again after the rollback.
                return Member(who, actor, seat, patience=2 ** self._hangs[worker])

            if kind is None:
                workers = cluster.rollout_workers
                share = local_shares(cluster.platform, workers)[worker] if workers else {}
                member = spawn(f"the engine of {name}", Seat(variables=share), on_node())
                yield Placed("this host", [member], on_node(), _never_lost)
                return

            count = cluster.learner_slices if is_learner else 1
            is_urgent = worker in self._kinds
            reserving = self._slices.reserve(name, SliceType.parse(kind), count, urgent=is_urgent)
            held = await stack.enter_async_context(reserving)
            hosts = sum(len(one.hosts) for one in held.slices)
            members: list[Member] = []
            for slice_number, one in enumerate(held.slices):
                for host_number, host in enumerate(one.hosts):
                    rank = len(members)
                    who = f"host {host_number} of {name} (slice {one.name})"
                    devices = host.chips * one.type.chip.devices
                    seat = Seat(
                        rank, hosts, slice_number, count, devices, compile_cache=self._compile_cache
                    )
                    chips = {"resources": {"TPU": host.resources["TPU"]}}
                    members.append(spawn(who, seat, _in_bundle(held, rank) | chips))
            names = " and ".join(one.name for one in held.slices)
            where = f"slice{'s' * (count > 1)} {names} ({counted(hosts, 'host')})"
            yield Placed(where, members, _in_bundle(held, 0), lambda: self._slices.watch(held))


def _in_bundle(reservation: Reservation, index: int) -> Options:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(reservation.group, index)}


async def _never_lost() -> None:
    """The driver does not outlive its own host."""
