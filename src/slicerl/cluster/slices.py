"""Reserves whole, intact TPU slices, and asks the autoscaler for those that are missing.

Ray's own `slice_placement_group` will not do. It takes single hosts out of larger slices, settles
on broken ones, and launches none.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import ray
from ray.util.placement_group import PlacementGroup

from slicerl.cluster import ray_compat
from slicerl.cluster.calls import HungError, SickError
from slicerl.cluster.infra.machines import CHIPS_PER_HOST
from slicerl.cluster.inventory import Node, Slice, choose, describe, slices_in
from slicerl.cluster.ray_compat import on_kuberay
from slicerl.devices.hardware import SliceType
from slicerl.errors import LostError, RunError
from slicerl.monitor.text import plural

SICK_KEY = "slicerl/sick/"
"""This and a slice's id is the key that marks it sick in Ray's store, for infra/clean_up.py."""

_NODE_ID = "ray.io/node-id"
_HANGS_OF_A_SICK_SLICE = 2

_POLL_SECONDS = 1.0
_REMIND_SECONDS = 60.0
_PLACING_SECONDS = 10.0
_SETTLING_SECONDS = 3.0
"""How long a request waits before it asks for a new slice. One just released still looks busy."""
_ARRIVAL_SECONDS = 300.0
"""How long the other hosts of a new slice may take to follow its first."""
_QUARANTINE_SECONDS = 900.0
"""How long a sick slice is avoided. The autoscaler deletes an idle one sooner, if it can."""
_FENCE_SECONDS = 60.0
"""How long an unusable slice is kept occupied. The autoscaler deletes it only once it is idle."""

log = logging.getLogger(__name__)


class NoSliceError(RunError):
    """The cluster did not provide a slice in time."""


@dataclass(frozen=True)
class Reservation:
    """Slices that a worker holds. The placement group has a bundle for each host, in order."""

    slices: Sequence[Slice]
    group: PlacementGroup


@dataclass(eq=False)
class _SliceRequest:
    who: str
    kind: SliceType
    count: int
    is_urgent: bool
    asked_at: float = field(default_factory=time.monotonic)
    granted: asyncio.Future[Reservation] = field(default_factory=asyncio.Future)
    reported_at: float = 0.0
    reported: str = ""
    """The description of the cluster in the last message about this wait."""

    def __str__(self) -> str:
        return f"{plural(self.count, f'{self.kind.name} slice')} for {self.who}"


class SliceAllocator:
    """Hands the cluster's slices to the workers of one run.

    `run` polls the cluster and serves the requests, so it must be under way throughout.
    """

    def __init__(self, timeout_minutes: float) -> None:
        self._timeout_minutes = timeout_minutes
        self._known: list[Slice] = []
        self._waiting: list[_SliceRequest] = []
        self._taken: set[str] = set()
        self._health = SliceHealth()
        self._demand = _AutoscalerDemand()

    @contextlib.asynccontextmanager
    async def reserve(
        self, who: str, kind: SliceType, count: int = 1, *, urgent: bool = False
    ) -> AsyncIterator[Reservation]:
        """Waits for `count` slices of one type, and holds them for the length of the block.

        While an urgent request waits, no ordinary one gets a slice of its type.
        """
        request = _SliceRequest(who, kind, count, urgent)
        self._waiting.append(request)
        try:
            reservation = await request.granted
            try:
                yield reservation
            except LostError as error:
                self._health.record_failure(reservation.slices, error)
                raise
        finally:
            self._waiting.remove(request)
            if not request.granted.cancelled() and request.granted.exception() is None:
                self._release(request.granted.result())

    async def watch(self, reservation: Reservation) -> NoReturn:
        """Raises LostError once a reserved host has left. Ray would wait for it for ever."""
        while True:
            alive: set[str] = set()
            for tpu_slice in self._known:
                alive.update(host.id for host in tpu_slice.hosts)
            for tpu_slice in reservation.slices:
                if any(host.id not in alive for host in tpu_slice.hosts):
                    raise LostError(f"a host of slice {tpu_slice.name} has left the cluster")
            await asyncio.sleep(_POLL_SECONDS)

    async def run(self) -> NoReturn:
        try:
            while True:
                self._known = await asyncio.to_thread(
                    lambda: slices_in(ray.nodes(), ray_compat.available_resources())
                )
                self._health.update(self._known)
                await self._serve()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._demand.withdraw()

    async def _serve(self) -> None:
        """Grants the requests that can be granted, and asks the autoscaler for the others."""
        unserved: list[_SliceRequest] = []
        for request in sorted(self._waiting, key=lambda request: not request.is_urgent):
            if request.granted.done():
                continue
            is_behind = any(other.is_urgent and other.kind == request.kind for other in unserved)
            chosen = choose(
                self._current(), request.kind, request.count, self._taken, self._health.failures
            )
            if chosen and not is_behind:
                await self._place(request, chosen)
            if not request.granted.done():
                unserved.append(request)
        for request in unserved:
            self._report(request)
        self._ask_autoscaler([request for request in unserved if not request.granted.done()])

    async def _place(self, request: _SliceRequest, chosen: Sequence[Slice]) -> None:
        """Pins a placement group to the chosen hosts, and grants the request if that succeeds."""
        self._demand.withdraw()  # Its placement groups may have landed on the chosen slices.
        bundles = []
        selectors = []
        for tpu_slice in chosen:
            for host in tpu_slice.hosts:
                bundles.append(_bundle(tpu_slice, host))
                selectors.append({_NODE_ID: host.id})
        group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
        reservation = Reservation(chosen, group)
        self._taken.update(tpu_slice.id for tpu_slice in chosen)
        is_granted = False
        try:
            if not await asyncio.to_thread(group.wait, _PLACING_SECONDS):
                # Another job was quicker, or a host has just died.
                self._health.failures.update(tpu_slice.id for tpu_slice in chosen)
            elif not request.granted.done():
                request.granted.set_result(reservation)
                is_granted = True
        finally:
            if not is_granted:
                self._release(reservation)

    def _release(self, reservation: Reservation) -> None:
        ray.util.remove_placement_group(reservation.group)
        self._taken.difference_update(tpu_slice.id for tpu_slice in reservation.slices)

    def _current(self) -> list[Slice]:
        """Returns the slices of the last poll, with this run's own knowledge of their state."""
        slices = []
        for tpu_slice in self._known:
            if self._health.is_sick(tpu_slice):
                tpu_slice = replace(tpu_slice, state="sick")
            elif tpu_slice.id in self._taken:
                tpu_slice = replace(tpu_slice, state="in use")
            slices.append(tpu_slice)
        return slices

    def _report(self, request: _SliceRequest) -> None:
        """Tells the user that a request still waits, or fails it if it has waited too long."""
        if request.granted.done():
            return
        present = describe(self._current())
        hint = _launch_hint(request.kind)
        now = time.monotonic()
        if now - request.asked_at > 60 * self._timeout_minutes:
            error = NoSliceError(
                f"Gave up waiting for {request} after {self._timeout_minutes:g} minutes. "
                f"The cluster has {present}.\n  Fix: Check the node types and quota "
                f"(`ray status`), or raise cluster.slice_timeout_minutes.{hint}"
            )
            request.granted.set_exception(error)
        elif present != request.reported or now - request.reported_at > _REMIND_SECONDS:
            request.reported = present
            request.reported_at = now
            log.info("Waiting for %s. The cluster has %s.%s", request, present, hint)

    def _ask_autoscaler(self, unserved: Sequence[_SliceRequest]) -> None:
        missing: Counter[SliceType] = Counter()
        for request in self._needed_first(unserved) or unserved:
            if time.monotonic() - request.asked_at > _SETTLING_SECONDS:
                missing[request.kind] += request.count
        slices = self._current()
        busy = [tpu_slice for tpu_slice in slices if tpu_slice.state == "in use"]
        unusable = [tpu_slice for tpu_slice in slices if self._health.is_unusable(tpu_slice)]
        self._demand.ask(missing, busy, unusable)

    def _needed_first(self, unserved: Sequence[_SliceRequest]) -> list[_SliceRequest]:
        """Returns the requests that training needs to start, if the others would delay them.

        These are the urgent ones and one rollout worker's. GCP's provider sets up no slice until it
        has created all that were asked for, one batch after another.
        """
        if on_kuberay() or not any(request.is_urgent for request in self._waiting):
            return []
        first = [request for request in unserved if request.is_urgent]
        others = [request for request in self._waiting if not request.is_urgent]
        if all(request in unserved for request in others):
            first += others[:1]
        return first


