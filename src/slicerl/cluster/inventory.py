"""Works out which slices a cluster has from `ray.nodes()`, and chooses among them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError

type SliceState = Literal["free", "in use", "incomplete", "broken", "sick"]
"""An incomplete slice may still be starting. A broken one has lost a host, a sick one a chip."""
type Resources = Mapping[str, float]


@dataclass(frozen=True)
class Node:
    """A Ray node that is a TPU host."""

    id: str
    chips: int
    resources: Resources
    worker_id: int
    is_alive: bool


@dataclass(frozen=True)
class Slice:
    """A TPU slice in the cluster."""

    name: str
    type: SliceType
    hosts: tuple[Node, ...]
    """The live ones, in the order of their worker ids."""
    state: SliceState

    @property
    def id(self) -> str:
        """The id of its first node. Unlike its name, this changes when a slice is replaced."""
        return self.hosts[0].id


class _SliceKey(NamedTuple):
    name: str
    type: SliceType
    single_host: str | None
    """Single hosts may all carry the name of their group, so their node ids tell them apart."""


def slices_in(
    nodes: Iterable[Mapping[str, Any]], available: Mapping[str, Resources]
) -> list[Slice]:
    """Groups the records of `ray.nodes()` into slices.

    `available` holds the unclaimed resources of each node that has reported them.
    """
    members: dict[_SliceKey, list[Node]] = defaultdict(list)
    for record in nodes:
        labels = record["Labels"]
        try:
            kind = SliceType.parse(labels.get("ray.io/tpu-pod-type", ""))
        except InputError:
            continue
        node = _node(record, kind)
        name = labels.get("ray.io/tpu-slice-name", node.id[:8])
        members[_SliceKey(name, kind, node.id if node.chips >= kind.chips else None)].append(node)

    slices = []
    for key in sorted(members, key=lambda key: key.name):
        alive = [node for node in members[key] if node.is_alive]
        alive.sort(key=lambda node: node.worker_id)
        if not alive:
            continue
        state: SliceState
        if _is_whole(alive, key.type):
            state = "free" if all(_is_unclaimed(node, available) for node in alive) else "in use"
        else:
            state = "broken" if _has_lost_a_host(members[key]) else "incomplete"
        slices.append(Slice(key.name, key.type, tuple(alive), state))
    return slices


def _node(record: Mapping[str, Any], kind: SliceType) -> Node:
    chips = int(record["Resources"].get("TPU", 0))
    if kind.chip.devices > 1:
        # A v7x host has four chips, and may count each of their two devices as a TPU.
        chips = min(chips, 4)
    worker_id = int(record["Labels"].get("ray.io/tpu-worker-id", 0))
    return Node(record["NodeID"], chips, record["Resources"], worker_id, record["Alive"])


def _is_whole(hosts: Sequence[Node], kind: SliceType) -> bool:
    are_distinct = len({host.worker_id for host in hosts}) == len(hosts)
    return are_distinct and sum(host.chips for host in hosts) == kind.chips


def _has_lost_a_host(members: Sequence[Node]) -> bool:
    """Returns whether a host that had joined this slice is dead.

    Ray also lists the dead hosts of earlier slices of the same name. Those do not count.
    """
    joined = Counter(node.worker_id for node in members)
    present = {node.worker_id for node in members if node.is_alive}
    generation = min(joined[worker_id] for worker_id in present)
    return any(joined[worker_id] >= generation for worker_id in joined.keys() - present)


def _is_unclaimed(host: Node, available: Mapping[str, Resources]) -> bool:
    return available.get(host.id, host.resources).get("TPU", 0) == host.resources["TPU"]


def choose(
    slices: Sequence[Slice],
    kind: SliceType,
    count: int,
    taken: Collection[str],
    failures: Mapping[str, int],
) -> list[Slice] | None:
    """Returns `count` free slices of this type with equally many hosts, or None.

    Those with the fewest `failures` go first, since Ray is slow to notice a dead host.
    """
    by_hosts: dict[int, list[Slice]] = defaultdict(list)
    for tpu_slice in sorted(slices, key=lambda tpu_slice: failures.get(tpu_slice.id, 0)):
        if tpu_slice.type == kind and tpu_slice.state == "free" and tpu_slice.id not in taken:
            alike = by_hosts[len(tpu_slice.hosts)]
            alike.append(tpu_slice)
            if len(alike) == count:
                return alike
    return None


def describe(slices: Sequence[Slice]) -> str:
    """Returns a count of the slices by type and state, as in "2 v6e-8 free"."""
    counts = Counter(f"{tpu_slice.type.name} {tpu_slice.state}" for tpu_slice in slices)
    return ", ".join(f"{counts[kind]} {kind}" for kind in sorted(counts)) or "no TPU slices"
