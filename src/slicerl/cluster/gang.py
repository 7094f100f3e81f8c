"""A gang of Ray actors, one for each host. The first failure of any host ends the whole gang."""

import asyncio
import re
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from slicerl.cluster.briefing import Briefing
from slicerl.cluster.calls import outcome
from slicerl.cluster.host import Role, Seat
from slicerl.cluster.watchdog import watch
from slicerl.config import ClusterConfig
from slicerl.errors import InputError, LostError, RunError, StaleWeightsError

# The arguments of these are stored once for all hosts. Others are small, and quicker inside each call.
_BULKY = ("train", "stage")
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


class RayGang:
    """Ray never restarts a host or retries a call, which keeps the hosts in step."""

    def __init__(self, members: Sequence[Member], cluster: ClusterConfig) -> None:
        self._members, self._cluster = members, cluster
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._under_way: dict[asyncio.Task[Any], str] = {}
        self._guards: list[asyncio.Task[None]] = []
        for member in members:
            self.guard(watch(member.actor, member.who, cluster))

    def guard(self, watcher: Awaitable[None]) -> None:
        """Ends the gang if `watcher` raises."""
        self._guards.append(asyncio.create_task(self._end_on_error(watcher)))

    async def start(self, role: Role, parcel: bytes, briefing: Briefing) -> None:
        members = self._members
        leader, *_ = await self._all(
            "start", [m.actor.brief.remote(m.who, briefing) for m in members]
        )
        await self._all(
            "start",
            [m.actor.start.remote(role, parcel, self._cluster, m.seat, leader) for m in members],
        )

    async def call(self, method: str, *args: Any) -> list[Any]:
        self.check()
        sent = ray.put(args) if method in _BULKY and len(self._members) > 1 else args
        return await self._all(
            method, [member.actor.call.remote(method, sent) for member in self._members]
        )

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
        # Raised only now that every host is done, so that no host is still staging when the next version comes.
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
            self._fail(
                LostError(
                    f"{' and '.join(late)} hung for cluster.call_timeout_minutes ({minutes:g})"
                )
            )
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
            # JAX aborts the other hosts when the first one dies, so that one is asked before another is blamed.
            await asyncio.wait(
                [asyncio.create_task(self._call_roll(self._members[0]))], timeout=_LEADER_SECONDS
            )
            self._fail(error)
        except RunError as error:
            # When a host dies, the others fail in their collectives, and may be heard from first.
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
