"""A gang of Ray actors, one for each host. The first failure of any host ends it."""

import asyncio
import contextlib
import math
import pickle
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

import cloudpickle
import ray

from slicerl.cluster.calls import HungError, diagnose, outcome
from slicerl.cluster.handshake import Briefing
from slicerl.cluster.host import EngineCall, Role, Seat
from slicerl.cluster.watchdog import watch
from slicerl.config import ClusterConfig
from slicerl.errors import InputError, LostError, RunError, StaleWeightsError
from slicerl.worker.gang import BULKY

# Part: How long a call may take, judged by how long that method has taken on the same hosts.

PACED = frozenset({"forward", "teacher_forward", "forward_backward", "optim_step", "run"})
"""The methods that wait for programs and nothing else. Others may wait for storage or the Hub."""
_TIMES_THE_USUAL = 10
_TIMES_THE_SLOWEST = 2
_FEWEST_CALLS = 2
_RECENT_CALLS = 256


@dataclass(frozen=True)
class _Timing:
    size: int
    seconds: float


class Pace:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._recent: dict[str, deque[_Timing]] = defaultdict(lambda: deque(maxlen=_RECENT_CALLS))

    def record(self, method: str, size: int, seconds: float) -> None:
        # A method's first call is mostly compiling.
        if method in self._seen:
            self._recent[method].append(_Timing(size, seconds))
        self._seen.add(method)

    def allowance(self, method: str, size: int) -> float | None:
        """In seconds, or None while there is too little to go by. A larger call gets longer."""
        recent = self._recent[method]
        if len(recent) < _FEWEST_CALLS:
            return None
        usual = statistics.median(one.seconds * max(1, size / one.size) for one in recent)
        slowest = max(one.seconds for one in recent)
        return max(_TIMES_THE_USUAL * usual, _TIMES_THE_SLOWEST * slowest)


def size_of(call: EngineCall) -> int:
    """The bytes of its arguments, which grow with the work. No array is copied."""
    arrays: list[pickle.PickleBuffer] = []
    rest = cloudpickle.dumps(call, protocol=5, buffer_callback=arrays.append)
    return len(rest) + sum(memoryview(array).nbytes for array in arrays)


_LEADER_SECONDS = 2.0
_LOOKS_BEFORE_A_HANG = 10
"""The fewest. A late call is looked at every `watchdog_seconds`."""
_EFFORT_OF_A_BUSY_HOST = 0.1
"""As a part of the time between two looks."""


@dataclass(frozen=True)
class Member:
    who: str
    actor: Any
    seat: Seat
    patience: int = 1
    """Multiplies the time that its calls may take before they count as hung."""


