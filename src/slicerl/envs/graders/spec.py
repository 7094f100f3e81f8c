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
from slicerl.envs.graders.builtin import exact_match, regex, weighted_sum
from slicerl.envs.graders.calls import Grader, context_names, is_async, name_of
from slicerl.envs.graders.maths import math_answer
from slicerl.errors import InputError

_BUILT_IN: dict[str, Grader] = {"math_answer": math_answer, "exact_match": exact_match}
_FORMS = (
    "math_answer, exact_match, regex:PATTERN, package.module:function, path/file.py:function, "
    "or a sum such as 0.9*math_answer + 0.1*regex:boxed"
)
_WEIGHT = r"(\d+(?:\.\d*)?|\.\d+)\s*\*\s*"


def load_grader(spec: str) -> Grader:
    """Returns the grader that `spec` describes. Raises InputError if it cannot be loaded.

    A spec that starts with a weight is a sum, whose parts are logged under their functions' names.
    """
    terms = _terms(spec)
    if not terms:
        return _load_one(spec.strip())
    parts: dict[str, tuple[float, Grader]] = {}
    for weight, text in terms:
        grader = _load_one(text)
        name = name_of(grader)
        if name in parts:
            name = f"{name}_{len(parts) + 1}"
        parts[name] = (weight, grader)
    return weighted_sum(**parts)


def names_code(spec: str) -> bool:
    """Whether loading `spec` may import a module or run a file."""
    texts = [text for _, text in _terms(spec)] or [spec.strip()]
    return not all(text in _BUILT_IN or text.startswith("regex:") for text in texts)


def _terms(spec: str) -> list[tuple[float, str]]:
    """Returns the weight and the spec of each term of a sum. Any other spec has none."""
    spec = spec.strip()
    if not re.match(rf"-?{_WEIGHT}", spec):
        return []
    signed = spec if spec.startswith("-") else f"+{spec}"
    pieces = re.split(rf"(?:^|\s)([+-])\s*{_WEIGHT}", signed)[1:]
    return [(float(sign + size), text.strip()) for sign, size, text in itertools.batched(pieces, 3)]


def _load_one(spec: str) -> Grader:
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]
    if spec.startswith("regex:"):
        return regex(spec.removeprefix("regex:"))
    location, _, name = spec.rpartition(":")
    if not location or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"env.grader {spec!r} names no grader.",
            f"{_suggestion(spec, list(_BUILT_IN))}Use {_FORMS}.",
        )
    if not location.endswith(".py"):
        return _validated(_ImportedGrader(location, name, os.getcwd(), None))
    location = storage.absolute(location)
    try:
        source = importlib.util.decode_source(storage.read(location))
    except (OSError, SyntaxError, UnicodeError, storage.StorageError) as error:
        raise InputError(
            f"env.grader: cannot read {location}: {error}",
            "Give the path of a Python file, saved as UTF-8.",
        ) from error
    return _validated(_ImportedGrader(location, name, os.path.dirname(location), source))


@dataclass(frozen=True)
class _ImportedGrader:
    """A user's grader, which each process imports on first use.

    `location` is a module's name or a file's path. For a file, `source` holds its text, since
    workers may not have the file. `folder` is added to the import path.
    """

    location: str
    name: str
    folder: str
    source: str | None
    context_names: tuple[str, ...] = ()
    """The context fields that it asks for. Workers can thus know them without importing it."""

    @property
    def __name__(self) -> str:
        return self.name

    def module(self) -> types.ModuleType:
        return _import(self.location, self.folder, self.source)

    def load(self) -> Grader:
        return operator.attrgetter(self.name)(self.module())

    def load_before_call(self) -> None:
        """Imports the grader before the time-out starts, so a slow import is not a hang."""
        self.load()

    def __call__(self, response: str, answer: object, **context: object) -> object:
        return self.load()(response, answer, **context)


class _AsyncImportedGrader(_ImportedGrader):
    """An imported grader that is an `async def` function."""

    async def __call__(self, response: str, answer: object, **context: object) -> object:
        return await self.load()(response, answer, **context)


@functools.cache
def _import(location: str, folder: str, source: str | None) -> types.ModuleType:
    """Imports a module by name, or runs `source` as a new module. Each process does it once."""
    if os.path.isdir(folder) and folder not in sys.path:
        # The folder goes last, so that a random.py in it does not replace Python's own.
        sys.path.append(folder)
    if source is None:
        return importlib.import_module(location)
    digest = hashlib.sha256((location + source).encode()).hexdigest()
    module = types.ModuleType(f"slicerl_grader_{digest[:12]}")
    module.__file__ = location
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    exec(compile(source, location, "exec"), module.__dict__)
    return module


def _validated(grader: _ImportedGrader) -> Grader:
    """Imports a grader here, to report mistakes early and to note how it must be called."""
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
    if function in _BUILT_IN.values():
        return function
    kind = _AsyncImportedGrader if is_async(function) else _ImportedGrader
    named = tuple(context_names(function))
    return kind(grader.location, grader.name, grader.folder, grader.source, named)


def _import_failed(grader: _ImportedGrader, error: BaseException) -> InputError:
    cause = f"env.grader: importing {grader.location} raised {type(error).__name__}: {error}"
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename.startswith(grader.folder) and frame.name == "<module>":
            cause += f" ({frame.filename}, line {frame.lineno})"
            break
    return InputError(cause, "Correct its name or its code, or install what it needs.")


def _no_such_function(grader: _ImportedGrader, module: types.ModuleType) -> InputError:
    public = [name for name in vars(module) if not name.startswith("_")]
    functions = [name for name in public if callable(getattr(module, name))]
    return InputError(
        f"env.grader: {grader.location} has no function {grader.name!r}.",
        f"{_suggestion(grader.name, functions)}It must define {grader.name}(response, answer).",
    )


def _suggestion(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}? " if close else ""
