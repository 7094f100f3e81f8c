"""The line of a user's code at which an episode stands."""

import asyncio
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

_SLICERL = str(Path(__file__).parents[1])
_STANDARD = sysconfig.get_path("stdlib")
_INSTALLED = sysconfig.get_path("purelib")


def running_at(frame: FrameType) -> str:
    """Of the task that runs now, whose frames lie above the event loop's."""
    frames = []
    for caller, line in traceback.walk_stack(frame):
        if caller.f_code is asyncio.Handle._run.__code__:
            break
        frames.append((caller, line))
    return _describe(frames)


def awaiting_at(task: asyncio.Task[object]) -> str:
    frames = []
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaited = getattr(awaited, "cr_await", None)
    return _describe(frames[::-1])


def _describe(innermost_first: list[tuple[FrameType, int]]) -> str:
    summaries = traceback.StackSummary.extract(iter(innermost_first))
    if not summaries:
        return "an unknown line"
    place = min(summaries, key=lambda summary: _distance_from_user(summary.filename))
    code = f": {place.line}" if place.line else ""
    return f"{place.filename}, line {place.lineno}, in {place.name}{code}"


def _distance_from_user(file: str) -> int:
    if file.startswith(_SLICERL):
        return 2
    if file.startswith(_INSTALLED):
        return 1
    return 3 if file.startswith((_STANDARD, "<frozen")) else 0
