"""Progress on standard error: live lines on a terminal, or in a log a line for each step."""

import contextlib
import logging
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from slicerl.errors import without_secrets
from slicerl.monitor.text import harmless, main_score, number, scores_line
from slicerl.monitor.throughput import tokens_per_second
from slicerl.rundir.records import Record

_DIVERGENCES = ("kl", "teacher_kl", "mismatch_kl")
_MOST_PARTS = 8
# A KL has leapt if it is above this, and so many times the largest of the recent steps'.
_LEAP_ABOVE = 0.1
_LEAP_FACTOR = 10

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger(__name__)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = harmless(without_secrets(record.getMessage()))
        if record.levelno >= logging.WARNING:
            _console.print(f"Warning: {text}", style="yellow")
        else:
            _console.print(text)


@contextlib.contextmanager
def showing_logs() -> Iterator[None]:
    """Shows this package's messages and no other library's."""
    logger = logging.getLogger("slicerl")
    handler = _Lines()
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _BarWithFigures(Bar):
    """The figures go under the bar, where they can wrap."""

    figures = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.figures:
            yield Text(f"  {self.figures}")


class Progress:
    def __init__(self, steps: int, *, live: bool = True) -> None:
        """A live line would draw over a debugger's prompt, so debug mode has none."""
        self._steps = steps
        self._recent: deque[Record] = deque(maxlen=10)
        columns = (
            SpinnerColumn(),
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        self._bar = _BarWithFigures(
            *columns, console=_console, transient=True, refresh_per_second=4
        )
        self._is_live = live and _console.is_terminal
        self._task = self._bar.add_task("loading and compiling", total=steps)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def step(self, metrics: Record) -> None:
        self._warn_of_leaps(metrics)
        self._recent.append(metrics)
        done = metrics["step"] + 1
        main = main_score(metrics)
        line = (
            f"step {done}/{self._steps}  {main} {number(metrics.get(main))}  "
            f"{tokens_per_second(self._recent):,.0f} tokens/s  {self._time_left(done)} left"
        )
        figures = harmless("  ".join(_figures(metrics, main)))
        if self._is_live:
            self._bar.figures = figures
            self._bar.update(self._task, completed=done, description=line)
        else:
            log.info(f"{line}  {figures}".rstrip())

    def evaluation(self, record: Record) -> None:
        version = record["version"]
        log.info("Evaluation after %d steps: %s", version, scores_line(record["scores"]))
        for name, scores in record.get("sets", {}).items():
            log.info("Evaluation after %d steps, on %s: %s", version, name, scores_line(scores))

    def _time_left(self, done: int) -> str:
        # Single steps say little: a flat one that was waiting in the buffer takes no time at all.
        pace = statistics.median(row["step_seconds"] for row in self._recent)
        minutes, seconds = divmod(round(pace * (self._steps - done)), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02}"

    def _warn_of_leaps(self, metrics: Record) -> None:
        """The next step's figures replace these, so a leap gets a line that stays."""
        for name in _DIVERGENCES:
            # A step that trained nothing logs 0, and so does the first.
            earlier = [row[name] for row in self._recent if row.get(name)]
            value = metrics.get(name) or 0
            if len(earlier) > 1 and value > max(_LEAP_ABOVE, _LEAP_FACTOR * max(earlier)):
                log.warning(
                    "Step %d: %s leapt from %.2g to %.2g. If the reward falls next, lower "
                    "learner.learning_rate.",
                    *(metrics["step"], name, earlier[-1], value),
                )


def _figures(metrics: Record, main: str) -> Iterator[str]:
    is_sampling = bool(metrics["sampled_tokens"])
    parts = [name for name in metrics if name.startswith("env/")]
    for name in parts[:_MOST_PARTS]:
        yield f"{name.removeprefix('env/')} {number(metrics[name])}"
    if len(parts) > _MOST_PARTS:
        yield f"(+{len(parts) - _MOST_PARTS} parts)"
    for name in (*_DIVERGENCES, "entropy") if is_sampling else ("kl", "grad_norm"):
        if name != main and metrics.get(name) is not None:
            yield f"{name} {metrics[name]:.3g}"
    if is_sampling and metrics.get("truncated") is not None:
        yield f"truncated {metrics['truncated']:.0%}"
    if metrics.get("epoch") is not None:
        yield f"epoch {metrics['epoch']:.2f}"
