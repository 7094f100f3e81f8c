"""When the learner saves: on schedule, and before anything ends the run. Never ruined weights."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence

from slicerl.algorithms.datums import episode_datums
from slicerl.config import Config
from slicerl.errors import RunError
from slicerl.learner.client import LearnerClient, PassMetrics
from slicerl.replay.schedule import Schedule
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import Record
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
        self._is_saving = False
        self._version = version
        self._updates = client.updates

    async def finish_step(self, metrics: Record, groups: Sequence[Group]) -> None:
        """Call it once the step is logged and the schedule has seen it."""
        self._version = metrics["step"] + 1
        self._updates = self._client.updates
        # A gradient may fail for its batch or for the weights, and no step follows the last.
        has_failed = not math.isfinite(metrics["grad_norm"])
        is_last = self._version == self._config.steps
        if self._journal.is_ruined or not (has_failed or is_last):
            return
        trial = await self._client.repeat_good_batch()
        if trial is None and not has_failed and self._journal.saved:
            trial = await self._try_on(groups)
        if trial is not None:
            await asyncio.to_thread(self._journal.judge, self._version, is_good=trial.is_finite)

    async def _try_on(self, groups: Sequence[Group]) -> PassMetrics | None:
        """For an incarnation that had nothing to learn from, so that an older checkpoint may go."""
        datums = []
        for episode in groups[0].episodes:
            datums += episode_datums(episode, self._version - 1, 0, advantage=1.0, weight=1.0)
        if not datums:
            return None
        trial = await self._client.forward_backward(datums)
        await self._client.zero_grad()
        return trial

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
        self._is_saving = True
        folder = await asyncio.to_thread(journal.prepare_save, self._version)
        files = await self._client.save(folder)
        checkpoint = Checkpoint(folder, self._version, files, {"schedule": self._schedule.state()})
        await asyncio.to_thread(journal.commit, checkpoint)
        self._is_saving = False
        self._saved_at = time.monotonic()

    async def save_before(self, error: Exception) -> None:
        """Saves the finished steps, unless `error` has cut into a save or an update."""
        if self._is_saving or self._client.updates != self._updates:
            return
        try:
            await self.save()
        except Exception as failure:
            if failure is not error:  # A gang that has ended raises the same error again.
                cause = failure if isinstance(failure, RunError) else repr(failure)
                log.warning("The last steps could not be saved: %s", cause)
