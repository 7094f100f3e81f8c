"""The child of a GradingPool, and the framing that both ends use.

It answers each call twice: once the function is loaded, and once it has returned. Only the time
between the two counts against the time-out. It imports little, since it starts often.
"""

import contextlib
import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import cloudpickle

from slicerl.monitor.output import forgiving_output

HEADER = struct.Struct("!Q")
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


@dataclass(frozen=True)
class Failure:
    """Sent in place of a result. `text` goes on from the function's name."""

    text: str


def frame(value: object) -> bytes:
    body = cloudpickle.dumps(value)
    return HEADER.pack(len(body)) + body


def describe(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    places = []
    for entry, line in traceback.walk_tb(error.__traceback__):
        # cloudpickle drops the file's name from a script's code, but not from its globals.
        file = entry.f_globals.get("__file__") or entry.f_code.co_filename
        places.append(f"{file}, line {line}")
    users = [place for place in places if not place.startswith(_NOT_THE_USERS)]
    what = f"{type(error).__name__}: {error}".removesuffix(": ")
    return f"{what} ({(users or places)[-1]})" if places else what


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """Ends any copy of this process that a user's function forked, before it can answer too."""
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


def _die_with_parent(lifeline: int, channel: int) -> None:
    # Not a thread: a hung grader may hold the GIL, and its children must end even after it has.
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _finish(result: object) -> object:
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    return asyncio.run(result)


def _answer(request: bytes, channel: socket.socket) -> bytes:
    """The frame that ends the call."""
    try:
        with ending_forks():
            function, args = pickle.loads(request).open()
            if hasattr(function, "load_before_call"):
                function.load_before_call()
    except BaseException as error:
        return frame(Failure(f"could not be loaded in its process: {describe(error)}"))
    channel.sendall(frame(None))

    try:
        with ending_forks():
            result = _finish(function(*args))
    except BaseException as error:
        return frame(Failure(f"raised {describe(error)}"))
    try:
        return frame(result)
    except Exception as error:
        return frame(Failure(f"returned a {type(result).__name__} that cannot be pickled: {error}"))


def _serve(channel: socket.socket) -> None:
    requests = channel.makefile("rb")
    while header := requests.read(HEADER.size):
        (size,) = HEADER.unpack(header)
        channel.sendall(_answer(requests.read(size), channel))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    descriptor, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline, descriptor)
    channel = socket.socket(fileno=descriptor)
    # A fork that held the channel open would hide this process's death until the time-out.
    os.register_at_fork(after_in_child=lambda: _let_go(descriptor))
    with forgiving_output():
        _serve(channel)


def _let_go(descriptor: int) -> None:
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)
