"""The ways to train from Python."""

import sys
from typing import TYPE_CHECKING

from slicerl.cli import run_script
from slicerl.driver.experiment import Experiment, Given, OnStep, hand_over_if_loading, is_loading
from slicerl.driver.run import Run
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.learner.own_loop.inputs import UserDatum
from slicerl.monitor.output import ignoring_output_errors

if TYPE_CHECKING:
    from slicerl.driver.trainer import Trainer

Datum = UserDatum
"""Its class has another name, since the learner's own input is a `Datum` too."""


def train(config: Given, env: Environment | None = None, on_step: OnStep | None = None) -> Run:
    """Checks the experiment, then trains. `config` is a `Config`, or a mapping in its shape.

    `on_step(metrics)` is called after each step. If it returns true, the run saves and ends.
    Raises InputError for wrong input, AlarmError for an alarm, and RunError if the run is stopped.
    """
    hand_over_if_loading(config, env, on_step)
    return _launch(Experiment.of(config, env, on_step=on_step))


def main(config: Given, env: Environment | None = None, on_step: OnStep | None = None) -> None:
    """Like `train`, with the command line's flags on top. A failure is a message and an exit."""
    hand_over_if_loading(config, env, on_step)
    run_script(sys.argv, lambda flags: _launch(Experiment.of(config, env, flags, on_step)))


def open_trainer(config: Given, *, sampler: bool = True) -> "Trainer":
    """Starts a learner and its samplers, and returns their verbs for a loop of your own.

    The config needs no `env`. The same `run_dir` resumes, and `trainer.step` says where. Use the
    result in a `with` block, or close it. Without a `sampler`, the learner has all the devices.
    """
    if is_loading():
        raise InputError("This script has a loop of its own.", "Run it with `python`.")
    from slicerl.driver.trainer import Trainer

    return Trainer(Experiment.of(config, None), has_sampler=sampler)


def _launch(experiment: Experiment) -> Run:
    from slicerl.driver import launch

    with ignoring_output_errors():
        return launch.train(experiment)
