"""The child of a GradingPool, and the framing that both ends use.

It answers each call twice: once the function is loaded, and once it has returned. Only the time
between the two counts against the time-out. It imports little, since it starts often.
"""

import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import sysconfig
import traceback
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
        function, args = pickle.loads(request)
        if hasattr(function, "load_before_call"):
            function.load_before_call()
    except BaseException as error:
        return frame(Failure(f"could not be loaded in its process: {describe(error)}"))
    channel.sendall(frame(None))

    try:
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
    channel, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)
    _die_with_parent(lifeline, channel)
    with forgiving_output():
        _serve(socket.socket(fileno=channel))
