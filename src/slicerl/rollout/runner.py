"""The side of a connection that runs users' code, and the messages that both sides exchange.

A `TaskRunner` runs coroutines such as `play` on an event loop that is never the sampler's. It lives
in a child process of the rollout worker, or in debug mode in the worker's own process. The worker's
side is in `processes.py`. Every child process imports this module, so it imports little.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from slicerl.concurrency import in_background
from slicerl.errors import RunError
from slicerl.rollout.programs import ProgramReaper, Programs
from slicerl.rollout.tracebacks import awaiting_at, format_traceback, is_library, running_at

_SETTLE_SECONDS = 0.05
"""How long the threads and tasks of a finished call may take to end by themselves."""
_CLOSE_SECONDS = 5.0
"""How long the tasks that are left on a closing loop may take to clean up."""
_MONITORING_TOOL = 4
"""An id of `sys.monitoring` that Python reserves for no debugger or profiler."""

_ask_numbers = itertools.count()
_frozen: set[threading.Thread] = set()

type Ask = Callable[..., Awaitable[Any]]
"""`await ask(method, *args)` calls a method of the object that serves a call in the worker."""


class StartMessage(NamedTuple):
    """To the runner: start the call `await target.method(ask, *args)`."""

    number: int
    method: str
    args: tuple[object, ...]
    is_shared: bool
    """Whether other calls may run in the same process meanwhile."""
    has_own_thread: bool
    """Whether it then gets a thread and an event loop of its own."""


class InvokeMessage(NamedTuple):
    """To a service: call one of its plain methods at once, on the thread that gets the message."""

    number: int
    method: str
    args: tuple[object, ...]


class AskMessage(NamedTuple):
    """To the worker: a running call needs something, such as a reply of the model."""

    number: int
    call: int
    method: str
    args: tuple[object, ...]


class CancelMessage(NamedTuple):
    """To the worker: nobody waits for the result of this `AskMessage` any more."""

    number: int


class ResultMessage(NamedTuple):
    """In either direction: the outcome of the message that had this number."""

    number: int
    value: object = None
    error: BaseException | None = None
    is_reusable: bool = True
    """False if the call left programs, threads or tasks running in its process."""


class ExitMessage(NamedTuple):
    """To the worker: the process is gone. `cause` is a phrase such as "exit status 3"."""

    cause: str


MESSAGES = (StartMessage, InvokeMessage, AskMessage, CancelMessage, ResultMessage, ExitMessage)


class Service:
    """The object in a child process that gets the worker's messages."""

    send: Callable[[Any], None]
    """Set by whoever connects the service. It may be called from any thread."""
    own_loop: asyncio.AbstractEventLoop | None = None
    """An event loop that serves one call at a time, and may then read the messages itself."""

    def receive(self, message: object) -> None:
        assert isinstance(message, InvokeMessage)
        value = getattr(self, message.method)(*message.args)
        self.send(ResultMessage(message.number, value))

    def ping(self) -> None:
        """Does nothing. Its result shows that the process is up."""

    def imported_modules(self) -> list[tuple[str, str | None]]:
        """Returns the name and the file of each module that this process has imported."""
        modules = list(sys.modules.items())
        return [(name, getattr(module, "__dict__", {}).get("__file__")) for name, module in modules]


@dataclass(eq=False)
class _RunningCall:
    runner: "TaskRunner"
    start: StartMessage
    thread: "LoopThread"
    programs: Programs
    task: asyncio.Task[None] | None = None
    is_cancelled: bool = False
    is_abandoned: bool = False
    """Whether the worker has stopped waiting for it."""
    has_ended: bool = False


_CALL: contextvars.ContextVar[_RunningCall | None] = contextvars.ContextVar("call", default=None)


