"""Writes a live run: its starts, steps and evaluations, and the commits of its checkpoints.

All of it goes through one journal in order, so a checkpoint never counts before the steps that made
it are stored.
"""

import math
import time
from collections.abc import Sequence

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.changes import with_first
from slicerl.checkpoints.manager import NAMES, CheckpointManager
from slicerl.checkpoints.store import Checkpoint, SaveStatus
from slicerl.checkpoints.tensors import FileChecker
from slicerl.config import Config
from slicerl.config.settings import as_record, flatten, written
from slicerl.redaction import redacted, remember_secrets
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import (
    Cache,
    History,
    base_folder,
    checkpoint_folder,
    entry_name,
    incarnation_folder,
    write_sequences,
)
from slicerl.rundir.records import Record, read_record_if_any, write_record
from slicerl.types import Group, Version
from slicerl.worker.job import Job


class Journal:
    """The writer of a claimed run directory. Only one thread at a time may write through it."""

    def __init__(
        self, job: Job, claim: Claim, identity: Record, basis: Record | None = None
    ) -> None:
        """Writes run.json. `basis` is the fingerprint, which starts and evaluations store."""
        self._basis = {"basis": basis} if basis else {}
        self._config = job.config
        self._is_graded = job.is_graded
        self._claim = claim
        self._run_dir = job.config.run_dir
        self._has_begun = False
        self._is_chosen = False
        self._in_status: Checkpoint | None = None
        """The newest checkpoint when the status was last written."""
        self._cache: Cache = {}
        config = job.config
        remember_secrets(config.env.task_args)
        self._manager = CheckpointManager(
            self._run_dir, config.keep_checkpoints, config.keep_best, config.keep_every, basis
        )
        # A copy of the model's small files, so that an export needs nothing but the run directory.
        for name, data in job.source.files.items():
            storage.write(f"{base_folder(self._run_dir)}/{name}", data)
        export = {
            "base_files": sorted(job.source.files),
            "template": job.template,
            "stop_ids": job.stop_ids,
        }
        url = f"{self._run_dir}/run.json"
        write_record(url, with_first(identity, read_record_if_any(url)) | export)

    @property
    def incarnation(self) -> int:
        return self._claim.incarnation

    @property
    def saved(self) -> Checkpoint | None:
        """The checkpoint that the run would go on from."""
        return self._manager.newest

    @property
    def saved_step(self) -> int:
        return self.saved.step if self.saved else 0

    @property
    def best_score(self) -> float | None:
        return self._manager.best_score

    @property
    def is_diverged(self) -> bool:
        """Whether the learner's weights are known to give results that are not finite."""
        return self._manager.health.is_diverged

    @property
    def checker(self) -> FileChecker | None:
        return self._manager.checker

    def history(self) -> History:
        return History.open(self._run_dir, self._cache)

    def choose_checkpoint(self) -> Checkpoint | None:
        """Finds the newest sound checkpoint. Call it before taking slices.

        If a learner's slices will be taken, their hosts verify it in `begin`, and not this machine.
        """
        history = self.history()
        newest = store.newest(history) if self._config.cluster.learner_slice else None
        self._is_chosen = newest is None or newest.step == self._config.steps
        return self._manager.choose(history, verifies=self._is_chosen)

    def begin(
        self, cause: str | None = None, checker: FileChecker | None = None
    ) -> Checkpoint | None:
        """Starts an incarnation from the newest sound checkpoint, and returns that checkpoint.

        `cause` is why the last incarnation ended. `checker` reads checkpoints back from now on.
        """
        if self._has_begun:
            self.settle()
            self._claim.advance()
        self._manager.checker = checker
        if self._has_begun or not self._is_chosen:
            self._manager.choose(self.history())
        self._has_begun = True
        self._manager.being_written = None
        start = {
            "step": self.saved_step,
            "time": time.time(),
            "cause": cause,
            "config": as_record(self._config),
            "redacted": _redacted_settings(self._config),
            "env_written": sorted(written(self._config.env)),
            "is_graded": self._is_graded,
        }
        self._write("start.json", start | self._basis)
        self._write_status()
        # A save that filled the disk would otherwise keep the next one from fitting.
        self._manager.prune()
        return self.saved

    def observe(self, metrics: Record) -> None:
        """Takes what a step says of the weights. It touches no file, so any thread may call it."""
        self._manager.observe(metrics)

    def write_step(self, metrics: Record, groups: Sequence[Group]) -> None:
        step = metrics["step"]
        url = self._url(f"rollouts/{entry_name('rollouts', step)}")
        write_sequences(url, step, groups)
        self._write(f"steps/{entry_name('steps', step)}", metrics)
        self._manager.retention.add_step(metrics)
        self._manager.settle_if_ready()
        self._update_status()

    def write_evaluation(self, evaluation: Record, groups: Sequence[Group] = ()) -> None:
        version = evaluation["version"]
        evaluation = evaluation | self._basis
        if groups:
            url = self._url(f"eval_rollouts/{entry_name('eval_rollouts', version)}")
            write_sequences(url, version, groups)
        self._write(f"evals/{entry_name('evals', version)}", evaluation)
        self._manager.retention.add_evaluation(evaluation)

    def write_failure(self, cause: str) -> None:
        """Records a lost rollout worker. It goes in no incarnation, as one may just be starting."""
        failure = {"time": time.time(), "cause": cause}
        write_record(f"{self._run_dir}/losses/{time.time_ns()}.json", failure)

    def prepare_save(self, step: int) -> str:
        """Makes room for the checkpoint of a step, and returns its folder."""
        self.settle()
        folder = checkpoint_folder(self._run_dir, Version(self.incarnation, step))
        self._manager.being_written = folder
        return folder

    def commit(self, checkpoint: Checkpoint) -> None:
        """Makes a checkpoint count, once every host has written its files."""
        self._claim.check()
        store.commit(checkpoint)
        self._manager.add(checkpoint)
        self._write_status()

    def confirm(self, step: int, name: str | None) -> bool:
        """Returns whether a step's checkpoint was read back whole, and then gives it any name."""
        self.settle()
        checkpoint = next((one for one in self._manager.kept if one.step == step), None)
        if checkpoint and name and name not in checkpoint.state.get(NAMES, ()):
            checkpoint.state[NAMES] = [*checkpoint.state.get(NAMES, ()), name]
            store.commit(checkpoint)
            self.forget(name, before=step)
        return checkpoint is not None

    def forget(self, name: str, before: float = math.inf) -> bool:
        """Takes a name from the checkpoints, which may then go. Returns whether any had it."""
        self._claim.check()
        named = [one for one in self._manager.kept if name in one.state.get(NAMES, ())]
        for checkpoint in (one for one in named if one.step < before):
            checkpoint.state[NAMES].remove(name)
            store.commit(checkpoint)
        self._manager.settle_if_ready()
        return bool(named)

    def settle(self) -> None:
        """Waits until the newest checkpoint is read back, and removes those that may go."""
        self._claim.check()
        self._manager.settle()
        self._update_status()

    def record_trial(self, version: int, *, is_good: bool) -> None:
        """Takes the result of a forward and backward pass that was not a step."""
        self._manager.record_trial(version, is_good=is_good)
        self._write_status()

    def _write_status(self) -> None:
        self._in_status = self.saved
        status = SaveStatus(self.saved_step, self._manager.health)
        store.write_status(self._run_dir, self.incarnation, status)

    def _update_status(self) -> None:
        if self._has_begun and self.saved != self._in_status:
            self._write_status()

    def _write(self, name: str, record: Record) -> None:
        write_record(self._url(name), record)

    def _url(self, name: str) -> str:
        """Returns the URL of a file of this incarnation, after checking that the claim holds."""
        self._claim.check()
        return f"{incarnation_folder(self._run_dir, self.incarnation)}/{name}"


def _redacted_settings(config: Config) -> list[str]:
    """Returns the names of the settings that lose a secret when they are stored."""
    given = flatten(config)
    return [name for name, value in redacted(given).items() if repr(value) != repr(given[name])]
