"""Finds the line of a user's code at which an episode stands, or at which it failed."""

import asyncio
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

_SLICERL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = sysconfig.get_path("purelib") + os.sep

type _Frames = Iterable[tuple[FrameType, int]]


def running_at(frame: FrameType) -> str:
    """Returns the stack location of the task that is running, given its innermost frame."""
    frames = []
    for caller, line in traceback.walk_stack(frame):
        if caller.f_code is asyncio.Handle._run.__code__:  # The rest are the event loop's.
            break
        frames.append((caller, line))
    return _location(frames)


def awaiting_at(task: asyncio.Task[object]) -> str:
    """Returns the stack location of a task that is suspended."""
    frames = []
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaited = getattr(awaited, "cr_await", None)
    return _location(reversed(frames))


def describe_error(error: BaseException) -> str:
    """Returns the exception in one line, with the last line of the user's that it passed."""
    what = f"{type(error).__name__}: {error}".removesuffix(": ")
    place = _nearest_to_user(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{what} ({place.filename}, line {place.lineno})" if place else what


def format_traceback(error: BaseException) -> str:
    """Returns the whole traceback, also with the files and lines of code that came in a pickle."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    frames = traceback.walk_tb(error.__traceback__)
    for shown, (frame, _) in zip(report.stack, frames, strict=False):
        shown.filename = _file_of(frame)
    return "".join(report.format()).rstrip()


def is_library(file: str) -> bool:
    """Returns whether a file belongs to Python, to an installed package or to slicerl."""
    return _distance_from_user(file) > 0


def _location(innermost_first: _Frames) -> str:
    place = _nearest_to_user(innermost_first)
    if place is None:
        return "an unknown line"
    code = f": {place.line}" if place.line else ""
    return f"{place.filename}, line {place.lineno}, in {place.name}{code}"


def _nearest_to_user(innermost_first: _Frames) -> traceback.FrameSummary | None:
    places = [
        traceback.FrameSummary(_file_of(frame), line, frame.f_code.co_name, lookup_line=False)
        for frame, line in innermost_first
    ]
    return min(places, key=lambda place: _distance_from_user(place.filename), default=None)


def _file_of(frame: FrameType) -> str:
    # cloudpickle drops the file's name from a script's code, but not from its globals.
    file = frame.f_code.co_filename
    return frame.f_globals.get("__file__", file) if file == "<dynamic-code>" else file


def _distance_from_user(file: str) -> int:
    if file.startswith(_SLICERL):
        return 2
    if file.startswith(_INSTALLED):
        return 1
    return 3 if file.startswith((_STANDARD, "<frozen")) else 0