class TaskRunner(Service):
    """Runs the async methods of `target` as tasks, and reports on them when the worker asks."""

    def __init__(self, target: object, thread: "LoopThread | None" = None) -> None:
        self._target = target
        self._thread = thread or LoopThread()
        self._calls: dict[int, _RunningCall] = {}
        self._asks: dict[int, asyncio.Future[ResultMessage]] = {}
        self._last_holder: object = None

    def receive(self, message: object) -> None:
        if isinstance(message, StartMessage):
            reaper = self._thread.reaper
            thread = LoopThread(reaper) if message.has_own_thread else self._thread
            call = _RunningCall(self, message, thread, Programs(reaper))
            self._calls[message.number] = call
            if not message.is_shared:
                self.own_loop = self._thread.loop
            _call_on(thread.loop, self._begin, call)
        elif not isinstance(message, ResultMessage):
            super().receive(message)
        elif waiter := self._asks.get(message.number):
            with contextlib.suppress(RuntimeError):  # The loop that asked has been closed.
                _call_on(waiter.get_loop(), _resolve, waiter, message)

    def running_call(self) -> int | None:
        """Returns the number of the call that holds the loop now, or -1 for another runner's."""
        task = asyncio.current_task(self._thread.loop)
        call = task.get_context().get(_CALL) if task else None
        was_holder, self._last_holder = task is self._last_holder, task
        if task is None or call is None or call.has_ended:
            return None
        if call.is_abandoned and was_holder:
            self._thread.leave_behind(task)
        return call.start.number if call.runner is self else -1

    def cancel(self, number: int) -> tuple[str, bool]:
        """Cancels a call. Returns the line at which it stands, and whether it blocks there."""
        call = self._calls.get(number)
        if call is None:
            return "its end", False
        call.is_cancelled = True
        if call.task is None:
            return "its start", False
        task = asyncio.current_task(call.thread.loop)
        is_blocking = task is not None and task.get_context().get(_CALL) is call
        location = running_at(call.thread.frame()) if is_blocking else awaiting_at(call.task)
        with contextlib.suppress(RuntimeError):  # It has just ended, and closed its own loop.
            call.thread.loop.call_soon_threadsafe(call.task.cancel)
        return location, is_blocking

    def abandon(self, number: int) -> None:
        """Ends what can be ended of a cancelled call whose process must live on."""
        if call := self._calls.pop(number, None):
            call.programs.kill(with_workers=True)
            call.is_abandoned = True
            call.thread.loop.call_soon_threadsafe(_close_coroutine, call.task)
            if call.start.has_own_thread:
                call.thread.close(wait=False)

    def _begin(self, call: _RunningCall) -> None:
        context = contextvars.copy_context()
        context.run(_CALL.set, call)
        # Starting at once spares a cheap episode a turn of the event loop.
        asyncio.Task(self._run(call), loop=call.thread.loop, context=context, eager_start=True)

    async def _run(self, call: _RunningCall) -> None:
        call.task = asyncio.current_task()
        number, method, args, is_shared, has_own_thread = call.start
        result = ResultMessage(number)
        if is_shared:
            call.programs.track()
        try:
            if not call.is_cancelled:
                ask = functools.partial(self._ask, number)
                result = ResultMessage(number, await getattr(self._target, method)(ask, *args))
        except Exception as error:
            result = ResultMessage(number, error=error)
        except GeneratorExit:
            return
        except BaseException as error:  # In the worker, these would end the event loop at once.
            cause = f"The environment's {method} raised {type(error).__name__}."
            result = ResultMessage(number, error=RunError(f"{cause}\n{format_traceback(error)}"))
        if not is_shared:
            result = result._replace(is_reusable=await _settles())
        elif call.programs.started or call.is_cancelled:
            kill = functools.partial(call.programs.kill, with_workers=call.is_cancelled)
            await asyncio.wrap_future(in_background("slicerl-kill", kill))
        call.has_ended = not call.is_abandoned
        if self._calls.pop(number, None) and has_own_thread:
            call.thread.close(wait=False)
        self.send(result)

    async def _ask(self, call: int, method: str, *args: object) -> object:
        # This raises in a copy of the process that `play` forked, which must not reach the worker.
        loop = asyncio.get_running_loop()
        number = next(_ask_numbers)
        waiter = self._asks[number] = loop.create_future()
        try:
            self.send(AskMessage(number, call, method, args))
            result = await waiter
        except asyncio.CancelledError:
            self.send(CancelMessage(number))
            raise
        finally:
            del self._asks[number]
        if result.error:
            raise result.error
        return result.value


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: object) -> None:
    """Calls a function on a loop's thread: at once if that is this thread, and else soon."""
    if asyncio._get_running_loop() is loop:
        function(*args)
    else:
        loop.call_soon_threadsafe(function, *args)


def _resolve(waiter: asyncio.Future[ResultMessage], message: ResultMessage) -> None:
    if not waiter.done():
        waiter.set_result(message)


def _close_coroutine(task: asyncio.Task[None] | None) -> None:
    """Ends a task that has ignored being cancelled, by raising GeneratorExit where it waits."""
    if task and not task.done() and (coroutine := task.get_coro()):
        with contextlib.suppress(Exception):
            coroutine.close()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        task.cancel()


