"""What the top of a report says about a run: its headline figures, its events, its bottleneck."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from slicerl.checkpoints import store
from slicerl.checkpoints.ranking import Ranking
from slicerl.checkpoints.resume import changes_between
from slicerl.config import settings
from slicerl.monitor.comparison import differences, incomparable
from slicerl.monitor.metrics import tokens_per_second
from slicerl.monitor.report.scores import (
    Headline,
    ScoreHeadline,
    best_headline,
    held_out_score,
    step_differences,
    training_score,
)
from slicerl.monitor.text import truncate_middle
from slicerl.redaction import without_secrets
from slicerl.rundir.history import History
from slicerl.rundir.records import Record

_MAX_CAUSE_CHARACTERS = 4000
_MAX_MARK_CHARACTERS = 300
_MAX_NAMED_CHECKPOINTS = 12
# Sampling overlaps with training, so a learner that waits for this share of its time is held up.
_BOTTLENECK_SHARE = 0.2


@dataclass(frozen=True)
class RunEvent:
    """A restart or a lost worker, with the settings that changed at it."""

    step: int
    minute: float
    """Counted from the run's first start."""
    title: str
    cause: str
    changes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ShownRun:
    """A run as the report shows it. Its files are read once, and the template uses its members."""

    name: str
    history: History

    @cached_property
    def steps(self) -> list[Record]:
        return self.history.steps()

    @cached_property
    def evaluations(self) -> list[Record]:
        return sorted(self.history.evaluations(), key=lambda record: record["version"])

    @cached_property
    def settings(self) -> settings.Flat:
        """The settings of the newest start that recorded them, with defaults for newer ones."""
        for incarnation in reversed(self.history.starts):
            if stored := self.history.settings_of_start(incarnation):
                defaults = {name: setting.default for name, setting in settings.SETTINGS.items()}
                return defaults | stored
        return {}

    @property
    def model(self) -> str:
        return self.settings.get("model.name") or self.history.run["model_name"]

    @property
    def progress(self) -> str:
        return f"{len(self.steps):,} of {self.settings.get('steps', 0):,}"

    @property
    def duration(self) -> str:
        seconds = sum(row["step_seconds"] for row in self.steps)
        if seconds < 90:
            return f"{seconds:.0f} s"
        return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

    @cached_property
    def held_out(self) -> ScoreHeadline | None:
        return held_out_score(self.history, self.evaluations)

    @cached_property
    def training(self) -> ScoreHeadline | None:
        return training_score(self.history, self.steps)

    @property
    def score(self) -> ScoreHeadline | None:
        """The held-out score of trained weights, or if there is none, the training score."""
        is_evaluated = any(record["version"] for record in self.evaluations)
        return self.held_out if is_evaluated else self.training or self.held_out

    @cached_property
    def kept(self) -> list[int]:
        """The step of each checkpoint that the run has."""
        return sorted(checkpoint.step for checkpoint in store.kept(self.history))

    @property
    def kept_sentence(self) -> str:
        if len(self.kept) == 1:
            return f"The checkpoint at step {self.kept[0]} is kept."
        *earlier, last = map(str, self.kept[-_MAX_NAMED_CHECKPOINTS:])
        unnamed = len(self.kept) - _MAX_NAMED_CHECKPOINTS
        others = f", and at {unnamed:,} earlier" if unnamed > 0 else ""
        return f"Checkpoints are kept at steps {', '.join(earlier)} and {last}{others}."

    @cached_property
    def best(self) -> store.Best | None:
        return store.best(self.history)

    @property
    def best_headline(self) -> Headline | None:
        return best_headline(self.best, self.steps, self.evaluations) if self.best else None

    @property
    def tiles(self) -> list[Headline]:
        # Without two evaluations, only the training score can show a before and an after.
        training = self.training if len(self.evaluations) < 2 else None
        scores = filter(None, [self.held_out, training, self.best_headline])
        tiles = [Headline(self.progress, f"steps, in {self.duration}"), *scores]
        if self.steps:
            tiles.append(Headline(f"{tokens_per_second(self.steps):,.0f}", "tokens a second"))
        return tiles

    @property
    def verdict(self) -> str | None:
        if self.history.run.get("own_loop"):  # Only its author knows what that loop waits for.
            return None
        return bottleneck(self.steps, self.settings.get("replay.max_lag", 0))

    @cached_property
    def events(self) -> list[RunEvent]:
        if not self.history.starts:
            return []
        return sorted([*self._restarts(), *self._failures()], key=lambda event: event.minute)

    def as_json(self) -> Record:
        """Returns what the page's scripts need to know of the run, such as the charts' marks."""
        marks = []
        for event in self.events:
            text = truncate_middle("; ".join([event.title, *event.changes]), _MAX_MARK_CHARACTERS)
            marks.append({"step": event.step, "text": text, "isHeldOut": False})
        for before, after in pairwise(self.evaluations):
            if why := incomparable(self.history, before, after):
                text = f"Not comparable with earlier evaluations: {why}"
                marks.append({"step": after["version"], "text": text, "isHeldOut": True})
        return {
            "name": self.name,
            "folder": without_secrets(self.history.run_dir),
            "stored": {
                "train": [row["step"] for row in self.steps],
                "eval": [record["version"] for record in self.evaluations],
            },
            "marks": marks,
            "checkpoints": [self._checkpoint_as_json(step) for step in self.kept],
        }

    def _checkpoint_as_json(self, step: int) -> Record:
        if self.best and self.best.step == step:
            text = f"★ Checkpoint {step} is the best by {self.best.metric}"
            return {"step": step, "text": text, "isBest": True}
        return {"step": step, "text": f"▲ Checkpoint {step} is kept", "isBest": False}

    def _restarts(self) -> Iterator[RunEvent]:
        starts = self.history.starts
        first, *later = starts
        known = [first]
        for incarnation in later:
            start = starts[incarnation]
            # A rollback to before a change makes that change again, at an earlier step.
            earlier = [number for number in known if starts[number]["step"] <= start["step"]]
            changes = changes_between(self.history, max(earlier, default=first), incarnation)
            yield RunEvent(
                start["step"],
                self._minute(start["time"]),
                f"Restarted from step {start['step']}",
                _format_cause(start["cause"] or "The command was run again."),
                [str(change) for change in changes],
            )
            # A start whose settings were lost is skipped, or it would hide what changed across it.
            if start["config"]:
                known.append(incarnation)

    def _failures(self) -> Iterator[RunEvent]:
        for failure in self.history.failures():
            done = bisect.bisect(self.steps, failure["time"], key=lambda row: row["time"])
            step = self.steps[done - 1]["step"] + 1 if done else 0
            cause = _format_cause(failure["cause"])
            yield RunEvent(
                step, self._minute(failure["time"]), "A rollout worker was replaced", cause
            )

    def _minute(self, time: float) -> float:
        first_start = next(iter(self.history.starts.values()))
        return (time - first_start["time"]) / 60


