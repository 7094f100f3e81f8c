"""Charts as inline SVG, so that the page needs no library and no network."""

import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape
from itertools import batched

type Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 440, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 10, 24
_MOST_POINTS = 300
_COLOURS = 6


def line_chart(
    title: str, note: str, series: Mapping[str, Points], marks: Mapping[float, str] | None = None
) -> str:
    """Long series are averaged down. `marks` are vertical lines, with what to say on pointing at them."""
    series = {name: _thinned(points) for name, points in series.items() if points}
    if not series:
        return ""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(xs), least=1), _ticks(min(0, *ys), max(0, *ys))

    def x_at(x: float) -> float:
        return round(_LEFT + x / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_at(y: float) -> float:
        return round(
            _TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (_HEIGHT - _TOP - _BOTTOM), 1
        )

    parts = []
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y_at(y) + 4}" text-anchor="end">{_label(y)}</text>'
        )
    parts += [
        f'<text x="{x_at(x)}" y="{_HEIGHT - 6}" text-anchor="middle">{_label(x)}</text>'
        for x in x_ticks
    ]
    for x, text in (marks or {}).items():
        line = f"M{x_at(x)} {_TOP}V{_HEIGHT - _BOTTOM}"
        parts.append(f'<path class="mark" d="{line}"><title>{escape(text)}</title></path>')
    for number, points in enumerate(series.values()):
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in points)
        dots = [
            f'<circle cx="{x_at(x)}" cy="{y_at(y)}" r="3"><title>{x:g}: {y:.3g}</title></circle>'
            for x, y in (points if len(points) <= 20 else ())
        ]
        parts.append(
            f'<g class="c{number % _COLOURS}"><polyline points="{path}"/>{"".join(dots)}</g>'
        )
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    legend = "".join(
        f'<span class="key c{n % _COLOURS}">{escape(name)}</span>'
        for n, name in enumerate(series)
        if name
    )
    return f"<figure><h3>{escape(title)}</h3><p>{escape(note)}</p>{svg}<div>{legend}</div></figure>"


def _thinned(points: Points) -> Points:
    runs = batched(points, math.ceil(len(points) / _MOST_POINTS))
    return [
        (statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs
    ]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers that span the range."""
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = max(
        least,
        next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 6),
    )
    return [number * step for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(value: float) -> str:
    return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:.3g}"
