"""Reads a run's metrics, transcripts and checkpoints from Python. It needs no JAX."""

import os
from dataclasses import dataclass
from typing import Literal

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.store import Best
from slicerl.redaction import without_secrets
from slicerl.rundir.history import History
from slicerl.rundir.records import Record


@dataclass(frozen=True, repr=False)
class Run:
    """A run that is live or has ended. Each call reads its directory anew."""

    run_dir: str

    def __repr__(self) -> str:
        return f"Run({without_secrets(self.run_dir)!r})"

    def metrics(self) -> list[Record]:
        """Returns what `slicerl metrics` prints: a dict for each step that was not undone."""
        return History.open(self.run_dir).metrics()

    def rollouts(self, step: int | None = None, *, eval: bool = False) -> list[Record]:
        """Returns what `slicerl rollouts --json` prints: a dict for each sequence.

        They are those of one step, or of all. With `eval`, they are the replies of the evaluation
        after that many steps.
        """
        return list(History.open(self.run_dir).rollouts(step, "eval" if eval else "train"))

    def checkpoints(self) -> list[int]:
        """Returns the step of each checkpoint that is kept, in rising order."""
        return sorted({kept.step for kept in store.kept(History.open(self.run_dir))})

    def best(self) -> Best | None:
        """Returns the `step`, `metric` and `score` of the checkpoint that `keep_best` keeps."""
        return store.best(History.open(self.run_dir))

    def export(
        self,
        out_dir: str | os.PathLike[str],
        step: int | Literal["best"] | None = None,
        *,
        dtype: str = "float32",
        adapter: bool = False,
        format: str = "huggingface",
    ) -> str:
        """Does what `slicerl export` does, and returns the folder."""
        from slicerl.checkpoints.export import export

        folder = storage.absolute(os.fspath(out_dir))
        choice = None if step is None else store.parse_choice(str(step))
        export(self.run_dir, folder, dtype, adapter, choice, format)
        return folder


def open_run(run_dir: str | os.PathLike[str]) -> Run:
    """Returns the run in a directory or bucket, or raises InputError if there is none."""
    return Run(History.open(os.fspath(run_dir)).run_dir)
