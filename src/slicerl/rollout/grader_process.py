"""The child of a GradingPool, and the framing that both ends use. It imports little, since it starts often.

For each call it answers twice: once the function is loaded, and once it has returned. Only the time between the two
counts against the time-out.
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
from typing import Any

import cloudpickle

HEADER = struct.Struct("!Q")
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


def frame(value: Any) -> bytes:
    body = cloudpickle.dumps(value)
    return HEADER.pack(len(body)) + body


def describe(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    # cloudpickle drops the file's name from the code of a script's function, but not from its globals.
    places = [
        (entry.f_globals.get("__file__") or entry.f_code.co_filename, line)
        for entry, line in traceback.walk_tb(error.__traceback__)
    ]
    places = [place for place in places if not place[0].startswith(_NOT_THE_USERS)] or places
    where = " ({}, line {})".format(*places[-1]) if places else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + where


def _die_with_parent(lifeline: int, channel: int) -> None:
    # A thread would need the GIL, which a hung grader may hold. A process also outlives it, to end its children.
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _finish(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    return asyncio.run(result)


def _serve(channel: socket.socket) -> None:
    requests = channel.makefile("rb")
    while header := requests.read(HEADER.size):
        body = requests.read(*HEADER.unpack(header))
        try:
            function, args = pickle.loads(body)
            if hasattr(function, "load_before_call"):
                function.load_before_call()
        except BaseException as error:
            channel.sendall(
                frame((False, f"could not be loaded in its process: {describe(error)}"))
            )
            continue
        channel.sendall(frame((True, None)))
        try:
            result = _finish(function(*args))
        except BaseException as error:
            channel.sendall(frame((False, f"raised {describe(error)}")))
            continue
        try:
            reply = frame((True, result))
        except Exception as error:
            reply = frame(
                (False, f"returned a {type(result).__name__} that cannot be pickled: {error}")
            )
        channel.sendall(reply)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)
    _die_with_parent(lifeline, channel)
    _serve(socket.socket(fileno=channel))


if __name__ == "__main__":
    main()
