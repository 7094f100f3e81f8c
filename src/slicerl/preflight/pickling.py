"""Checks that an experiment can be pickled for the workers, and names the variable in the way."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType

import cloudpickle

from slicerl.config import Config
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.rollout.tracebacks import is_library

type _Part = tuple[str | None, object]
"""Something that is pickled with an object, and what the user would call it."""


def check_travels(env: Environment, config: Config) -> None:
    """Raises InputError if the environment or the config cannot be pickled."""
    error = _pickling_error((env, config))
    if isinstance(error, InputError):
        raise error
    if error is None:
        return
    where, value = _culprit((env, config))
    what = f"It is {where}, a {type(value).__name__}. " if where else ""
    raise InputError(
        "The environment or a function in the config cannot be pickled for the workers. "
        f"{what}({error})",
        "Move a grader and its client to a file of their own, and name it as "
        'grader="judge.py:grade": each worker then runs that file for itself. In an environment, '
        "open files, locks and clients when they are first used.",
    ) from error


def variables(root: object) -> Iterator[tuple[str, object]]:
    """Yields the name and the value of each variable of the user's that is reached from `root`."""
    seen = {id(root): root}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, FunctionType) and is_library(value.__code__.co_filename):
            if hasattr(value, "__wrapped__"):  # A library's decorator, around the user's function.
                waiting.append(value.__wrapped__)
            continue
        for name, part in chain(_parts(value), _globals_of(value)):
            if name:
                yield name, part
            if id(part) not in seen and not isinstance(part, str | int | float):
                seen[id(part)] = part
                waiting.append(part)


def _globals_of(value: object) -> Iterator[_Part]:
    """Yields the globals of a module of the user's. They are not pickled, but imported."""
    file = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    if file and not is_library(file):
        for name, part in list(vars(value).items()):
            if not name.startswith("__"):
                yield f"the global `{name}` of {file}", part


def _pickling_error(value: object) -> Exception | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return error
    return None


def _culprit(value: object) -> _Part:
    """Returns the innermost variable of the user's own that cannot be pickled."""
    found: _Part = None, value
    seen = {id(value): value}
    while part := next(_faulty_parts(value, seen), None):
        where, value = part
        seen[id(value)] = value
        if where:
            found = part
    return found


def _faulty_parts(value: object, seen: Mapping[int, object]) -> Iterator[_Part]:
    for where, part in _parts(value):
        if id(part) not in seen and _pickling_error(part):
            yield where, part


def _parts(value: object) -> Iterator[_Part]:
    """Yields the objects that are pickled as part of `value`."""
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield None, value.__self__
    elif isinstance(value, functools.partial):
        yield None, (value.func, value.args, value.keywords)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield None, item
    elif _is_users_class(owner := value if isinstance(value, type) else type(value)):
        for name, attribute in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__"):
                yield f"the attribute `{name}` of {owner.__name__}", attribute
        yield None, owner.__bases__ if value is owner else owner


def _variables(function: FunctionType) -> Iterator[_Part]:
    user = function.__qualname__
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield f"the global `{name}` that {user} uses", function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield f"the variable `{name}` that {user} uses", cell.cell_contents
    for default in [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
        yield f"a default argument of {user}", default


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users_class(kind: type) -> bool:
    """Returns whether a class is the user's or slicerl's. A library's insides tell them nothing."""
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or "site-packages" in file
    return package == "slicerl" or not is_installed
