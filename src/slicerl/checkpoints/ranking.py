"""Ranks a run's weights by the metric that `keep_best` names."""

import difflib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from slicerl.checkpoints.basis import Bases, basis_of_step
from slicerl.config import Config
from slicerl.errors import InputError
from slicerl.rundir.history import History, evaluation_metrics
from slicerl.rundir.records import Record, as_stored
from slicerl.types import Problem

_LOWER_IS_BETTER = re.compile(r"(.*[_/])?(loss|kl)")
_COMMON_METRICS = ("eval_reward", "eval_pass@1", "eval_loss", "reward", "loss", "teacher_kl")
_RANKABLE = re.compile(
    r"(eval_|eval/[^/]+/)?"
    r"(reward|reward_std|loss|kl|teacher_kl|entropy|truncated|turn_limit|reply_tokens"
    r"|margin|accuracy"
    r"|(env|lesson|loss)/.+)"
    r"|(eval_|eval/[^/]+/)pass@(?P<k>\d+)"
)

_OF_GRADES = re.compile(
    r"(?P<scope>(eval_|eval/[^/]+/)?(lesson/[^/]*/)?)(reward|reward_std|pass@\d+|env/.+)"
)

log = logging.getLogger(__name__)


def is_of_evaluation(metric: str) -> bool:
    """Whether evaluations give this metric. If not, steps do."""
    return metric.startswith(("eval_", "eval/"))


def is_lower_better(metric: str) -> bool:
    return bool(_LOWER_IS_BETTER.fullmatch(metric))


def scope_of_grades(metric: str) -> str | None:
    """Returns what starts the names of the counts that a metric of grades rests on, or None."""
    match = _OF_GRADES.fullmatch(metric)
    return match["scope"] if match else None


def is_mostly_ungraded(metrics: Record, scope: str = "") -> bool:
    """Whether most replies or problems have no grade. The counts' names start with `scope`."""
    ungraded = metrics.get(f"{scope}ungraded", 0)
    problems: int = metrics.get(f"{scope}problems", 0)
    graded_problems: int = metrics.get(f"{scope}graded_problems", problems)
    return 2 * ungraded > metrics.get(f"{scope}episodes", 0) or 2 * graded_problems < problems


def _has_only_limits(metrics: Record, scope: str) -> bool:
    """Until an episode has finished, a limit gets 0, which may be above every real reward."""
    unfinished = sum(metrics.get(f"{scope}{name}") or 0 for name in ("turn_limit", "truncated"))
    return metrics.get(f"{scope}reward") == 0 and math.isclose(unfinished, 1)


def _rests_on_too_few(metric: str, metrics: Record) -> bool:
    scope = scope_of_grades(metric)
    if scope is None:
        return False
    is_reward_of_step = metric == f"{scope}reward" and not is_of_evaluation(metric)
    if is_reward_of_step and _has_only_limits(metrics, scope):
        return True
    if metric == "reward" and (metrics.get(metric) or 0) < 0:  # A lesson's 0 would raise this mean.
        lessons = filter(None, (re.fullmatch("(lesson/.+/)turn_limit", name) for name in metrics))
        if any(_has_only_limits(metrics, match[1]) for match in lessons):
            return True
    scopes = [scope]
    if scope == "eval_":  # Each named set has an equal say in it.
        sets = filter(None, (re.fullmatch("(eval/[^/]+/)ungraded", name) for name in metrics))
        scopes += [match[1] for match in sets]
    return any(is_mostly_ungraded(metrics, own) for own in scopes)


