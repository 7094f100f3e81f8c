"""Which errors of a host are the machine's fault, and which of those condemn its slice."""

import re

from slicerl.errors import LostError, RunError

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
