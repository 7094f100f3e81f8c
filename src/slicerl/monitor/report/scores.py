"""A run's headline scores. Each says how many of the replies behind it had no grade."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from slicerl.checkpoints.basis import basis_of_step, score_differences, score_settings
from slicerl.checkpoints.ranking import is_of_evaluation, scope_of_grades
from slicerl.checkpoints.store import Best
from slicerl.monitor.comparison import incomparable
from slicerl.monitor.text import format_number, main_score, ungraded_note
from slicerl.rundir.history import History, evaluation_metrics
from slicerl.rundir.records import Record

# One step's reward is noisy, so a tenth of the run stands for each of its ends.
_END_SHARE = 0.1


@dataclass(frozen=True)
class Headline:
    """A headline figure with its label."""

    value: str
    label: str
    ungraded: str = ""
    """How many replies the figure leaves out for lack of a grade, if any."""


@dataclass(frozen=True, kw_only=True)
class ScoreHeadline(Headline):
    """A score at a run's start and at its end."""

    metric: str
    last: Record
    """The metrics at the end."""

    @property
    def is_held_out(self) -> bool:
        return is_of_evaluation(self.metric)


def held_out_score(history: History, evaluations: Sequence[Record]) -> ScoreHeadline | None:
    """Returns the scores of the first and the last evaluation, if there is one."""
    if not evaluations:
        return None
    ends = [evaluations[0], *evaluations[1:][-1:]]
    scores = [record["scores"] for record in ends]
    metric = main_score(scores[-1])
    label = f"held-out {metric}"
    if why := incomparable(history, ends[0], ends[-1]):
        label += f", not comparable: {why}"
    elif len(ends) == 1:
        label += f" at step {ends[0]['version']}"
    if not why and (stderr := scores[-1].get("stderr")) is not None:
        label += f", ±\N{NO-BREAK SPACE}{format_number(stderr)}{' at the last' * (len(ends) > 1)}"
    value = (" and " if why else " → ").join(format_number(own.get(metric)) for own in scores)
    last = evaluation_metrics(ends[-1])
    return ScoreHeadline(
        value, label, _ungraded(metric, scores), metric=f"eval_{metric}", last=last
    )


def training_score(history: History, steps: Sequence[Record]) -> ScoreHeadline | None:
    """Returns the mean score of a run's first steps and of its last, if it has any."""
    if not steps:
        return None
    metric = main_score(steps[-1])
    count = max(1, round(_END_SHARE * len(steps)))
    ends = []
    for rows in [steps[:count], steps[-count:]][: len(steps)]:
        counts = {key: sum(row.get(key, 0) for row in rows) for key in ("ungraded", "episodes")}
        ends.append({metric: _mean(metric, rows)} | counts)
    changed = step_differences(history, steps[0], history, steps[-1])
    value = (" and " if changed else " → ").join(format_number(end[metric]) for end in ends)
    label = f"training {metric}"
    if len(ends) > 1:
        label += ", first and last " + (f"{count:,} steps" if count > 1 else "step")
    if changed:
        label += f", not comparable: {' and '.join(changed)} changed"
    return ScoreHeadline(value, label, _ungraded(metric, ends), metric=metric, last=ends[-1])


def step_differences(first: History, before: Record, second: History, after: Record) -> list[str]:
    """Returns the ways in which the scores of two steps, each with its run, differ in kind."""
    bases = []
    for history, row in (first, before), (second, after):
        # A start that a release stored has no settings in its basis.
        start = history.settings_of_start(row["incarnation"])
        basis = basis_of_step(history, row["step"])
        bases.append({"settings": start and score_settings(start)} | basis)
    return score_differences(bases[0], bases[1], main_score(after))


def best_headline(best: Best, steps: Sequence[Record], evaluations: Sequence[Record]) -> Headline:
    """Returns the step and the score of the checkpoint that `keep_best` keeps."""
    if is_of_evaluation(best.metric):
        scored = [evaluation_metrics(one) for one in evaluations if one["version"] == best.step]
    else:
        scored = [row for row in steps if row["step"] == best.step - 1]
    label = f"best checkpoint: {best.metric} {format_number(best.score)}"
    return Headline(f"step {best.step}", label, _ungraded(best.metric, scored))


def _ungraded(metric: str, ends: Sequence[Record]) -> str:
    """Says what a metric leaves out in one record, or in the first and the last of a run."""
    scope = scope_of_grades(metric)
    if scope is None:
        return ""
    notes = [ungraded_note(record, scope) for record in ends]
    if len(notes) < 2:
        return "".join(notes)
    named = zip(("First", "Last"), notes, strict=True)
    return "\n".join(f"{end}: {note}." for end, note in named if note)


def _mean(metric: str, rows: Sequence[Record]) -> float | None:
    values = [row[metric] for row in rows if row.get(metric) is not None]
    return statistics.fmean(values) if values else None
