"""Asynchronous reinforcement learning for language models.

These names are the public API, with the graders in `slicerl.envs.graders`.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from slicerl.config import (
    AlarmConfig,
    ClusterConfig,
    Config,
    EnvConfig,
    EvalConfig,
    LearnerConfig,
    ModelConfig,
    ReplayConfig,
    SamplingConfig,
    TeacherConfig,
    TrackerConfig,
)
from slicerl.errors import (
    AlarmError,
    GradingError,
    InputError,
    LearnerLostError,
    LimitError,
    RunError,
)

if TYPE_CHECKING:
    from slicerl.api import Datum as Datum
    from slicerl.api import main as main
    from slicerl.api import open_trainer as open_trainer
    from slicerl.api import train as train
    from slicerl.checkpoints.load import load_model as load_model
    from slicerl.driver.run import Run as Run
    from slicerl.driver.run import open_run as open_run
    from slicerl.driver.scripted import play_scripted as play_scripted
    from slicerl.driver.trainer import Trainer as Trainer
    from slicerl.envs.code.task import Code as Code
    from slicerl.envs.code.task import run_tests as run_tests
    from slicerl.envs.dataset import Dataset as Dataset
    from slicerl.envs.mixture import Lesson as Lesson
    from slicerl.envs.mixture import Mixture as Mixture
    from slicerl.envs.protocol import Environment as Environment
    from slicerl.envs.protocol import Outcome as Outcome
    from slicerl.envs.protocol import Policy as Policy
    from slicerl.envs.tasks import make_env as make_env
    from slicerl.envs.tools import reply_with_tools as reply_with_tools
    from slicerl.types import Problem as Problem
    from slicerl.types import Score as Score

# Levanter imports GitPython, which by default refuses to be imported on a host that has no git.
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")

# Imported on first use, since the command line and every grader process pass through this file.
_LAZY = {
    "main": "api",
    "train": "api",
    "open_trainer": "api",
    "Datum": "api",
    "Trainer": "driver.trainer",
    "load_model": "checkpoints.load",
    "Run": "driver.run",
    "open_run": "driver.run",
    "play_scripted": "driver.scripted",
    "Dataset": "envs.dataset",
    "Environment": "envs.protocol",
    "Outcome": "envs.protocol",
    "Policy": "envs.protocol",
    "Lesson": "envs.mixture",
    "Mixture": "envs.mixture",
    "make_env": "envs.tasks",
    "reply_with_tools": "envs.tools",
    "Code": "envs.code.task",
    "run_tests": "envs.code.task",
    "Problem": "types",
    "Score": "types",
}

__all__ = [
    "AlarmConfig",
    "AlarmError",
    "ClusterConfig",
    "Config",
    "EnvConfig",
    "EvalConfig",
    "GradingError",
    "InputError",
    "LearnerConfig",
    "LearnerLostError",
    "LimitError",
    "ModelConfig",
    "ReplayConfig",
    "RunError",
    "SamplingConfig",
    "TeacherConfig",
    "TrackerConfig",
]
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'slicerl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"slicerl.{_LAZY[name]}"), name)
