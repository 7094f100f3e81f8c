"""Keeps a closed standard output or error from ending a run.

In `slicerl train | tee log`, Ctrl-C ends `tee` at once, while the run still has to save.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO, cast


@contextlib.contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """Within this context, an error in writing to standard output or error is ignored."""
    with open(os.devnull, "w") as nowhere:
        # A stream is None if it was closed before Python started.
        out = cast(TextIO, _ErrorIgnoringStream(sys.stdout or nowhere))
        err = cast(TextIO, _ErrorIgnoringStream(sys.stderr or nowhere))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
                err.flush()


def discard(stream: TextIO) -> None:
    """Redirects `stream` to /dev/null, along with whatever is still in its buffer."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _ErrorIgnoringStream:
    """A stream that discards its output once its reader, its terminal or its disk is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
