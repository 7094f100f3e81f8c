"""Reserves whole, intact slices, and asks the autoscaler for those that are missing.

Ray's own `slice_placement_group` takes single hosts out of larger slices, settles on broken ones, and launches none.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import ray
from ray._private.state import available_resources_per_node

from slicerl.cluster.inventory import Slice, choose, describe, slices_in
from slicerl.devices.hardware import SliceType
from slicerl.errors import LostError, RunError
from slicerl.monitor.text import counted

_SURVEY_SECONDS = 1.0
_REMIND_SECONDS = 60.0
_PLACING_SECONDS = 10.0
# How long the hosts of a new slice may take to follow its first.
_ARRIVAL_SECONDS = 180.0
_NODE_ID = "ray.io/node-id"

log = logging.getLogger(__name__)


class NoSliceError(RunError):
    """The cluster did not provide a slice in time."""


@dataclass(frozen=True)
class Reservation:
    """The placement group has one bundle for each host, slice by slice."""

    slices: Sequence[Slice]
    group: Any


@dataclass(eq=False)
class _Request:
    who: str
    kind: SliceType
    count: int
    is_urgent: bool
    deadline: float
    granted: asyncio.Future[Reservation] = field(default_factory=asyncio.Future)
    told: tuple[float, str] = (0.0, "")

    def __str__(self) -> str:
        return f"{counted(self.count, f'{self.kind.name} slice')} for {self.who}"


class Slices:
    """One for each run. `run` must be under way while anything is reserved."""

    def __init__(self, timeout_minutes: float) -> None:
        self._timeout_minutes = timeout_minutes
        self._known: list[Slice] = []
        self._first_seen: dict[str, float] = {}
        self._waiting: list[_Request] = []
        self._taken: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._demand: dict[tuple[SliceType, int, str], Any] = {}

    @contextlib.asynccontextmanager
    async def reserve(
        self, who: str, kind: SliceType, count: int = 1, *, urgent: bool = False
    ) -> AsyncIterator[Reservation]:
        """While an urgent request waits, no other gets a slice of its type."""
        request = _Request(who, kind, count, urgent, time.monotonic() + 60 * self._timeout_minutes)
        self._waiting.append(request)
        try:
            reservation = await request.granted
            try:
                yield reservation
            except LostError:
                self._failures.update(one.id for one in reservation.slices)
                raise
        finally:
            self._waiting.remove(request)
            if not request.granted.cancelled() and request.granted.exception() is None:
                self._release(request.granted.result())

    async def watch(self, reservation: Reservation) -> NoReturn:
        """Raises once a host has left. Ray would wait for it, and keep an actor that is bound for it pending."""
        while True:
            alive = {host.id for one in self._known for host in one.hosts}
            for one in reservation.slices:
                if any(host.id not in alive for host in one.hosts):
                    raise LostError(f"a host of slice {one.name} has left the cluster")
            await asyncio.sleep(_SURVEY_SECONDS)

    async def run(self) -> NoReturn:
        try:
            while True:
                self._known = await asyncio.to_thread(
                    lambda: slices_in(ray.nodes(), available_resources_per_node())
                )
                for one in self._known:
                    self._first_seen.setdefault(one.id, time.monotonic())
                await self._serve()
                await asyncio.sleep(_SURVEY_SECONDS)
        finally:
            self._ask_autoscaler([])

    async def _serve(self) -> None:
        unserved: list[_Request] = []
        for request in sorted(self._waiting, key=lambda request: not request.is_urgent):
            if request.granted.done():
                continue
            is_behind = any(other.is_urgent and other.kind == request.kind for other in unserved)
            chosen = (
                None
                if is_behind
                else choose(self._known, request.kind, request.count, self._taken, self._failures)
            )
            if chosen:
                await self._place(request, chosen)
            if not request.granted.done():
                unserved.append(request)
        for request in unserved:
            self._report(request)
        self._ask_autoscaler([request for request in unserved if not request.granted.done()])

    async def _place(self, request: _Request, chosen: Sequence[Slice]) -> None:
        self._ask_autoscaler([])  # Its groups may sit on the very slices that are wanted.
        hosts = [(one, host) for one in chosen for host in one.hosts]
        # With the slice's own name in it, no new node could hold a bundle, so the autoscaler launches none for it.
        bundles = [
            {
                name: host.resources[name]
                for name in ("TPU", one.name, _head(one.type))
                if name in host.resources
            }
            for one, host in hosts
        ]
        group = ray.util.placement_group(
            bundles, bundle_label_selector=[{_NODE_ID: host.id} for _, host in hosts]
        )
        reservation, is_granted = Reservation(chosen, group), False
        self._taken.update(one.id for one in chosen)
        try:
            if not await asyncio.to_thread(group.wait, _PLACING_SECONDS):
                self._failures.update(
                    one.id for one in chosen
                )  # Another job was quicker, or a host has just died.
            elif is_granted := not request.granted.done():
                request.granted.set_result(reservation)
        finally:
            if not is_granted:
                self._release(reservation)

    def _release(self, reservation: Reservation) -> None:
        ray.util.remove_placement_group(reservation.group)
        self._taken.difference_update(one.id for one in reservation.slices)

    def _report(self, request: _Request) -> None:
        if request.granted.done():
            return
        known = [
            replace(one, state="in use") if one.id in self._taken else one for one in self._known
        ]
        now, present = time.monotonic(), describe(known)
        if now > request.deadline:
            cause = f"Gave up waiting for {request} after {self._timeout_minutes:g} minutes. The cluster has {present}."
            remedy = "Check the node types and quota (`ray status`), or raise cluster.slice_timeout_minutes."
            request.granted.set_exception(NoSliceError(f"{cause}\n  Fix: {remedy}"))
        elif present != request.told[1] or now - request.told[0] > _REMIND_SECONDS:
            request.told = now, present
            log.info("Waiting for %s. The cluster has %s.", request, present)

    def _ask_autoscaler(self, requests: Sequence[_Request]) -> None:
        """Keeps one group for each missing slice, which asks for a slice's first host and shuns the unusable ones."""
        missing = Counter(request.kind for request in requests for _ in range(request.count))
        wanted = {
            (kind, number, self._shunned(kind))
            for kind, count in missing.items()
            for number in range(count)
        }
        for key in self._demand.keys() - wanted:
            ray.util.remove_placement_group(self._demand.pop(key))
        for kind, number, shunned in wanted - self._demand.keys():
            selector = [{_NODE_ID: f"!in({shunned})"}] if shunned else None
            group = ray.util.placement_group([{_head(kind): 1}], bundle_label_selector=selector)
            self._demand[kind, number, shunned] = group

    def _shunned(self, kind: SliceType) -> str:
        def is_hopeless(one: Slice) -> bool:
            if one.state == "incomplete":
                return time.monotonic() - self._first_seen[one.id] > _ARRIVAL_SECONDS
            return one.state != "free"

        return ",".join(one.id for one in self._known if one.type == kind and is_hopeless(one))


def _head(kind: SliceType) -> str:
    """The resource that only the first host of a slice has."""
    return f"TPU-{kind.name}-head"
