"""When the learner saves: on schedule, and before anything ends the run. Never ruined weights."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence

from slicerl.config import Config
from slicerl.errors import RunError
from slicerl.learner.client import LearnerClient
from slicerl.learner.update import measure_mismatch
from slicerl.replay.schedule import Schedule
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.journal import Journal
from slicerl.types import Group

log = logging.getLogger(__name__)


class Saver:
    """For one incarnation, which begins with the weights of `version`."""

    def __init__(
        self,
        config: Config,
        journal: Journal,
        client: LearnerClient,
        schedule: Schedule,
        version: int,
    ) -> None:
        self._config = config
        self._journal = journal
        self._client = client
        self._schedule = schedule
        self._saved_at = time.monotonic()
        self._has_failed = False
        self.finish_step(version, ())

    def finish_step(self, version: int, groups: Sequence[Group]) -> None:
        """The step that made `version` from `groups` is logged, and the schedule has seen it."""
        self._version = version
        self._groups = groups
        self._updates = self._client.updates

    @property
    def is_due(self) -> bool:
        config = self._config
        if self._version % config.checkpoint_every == 0 or self._version == config.steps:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return minutes >= (config.checkpoint_minutes or math.inf)

    async def save(self) -> None:
        journal = self._journal
        if journal.saved_step == self._version or journal.is_ruined:
            return
        self._has_failed = True
        folder = await asyncio.to_thread(journal.prepare_save, self._version)
        files = await self._client.save(folder)
        checkpoint = Checkpoint(folder, self._version, files, {"schedule": self._schedule.state()})
        await asyncio.to_thread(journal.commit, checkpoint)
        self._has_failed = False
        self._saved_at = time.monotonic()

    async def save_before(self, error: Exception) -> None:
        """Saves the finished steps, unless `error` has cut into a save or an update."""
        if self._has_failed or self._client.updates != self._updates:
            return
        try:
            await self.save()
        except Exception as failure:
            if failure is not error:  # A gang that has ended raises the same error again.
                cause = failure if isinstance(failure, RunError) else repr(failure)
                log.warning("The last steps could not be saved: %s", cause)

    async def judge_last(self) -> None:
        """No step computes with a run's last weights, so one more pass shows if they are good.

        It is made only where that lets an older checkpoint go.
        """
        if not self._journal.holds_spare or self._journal.is_ruined:
            return
        if measured := await measure_mismatch(self._client, self._version - 1, self._groups):
            is_finite = math.isfinite(measured["mismatch_kl"])
            await asyncio.to_thread(self._journal.judge_newest, is_finite=is_finite)
