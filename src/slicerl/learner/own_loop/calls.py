"""Carries a `Trainer`'s calls from users' threads to its event loop, and their results back.

When the learner is lost, every call fails with the same error until the user has seen that. So no
call that was meant for the lost weights reaches those that replace them.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from slicerl.errors import AlarmError, InputError, LearnerLostError

log = logging.getLogger(__name__)


class Calls:
    """The calls that have no result yet. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[Future[Any], None] = {}
        """The oldest comes first."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self.refusal: BaseException | None = None
        """The error that new calls get."""
        self.is_refusal_seen = False
        self.rollbacks = 0
        """How often the user has seen that the learner was lost."""

    def attach(self) -> None:
        """Makes the running event loop the one on which calls begin."""
        self._loop = asyncio.get_running_loop()

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def submit[Result](self, start: Callable[[Future[Result]], object]) -> Future[Result]:
        """Has the loop call `start` with the future that it returns. Calls begin in order."""
        future: Future[Result] = _ObservedFuture(self._acknowledge)
        with self._lock:
            if self.refusal:
                future.set_exception(self.refusal)
                return future
            assert self._loop
            self._open[future] = None
            future.add_done_callback(self._open.pop)
            with contextlib.suppress(RuntimeError):  # The loop has ended, and `fail` is to come.
                self._loop.call_soon_threadsafe(start, future)
        return future

    def fail(self, error: BaseException) -> None:
        """Ends every open call with this error, and refuses new ones."""
        with self._lock:
            self.refusal, self.is_refusal_seen = error, False
            failed = list(self._open)
        for future in failed:
            settle(future.set_exception, error)

    def cancel(self) -> None:
        """Cancels the calls that the learner has not begun, and all sampling.

        The newest goes first, so that no update is made without some of the passes before it.
        """
        for future in reversed(list(self._open)):
            future.cancel()

    def _acknowledge(self, error: BaseException | None) -> None:
        with self._lock:
            if error is None or error is not self.refusal:
                return
            if isinstance(error, LearnerLostError):
                self.refusal = None
                self.rollbacks += 1
            else:
                self.is_refusal_seen = True


def begin(future: Future[Any]) -> bool:
    """Marks a call as running, so that it cannot be cancelled. False if it has ended already."""
    with contextlib.suppress(RuntimeError):
        return not future.done() and future.set_running_or_notify_cancel()
    return False


def on_loop_when_done(future: Future[Any], callback: Callable[[], object]) -> None:
    """Has the running loop call back once the future ends. Its error does not count as seen."""
    loop = asyncio.get_running_loop()

    def call_back(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(callback)

    future.add_done_callback(call_back)


def settle[Value](setter: Callable[[Value], None], value: Value) -> None:
    """Sets a future's result or error, unless it was cancelled or has failed meanwhile."""
    with contextlib.suppress(InvalidStateError):
        setter(value)


class _ObservedFuture[Result](Future[Result]):
    """A future that tells `on_seen` of its error when somebody reads that.

    If nobody does, a refusal is logged, since the loop may have gone on as if the call had worked.
    """

    def __init__(self, on_seen: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._on_seen = on_seen
        self._is_seen = False

    def __del__(self) -> None:
        if self._is_seen or not self.done() or self.cancelled():
            return
        if isinstance(error := super().exception(), InputError | AlarmError):
            log.warning("A call in the background failed, and its result was not read: %s", error)

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._is_seen = True
        self._on_seen(error)
        return error