def name_runs(histories: Sequence[History]) -> list[ShownRun]:
    """Returns the runs, each named by the shortest end of its path that tells them all apart."""
    paths = [without_secrets(history.run_dir).split("/") for history in histories]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-length:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return [ShownRun(name, history) for name, history in zip(names, histories, strict=True)]


def winners(runs: Sequence[ShownRun]) -> list[str]:
    """Returns the names of the runs that end with the best score, if the scores can be compared."""
    rivals = _rivals(runs)
    if len(rivals) < 2 or caveats(runs):
        return []
    ranking = Ranking(rivals[0][1].metric)
    values = {run.name: ranking.score_in(score.last) for run, score in rivals}
    known = {name: value for name, value in values.items() if value is not None}
    return [
        name
        for name, value in known.items()
        if not any(ranking.beats(other, value) for other in known.values())
    ]


def caveats(runs: Sequence[ShownRun]) -> list[str]:
    """Returns a sentence on each run whose last score cannot be compared with the first run's."""
    sentences = []
    rivals = _rivals(runs)
    for run, score in rivals[1:]:
        first, first_score = rivals[0]
        if score.metric != first_score.metric:
            found = ["what they measure"]
        elif score.is_held_out:
            before, after = first.evaluations[-1], run.evaluations[-1]
            found = differences(first.history, before, run.history, after)
        else:
            before, after = first.steps[-1], run.steps[-1]
            found = step_differences(first.history, before, run.history, after)
        if found:
            sentences.append(
                f"The {'held-out' if score.is_held_out else 'training'} scores of {first.name} "
                f"and {run.name} are not comparable: they differ in {' and '.join(found)}."
            )
    return sentences


