"""Trains an experiment: checks it, claims its run directory, starts the workers, and sums up."""

import asyncio
import contextlib
import functools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType

from slicerl.checkpoints import resume
from slicerl.checkpoints.export import own_weights
from slicerl.checkpoints.fingerprint import with_weights
from slicerl.checkpoints.journal import Journal
from slicerl.cluster.connection import connect, warn_if_a_stop_cannot_save
from slicerl.concurrency import run_blocking, until_done
from slicerl.config import Config, settings
from slicerl.devices.backend import keep_freed_memory, local_platform
from slicerl.driver.experiment import Experiment, OnStep
from slicerl.driver.run import Run
from slicerl.envs.protocol import Environment
from slicerl.errors import AlarmError, InputError, RunError, raise_all
from slicerl.learner.training import StoppedError, Training
from slicerl.monitor.alarms import warn_of_weak_scores
from slicerl.monitor.progress import Progress, print_summary, show_sample, showing_logs
from slicerl.monitor.report.page import write_report
from slicerl.monitor.trackers import Trackers
from slicerl.preflight.check import Findings, check
from slicerl.preflight.summary import describe
from slicerl.redaction import without_secrets
from slicerl.rundir.claim import Claim
from slicerl.storage import StorageError

_DIVERGED = (
    "The run ended with weights whose output or gradient is not finite.\n"
    "  Fix: Lower learner.learning_rate, and check your own loss and the size of the rewards."
)

log = logging.getLogger(__name__)


def train(experiment: Experiment) -> Run:
    """Trains an experiment to its last step, resuming from a checkpoint if there is one."""
    with showing_logs():
        found = check_or_raise(experiment, trains=True)
        assert found.job and found.course
        config = found.job.config
        with claimed(found) as journal:
            if _is_finished(journal, config, bool(found.problems["eval"])):
                log.info(
                    "This run has made its %d steps already. A larger `steps` continues it.",
                    config.steps,
                )
            else:
                log.info(describe(found))
                announce_start(found, journal)
                found.course.write_problems()
                journal.history().steps()  # This fills the cache while no slice is being paid for.
                _train(found, journal, experiment.on_step)
        history = journal.history()
        print_summary(history, write_report(config.run_dir, history.cache))
    return Run(config.run_dir)


def check_or_raise(experiment: Experiment, *, trains: bool) -> Findings:
    """Runs the checks of `slicerl check`, logs the warnings, and raises all errors at once."""
    checks = functools.partial(check, env=experiment.env, trains=trains, folder=experiment.folder)
    return passing(experiment, checks)


def passing(experiment: Experiment, checks: Callable[[settings.Flat], Findings]) -> Findings:
    """Like `check_or_raise`, with any checks of the experiment's settings."""
    if local_platform(str(experiment.values.get("cluster.platform"))) == "cpu":
        keep_freed_memory()
    found = checks(experiment.values)
    raise_all(found.errors)
    for warning in found.warnings:
        log.warning(warning)
    return found


@contextlib.contextmanager
def claimed(found: Findings) -> Iterator[Journal]:
    """Claims the run directory, and yields its journal with the checkpoint to go on from chosen.

    The job in `found` then has the run's own copy of any other run's weights.
    """
    assert found.job and found.identity and found.basis
    config = found.job.config
    with Claim(config.run_dir) as claim:
        found.job = own_weights(found.job)
        identity = found.identity | resume.model_identity(found.job.source)
        basis = with_weights(found.basis, found.job)
        if basis != found.basis:  # A copy was just made, and only now can its weights be told.
            raise_all(resume.check_resume(config, identity, basis))
        found.basis = basis
        journal = Journal(found.job, claim, identity, basis)
        journal.choose_checkpoint()
        yield journal


def announce_start(found: Findings, journal: Journal) -> None:
    """Logs what has changed since the run's last start, and whether a stop could save."""
    assert found.job and found.basis
    warn_if_a_stop_cannot_save()
    for change in resume.changes(journal.history(), found.job.config, found.basis):
        log.info("Since the last start: %s.", change)


@contextlib.contextmanager
def open_runtime(config: Config) -> Iterator[ModuleType]:
    """Yields the module that runs the workers: `debug`, or `supervisor` with a connection to Ray.

    Both have the coroutines `run`, `run_own_loop` and `evaluate`.
    """
    if config.cluster.mode == "debug":
        from slicerl.driver import debug

        yield debug
        return
    with connect(config):
        from slicerl.cluster import supervisor

        yield supervisor


