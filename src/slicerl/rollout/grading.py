"""Runs graders and tools where they can be killed. A hang costs one time-out and one process.

cloudpickle sends a script's function with its globals, and each unpickling makes them anew, so a
judge that is loaded on first use would be loaded for every reply. Here the top-level functions and
classes of a script, and whatever is marked `Resident`, stay in a grader process, as a module's
would. Closures and instances are sent with each call, since their state may belong to one episode.
"""

import asyncio
import contextlib
import functools
import hashlib
import inspect
import io
import os
import pickle
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle

from slicerl.envs.graders.calls import GradingTimeout, is_async, name_of
from slicerl.envs.resident import Resident
from slicerl.errors import GradingError
from slicerl.rollout.fork_server import ending_forks
from slicerl.rollout.processes import (
    LOAD_SECONDS,
    Clock,
    Connection,
    ProcessDiedError,
    ProcessPool,
    value_of,
)
from slicerl.rollout.runner import Service
from slicerl.rollout.tracebacks import describe_error

_SCRIPT_MODULES = ("__main__", "__experiment__")

_resident_pickles: dict[str, bytes] = {}
"""In a grader process: the resident objects that it has been sent, by their keys."""


@dataclass(frozen=True)
class PickledCall:
    """A function with its arguments, and the pickles of the resident objects that it refers to."""

    call: bytes
    residents: dict[str, bytes]


class _CallError(Exception):
    """A call failed. The text continues a sentence that starts with the function's name."""


class _CallTimeoutError(_CallError):
    """A call ran out of time."""


type Submit = Callable[[PickledCall], Awaitable[bytes]]
"""Has a grader process make a call, and returns the pickled result."""


class GraderClient:
    """The calling side of `policy.run`, in whichever process the episode runs."""

    def __init__(self, processes: int | None, timeout: float) -> None:
        self._has_processes = processes != 0
        self._timeout = timeout
        self._residents: dict[int, tuple[object, str, bytes]] = {}
        """Each object, its key and its pickle, by its id. Holding the object reserves the id."""

    async def run(self, submit: Submit, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)` or raises GradingError. An `async def` runs on this loop."""
        try:
            if is_async(function) or not self._has_processes:
                return await self._run_here(function, args)
            return _unpickled(await submit(self._pickled(function, args)))
        except _CallError as failure:
            kind = GradingTimeout if isinstance(failure, _CallTimeoutError) else GradingError
            raise kind(f"{name_of(function)} {failure}") from failure.__cause__

    async def _run_here(self, function: Callable[..., object], args: tuple[object, ...]) -> object:
        async def call() -> object:
            try:
                with ending_forks():
                    result = function(*args)
                    return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                raise _CallError(f"raised {describe_error(error)}") from error

        # A task of its own, so that a grader which cancels itself, or ignores being cancelled,
        # can neither end its episode nor hold it up.
        task = asyncio.create_task(call())
        try:
            await asyncio.wait([task], timeout=self._timeout)
            if not task.done():
                raise _CallTimeoutError(f"timed out after {self._timeout:g} s")
        finally:
            task.cancel()
        if task.cancelled():
            raise _CallError("raised CancelledError")
        return task.result()

    def _pickled(self, function: Callable[..., object], args: tuple[object, ...]) -> PickledCall:
        residents = {}

        def key_of(value: object) -> str:
            if id(value) not in self._residents:
                data = cloudpickle.dumps(value)
                # By content, so that all episode processes give the same object the same key.
                self._residents[id(value)] = value, hashlib.sha256(data).hexdigest(), data
            _, key, residents[key] = self._residents[id(value)]
            return key

        file = io.BytesIO()
        try:
            _CallPickler(file, key_of).dump((function, args))
        except Exception as error:
            raise _CallError(f"or its arguments cannot be pickled: {error}") from error
        return PickledCall(file.getvalue(), residents)


class GradingPool:
    """Up to `processes` grader processes, started as they are needed. Use it from one event loop.

    With `processes=0` functions are called in this process: breakpoints work, and time-outs do not.
    """

    def __init__(self, processes: int | None, timeout: float) -> None:
        self._timeout = timeout
        self._client = GraderClient(processes, timeout)
        self._places = asyncio.Semaphore(processes or max(os.cpu_count() or 1, 4))
        self._processes = ProcessPool(_GraderService(), stdout=2)  # Ours may be reserved for JSON.
        self._sent: weakref.WeakKeyDictionary[Connection, set[str]] = weakref.WeakKeyDictionary()
        """The keys of the resident objects that each process has."""

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)` or raises GradingError. An `async def` runs on this loop."""
        return await self._client.run(self.submit, function, *args)

    async def submit(self, call: PickledCall, clock: Clock | None = None) -> bytes:
        """A `Submit`. The episode's `clock` stands still until the function itself starts."""
        async with contextlib.AsyncExitStack() as stack:
            with clock.paused() if clock else contextlib.nullcontext():
                await stack.enter_async_context(self._places)
                try:
                    process = await self._processes.take()
                except ProcessDiedError as error:
                    raise _CallError(f"was not run, since no process started: {error}") from None
                stack.callback(self._processes.give_back, process)
                sent = self._sent.setdefault(process, set())
                new = {key: data for key, data in call.residents.items() if key not in sent}
                sent.update(new)
                loaded = process.invoke("load", call.call, new)
                returned = process.invoke("call")
                await _outcome(process, loaded, LOAD_SECONDS, " while loading")
            return await _outcome(process, returned, self._timeout)

    async def close(self) -> None:
        """Ends every process. Calls that are under way, and later ones, raise GradingError."""
        await self._processes.close()


