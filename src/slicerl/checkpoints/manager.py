"""Which checkpoint a run goes on from, and when an older one may go.

The last good checkpoint is never removed before a newer one is known to be good. For that the
newer one must have been read back, and a later loss and gradient on it must be finite.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from slicerl.checkpoints import store
from slicerl.checkpoints.ranking import Ranking, is_of_evaluation, ranked_metrics, warn_if_missing
from slicerl.checkpoints.store import RUIN, Checkpoint, Survey, WeightsHealth
from slicerl.concurrency import in_background
from slicerl.errors import DamageError
from slicerl.rundir.history import History, evaluation_metrics
from slicerl.rundir.records import Record

# Part: Which checkpoints a run keeps: the newest, the last good one, the best, and those for good.
#
# What was kept for good or as the best stays so, also if a resume no longer asks for it.

FOR_GOOD = "for_good"
TO_BE_SCORED = "to_be_scored"
"""Flags in a checkpoint's `state`."""


class Retention:
    def __init__(self, newest: int, best: str | None = None, every: int | None = None) -> None:
        self._newest = newest
        self._metric = best
        self._every = every
        self._rankings: dict[str, Ranking] = {}
        self._is_metric_checked = False

    def recall(self, history: History, version: int) -> None:
        """Takes the scores of a run that goes on from this version."""
        metrics = {self._metric, *ranked_metrics(history)}
        self._rankings = {name: Ranking.of(history, name, version) for name in metrics if name}

    @property
    def ranking(self) -> Ranking | None:
        """By the metric that `keep_best` names now."""
        return self._rankings.get(self._metric or "")

    def add_step(self, metrics: Record) -> None:
        self._check_metric(metrics, of_evaluation=False)
        for ranking in self._rankings.values():
            ranking.add_step(metrics)

    def add_evaluation(self, evaluation: Record) -> None:
        self._check_metric(evaluation_metrics(evaluation), of_evaluation=True)
        for ranking in self._rankings.values():
            ranking.add_evaluation(evaluation)

    def _check_metric(self, metrics: Record, *, of_evaluation: bool) -> None:
        metric = self._metric
        if metric and is_of_evaluation(metric) == of_evaluation and not self._is_metric_checked:
            self._is_metric_checked = True
            warn_if_missing(metric, metrics)

    def wanted(self, kept: Sequence[Checkpoint], health: WeightsHealth) -> list[Checkpoint]:
        """`kept` has the newest first, and so has the result."""
        steps = [checkpoint.step for checkpoint in kept]
        good = [step for step in steps if step <= health.good_until]
        # The starting weights are saved only to be ranked, and take no place from trained ones.
        trained = [step for step in steps if step]
        wanted = {*(trained or steps)[: self._newest], *good[:1]}
        for ranking in self._rankings.values():
            # The best may yet prove diverged, so the best that is known to be good stays too.
            wanted |= ranking.leaders(steps) | ranking.leaders(good)
        return [one for one in kept if one.step in wanted or self._is_held(one)]

    def _is_held(self, checkpoint: Checkpoint) -> bool:
        step = checkpoint.step
        if checkpoint.state.get(FOR_GOOD) or (self._every and step and step % self._every == 0):
            return True
        ranking = self.ranking
        return bool(ranking and checkpoint.state.get(TO_BE_SCORED) and step > ranking.newest)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Fault:
    cause: str
    is_in_weights: bool
    """If not, it lies in the files."""


def check_something_is_left(history: History, survey: Survey) -> None:
    """Refuses to start again from step 0 where that would void saved work."""
    # The starting weights, which keep_best saves, hold no work.
    if any(checkpoint.step for checkpoint in survey.usable):
        return
    remedy = "Restore a checkpoint from a copy, or use a new run_dir. Nothing was deleted."
    if survey.lost:
        faults = " ".join(survey.lost.values())
        raise DamageError(f"{history.run_dir} has no sound checkpoint. {faults}", remedy)
    if not survey.diverged:
        if saved := store.last_saved(history):
            cause = f"The run in {history.run_dir} saved step {saved}, but no checkpoint is there."
            raise DamageError(cause, remedy)
        return
    # Weights that were diverged before the first save have cost no checkpoint.
    first_settings = history.settings_of_start(min(history.starts, default=0))
    if survey.health.good_until >= first_settings.get("checkpoint_every", -1):
        cause = f"Every checkpoint in {history.run_dir} has diverged weights, which are not finite."
        raise DamageError(cause, remedy)