def _rivals(runs: Sequence[ShownRun]) -> list[tuple[ShownRun, ScoreHeadline]]:
    """Returns the runs with a held-out score, or if there are none, those with a training score."""
    scored = [(run, run.score) for run in runs if run.score]
    return [(run, score) for run, score in scored if score.is_held_out] or scored


def bottleneck(steps: Sequence[Record], max_lag: int) -> str | None:
    """Returns a sentence on what holds the run back, or None if no step has finished.

    The first step of each start compiles, so it is left out unless there are no others.
    """
    spent = _TimeSpent()
    for earlier, row in pairwise(steps):
        if earlier["incarnation"] == row["incarnation"]:
            spent.add(row, earlier)
    if not spent.total:
        for row in steps:
            spent.add(row, None)
    if not spent.total:
        return None

    stalls = [
        (spent.rollouts, _slow_rollouts(spent, max_lag)),
        (spent.checkpoints, _stall("saving checkpoints", "raise checkpoint_every")),
        (spent.evaluation, _stall("evaluation", "raise eval.every or lower eval.problems")),
        (spent.publishing, _stall("handing out new weights", "take larger steps or use LoRA")),
    ]
    seconds, sentence = max(stalls)
    # With no lag nothing overlaps, so the bottleneck is simply the longest part.
    if seconds > (_BOTTLENECK_SHARE * spent.total if max_lag else spent.training):
        return sentence.format(share=spent.percent(seconds))
    return (
        f"The bottleneck is training: updates took {spent.percent(spent.training)} of the "
        "learner's time, so a larger learner slice would help most."
    )


def _format_cause(text: str) -> str:
    return truncate_middle(text, _MAX_CAUSE_CHARACTERS)


@dataclass
class _TimeSpent:
    """The learner's seconds, split by what it was doing or waiting for."""

    total: float = 0.0
    training: float = 0.0
    rollouts: float = 0.0
    checkpoints: float = 0.0
    evaluation: float = 0.0
    idle_worker: float = 0.0
    """How long a rollout worker had no ticket. This is not part of the learner's total."""

    def add(self, row: Record, earlier: Record | None) -> None:
        self.total += row["step_seconds"]
        self.training += row["train_seconds"]
        self.rollouts += row["learner_wait_seconds"]
        self.idle_worker += row.get("rollout_wait_seconds") or 0
        if earlier:
            self.checkpoints += earlier.get("checkpoint_wait_seconds", 0)
            # A step's own seconds leave out the waits for an evaluation, and the clock does not.
            evaluation = max(0, row["time"] - earlier["time"] - row["step_seconds"])
            self.evaluation += evaluation
            self.total += evaluation

    @property
    def publishing(self) -> float:
        return self.total - self.training - self.rollouts - self.checkpoints - self.evaluation

    def percent(self, seconds: float) -> str:
        return f"{min(1, seconds / self.total):.0%}"


def _slow_rollouts(spent: _TimeSpent, max_lag: int) -> str:
    if not max_lag:
        return _stall("rollouts", "add rollout workers, or raise replay.max_lag to overlap them")
    if spent.idle_worker > _BOTTLENECK_SHARE * spent.total:
        idle = f"workers were idle {spent.percent(spent.idle_worker)} of it too"
        return _stall("the slowest episodes", "raise replay.max_lag", f", and {idle}")
    return _stall("rollouts", "add rollout workers, or speed up graders and tools")


def _stall(cause: str, remedy: str, detail: str = "") -> str:
    """Returns a sentence about a stall, with `{share}` still to be filled in."""
    return (
        f"The bottleneck is {cause}: the learner stood still for that {{share}} of its time"
        f"{detail}, so {remedy}."
    )
