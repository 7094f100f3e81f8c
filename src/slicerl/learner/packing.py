"""Packs datums into rows of fixed length, with each group's prompt once in front of its replies.

One number for each token gives the whole attention mask: token i sees token j if
j <= i < visible_until[j]. A prompt is visible to the end of its group, and a reply to its own end.

Laying datums out in rows needs little but their lengths. The arrays are then written for one host
at a time, and hold only that host's share of the rows.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slicerl.types import Datum, KeptRouting, Routing

# A row costs its length in tokens, plus a pass over the whole gradient, plus attention's square.
_ROW_OVERHEAD = 100
_LENGTH_THAT_DOUBLES_COST = 4000
# Each length is compiled when first used, so an odd one must save some tokens to be chosen.
_ROUND_LENGTH = 128
_ODD_LENGTH_OVERHEAD = 150


class Microbatch[A](NamedTuple):
    """Packed rows for one pass of the model. Each array is [row, length].

    The first four and `routing` have an entry for each input token, and the others for each trained
    token.
    """

    tokens: A
    positions: A
    visible_until: A
    is_input: A
    """False for padding."""
    source: A
    """The input whose output predicts this trained token."""
    target: A
    sequence: A
    """Numbers the datums of a row from 1. Padding is 0."""
    lag: A
    sampler_logprobs: A
    old_logprobs: A
    """The learner's log-probs before this step's first update. NaN in that first update."""
    advantages: A
    weights: A
    routing: A | None
    """The experts that the sampler computed each input with, as [row, length x layer x choice]."""
    parameters: dict[str, A] | None = None
    """The parameters of a loss that a call has chosen, each the same for every token."""

    def map(self, change: Callable[[Any], Any]) -> "Microbatch[Any]":
        """Returns the microbatch with each of its arrays changed. It must have no `parameters`."""
        arrays: list[Any] = [None if array is None else change(array) for array in self]
        return Microbatch(*arrays)


def empty_microbatch(rows: int, length: int, choices: int = 0) -> Microbatch[np.ndarray]:
    """Returns rows of padding. `choices` is the number of experts recorded for each token."""

    def zeros(dtype: type) -> np.ndarray:
        return np.zeros((rows, length), dtype)

    return Microbatch(
        tokens=zeros(np.int32),
        positions=zeros(np.int32),
        visible_until=np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1)),
        is_input=zeros(np.bool_),
        source=zeros(np.int32),
        target=zeros(np.int32),
        sequence=zeros(np.int32),
        lag=zeros(np.int32),
        sampler_logprobs=zeros(np.float32),
        old_logprobs=np.full((rows, length), np.nan, np.float32),
        advantages=zeros(np.float32),
        weights=zeros(np.float32),
        routing=np.full((rows, length * choices), -1, np.int16) if choices else None,
    )


class DatumLocation(NamedTuple):
    """Where in the microbatches a datum's trained tokens are listed."""

    microbatch: int
    row: int
    span: slice


@dataclass(frozen=True)
class Packed:
    """The microbatches that some datums were packed into."""

    microbatches: list[Microbatch[np.ndarray]]
    places: list[DatumLocation]
    """The location of each datum, in the order that they were given."""


@dataclass
class _PrefixTree:
    """Datums that begin with the same `shared` tokens, which a row holds only once."""

    shared: int
    branches: dict[int, Datum] = field(default_factory=dict)
    own_tokens: int = 0

    @property
    def size(self) -> int:
        return self.shared + self.own_tokens

    def branch_size(self, datum: Datum) -> int:
        """Returns how many inputs a datum adds. Its last token is only a target."""
        return len(datum.tokens) - 1 - self.shared

    def add(self, number: int, datum: Datum) -> None:
        self.branches[number] = datum
        self.own_tokens += self.branch_size(datum)

    def split(self, room: int) -> tuple["_PrefixTree", "_PrefixTree"]:
        """Returns a tree of the longest branches that fit into `room`, and a tree of the rest."""
        rest = _PrefixTree(self.shared)
        if self.size <= room:
            return self, rest
        part = _PrefixTree(self.shared)
        for number, datum in sorted(self.branches.items(), key=lambda item: -len(item[1].tokens)):
            (part if part.size + self.branch_size(datum) <= room else rest).add(number, datum)
        return part, rest


