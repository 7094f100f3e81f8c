"""The worker's connections to the processes and threads that run users' code.

Nothing in here blocks the worker's event loop on users' code. A call that runs out of time is
cancelled, and a process that ran only that call is then killed.
"""

import abc
import asyncio
import contextlib
import contextvars
import itertools
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Self

import cloudpickle

from slicerl.errors import GradingError, LimitError, LostError
from slicerl.rollout import fork_server
from slicerl.rollout.fork_server import HEADER, MessageDecoder, encode
from slicerl.rollout.programs import child_environment
from slicerl.rollout.runner import (
    AskMessage,
    CancelMessage,
    ExitMessage,
    InvokeMessage,
    LoopThread,
    ResultMessage,
    Service,
    StartMessage,
    TaskRunner,
)
from slicerl.rollout.tracebacks import is_library

LOAD_SECONDS = 120.0
"""How long a process may take to start, and to import what it needs."""
_ANSWER_SECONDS = 3.0
"""A runner that is silent for this long is held up by native code, and its process is killed."""
_CLEAN_UP_SECONDS = 1.0
"""How long the `finally` blocks of a cancelled call may take."""
_FIRST_CALL_SECONDS = 3.0
"""How long later processes wait to inherit the imports of the first."""
_LONGEST_TICK_SECONDS = 0.25
_MOST_STARTING = 16
# The first process exits at once. Ray kills the direct children of a worker that it ends, which
# would leave the server no time to kill what they started.
_SERVER = f"import os; os.fork() and os._exit(0); import {fork_server.__name__} as s; s.main()"


class ProcessDiedError(Exception):
    """A child process is gone. The text is a phrase such as "exit status 3"."""


class UnfinishedError(GradingError):
    """A call of users' code ran out of time, or its process died."""


class Clock:
    """Counts the time that users' code takes in one call, against `env.episode_timeout`."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.tick = min(_LONGEST_TICK_SECONDS, limit / 10)
        self.has_paused = False
        self._seconds = 0.0
        self._pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Marks a wait for slicerl's own work, such as sampling, which is not charged."""
        self.has_paused = True
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    async def runs_out_before(
        self, result: asyncio.Future[Any], connection: "Connection | None" = None
    ) -> bool:
        """Waits for `result`, and returns True if the time runs out first.

        It counts ticks, so a worker that was itself suspended charges nobody for that. Nor is a
        call charged while another one holds the event loop that they share.
        """
        while self._seconds <= self.limit:
            if (await asyncio.wait([result], timeout=self.tick))[0]:
                return False
            is_held_up = connection and connection.loop_holder not in (None, self)
            if not (self.is_paused or is_held_up):
                self._seconds += self.tick
        return True

    def timeout_error(self, method: str, location: str, is_blocking: bool) -> UnfinishedError:
        doing = "blocked the event loop," if is_blocking else "waited"
        return UnfinishedError(
            f"{method} ran out of env.episode_timeout ({self.limit:g} s) "
            f"while it {doing} at {location}"
        )


class Connection(abc.ABC):
    """The worker's end of the messages to and from one `Service`. Use it from one event loop."""

    def __init__(self) -> None:
        self.is_open = True
        self.loop_holder: object = None
        """If calls share the runner's loop: the clock of the call that held it when last seen."""
        self.has_blocking_client = False
        """Whether a call was seen to hold that loop while it waited for the sampler."""
        self._numbers = itertools.count()
        self._results: dict[int, asyncio.Future[ResultMessage | ExitMessage]] = {}
        self._calls: dict[int, tuple[object, Clock]] = {}
        self._asks: dict[int, asyncio.Task[None]] = {}
        self._exit = ExitMessage("it was killed")
        self._watcher: asyncio.Task[None] | None = None

    def invoke(self, method: str, *args: object) -> asyncio.Future[ResultMessage | ExitMessage]:
        """Calls a plain method of the service. Pass the result to `value_of`."""
        return self._request(InvokeMessage(next(self._numbers), method, args))

    async def call(
        self,
        method: str,
        args: tuple[object, ...],
        server: object,
        clock: Clock,
        is_shared: bool,
        has_own_thread: bool = False,
    ) -> Any:
        """Runs an async method of the runner's target, whose asks are methods of `server`.

        Raises UnfinishedError if it runs out of time, or if its process dies. Unless the connection
        `is_shared`, it is closed if anything of the call is left.
        """
        number = next(self._numbers)
        self._calls[number] = server, clock
        if is_shared and self._watcher is None:
            self._watcher = asyncio.create_task(self._watch_loop(clock.tick))
        result = self._request(StartMessage(number, method, args, is_shared, has_own_thread))
        try:
            is_late = await clock.runs_out_before(result, None if has_own_thread else self)
        except asyncio.CancelledError:
            await self._stop(number, result, is_shared)
            raise
        else:
            if is_late:
                raise clock.timeout_error(method, *await self._stop(number, result, is_shared))
        finally:
            del self._calls[number]
        message = result.result()
        if isinstance(message, ExitMessage):
            raise UnfinishedError(f"{method} did not return: its process died ({message.cause})")
        if not message.is_reusable:
            self.close()
        return value_of(message)

    def close(self) -> None:
        """Ends the connection, and its process if it has one. It does not wait."""
        self.is_open = False
        for task in [*self._asks.values(), *filter(None, [self._watcher])]:
            task.cancel()
        for number in list(self._results):
            self._resolve(number, self._exit)

    @abc.abstractmethod
    def _send(self, message: tuple[object, ...]) -> None:
        """Passes a message to the service, without waiting for it."""

    def _receive(self, message: object) -> None:
        match message:
            case ResultMessage(number):
                self._resolve(number, message)
            case AskMessage(number):
                task = self._asks[number] = asyncio.create_task(self._answer(message))
                task.add_done_callback(lambda _: self._asks.pop(number))
            case CancelMessage(number) if number in self._asks:
                self._asks[number].cancel()
            case ExitMessage():
                self._exit = message
                self.close()

    def _request(
        self, message: StartMessage | InvokeMessage
    ) -> asyncio.Future[ResultMessage | ExitMessage]:
        result = self._results[message.number] = asyncio.get_running_loop().create_future()
        if self.is_open:
            self._send(message)
        else:
            self._resolve(message.number, self._exit)
        return result

    def _resolve(self, number: int, message: ResultMessage | ExitMessage) -> None:
        result = self._results.pop(number, None)
        if result and not result.done():
            result.set_result(message)

    async def _answer(self, ask: AskMessage) -> None:
        try:
            if ask.call not in self._calls:
                raise LimitError("The episode is over.")
            server, _ = self._calls[ask.call]
            result = ResultMessage(ask.number, await getattr(server, ask.method)(*ask.args))
        except Exception as error:
            result = ResultMessage(ask.number, error=error)
        self._send(result)

    async def _stop(
        self, number: int, result: asyncio.Future[Any], is_shared: bool
    ) -> tuple[str, bool]:
        """Ends a call. Returns the line at which it stood, and whether it blocked there."""
        location, is_blocking = "an unknown line", True
        try:
            cancelled = await asyncio.wait_for(self.invoke("cancel", number), _ANSWER_SECONDS)
            location, is_blocking = value_of(cancelled)
            if not is_blocking:
                await asyncio.wait([result], timeout=_CLEAN_UP_SECONDS)
        except (TimeoutError, ProcessDiedError):
            self.close()
        finally:
            if is_shared:
                self.invoke("abandon", number)
                self._results.pop(number, None)
            else:
                self.close()
        return location, is_blocking

    async def _watch_loop(self, tick: float) -> None:
        """Keeps `loop_holder` and `has_blocking_client` up to date."""
        with contextlib.suppress(ProcessDiedError):
            while True:
                await asyncio.sleep(tick)
                running = self.invoke("running_call")
                if not (await asyncio.wait([running], timeout=_ANSWER_SECONDS))[0]:
                    self.loop_holder = None  # Native code holds the process, so all are charged.
                number = value_of(await running)
                holder = self._calls[number][1] if number in self._calls else number
                if isinstance(holder, Clock) and holder is self.loop_holder and holder.is_paused:
                    self.has_blocking_client = True
                self.loop_holder = holder


def value_of(message: ResultMessage | ExitMessage) -> Any:
    """Returns the value that a result carries, or raises its error."""
    if isinstance(message, ExitMessage):
        raise ProcessDiedError(message.cause)
    if message.error:
        raise message.error
    return message.value


class ThreadConnection(Connection):
    """Connects to a runner in this process. Nothing is pickled, so exceptions stay whole."""

    def __init__(self, target: object, thread: LoopThread) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._runner = TaskRunner(target, thread)
        self._runner.send = self._receive_from_thread

    def _send(self, message: tuple[object, ...]) -> None:
        self._runner.receive(message)

    def _receive_from_thread(self, message: object) -> None:
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop closed.
            self._loop.call_soon_threadsafe(self._receive, message, context=self._context)


class ProcessConnection(Connection, asyncio.Protocol):
    """Connects to a child process. Closing it kills the process and all that it started."""

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._decoder = MessageDecoder()

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def close(self) -> None:
        super().close()
        self._transport.abort()

    def _send(self, message: tuple[object, ...]) -> None:
        if self.is_open:
            self._transport.write(encode(message))


class ProcessPool:
    """Child processes that each hold a copy of `service`. They are forked on demand, and reused.

    `stdout` is the descriptor that they print to.
    """

    def __init__(self, service: Service, stdout: int = 1) -> None:
        self._service = cloudpickle.dumps(service)
        self._stdout = stdout
        self._control: socket.socket | None = None
        self._launching = asyncio.Lock()
        self._starting = asyncio.Semaphore(_MOST_STARTING)
        self._idle: list[ProcessConnection] = []
        self._all: set[ProcessConnection] = set()
        self._first_imports: asyncio.Task[None] | None = None
        self._to_import: list[str] = []
        self._is_closed = False

    async def __aenter__(self) -> Self:
        """Starts the fork server now, so that it loads while the worker waits for weights."""
        await self._server()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def take(self) -> ProcessConnection:
        """Returns an idle process, or else a new one. Raises ProcessDiedError if none starts."""
        if connection := self._take_idle():
            return connection
        async with self._starting:
            return self._take_idle() or await self._fork()

    def give_back(self, connection: ProcessConnection) -> None:
        if connection.is_open:
            self._idle.append(connection)
        else:
            self._all.discard(connection)

    async def call(
        self, method: str, args: tuple[object, ...], server: object, clock: Clock
    ) -> Any:
        """Like `Connection.call`, in a process that runs nothing else meanwhile."""
        taken: asyncio.Future[ProcessConnection] = asyncio.Future()
        if self._first_imports is None:
            self._first_imports = asyncio.create_task(self._learn_imports(taken, clock))
        elif not self._first_imports.done():
            await asyncio.wait([self._first_imports])
        try:
            connection = await self.take_for_episodes()
            taken.set_result(connection)
        finally:
            taken.cancel()
        try:
            return await connection.call(method, args, server, clock, is_shared=False)
        finally:
            self.give_back(connection)

    async def take_for_episodes(self) -> ProcessConnection:
        """Like `take`, but if no process starts it raises LostError, which replaces the worker."""
        try:
            return await self.take()
        except ProcessDiedError as error:
            raise LostError(
                f"no process could be started for an episode ({error}). If the host is short of "
                "memory or processes, set env.max_open_episodes"
            ) from None

    async def close(self) -> None:
        """Kills every process, and waits briefly until all that they started is gone too."""
        self._is_closed = True
        if self._first_imports:
            self._first_imports.cancel()
        for connection in self._all:
            connection.close()
        control, self._control = self._control, None
        if control is None:
            return
        with control, contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_WR)
            control.setblocking(False)
            await asyncio.wait_for(
                asyncio.get_running_loop().sock_recv(control, 1), _ANSWER_SECONDS
            )

    def _take_idle(self) -> ProcessConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open:
                return connection
            self._all.discard(connection)
        return None

    async def _learn_imports(self, first: asyncio.Future[ProcessConnection], clock: Clock) -> None:
        """Has the server import the libraries that the first call imported on its way to a reply.

        Clients such as `openai` import much of themselves on first use. Hundreds of processes would
        otherwise each spend that time and memory.
        """
        connection = await first
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CALL_SECONDS):
                while not clock.has_paused and connection.is_open and connection not in self._idle:
                    await asyncio.sleep(0.005)
        with contextlib.suppress(TimeoutError, ProcessDiedError):
            modules = await asyncio.wait_for(connection.invoke("imported_modules"), _ANSWER_SECONDS)
            self._to_import = [name for name, file in value_of(modules) if is_library(file or "")]

    async def _fork(self) -> ProcessConnection:
        try:
            near = await self._ask_for_child()
        except OSError as error:
            raise ProcessDiedError(str(error)) from error
        _, connection = await asyncio.get_running_loop().create_connection(
            ProcessConnection, sock=near
        )
        self._all.add(connection)
        try:
            if self._is_closed:
                raise ProcessDiedError("the pool is closed")
            value_of(await asyncio.wait_for(connection.invoke("ping"), LOAD_SECONDS))
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise ProcessDiedError(f"it did not load within {LOAD_SECONDS:g} s") from None
            raise
        return connection

    async def _ask_for_child(self) -> socket.socket:
        """Returns our end of the new child's socket."""
        control = await self._server()
        body = pickle.dumps(self._to_import)
        request = HEADER.pack(len(body)) + body
        self._to_import = []
        near, far = socket.socketpair()
        with far:
            try:
                socket.send_fds(control, [request], [far.fileno()])
            except ConnectionError:  # Something has killed the server. The next call starts one.
                near.close()
                control.close()
                self._control = None
                raise
        return near

    async def _server(self) -> socket.socket:
        """Returns the socket to the fork server, which is started if it is not running."""
        async with self._launching:
            if self._is_closed:
                raise ProcessDiedError("the pool is closed")
            if self._control is not None:
                return self._control
            control, far = socket.socketpair()
            self._control = control
            with far, tempfile.TemporaryFile() as service:
                service.write(self._service)
                service.seek(0, os.SEEK_SET)
                launcher = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-u", "-c", _SERVER, str(far.fileno())),
                    stdin=service,
                    stdout=self._stdout,
                    pass_fds=[far.fileno()],
                    start_new_session=True,
                    env=child_environment(),
                )
            await launcher.wait()
            return control
