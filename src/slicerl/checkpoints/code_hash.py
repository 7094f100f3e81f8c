"""Hashes what a user's function or object computes, alike in every process.

The hash follows the user's code to all that it reads: closures, defaults, globals, helpers and
attributes. A variable that this code also writes to is state, such as a cache or a counter, and is
left out. A library's function counts by its name and by the arguments that it was made with.
"""

import argparse
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import importlib.util
import inspect
import numbers
import operator
import os
import re
import string
import sys
import sysconfig
import types
from collections import deque
from collections.abc import (
    Collection,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    MutableSet,
)
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from slicerl.checkpoints import bytecode
from slicerl.config.schema import Section
from slicerl.envs.code.task import Code
from slicerl.envs.dataset import Dataset
from slicerl.redaction import redacted

type _State = set[tuple[int, str, bool]]
"""Each write to a variable: the id of its holder, its name, and whether it is in place."""

_ANY_OBJECT = 0
_DEEPEST = 100
_SHORTEST_KEY = 12  # A shorter "secret" is more likely the word that a game hides.
_FRAMEWORKS = {"slicerl", "jax", "numpy", "optax", "equinox", "haliax", "levanter"}
_FRAMEWORKS |= sys.stdlib_module_names
_LIBRARY_FOLDERS = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/", "<frozen")
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
_BOOKKEEPING = {"__repr__", "__getstate__", "__setstate__", "__reduce__", "__del__"}
_BOOKKEEPING |= {"__eq__", "__hash__", "__setattr__", "__delattr__"}  # A dataclass is given these.
# Code that uses one of these can read an attribute without naming it.
_REFLECTION = {"getattr", "vars", "asdict", "astuple", "__dict__"}
_KNOWN_BY_REPR = (
    *(numbers.Number, range, slice, np.dtype, datetime.date, datetime.timedelta),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
# A method such as `update` or `add` changes these, but not an optimiser or a module.
_CONTAINERS = (MutableMapping, MutableSequence, MutableSet, np.ndarray)
_NAMESPACES = (Section, argparse.Namespace, types.SimpleNamespace)


def code_hashes(parts: Mapping[str, object], methods: Collection[str] = ()) -> dict[str, str]:
    """Returns a hash of each part. `methods` are those that slicerl calls on the user's objects."""
    state: _State = set()
    while True:  # One part may write to what another reads, so all are hashed until that is known.
        known = len(state)
        hashes = {name: _Hasher(state, methods).settled(part) for name, part in parts.items()}
        if len(state) == known:
            return hashes


def rewarding_parts(dataset: Dataset) -> object:
    """Returns what gives a dataset's rewards."""
    if not dataset.reward_funcs:
        return dataset.grade
    weights = dataset.reward_weights
    weights = [1.0] * len(dataset.reward_funcs) if weights is None else list(map(float, weights))
    return list(dataset.reward_funcs), weights


class _Hasher:
    """Hashes one value, and learns on the way which names its code uses and which it writes to."""

    def __init__(self, state: _State, methods: Collection[str]) -> None:
        self._state = state
        self._names = set(methods)
        self._own_packages: set[str] = set()
        """Those of the functions that the user gave, which may be installed like a library."""
        self._is_inside_code = False
        self._depth = 0
        self._hashes: dict[int, tuple[object, str]] = {}

    def settled(self, value: object) -> str:
        """Hashes `value` until no new name turns up, since each may lead to more code."""
        while True:
            known = len(self._names)
            self._hashes.clear()
            found = self._hash(value)
            if len(self._names) == known:
                return hashlib.sha256(found.encode(errors="backslashreplace")).hexdigest()

    def _hash(self, value: object) -> str:
        if value is None or type(value) in (str, bytes, int, float, bool):
            return repr(value)
        if id(value) not in self._hashes and self._depth < _DEEPEST:
            self._hashes[id(value)] = value, "cycle"  # The value is kept, so that its id is too.
            was_inside_code = self._is_inside_code
            self._depth += 1
            text = "\n".join(map(self._hash, self._parts(value)))
            self._depth -= 1
            self._is_inside_code = was_inside_code
            digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
            self._hashes[id(value)] = value, digest
        return self._hashes.get(id(value), (value, "deep"))[1]

    def _parts(self, value: Any) -> Collection[object]:
        """Returns the values that decide what `value` is."""
        match value:
            case enum.Enum():
                return value.name, value.value
            case str():
                return (str.__str__(value),)
            case list() | tuple() | deque() | bytearray():
                return value
            case set() | frozenset():
                return sorted(map(self._hash, value))
            case dict() | types.MappingProxyType():
                # Sorted, since the order of a mapping that was made from a set is the process's.
                return sorted(map(self._hash, self._constants(value, _ANY_OBJECT)))
            case re.Pattern():
                return value.pattern, value.flags
            case string.Template():
                return (value.template,)
            case PurePath():
                return (value.name,)
            case CodeType():
                return bytecode.operations(value)
            case FunctionType():
                return self._function(value)
            case functools.partial() | functools.partialmethod():
                self._hash(value.func)  # First, to learn which of its arguments it writes to.
                self._is_inside_code = True
                return value.func, value.args, self._constants(value.keywords, id(value.func))
            case types.MethodType():
                return value.__func__, value.__self__
            case types.BuiltinMethodType():
                return value.__qualname__, value.__self__
            case property():
                return (value.fget,)
            case functools.cached_property():
                return (value.func,)
            case ModuleType():
                if self._is_library(value.__name__, getattr(value, "__file__", "<frozen>")):
                    return (value.__name__,)
                return self._used(vars(value), id(vars(value)))
            case type():
                return self._members(value, _CONSTRUCTORS | self._names) or (value.__qualname__,)
        return self._object(value)

    def _function(self, function: FunctionType) -> Collection[object]:
        code = function.__code__
        module = str(function.__globals__.get("__name__"))
        self._enter(module)
        is_library = self._is_library(module, code.co_filename)
        if is_library and "<locals>" not in code.co_qualname:
            return (code.co_qualname,)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._note_writes(function, cells)
        enclosed = []
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                enclosed += self._constants({name: cell.cell_contents}, id(cell))
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        given = self._constants(defaults | (function.__kwdefaults__ or {}), id(function))
        if is_library:
            return code.co_qualname, enclosed, given

        read = bytecode.arguments_of("LOAD_GLOBAL", code)
        self._names |= bytecode.arguments_of("LOAD_ATTR", code) | (read & _REFLECTION)
        self._names |= bytecode.arguments_of("LOAD_SUPER_ATTR", code)
        imported = map(self._imported, sorted(bytecode.arguments_of("IMPORT_NAME", code)))
        return code, enclosed, given, self._globals(function, read), list(imported)

    def _note_writes(self, function: FunctionType, cells: Mapping[str, object]) -> None:
        if function.__code__.co_name in _CONSTRUCTORS:
            return
        holders = {"global": id(function.__globals__), "local": id(function)}
        for (scope, name), is_in_place in bytecode.writes(function.__code__):
            holder = holders.get(scope, _ANY_OBJECT)
            if scope == "cell":  # An argument that an inner function uses is a cell too.
                holder = id(cells.get(name, function))
            self._state.add((holder, name, is_in_place))

    def _globals(self, function: FunctionType, names: set[str]) -> list[tuple[str, object]]:
        scope = function.__globals__
        folder = os.path.dirname(os.path.abspath(function.__code__.co_filename))
        found = {}
        for name in sorted(names & scope.keys() - {"__file__", "__name__"}):
            value = scope[name]
            # A path beside the function's file moves with it.
            found[name] = value.removeprefix(folder) if isinstance(value, str) else value
        return self._constants(found, id(scope))

    def _imported(self, name: str) -> CodeType | None:
        """Returns the code of a user's module that a function imports, without running it."""
        package = name.partition(".")[0]
        with contextlib.suppress(ImportError, ValueError, SyntaxError):
            top = importlib.util.find_spec(package)
            if top and not self._is_library(package, top.origin or ""):
                spec: Any = importlib.util.find_spec(name)
                return spec and spec.origin and spec.loader.get_code(name)
        return None

    def _object(self, value: Any) -> Collection[object]:
        kind = type(value)
        if isinstance(value, _KNOWN_BY_REPR):
            return (repr(value),)
        if hasattr(kind, "__array__"):
            return _array(value)
        if kind in (Dataset, Code):
            return rewarding_parts(value), value.tools
        if hasattr(kind, "load_before_call") and hasattr(kind, "load"):
            return (value.load(),)  # A grader that a setting names.
        self._enter(kind.__module__)
        attributes = _attributes(value)
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in attributes:
            wrapper = self._members(kind, self._names)
            return value.__wrapped__, wrapper, self._used(attributes) if wrapper else ()
        public = {name: one for name, one in attributes.items() if not name.startswith("_")}
        if self._is_library_class(kind) and not isinstance(value, _NAMESPACES):
            if dataclasses.is_dataclass(value):
                fields = [field.name for field in dataclasses.fields(value)]
                return kind.__name__, {name: attributes.get(name) for name in fields}
            if kind.__module__.startswith("optax."):  # Such as MultiSteps.
                return kind.__name__, attributes
            # Any other object that cannot be called is taken for a client, a lock or a file.
            return kind.__name__, public if callable(value) else None

        # A library's base class may call any method of the user's, and read any attribute.
        is_open = bool(self._names & _REFLECTION) or any(map(self._is_foreign, kind.__mro__))
        members = self._members(kind, None if is_open else self._names)
        used = self._used(attributes)
        is_passed_whole = not (members or used or isinstance(value, Dataset))
        return members, used, public if is_open or is_passed_whole else None

    def _members(self, kind: type, names: set[str] | None) -> list[tuple[str, object]]:
        """Returns the methods and constants of the user's classes that have these names, or all."""
        found = []
        for owner in kind.__mro__:
            members = {}
            for name, member in {} if self._is_library_class(owner) else vars(owner).items():
                if name.startswith("__") and name not in (names or ()):
                    is_operator = name not in _CONSTRUCTORS | _BOOKKEEPING
                    is_wanted = is_operator and isinstance(member, FunctionType)
                else:
                    is_wanted = name in names if names is not None else name != "_abc_impl"
                if is_wanted and name != "__module__":
                    members[name] = member
            found += self._constants(dict(sorted(members.items())), _ANY_OBJECT)
        return found

    def _used(self, values: Mapping[str, object], holder: int = _ANY_OBJECT) -> Collection[object]:
        used = {name: values[name] for name in sorted(self._names & values.keys())}
        return self._constants(used, holder)

    def _constants(self, values: Mapping[Any, object], holder: int) -> list[tuple[Any, object]]:
        """Returns the items that are not state, and without secrets, since keys are renewed."""
        found = []
        for name, value in values.items():
            is_changed = (holder, name, True) in self._state and isinstance(value, _CONTAINERS)
            if not is_changed and (holder, name, False) not in self._state:
                found.append((name, _without_key(name, value)))
        return found

    def _enter(self, module: str) -> None:
        package = module.partition(".")[0]
        if package not in _FRAMEWORKS and not self._is_inside_code:
            self._own_packages.add(package)
        self._is_inside_code |= package != "slicerl"

    def _is_library(self, module: str, file: str | None) -> bool:
        if module.partition(".")[0] in self._own_packages or not file:
            return False
        return file.startswith(_LIBRARY_FOLDERS) or bool(re.search(r"/(site|dist)-packages/", file))

    def _is_library_class(self, kind: type) -> bool:
        package = kind.__module__.partition(".")[0]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file is None:
            return package in _FRAMEWORKS
        return self._is_library(package, file)

    def _is_foreign(self, kind: type) -> bool:
        package = kind.__module__.partition(".")[0]
        is_plain = package == "slicerl" or package in sys.stdlib_module_names
        return not is_plain and self._is_library_class(kind)


def _without_key(name: object, value: object) -> object:
    if isinstance(name, str) and isinstance(value, str) and len(value) >= _SHORTEST_KEY:
        return redacted({name: value}, "template_args")[name]  # This goes by the name alone.
    return value


def _attributes(value: object) -> dict[str, object]:
    """Returns an object's own attributes, without those that a `cached_property` has stored."""
    kind = type(value)
    found = dict(getattr(value, "__dict__", {})) | dict(_slots(value))
    return {
        name: attribute
        for name, attribute in found.items()
        if not isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
    }


def _slots(value: object) -> Iterator[tuple[str, object]]:
    for owner in type(value).__mro__:
        for name, member in vars(owner).items() if "__slots__" in vars(owner) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                yield name, getattr(value, name)


def _array(value: object) -> Collection[object]:
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # JAX's random keys, and torch's tensors with gradients.
        return (repr(value),)
    if array.dtype.hasobject:
        return (array.tolist(),)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
