"""What the autoscaler is asked for: placement groups that only a usable slice can satisfy.

GCP's autoscaler counts a slice as one node and ignores label selectors. KubeRay's counts hosts, and
rounds them down to whole slices.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray._common.usage.usage_constants import KUBERAY_ENV
from ray.util.placement_group import PlacementGroup

from slicerl.cluster.inventory import Slice
from slicerl.devices.hardware import SliceType

NODE_ID = "ray.io/node-id"
_CHIPS_PER_HOST = 4
"""Of every slice with several hosts."""
_FENCE_SECONDS = 60.0
"""A fenced slice is not idle, and the autoscaler deletes only idle ones."""


@dataclass(frozen=True)
class _Group:
    bundle: tuple[tuple[str, float], ...]
    bundles: int = 1
    selector: str | None = None
    """Of node ids."""
    number: int = 0
    """Tells apart the groups for slices of one type."""

    def create(self) -> PlacementGroup:
        selectors = [{NODE_ID: self.selector}] * self.bundles if self.selector else None
        bundles = [dict(self.bundle)] * self.bundles
        return ray.util.placement_group(bundles, bundle_label_selector=selectors)


class Demand:
    def __init__(self) -> None:
        self._groups: dict[_Group, PlacementGroup] = {}
        self._fenced_at: dict[str, float] = {}

    def ask(
        self, missing: Mapping[SliceType, int], busy: Sequence[Slice], useless: Sequence[Slice]
    ) -> None:
        """Asks for slices other than the `busy` and the `useless` ones, and for nothing else."""
        wanted = []
        for one in useless:
            if one.type in missing and not on_kuberay():
                wanted += self._fence(one)
        for kind, count in missing.items():
            shunned = [one for one in (*busy, *useless) if one.type == kind]
            for number in range(count):
                wanted += _groups_for(kind, number, shunned)
        self._keep(wanted)

    def withdraw(self) -> None:
        self._keep([])

    def _fence(self, one: Slice) -> list[_Group]:
        """Holds the first host's resource, or GCP's autoscaler would see the demand as met."""
        first = one.hosts[0]
        names = (head_resource(one.type), one.name)
        since = self._fenced_at.setdefault(one.id, time.monotonic())
        if time.monotonic() - since > _FENCE_SECONDS or not first.resources.keys() >= set(names):
            return []
        return [_Group(tuple((name, 1) for name in names), selector=first.id)]

    def _keep(self, wanted: Sequence[_Group]) -> None:
        for group in reversed(list(self._groups)):
            if group not in wanted:
                ray.util.remove_placement_group(self._groups.pop(group))
        for group in wanted:
            if group not in self._groups:
                self._groups[group] = group.create()


def _groups_for(kind: SliceType, number: int, shunned: Sequence[Slice]) -> list[_Group]:
    ids = [host.id for one in shunned for host in one.hosts]
    selector = f"!in({','.join(ids)})" if ids else None
    first_host = _Group(((head_resource(kind), 1),), 1, selector, number)
    if not _asks_for_each_host(kind):
        return [first_host]
    bundle = ((chips_resource(kind), _CHIPS_PER_HOST),)
    each_host = _Group(bundle, kind.chips // _CHIPS_PER_HOST, selector, number)
    # Eight v5e or v6e chips come on two hosts, or on one whose group needs no resource of ours.
    return [each_host, first_host] if kind.may_be_one_host else [each_host]


def _asks_for_each_host(kind: SliceType) -> bool:
    return on_kuberay() and kind.chips > _CHIPS_PER_HOST


def on_kuberay() -> bool:
    """The operator sets this variable in every pod."""
    return KUBERAY_ENV in os.environ


def head_resource(kind: SliceType) -> str:
    """Ray gives it to the first host of a slice."""
    return f"TPU-{kind.name}-head"


def chips_resource(kind: SliceType) -> str:
    """A KubeRay worker group gives each of its hosts as many as it has chips."""
    return f"TPU-{kind.name}-chips"


def requirement(kind: SliceType) -> str:
    """What a cluster needs to launch this type and may well lack, as a sentence to append."""
    if on_kuberay() and not kind.may_be_one_host:
        return (
            f" KubeRay launches one only if its worker group has the resource "
            f"{chips_resource(kind)}, as in infra/kuberay.yaml."
        )
    if kind.chip.generation == "v7x" and not on_kuberay():
        return " A cluster from `ray up` cannot launch v7x slices, which need GKE."
    return ""
