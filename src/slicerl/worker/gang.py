"""How a controller talks to the hosts of its slice."""

from typing import Any, Protocol


class Gang(Protocol):
    """One engine on each host. Only the controller looks at clocks and queues, so the hosts cannot disagree."""

    async def call(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of every engine, and returns each one's result. Raises LostError if any host is gone.

        Two calls may be under way at once, as long as only one of them runs a program on the mesh.
        """
