"""JAX profiles of an engine's process, stored wherever the run directory is."""

import tempfile
from pathlib import Path

import jax

from slicerl import storage


class Profiled:
    _capture: tuple[tempfile.TemporaryDirectory[str], str] | None = None

    def profile(self, folder: str | None) -> None:
        """Ends and stores the profile under way, if there is one. With a `folder`, starts the next."""
        if self._capture:
            (scratch, target), self._capture = self._capture, None
            with scratch as local:
                jax.profiler.stop_trace()
                for path in Path(local).rglob("*.*"):
                    storage.write(
                        f"{target}/host-{jax.process_index()}/{path.relative_to(local)}",
                        path.read_bytes(),
                    )
        if folder is not None:
            self._capture = tempfile.TemporaryDirectory(prefix="slicerl-profile-"), folder
            jax.profiler.start_trace(self._capture[0].name)
