"""Decides which charts a report has, and computes their points. plot.js draws them."""

import dataclasses
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain, pairwise

from slicerl.checkpoints.ranking import scope_of_grades
from slicerl.config.schema import SUPERVISED
from slicerl.monitor.metrics import tokens_per_second
from slicerl.monitor.report.run import ShownRun
from slicerl.monitor.text import lesson_name
from slicerl.rundir.records import Record
from slicerl.types import Split

_MAX_LINES = 12
# Compressed, a value takes up to 5 bytes of the page.
_MAX_VALUES = 1_000_000
_THROUGHPUT_WINDOW = 10
_NOT_CHARTED = ("step", "time", "incarnation", "tokens_per_second")


@dataclass(frozen=True)
class Line:
    """One line of a chart: a value, and perhaps a standard error, at each of its steps."""

    name: str
    steps: Sequence[int]
    values: Sequence[float]
    errors: Sequence[float | None] | None = None
    ungraded: Sequence[int] = ()
    """If the values are scores, how many replies had no grade at each step."""
    split: Split = "train"
    run: int | None = None
    """The number of the line's run in a comparison, which gives it one colour in every chart."""

    @staticmethod
    def of(name: str, points: Iterable[tuple[int, object]]) -> "Line":
        """Returns the line through (step, value) pairs, skipping values that are not numbers."""
        known = {step: value for step, value in points if isinstance(value, int | float)}
        return Line(name, list(known), list(known.values()))

    def averaged(self, window: int) -> "Line":
        """Returns a line with the mean of each `window` steps. Evaluations stay as they are."""
        if self.split == "eval":
            return self
        steps = self.steps[::window]
        values = [statistics.fmean(some) for some in batched(self.values, window)]
        ungraded = [sum(some) for some in batched(self.ungraded, window)]
        return dataclasses.replace(self, steps=steps, values=values, ungraded=ungraded)

    def as_json(self) -> Record:
        # The gaps between steps repeat, so they compress far better than the steps.
        gaps = [later - earlier for earlier, later in pairwise([0, *self.steps])]
        errors = self.errors and [_rounded(error) for error in self.errors]
        values = [_rounded(value) for value in self.values]
        ungraded = self.ungraded if any(self.ungraded) else None
        shown = {"name": self.name, "split": self.split, "run": self.run}
        return shown | {"gaps": gaps, "values": values, "errors": errors, "ungraded": ungraded}


@dataclass(frozen=True)
class Chart:
    """A chart with its title, a note below the title, and its lines."""

    title: str
    note: str
    lines: Sequence[Line]
    is_main: bool = True
    """Whether it is shown at once. The other charts are in a collapsed section."""
    is_score: bool = False
    """Whether it shows how good the weights are. Such a chart marks the checkpoints."""

    @property
    def size(self) -> int:
        return sum(len(line.values) for line in self.lines)

    def with_line_limit(self) -> "Chart":
        if len(self.lines) <= _MAX_LINES:
            return self
        note = f"{self.note}. The first {_MAX_LINES} of {len(self.lines)} lines"
        return dataclasses.replace(self, note=note, lines=self.lines[:_MAX_LINES])

    def averaged(self, window: int) -> "Chart":
        if window == 1 or all(line.split == "eval" for line in self.lines):
            return self
        note = f"{self.note}. Each point is the mean of {window} steps"
        lines = [line.averaged(window) for line in self.lines]
        return dataclasses.replace(self, note=note, lines=lines)

    def as_json(self) -> Record:
        return {"isScore": self.is_score, "lines": [line.as_json() for line in self.lines]}


def fit_to_page(charts: Sequence[Chart]) -> list[Chart]:
    """Returns the main charts, downsampled if they must be, and as many others as then fit."""
    main = [chart for chart in charts if chart.is_main]
    window = max(1, math.ceil(sum(chart.size for chart in main) / _MAX_VALUES))
    kept = [chart.averaged(window) for chart in main]
    room = _MAX_VALUES - sum(chart.size for chart in kept)
    for chart in charts:
        if not chart.is_main and chart.size <= room:
            room -= chart.size
            kept.append(chart)
    return kept


