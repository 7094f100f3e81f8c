"""The experiment of test_jobs.py. One step outlasts the 3 s that Ray gives a stopped job."""

import dataclasses
import os
import time
from pathlib import Path

import slicerl
from benchmarks.faults_experiment import Letters, make_config

SIGNALS = Path(os.environ["FAULT_SIGNALS"])


def advantages(rewards):
    if (SIGNALS / "hold").exists():
        (SIGNALS / "hold").rename(SIGNALS / "held")
        while not (SIGNALS / "stopped").exists():
            time.sleep(0.1)
        time.sleep(6)
    return rewards - rewards.mean()


if __name__ == "__main__":
    config = make_config(SIGNALS)
    learner = dataclasses.replace(config.learner, advantages=advantages)
    slicerl.main(dataclasses.replace(config, learner=learner), Letters(SIGNALS))
