"""Pickles calls for grader processes, so that each process gets a script's code only once.

cloudpickle sends a script's function with its globals, and each unpickling makes them anew, so a
judge that is loaded on first use would be loaded for every reply. Here the top-level functions and
classes of a script, and whatever is marked `Resident`, stay in the process, as a module's would.
Closures and instances are sent with each call, since their state may belong to one episode.
"""

import functools
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType

import cloudpickle

from slicerl.envs.resident import Resident

_SCRIPT_MODULES = ("__main__", "__experiment__")

_received: dict[int, bytes] = {}


@dataclass(frozen=True)
class Parcel:
    """A pickled call, and by their keys the pickles of the resident objects that it refers to."""

    call: bytes
    residents: dict[int, bytes]

    def without(self, keys: set[int]) -> "Parcel":
        unknown = self.residents.keys() - keys
        return Parcel(self.call, {key: self.residents[key] for key in unknown})

    def open(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """The function and its arguments. Called in the grader process."""
        _received.update(self.residents)
        return pickle.loads(self.call)


@functools.cache
def _resident(key: int) -> object:
    return pickle.loads(_received[key])


class Packer:
    """Makes the parcels of one pool. It pickles each resident object once."""

    def __init__(self) -> None:
        self._pickles: dict[int, bytes] = {}
        self._alive: list[object] = []  # A key is an id(), which must not pass to another object.

    def pack(self, function: Callable[..., object], args: tuple[object, ...]) -> Parcel:
        file = io.BytesIO()
        pickler = _CallPickler(file)
        pickler.dump((function, args))
        for key, resident in pickler.residents.items():
            if key not in self._pickles:
                self._pickles[key] = cloudpickle.dumps(resident)
                self._alive.append(resident)
        return Parcel(file.getvalue(), {key: self._pickles[key] for key in pickler.residents})


class _CallPickler(cloudpickle.Pickler):
    """Writes a key in place of each resident object."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.residents: dict[int, object] = {}

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, Resident) and not _is_top_level_of_script(value):
            return super().reducer_override(value)
        self.residents[id(value)] = value
        return _resident, (id(value),)


def _is_top_level_of_script(value: object) -> bool:
    if not isinstance(value, FunctionType | type):
        return False
    return value.__module__ in _SCRIPT_MODULES and "<locals>" not in value.__qualname__
