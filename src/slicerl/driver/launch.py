"""Runs an experiment: checks it, claims its run directory, and trains."""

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
from slicerl.checkpoints.resume import model_identity
from slicerl.cluster.connection import warn_if_a_stop_cannot_save
from slicerl.concurrency import run_blocking, until_done
from slicerl.config import Config
from slicerl.driver.experiment import Experiment, OnStep
from slicerl.driver.modes import checked, running
from slicerl.driver.run import Run
from slicerl.envs.protocol import Environment
from slicerl.errors import AlarmError, InputError, RunError, without_secrets
from slicerl.learner.controller import StoppedError, Training
from slicerl.monitor.alarms import warn_of_no_pass
from slicerl.monitor.progress import Progress, showing_logs
from slicerl.monitor.report.page import write_report
from slicerl.monitor.samples import show_sample
from slicerl.monitor.summary import print_summary
from slicerl.monitor.trackers import Trackers
from slicerl.preflight.check import Findings
from slicerl.preflight.summary import describe
from slicerl.replay.schedule import Schedule
from slicerl.rundir.claim import Claim
from slicerl.rundir.journal import Journal
from slicerl.storage import StorageError

_DIVERGED = (
    "The run ended with weights whose output or gradient is not finite.\n"
    "  Fix: Lower learner.learning_rate, and check your own loss and the size of the rewards."
)

log = logging.getLogger(__name__)


def train(experiment: Experiment) -> Run:
    with showing_logs():
        found = checked(experiment, trains=True)
        assert found.job and found.identity and found.basis
        config = found.job.config
        with Claim(config.run_dir) as claim:
            found.job = own_weights(found.job)
            identity = found.identity | model_identity(found.job.source)
            journal = Journal(found.job, claim, identity, found.basis)
            journal.choose_checkpoint()
            if _is_finished(journal, config, bool(found.problems["eval"])):
                log.info(
                    "This run has made its %d steps already. A larger `steps` continues it.",
                    config.steps,
                )
            else:
                log.info(describe(found))
                warn_if_a_stop_cannot_save()
                history = journal.history()
                for change in resume.changes(history, config, found.basis):
                    log.info("Since the last start: %s.", change)
                history.steps()  # Into the cache, while no slice is being paid for.
                _train(found, journal, experiment.on_step)
        history = journal.history()
        print_summary(history, write_report(config.run_dir, history.cache))
    return Run(config.run_dir)


def _is_finished(journal: Journal, config: Config, has_evaluation: bool) -> bool:
    if journal.saved is None or journal.saved_step != config.steps:
        return False
    return not has_evaluation or resume.is_evaluated(journal.history(), config.steps)


def _train(found: Findings, journal: Journal, on_step: OnStep | None) -> None:
    assert found.job and found.env is not None
    config = found.job.config
    progress = Progress(config.steps, live=config.cluster.mode != "debug")
    trackers = Trackers(config)
    schedule = functools.partial(
        Schedule, found.env, found.problems["train"], config.seed, config.sampling.prompts_per_step
    )
    training = Training(
        found.job,
        schedule,
        found.problems["eval"],
        journal,
        on_step=_each(progress.step, trackers.step),
        on_evaluation=_each(
            progress.evaluation, trackers.evaluation, functools.partial(warn_of_no_pass, config)
        ),
        on_groups=_each(functools.partial(show_sample, config), trackers.samples),
        should_stop=on_step,
    )
    try:
        with trackers, progress, running(config) as mode:
            is_finished = _run(mode, training, found.env)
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
        raise AlarmError(f"{alarm}\n\n{_what_is_saved(journal)} {report} shows the run.") from None
    except StorageError:
        raise
    except Exception:
        with contextlib.suppress(RunError, InputError):  # The first error is the one to report.
            journal.settle()
        if journal.saved:
            log.info(_what_is_saved(journal))
        raise
    if not is_finished:
        raise RunError(f"Stopped. {_what_is_saved(journal)} Run the same command again to resume.")


def _run(mode: ModuleType, training: Training, env: Environment) -> bool:
    """Whether the run got to its end. If not, the user stopped it."""
    is_finished = False
    with _stopping_on_signals(training.stop), contextlib.suppress(StoppedError):
        run_blocking(until_done(mode.run(training, env), _stop_if_idle(training)))
        is_finished = True
    if training.failures:
        raise training.failures[0]
    return is_finished


def _what_is_saved(journal: Journal) -> str:
    saved = journal.saved
    if not journal.is_diverged:
        if saved is None:
            return "No step was saved."
        return f"The checkpoint at step {saved.step} is saved in {without_secrets(saved.folder)}."
    if saved is None:
        return (
            "The weights were diverged before any good ones were saved, so a resume starts from "
            "the model again."
        )
    return (
        f"The newest weights are diverged. The last good checkpoint, at step {saved.step}, is kept "
        f"in {without_secrets(saved.folder)}, and a resume starts from it."
    )


def _each[**P](*listeners: Callable[P, None]) -> Callable[P, None]:
    def tell(*args: P.args, **kwargs: P.kwargs) -> None:
        for listener in listeners:
            listener(*args, **kwargs)

    return tell


async def _stop_if_idle(training: Training) -> None:
    """The learner stops by itself once it has saved. With nothing to save, it is not awaited."""
    while not training.stop.is_set() or training.unsaved.is_set():
        await asyncio.sleep(0.2)
    raise StoppedError


@contextlib.contextmanager
def _stopping_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks the learner to save and stop. A later Ctrl-C ends it."""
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