class RayGang[Engine]:
    """Ray never restarts a host or retries a call, which keeps the hosts in step."""

    def __init__(self, members: Sequence[Member], cluster: ClusterConfig) -> None:
        self._members = members
        self._cluster = cluster
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._under_way: dict[asyncio.Task[Any], str] = {}
        self._pace = Pace()
        self._guards: list[asyncio.Task[None]] = []
        for member in members:
            self.guard(watch(member.actor, member.who, cluster))

    def guard(self, watcher: Awaitable[None]) -> None:
        """Ends the gang if `watcher` raises."""
        self._guards.append(asyncio.create_task(self._end_on_error(watcher)))

    async def start(self, role: Role, parcel: bytes, briefing: Briefing) -> None:
        briefings = [member.actor.brief.remote(member.who, briefing) for member in self._members]
        leader, *_ = await self._all("start", briefings)
        starts = [
            member.actor.start.remote(role, parcel, self._cluster, member.seat, leader)
            for member in self._members
        ]
        await self._all("start", starts)

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        self.check()
        call = EngineCall(method.__name__, args, kwargs)
        sent = ray.put(call) if method in BULKY and len(self._members) > 1 else call
        calls = [member.actor.call.remote(sent) for member in self._members]
        size = size_of(call) if call.method in PACED else None
        return await self._all(call.method, calls, size)

    def check(self) -> None:
        if self._failure.done():
            raise self._failure.result()

    async def failure(self) -> None:
        """Raises when the gang ends."""
        raise await asyncio.shield(self._failure)

    async def settle(self) -> None:
        """Waits for the calls whose callers gave up on them, and raises if the gang has ended."""
        await asyncio.gather(*self._under_way, return_exceptions=True)
        self.check()

    def close(self) -> None:
        for task in (*self._guards, *self._under_way):
            task.cancel()

    async def _all(self, method: str, calls: list[Any], size: int | None = None) -> list[Any]:
        """A call with a `size` must keep the pace of the earlier ones."""
        collecting = self._collect(calls) if size is None else self._paced(method, calls, size)
        task = asyncio.create_task(collecting)
        self._under_way[task] = method
        task.add_done_callback(self._under_way.pop)
        results = await asyncio.shield(task)
        self.check()
        # Raised only once every host is done, so none is still staging when the next version comes.
        for result in results:
            if isinstance(result, StaleWeightsError):
                raise result
        return results

    async def _paced(self, method: str, calls: list[Any], size: int) -> list[Any]:
        began = time.monotonic()
        watcher = asyncio.create_task(self._end_on_error(self._notice_hang(method, size)))
        try:
            results = await self._collect(calls)
        finally:
            watcher.cancel()
        self._pace.record(method, size, time.monotonic() - began)
        return results

    async def _notice_hang(self, method: str, size: int) -> None:
        """Counts looks and reads no clock, so a controller that was held up blames nobody."""
        between = self._cluster.watchdog_seconds
        await asyncio.sleep(between)
        allowance = self._pace.allowance(method, size)
        if allowance is None:
            return
        looks = max(_LOOKS_BEFORE_A_HANG, math.ceil(allowance / between))
        looks *= self._members[0].patience
        before = await self._efforts()
        idle_looks = 0
        while idle_looks < looks:
            await asyncio.sleep(between)
            after = await self._efforts()
            # While one host compiles, the others wait for it in their collectives.
            most = max(now - then for now, then in zip(after, before, strict=True))
            idle_looks = 0 if most > _EFFORT_OF_A_BUSY_HOST * between else idle_looks + 1
            before = after
        raise HungError(
            f"{self._members[0].who}{' and its peers' * (len(self._members) > 1)} hung: "
            f"{looks * between:.0f} s went by with nothing to compile, far more than such a "
            "call has taken in this run"
        )

    async def _efforts(self) -> list[float]:
        asked = [outcome(member.actor.effort.remote(), member.who) for member in self._members]
        return await asyncio.gather(*asked)

    async def _collect(self, calls: list[Any]) -> list[Any]:
        answers = [
            asyncio.create_task(self._answer(*pair))
            for pair in zip(self._members, calls, strict=True)
        ]
        minutes = self._cluster.call_timeout_minutes
        try:
            async with asyncio.timeout(60 * minutes):
                for answer in answers:
                    await asyncio.wait([answer, self._failure], return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            late = [
                member.who
                for member, answer in zip(self._members, answers, strict=True)
                if not answer.done()
            ]
            cause = f"{' and '.join(late)} hung for cluster.call_timeout_minutes ({minutes:g})"
            self._fail(LostError(cause))
        finally:
            for answer in answers:
                answer.cancel()
        return [] if self._failure.done() else [answer.result() for answer in answers]

    async def _answer(self, member: Member, call: Any) -> Any:
        try:
            return await outcome(call, member.who)
        except StaleWeightsError as error:
            return error
        except InputError as error:
            self._fail(error)
        except LostError as error:
            # JAX aborts the others when the first host dies, so it is asked before one is blamed.
            leader = asyncio.create_task(self._call_roll(self._members[0]))
            await asyncio.wait([leader], timeout=_LEADER_SECONDS)
            self._fail(error)
        except RunError as error:
            # When a host dies, the others fail in their collectives, and may be heard first.
            await asyncio.gather(*map(self._call_roll, self._members))
            self._fail(diagnose(error, member.who, member.seat.slice_number))

    async def _call_roll(self, member: Member) -> None:
        await self._end_on_error(outcome(member.actor.ping.remote(), member.who))

    async def _end_on_error(self, watcher: Awaitable[Any]) -> None:
        try:
            await watcher
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._failure.done():
            return
        if isinstance(error, LostError) and self._under_way:
            calls = " and ".join(f"`{method}`" for method in self._under_way.values())
            error.args = (f"{error}, while its controller waited for {calls}",)
        self._failure.set_result(error)


# Part: A gang that outlives its hosts, for an engine that keeps no state.


class Relieved[Engine]:
    """A call waits until some gang serves, and is made again if that one is lost."""

    def __init__(self) -> None:
        self._gang: RayGang[Engine] | None = None
        self._changed = asyncio.Event()
        self._turn = asyncio.Lock()

    async def serve(self, gang: RayGang[Engine]) -> None:
        """Raises once the gang has ended, and its calls with it."""
        self._gang = gang
        self._changed.set()
        with contextlib.suppress(LostError):
            await gang.failure()
        await gang.settle()

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        async with self._turn:
            while True:
                self._changed.clear()
                if gang := self._gang:
                    with contextlib.suppress(LostError):
                        # A caller that gave up may have left a program running.
                        await gang.settle()
                        return await gang.call(method, *args, **kwargs)
                await self._changed.wait()
