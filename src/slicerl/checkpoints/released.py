"""How release 0.1.0 knew a run, so that its runs compare with newer starts.

Its two hashes see less than a fingerprint does. They must never change, and the grader's counts
only where one side of a comparison has nothing else.
"""

import dataclasses
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType

from slicerl.envs.data.problems import hashed_content
from slicerl.envs.graders.maths import is_maths, math_answer
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.types import Problem


def problems_hash(problems: Iterable[Problem]) -> str:
    """Hashes the problems' prompts, answers and lessons."""
    data = hashlib.sha256()
    for problem in problems:
        data.update(json.dumps(hashed_content(problem), default=reproducible_form).encode())
    return data.hexdigest()


def grader_hash(env: Environment) -> str:
    """Hashes each lesson's grader or `play`, with the functions and constants of its own file."""
    graders = {}
    for name, lesson in lessons_of(env).items():
        graders[name] = getattr(lesson.env, "grade", None) or lesson.env.play
    code = "\n".join(_strings(graders, {}))
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()


def without_text_answers(
    problems: Iterable[Problem], env: Environment, bad_rows: str
) -> list[Problem]:
    """Leaves out the rows that `bad_rows: drop` dropped while math_answer could not grade words."""
    dropping = {
        name
        for name, lesson in lessons_of(env).items()
        if getattr(lesson.env, "grader", None) in ("math_answer", math_answer)
        and not getattr(lesson.env, "reward_funcs", None)
        and "drop" in (bad_rows, getattr(lesson.env, "bad_rows", None))
    }
    return [one for one in problems if one.lesson not in dropping or is_maths(one.answer)]


def reproducible_form(value: object) -> object:
    """Stands in for what JSON cannot hold, with nothing that differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def _strings(value: object, seen: dict[int, object]) -> Iterator[str]:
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
            yield from _strings(item, seen)
    elif isinstance(value, Mapping):
        yield from _strings(list(value.items()), seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _strings((value.co_names, value.co_consts), seen)
    elif callable(value):
        yield from _strings(_defining_parts(value), seen)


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
