"""Whether two evaluations of a run measure the same thing. A resume may change what they do."""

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

_BASIS = {"problems": "the evaluation set", "grader": "the grader"}
_SETTINGS = (
    "eval.temperature",
    "eval.top_p",
    "eval.top_k",
    "eval.max_new_tokens",
    "sampling.max_new_tokens",
    "env.limit_reward",
)
# For an evaluation that was stored with no basis, these are all that tells.
_SETTINGS_OF_BASIS = ("env.type", "env.eval", "env.grader", "eval.problems")


def basis(job: Job, env: Environment, problems: Sequence[Problem]) -> Record:
    """Hashes of the problems and of the code that grades, to store with each evaluation."""
    graders = {}
    for name, lesson in lessons_of(env).items():
        graders[name] = getattr(lesson.env, "grade", None) or lesson.env.play
    code = "\n".join(_describe(graders, {}))
    return {
        "problems": identity(job, problems)["data"],
        "grader": hashlib.sha256(code.encode(errors="replace")).hexdigest(),
    }


def incomparable(history: History, before: Record, after: Record) -> str | None:
    """What changed between two evaluations, as in "the grader changed", or None."""
    changed = differences(history, before, history, after)
    return f"{' and '.join(changed)} changed" if changed else None


def differences(first: History, before: Record, second: History, after: Record) -> list[str]:
    """In what two evaluations, each of its own run, measure different things."""
    changed = []
    names: tuple[str, ...] = _SETTINGS
    if "basis" in before and "basis" in after:
        for key, words in _BASIS.items():
            if before["basis"][key] != after["basis"][key]:
                changed.append(words)
    else:
        names += _SETTINGS_OF_BASIS
        if before["scores"]["problems"] != after["scores"]["problems"]:
            changed.append(_BASIS["problems"])
    old = _settings_at(first, before["version"])
    new = _settings_at(second, after["version"])
    for name in names if old and new else ():
        # A setting that is newer than a run had its default.
        default = settings.SETTINGS[name].default
        if old.get(name, default) != new.get(name, default):
            changed.append(name)
    return changed


def _settings_at(history: History, version: int) -> settings.Flat:
    """Of the start that made this version of the weights."""
    for start in reversed(history.starts.values()):
        if start["step"] < max(version, 1):
            return settings.flatten(start["config"])
    return {}


def _describe(value: object, seen: dict[int, object]) -> Iterator[str]:
    """What a grader computes, in words that stay the same from one process to the next.

    Comments and line numbers have no part in it, and neither has state such as a client or a cache.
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
            yield from _describe(item, seen)
    elif isinstance(value, Mapping):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _describe((value.co_names, value.co_consts), seen)
    elif callable(value):
        yield from _describe(_parts(value), seen)


def _parts(grader: object) -> object:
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
    """The constants that it reads, and the functions of its own file that it calls."""
    found = inspect.getclosurevars(function)
    used = []
    for _, value in sorted({**found.globals, **found.nonlocals}.items()):
        is_neighbour = callable(value) and _module(value) == _module(function)
        if is_neighbour or isinstance(value, str | int | float | re.Pattern):
            used.append(value)
    return used


# Part: Compares two evaluations problem by problem.
#
# Most of a score's error comes from which problems were drawn. Both sides share that, so it cancels
# in the differences, whose error is far smaller than that of either score.


@dataclass(frozen=True)
class Difference:
    """After less before, over the problems that have a grade on both sides."""

    mean: float | None
    stderr: float | None
    problems: int
    better: int
    worse: int


def changes(
    before: Mapping[str, float | None], after: Mapping[str, float | None]
) -> dict[str, float]:
    """Each side holds the mean reward of each problem, by its id."""
    found = {}
    for problem, new in after.items():
        old = before.get(problem)
        if old is not None and new is not None:
            # Means of the same rewards in another order may round differently.
            found[problem] = 0.0 if math.isclose(old, new) else new - old
    return found


def difference(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> Difference:
    gains = list(changes(before, after).values())
    count = len(gains)
    return Difference(
        mean=statistics.fmean(gains) if gains else None,
        stderr=statistics.stdev(gains) / math.sqrt(count) if count > 1 else None,
        problems=count,
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
    )
