"""Finds the state through which an environment's episodes depend on each other.

Episodes in separate processes would each have a copy of it. They would draw the same "random"
numbers, or leave notes that `score_group` never sees, so such an environment gets one process.
"""

import asyncio
import collections
import hashlib
import io
import pickle
import random
import threading
import warnings
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from slicerl.preflight.pickling import variables

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_SYNCHRONIZERS = (
    *(asyncio.Semaphore, asyncio.Barrier, asyncio.Lock, asyncio.Event, asyncio.Condition),
    *(asyncio.Queue, threading.Semaphore, threading.Barrier),
)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
"""These are seeded anew in each process."""


class SharedState:
    """Remembers the variables that an environment reaches, to compare them after an episode."""

    def __init__(self, env: object) -> None:
        self._env = env
        self._before = {
            key: _digest(value) for key, value in self._variables().items() if value is not None
        }

    def evidence(self) -> str | None:
        """Returns a phrase that names something which episodes share, if there is any."""
        scores_groups = bool(getattr(self._env, "score_group", None))
        changed = None
        for key, value in self._variables().items():
            where, _ = key
            if isinstance(value, _GENERATORS + _SYNCHRONIZERS) and not _has_no_state(value):
                return f"it keeps a {type(value).__name__} in {where}"
            if key in self._before:
                is_changed = _digest(value) != self._before[key]
            else:  # A client or a cache that is made on first use may well have copies.
                is_note = scores_groups and value is not None and _digest(value) is not None
                is_changed = is_note or type(value) in (int, float)
            if is_changed:
                changed = changed or f"an episode changes {where}"
        return changed

    def _variables(self) -> dict[tuple[str, int], object]:
        """Returns each variable by its name, and by a number that tells equal names apart."""
        counts: collections.Counter[str] = collections.Counter()
        found = {}
        for where, value in variables(self._env):
            counts[where] += 1
            found[where, counts[where]] = value
        return found


def _has_no_state(value: object) -> bool:
    is_global = any(value is generator for generator in _GLOBAL_GENERATORS)
    return is_global or isinstance(value, random.SystemRandom)


def _digest(value: object) -> bytes | None:
    """Returns a hash of a value's content, or None if it cannot be pickled, as a client cannot."""
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            _ContentPickler(file).dump(value)
    except Exception:
        return None
    return hashlib.sha256(file.getbuffer()).digest()


class _ContentPickler(pickle.Pickler):
    """Writes code as its identity. The variables that the code uses are compared one by one."""

    def reducer_override(self, value: object) -> Any:
        is_code = isinstance(value, type | FunctionType | ModuleType) and value is not int
        return (int, (id(value),)) if is_code or _has_no_state(value) else NotImplemented
