"""Turns the errors of calls to Ray actors into this project's own.

A `LostError` blames a machine, so the supervisor restarts the worker. Any other error blames the
program or its input, and ends the run. Throughout, `who` names the actor for a message.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slicerl.errors import InputError, LostError, RunError, StaleWeightsError
from slicerl.rollout.tracebacks import format_traceback

type Options = dict[str, Any]
"""Keywords for the `options` of a Ray task or actor."""

_OWN_ERRORS = (InputError, RunError, StaleWeightsError)
# XLA's messages for a fault of a chip and for one of the network, which are no fault of a program.
_HALTED_CHIP = re.compile(
    r"^\S*Error: (?:INTERNAL|FAILED_PRECONDITION): "
    r".*(?:(?:[Cc]ore|continuator has) halted unexpectedly|device halted prematurely).*",
    re.MULTILINE,
)
_NETWORK_FAULT = re.compile(
    r"^\S*Error: (?:.*Gloo|(?:UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS): ).*", re.MULTILINE
)


class SickError(LostError):
    """A chip has halted, so its slice should not be used again."""

    slice_number = 0
    """Which of the worker's slices holds it."""


class HungError(LostError):
    """The hosts answer pings, but their call does not end."""


async def outcome(call: ray.ObjectRef, who: str) -> Any:
    """Awaits a call to an actor, and returns its result or raises one of this project's errors."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, _OWN_ERRORS):
            raise error.cause from None
        if isinstance(error.cause, RayError):  # Its arguments could not be fetched.
            raise LostError(f"{who} was cut off ({type(error.cause).__name__})") from error
        raise RunError(f"An error in {who} ended the run.\n{error}") from None
    except RayError as error:
        if getattr(error, "actor_init_failed", False):
            cause = f"Ray could not start {who}: {str(error).strip().splitlines()[-1]}"
            raise InputError(cause, "Install the same slicerl on every node.") from error
        raise LostError(f"{who} died ({_cause_of_death(error)})") from error


@contextlib.contextmanager
def reporting(who: str) -> Iterator[None]:
    """Inside an actor, turns any foreign error into a RunError that holds its traceback as text.

    The caller may not be able to import the error's own class.
    """
    try:
        yield
    except _OWN_ERRORS:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # Actors are killed and never cancelled, so a CancelledError comes from users' code.
        raise RunError(f"An error in {who} ended the run.\n{format_traceback(error)}") from error


def diagnose(error: RunError, who: str, slice_number: int) -> RunError:
    """Returns a LostError if the traceback in `error` blames the machine, or else `error`."""
    if halt := _HALTED_CHIP.search(str(error)):
        sick = SickError(f"a chip of {who} halted ({halt[0][:300]})")
        sick.slice_number = slice_number
        return sick
    if fault := _NETWORK_FAULT.search(str(error)):
        return LostError(f"{who} failed ({fault[0][:300]})")
    return error


def on_node(node_id: str | None = None) -> Options:
    """Returns the options that place a task or actor on one node, by default this one."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _cause_of_death(error: RayError) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node is gone"
    if "SYSTEM_ERROR" in text or "unavailable" in text:
        return "its process was killed, crashed or cannot be reached"
    return text.strip().splitlines()[-1][:300]
