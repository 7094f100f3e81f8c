"""What a run prints: its progress and sample replies on standard error, then its summary.

Progress is a live bar on a terminal, and one line for each step in a log.
"""

import contextlib
import logging
import os
import shlex
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.text import Text

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.ranking import is_of_evaluation, scope_of_grades
from slicerl.config import Config
from slicerl.monitor.metrics import episode_record, tokens_per_second
from slicerl.monitor.text import (
    NO_PASS_RATE,
    escape_controls,
    format_number,
    format_outcome,
    format_scores,
    format_transcript,
    format_values,
    main_score,
    message_text,
    plural,
    speaker,
    truncate_middle,
    ungraded_suffix,
)
from slicerl.redaction import without_secrets
from slicerl.rundir.history import History, evaluation_metrics
from slicerl.rundir.records import Record
from slicerl.types import Group

_KL_METRICS = ("kl", "teacher_kl", "mismatch_kl")
_SUPERVISED_METRICS = ("margin", "accuracy", "kl", "grad_norm")
_MAX_REWARD_PARTS = 8
_SAMPLE_MESSAGES = 4
_SAMPLE_CHARACTERS = 300
# A KL has spiked if it is above this floor, and this factor above the largest of recent steps.
_SPIKE_FLOOR = 0.1
_SPIKE_FACTOR = 10

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger(__name__)


@contextlib.contextmanager
def showing_logs() -> Iterator[None]:
    """Within this context, prints this package's log messages, and no other library's."""
    logger = logging.getLogger("slicerl")
    if any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        yield
        return
    handler = _ConsoleHandler()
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
    """Shows each step and evaluation as it finishes.

    Debug mode turns `live` off, since a live bar would draw over a debugger's prompt.
    """

    def __init__(self, steps: int, *, live: bool = True) -> None:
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
        self._warn_of_kl_spikes(metrics)
        self._recent.append(metrics)
        done = metrics["step"] + 1
        main = main_score(metrics)
        line = (
            f"step {done}/{self._steps}  {main} {format_number(metrics.get(main))}"
            f"{ungraded_suffix(metrics)}  "
            f"{tokens_per_second(self._recent):,.0f} tokens/s  {self._time_left(done)} left"
        )
        figures = escape_controls("  ".join(_figures(metrics, main)))
        if self._is_live:
            self._bar.figures = figures
            self._bar.update(self._task, completed=done, description=line)
        else:
            log.info(f"{line}  {figures}".rstrip())

    def evaluation(self, record: Record) -> None:
        version = record["version"]
        log.info("Evaluation after %d steps: %s", version, format_scores(record["scores"]))
        for name, scores in record.get("sets", {}).items():
            log.info("Evaluation after %d steps, on %s: %s", version, name, format_scores(scores))

    def _time_left(self, done: int) -> str:
        # The median, since a step with nothing to train that was in the buffer takes no time.
        pace = statistics.median(row["step_seconds"] for row in self._recent)
        minutes, seconds = divmod(round(pace * (self._steps - done)), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02}"

    def _warn_of_kl_spikes(self, metrics: Record) -> None:
        """Logs a warning for a spike, which the next step would erase from the live display."""
        for name in _KL_METRICS:
            # A step that trained nothing logs 0, and so does the first.
            earlier = [row[name] for row in self._recent if row.get(name)]
            value = metrics.get(name) or 0
            if len(earlier) > 1 and value > max(_SPIKE_FLOOR, _SPIKE_FACTOR * max(earlier)):
                log.warning(
                    "Step %d: %s leapt from %.2g to %.2g. If the reward falls next, lower "
                    "learner.learning_rate.",
                    *(metrics["step"], name, earlier[-1], value),
                )


def show_sample(config: Config, step: int, groups: Sequence[Group]) -> None:
    """Logs the step's first reply, if a sample is due. The first is as typical as any."""
    played = [group for group in groups if group.episodes]
    if played and is_sample_due(config, step):
        lines = _sample_lines(episode_record(played[0].ticket.problem, played[0].episodes[0]))
        log.info("\n".join(f"  | {line}" for line in lines))


def is_sample_due(config: Config, step: int) -> bool:
    """Whether this step shows samples. Step 0 does, to reveal a wrong template or grader early."""
    every = config.trackers.samples_every
    if not every or config.learner.is_supervised:
        return False
    return step == 0 or (step + 1) % every == 0


def print_summary(history: History, report: str) -> None:
    """Prints what a finished run did, its scores before and after, and how to export it."""
    steps = history.steps()
    best = store.best(history)
    lines = [
        *map(without_secrets, _work_done(history, steps)),
        *_before_and_after(history),
        f"\nThe report is in {without_secrets(report)}",
        f"Export the model with:\n  {_export_command(history.run_dir, str(len(steps)))}",
    ]
    if best:
        score = f"{best.metric} {format_number(best.score)}{_ungraded_in_best(history, best)}"
        lines += [
            f"Best: {score}, after {plural(best.step, 'step')}. Export those weights with:",
            f"  {_export_command(history.run_dir, 'best', '--step', 'best')}",
        ]
    print(escape_controls("\n".join(lines)))