async def _outcome(
    process: Connection, result: asyncio.Future[Any], seconds: float, doing: str = ""
) -> Any:
    """Returns what a method of `_GraderService` gives. A process that is late is killed."""
    try:
        value = value_of(await asyncio.wait_for(result, seconds))
    except TimeoutError:
        process.close()
        raise _CallTimeoutError(f"timed out after {seconds:g} s{doing}") from None
    except asyncio.CancelledError:
        process.close()
        raise
    except ProcessDiedError as error:
        raise _CallError(f"did not return: its process died ({error}){doing}") from None
    if isinstance(value, _CallError):
        raise value
    return value


class _GraderService(Service):
    """Makes calls on the main thread of a grader process, one at a time."""

    def __init__(self) -> None:
        self._loaded: Callable[[], object] | None = None

    def load(self, call: bytes, residents: dict[str, bytes]) -> _CallError | None:
        """Unpickles the next call. This is a step of its own, since imports may be slow."""
        _resident_pickles.update(residents)
        try:
            with ending_forks():
                function, args = pickle.loads(call)
                if hasattr(function, "load_before_call"):
                    function.load_before_call()
        except BaseException as error:
            return _CallError(f"could not be loaded in its process: {describe_error(error)}")
        self._loaded = lambda: function(*args)
        return None

    def call(self) -> bytes | _CallError | None:
        """Makes the call that was loaded, if there is one, and returns its pickled result."""
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return None
        try:
            with ending_forks():
                result = loaded()
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except BaseException as error:
            return _CallError(f"raised {describe_error(error)}")
        try:
            return cloudpickle.dumps(result)
        except Exception as error:
            return _CallError(f"returned a {type(result).__name__} that cannot be pickled: {error}")


def _unpickled(result: bytes) -> object:
    try:
        return pickle.loads(result)
    except Exception as error:
        fault = describe_error(error)
        raise _CallError(f"returned a value that cannot be unpickled: {fault}") from None


class _CallPickler(cloudpickle.Pickler):
    """Writes a key in place of each resident object."""

    def __init__(self, file: io.BytesIO, key_of: Callable[[object], str]) -> None:
        super().__init__(file)
        self._key_of = key_of

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Resident) or _is_top_level_of_script(value):
            return _resident, (self._key_of(value),)
        return super().reducer_override(value)


@functools.cache
def _resident(key: str) -> object:
    return pickle.loads(_resident_pickles[key])


def _is_top_level_of_script(value: object) -> bool:
    if not isinstance(value, FunctionType | type):
        return False
    return value.__module__ in _SCRIPT_MODULES and "<locals>" not in value.__qualname__
