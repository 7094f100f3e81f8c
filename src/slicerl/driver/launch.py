"""Runs an experiment: checks it, claims its run directory, and trains or evaluates."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType

from slicerl.cluster.connection import connect, warn_if_a_stop_cannot_save
from slicerl.config import Config, LearnerConfig
from slicerl.devices.backend import keep_freed_memory, local_platform
from slicerl.driver.experiment import Experiment
from slicerl.envs.protocol import Environment
from slicerl.errors import AlarmError, InputError, RunError, raise_all, without_secrets
from slicerl.learner.controller import StoppedError, Training
from slicerl.monitor.alarms import warn_of_no_pass
from slicerl.monitor.progress import Progress, showing_logs
from slicerl.monitor.report.page import write_report
from slicerl.monitor.summary import print_summary
from slicerl.monitor.trackers import Trackers
from slicerl.preflight.check import Findings, check
from slicerl.preflight.outline import describe
from slicerl.replay.schedule import Schedule
from slicerl.rundir import resume
from slicerl.rundir.claim import Claim
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import Record
from slicerl.storage import StorageError
from slicerl.worker.tasks import run_blocking, until_done

_RUINED = (
    "The run ended with weights whose output or gradient is not finite.\n"
    "  Fix: Lower learner.learning_rate, and check your own loss and the size of the rewards."
)

log = logging.getLogger(__name__)


def train(experiment: Experiment) -> None:
    with showing_logs():
        found = _checked(experiment, trains=True)
        assert found.job and found.identity and found.basis
        config = found.job.config
        with Claim(config.run_dir) as claim:
            journal = Journal(found.job, claim, found.identity, found.basis)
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
                _train(found, journal)
        history = journal.history()
        print_summary(history, write_report(config.run_dir, history.cache))


def evaluate(experiment: Experiment) -> Record:
    """Plays the evaluation split with `model.name` as it is. Nothing is written."""
    with showing_logs():
        found = _checked(experiment, trains=False)
        assert found.job and found.env is not None
        config = found.job.config
        problems = found.problems["eval"]
        # The sampler is sized by the batch, and here the batch is the whole evaluation.
        size = max(2, config.eval.samples)
        prompts = math.ceil(len(problems) * config.eval.samples / size)
        sampling = dataclasses.replace(config.sampling, group_size=size, prompts_per_step=prompts)
        config = dataclasses.replace(
            config, sampling=sampling, learner=LearnerConfig(), profile_steps=[]
        )
        log.info("Evaluating %s on %d problems.", config.model.name, len(problems))
        with _mode(config) as mode:
            job = dataclasses.replace(found.job, config=config)
            record = run_blocking(mode.evaluate(job, found.env, problems))
        warn_of_no_pass(config, record)
        return record


def _checked(experiment: Experiment, *, trains: bool) -> Findings:
    if local_platform(str(experiment.values.get("cluster.platform"))) == "cpu":
        keep_freed_memory()
    found = check(experiment.values, experiment.env, trains=trains)
    raise_all(found.errors)
    for warning in found.warnings:
        log.warning(warning)
    return found


def _is_finished(journal: Journal, config: Config, has_evaluation: bool) -> bool:
    if journal.saved is None or journal.saved_step != config.steps:
        return False
    return not has_evaluation or resume.is_evaluated(journal.history(), config.steps)


@contextlib.contextmanager
def _mode(config: Config) -> Iterator[ModuleType]:
    """The module that runs the workers. Ray is imported only once `connect` has set it up."""
    if config.cluster.mode == "debug":
        from slicerl.driver import debug

        yield debug
        return
    with connect(config):
        from slicerl.cluster import supervisor

        yield supervisor


def _train(found: Findings, journal: Journal) -> None:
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
    )
    try:
        with trackers, progress, _mode(config) as mode:
            is_finished = _run(mode, training, found.env)
        journal.settle()  # Only now, since reading the last checkpoint back needs no slice.
        if is_finished and journal.saved_step != config.steps:
            if journal.is_ruined:
                raise AlarmError(_RUINED)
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
    if not journal.is_ruined:
        if saved is None:
            return "No step was saved."
        return f"The checkpoint at step {saved.step} is saved in {without_secrets(saved.folder)}."
    if saved is None:
        return (
            "The weights were ruined before any good ones were saved, so a resume starts from "
            "the model again."
        )
    return (
        f"The newest weights are ruined. The last good checkpoint, at step {saved.step}, is kept "
        f"in {without_secrets(saved.folder)}, and a resume starts from it."
    )


def _each(*listeners: Callable[[Record], None]) -> Callable[[Record], None]:
    def tell(record: Record) -> None:
        for listener in listeners:
            listener(record)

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