def describe_evaluation(scores: Record) -> str:
    """Returns the scores of an evaluation as a few lines of text."""
    shares = []
    for name, value in scores.items():
        if name.startswith("pass@") or name == "truncated":
            shares.append(f"{name} {format_number(value)}")
    shares.append(f"{scores['ungraded']} not graded")
    lines = [f"{format_scores(scores)} on {scores['problems']} problems", ", ".join(shares)]
    if "pass@1" not in scores and scores["reward"] is not None:
        lines.append(NO_PASS_RATE)
    return "\n".join(lines)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            _console.print(f"Warning: {escape_controls(without_secrets(text))}", style="yellow")
            return
        # A quoted prompt or reply is shown as the model saw it.
        lines = text.split("\n")
        lines = [line if line.startswith("  | ") else without_secrets(line) for line in lines]
        _console.print(escape_controls("\n".join(lines)))


class _BarWithFigures(Bar):
    """A progress bar with the step's figures on a line below it, where they can wrap."""

    figures = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.figures:
            yield Text(f"  {self.figures}")


def _figures(metrics: Record, main: str) -> Iterator[str]:
    """Yields the step's metrics that are shown beside `main`, its main score."""
    is_sampling = bool(metrics["sampled_tokens"])
    parts = [name for name in metrics if name.startswith("env/")]
    for name in parts[:_MAX_REWARD_PARTS]:
        yield f"{name.removeprefix('env/')} {format_number(metrics[name])}"
    if len(parts) > _MAX_REWARD_PARTS:
        yield f"(+{len(parts) - _MAX_REWARD_PARTS} parts)"
    for name in (*_KL_METRICS, "entropy") if is_sampling else _SUPERVISED_METRICS:
        if name != main and metrics.get(name) is not None:
            yield f"{name} {metrics[name]:.3g}"
    if is_sampling and metrics.get("truncated") is not None:
        yield f"truncated {metrics['truncated']:.0%}"
    if metrics.get("epoch") is not None:
        yield f"epoch {metrics['epoch']:.2f}"


def _sample_lines(row: Record) -> Iterator[str]:
    parts = f" ({format_values(row['metrics'])})" if row["metrics"] else ""
    yield _one_line(f"A reply, with {without_secrets(format_outcome(row))}{parts}")
    messages = [message for message in row["messages"] if message.get("role") != "system"]
    if len(messages) > _SAMPLE_MESSAGES:
        yield f"[... {len(messages) - _SAMPLE_MESSAGES} messages left out ...]"
    for message in messages[-_SAMPLE_MESSAGES:]:
        yield _one_line(f"{speaker(message)}: {message_text(message)}")
    if row["answer"] is not None:
        yield _one_line(f"gold answer: {row['answer']}")


def _one_line(text: str) -> str:
    return truncate_middle(text, _SAMPLE_CHARACTERS).replace("\n", "\\n")


def _work_done(history: History, steps: Sequence[Record]) -> Iterator[str]:
    failed = sum(step["failed_groups"] for step in steps)
    redone = sum(step["redone_groups"] for step in steps)
    trained = sum(step["groups"] for step in steps) - failed
    restarts = list(history.starts.values())[1:]
    yield (
        f"\nFinished {plural(len(steps), 'step')}. "
        f"Tickets: {trained} trained, {failed} failed, {redone} redone. Restarts: {len(restarts)}."
    )
    for restart in restarts:
        yield f"  restart: {restart['cause'] or 'the command was run again'}"
    for failure in history.failures():
        yield f"  rollout worker replaced: {failure['cause']}"


def _before_and_after(history: History) -> Iterator[str]:
    # Imported here, since it is slow to import and every command imports this module.
    from slicerl.monitor.comparison import incomparable

    ends = {}
    for record in history.evaluations():
        ends["Before" if record["version"] == 0 else "After"] = record
    if ends:
        yield ""
    for label, record in ends.items():
        scores = record["scores"]
        size = plural(scores["problems"], "held-out problem")
        yield f"{label + ':':7} {format_scores(scores)} on {size}"
        for name, own in record.get("sets", {}).items():
            yield f"  {name}: {format_scores(own)} on {plural(own['problems'], 'problem')}"
    if len(ends) == 2 and (why := incomparable(history, ends["Before"], ends["After"])):
        yield f"These two are not comparable: {why} at a resume."
    for label, record in ends.items():
        for example in record.get("examples", [])[:1]:
            grade = "" if example["reward"] is None else f"reward {example['reward']}, "
            result = f"{grade}finish: {example['finish']}"
            yield f"\nA reply {label.lower()} ({result}):"
            yield format_transcript(example["messages"])


def _ungraded_in_best(history: History, best: store.Best) -> str:
    scope = scope_of_grades(best.metric)
    if is_of_evaluation(best.metric):
        by_version = {one["version"]: evaluation_metrics(one) for one in history.evaluations()}
    else:
        by_version = {one["step"] + 1: one for one in history.steps()}
    return "" if scope is None else ungraded_suffix(by_version[best.step], scope)


def _export_command(run_dir: str, name: str, *flags: str) -> str:
    run_dir = without_secrets(run_dir)
    if storage.is_local(run_dir) and run_dir.startswith(os.getcwd() + os.sep):
        run_dir = os.path.relpath(run_dir)
    words = ["slicerl", "export", run_dir, f"{run_dir}/export-{name}", *flags]
    # uv sets this for what it runs, and its environment is not on the user's PATH.
    if "UV_RUN_RECURSION_DEPTH" in os.environ:
        words = ["uv", "run", *words]
    return shlex.join(words)
