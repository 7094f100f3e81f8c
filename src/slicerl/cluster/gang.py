"""A gang of Ray actors, one for each host. The first failure of any host ends it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

import ray

from slicerl.cluster.briefing import Briefing
from slicerl.cluster.calls import outcome
from slicerl.cluster.host import Call, Role, Seat
from slicerl.cluster.watchdog import watch
from slicerl.config import ClusterConfig
from slicerl.errors import InputError, LostError, RunError, StaleWeightsError
from slicerl.worker.gang import BULKY

_LEADER_SECONDS = 2.0
# How XLA reports trouble between hosts or in a chip, as opposed to trouble in a program.
_MACHINE_FAULT = re.compile(
    r"^\S*Error: (?:.*Gloo|(?:UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS): ).*", re.MULTILINE
)


@dataclass(frozen=True)
class Member:
    who: str
    actor: Any
    seat: Seat


class RayGang[Engine]:
    """Ray never restarts a host or retries a call, which keeps the hosts in step."""

    def __init__(self, members: Sequence[Member], cluster: ClusterConfig) -> None:
        self._members = members
        self._cluster = cluster
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._under_way: dict[asyncio.Task[Any], str] = {}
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
        call = Call(method.__name__, args, kwargs)
        sent = ray.put(call) if method in BULKY and len(self._members) > 1 else call
        calls = [member.actor.call.remote(sent) for member in self._members]
        return await self._all(call.method, calls)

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

    async def _all(self, method: str, calls: list[Any]) -> list[Any]:
        task = asyncio.create_task(self._collect(calls))
        self._under_way[task] = method
        task.add_done_callback(self._under_way.pop)
        results = await asyncio.shield(task)
        self.check()
        # Raised only once every host is done, so none is still staging when the next version comes.
        for result in results:
            if isinstance(result, StaleWeightsError):
                raise result
        return results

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
            fault = _MACHINE_FAULT.search(str(error))
            self._fail(LostError(f"{member.who} failed ({fault[0][:300]})") if fault else error)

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
            error = LostError(f"{error}, while its controller waited for {calls}")
        self._failure.set_result(error)
