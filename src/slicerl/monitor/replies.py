"""Finds a run's stored replies by step, problem or reward, and prints them for `rollouts`."""

import heapq
import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

from slicerl.errors import InputError
from slicerl.monitor.comparison import incomparable
from slicerl.monitor.text import escape_controls, format_episode, format_number, plural
from slicerl.rundir.history import History, readable_sequences, with_token_advantages
from slicerl.rundir.records import Record
from slicerl.types import Split

type Reply = list[Record]
"""The stored sequences of one episode. Each repeats the reward, the messages and the like."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replies:
    """The stored replies of one split. An evaluation's step is the version of its weights."""

    history: History
    split: Split

    @cached_property
    def steps(self) -> list[int]:
        return sorted(self._files if self.split == "train" else self.evaluations)

    @cached_property
    def evaluations(self) -> dict[int, Record]:
        return {record["version"]: record for record in self.history.evaluations()}

    @cached_property
    def _files(self) -> dict[int, str]:
        return self.history.rollout_files(self.split)

    def name(self, step: int) -> str:
        return f"step {step}" if self.split == "train" else f"evaluation at step {step}"

    def are_all_kept(self, step: int) -> bool:
        """Whether every reply was stored. Release 0.1.0 kept only a few of an evaluation's."""
        if step in self._files:
            return True
        record = self.evaluations[step]
        return len(record.get("examples", [])) >= record["scores"].get("episodes", 0)

    def read(self, step: int) -> list[Reply]:
        if step not in self._files:
            examples = self.evaluations[step].get("examples", [])
            return [[_as_sequence(step, *example)] for example in enumerate(examples)]
        sequences = readable_sequences(self._files[step])
        return [list(parts) for _, parts in groupby(sequences, itemgetter("index", "sample"))]

    def select_steps(self, step: int | None, is_last: bool) -> list[int]:
        """Returns the given step, or the newest if `is_last`, or else all the steps."""
        if step is not None or is_last or (self.split == "eval" and not self.steps):
            return [self.require(step)]
        return self.steps

    def require(self, step: int | None) -> int:
        """Returns `step`, or the newest for None. Raises InputError if the run does not have it."""
        if step is None and self.steps:
            return self.steps[-1]
        if step is not None and step in self.steps:
            return step
        run_dir = self.history.run_dir
        cause = f"{run_dir} has no {self.name(step or 0)}."
        if self.split == "eval" and not self.steps:
            raise InputError(f"{run_dir} has no evaluation.", "Train with an evaluation split.")
        if self.split == "eval":
            raise InputError(cause, f"Choose one of the steps {_abbreviate(self.steps)}.")
        if not self.steps:
            raise InputError(cause, "Choose a step once the run has finished one.")
        raise InputError(cause, f"Choose a step from {self.steps[0]} to {self.steps[-1]}.")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Filters for replies. One that is None lets all through."""

    problem: str | None = None
    eval_set: str | None = None
    worst: int | None = None
    best: int | None = None

    def select(self, replies: Replies, steps: Sequence[int]) -> Iterator[Reply]:
        """Returns the selected replies of these steps, reading one step at a time.

        A reply with no grade is neither among the worst nor among the best.
        """
        found = chain.from_iterable(self.matching(replies, step) for step in steps)
        if self.worst:
            return iter(heapq.nsmallest(self.worst, filter(_is_graded, found), key=_reward))
        if self.best:
            return iter(heapq.nlargest(self.best, filter(_is_graded, found), key=_reward))
        return found

    def matching(self, replies: Replies, step: int) -> list[Reply]:
        if not replies.are_all_kept(step):
            log.warning("The %s kept only a few of its replies.", replies.name(step))
        return [reply for reply in replies.read(step) if self._matches(reply[0])]

    def _matches(self, row: Record) -> bool:
        return self.problem in (None, row["problem"]) and self.eval_set in (None, row.get("set"))


class ProblemKey(NamedTuple):
    """Identifies a held-out problem. Its id is not enough, since two sets may use the same one."""

    eval_set: str | None
    problem: str

    @staticmethod
    def of(row: Record) -> "ProblemKey":
        return ProblemKey(row.get("set"), row["problem"])


@dataclass(frozen=True)
class Attempts:
    """The graded replies of one evaluation to one problem."""

    replies: list[Reply]

    @property
    def mean(self) -> float:
        return statistics.fmean(map(_reward, self.replies))

    @property
    def worst_first(self) -> list[Reply]:
        return sorted(self.replies, key=_reward)


@dataclass(frozen=True)
class _ProblemChange:
    """The replies to one problem in an earlier and a later evaluation."""

    before: Attempts
    after: Attempts

    @property
    def gain(self) -> float:
        """The rise in mean reward. It is zero if only rounding tells the two means apart."""
        before, after = self.before.mean, self.after.mean
        return 0.0 if math.isclose(before, after, abs_tol=1e-9) else after - before


def by_problem(replies: Iterable[Reply]) -> dict[ProblemKey, Attempts]:
    """Returns the graded replies, grouped by their problem."""
    graded = defaultdict(list)
    for reply in filter(_is_graded, replies):
        graded[ProblemKey.of(reply[0])].append(reply)
    return {key: Attempts(own) for key, own in graded.items()}


def _problem_changes(before: Iterable[Reply], after: Iterable[Reply]) -> list[_ProblemChange]:
    """Returns the problems that were graded both times, with the largest loss first."""
    earlier = by_problem(before)
    later = by_problem(after)
    found = [_ProblemChange(earlier[key], later[key]) for key in later if key in earlier]
    return sorted(found, key=lambda change: change.gain)


def print_replies(
    replies: Replies, selection: Selection, steps: Sequence[int], *, as_json: bool
) -> None:
    is_empty = True
    for reply in selection.select(replies, steps):
        is_empty = False
        if as_json:
            print(*(json.dumps(with_token_advantages(row)) for row in reply), sep="\n")
        else:
            print(format_episode(reply[0], replies.name(reply[0]["step"])), end="\n\n")
    if is_empty:
        _explain_empty_selection(replies, selection)


def print_regressions(
    replies: Replies, selection: Selection, before: int | None, after: int | None, *, as_json: bool
) -> None:
    """Prints the held-out problems whose mean reward fell between two evaluations.

    `before` defaults to the first evaluation, and `after` to the newest.
    """
    after = replies.require(after)
    before = replies.steps[0] if before is None else replies.require(before)
    if before >= after:
        raise InputError(
            f"--regressed needs an evaluation before the one at step {after}.",
            "Choose a later --step or an earlier --against, or wait for the next evaluation.",
        )
    evaluations = replies.evaluations
    if why := incomparable(replies.history, evaluations[before], evaluations[after]):
        log.warning("These two evaluations are not comparable: %s at a resume.", why)
    found = _problem_changes(*(selection.matching(replies, step) for step in (before, after)))
    if not found:
        _explain_empty_selection(replies, selection)
        raise InputError(
            f"No held-out problem has a grade both at step {before} and at step {after}.",
            "--regressed needs a grader, and the same problems in both evaluations.",
        )

    worse = [change for change in found if change.gain < 0]
    for change in worse[: selection.worst]:
        if as_json:
            _print_as_json(change)
        else:
            _print_pair(change, replies)
    if not as_json:
        better = sum(change.gain > 0 for change in found)
        print(
            f"From step {before} to step {after}, of {plural(len(found), 'held-out problem')}, "
            f"{len(worse):,} got worse and {better:,} got better."
        )


def _print_pair(change: _ProblemChange, replies: Replies) -> None:
    """Prints the model's best reply in the earlier evaluation, and its worst in the later."""
    then = change.before.worst_first[-1][0]
    now = change.after.worst_first[0][0]
    means = f"from {format_number(change.before.mean)} to {format_number(change.after.mean)}"
    print(escape_controls(f"== Problem {now['problem']}: its mean reward fell {means}"))
    for row in (then, now):
        print(format_episode(row, replies.name(row["step"])), end="\n\n")


