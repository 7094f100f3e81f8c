"""Tells whether this host's devices are getting through the programs that a long call has queued.

It lets a call that is slow be told from one that hangs, with no earlier call to compare with.
"""

import weakref
from collections import deque
from typing import Protocol


class _Pending(Protocol):
    def is_ready(self) -> bool: ...


_queued: deque[weakref.ref[_Pending]] = deque(maxlen=4096)


def note_queued(result: _Pending) -> None:
    """Notes an array that a queued program will give. It must never be donated."""
    _queued.append(weakref.ref(result))


def has_moved() -> bool:
    """Returns whether a noted program has ended since this was last asked. It waits for none."""
    moved = False
    while _queued and ((result := _queued[0]()) is None or result.is_ready()):
        _queued.popleft()
        moved = True
    return moved
