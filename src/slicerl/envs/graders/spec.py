"""Turns the text of `env.grader` into a function that can be sent to other hosts."""

import difflib
import functools
import hashlib
import importlib
import importlib.util
import itertools
import operator
import os
import re
import sys
import traceback
import types
from dataclasses import dataclass

from slicerl import storage
from slicerl.envs import graders
from slicerl.envs.graders.calls import Grader, is_async, name_of, names_in
from slicerl.errors import InputError

BUILT_IN: dict[str, Grader] = {
    "math_answer": graders.math_answer,
    "exact_match": graders.exact_match,
}
_FORMS = (
    "math_answer, exact_match, regex:PATTERN, package.module:function, path/file.py:function, "
    "or a sum such as 0.9*math_answer + 0.1*regex:boxed"
)
_WEIGHT = r"(\d+(?:\.\d*)?|\.\d+)\s*\*\s*"


@dataclass(frozen=True)
class _Imported:
    """A user's function. One from a file travels as its source, since workers may lack the file."""

    location: str
    name: str
    folder: str
    source: str | None
    context_names: tuple[str, ...] = ()
    """Noted when it is first loaded, so that a worker need not load it to know."""

    @property
    def __name__(self) -> str:
        return self.name

    def module(self) -> types.ModuleType:
        return _import(self.location, self.folder, self.source)

    def load(self) -> Grader:
        return operator.attrgetter(self.name)(self.module())

    def load_before_call(self) -> None:
        """A grader process calls this before the time-out starts, so slow imports are no hang."""
        self.load()

    def __call__(self, response: str, answer: object, **context: object) -> object:
        return self.load()(response, answer, **context)


class _AsyncImported(_Imported):
    async def __call__(self, response: str, answer: object, **context: object) -> object:
        return await self.load()(response, answer, **context)


@functools.cache
def _import(location: str, folder: str, source: str | None) -> types.ModuleType:
    if os.path.isdir(folder) and folder not in sys.path:
        # Last, so that a neighbour called random.py does not replace Python's own.
        sys.path.append(folder)
    if source is None:
        return importlib.import_module(location)
    digest = hashlib.sha256((location + source).encode()).hexdigest()
    module = types.ModuleType(f"slicerl_grader_{digest[:12]}")
    module.__file__ = location
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    exec(compile(source, location, "exec"), module.__dict__)
    return module


def load_grader(spec: str) -> Grader:
    """A sum starts with a weight. Each of its parts is logged under the name of its function."""
    spec = spec.strip()
    if not re.match(rf"-?{_WEIGHT}", spec):
        return _one(spec)
    signed = spec if spec.startswith("-") else f"+{spec}"
    terms = re.split(rf"(?:^|\s)([+-])\s*{_WEIGHT}", signed)[1:]
    parts: dict[str, tuple[float, Grader]] = {}
    for sign, weight, text in itertools.batched(terms, 3):
        grader = _one(text.strip())
        name = name_of(grader)
        if name in parts:
            name = f"{name}_{len(parts) + 1}"
        parts[name] = (float(sign + weight), grader)
    return graders.weighted_sum(**parts)


def _one(spec: str) -> Grader:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if spec.startswith("regex:"):
        return graders.regex(spec.removeprefix("regex:"))
    location, _, name = spec.rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"env.grader {spec!r} names no grader.",
            f"{_nearest(spec, list(BUILT_IN))}Use {_FORMS}.",
        )
    if not location.endswith(".py"):
        return _checked(_Imported(location, name, os.getcwd(), None))
    location = storage.absolute(location)
    try:
        source = importlib.util.decode_source(storage.read(location))
    except (OSError, SyntaxError, UnicodeError, storage.StorageError) as error:
        raise InputError(
            f"env.grader: cannot read {location}: {error}",
            "Give the path of a Python file, saved as UTF-8.",
        ) from error
    return _checked(_Imported(location, name, os.path.dirname(location), source))


def _checked(grader: _Imported) -> Grader:
    try:
        module = grader.module()
    except (Exception, SystemExit) as error:
        raise _import_failed(grader, error) from error
    try:
        function = grader.load()
    except AttributeError:
        function = None
    if not callable(function):
        raise _no_such_function(grader, module)
    if function in BUILT_IN.values():
        return function
    kind = _AsyncImported if is_async(function) else _Imported
    named = tuple(names_in(function))
    return kind(grader.location, grader.name, grader.folder, grader.source, named)


def _import_failed(grader: _Imported, error: BaseException) -> InputError:
    cause = f"env.grader: importing {grader.location} raised {type(error).__name__}: {error}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith(grader.folder) and frame.name == "<module>":
            cause += f" ({frame.filename}, line {frame.lineno})"
            break
    return InputError(cause, "Correct its name or its code, or install what it needs.")


def _no_such_function(grader: _Imported, module: types.ModuleType) -> InputError:
    public = [name for name in vars(module) if not name.startswith("_")]
    functions = [name for name in public if callable(getattr(module, name))]
    return InputError(
        f"env.grader: {grader.location} has no function {grader.name!r}.",
        f"{_nearest(grader.name, functions)}It must define {grader.name}(response, answer).",
    )


def _nearest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}? " if close else ""
