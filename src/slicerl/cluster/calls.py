"""Calls to Ray actors, with errors in this package's terms. Only LostError is worth a retry."""

import asyncio
import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slicerl.errors import InputError, LostError, RunError, StaleWeightsError

type Options = dict[str, Any]
"""Keywords for the `options` of a Ray task or actor."""

_OURS = (InputError, RunError, StaleWeightsError)


@contextlib.contextmanager
def reporting(who: str) -> Iterator[None]:
    """In an actor: sends any other error as text, since the caller may not have its class."""
    try:
        yield
    except _OURS:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # Actors are killed and never cancelled, so a CancelledError comes from users' code.
        raise RunError(f"An error in {who} ended the run.\n{_traceback(error)}") from error


def _traceback(error: BaseException) -> str:
    """cloudpickle drops the file's name from a script's code, but not from its globals."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for shown, frame in zip(report.stack, frames, strict=False):
        if shown.filename == "<dynamic-code>":
            shown.filename = frame.f_globals.get("__file__", shown.filename)
    return "".join(report.format()).rstrip()


async def outcome(call: ray.ObjectRef, who: str) -> Any:
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, _OURS):
            raise error.cause from None
        if isinstance(error.cause, RayError):  # Its arguments could not be fetched.
            raise LostError(f"{who} was cut off ({type(error.cause).__name__})") from error
        raise RunError(f"An error in {who} ended the run.\n{error}") from None
    except RayError as error:
        if getattr(error, "actor_init_failed", False):
            cause = f"Ray could not start {who}: {str(error).strip().splitlines()[-1]}"
            raise InputError(cause, "Install the same slicerl on every node.") from error
        raise LostError(f"{who} died ({_reason(error)})") from error


def _reason(error: RayError) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node is gone"
    if "SYSTEM_ERROR" in text or "unavailable" in text:
        return "its process was killed, crashed or cannot be reached"
    return text.strip().splitlines()[-1][:300]


def on_node(node_id: str | None = None) -> Options:
    """Options that place a task or actor on one node, by default this one."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


# Part: Which errors of a host are the machine's fault, and which of those condemn its slice.

# How XLA reports trouble in a chip, and between hosts, as opposed to trouble in a program.
_SICK_CHIP = re.compile(
    r"^\S*Error: (?:INTERNAL|FAILED_PRECONDITION): "
    r".*(?:(?:[Cc]ore|continuator has) halted unexpectedly|device halted prematurely).*",
    re.MULTILINE,
)
_CUT_OFF = re.compile(
    r"^\S*Error: (?:.*Gloo|(?:UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS): ).*", re.MULTILINE
)


class SickError(LostError):
    """A chip has halted."""

    slice_number = 0
    """Which of the worker's slices holds it."""


class HungError(LostError):
    """The hosts answer, but their call does not end."""


def diagnose(error: RunError, who: str, slice_number: int) -> RunError:
    """A LostError if the traceback in `error` blames the machine, and else `error` itself."""
    if halt := _SICK_CHIP.search(str(error)):
        sick = SickError(f"a chip of {who} halted ({halt[0][:300]})")
        sick.slice_number = slice_number
        return sick
    if fault := _CUT_OFF.search(str(error)):
        return LostError(f"{who} failed ({fault[0][:300]})")
    return error
