"""Decides which checkpoint a run goes on from, and when an older one is removed.

The last good checkpoint is never removed before a newer one is known to be good. For that, the
newer one must have been read back, and a later loss and gradient on it must be finite.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from slicerl.checkpoints import store
from slicerl.checkpoints.ranking import Ranking, is_of_evaluation, ranked_metrics, warn_if_missing
from slicerl.checkpoints.store import Checkpoint, CheckpointListing, WeightsHealth
from slicerl.checkpoints.tensors import FileChecker
from slicerl.concurrency import in_background
from slicerl.errors import DamageError, LostError
from slicerl.rundir.history import History, evaluation_metrics
from slicerl.rundir.records import Record

FOR_GOOD = "for_good"
"""The flag in a checkpoint's `state` that `keep_every` has it kept."""
NAMES = "names"
"""The list in a checkpoint's `state` of the names that a `Trainer` has saved it under."""
TO_BE_SCORED = "to_be_scored"
"""The flag in a checkpoint's `state` that an evaluation will rank it for `keep_best`."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ReadBackFault:
    cause: str
    is_diverged: bool
    """Whether the weights are not finite. If they are, the files are damaged."""


class CheckpointManager:
    """The checkpoints of a live run."""

    def __init__(
        self,
        run_dir: str,
        keep: int,
        best: str | None = None,
        every: int | None = None,
        basis: Record | None = None,
    ) -> None:
        self._run_dir = run_dir
        self.retention = RetentionPolicy(keep, best, every, basis)
        self.health = WeightsHealth()
        self.being_written: str | None = None
        """The folder of a save that is under way."""
        self.checker: FileChecker | None = None
        """Reads checkpoints back on the learner's hosts. With None, this process reads them."""
        self._kept: list[Checkpoint] = []
        """The newest comes first."""
        self._damaged_folders: set[str] = set()
        """These stay on disk until the run has a newer checkpoint, so that they can be restored."""
        self._verified_folders: set[str] = set()
        self._reading_back: Future[_ReadBackFault | None] | None = None

    @property
    def kept(self) -> Sequence[Checkpoint]:
        return self._kept

    @property
    def newest(self) -> Checkpoint | None:
        """The checkpoint that the run would go on from."""
        usable = (one for one in self._kept if not self.health.has_diverged(one.step))
        return next(usable, None)

    @property
    def best_score(self) -> float | None:
        """The best score among the kept checkpoints, by the metric of `keep_best`."""
        ranking = self.retention.ranking
        step = ranking.best([one.step for one in self._kept]) if ranking else None
        return ranking.score(step) if ranking and step is not None else None

    def choose(self, history: History, *, verifies: bool = True) -> Checkpoint | None:
        """Finds the newest sound checkpoint, and names each that it passes over. It only reads.

        Unless it `verifies`, it goes by the markers alone, and a resume must call it again.
        """
        listing = store.list_checkpoints(history)
        while verifies and listing.usable and not self._is_verified(listing.usable[0]):
            candidate = listing.usable[0]
            fault = _find_fault(candidate, self.checker)
            if fault is None:
                self._verified_folders.add(candidate.folder)
            elif fault.is_diverged:
                listing.diverged.append(listing.usable.pop(0))
            else:
                listing.damaged[listing.usable.pop(0).folder] = fault.cause
        self._kept = [one for one in self._kept if self._is_verified(one) or one in listing.usable]
        check_no_work_is_lost(history, listing)

        if verifies:
            _warn_of_unused(listing)
        self._kept = listing.usable
        self._damaged_folders |= listing.damaged.keys()
        step = self._kept[0].step if self._kept else 0
        self.health = WeightsHealth(min(listing.health.good_until, step))
        self.retention.load_scores(history, step)
        return self.newest

    def add(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint that was just committed, and reads it back while training goes on."""
        self._kept = [checkpoint, *self._kept]
        self.being_written = None
        self._reading_back = in_background(
            "slicerl-read-back", _find_fault, checkpoint, self.checker
        )

    def observe(self, metrics: Record) -> None:
        """Updates the weights' health from a step's metrics."""
        self.health = self.health.after(metrics)

    def record_trial(self, version: int, *, is_good: bool) -> None:
        """Updates the weights' health from a forward and backward pass that was not a step."""
        if is_good:
            self.health = WeightsHealth(version)
        else:
            self.health = WeightsHealth(self.health.good_until, store.STRIKES_TO_DIVERGE)

    def settle(self) -> None:
        """Waits until the newest checkpoint is read back, and removes those that may go."""
        reading, self._reading_back = self._reading_back, None
        if reading:
            try:
                fault = reading.result()
            except LostError:
                message = "The checkpoint at step %d is not verified yet, so older ones are kept."
                log.info(message, self._kept[0].step)
                return
            if fault:
                self._discard_newest(fault)
            else:
                self._verified_folders.add(self._kept[0].folder)
                self._damaged_folders.clear()
        if reading or self._wanted() != self._kept:
            self.prune()

    def settle_if_ready(self) -> None:
        """Calls `settle`, unless that would wait."""
        if self._reading_back is None or self._reading_back.done():
            self.settle()

    def prune(self) -> None:
        """Removes every checkpoint that the retention policy does not keep."""
        self._kept = self._wanted()
        folders = {one.folder for one in self._kept} | self._damaged_folders
        if self.being_written:
            folders.add(self.being_written)
        store.remove_others(self._run_dir, folders)

    def _wanted(self) -> list[Checkpoint]:
        if self._kept and not self._is_verified(self._kept[0]):
            return self._kept
        return self.retention.wanted(self._kept, self.health)

    def _is_verified(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder in self._verified_folders

    def _discard_newest(self, fault: _ReadBackFault) -> None:
        checkpoint = self._kept.pop(0)
        if fault.is_diverged:
            self.record_trial(checkpoint.step, is_good=False)
        log.warning("%s The checkpoint at step %d is discarded.", fault.cause, checkpoint.step)
        store.remove(checkpoint.folder)


class RetentionPolicy:
    """Which checkpoints a run keeps: the newest, the last good one, the best, and every n-th.

    One that was kept as an n-th or as the best stays, even if a resume no longer asks for it.
    """

    def __init__(
        self,
        newest: int,
        best: str | None = None,
        every: int | None = None,
        basis: Record | None = None,
    ) -> None:
        """`basis` is the fingerprint under which this start makes its steps."""
        self._basis = basis
        self._newest = newest
        self._metric = best
        self._every = every
        self._pinned: set[int] = set()
        """The steps that `keep_every` covered at earlier starts."""
        self._rankings: dict[str, Ranking] = {}
        """One for each metric that `keep_best` has named, at this start or an earlier one."""
        self._is_metric_checked = False

    @property
    def ranking(self) -> Ranking | None:
        """The ranking by the metric that `keep_best` names now."""
        return self._rankings.get(self._metric or "")

    def load_scores(self, history: History, version: int) -> None:
        """Reads the stored scores of a run that goes on from this version."""
        metrics = {self._metric, *ranked_metrics(history)}
        self._rankings = {name: Ranking.of(history, name, version) for name in metrics if name}
        for ranking in self._rankings.values():
            if not is_of_evaluation(ranking.metric):  # An evaluation brings its own basis.
                ranking.measure_by(self._basis)
        for number in history.starts:
            if every := history.settings_of_start(number).get("keep_every"):
                last = int(min(history.last_version(number), version))
                self._pinned.update(range(every, last + 1, every))

    def add_step(self, metrics: Record) -> None:
        self._check_metric(metrics, of_evaluation=False)
        for ranking in self._rankings.values():
            ranking.add_step(metrics)

    def add_evaluation(self, evaluation: Record) -> None:
        self._check_metric(evaluation_metrics(evaluation), of_evaluation=True)
        for ranking in self._rankings.values():
            ranking.add_evaluation(evaluation)

    def wanted(self, kept: Sequence[Checkpoint], health: WeightsHealth) -> list[Checkpoint]:
        """Returns those of `kept` that are to stay. Both lists have the newest first."""
        steps = [checkpoint.step for checkpoint in kept]
        good = [step for step in steps if step <= health.good_until]
        # The starting weights are saved only to be ranked, and take no place from trained ones.
        trained = [step for step in steps if step]
        wanted = {*(trained or steps)[: self._newest], *good[:1]}
        for ranking in self._rankings.values():
            # The best may yet prove diverged, so the best that is known to be good stays too.
            wanted |= ranking.best_by_basis(steps) | ranking.best_by_basis(good)
        return [one for one in kept if one.step in wanted or self._is_pinned(one)]

    def _is_pinned(self, checkpoint: Checkpoint) -> bool:
        """Whether it is a named or an n-th checkpoint, or one whose evaluation is still to come."""
        step = checkpoint.step
        if checkpoint.state.get(NAMES):
            return True
        if checkpoint.state.get(FOR_GOOD) or (self._every and step and step % self._every == 0):
            return True
        rankings = [one for one in self._rankings.values() if is_of_evaluation(one.metric)]
        is_unscored = any(step > ranking.newest for ranking in rankings)
        return step in self._pinned or bool(is_unscored and checkpoint.state.get(TO_BE_SCORED))

    def _check_metric(self, metrics: Record, *, of_evaluation: bool) -> None:
        metric = self._metric
        if metric and is_of_evaluation(metric) == of_evaluation and not self._is_metric_checked:
            self._is_metric_checked = True
            warn_if_missing(metric, metrics)


def check_no_work_is_lost(history: History, listing: CheckpointListing) -> None:
    """Raises DamageError if the run would start again from step 0, though it had saved work."""
    # The starting weights, which keep_best saves, hold no work.
    if any(checkpoint.step for checkpoint in listing.usable):
        return
    remedy = "Restore a checkpoint from a copy, or use a new run_dir. Nothing was deleted."
    if listing.damaged:
        faults = " ".join(listing.damaged.values())
        raise DamageError(f"{history.run_dir} has no sound checkpoint. {faults}", remedy)
    if not listing.diverged:
        if saved := store.last_saved_step(history):
            cause = f"The run in {history.run_dir} saved step {saved}, but no checkpoint is there."
            raise DamageError(cause, remedy)
        return
    # If the weights diverged before the first save was due, no good checkpoint has been lost.
    first_settings = history.settings_of_start(min(history.starts, default=0))
    if listing.health.good_until >= first_settings.get("checkpoint_every", -1):
        cause = f"Every checkpoint in {history.run_dir} has diverged weights, which are not finite."
        raise DamageError(cause, remedy)


def _warn_of_unused(listing: CheckpointListing) -> None:
    for cause in listing.damaged.values():
        log.warning("%s That checkpoint is not used.", cause)
    for one in listing.diverged:
        log.warning("%s is not used: its weights or its output are not finite.", one.folder)


def _find_fault(checkpoint: Checkpoint, checker: FileChecker | None) -> _ReadBackFault | None:
    try:
        is_finite = store.read_back(checkpoint, checker)
    except DamageError as damage:
        return _ReadBackFault(damage.cause, is_diverged=False)
    return None if is_finite else _ReadBackFault("The weights are not finite.", is_diverged=True)
