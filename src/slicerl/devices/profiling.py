"""JAX profiles of an engine's process, stored wherever the run directory is."""

import tempfile
from pathlib import Path

import jax

from slicerl import storage


class Profiled:
    """A mixin that gives an engine its `profile` method."""

    _trace: tuple[tempfile.TemporaryDirectory[str], str] | None = None
    """The local folder of the trace under way, and the folder in which to store it."""

    def profile(self, folder: str | None) -> None:
        """Ends and stores any profile under way. With a `folder`, starts the next."""
        finished, self._trace = self._trace, None
        if finished:
            _stop_and_store(*finished)
        if folder is not None:
            scratch = tempfile.TemporaryDirectory(prefix="slicerl-profile-")
            self._trace = scratch, folder
            jax.profiler.start_trace(scratch.name)


def _stop_and_store(scratch: tempfile.TemporaryDirectory[str], folder: str) -> None:
    with scratch as local:
        jax.profiler.stop_trace()
        for path in Path(local).rglob("*.*"):
            target = f"{folder}/host-{jax.process_index()}/{path.relative_to(local)}"
            storage.write(target, path.read_bytes())
