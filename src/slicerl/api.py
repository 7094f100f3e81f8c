"""The two ways to train from Python."""

import sys
from collections.abc import Mapping
from typing import Any

from slicerl.cli import settings_help, with_exit_status
from slicerl.config import Config
from slicerl.driver.experiment import Experiment, hand_over_if_loading
from slicerl.envs.protocol import Environment


def train(config: Config | Mapping[str, Any], env: Environment | None = None) -> None:
    """Checks the experiment, then trains. Raises InputError for wrong input, and AlarmError for an alarm."""
    hand_over_if_loading(config, env)
    _launch(Experiment.of(config, env))


def main(config: Config | Mapping[str, Any], env: Environment | None = None) -> None:
    """Like `train`, with flags from the command line on top, and failures as a message and an exit status."""
    hand_over_if_loading(config, env)
    if {"-h", "--help"}.intersection(sys.argv[1:2]):
        print(settings_help())
        return
    with_exit_status(lambda: _launch(Experiment.of(config, env, sys.argv[1:])))


def _launch(experiment: Experiment) -> None:
    from slicerl.driver import launch

    launch.train(experiment)
