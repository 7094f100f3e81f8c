"""Compares two evaluations: whether they measure the same thing, and how far they differ.

A resume may change the problems, the grader or the settings of a run's evaluations. Each evaluation
is therefore stored with its basis, which is a hash of its problems and one of its grader.
"""

import dataclasses
import functools
import hashlib
import inspect
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType

from slicerl.checkpoints.resume import identity
from slicerl.config import settings
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.types import Problem
from slicerl.worker.job import Job

_BASIS_NAMES = {"problems": "the evaluation set", "grader": "the grader"}
_SCORE_SETTINGS = (
    "eval.temperature",
    "eval.top_p",
    "eval.top_k",
    "eval.max_new_tokens",
    "sampling.max_new_tokens",
    "env.limit_reward",
)
# An evaluation stored by release 0.1.0 has no basis, so these settings stand in for it.
_BASIS_SETTINGS = ("env.type", "env.eval", "env.grader", "eval.problems")


def basis(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Returns the hashes of the problems and of the grader's code, to store with an evaluation."""
    graders = {}
    for name, lesson in lessons_of(env).items():
        graders[name] = getattr(lesson.env, "grade", None) or lesson.env.play
    code = "\n".join(_fingerprint(graders, {}))
    return {
        "problems": identity(job, problems)["data"],
        "grader": hashlib.sha256(code.encode(errors="replace")).hexdigest(),
    }


def incomparable(history: History, before: Record, after: Record) -> str | None:
    """Returns why two evaluations of a run cannot be compared ("the grader changed"), or None."""
    changed = differences(history, before, history, after)
    return f"{' and '.join(changed)} changed" if changed else None


def differences(first: History, before: Record, second: History, after: Record) -> list[str]:
    """Returns the ways in which two evaluations, each with its run, measure different things."""
    changed = []
    names: tuple[str, ...] = _SCORE_SETTINGS
    if "basis" in before and "basis" in after:
        for key, words in _BASIS_NAMES.items():
            if before["basis"][key] != after["basis"][key]:
                changed.append(words)
    else:
        names += _BASIS_SETTINGS
        if before["scores"]["problems"] != after["scores"]["problems"]:
            changed.append(_BASIS_NAMES["problems"])
    old = _settings_at(first, before["version"])
    new = _settings_at(second, after["version"])
    for name in names if old and new else ():
        # A run that is older than a setting had its default.
        default = settings.SETTINGS[name].default
        if old.get(name, default) != new.get(name, default):
            changed.append(name)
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


def _settings_at(history: History, version: int) -> settings.Flat:
    """Returns the settings of the start that made this version of the weights."""
    for start in reversed(history.starts.values()):
        if start["step"] < max(version, 1):
            return settings.flatten(start["config"])
    return {}


def _fingerprint(value: object, seen: dict[int, object]) -> Iterator[str]:
    """Yields strings that identify what a grader computes, and are the same in every process.

    Comments, line numbers and state such as a client or a cache do not affect them.
    """
    if isinstance(value, str | int | float | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Kept, so that its id is not used again.
    if isinstance(value, re.Pattern):
        yield repr(value.pattern)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _fingerprint(item, seen)
    elif isinstance(value, Mapping):
        yield from _fingerprint(list(value.items()), seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _fingerprint((value.co_names, value.co_consts), seen)
    elif callable(value):
        yield from _fingerprint(_defining_parts(value), seen)


def _defining_parts(grader: object) -> object:
    """Returns the objects that decide what a callable computes."""
    if hasattr(grader, "load_before_call") and hasattr(grader, "load"):
        return grader.load()
    if isinstance(grader, functools.partial):
        return grader.func, grader.args, grader.keywords
    if inspect.ismethod(grader):
        return grader.__func__
    if dataclasses.is_dataclass(grader) and not isinstance(grader, type):
        values = [getattr(grader, field.name) for field in dataclasses.fields(grader)]
        return type(grader).__call__, values
    if not isinstance(grader, FunctionType):
        return getattr(grader, "__wrapped__", type(grader).__call__)
    if _module(grader).startswith("slicerl."):
        return grader.__name__
    return grader.__code__, grader.__defaults__, _used_by(grader)


def _module(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def _used_by(function: FunctionType) -> list[object]:
    """Returns the constants that a function reads, and the functions of its file that it calls."""
    found = inspect.getclosurevars(function)
    used = []
    for _, value in sorted({**found.globals, **found.nonlocals}.items()):
        is_neighbour = callable(value) and _module(value) == _module(function)
        if is_neighbour or isinstance(value, str | int | float | re.Pattern):
            used.append(value)
    return used
