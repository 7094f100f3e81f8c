"""Runs graders and tools where they can be killed. A hang costs one time-out and one process."""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from slicerl.envs.graders.calls import GradingTimeout, is_async, name_of
from slicerl.errors import GradingError
from slicerl.rollout import grader_process
from slicerl.rollout.grader_process import HEADER, Failure, describe, ending_forks, frame
from slicerl.rollout.shipping import Packer
from slicerl.rollout.timekeeper import off_the_clock

LOAD_SECONDS = 120.0
"""For a process to start and import what a grader needs."""

_MAIN = f"import {grader_process.__name__} as child; child.main()"


class _Failed(Exception):
    """A call failed. The text continues a sentence that starts with the function's name."""


class _TimedOut(_Failed):
    pass


@dataclass(frozen=True, eq=False)
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    lifeline: socket.socket
    residents: set[int] = field(default_factory=set)
    """The keys of the resident objects that it has been sent."""


async def _start() -> _Child:
    # Sockets of their own, so that nothing a grader prints or reads can touch the messages.
    channel, far_channel = socket.socketpair()
    lifeline, far_lifeline = socket.socketpair()
    with far_channel, far_lifeline, contextlib.ExitStack() as undo:
        undo.callback(lifeline.close)
        reader, writer = await asyncio.open_connection(sock=channel)
        undo.callback(writer.close)
        descriptors = (far_channel.fileno(), far_lifeline.fileno())
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-u", "-c", _MAIN, *map(str, descriptors)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=2,  # Standard output may be reserved for JSON.
            pass_fds=descriptors,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
        )
        undo.pop_all()
    return _Child(process, reader, writer, lifeline)


async def _receive(child: _Child, seconds: float, doing: str = "") -> object:
    try:
        async with asyncio.timeout(seconds):
            (size,) = HEADER.unpack(await child.reader.readexactly(HEADER.size))
            body = await child.reader.readexactly(size)
    except TimeoutError:
        raise _TimedOut(f"timed out after {seconds:g} s{doing}") from None
    except (asyncio.IncompleteReadError, ConnectionError):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.process.wait(), 1)
        status = child.process.returncode
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        raise _Failed(f"did not return: its process died ({how}){doing}") from None
    try:
        return pickle.loads(body)
    except Exception as error:
        return Failure(f"returned a value that cannot be unpickled: {describe(error)}")


async def _call_here(function: Callable[..., object], args: tuple[object, ...]) -> object:
    try:
        with ending_forks():
            result = function(*args)
            return await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:
        raise _Failed(f"raised {describe(error)}") from error


class GradingPool:
    """Up to `processes` children, started as they are needed. Use it from one event loop.

    With `processes=0` functions are called in this process: breakpoints work, and time-outs do not.
    """

    def __init__(self, processes: int | None, timeout: float) -> None:
        self.processes = max(os.cpu_count() or 1, 4) if processes is None else processes
        self.timeout = timeout
        self._places = asyncio.Semaphore(self.processes)
        self._idle: list[_Child] = []
        self._children: set[_Child] = set()
        self._exits: set[asyncio.Task[int]] = set()
        self._packer = Packer()
        self._closed = False

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)` or raises GradingError.

        An `async def` function runs in this event loop.
        """
        try:
            if self.processes == 0 or is_async(function):
                return await self._run_here(function, args)
            return await self._run_in_child(function, args)
        except _Failed as failure:
            kind = GradingTimeout if isinstance(failure, _TimedOut) else GradingError
            raise kind(f"{name_of(function)} {failure}") from failure.__cause__

    async def close(self) -> None:
        """Ends every process. Calls that are under way, and later ones, raise GradingError."""
        self._closed = True
        self._idle.clear()
        for child in list(self._children):
            self._kill(child)
        await asyncio.gather(*self._exits)

    async def _run_here(self, function: Callable[..., object], args: tuple[object, ...]) -> object:
        # A task of its own, so that a grader which cancels itself, or ignores being cancelled,
        # can neither end its episode nor hold it up.
        call = asyncio.create_task(_call_here(function, args))
        try:
            await asyncio.wait([call], timeout=self.timeout)
            if not call.done():
                raise _TimedOut(f"timed out after {self.timeout:g} s")
        finally:
            call.cancel()
        if call.cancelled():
            raise _Failed("raised CancelledError")
        return call.result()

    async def _run_in_child(
        self, function: Callable[..., object], args: tuple[object, ...]
    ) -> object:
        try:
            parcel = self._packer.pack(function, args)
        except Exception as error:
            raise _Failed(f"or its arguments cannot be pickled: {error}") from error
        async with self._place():
            with off_the_clock():
                child = await self._take()
            try:
                child.writer.write(frame(parcel.without(child.residents)))
                child.residents.update(parcel.residents)
                with off_the_clock():
                    outcome = await _receive(child, LOAD_SECONDS, " while loading")
                if not isinstance(outcome, Failure):
                    outcome = await _receive(child, self.timeout)
            except BaseException:
                self._kill(child)
                raise
            self._idle.append(child)
        if isinstance(outcome, Failure):
            raise _Failed(outcome.text)
        return outcome

    @contextlib.asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        with off_the_clock():
            await self._places.acquire()
        try:
            yield
        finally:
            self._places.release()

    async def _take(self) -> _Child:
        while not self._closed:
            child = self._idle.pop() if self._idle else await self._add_child()
            if not (self._closed or child.reader.at_eof()):
                return child
            self._kill(child)
        raise _Failed("was not run, since the pool is closed")

    async def _add_child(self) -> _Child:
        try:
            child = await _start()
        except OSError as error:
            raise _Failed(f"was not run, since no process could be started: {error}") from error
        self._children.add(child)
        return child

    def _kill(self, child: _Child) -> None:
        """Does not wait, so that it also works in a task that is being cancelled."""
        if child not in self._children:
            return
        self._children.remove(child)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)
        child.writer.transport.abort()
        child.lifeline.close()
        exit_task = asyncio.create_task(child.process.wait())
        self._exits.add(exit_task)
        exit_task.add_done_callback(self._exits.discard)
