"""Turns the failures that explain themselves into a message and an exit status."""

import select
import sys
from collections.abc import Callable
from typing import NoReturn

from slicerl.errors import AlarmError, InputError, RunError, without_secrets
from slicerl.monitor.output import discard, forgiving_output


def with_exit_status(command: Callable[[], None]) -> None:
    """Returns if the command succeeds."""
    try:
        command()
        print(end="", flush=True)
    except InputError as error:
        _fail(error, 2)
    except AlarmError as error:
        _fail(error, 3)
    except RunError as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        _fail("Stopped. Run the same command again to resume.", 1)
    except BrokenPipeError:
        if _has_reader():
            raise
        discard(sys.stdout)  # As under `| head`.


def _has_reader() -> bool:
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return not poll.poll(0)


def _fail(message: object, status: int) -> NoReturn:
    from slicerl.monitor.text import harmless

    with forgiving_output():
        print(f"slicerl: {harmless(without_secrets(str(message)))}", file=sys.stderr)
    sys.exit(status)