class SliceHealth:
    """What a run has learnt about the slices that it has seen, by their ids."""

    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        self._hangs: Counter[str] = Counter()
        self._first_seen: dict[str, float] = {}
        self._sick_since: dict[str, float] = {}

    def update(self, slices: Sequence[Slice]) -> None:
        """Notes the slices that are new, and ends the quarantines that have run out."""
        now = time.monotonic()
        for tpu_slice in slices:
            self._first_seen.setdefault(tpu_slice.id, now)
        for slice_id, since in list(self._sick_since.items()):
            if now - since > _QUARANTINE_SECONDS:
                del self._sick_since[slice_id]
                ray_compat.delete_key(SICK_KEY + slice_id)

    def record_failure(self, slices: Sequence[Slice], error: LostError) -> None:
        """Notes that `error` ended the worker on these slices, and quarantines a sick one."""
        self.failures.update(tpu_slice.id for tpu_slice in slices)
        if isinstance(error, SickError):
            self._quarantine(slices[error.slice_number])
        elif isinstance(error, HungError):
            for tpu_slice in slices:
                self._hangs[tpu_slice.id] += 1
                if self._hangs[tpu_slice.id] >= _HANGS_OF_A_SICK_SLICE:
                    self._quarantine(tpu_slice)

    def is_sick(self, tpu_slice: Slice) -> bool:
        return tpu_slice.id in self._sick_since

    def is_unusable(self, tpu_slice: Slice) -> bool:
        """Returns whether this slice will never become free, so that another must be launched."""
        if tpu_slice.state == "incomplete":
            # KubeRay gives up on late hosts by itself, and must be asked for whole slices only.
            is_late = time.monotonic() - self._first_seen[tpu_slice.id] > _ARRIVAL_SECONDS
            return is_late and not on_kuberay()
        return tpu_slice.state in ("broken", "sick")

    def _quarantine(self, tpu_slice: Slice) -> None:
        self._sick_since[tpu_slice.id] = time.monotonic()
        ray_compat.put_key(SICK_KEY + tpu_slice.id, tpu_slice.name)


