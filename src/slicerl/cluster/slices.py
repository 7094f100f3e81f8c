"""Reserves whole, intact slices, and asks the autoscaler for those that are missing.

Ray's own `slice_placement_group` takes single hosts out of larger slices, settles on broken ones,
and launches none.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import ray
from ray._private.state import available_resources_per_node
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

from slicerl.cluster import autoscaler
from slicerl.cluster.autoscaler import on_kuberay
from slicerl.cluster.calls import HungError, SickError
from slicerl.cluster.inventory import Node, Slice, choose, describe, slices_in
from slicerl.devices.hardware import SliceType
from slicerl.errors import LostError, RunError
from slicerl.monitor.text import counted

# Part: What a run has learnt about the slices that it has seen.

SICK_KEY = "slicerl/sick/"
"""Followed by a node's id. infra/clean_up.py deletes the slices that are marked so."""
_ARRIVAL_SECONDS = 300.0
"""How long the hosts of a new slice may take to follow its first."""
_QUARANTINE_SECONDS = 900.0
"""Longer than the autoscaler keeps an idle slice. One that is still there may be all there is."""
_HANGS_OF_A_SICK_SLICE = 2


class SliceHealth:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        self._hangs: Counter[str] = Counter()
        self._first_seen: dict[str, float] = {}
        self._sick_since: dict[str, float] = {}

    def review(self, slices: Sequence[Slice]) -> None:
        now = time.monotonic()
        for one in slices:
            self._first_seen.setdefault(one.id, now)
        for slice_id, since in list(self._sick_since.items()):
            if now - since > _QUARANTINE_SECONDS:
                del self._sick_since[slice_id]
                internal_kv._internal_kv_del(SICK_KEY + slice_id)

    def blame(self, slices: Sequence[Slice], error: LostError) -> None:
        """`slices` are those of the worker that `error` ended."""
        self.failures.update(one.id for one in slices)
        if isinstance(error, SickError):
            self._condemn(slices[error.slice_number])
        elif isinstance(error, HungError):
            for one in slices:
                self._hangs[one.id] += 1
                if self._hangs[one.id] >= _HANGS_OF_A_SICK_SLICE:
                    self._condemn(one)

    def is_sick(self, one: Slice) -> bool:
        return one.id in self._sick_since

    def is_useless(self, one: Slice) -> bool:
        """Whether waiting for it is in vain."""
        if one.state == "incomplete":
            # KubeRay gives up on late hosts by itself, and must be asked for whole slices only.
            is_late = time.monotonic() - self._first_seen[one.id] > _ARRIVAL_SECONDS
            return is_late and not on_kuberay()
        return one.state in ("broken", "sick")

    def _condemn(self, one: Slice) -> None:
        self._sick_since[one.id] = time.monotonic()
        internal_kv._internal_kv_put(SICK_KEY + one.id, one.name)


_SURVEY_SECONDS = 1.0
_REMIND_SECONDS = 60.0
_PLACING_SECONDS = 10.0
# Ray shows a slice as in use for a moment after its release. That must not launch another.
_SETTLING_SECONDS = 3.0

log = logging.getLogger(__name__)


class NoSliceError(RunError):
    """The cluster did not provide a slice in time."""


@dataclass(frozen=True)
class Reservation:
    """The placement group has one bundle for each host, slice by slice."""

    slices: Sequence[Slice]
    group: PlacementGroup


@dataclass(eq=False)
class _Request:
    who: str
    kind: SliceType
    count: int
    is_urgent: bool
    asked_at: float = field(default_factory=time.monotonic)
    granted: asyncio.Future[Reservation] = field(default_factory=asyncio.Future)
    told_at: float = 0.0
    told: str = ""
    """What the cluster had when the user was last told of the wait."""

    def __str__(self) -> str:
        return f"{counted(self.count, f'{self.kind.name} slice')} for {self.who}"


