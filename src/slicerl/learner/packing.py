"""Packs datums into rows of fixed length, with each group's prompt once in front of its replies.

One number for each token gives the whole attention mask: token i sees token j if
j <= i < visible_until[j]. A prompt is visible to the end of its group, and a reply to its own end.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slicerl.types import Datum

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


def pack(datums: Sequence[Datum], rows: int, lengths: Sequence[int], sparsity: float = 1) -> Packed:
    """Packs datums into microbatches of `rows` rows, at the cheapest of the `lengths`.

    `sparsity` is how many weights the model has for each one that a token uses.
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
    microbatches = [empty_microbatch(rows, length, choices) for _ in layouts[length][::rows]]
    places = {}
    for index, in_row in enumerate(layouts[length]):
        microbatch, row = divmod(index, rows)
        writer = _RowWriter(microbatches[microbatch], row)
        for number, span in writer.write(in_row):
            places[number] = DatumLocation(microbatch, row, span)
    return Packed(microbatches, [places[number] for number in range(len(datums))])


def require_routing(datums: Iterable[Datum]) -> None:
    """Raises unless every input has recorded routing, so that replay is never skipped unnoticed."""
    for datum in datums:
        inputs = len(datum.tokens) - 1
        recorded = sum(map(len, datum.routing or ()))
        if recorded < inputs:
            raise ValueError(
                f"The sampler's routing is recorded for {recorded} of a sequence's {inputs} inputs."
            )


def _recorded_choices(datums: Sequence[Datum]) -> int:
    first = next((datum.routing[0] for datum in datums if datum.routing), None)
    if first is None:
        return 0
    require_routing(datums)
    return math.prod(first.shape[1:])


def _routing(datum: Datum, stop: int) -> np.ndarray:
    """Returns the routing of a datum's first `stop` tokens, as [token, layer x choice]."""
    parts = []
    for part in datum.routing or ():
        parts.append(part[:stop].reshape(-1, math.prod(part.shape[1:])))
        stop -= len(parts[-1])
    return np.concatenate(parts)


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
    if group[0].routing:
        # New weights can arrive between two of a group's replies, and route its prompt differently.
        first = _routing(group[0], limit)
        for datum in group[1:]:
            differs |= (_routing(datum, limit) != first).any(1)
    return int(differs.argmax()) if differs.any() else limit


def _fill_rows(trees: list[_PrefixTree], length: int) -> list[list[_PrefixTree]]:
    """Assigns trees to rows: the largest first, each to the fullest row that has room for it.

    A tree that fits no row whole fills the gaps in several, each with a copy of its prefix.
    """
    rows: list[list[_PrefixTree]] = []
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


class _RowWriter:
    """Fills one row of a microbatch, from left to right."""

    def __init__(self, microbatch: Microbatch[np.ndarray], row: int) -> None:
        self._row = Microbatch[Any](*(None if part is None else part[row] for part in microbatch))
        self._inputs = 0
        self._outputs = 0
        self._sequences = 0

    def write(self, trees: list[_PrefixTree]) -> Iterator[tuple[int, slice]]:
        """Writes the trees, and yields each datum's number with the span of its trained tokens."""
        for tree in trees:
            first = next(iter(tree.branches.values()))
            self._write_inputs(first, 0, tree.shared, visible_for=tree.size)
            for number, datum in tree.branches.items():
                yield number, self._write_outputs(datum, tree.shared)
                size = tree.branch_size(datum)
                self._write_inputs(datum, tree.shared, size, visible_for=size)

    def _write_inputs(self, datum: Datum, start: int, count: int, visible_for: int) -> None:
        span = slice(self._inputs, self._inputs + count)
        self._row.tokens[span] = datum.tokens[start : start + count]
        self._row.positions[span] = np.arange(start, start + count)
        self._row.visible_until[span] = self._inputs + visible_for
        self._row.is_input[span] = True
        if self._row.routing is not None:
            by_token = self._row.routing.reshape(len(self._row.tokens), -1)
            by_token[span] = _routing(datum, start + count)[start:]
        self._inputs = span.stop

    def _write_outputs(self, datum: Datum, shared: int) -> slice:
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
        return span
