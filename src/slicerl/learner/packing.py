"""Lays a step's episodes into rows of fixed length, with each group's prompt written once in front of its replies.

One number for each token gives the whole attention mask: token i sees token j if j <= i < visible_until[j].
A prompt is visible to the end of its group, and a reply to its own end.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slicerl.algorithms.advantages import Example
from slicerl.types import Trace

# The cost of a row in tokens, beyond its length: a pass over the gradient, and attention's quadratic part.
_ROW_OVERHEAD = 100
_LENGTH_THAT_DOUBLES_COST = 4000


class Microbatch(NamedTuple):
    """Each array is [row, length]. The first three describe the inputs. The others list a row's sampled tokens."""

    tokens: Any
    positions: Any
    visible_until: Any
    source: Any
    """The input whose output predicts this sampled token."""
    target: Any
    sequence: Any
    """Numbers the traces of a row from 1. Padding is 0."""
    lag: Any
    sampler_logprobs: Any
    advantages: Any
    weights: Any

    @staticmethod
    def empty(rows: int, length: int) -> "Microbatch":
        whole = [np.zeros((rows, length), np.int32) for _ in range(7)]
        batch = Microbatch(*whole, *(np.zeros((rows, length), np.float32) for _ in range(3)))
        batch.visible_until[:] = np.arange(1, length + 1)
        return batch


class _Tree(NamedTuple):
    """Traces that begin with the same `shared` tokens."""

    shared: int
    branches: list[tuple[Trace, Example]]

    @property
    def size(self) -> int:
        return self.shared + sum(len(trace.tokens) - 1 - self.shared for trace, _ in self.branches)


def pack(
    groups: Sequence[Sequence[Example]], step: int, rows: int, lengths: Sequence[int]
) -> list[Microbatch]:
    """Microbatches of `rows` rows, of whichever of the `lengths` makes the least work."""
    trees = [_tree(group) for group in groups]
    longest = max(len(trace.tokens) - 1 for tree in trees for trace, _ in tree.branches)
    layouts = {length: _fill_rows(trees, length) for length in lengths if length >= longest}

    def cost(length: int) -> float:
        row = _ROW_OVERHEAD + length * (1 + length / _LENGTH_THAT_DOUBLES_COST)
        return math.ceil(len(layouts[length]) / rows) * row

    length = min(layouts, key=cost)
    batches = [Microbatch.empty(rows, length) for _ in range(0, len(layouts[length]), rows)]
    for number, row in enumerate(layouts[length]):
        _write(Microbatch(*(array[number % rows] for array in batches[number // rows])), row, step)
    return batches


def _tree(group: Sequence[Example]) -> _Tree:
    branches = [
        (trace, example)
        for example in group
        for trace in example.episode.traces
        if trace.sampled.any()
    ]
    # The token before the first sampled one stays with its trace, since its output is that trace's own to use.
    limit = min(int(trace.sampled.argmax()) for trace, _ in branches) - 1
    openings = np.stack([trace.tokens[:limit] for trace, _ in branches])
    differs = (openings != openings[0]).any(0)
    return _Tree(int(differs.argmax()) if differs.any() else limit, branches)


def _split(tree: _Tree, length: int) -> Iterator[_Tree]:
    """A group that is longer than a row repeats its prompt in each row that it takes."""
    part = _Tree(tree.shared, [])
    for branch in tree.branches:
        if part.size + len(branch[0].tokens) - 1 - tree.shared > length:
            yield part
            part = _Tree(tree.shared, [])
        part.branches.append(branch)
    yield part


def _fill_rows(trees: list[_Tree], length: int) -> list[list[_Tree]]:
    """First fit, largest first."""
    rows: list[list[_Tree]] = []
    room: list[int] = []
    for part in sorted(
        (part for tree in trees for part in _split(tree, length)), key=lambda part: -part.size
    ):
        size = part.size
        row = next((row for row, left in enumerate(room) if left >= size), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(part)
        room[row] -= size
    return rows


def _write(row: Microbatch, trees: list[_Tree], step: int) -> None:
    inputs = outputs = sequence = 0

    def write_inputs(trace: Trace, start: int, stop: int, visible_for: int) -> None:
        nonlocal inputs
        span = slice(inputs, inputs + stop - start)
        row.tokens[span], row.positions[span] = trace.tokens[start:stop], np.arange(start, stop)
        row.visible_until[span] = inputs + visible_for
        inputs = span.stop

    for tree in trees:
        write_inputs(tree.branches[0][0], 0, tree.shared, tree.size)
        for trace, example in tree.branches:
            sampled = np.flatnonzero(trace.sampled)
            span = slice(outputs, outputs + len(sampled))
            outputs, sequence = span.stop, sequence + 1
            row.source[span], row.target[span] = (
                inputs + sampled - 1 - tree.shared,
                trace.tokens[sampled],
            )
            row.sequence[span], row.lag[span] = sequence, step - trace.versions[sampled]
            row.sampler_logprobs[span] = trace.logprobs[sampled]
            row.advantages[span], row.weights[span] = example.advantage, example.weight
            write_inputs(
                trace, tree.shared, len(trace.tokens) - 1, len(trace.tokens) - 1 - tree.shared
            )