def _print_as_json(change: _ProblemChange) -> None:
    means = {"mean_before": change.before.mean, "mean_after": change.after.mean}
    for reply in (*change.before.replies, *change.after.replies):
        for row in reply:
            print(json.dumps(with_token_advantages(row) | means))


def _explain_empty_selection(replies: Replies, selection: Selection) -> None:
    """Says why nothing matched, so that a misspelt name is not taken for an empty run."""
    if replies.split == "eval" and not any(
        record["scores"].get("episodes") for record in replies.evaluations.values()
    ):
        raise InputError(
            "This run's evaluations sampled no replies.",
            "Fine-tuning samples them if it has a grader. `slicerl metrics` has its eval_loss.",
        )
    if selection.eval_set is not None:
        sets = {name for record in replies.evaluations.values() for name in record.get("sets", ())}
        if selection.eval_set not in sets:
            remedy = f"Choose from {', '.join(sorted(sets))}." if sets else "Use --eval alone."
            raise InputError(f"This run has no evaluation set {selection.eval_set!r}.", remedy)
    if selection.problem is not None:
        raise InputError(
            f"Those steps have no reply to the problem {selection.problem!r}.",
            "Give an id from a transcript's first line. For a held-out problem, add --eval.",
        )
    if selection.worst or selection.best:
        log.warning("Those steps have no graded reply.")


def _as_sequence(step: int, index: int, example: Record) -> Record:
    return {"step": step, "index": index, "sample": 0, "part": 0} | example


def _abbreviate(steps: Sequence[int]) -> str:
    shown = steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-6:]]
    return ", ".join(map(str, shown))


def _is_graded(reply: Reply) -> bool:
    return reply[0]["reward"] is not None


def _reward(reply: Reply) -> float:
    return reply[0]["reward"]