class CheckpointManager:
    """The checkpoints of a live run."""

    def __init__(
        self, run_dir: str, keep: int, best: str | None = None, every: int | None = None
    ) -> None:
        self._run_dir = run_dir
        self.retention = Retention(keep, best, every)
        self.health = WeightsHealth()
        self.being_written: str | None = None
        """The folder of a save that is under way."""
        self._kept: list[Checkpoint] = []
        """The newest comes first."""
        self._spared: set[str] = set()
        """Damaged folders. They stay until the run has a newer checkpoint."""
        self._sound: set[str] = set()
        self._reading_back: Future[_Fault | None] | None = None

    @property
    def newest(self) -> Checkpoint | None:
        """The one that the run would go on from."""
        usable = (one for one in self._kept if not self.health.has_diverged(one.step))
        return next(usable, None)

    @property
    def best_score(self) -> float | None:
        """Of the kept checkpoints, by the metric of `keep_best`."""
        ranking = self.retention.ranking
        step = ranking.best([one.step for one in self._kept]) if ranking else None
        return ranking.score(step) if ranking and step is not None else None

    def choose(self, history: History) -> Checkpoint | None:
        """Finds the newest sound checkpoint, and names each that it passes over. It only reads."""
        survey = store.survey(history)
        while survey.usable and survey.usable[0].folder not in self._sound:
            candidate = survey.usable[0]
            fault = _find_fault(candidate)
            if fault is None:
                self._sound.add(candidate.folder)
            elif fault.is_in_weights:
                survey.diverged.append(survey.usable.pop(0))
            else:
                survey.lost[survey.usable.pop(0).folder] = fault.cause
        check_something_is_left(history, survey)

        for cause in survey.lost.values():
            log.warning("%s That checkpoint is not used.", cause)
        for diverged in survey.diverged:
            log.warning(
                "%s is not used: its weights or its output are not finite.", diverged.folder
            )
        self._kept = survey.usable
        self._spared |= survey.lost.keys()
        step = self._kept[0].step if self._kept else 0
        self.health = WeightsHealth(min(survey.health.good_until, step))
        self.retention.recall(history, step)
        return self.newest

    def add(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint that was just committed, and reads it back while training goes on."""
        self._kept = [checkpoint, *self._kept]
        self.being_written = None
        self._reading_back = in_background("slicerl-read-back", _find_fault, checkpoint)

    def observe(self, metrics: Record) -> None:
        self.health = self.health.after(metrics)

    def tidy(self) -> None:
        """Like `settle`, but it never waits."""
        if self._reading_back is None or self._reading_back.done():
            self.settle()

    def settle(self) -> None:
        """Waits until the newest checkpoint is read back, and removes those that may go."""
        was_reading = self._reading_back is not None
        if self._reading_back is not None:
            fault = self._reading_back.result()
            self._reading_back = None
            if fault:
                self._discard_newest(fault)
            else:
                self._sound.add(self._kept[0].folder)
                self._spared.clear()
        if was_reading or self._wanted() != self._kept:
            self.prune()

    def judge(self, version: int, *, is_good: bool) -> None:
        """Takes the result of a trial of the learner's weights, which was not a step."""
        self.health = (
            WeightsHealth(version) if is_good else WeightsHealth(self.health.good_until, RUIN)
        )

    def _discard_newest(self, fault: _Fault) -> None:
        checkpoint = self._kept.pop(0)
        if fault.is_in_weights:
            self.judge(checkpoint.step, is_good=False)
        log.warning("%s The checkpoint at step %d is discarded.", fault.cause, checkpoint.step)
        store.remove(checkpoint.folder)

    def _wanted(self) -> list[Checkpoint]:
        return self.retention.wanted(self._kept, self.health)

    def prune(self) -> None:
        self._kept = self._wanted()
        folders = {one.folder for one in self._kept} | self._spared
        if self.being_written:
            folders.add(self.being_written)
        store.remove_others(self._run_dir, folders)


def _find_fault(checkpoint: Checkpoint) -> _Fault | None:
    try:
        is_finite = store.read_back(checkpoint)
    except DamageError as damage:
        return _Fault(damage.cause, is_in_weights=False)
    return None if is_finite else _Fault("The weights are not finite.", is_in_weights=True)
