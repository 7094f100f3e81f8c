"""Progress on standard error: a live line on a terminal, or in a log a line for each step."""

import contextlib
import logging
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from slicerl.errors import without_secrets
from slicerl.monitor.text import harmless, number, scores_line
from slicerl.rundir.records import Record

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
        self._bar = Bar(*columns, console=_console, transient=True, refresh_per_second=4)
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
        done = metrics["step"] + 1
        self._recent.append(metrics)
        # Single steps say little: a flat one that was waiting in the buffer takes no time at all.
        times = [row["step_seconds"] for row in self._recent]
        rate = sum(row["sampled_tokens"] for row in self._recent) / sum(times)
        seconds_left = round(statistics.median(times) * (self._steps - done))
        minutes, seconds = divmod(seconds_left, 60)
        hours, minutes = divmod(minutes, 60)
        line = (
            f"step {done}/{self._steps}  reward {number(metrics['reward'])}  "
            f"{rate:,.0f} tokens/s  {hours}:{minutes:02}:{seconds:02} left"
        )
        if self._is_live:
            self._bar.update(self._task, completed=done, description=line)
        else:
            log.info(line)

    def evaluation(self, record: Record) -> None:
        log.info("Evaluation after %d steps: %s", record["version"], scores_line(record["scores"]))