@dataclass(frozen=True)
class _DemandGroup:
    """The description of a placement group that exists only to make the autoscaler act."""

    bundle: tuple[tuple[str, float], ...]
    bundles: int = 1
    selector: str | None = None
    """A label selector over node ids."""
    number: int = 0
    """Tells apart the groups for slices of one type."""

    def create(self) -> PlacementGroup:
        selectors = [{_NODE_ID: self.selector}] * self.bundles if self.selector else None
        bundles = [dict(self.bundle)] * self.bundles
        return ray.util.placement_group(bundles, bundle_label_selector=selectors)


class _AutoscalerDemand:
    """Asks the autoscaler for slices, by placement groups that only a usable one can satisfy.

    GCP's autoscaler counts a slice as one node, and ignores label selectors. KubeRay's counts
    hosts, and rounds them down to whole slices.
    """

    def __init__(self) -> None:
        self._groups: dict[_DemandGroup, PlacementGroup] = {}
        self._fenced_at: dict[str, float] = {}

    def ask(
        self, missing: Mapping[SliceType, int], busy: Sequence[Slice], unusable: Sequence[Slice]
    ) -> None:
        """Asks for the `missing` slices, beyond the `busy` and `unusable` ones, and no more."""
        wanted = []
        for tpu_slice in unusable:
            if tpu_slice.type in missing and not on_kuberay():
                wanted += self._fence(tpu_slice)
        for kind, count in missing.items():
            excluded = [tpu_slice for tpu_slice in (*busy, *unusable) if tpu_slice.type == kind]
            for number in range(count):
                wanted += _groups_for(kind, number, excluded)
        self._set_groups(wanted)

    def withdraw(self) -> None:
        self._set_groups([])

    def _fence(self, tpu_slice: Slice) -> list[_DemandGroup]:
        """Returns a group that occupies an unusable slice's first host.

        GCP's autoscaler would otherwise take that slice to meet the demand.
        """
        first = tpu_slice.hosts[0]
        names = (_head_resource(tpu_slice.type), tpu_slice.name)
        since = self._fenced_at.setdefault(tpu_slice.id, time.monotonic())
        if time.monotonic() - since > _FENCE_SECONDS or not first.resources.keys() >= set(names):
            return []
        return [_DemandGroup(tuple((name, 1) for name in names), selector=first.id)]

    def _set_groups(self, wanted: Sequence[_DemandGroup]) -> None:
        for group in reversed(list(self._groups)):
            if group not in wanted:
                ray.util.remove_placement_group(self._groups.pop(group))
        for group in wanted:
            if group not in self._groups:
                self._groups[group] = group.create()


