"""How a controller talks to the hosts of its slice."""

from collections.abc import Callable
from typing import Concatenate, Protocol

BULKY: set[Callable[..., object]] = set()
LENGTHY: set[Callable[..., object]] = set()


def bulky[Method: Callable[..., object]](method: Method) -> Method:
    """Marks a call whose arguments are stored once for all hosts. Others travel in each call."""
    BULKY.add(method)
    return method


def lengthy[Method: Callable[..., object]](method: Method) -> Method:
    """Marks a call that runs no program and may take minutes. No other call waits for it."""
    LENGTHY.add(method)
    return method


class Gang[Engine](Protocol):
    """One engine on each host. Only the controller looks at clocks and queues, so the hosts agree.

    `Engine` is a protocol, because a controller must not import the engine itself, which loads JAX.
    """

    async def call[**P, Result](
        self, method: Callable[Concatenate[Engine, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        """Calls a method of every engine. Raises LostError if any host is gone.

        Calls may overlap, as long as only one of them runs a program on the mesh.
        """