def run_charts(run: ShownRun) -> list[Chart]:
    """Returns the charts of one run, without those that it has no numbers for."""
    charts = []
    for chart in _ChartBuilder(run).charts():
        if lines := [line for line in chart.lines if line.values]:
            charts.append(dataclasses.replace(chart, lines=lines).with_line_limit())
    return charts


def comparison_charts(runs: Sequence[ShownRun]) -> list[Chart]:
    """Returns a chart for each line of the runs' own charts, with a line for each run."""
    charts: dict[tuple[str, str], Chart] = {}
    for number, run in enumerate(runs):
        for own in run_charts(run):
            for place, line in enumerate(own.lines):
                title = f"{own.title}: {line.name}" if line.name else own.title
                is_main = own.is_main and (place == 0 or line.name == "held out")
                empty = dataclasses.replace(own, title=title, lines=[], is_main=is_main)
                chart = charts.get((own.title, line.name), empty)
                lines = [*chart.lines, dataclasses.replace(line, name=run.name, run=number)]
                charts[own.title, line.name] = dataclasses.replace(chart, lines=lines)
    return list(charts.values())


class _ChartBuilder:
    """Builds a run's main charts, and then one more for each metric that they did not use."""

    def __init__(self, run: ShownRun) -> None:
        self._steps = run.steps
        self._rows = {row["step"]: row for row in run.steps}
        self._evaluations = run.evaluations
        self._is_sampling = run.settings.get("learner.algorithm") not in SUPERVISED
        self._keys = list(dict.fromkeys(chain.from_iterable(run.steps)))
        self._drawn = set(_NOT_CHARTED)

    def charts(self) -> Iterator[Chart]:
        if self._is_sampling:
            yield from self._rewards()
            yield from self._replies()
            yield self._loss()
        else:
            yield self._loss()
            yield from self._preferences()
            yield from self._rewards()
        yield self._chart("Gradient norm", "Before clipping", {"": "grad_norm"})
        yield self._chart(
            "Parts of the loss", "As your loss returns them", self._keys_under("loss/")
        )
        yield Chart("Throughput", "Tokens a second, over ten steps", [self._throughput()])
        yield self._time()
        for key in self._keys:
            if key not in self._drawn:
                yield Chart(key, "", [self._line("", key)], is_main=False)

    def _loss(self) -> Chart:
        lines = [self._line("training", "loss"), self._held_out("held out", "loss")]
        note = "Of each step's first pass over its batch"
        return Chart("Loss", note, lines, is_score=not self._is_sampling)

    def _preferences(self) -> Iterator[Chart]:
        notes = {
            "accuracy": "Share of pairs with a margin above 0",
            "margin": "The chosen reply's implicit reward less the rejected one's",
        }
        for key, note in notes.items():
            lines = [self._line("training", key), self._held_out("held out", key)]
            yield Chart(key.capitalize(), note, lines, is_score=True)
        keys = {"chosen": "chosen_reward", "rejected": "rejected_reward"}
        yield self._chart("Implicit rewards", "Beta times the log-prob gained", keys)

    def _rewards(self) -> Iterator[Chart]:
        lessons = {name: key for key in self._keys if (name := lesson_name(key))}
        lines = [self._line("training", "teacher_kl"), self._held_out("held out", "teacher_kl")]
        yield Chart("KL from the teacher", "Nats a token", lines, is_score=True)
        lines = [self._line(name, key) for name, key in ({"training": "reward"} | lessons).items()]
        yield Chart("Reward", "Mean of the graded episodes", lines, is_score=True)

        sets = dict.fromkeys(chain(*(record.get("sets", ()) for record in self._evaluations)))
        lines = [self._held_out("held out", "reward")]
        lines += [self._held_out(name, "reward", eval_set=name) for name in sets]
        yield Chart("Evaluation", "Mean reward, with its standard error", lines, is_score=True)

        scores = dict.fromkeys(chain(*(record["scores"] for record in self._evaluations)))
        lines = [self._held_out(key, key) for key in scores if key.startswith("pass@")]
        yield Chart("Pass rate", "On held-out problems", lines, is_score=True)
        yield self._chart(
            "Parts of the reward", "Mean of those that have it", self._keys_under("env/")
        )
        for key in scores:
            if key.startswith(("env/", "truncated", "reply_tokens")) or lesson_name(key):
                lines = [self._held_out("", key)]
                yield Chart(f"eval_{key}", "", lines, is_main=False)

    def _replies(self) -> Iterator[Chart]:
        spreads = {"in the step": "reward_std", "within a group": "group_reward_std"}
        yield self._chart("Spread of rewards", "Standard deviation", spreads)
        lengths = {"mean": "reply_tokens", "longest": "reply_tokens_max"}
        lengths["standard deviation"] = "reply_tokens_std"
        yield self._chart("Reply length", "Sampled tokens in an episode", lengths)
        wasted = [self._line("truncated", "truncated")]
        rare = [self._line("out of turns", "turn_limit")]
        if any(row.get("reward") is not None for row in self._steps):
            wasted.append(self._share("flat groups", "flat_groups", "groups"))
            rare.append(self._share("not graded", "ungraded", "episodes"))
        wasted += [line for line in rare if any(line.values)]
        yield Chart("Wasted samples", "Share in a step", wasted)
        yield self._chart("Entropy", "Nats a token", {"": "entropy"})
        yield self._chart("KL from the reference", "Nats a token", {"": "kl"})
        lines = [self._line("all", "mismatch_kl"), *self._mismatch_by_lag()]
        yield Chart("Mismatch", "KL between sampler and learner", lines)

    def _time(self) -> Chart:
        keys = {"whole step": "step_seconds", "training": "train_seconds"}
        if self._is_sampling:
            keys["waiting for rollouts"] = "learner_wait_seconds"
            keys["a worker idle"] = "rollout_wait_seconds"
        keys["saving"] = "checkpoint_wait_seconds"
        return self._chart("Who waited for whom", "Seconds in a step", keys)

    def _chart(self, title: str, note: str, keys: Mapping[str, str]) -> Chart:
        return Chart(title, note, [self._line(name, key) for name, key in keys.items()])

    def _keys_under(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for key in self._keys if key.startswith(prefix)}

    def _line(self, name: str, key: str) -> Line:
        self._drawn.add(key)
        line = Line.of(name, ((row["step"], row.get(key)) for row in self._steps))
        ungraded = _ungraded(key, (self._rows[step] for step in line.steps))
        return dataclasses.replace(line, ungraded=ungraded)

    def _share(self, name: str, part: str, whole: str) -> Line:
        self._drawn.add(part)
        rows = [row for row in self._steps if row.get(whole)]
        return Line.of(name, ((row["step"], row[part] / row[whole]) for row in rows))

    def _held_out(self, name: str, key: str, eval_set: str | None = None) -> Line:
        scored = {}
        for record in self._evaluations:
            scores = record.get("sets", {}).get(eval_set, {}) if eval_set else record["scores"]
            if scores.get(key) is not None:
                scored[record["version"]] = scores
        values = [scores[key] for scores in scored.values()]
        errors = [scores.get("stderr") for scores in scored.values()] if key == "reward" else None
        return Line(name, list(scored), values, errors, _ungraded(key, scored.values()), "eval")

    def _throughput(self) -> Line:
        """Returns a moving average, since a step that was waiting in the buffer takes no time."""
        window: deque[Record] = deque(maxlen=_THROUGHPUT_WINDOW)
        points = []
        for row in self._steps:
            window.append(row)
            points.append((row["step"], tokens_per_second(window)))
        return Line.of("", points)

    def _mismatch_by_lag(self) -> Iterator[Line]:
        by_step = {row["step"]: row.get("mismatch_by_lag", {}) for row in self._steps}
        lags = sorted(set(chain.from_iterable(by_step.values())), key=int)
        for lag in lags if len(lags) > 1 else ():
            yield Line.of(f"lag {lag}", ((step, kls.get(lag)) for step, kls in by_step.items()))


def _ungraded(metric: str, records: Iterable[Record]) -> list[int]:
    """Returns how many replies each record's value of a metric leaves out, if that is a score."""
    scope = scope_of_grades(metric)
    return [] if scope is None else [record.get(f"{scope}ungraded", 0) for record in records]


def _rounded(value: float | None) -> float | None:
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return None if value is None else int(value)