def _groups_for(kind: SliceType, number: int, excluded: Sequence[Slice]) -> list[_DemandGroup]:
    """Returns the groups that make the autoscaler launch one slice of this type."""
    ids = [host.id for tpu_slice in excluded for host in tpu_slice.hosts]
    selector = f"!in({','.join(ids)})" if ids else None
    first_host = _DemandGroup(((_head_resource(kind), 1),), 1, selector, number)
    if not _asks_for_each_host(kind):
        return [first_host]
    bundle = ((_chips_resource(kind), CHIPS_PER_HOST),)
    each_host = _DemandGroup(bundle, kind.chips // CHIPS_PER_HOST, selector, number)
    # Eight v5e or v6e chips may be on two hosts or on one, so both kinds of group are asked for.
    return [each_host, first_host] if kind.may_be_one_host else [each_host]


def _asks_for_each_host(kind: SliceType) -> bool:
    return on_kuberay() and kind.chips > CHIPS_PER_HOST


def _bundle(tpu_slice: Slice, host: Node) -> dict[str, float]:
    """Returns the bundle that reserves one host.

    It includes the slice's name, so no new node could hold it and none is launched for it.
    """
    names = (
        "TPU",
        tpu_slice.name,
        _head_resource(tpu_slice.type),
        _chips_resource(tpu_slice.type),
    )
    return {name: host.resources[name] for name in names if name in host.resources}


def _head_resource(kind: SliceType) -> str:
    """Returns the name of the resource that Ray gives to the first host of a slice."""
    return f"TPU-{kind.name}-head"


def _chips_resource(kind: SliceType) -> str:
    """Returns the name of the resource by which a KubeRay worker group counts its hosts' chips."""
    return f"TPU-{kind.name}-chips"


def _launch_hint(kind: SliceType) -> str:
    """Returns a sentence on what the cluster may lack to launch this type, if anything."""
    if on_kuberay() and not kind.may_be_one_host:
        return (
            f" KubeRay launches one only if its worker group has the resource "
            f"{_chips_resource(kind)}, as in the manifest that `slicerl infra` prints."
        )
    if kind.chip.generation == "v7x" and not on_kuberay():
        return " A cluster from `ray up` cannot launch v7x slices, which need GKE."
    return ""