class Slices:
    """One for each run. `run` must be under way while anything is reserved."""

    def __init__(self, timeout_minutes: float) -> None:
        self._timeout_minutes = timeout_minutes
        self._known: list[Slice] = []
        self._waiting: list[_Request] = []
        self._taken: set[str] = set()
        self._health = SliceHealth()
        self._demand = autoscaler.Demand()

    @contextlib.asynccontextmanager
    async def reserve(
        self, who: str, kind: SliceType, count: int = 1, *, urgent: bool = False
    ) -> AsyncIterator[Reservation]:
        """While an urgent request waits, no other gets a slice of its type."""
        request = _Request(who, kind, count, urgent)
        self._waiting.append(request)
        try:
            reservation = await request.granted
            try:
                yield reservation
            except LostError as error:
                self._health.blame(reservation.slices, error)
                raise
        finally:
            self._waiting.remove(request)
            if not request.granted.cancelled() and request.granted.exception() is None:
                self._release(request.granted.result())

    async def watch(self, reservation: Reservation) -> NoReturn:
        """Raises once a host has left. Ray would wait for it, and keep its actor pending."""
        while True:
            alive: set[str] = set()
            for one in self._known:
                alive.update(host.id for host in one.hosts)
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
                self._health.review(self._known)
                await self._serve()
                await asyncio.sleep(_SURVEY_SECONDS)
        finally:
            self._demand.withdraw()

    async def _serve(self) -> None:
        unserved: list[_Request] = []
        for request in sorted(self._waiting, key=lambda request: not request.is_urgent):
            if request.granted.done():
                continue
            is_behind = any(other.is_urgent and other.kind == request.kind for other in unserved)
            chosen = choose(
                self._slices(), request.kind, request.count, self._taken, self._health.failures
            )
            if chosen and not is_behind:
                await self._place(request, chosen)
            if not request.granted.done():
                unserved.append(request)
        for request in unserved:
            self._report(request)
        self._ask_autoscaler([request for request in unserved if not request.granted.done()])

    async def _place(self, request: _Request, chosen: Sequence[Slice]) -> None:
        self._demand.withdraw()  # Its groups may sit on the very slices that are wanted.
        bundles = []
        selectors = []
        for one in chosen:
            for host in one.hosts:
                bundles.append(_bundle(one, host))
                selectors.append({autoscaler.NODE_ID: host.id})
        group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
        reservation = Reservation(chosen, group)
        self._taken.update(one.id for one in chosen)
        is_granted = False
        try:
            if not await asyncio.to_thread(group.wait, _PLACING_SECONDS):
                # Another job was quicker, or a host has just died.
                self._health.failures.update(one.id for one in chosen)
            elif not request.granted.done():
                request.granted.set_result(reservation)
                is_granted = True
        finally:
            if not is_granted:
                self._release(reservation)

    def _release(self, reservation: Reservation) -> None:
        ray.util.remove_placement_group(reservation.group)
        self._taken.difference_update(one.id for one in reservation.slices)

    def _slices(self) -> list[Slice]:
        """The last survey, with what this run has done and learnt since."""
        slices = []
        for one in self._known:
            if self._health.is_sick(one):
                one = replace(one, state="sick")
            elif one.id in self._taken:
                one = replace(one, state="in use")
            slices.append(one)
        return slices

    def _report(self, request: _Request) -> None:
        if request.granted.done():
            return
        present = describe(self._slices())
        requirement = autoscaler.requirement(request.kind)
        now = time.monotonic()
        if now - request.asked_at > 60 * self._timeout_minutes:
            error = NoSliceError(
                f"Gave up waiting for {request} after {self._timeout_minutes:g} minutes. "
                f"The cluster has {present}.\n  Fix: Check the node types and quota "
                f"(`ray status`), or raise cluster.slice_timeout_minutes.{requirement}"
            )
            request.granted.set_exception(error)
        elif present != request.told or now - request.told_at > _REMIND_SECONDS:
            request.told = present
            request.told_at = now
            log.info("Waiting for %s. The cluster has %s.%s", request, present, requirement)

    def _ask_autoscaler(self, unserved: Sequence[_Request]) -> None:
        missing: Counter[SliceType] = Counter()
        for request in self._holding_up_training(unserved) or unserved:
            if time.monotonic() - request.asked_at > _SETTLING_SECONDS:
                missing[request.kind] += request.count
        slices = self._slices()
        busy = [one for one in slices if one.state == "in use"]
        useless = [one for one in slices if self._health.is_useless(one)]
        self._demand.ask(missing, busy, useless)

    def _holding_up_training(self, unserved: Sequence[_Request]) -> list[_Request]:
        """The learner's request and one rollout worker's, where others would delay them.

        GCP's provider sets up no slice until it has created all that were asked for, one batch
        after another.
        """
        if autoscaler.on_kuberay() or not any(request.is_urgent for request in self._waiting):
            return []
        first = [request for request in unserved if request.is_urgent]
        others = [request for request in self._waiting if not request.is_urgent]
        if all(request in unserved for request in others):
            first += others[:1]
        return first


def _bundle(one: Slice, host: Node) -> dict[str, float]:
    """With the slice's own name in it no new node could hold it, so none is launched for it."""
    names = (
        "TPU",
        one.name,
        autoscaler.head_resource(one.type),
        autoscaler.chips_resource(one.type),
    )
    return {name: host.resources[name] for name in names if name in host.resources}
