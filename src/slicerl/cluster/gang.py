"""Calls all hosts of a worker as one gang, and notices when any of them dies or hangs.

The hosts run programs together, so they must get the same calls in the same order. No host is ever
restarted by itself and no call is retried. The first failure ends the whole gang.
"""

import asyncio
import contextlib
import math
import pickle
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate

import cloudpickle
import ray
from ray.actor import ActorHandle

from slicerl.cluster.calls import HungError, diagnose, outcome
from slicerl.cluster.handshake import Handshake
from slicerl.cluster.host import EngineCall, HostSpec
from slicerl.cluster.watchdog import watch
from slicerl.config import ClusterConfig
from slicerl.errors import InputError, LostError, RunError, StaleWeightsError
from slicerl.worker.gang import LARGE_ARGUMENTS, PerHost
from slicerl.worker.memory import Role

PACED = frozenset(
    {"forward", "teacher_forward", "forward_backward", "repeat_good_batch", "optim_step", "run"}
)
"""The methods that are watched for hangs. Others may wait for storage or the Hub, for any time."""

_TIMES_THE_USUAL = 10
_TIMES_THE_SLOWEST = 2
_FEWEST_CALLS = 2
_RECENT_CALLS = 256
_LEAST_IDLE_POLLS = 10
"""A late call is polled every `watchdog_seconds`, and is not hung before this many idle polls."""
_BUSY_SHARE = 0.1
"""A host counts as busy if its busy clock ran for this part of the time between two polls."""
_LEADER_PING_SECONDS = 2.0


@dataclass(frozen=True)
class Member:
    """One host of a gang. `who` names it in messages."""

    who: str
    actor: Any
    spec: HostSpec
    patience: int = 1
    """A factor on the time that its calls may take before they count as hung."""


