"""The two ways to train from Python."""

import sys

from slicerl.cli import run_script
from slicerl.driver.experiment import Experiment, Given, hand_over_if_loading
from slicerl.envs.protocol import Environment
from slicerl.monitor.output import forgiving_output


def train(config: Given, env: Environment | None = None) -> None:
    """Checks the experiment, then trains. `config` is a `Config`, or a mapping in its shape.

    Raises InputError for wrong input, AlarmError for an alarm, and RunError if the run is stopped.
    """
    hand_over_if_loading(config, env)
    _launch(Experiment.of(config, env))


def main(config: Given, env: Environment | None = None) -> None:
    """Like `train`, with the command line's flags on top. A failure is a message and an exit."""
    hand_over_if_loading(config, env)
    run_script(sys.argv, lambda overrides: _launch(Experiment.of(config, env, overrides)))


def _launch(experiment: Experiment) -> None:
    from slicerl.driver import launch

    with forgiving_output():
        launch.train(experiment)
