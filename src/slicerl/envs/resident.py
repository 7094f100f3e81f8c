"""How a user's functions travel to other processes: a grader only once, and a cached one whole."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle


class Resident(functools.partial[object]):
    """A function that is sent to each grader process once, and keeps its state there."""

    def load_before_call(self) -> None:
        if hasattr(self.func, "load_before_call"):
            self.func.load_before_call()


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached(cached: Any) -> object:
    """Pickles a cached function by value, with an empty cache, unless it can be imported."""
    is_in_module = cached.__module__ != "__main__" and cached.__module__ in sys.modules
    if is_in_module and "<" not in cached.__qualname__:
        return cached.__reduce__()
    return _cached, (cached.__wrapped__, cached.cache_parameters())


# `functools.cache` pickles by name, which no other process finds in a script.
cloudpickle.Pickler.dispatch_table[type(functools.cache(len))] = _reduce_cached
