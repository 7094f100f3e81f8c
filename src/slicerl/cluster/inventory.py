"""Which slices a cluster has, and which of them to take. Pure functions of what `ray.nodes()` returns."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError

type State = Literal["free", "in use", "incomplete", "broken"]


@dataclass(frozen=True)
class Node:
    id: str
    chips: int
    resources: Mapping[str, float]


@dataclass(frozen=True)
class Slice:
    """`hosts` are the live ones, in the order of their worker ids. An incomplete slice may still be starting."""

    name: str
    type: SliceType
    hosts: tuple[Node, ...]
    state: State

    @property
    def id(self) -> str:
        """Names are used again when a slice is replaced, and node ids are not."""
        return self.hosts[0].id


def slices_in(
    nodes: Iterable[Mapping[str, Any]], available: Mapping[str, Mapping[str, float]]
) -> list[Slice]:
    """`available` holds the unclaimed resources of each node that has reported them."""
    grouped = defaultdict(list)
    for node in nodes:
        labels = node["Labels"]
        try:
            kind = SliceType.parse(labels.get("ray.io/tpu-pod-type", ""))
        except InputError:
            continue
        name = labels.get("ray.io/tpu-slice-name", node["NodeID"][:8])
        # Single hosts may all carry the name of their group.
        grouped[name, kind, node["NodeID"] if _chips(node, kind) >= kind.chips else ""].append(node)

    slices = []
    for (name, kind, _), members in sorted(grouped.items(), key=lambda item: item[0][0]):
        alive = sorted((node for node in members if node["Alive"]), key=_worker_id)
        hosts = tuple(Node(node["NodeID"], _chips(node, kind), node["Resources"]) for node in alive)
        is_whole = sum(host.chips for host in hosts) == kind.chips and len(
            set(map(_worker_id, alive))
        ) == len(alive)
        state: State
        if not is_whole:
            state = "broken" if len(alive) < len(members) else "incomplete"
        else:
            unclaimed = [
                available.get(host.id, host.resources).get("TPU", 0) == host.resources["TPU"]
                for host in hosts
            ]
            state = "free" if all(unclaimed) else "in use"
        if hosts:
            slices.append(Slice(name, kind, hosts, state))
    return slices


def _chips(node: Mapping[str, Any], kind: SliceType) -> int:
    count = int(node["Resources"].get("TPU", 0))
    # A v7x host has four chips, and may count each of their two devices as a TPU.
    return min(count, 4) if kind.chip.devices > 1 else count


def _worker_id(node: Mapping[str, Any]) -> int:
    return int(node["Labels"].get("ray.io/tpu-worker-id", 0))


def choose(
    slices: Sequence[Slice],
    kind: SliceType,
    count: int,
    taken: Collection[str],
    failures: Mapping[str, int],
) -> list[Slice] | None:
    """`count` free slices with equally many hosts. Those that failed least go first: Ray notices a dead host late."""
    free = [
        one for one in slices if one.type == kind and one.state == "free" and one.id not in taken
    ]
    alike = defaultdict(list)
    for one in sorted(free, key=lambda one: failures.get(one.id, 0)):
        alike[len(one.hosts)].append(one)
        if len(alike[len(one.hosts)]) == count:
            return alike[len(one.hosts)]
    return None


def describe(slices: Sequence[Slice]) -> str:
    counts = Counter((one.type.name, one.state) for one in slices)
    return (
        ", ".join(f"{count} {name} {state}" for (name, state), count in sorted(counts.items()))
        or "no TPU slices"
    )