class Ranking:
    """One metric's score for each version of the weights.

    A step's metric counts for the version that the step made. An evaluation's basis is its problems
    and its grader. Scores on different bases cannot be compared, so each basis has its own.
    """

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.newest = -1
        """The last version that was measured."""
        self._sign = -1 if is_lower_better(metric) else 1
        self._scores: dict[int, dict[int, float]] = defaultdict(dict)
        self._bases = Bases(metric)
        self._basis = 0

    @staticmethod
    def of(history: History, metric: str, until: float = math.inf) -> "Ranking":
        """Returns the ranking of a run's stored scores, up to and with version `until`."""
        ranking = Ranking(metric)
        if is_of_evaluation(metric):
            for evaluation in history.evaluations():
                if evaluation["version"] <= until:
                    ranking.add_evaluation(evaluation)
        else:
            for metrics in history.steps():
                if metrics["step"] < until:
                    ranking.measure_by(basis_of_step(history, metrics["step"]))
                    ranking.add_step(metrics)
        return ranking

    def measure_by(self, basis: Record | None) -> None:
        """Says under which fingerprint the next scores are made."""
        self._basis = self._bases.number(basis)

    def add_step(self, metrics: Record) -> None:
        if not is_of_evaluation(self.metric):
            self._add(metrics["step"] + 1, metrics)

    def add_evaluation(self, evaluation: Record) -> None:
        if is_of_evaluation(self.metric):
            self.measure_by(evaluation.get("basis"))
            self._add(evaluation["version"], evaluation_metrics(evaluation))

    def _add(self, version: int, metrics: Record) -> None:
        self.newest = version
        if (score := self.score_in(metrics)) is not None:
            self._scores[self._basis][version] = score

    def score_in(self, metrics: Record) -> float | None:
        """Returns the metric's value, or None if it is missing, not finite or mostly ungraded."""
        if _rests_on_too_few(self.metric, metrics):
            return None
        score = as_stored({"score": metrics.get(self.metric)})["score"]
        return score if isinstance(score, int | float) else None

    def score(self, version: int) -> float:
        return self._scores[self._basis][version]

    def beats(self, score: float, other: float) -> bool:
        return self._sign * score > self._sign * other

    def best(self, versions: Collection[int]) -> int | None:
        """Returns the best of these versions on the newest basis, if any has a score."""
        return self._best_of(self._scores[self._basis], versions)

    def best_by_basis(self, versions: Collection[int]) -> set[int]:
        """Returns the best of these versions on each basis."""
        found = (self._best_of(scores, versions) for scores in self._scores.values())
        return {version for version in found if version is not None}

    def _best_of(self, scores: dict[int, float], versions: Collection[int]) -> int | None:
        """Returns the version with the best score, and the earliest of equals."""
        scored = sorted(version for version in versions if version in scores)
        return max(scored, key=lambda version: self._sign * scores[version], default=None)


def ranked_metrics(history: History) -> list[str]:
    """Returns each metric that `keep_best` has named at a start of the run, the latest first."""
    named = [history.settings_of_start(number).get("keep_best") for number in history.starts]
    return list(dict.fromkeys(filter(None, reversed(named))))


def warn_if_missing(metric: str, metrics: Record) -> None:
    """Warns if the metric is not among these. No check can know them all before the run."""
    known = [name for name, value in metrics.items() if value is not None]
    if metric not in known:
        close = difflib.get_close_matches(metric, known, n=1)
        if metric.endswith("reward"):  # A run with no grader is judged by one of these.
            others = (metric.removesuffix("reward") + own for own in ("teacher_kl", "loss"))
            close = [name for name in others if name in known] or close
        guess = f" Did you mean {close[0]}?" if close else ""
        log.warning("keep_best is %s, but there is no such metric so far.%s", metric, guess)


def check_keep_best(config: Config, held_out: Sequence[Problem]) -> Iterator[InputError]:
    """Yields an error if `keep_best` names a metric that this run cannot give."""
    metric = config.keep_best
    if metric is None:
        return
    sets = sorted({problem.eval_set for problem in held_out} - {""})
    set_metrics = [f"eval/{name}/reward" for name in sets]
    known = _RANKABLE.fullmatch(metric)
    if known is None:
        close = difflib.get_close_matches(metric, [*_COMMON_METRICS, *set_metrics], n=1)
        yield InputError(
            f"keep_best is {metric!r}, which is no metric to rank weights by.",
            f"Did you mean {close[0]}?" if close else "Use one such as eval_reward or eval_loss.",
        )
    elif is_of_evaluation(metric) and not held_out:
        yield InputError(
            f"keep_best is {metric}, but this run evaluates nothing.",
            "Set env.eval, or name a metric of the steps, such as reward.",
        )
    elif metric.startswith("eval/") and metric.split("/")[1] not in sets:
        yield InputError(
            f"keep_best is {metric}, but no evaluation set is named {metric.split('/')[1]}.",
            f"Use {' or '.join(['eval_reward', *set_metrics])}.",
        )
    elif known["k"] and not _is_reported(int(known["k"]), config.eval.samples):
        yield InputError(
            f"keep_best is {metric}, but eval.samples is {config.eval.samples}.",
            "Make k that number or a power of two below it, or change eval.samples.",
        )


def _is_reported(k: int, samples: int) -> bool:
    """Whether an evaluation with so many samples gives pass@k."""
    return k == samples or (k < samples and k.bit_count() == 1)
