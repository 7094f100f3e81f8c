"""Compares two evaluations: whether they measure the same thing, and how far they differ.

A resume may change the problems, the grader or the settings of a run's evaluations. Each evaluation
is therefore stored with the run's fingerprint, as its basis.
"""

import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.checkpoints.basis import PARTS, score_differences, score_settings, start_of
from slicerl.errors import InputError
from slicerl.rundir.history import History
from slicerl.rundir.records import Record

_PROBLEMS = PARTS["problems"].words
# The first release stored no basis, so these settings stand in for it.
_BASIS_SETTINGS = ("env.type", "env.eval", "env.grader", "eval.problems")

log = logging.getLogger(__name__)


def check_comparable(path: str, saved: Record, own: Record) -> None:
    """Refuses a saved result that was sampled or graded in another way. Both are fingerprints."""
    if not all(isinstance(saved.get(key, {}), dict) for key in ("hashes", "settings")):
        raise InputError(f"{path} is damaged.", "Evaluate that model again.")
    changed = score_differences(saved, own)
    if others := [words for words in changed if words != _PROBLEMS]:
        raise InputError(
            f"{path} is not comparable with this evaluation: they differ in "
            f"{' and '.join(others)}.",
            "Evaluate as it was evaluated, or give --against that model's name to sample it again.",
        )
    if changed:
        log.warning("%s is of another set of problems. Those with the same id are compared.", path)


def incomparable(history: History, before: Record, after: Record) -> str | None:
    """Returns why two evaluations of a run cannot be compared ("the grader changed"), or None."""
    changed = differences(history, before, history, after)
    return f"{' and '.join(changed)} changed" if changed else None


def differences(first: History, before: Record, second: History, after: Record) -> list[str]:
    """Returns the ways in which two evaluations, each with its run, measure different things."""
    old = first.settings_of_start(start_of(first, before["version"]))
    new = second.settings_of_start(start_of(second, after["version"]))
    # An evaluation that a release stored has no settings of its own.
    bases = [
        {"settings": start and score_settings(start)} | evaluation.get("basis", {})
        for start, evaluation in ((old, before), (new, after))
    ]
    changed = score_differences(bases[0], bases[1])
    if "basis" not in before or "basis" not in after:
        if before["scores"]["problems"] != after["scores"]["problems"]:
            changed.append(_PROBLEMS)
        changed += [
            name for name in _BASIS_SETTINGS if old and new and old.get(name) != new.get(name)
        ]
    return changed


@dataclass(frozen=True)
class Difference:
    """The later score minus the earlier, over the problems that were graded both times."""

    mean: float | None
    stderr: float | None
    problems: int
    better: int
    worse: int


def changes(
    before: Mapping[str, float | None], after: Mapping[str, float | None]
) -> dict[str, float]:
    """Returns the change in each problem's mean reward. Both arguments map ids to mean rewards."""
    found = {}
    for problem, new in after.items():
        old = before.get(problem)
        if old is not None and new is not None:
            # Means of the same rewards in another order may round differently.
            found[problem] = 0.0 if math.isclose(old, new) else new - old
    return found


def difference(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> Difference:
    """Returns the paired difference of two evaluations, given their mean rewards by problem.

    Most of a score's error comes from which problems were drawn. Both sides share that, so it
    cancels in the differences, whose error is far smaller than that of either score.
    """
    gains = list(changes(before, after).values())
    count = len(gains)
    return Difference(
        mean=statistics.fmean(gains) if gains else None,
        stderr=statistics.stdev(gains) / math.sqrt(count) if count > 1 else None,
        problems=count,
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
    )