class RayGang[Engine]:
    """A `Gang` of `Host` actors. Once it has failed, every call raises the same error."""

    def __init__(self, members: Sequence[Member], cluster: ClusterConfig) -> None:
        self._members = members
        self._cluster = cluster
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._calls_under_way: dict[asyncio.Task[Any], str] = {}
        """The name of the method that each is calling."""
        self._timings = CallTimings()
        self._guards: list[asyncio.Task[None]] = []
        for member in members:
            self.guard(watch(member.actor, member.who, cluster))

    def guard(self, watcher: Awaitable[None]) -> None:
        """Runs `watcher` in the background, and ends the gang if it raises."""
        self._guards.append(asyncio.create_task(self._end_on_error(watcher)))

    async def start(self, role: Role, pickled_job: bytes, handshake: Handshake) -> None:
        """Starts an engine on every host. The first host leads the others."""
        handshakes = [
            member.actor.shake_hands.remote(member.who, handshake) for member in self._members
        ]
        leader, *_ = await self._gather("start", handshakes)
        starts = [
            member.actor.start.remote(role, pickled_job, self._cluster, member.spec, leader)
            for member in self._members
        ]
        await self._gather("start", starts)

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        self.check()
        call = EngineCall(method.__name__, args, kwargs, self._members[0].spec.worker)
        sent: list[Any]
        if any(isinstance(argument, PerHost) for argument in args):
            sent, size = await asyncio.to_thread(self._store_for_each_host, call)
        else:
            is_shared = method in LARGE_ARGUMENTS and len(self._members) > 1
            sent = [ray.put(call) if is_shared else call] * len(self._members)
            size = _argument_bytes(call) if call.method in PACED else 0
        pairs = zip(self._members, sent, strict=True)
        calls = [member.actor.call.remote(own) for member, own in pairs]
        return await self._gather(call.method, calls, size if call.method in PACED else None)

    async def start_routing_stores(self, lifetime: int) -> list[ActorHandle]:
        """Has the hosts keep routing records for so many steps, and returns their actors."""
        actors = [member.actor for member in self._members]
        starts = [
            actor.start_routing_store.remote(rank, actors, lifetime)
            for rank, actor in enumerate(actors)
        ]
        await self._gather("start", starts)
        return actors

    def check(self) -> None:
        """Raises if the gang has ended."""
        if self._failure.done():
            raise self._failure.result()

    async def failure(self) -> None:
        """Waits for the gang to end, and raises the cause."""
        raise await asyncio.shield(self._failure)

    async def settle(self) -> None:
        """Waits for calls whose callers were cancelled, and raises if the gang has ended."""
        await asyncio.gather(*self._calls_under_way, return_exceptions=True)
        self.check()

    def close(self) -> None:
        for task in (*self._guards, *self._calls_under_way):
            task.cancel()

    def _store_for_each_host(self, call: EngineCall) -> tuple[list[ray.ObjectRef], int]:
        """Puts each host's own form of a call into the object store. Also returns their size."""
        stored = []
        size = 0
        for rank in range(len(self._members)):
            args = [one.make(rank) if isinstance(one, PerHost) else one for one in call.args]
            own = replace(call, args=tuple(args))
            stored.append(ray.put(own))
            size += _argument_bytes(own)
        return stored, size

    async def _gather(self, method: str, calls: list[Any], size: int | None = None) -> list[Any]:
        """Returns every host's result. Cancelling the caller does not cancel the calls.

        With the `size` of its arguments, the call is also watched for a hang.
        """
        if size is None:
            task = asyncio.create_task(self._collect(calls))
        else:
            task = asyncio.create_task(self._collect_paced(method, calls, size))
        self._calls_under_way[task] = method
        task.add_done_callback(self._calls_under_way.pop)
        results = await asyncio.shield(task)
        self.check()
        # Stale weights are raised only now, so no host is still staging when the next ones come.
        for result in results:
            if isinstance(result, StaleWeightsError):
                raise result
        return results

    async def _collect_paced(self, method: str, calls: list[Any], size: int) -> list[Any]:
        began = time.monotonic()
        watcher = asyncio.create_task(self._end_on_error(self._notice_hang(method, size)))
        try:
            results = await self._collect(calls)
        finally:
            watcher.cancel()
        self._timings.record(method, size, time.monotonic() - began)
        return results

    async def _notice_hang(self, method: str, size: int) -> None:
        """Raises HungError once all hosts have been idle for far longer than such a call takes.

        With no timings yet, they get the fewest idle polls. It counts polls and reads no clock, so
        a delay of the controller itself does not count.
        """
        interval = self._cluster.watchdog_seconds
        await asyncio.sleep(interval)
        time_limit = self._timings.time_limit(method, size) or 0
        most_idle_polls = max(_LEAST_IDLE_POLLS, math.ceil(time_limit / interval))
        most_idle_polls *= self._members[0].patience
        before = await self._busy_seconds()
        idle_polls = 0
        while idle_polls < most_idle_polls:
            await asyncio.sleep(interval)
            after = await self._busy_seconds()
            # While one host compiles, the others wait for it in their collectives.
            busiest = max(now - then for now, then in zip(after, before, strict=True))
            idle_polls = 0 if busiest > _BUSY_SHARE * interval else idle_polls + 1
            before = after
        idle_seconds = most_idle_polls * interval
        raise HungError(
            f"{self._members[0].who}{' and its peers' * (len(self._members) > 1)} hung: "
            f"{idle_seconds:.0f} s went by with nothing to compile, and no program ended"
        )

    async def _busy_seconds(self) -> list[float]:
        asked = [
            outcome(member.actor.busy_seconds.remote(member.spec.worker), member.who)
            for member in self._members
        ]
        return await asyncio.gather(*asked)

    async def _collect(self, calls: list[Any]) -> list[Any]:
        """Waits until every host has answered, the gang has failed, or the call times out."""
        tasks = [
            asyncio.create_task(self._result_of(*pair))
            for pair in zip(self._members, calls, strict=True)
        ]
        minutes = self._cluster.call_timeout_minutes
        try:
            async with asyncio.timeout(60 * minutes):
                for task in tasks:
                    await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            late = [
                member.who
                for member, task in zip(self._members, tasks, strict=True)
                if not task.done()
            ]
            cause = f"{' and '.join(late)} hung for cluster.call_timeout_minutes ({minutes:g})"
            self._fail(LostError(cause))
        finally:
            for task in tasks:
                task.cancel()
        return [] if self._failure.done() else [task.result() for task in tasks]

    async def _result_of(self, member: Member, call: Any) -> Any:
        """Returns one host's result. If the host fails, it ends the gang with the true cause."""
        try:
            return await outcome(call, member.who)
        except StaleWeightsError as error:
            return error
        except InputError as error:
            self._fail(error)
        except LostError as error:
            # If the leader dies, JAX aborts the others. So it is pinged before another is blamed.
            leader = asyncio.create_task(self._ping(self._members[0]))
            await asyncio.wait([leader], timeout=_LEADER_PING_SECONDS)
            self._fail(error)
        except RunError as error:
            # If a host dies, the others fail in their collectives, and may report first.
            await asyncio.gather(*map(self._ping, self._members))
            self._fail(diagnose(error, member.who, member.spec.slice_number))

    async def _ping(self, member: Member) -> None:
        await self._end_on_error(outcome(member.actor.ping.remote(), member.who))

    async def _end_on_error(self, watcher: Awaitable[Any]) -> None:
        try:
            await watcher
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._failure.done():
            return
        if isinstance(error, LostError) and self._calls_under_way:
            calls = " and ".join(f"`{method}`" for method in self._calls_under_way.values())
            error.args = (f"{error}, while its controller waited for {calls}",)
        self._failure.set_result(error)


