"""Decides when the learner saves: on schedule, and before anything ends the run.

Weights that are known to be diverged are never saved.
"""

import asyncio
import functools
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from slicerl.algorithms.datums import episode_datums
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.manager import FOR_GOOD, TO_BE_SCORED
from slicerl.checkpoints.ranking import Ranking, is_of_evaluation
from slicerl.checkpoints.store import Checkpoint
from slicerl.config import Config
from slicerl.errors import RunError
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.records import Record
from slicerl.types import Datum, Group

log = logging.getLogger(__name__)


class _PassResult(Protocol):
    @property
    def is_finite(self) -> bool: ...


class _SavedLearner(Protocol):
    """The part of `LearnerClient` that saving needs. The learner's package lies above this one."""

    updates: int

    async def set_aside(self) -> None: ...
    async def save(self, folder: str) -> tuple[str, ...]: ...
    async def repeat_good_batch(self) -> _PassResult | None: ...
    async def forward_backward(self, datums: Sequence[Datum]) -> _PassResult: ...
    async def zero_grad(self) -> None: ...


class _SavedSchedule(Protocol):
    def state(self) -> Record: ...


class Saver:
    """Saves the checkpoints of one incarnation, which begins with the weights of `version`.

    The learner stands still only while its state is copied to host memory. One save is under way
    at a time. `unsaved` is set while there are steps that no checkpoint has. A loop of the
    user's own has no `schedule`.
    """

    def __init__(
        self,
        config: Config,
        journal: Journal,
        writer: AsyncWriter,
        client: _SavedLearner,
        schedule: _SavedSchedule | None,
        unsaved: threading.Event,
        version: int,
    ) -> None:
        self._config = config
        self._journal = journal
        self._writer = writer
        self._client = client
        self._schedule = schedule
        self._unsaved = unsaved
        self._saved_at = time.monotonic()
        self._saving: asyncio.Task[None] | None = None
        self._version = version
        self._begun_version = version
        """The version that the step under way will make."""
        self._saved_version = version if journal.saved else None
        """The newest version that a save has begun for."""
        self._ranking = Ranking(config.keep_best) if config.keep_best else None
        self._ranks_evaluations = is_of_evaluation(config.keep_best or "")
        self._best_score = journal.best_score
        self._is_best = False
        self._updates = client.updates

    def begin_step(self) -> None:
        self._begun_version = self._version + 1
        self._unsaved.set()

    async def finish_step(self, metrics: Record, groups: Sequence[Group]) -> None:
        """Takes a step's results, once the schedule has seen them, and may test the new weights."""
        self._version = metrics["step"] + 1
        self._updates = self._client.updates
        self._journal.observe(metrics)
        self._is_best = self._is_new_best(metrics)
        # A trial pass tells whether a failed gradient was the batch's fault or the weights'. The
        # last weights need one too, since no further step will show that they are good.
        has_failed = not math.isfinite(metrics["grad_norm"])
        is_last = self._version == self._config.steps
        if self._journal.is_diverged or not (has_failed or is_last):
            return
        trial = await self._client.repeat_good_batch()
        if trial is None and not has_failed and self._saved_version is not None:
            trial = await self._trial_on(groups)
        if trial is not None:
            record = functools.partial(self._journal.record_trial, is_good=trial.is_finite)
            await self._writer.add(record, self._version)

    async def _trial_on(self, groups: Sequence[Group]) -> _PassResult | None:
        """Makes a trial pass for an incarnation that has trained on no batch that it can repeat."""
        datums = []
        for episode in groups[0].episodes if groups else ():
            datums += episode_datums(episode, self._version - 1, 0, advantage=1.0, weight=1.0)
        if not datums:
            return None
        trial = await self._client.forward_backward(datums)
        await self._client.zero_grad()
        return trial

    def _is_new_best(self, metrics: Record) -> bool:
        """Whether a step sets a record. An evaluation's score comes too late to decide on this."""
        if self._ranking is None or self._ranks_evaluations:
            return False
        score = self._ranking.score_in(metrics)
        if score is None:
            return False
        if self._best_score is not None and not self._ranking.beats(score, self._best_score):
            return False
        self._best_score = score
        return True

    @property
    def is_due_at_start(self) -> bool:
        """Whether to save the starting weights. They are evaluated too, and may stay the best."""
        return self._ranks_evaluations and self._saved_version is None

    @property
    def is_due(self) -> bool:
        """Whether the weights that the last step made are to be saved."""
        config = self._config
        if self._is_multiple(config.checkpoint_every) or self._version == config.steps:
            return True
        if self._is_multiple(config.keep_every) or self._is_best or self._is_to_be_scored:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return minutes >= (config.checkpoint_minutes or math.inf)

    @property
    def _is_to_be_scored(self) -> bool:
        is_evaluated = self._version == 0 or self._is_multiple(self._config.eval.every)
        return self._ranks_evaluations and is_evaluated

    def _is_multiple(self, every: int | None) -> bool:
        return every is not None and self._version > 0 and self._version % every == 0

    async def begin_save(
        self, evaluation: asyncio.Task[None] | None, *, even_at_start: bool = False
    ) -> None:
        """Starts a save, and returns once training may go on.

        The caller must add the last step to the writer before it awaits anything else. The save is
        committed only once `evaluation` has ended, since a resume could not repeat that.
        """
        await self.finish()
        is_wanted = self._version > 0 or even_at_start or self.is_due_at_start
        if self._saved_version == self._version or self._journal.is_diverged or not is_wanted:
            return
        await self._client.set_aside()
        self._saved_version = self._version
        self._saved_at = time.monotonic()
        state = {
            "schedule": self._schedule.state() if self._schedule else None,
            FOR_GOOD: self._is_multiple(self._config.keep_every),
            TO_BE_SCORED: self._is_to_be_scored,
        }
        self._saving = asyncio.create_task(self._write(self._version, state, evaluation))

    async def _write(self, step: int, state: Record, evaluation: asyncio.Task[None] | None) -> None:
        folder = await self._writer.add(self._journal.prepare_save, step)
        files = await self._client.save(folder)
        if evaluation:
            await asyncio.wait([evaluation])
        await self._writer.add(self._journal.commit, Checkpoint(folder, step, files, state))
        if self._begun_version == step:
            self._unsaved.clear()

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._saving and self._saving.done():
            self._saving.result()

    async def finish(self) -> None:
        """Waits for the save that is under way."""
        if self._saving:
            await asyncio.shield(self._saving)

    async def finish_writing(self) -> None:
        """Waits for the save, for the writer, and for hosts that are reading a checkpoint back."""
        await self.finish()
        await self._finish_other_writes()

    async def finish_what_can_be(self) -> None:
        """Like `finish_writing`, after a failure. It raises no error of its own."""
        await asyncio.gather(self.finish(), return_exceptions=True)
        await asyncio.gather(self._finish_other_writes(), return_exceptions=True)

    async def _finish_other_writes(self) -> None:
        if self._config.cluster.learner_slice:
            self._writer.add(self._journal.settle)
        await self._writer.finish()

    async def save_before(self, error: Exception) -> None:
        """Saves the finished steps, unless `error` has cut into a save or an update."""
        try:
            if self._client.updates == self._updates:
                self._writer.check()
                await self.begin_save(None)
            await self.finish()
        except Exception as failure:
            if failure is not error:  # A gang that has ended raises the same error again.
                cause = failure if isinstance(failure, RunError) else repr(failure)
                log.warning("The last steps could not be saved: %s", cause)

    def cancel(self) -> None:
        if self._saving:
            self._saving.cancel()
