"""Reads neighbouring ranges of a file in one request, since each costs time and a core's work."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from slicerl.weights.pieces import Part
from slicerl.weights.tensor_file import File


class ReadingAhead:
    """For one thread that reads a file from front to back. A request is for at least `nbytes`."""

    def __init__(self, file: File, nbytes: int) -> None:
        self.url = file.url
        self._file = file
        self._nbytes = nbytes
        self._start = 0
        self._held = memoryview(b"")

    def size(self) -> int:
        return self._file.size()

    def read(self, start: int, stop: int) -> memoryview:
        if start < self._start or stop > self._start + len(self._held):
            self._start = start
            self._held = memoryview(self._file.read(start, max(stop, start + self._nbytes)))
        return self._held[start - self._start : stop - self._start]


def read_parts(parts: Iterable[Part]) -> Iterator[tuple[Part, np.ndarray]]:
    """Reads no byte that the parts, each on its own, would not."""
    by_file = defaultdict(list)
    for part in sorted(parts, key=_span):
        by_file[part.stored.file].append(part)
    for file, of_file in by_file.items():
        for run in _adjacent(of_file):
            ahead = ReadingAhead(file, _span(run[-1])[1] - _span(run[0])[0])
            for part in run:
                yield part, dataclasses.replace(part.stored, file=ahead)[part.index]


def _span(part: Part) -> tuple[int, int]:
    return part.stored.span(part.index)


def _adjacent(parts: list[Part]) -> list[list[Part]]:
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _span(runs[-1][-1])[1] == _span(part)[0]:
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs
