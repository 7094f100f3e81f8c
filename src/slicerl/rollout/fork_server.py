"""The process that forks a worker's child processes, and ends them with all that they started.

The server loads a `Service` once, so that a child costs a fork and no imports. The worker asks for
a child by sending one end of a socket pair, and has the child killed by closing the other end.

Threads do not survive a fork, and JAX hangs without its own. If loading starts any, the server
therefore starts afresh, and leaves the loading to each child.

The server and each child are subreapers. A program whose parent dies therefore stays a descendant
of the child that started it, even in a session of its own, and passes to the server when that
child dies. The server kills every child of its own that it did not fork. It runs no code of users'
after loading, and is no child of the worker, so it outlives a killed worker long enough to do so.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import cloudpickle
import psutil

from slicerl.errors import GradingError, InputError, LimitError, RunError
from slicerl.monitor.output import ignoring_output_errors
from slicerl.rollout.runner import MESSAGES, ExitMessage, ResultMessage, Service
from slicerl.rollout.tracebacks import describe_error, format_traceback

HEADER = struct.Struct("!Q")
"""Comes before each pickled message, and holds its length."""

_LOAD_IN_CHILDREN = "--load-in-children"
_POLL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class RemoteError(RunError):
    """Users' code raised an exception in a child process. The text is its traceback."""


def encode(message: tuple[object, ...]) -> bytes:
    """Returns a message with its header. Its class goes as a number, which pickles faster."""
    fields = MESSAGES.index(type(message)), *message
    try:
        body = pickle.dumps(fields)
    except (pickle.PicklingError, AttributeError, TypeError):
        body = cloudpickle.dumps(fields)  # It is slower, but takes the types of a user's script.
    return HEADER.pack(len(body)) + body


class MessageDecoder:
    """Turns the bytes from a socket back into messages."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[object]:
        """Yields each message that `data` completes."""
        self._unread += data
        while len(self._unread) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                return
            kind, *fields = pickle.loads(self._unread[HEADER.size : end])
            del self._unread[:end]
            yield MESSAGES[kind](*fields)


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """Ends any copy of this process that users' code forked, when the copy leaves the block."""
    pid = os.getpid()
    status = 0
    try:
        yield
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except BaseException:
        status = 1
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)


def has_threads() -> bool:
    """Returns whether this process runs threads that a fork of it would miss."""
    # JAX has no public way to ask whether it has started, and this process must not import it.
    backends = sys.modules.get("jax._src.xla_bridge")
    return threading.active_count() > 1 or bool(backends and backends.backends_are_initialized())


def main() -> NoReturn:
    """Serves the socket whose descriptor is the argument. Standard input holds the service."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)  # Programs would inherit SIG_IGN.
    with ignoring_output_errors():
        pickled = sys.stdin.buffer.read()
        if _LOAD_IN_CHILDREN in sys.argv:
            _ForkServer(control, functools.partial(_load, pickled)).run()
        else:
            service = _load(pickled)
            if has_threads():
                _start_afresh(control)
            _ForkServer(control, lambda: service).run()
    os._exit(0)


def _load(pickled: bytes) -> Service | ExitMessage:
    try:
        return pickle.loads(pickled)
    except BaseException as error:
        return ExitMessage(f"loading raised {describe_error(error)}")


def _start_afresh(control: socket.socket) -> NoReturn:
    """Replaces this program with a server that leaves the loading to its children."""
    _kill_children()
    os.lseek(0, 0, os.SEEK_SET)
    control.set_inheritable(True)
    program = f"import {__name__} as server; server.main()"
    arguments = ["-P", "-u", "-c", program, str(control.fileno()), _LOAD_IN_CHILDREN]
    os.execv(sys.executable, [sys.executable, *arguments])


class _ForkServer:
    """Forks a child for each socket that the worker sends, and reaps and kills processes."""

    def __init__(self, control: socket.socket, load: Callable[[], Service | ExitMessage]) -> None:
        self._control = control
        self._load = load
        self._channels: dict[int, int] = {}
        """The descriptor of each living child's socket, by its process id."""
        self._poll = select.poll()
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._own_programs = {child.pid for child in psutil.Process().children()}
        """Programs that the user's modules started on import. They last as long as the run."""

    def run(self) -> None:
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._wakeups, select.POLLIN)
        try:
            while self._handle_events():
                pass
        finally:
            _kill_children()

    def _handle_events(self) -> bool:
        """Waits for events and handles them. Returns False once the worker has gone."""
        ready = {descriptor for descriptor, _ in self._poll.poll()}
        for pid, channel in self._channels.items():
            if channel in ready:  # The worker has closed its end.
                self._poll.unregister(channel)
                _kill(pid)
        if self._wakeups.fileno() in ready:
            self._wakeups.recv(4096)
            self._reap()
        if self._control.fileno() not in ready:
            return True
        header, channels, _, _ = socket.recv_fds(self._control, HEADER.size, 1)
        if not header:
            return False
        (size,) = HEADER.unpack(header)
        modules = pickle.loads(self._control.recv(size, socket.MSG_WAITALL))
        if _LOAD_IN_CHILDREN not in sys.argv:  # Else one of these may be what starts the threads.
            _import_all(modules)
        self._fork(channels[0])
        return True

    def _fork(self, channel: int) -> None:
        gc.freeze()  # A collection in the child would copy every page that holds an object.
        try:
            pid = os.fork()
        except OSError as error:
            return _report_exit(channel, ExitMessage(f"it could not be forked: {error.strerror}"))
        if pid == 0:
            try:
                self._become_child(channel)
                service = self._load()
                if isinstance(service, ExitMessage):
                    return _report_exit(channel, service)
                _seed_afresh()
                _Child(service, socket.socket(fileno=channel)).run()
            finally:
                os._exit(1)
        self._channels[pid] = channel
        self._poll.register(channel, 0)  # A hang-up is reported whatever the mask.

    def _become_child(self, channel: int) -> None:
        """Drops what a new child has inherited of the server's sockets and signals."""
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for own in (self._control, self._wakeups, self._waker):
            own.close()
        for other in self._channels.values():
            os.close(other)
        os.set_inheritable(channel, False)

    def _reap(self) -> None:
        """Collects the children that have died, and kills the programs that they left."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                ended[found[0]] = os.waitstatus_to_exitcode(found[1])
        for child in psutil.Process().children():
            if child.pid not in self._channels and child.pid not in self._own_programs:
                _kill(child.pid)  # Its own children then pass to us, and its death wakes us again.
        for pid in ended.keys() & self._channels.keys():
            channel = self._channels.pop(pid)
            with contextlib.suppress(KeyError):
                self._poll.unregister(channel)
            code = ended[pid]
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            _report_exit(channel, ExitMessage(str(cause)))


def _kill_children() -> None:
    while killed := [one.pid for one in psutil.Process().children() if _kill(one.pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def _kill(pid: int) -> bool:
    """Kills a child with the process group that it leads. Returns False if that is not allowed."""
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True


def _report_exit(channel: int, message: ExitMessage) -> None:
    with socket.socket(fileno=channel) as to_worker, contextlib.suppress(OSError):
        to_worker.send(encode(message), socket.MSG_DONTWAIT)


def _seed_afresh() -> None:
    """Seeds the global generators anew, so that no two children draw the same numbers."""
    for name in ("random", "numpy.random", "torch.random"):
        if module := sys.modules.get(name):
            module.seed()


def _import_all(modules: list[str]) -> None:
    for name in modules:
        if name not in sys.modules:
            # It only saves time. A child that needs the module imports it, and gets any error.
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _prctl(option: int, value: int) -> None:
    if sys.platform.startswith("linux"):
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class _Child:
    """The main part of a child process: it hands the worker's messages to the service."""

    def __init__(self, service: Service, channel: socket.socket) -> None:
        self._service = service
        self._channel = channel
        self._decoder = MessageDecoder()
        self._reading = threading.Lock()
        self._sending = threading.Lock()
        service.send = self._send

    def run(self) -> NoReturn:
        while (loop := self._service.own_loop) is None:
            self._read(0)
        # Waking one thread for a message, and not two, saves a quarter of a cheap episode's time.
        # This thread then only reads for a loop that is blocked.
        loop.call_soon_threadsafe(loop.add_reader, self._channel, self._read, socket.MSG_DONTWAIT)
        while True:
            time.sleep(_POLL_SECONDS)
            self._read(socket.MSG_DONTWAIT)

    def _read(self, flags: int) -> None:
        try:
            with self._reading:
                data = self._channel.recv(2**16, flags)
                if not data:
                    os._exit(0)
                for message in self._decoder.feed(data):
                    self._service.receive(message)
        except BlockingIOError:
            pass
        except ConnectionError:
            os._exit(0)
        except BaseException as error:
            print(format_traceback(error), file=sys.stderr)
            os._exit(1)

    def _send(self, message: tuple[object, ...]) -> None:
        if isinstance(message, ResultMessage) and message.error:
            message = message._replace(error=_portable(message.error))
        data = encode(message)
        with self._sending, contextlib.suppress(ConnectionError):  # The server is about to kill us.
            self._channel.sendall(data)


def _portable(error: BaseException) -> Exception:
    """Returns an error that means the same to the worker, and is sure to unpickle there."""
    if isinstance(error, InputError):
        return InputError(error.cause, error.remedy)
    for kind in (LimitError, GradingError, RunError):
        if isinstance(error, kind):
            return kind(str(error))
    return RemoteError(format_traceback(error))