def _is_finished(journal: Journal, config: Config, has_evaluation: bool) -> bool:
    if journal.saved is None or journal.saved_step != config.steps:
        return False
    return not has_evaluation or resume.is_evaluated(journal.history(), config.steps)


def _train(found: Findings, journal: Journal, on_step: OnStep | None) -> None:
    """Runs the training. However that ends, it settles the checkpoints and says what is saved."""
    assert found.job and found.course and found.env is not None
    config = found.job.config
    course = found.course
    progress = Progress(config.steps, live=config.cluster.mode != "debug")
    trackers = Trackers(config)
    training = Training(
        found.job,
        lambda state: course.schedule(state, journal.saved_step),
        found.problems["eval"],
        journal,
        on_step=_call_all(progress.step, trackers.step),
        on_evaluation=_call_all(
            progress.evaluation, trackers.evaluation, functools.partial(warn_of_weak_scores, config)
        ),
        on_groups=_call_all(functools.partial(show_sample, config), trackers.samples),
        should_stop=on_step,
    )
    try:
        with trackers, progress, open_runtime(config) as runtime:
            is_finished = _run_until_stopped(runtime, training, found.env)
        journal.settle()  # Only now, since reading the last checkpoint back needs no slice.
        if is_finished and journal.saved_step != training.steps:
            if journal.is_diverged:
                raise AlarmError(_DIVERGED)
            raise RunError("The last checkpoint is damaged. Run the same command again.")
    except KeyboardInterrupt:
        is_finished = False
    except AlarmError as alarm:
        journal.settle()
        report = write_report(config.run_dir, journal.history().cache)
        raise AlarmError(f"{alarm}\n\n{describe_saved(journal)} {report} shows the run.") from None
    except StorageError:
        raise
    except Exception:
        with contextlib.suppress(RunError, InputError):  # The first error is the one to report.
            journal.settle()
        if journal.saved:
            log.info(describe_saved(journal))
        raise
    if not is_finished:
        raise RunError(f"Stopped. {describe_saved(journal)} Run the same command again to resume.")


def _run_until_stopped(runtime: ModuleType, training: Training, env: Environment) -> bool:
    """Returns True if the run reached its end, and False if the user stopped it."""
    is_finished = False
    with _stopping_on_signals(training.stop), contextlib.suppress(StoppedError):
        run_blocking(until_done(runtime.run(training, env), _stop_if_idle(training)))
        is_finished = True
    if training.failures:
        raise training.failures[0]
    return is_finished


def describe_saved(journal: Journal) -> str:
    """Returns a sentence on the checkpoint that a resume would start from."""
    saved = journal.saved
    if not journal.is_diverged:
        if saved is None:
            return "No step was saved."
        return f"The checkpoint at step {saved.step} is saved in {without_secrets(saved.folder)}."
    if saved is None:
        return (
            "The weights diverged before any good ones were saved, so a resume starts from "
            "the model again."
        )
    return (
        f"The newest weights have diverged. The last good checkpoint, at step {saved.step}, is "
        f"kept in {without_secrets(saved.folder)}, and a resume starts from it."
    )


def _call_all[**P](*listeners: Callable[P, None]) -> Callable[P, None]:
    """Returns a function that calls each of the listeners with its arguments."""

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        for listener in listeners:
            listener(*args, **kwargs)

    return call


async def _stop_if_idle(training: Training) -> None:
    """Raises StoppedError once a stop is asked for and no step is unsaved.

    The learner stops by itself after it has saved, but it may still be waiting for a slice.
    """
    while not training.stop.is_set() or training.unsaved.is_set():
        await asyncio.sleep(0.2)
    raise StoppedError


@contextlib.contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """Makes the first Ctrl-C or SIGTERM set `stop`, and a later Ctrl-C interrupt at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    asked_at = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal asked_at
        if not stop.is_set():
            asked_at = time.monotonic()
            stop.set()
            log.info("Saving, then stopping. Press Ctrl-C again to stop without saving.")
        # A launcher such as `uv run` may pass on a signal that this process got already.
        elif number == signal.SIGINT and time.monotonic() - asked_at > 0.5:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
