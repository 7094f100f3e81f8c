"""JAX profiles of an engine's process, stored wherever the run directory is."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax

from slicerl import storage


@dataclass(frozen=True)
class _Capture:
    scratch: tempfile.TemporaryDirectory[str]
    folder: str

    def store(self) -> None:
        with self.scratch as local:
            jax.profiler.stop_trace()
            for path in Path(local).rglob("*.*"):
                target = f"{self.folder}/host-{jax.process_index()}/{path.relative_to(local)}"
                storage.write(target, path.read_bytes())


class Profiled:
    _capture: _Capture | None = None

    def profile(self, folder: str | None) -> None:
        finished, self._capture = self._capture, None
        if finished:
            finished.store()
        if folder is not None:
            scratch = tempfile.TemporaryDirectory(prefix="slicerl-profile-")
            self._capture = _Capture(scratch, folder)
            jax.profiler.start_trace(scratch.name)
