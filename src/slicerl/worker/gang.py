"""The gang: how a controller calls the engines on all the hosts of its slice."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Concatenate, Protocol

LARGE_ARGUMENTS: set[Callable[..., object]] = set()
LONG_RUNNING: set[Callable[..., object]] = set()


def large_arguments[Method: Callable[..., object]](method: Method) -> Method:
    """Marks a method whose arguments are large, and so are stored once for all hosts to read."""
    LARGE_ARGUMENTS.add(method)
    return method


def long_running[Method: Callable[..., object]](method: Method) -> Method:
    """Marks a method that may take minutes but runs no program, so other calls need not wait."""
    LONG_RUNNING.add(method)
    return method


@dataclass(frozen=True)
class PerHost:
    """An argument that differs from host to host, for a gang of several.

    `make` takes a host's rank. The gang calls it on a thread, and holds one value at a time.
    """

    make: Callable[[int], object]


class Gang[Engine](Protocol):
    """One engine on each host of a slice, all of which get the same calls.

    Only the controller looks at clocks and queues, so the hosts always agree. `Engine` is a
    protocol, because a controller must not import the engine itself, which loads JAX.
    """

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        """Calls a method of every engine. Raises LostError if any host is gone.

        Calls may overlap, as long as only one of them runs a program on the mesh.
        """


class SharedGang[Engine]:
    """A gang that several callers share. Calls run one at a time, except `overlapping` methods."""

    def __init__(self, gang: Gang[Engine], overlapping: Collection[Callable[..., object]]) -> None:
        self._gang = gang
        self._overlapping = overlapping
        self._lock = asyncio.Lock()

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        if method in self._overlapping:
            return await self._gang.call(method, *args, **kwargs)
        async with self._lock:
            return await self._gang.call(method, *args, **kwargs)
