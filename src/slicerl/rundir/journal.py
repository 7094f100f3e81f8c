"""The owner's side of a run directory: everything that a live run writes goes through here."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

from slicerl import storage
from slicerl.config.settings import as_plain
from slicerl.rundir import checkpoints
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import History, entry_name, incarnation_folder
from slicerl.rundir.records import Record, write_record
from slicerl.types import Group, Trace, Version
from slicerl.worker.job import Job


class Journal:
    def __init__(
        self, job: Job, claim: Claim, identity: Record, basis: Record | None = None
    ) -> None:
        """`basis` says what evaluations measure, and is stored with each."""
        self._basis = {"basis": basis} if basis else {}
        self._config = job.config
        self._claim = claim
        self._run_dir = job.config.run_dir
        self._has_begun = False
        # A copy of the model's small files, so that an export needs nothing but the run directory.
        for name, data in job.source.files.items():
            storage.write(f"{self._run_dir}/base/{name}", data)
        export = {
            "base_files": sorted(job.source.files),
            "template": job.template,
            "stop_ids": job.stop_ids,
        }
        write_record(f"{self._run_dir}/run.json", identity | export)

    @property
    def incarnation(self) -> int:
        return self._claim.incarnation

    def history(self) -> History:
        return History.open(self._run_dir)

    def begin(self, cause: str | None = None) -> Checkpoint | None:
        """Starts an incarnation from the newest checkpoint, and returns that checkpoint.

        `cause` is why the last incarnation ended.
        """
        if self._has_begun:
            self._claim.advance()
        self._has_begun = True
        checkpoint = checkpoints.newest(self.history())
        step = checkpoint.step if checkpoint else 0
        self._write(
            "start.json",
            {"step": step, "time": time.time(), "cause": cause, "config": as_plain(self._config)},
        )
        # A save that filled the disk would otherwise keep the next one from fitting.
        checkpoints.prune(self.history(), self._config.keep_checkpoints)
        return checkpoint

    def write_step(self, metrics: Record, groups: Sequence[Group]) -> None:
        step = metrics["step"]
        sequences = list(_sequences(step, groups))
        self._write(f"rollouts/{entry_name('rollouts', step)}", {"sequences": sequences})
        self._write(f"steps/{entry_name('steps', step)}", metrics)

    def write_evaluation(self, evaluation: Record) -> None:
        name = entry_name("evals", evaluation["version"])
        self._write(f"evals/{name}", evaluation | self._basis)

    def write_failure(self, cause: str) -> None:
        """Notes a lost rollout worker, in no incarnation: one may be beginning at this moment."""
        write_record(
            f"{self._run_dir}/losses/{time.time_ns()}.json", {"time": time.time(), "cause": cause}
        )

    def checkpoint_folder(self, step: int) -> str:
        return checkpoints.checkpoint_folder(self._run_dir, Version(self.incarnation, step))

    def commit(self, checkpoint: Checkpoint) -> None:
        self._claim.check()
        checkpoints.commit(checkpoint)
        checkpoints.prune(self.history(), self._config.keep_checkpoints)

    def _write(self, name: str, record: Record) -> None:
        self._claim.check()
        write_record(f"{incarnation_folder(self._run_dir, self.incarnation)}/{name}", record)


def _sequences(step: int, groups: Sequence[Group]) -> Iterator[Record]:
    for index, group in enumerate(groups):
        for episode in group.episodes:
            for part, trace in enumerate(episode.traces):
                yield {
                    "step": step,
                    "index": index,
                    "problem": group.ticket.problem.id,
                    "sample": episode.sample,
                    "part": part,
                    "reward": episode.reward,
                    "finish": episode.finish,
                    "metrics": dict(episode.metrics),
                    "error": episode.error,
                    "messages": episode.messages,
                    **_as_lists(trace),
                }


def _as_lists(trace: Trace) -> Record:
    return {field.name: getattr(trace, field.name).tolist() for field in dataclasses.fields(trace)}
