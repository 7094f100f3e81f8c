"""Which slices a cluster has, and which of them to take. Pure functions of `ray.nodes()`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError

type State = Literal["free", "in use", "incomplete", "broken", "sick"]
type Resources = Mapping[str, float]


@dataclass(frozen=True)
class Node:
    id: str
    chips: int
    resources: Resources
    worker_id: int
    is_alive: bool


@dataclass(frozen=True)
class Slice:
    """`hosts` are the live ones, by worker id. An incomplete slice may still be starting."""

    name: str
    type: SliceType
    hosts: tuple[Node, ...]
    state: State

    @property
    def id(self) -> str:
        """Names are used again when a slice is replaced, and node ids are not."""
        return self.hosts[0].id


class _SliceKey(NamedTuple):
    name: str
    type: SliceType
    single_host: str | None
    """Single hosts may all carry the name of their group, so their node ids tell them apart."""


def slices_in(
    nodes: Iterable[Mapping[str, Any]], available: Mapping[str, Resources]
) -> list[Slice]:
    """`available` holds the unclaimed resources of each node that has reported them."""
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
        state: State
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
    """The dead hosts of an earlier slice of the same name do not count."""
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
    """`count` free slices with equally many hosts.

    Those that failed least go first, since Ray notices a dead host late.
    """
    by_hosts: dict[int, list[Slice]] = defaultdict(list)
    for one in sorted(slices, key=lambda one: failures.get(one.id, 0)):
        if one.type == kind and one.state == "free" and one.id not in taken:
            alike = by_hosts[len(one.hosts)]
            alike.append(one)
            if len(alike) == count:
                return alike
    return None


def describe(slices: Sequence[Slice]) -> str:
    counts = Counter(f"{one.type.name} {one.state}" for one in slices)
    return ", ".join(f"{counts[kind]} {kind}" for kind in sorted(counts)) or "no TPU slices"