async def _settles() -> bool:
    """Returns whether this process is, or soon becomes, free of all that its call started."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    # Two threads are ours: the main thread and the loop's.
    while threading.active_count() > 2 or len(asyncio.all_tasks()) > 1 or _has_children():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.002)
    return True


def _has_children() -> bool:
    """The process is a subreaper, so any living descendant implies a child."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class LoopThread(contextlib.AbstractContextManager["LoopThread"]):
    """An event loop for users' code, started on first use.

    All its threads are daemons, so none that is stuck can delay the exit of the process.
    `reaper` ends the programs that its calls leave, and may be that of another `LoopThread`.
    """

    def __init__(self, reaper: ProgramReaper | None = None) -> None:
        self.reaper = reaper or ProgramReaper()

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_DaemonExecutor())
        loop.set_exception_handler(self._handle_exception)
        self._thread = self._new_thread(loop)
        self._thread.start()
        return loop

    def frame(self) -> Any:
        """Returns the innermost stack frame of the thread that runs the loop."""
        return sys._current_frames()[self._thread.ident or 0]

    def leave_behind(self, task: asyncio.Task[Any]) -> None:
        """Carries on the loop on a new thread, since `task` blocks the present one for good.

        No thread can be killed, so this is how the other episodes in the process get to finish.
        asyncio has no public way to do it.
        """
        stuck, self._thread = self._thread, self._new_thread(self.loop)
        try:
            asyncio.tasks._leave_task(self.loop, task)
        except RuntimeError:  # It has just let go of the loop.
            self._thread = stuck
            return
        self.loop._thread_id = None  # type: ignore[attr-defined]
        self._thread.start()
        _freeze(stuck)

    def __exit__(self, *_: object) -> None:
        self.close(wait=True)
        self.reaper.close()

    def close(self, *, wait: bool) -> None:
        """Cancels the remaining tasks and ends the loop. A blocked loop is never waited for."""
        if "loop" not in vars(self):
            return
        has_begun = threading.Event()

        async def cancel_tasks() -> None:
            has_begun.set()
            tasks = [task for task in asyncio.all_tasks() if not _is_abandoned(task)]
            tasks.remove(asyncio.current_task())  # type: ignore[arg-type]
            if cancelled := [task for task in tasks if task.cancel()]:
                await asyncio.wait(cancelled, timeout=_CLOSE_SECONDS)
            self.loop.stop()

        self.loop.call_soon_threadsafe(lambda: asyncio.ensure_future(cancel_tasks()))
        if wait and has_begun.wait(0.5):
            self._thread.join(_CLOSE_SECONDS)

    def _new_thread(self, loop: asyncio.AbstractEventLoop) -> threading.Thread:
        def run() -> None:
            asyncio.set_event_loop(loop)
            while not loop.is_closed():
                # asyncio lets these leave the loop, and also hands them to whoever awaits the task.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
                    loop.close()

        return threading.Thread(target=run, name="slicerl-episodes", daemon=True)

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and threading.current_thread() is not self._thread:
            # A thread that was left behind has woken up. It must not run the loop any further.
            threading.Event().wait()
        loop.default_exception_handler(context)


def _freeze(thread: threading.Thread) -> None:
    """Stops a thread when it next runs users' code, since a busy loop would slow all others."""
    monitoring = sys.monitoring
    events = monitoring.events.LINE, monitoring.events.JUMP
    if not _frozen:
        monitoring.use_tool_id(_MONITORING_TOOL, "slicerl")
        for event in events:
            monitoring.register_callback(_MONITORING_TOOL, event, _wait_if_frozen)
    _frozen.add(thread)
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread.ident or 0]):
        if not is_library(frame.f_code.co_filename):  # A library might hold one of its locks.
            monitoring.set_local_events(_MONITORING_TOOL, frame.f_code, sum(events))


def _wait_if_frozen(*_: object) -> None:
    if threading.current_thread() in _frozen:
        threading.Event().wait()


def _is_abandoned(task: asyncio.Task[Any]) -> bool:
    call = task.get_context().get(_CALL)
    return call is not None and call.is_abandoned


class _DaemonExecutor(ThreadPoolExecutor):
    """Gives each job of `asyncio.to_thread` a thread of its own, which ends with the job."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = functools.partial(work, *args, **kwargs)
        return in_background("slicerl-to-thread", contextvars.copy_context().run, job)
