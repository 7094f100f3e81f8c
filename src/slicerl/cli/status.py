"""Turns the failures that explain themselves into a message and an exit status."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from slicerl.errors import AlarmError, InputError, RunError


def with_exit_status(command: Callable[[], None]) -> None:
    """Returns if the command succeeds."""
    try:
        command()
        sys.stdout.flush()
    except InputError as error:
        _fail(error, 2)
    except AlarmError as error:
        _fail(error, 3)
    except RunError as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        _fail("Stopped. Run the same command again to resume.", 1)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: object, status: int) -> NoReturn:
    from slicerl.monitor.text import harmless

    print(f"slicerl: {harmless(message)}", file=sys.stderr)
    sys.exit(status)