class FailoverGang[Engine]:
    """A gang that outlives its hosts, for an engine that keeps no state, such as a teacher's.

    A call waits until there is a gang to serve it, and is made again if that one is lost.
    """

    def __init__(self) -> None:
        self._gang: RayGang[Engine] | None = None
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()

    async def serve(self, gang: RayGang[Engine]) -> None:
        """Sends calls to this gang until it fails. Raises once its last call has ended."""
        self._gang = gang
        self._changed.set()
        with contextlib.suppress(LostError):
            await gang.failure()
        await gang.settle()

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        async with self._lock:
            while True:
                self._changed.clear()
                if gang := self._gang:
                    with contextlib.suppress(LostError):
                        # A caller that gave up may have left a program running.
                        await gang.settle()
                        return await gang.call(method, *args, **kwargs)
                await self._changed.wait()


@dataclass(frozen=True)
class _Timing:
    size: int
    seconds: float


class CallTimings:
    """The recent durations of each method's calls, from which a time limit is derived."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._recent: dict[str, deque[_Timing]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))

    def record(self, method: str, size: int, seconds: float) -> None:
        # A method's first call is mostly compiling.
        if method in self._seen:
            self._recent[method].append(_Timing(size, seconds))
        self._seen.add(method)

    def time_limit(self, method: str, size: int) -> float | None:
        """Returns the seconds that a call may take, or None until there are enough timings.

        A call with larger arguments than the earlier ones gets longer in proportion.
        """
        recent = self._recent[method]
        if len(recent) < _FEWEST_CALLS:
            return None
        usual = statistics.median(timing.seconds * max(1, size / timing.size) for timing in recent)
        slowest = max(timing.seconds for timing in recent)
        return max(_TIMES_THE_USUAL * usual, _TIMES_THE_SLOWEST * slowest)


def _argument_bytes(call: EngineCall) -> int:
    """Returns the size of a call's arguments, as a measure of its work. It copies no array."""
    arrays: list[pickle.PickleBuffer] = []
    rest = cloudpickle.dumps(call, protocol=5, buffer_callback=arrays.append)
    return len(rest) + sum(memoryview(array).nbytes for array in arrays)
