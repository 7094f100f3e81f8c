"""Tells a process that is slow from one that waits for a program which will never end."""

import threading
import time
from types import ModuleType

_COMPILING = "/jax/core/compile/"
"""The start of the events for tracing, lowering and compiling, which includes the cache."""


class Effort:
    """A clock that runs while this process compiles, or computes on the CPU's devices.

    With an accelerator the CPU's time says nothing, since a driver may spin while it waits.
    """

    def __init__(self, jax: ModuleType) -> None:
        self._is_on_cpu = jax.default_backend() == "cpu"
        self._lock = threading.Lock()
        self._under_way = 0
        self._compiled = 0.0
        self._read_at = time.monotonic()
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)

    def seconds(self) -> float:
        self._advance(0)
        return self._compiled + (time.process_time() if self._is_on_cpu else 0.0)

    def _on_start(self, event: str, _value: float, **_: object) -> None:
        if event.startswith(_COMPILING):
            self._advance(1)

    def _on_end(self, event: str, _seconds: float, **_: object) -> None:
        if event.startswith(_COMPILING):
            self._advance(-1)

    def _advance(self, change: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._under_way:
                self._compiled += now - self._read_at
            self._read_at = now
            self._under_way += change
