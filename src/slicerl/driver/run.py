"""A run, for Python programs to read. It needs no JAX."""

import os
from dataclasses import dataclass
from typing import Literal

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.store import Best
from slicerl.errors import InputError, without_secrets
from slicerl.rundir.history import History
from slicerl.rundir.records import Record


@dataclass(frozen=True, repr=False)
class Run:
    """A run that is live or has ended. Each call reads its directory anew."""

    run_dir: str

    def __repr__(self) -> str:
        return f"Run({without_secrets(self.run_dir)!r})"

    def metrics(self) -> list[Record]:
        """What `slicerl metrics` prints: a dict for each step that made the current weights."""
        return History.open(self.run_dir).metrics()

    def rollouts(self, step: int | None = None, *, eval: bool = False) -> list[Record]:
        """What `slicerl rollouts --json` prints: a dict for each sequence of one step, or of all.

        With `eval`, the replies of the evaluation after so many steps.
        """
        return list(History.open(self.run_dir).rollouts(step, "eval" if eval else "train"))

    def checkpoints(self) -> list[int]:
        """After how many steps each kept checkpoint was saved, in rising order."""
        return sorted({kept.step for kept in store.kept(History.open(self.run_dir))})

    def best(self) -> Best | None:
        """The `step`, `metric` and `score` of the checkpoint that `keep_best` keeps, if any."""
        return store.best(History.open(self.run_dir))

    def export(
        self,
        out_dir: str | os.PathLike[str],
        step: int | Literal["best"] | None = None,
        *,
        dtype: str = "float32",
        adapter: bool = False,
    ) -> str:
        """Does what `slicerl export` does, and returns the folder."""
        from slicerl.checkpoints.export import DTYPES, export

        if dtype not in DTYPES:
            raise InputError(f"dtype is {dtype!r}.", f"Use one of {', '.join(DTYPES)}.")
        folder = storage.absolute(os.fspath(out_dir))
        choice = None if step is None else store.parse_choice(str(step))
        export(self.run_dir, folder, dtype, adapter, choice)
        return folder


def open_run(run_dir: str | os.PathLike[str]) -> Run:
    """Raises InputError if the directory holds no run."""
    return Run(History.open(os.fspath(run_dir)).run_dir)
