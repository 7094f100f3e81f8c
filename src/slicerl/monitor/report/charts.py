"""Where the lines and ticks of a chart go. chart.html turns them into inline SVG.

No chart library serves. Plotly, Bokeh and Vega would put megabytes of script into each page, and
Matplotlib's SVG has no values to point at, and no colours that follow a dark theme.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain
from typing import NamedTuple

_MOST_POINTS = 300
_MOST_GAPS = 6


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class Axis:
    """Ticks at round numbers, between two places in the picture."""

    ticks: list[float]
    start: int
    end: int

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    @staticmethod
    def label(value: float) -> str:
        return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:.3g}"


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    series: Mapping[str, Sequence[Point]]
    marks: Mapping[float, str] = field(default_factory=dict)
    """Vertical lines, with what to say on pointing at them."""

    @cached_property
    def lines(self) -> dict[str, list[Point]]:
        """The series that have points. Long ones are averaged down."""
        return {name: _thinned(points) for name, points in self.series.items() if points}

    @cached_property
    def x(self) -> Axis:
        last = max(point.x for point in chain(*self.lines.values()))
        return Axis(_ticks(0, last, least_gap=1), start=48, end=426)

    @cached_property
    def y(self) -> Axis:
        values = [point.y for point in chain(*self.lines.values())]
        return Axis(_ticks(min(0, *values), max(0, *values)), start=166, end=10)


def _thinned(points: Sequence[Point]) -> list[Point]:
    means = []
    for run in batched(points, math.ceil(len(points) / _MOST_POINTS)):
        xs, ys = zip(*run, strict=True)
        means.append(Point(statistics.fmean(xs), statistics.fmean(ys)))
    return means


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers that span the range."""
    if high <= low:
        high = low + 1
    rough = (high - low) / _MOST_GAPS
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    gap = max(gap, least_gap)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