type _Row = list[_PrefixTree]


class RoutingSpan(NamedTuple):
    """Some tokens of a routing record that a host keeps."""

    record: KeptRouting
    start: int
    stop: int


@dataclass(frozen=True)
class HostRows:
    """One host's share of some microbatches, with the routing apart. Arrays are [shard, token]."""

    microbatches: list[Microbatch[np.ndarray]]
    choices: int
    """The number of experts recorded for each token."""
    routing: dict[tuple[int, int, int], np.ndarray | RoutingSpan]
    """Runs of the inputs' routing, by the microbatch, shard and token at which each begins."""

    def with_routing(
        self, read: Callable[[list[RoutingSpan]], list[np.ndarray]] | None = None
    ) -> list[Microbatch[np.ndarray]]:
        """Returns the whole microbatches. `read` fetches the records that hosts keep."""
        if not self.choices:
            return self.microbatches
        spans = [run for run in self.routing.values() if isinstance(run, RoutingSpan)]
        fetched = iter(read(spans) if read else ())
        shards, length = self.microbatches[0].tokens.shape
        arrays = np.full((len(self.microbatches), shards, length, self.choices), -1, np.int16)
        for (microbatch, shard, start), run in self.routing.items():
            values = next(fetched) if isinstance(run, RoutingSpan) else run
            arrays[microbatch, shard, start : start + len(values)] = values
        return [
            batch._replace(routing=array.reshape(shards, -1))
            for batch, array in zip(self.microbatches, arrays, strict=True)
        ]


@dataclass(frozen=True)
class Packing:
    """The datums in each row of each microbatch. A row is cut between `parts` data shards."""

    microbatches: list[list[_Row]]
    length: int
    parts: int
    choices: int
    has_kept_routing: bool

    def places(self) -> list[DatumLocation]:
        """Returns the location of each datum, in the order that they were given."""
        found = {}
        for microbatch, rows in enumerate(self.microbatches):
            for row, trees in enumerate(rows):
                stop = 0
                for number, datum in (item for tree in trees for item in tree.branches.items()):
                    start, stop = stop, stop + int(np.count_nonzero(datum.trained))
                    found[number] = DatumLocation(microbatch, row, slice(start, stop))
        return [found[number] for number in range(len(found))]

    def rows_for(self, shards: Sequence[int]) -> HostRows:
        """Writes what these data shards hold. They must be in order."""
        rows = sorted({shard // self.parts for shard in shards})
        stretch = self.length // self.parts
        own = [rows.index(one // self.parts) * self.parts + one % self.parts for one in shards]
        chosen = slice(None) if len(own) == len(rows) * self.parts else own
        written = HostRows([], self.choices, {})
        for number, microbatch in enumerate(self.microbatches):
            batch = empty_microbatch(len(rows), self.length)
            runs = {
                row: _RowWriter(batch, at).write(microbatch[row]) for at, row in enumerate(rows)
            }
            written.microbatches.append(batch.map(lambda one: one.reshape(-1, stretch)[chosen]))
            for place, shard in enumerate(shards if self.choices else ()):
                row, part = divmod(shard, self.parts)
                for start, run in _runs_between(runs[row], part * stretch, (part + 1) * stretch):
                    written.routing[number, place, start] = run
        return written


def lay_out(
    datums: Sequence[Datum],
    rows: int,
    lengths: Sequence[int],
    sparsity: float = 1,
    parts: int = 1,
    hosts: Sequence[Sequence[int]] = (),
) -> Packing:
    """Assigns datums to microbatches of `rows` rows, at the cheapest of the `lengths`.

    `sparsity` is how many weights the model has for each one that a token uses. `hosts` has the
    data shards of each host.
    """
    choices = _recorded_choices(datums)
    trees = _prefix_trees(datums)
    longest = max(len(datum.tokens) - 1 for datum in datums)
    layouts = {length: _fill_rows(trees, length) for length in lengths if length >= longest}

    def cost(length: int) -> float:
        row_cost = sparsity * _ROW_OVERHEAD + length * (1 + length / _LENGTH_THAT_DOUBLES_COST)
        compiling = _ODD_LENGTH_OVERHEAD if length % _ROUND_LENGTH else 0
        return math.ceil(len(layouts[length]) / rows) * row_cost + compiling

    length = min(layouts, key=cost)
    rows_of_hosts = [sorted({shard // parts for shard in shards}) for shards in hosts]
    microbatches = _place_rows(layouts[length], rows, rows_of_hosts)
    is_kept = any(isinstance(datum.routing, KeptRouting) for datum in datums)
    return Packing(microbatches, length, parts, choices, is_kept)


def pack(datums: Sequence[Datum], rows: int, lengths: Sequence[int], sparsity: float = 1) -> Packed:
    """Lays datums out, and writes all the rows, for an engine that has the only host."""
    packing = lay_out(datums, rows, lengths, sparsity)
    return Packed(packing.rows_for(range(rows)).with_routing(), packing.places())


def require_routing(datums: Iterable[Datum]) -> None:
    """Raises unless every input has recorded routing, so that replay is never skipped unnoticed."""
    for datum in datums:
        inputs = len(datum.tokens) - 1
        recorded = _shape(datum.routing)[0] if datum.routing else 0
        if recorded < inputs:
            raise ValueError(
                f"The sampler's routing is recorded for {recorded} of a sequence's {inputs} inputs."
            )


def routing_between(record: Sequence[np.ndarray], start: int, stop: int) -> np.ndarray:
    """Returns the routing of some of a record's tokens, as [token, layer x choice]."""
    parts = []
    for part in record:
        parts.append(part[max(start, 0) : max(stop, 0)].reshape(-1, math.prod(part.shape[1:])))
        start, stop = start - len(part), stop - len(part)
    return np.concatenate(parts)


def alike_tokens(one: Sequence[np.ndarray], other: Sequence[np.ndarray], limit: int) -> int:
    """Returns how many leading tokens two records route alike, up to `limit`."""
    limit = min(limit, sum(map(len, one)), sum(map(len, other)))
    differs = (routing_between(one, 0, limit) != routing_between(other, 0, limit)).any(1)
    return int(differs.argmax()) if differs.any() else limit


def _shape(routing: Routing) -> tuple[int, ...]:
    if isinstance(routing, KeptRouting):
        return routing.shape
    return sum(map(len, routing)), *routing[0].shape[1:]


def _recorded_choices(datums: Sequence[Datum]) -> int:
    first = next((datum.routing for datum in datums if datum.routing), None)
    if first is None:
        return 0
    require_routing(datums)
    return math.prod(_shape(first)[1:])


def _prefix_trees(datums: Sequence[Datum]) -> list[_PrefixTree]:
    groups: dict[int, dict[int, Datum]] = defaultdict(dict)
    for number, datum in enumerate(datums):
        groups[datum.group][number] = datum
    trees = []
    for group in groups.values():
        trees.append(_PrefixTree(_shared_tokens(list(group.values()))))
        for number, datum in group.items():
            trees[-1].add(number, datum)
    return trees


def _shared_tokens(group: list[Datum]) -> int:
    """Returns the length of the prefix that a group's datums can share."""
    # The input that predicts a datum's first trained token is never shared, so that each input
    # predicts at most one trained token.
    limit = min(int(datum.trained.argmax()) for datum in group) - 1
    prefixes = np.stack([datum.tokens[:limit] for datum in group])
    differs = (prefixes != prefixes[0]).any(0)
    shared = int(differs.argmax()) if differs.any() else limit
    # New weights can arrive between two of a group's replies, and route its prompt differently.
    first = group[0].routing
    for datum in group:
        if isinstance(datum.routing, KeptRouting):
            shared = min(shared, datum.routing.alike)
        elif datum.routing and isinstance(first, tuple):
            shared = alike_tokens(first, datum.routing, shared)
    return shared


def _fill_rows(trees: list[_PrefixTree], length: int) -> list[_Row]:
    """Assigns trees to rows: the largest first, each to the fullest row that has room for it.

    A tree that fits no row whole fills the gaps in several, each with a copy of its prefix.
    """
    rows: list[_Row] = []
    by_room: list[tuple[int, int]] = []
    for tree in sorted(trees, key=lambda tree: -tree.size):
        while tree.branches:
            fullest = bisect.bisect_left(by_room, (tree.size, 0))
            if fullest == len(by_room):
                longest = max(map(tree.branch_size, tree.branches.values()))
                fullest = bisect.bisect_left(by_room, (tree.shared + longest, 0))
            if fullest < len(by_room):
                room, row = by_room.pop(fullest)
            else:
                room, row = length, len(rows)
                rows.append([])
            part, tree = tree.split(room)
            rows[row].append(part)
            bisect.insort(by_room, (room - part.size, row))
    return rows


def _place_rows(
    filled: list[_Row], rows: int, rows_of_hosts: Sequence[Sequence[int]]
) -> list[list[_Row]]:
    """Puts each row on the host that keeps its routing, if that has room, and the rest in order."""
    microbatches: list[list[_Row]] = [[[] for _ in range(rows)] for _ in filled[::rows]]

    def free_among(numbers: Sequence[int]) -> Iterator[_Row]:
        return (batch[row] for batch in microbatches for row in numbers if not batch[row])

    free_on_host = list(map(free_among, rows_of_hosts))
    rest = []
    for trees in filled:
        routing = next(iter(trees[0].branches.values())).routing
        near = next(free_on_host[routing.host], None) if isinstance(routing, KeptRouting) else None
        if near is None:
            rest.append(trees)
        else:
            near += trees
    for trees, free in zip(rest, free_among(range(rows)), strict=False):
        free += trees
    return microbatches


class _InputRun(NamedTuple):
    """Consecutive inputs of a row, which are a datum's tokens from `start` on."""

    span: slice
    datum: Datum
    start: int


def _runs_between(
    runs: list[_InputRun], first: int, end: int
) -> Iterator[tuple[int, np.ndarray | RoutingSpan]]:
    """Yields the routing of a row's inputs from `first` to `end`, and each run's place in them."""
    for span, datum, offset in runs:
        start, stop = max(span.start, first), min(span.stop, end)
        if start >= stop:
            continue
        tokens = offset + start - span.start, offset + stop - span.start
        if isinstance(datum.routing, KeptRouting):
            yield start - first, RoutingSpan(datum.routing, *tokens)
        else:
            yield start - first, routing_between(datum.routing or (), *tokens)


class _RowWriter:
    """Fills one row of a microbatch from left to right, with all but its routing."""

    def __init__(self, microbatch: Microbatch[np.ndarray], row: int) -> None:
        self._row = microbatch.map(lambda part: part[row])
        self._inputs = 0
        self._outputs = 0
        self._sequences = 0
        self._runs: list[_InputRun] = []

    def write(self, trees: _Row) -> list[_InputRun]:
        """Writes the trees, and returns where the inputs came from."""
        for tree in trees:
            first = next(iter(tree.branches.values()))
            self._write_inputs(first, 0, tree.shared, visible_for=tree.size)
            for datum in tree.branches.values():
                self._write_outputs(datum, tree.shared)
                size = tree.branch_size(datum)
                self._write_inputs(datum, tree.shared, size, visible_for=size)
        return self._runs

    def _write_inputs(self, datum: Datum, start: int, count: int, visible_for: int) -> None:
        span = slice(self._inputs, self._inputs + count)
        self._row.tokens[span] = datum.tokens[start : start + count]
        self._row.positions[span] = np.arange(start, start + count)
        self._row.visible_until[span] = self._inputs + visible_for
        self._row.is_input[span] = True
        self._runs.append(_InputRun(span, datum, start))
        self._inputs = span.stop

    def _write_outputs(self, datum: Datum, shared: int) -> None:
        trained = np.flatnonzero(datum.trained)
        span = slice(self._outputs, self._outputs + len(trained))
        self._outputs = span.stop
        self._sequences += 1
        row = self._row
        row.source[span] = self._inputs + trained - 1 - shared
        row.target[span] = datum.tokens[trained]
        row.sequence[span] = self._sequences
        row.lag[span] = datum.lag[trained]
        row.sampler_logprobs[span] = datum.sampler_logprobs[trained]
        if datum.old_logprobs is not None:
            row.old_logprobs[span] = datum.old_logprobs[trained]
        row.advantages[span] = datum.advantages[trained]
        row.weights[span] = datum.weights[trained]
