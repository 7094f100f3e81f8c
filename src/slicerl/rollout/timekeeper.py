"""Limits the time that users' code takes in each episode, also when it blocks the event loop.

A thread charges each episode's clock a few times a second. While the loop is blocked, only the
episode that blocks it is charged.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from types import FrameType

from slicerl.errors import GradingError
from slicerl.rollout.whereabouts import awaiting_at, running_at

_LONGEST_TICK = 0.25
_CLEAN_UP_SECONDS = 1.0
BLOCKED_SECONDS = 10.0
"""After this long, a blocked loop is named, and code that ignores an interruption is stuck."""

log = logging.getLogger(__name__)


class _Interrupted(BaseException):
    """Raised inside code that blocks the loop when its time is up."""


@dataclass(eq=False)
class _Clock:
    manager: "Timekeeper | None" = None
    """In debug mode, the keepers of several workers watch one loop."""
    seconds: float = 0.0
    waits: int = 0
    expired: asyncio.Event = field(default_factory=asyncio.Event)
    blocked_at: str | None = None
    """Where the episode blocked the loop when its time ran out."""


_CLOCK: contextvars.ContextVar[_Clock | None] = contextvars.ContextVar("clock", default=None)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Marks a wait for slicerl's own work, which is not charged to the episode that waits."""
    clock = _CLOCK.get() or _Clock()
    clock.waits += 1
    try:
        yield
    finally:
        clock.waits -= 1


def task_of_episode(
    loop: asyncio.AbstractEventLoop, context: contextvars.Context
) -> asyncio.Task[object] | None:
    """The task that `loop` runs now, if it belongs to the same episode as `context`."""
    task = asyncio.current_task(loop)
    return task if task and task.get_context().get(_CLOCK) is context.get(_CLOCK) else None


class Timekeeper:
    """`on_stuck` is called from another thread, if blocking code cannot be interrupted."""

    def __init__(self, limit: float, on_stuck: Callable[[], None] = lambda: None) -> None:
        self._limit = limit
        self._on_stuck = on_stuck
        self._tick = min(_LONGEST_TICK, limit / 10)
        self._clocks: set[_Clock] = set()
        self._answered = threading.Event()
        self._said: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it on the event loop that the episodes will run on."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()
        closed = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[closed], daemon=True)
        with contextlib.ExitStack() as undo:
            if self._thread is threading.main_thread():
                before = signal.signal(signal.SIGURG, _interrupt_if_expired)
                undo.callback(signal.signal, signal.SIGURG, before)
            watcher.start()
            undo.callback(watcher.join)
            undo.callback(closed.set)
            yield

    async def run[Result](self, play: Coroutine[object, object, Result]) -> Result:
        """Raises GradingError if `play` runs out of time."""
        clock = _Clock(self)
        context = contextvars.copy_context()
        context.run(_CLOCK.set, clock)
        task = asyncio.create_task(play, context=context)
        expiry = asyncio.create_task(clock.expired.wait())
        self._clocks.add(clock)
        try:
            await asyncio.wait([task, expiry], return_when=asyncio.FIRST_COMPLETED)
            late = f"play ran out of env.episode_timeout ({self._limit:g} s)"
            if clock.blocked_at:
                raise GradingError(f"{late} while it blocked the event loop, at {clock.blocked_at}")
            if not task.done():
                raise GradingError(f"{late} while it waited at {awaiting_at(task)}")
            return task.result()
        finally:
            self._clocks.discard(clock)
            expiry.cancel()
            _end(task)

    def _watch(self, closed: threading.Event) -> None:
        last = time.monotonic()
        blocker = None
        blocked_for = 0.0
        self._answered.set()
        while not closed.wait(self._tick):
            # A process that was suspended has not used that time.
            elapsed = min(time.monotonic() - last, BLOCKED_SECONDS)
            last = time.monotonic()
            if self._answered.is_set():
                self._answered.clear()
                self._loop.call_soon_threadsafe(self._answered.set)
                self._charge_all(elapsed)
                blocker = None
            elif clock := self._running_clock():
                blocked_for = elapsed + (blocked_for if clock is blocker else 0)
                blocker = clock
                clock.seconds += elapsed
                self._deal_with(clock, blocked_for)

    def _charge_all(self, seconds: float) -> None:
        for clock in list(self._clocks):
            if not clock.waits:
                clock.seconds += seconds
                if clock.seconds > self._limit:
                    self._loop.call_soon_threadsafe(clock.expired.set)

    def _running_clock(self) -> _Clock | None:
        task = asyncio.current_task(self._loop)
        clock = task.get_context().get(_CLOCK) if task else None
        return clock if clock and clock.manager is self else None

    def _deal_with(self, blocker: _Clock, blocked_for: float) -> None:
        is_late = blocker.seconds > self._limit
        if not is_late and blocked_for < BLOCKED_SECONDS:
            return
        place = running_at(sys._current_frames()[self._thread.ident or 0])
        self._say_once(
            f"play blocks the event loop, and with it every other episode, at {place}. "
            "Put slow work in `await policy.run(function, *args)`."
        )
        if not is_late:
            return
        blocker.blocked_at = blocker.blocked_at or place
        if min(blocked_for, blocker.seconds - self._limit) > BLOCKED_SECONDS:
            self._say_once(f"play is past env.episode_timeout, and cannot be stopped at {place}.")
            self._on_stuck()
        if self._running_clock() is blocker:
            _interrupt(self._thread)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def _interrupt(thread: threading.Thread) -> None:
    """Only a signal also ends a system call, and only the main thread handles signals."""
    assert thread.ident is not None
    if thread is threading.main_thread():
        signal.pthread_kill(thread.ident, signal.SIGURG)
    else:
        raised = ctypes.py_object(_Interrupted)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), raised)


def _interrupt_if_expired(_number: int, _frame: FrameType | None) -> None:
    clock = _CLOCK.get()
    if clock and clock.blocked_at:
        raise _Interrupted


def _end(task: asyncio.Task[object]) -> None:
    """Cancels a task. One that ignores that is closed, or the loop could never end."""

    def close() -> None:
        if not task.done() and (coroutine := task.get_coro()):
            with contextlib.suppress(Exception):
                coroutine.close()
            task.cancel()

    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    if task.cancel():
        task.get_loop().call_later(_CLEAN_UP_SECONDS, close)
