"""Loads an experiment from a YAML file, a script or Python objects, with flags on top."""

import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slicerl import storage
from slicerl.config import Config, parsing, settings
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError

type Given = Config | Mapping[str, Any]
type OnStep = Callable[[dict[str, Any]], object]

SUFFIXES = (".py", ".yaml", ".yml", ".json")

_TASK_DEFAULTS: dict[str, settings.Flat] = {
    "arithmetic": {
        "run_dir": "runs/arithmetic",
        "steps": 60,
        "sampling.max_prompt_tokens": 128,
        "sampling.max_new_tokens": 16,
        "learner.learning_rate": 1e-5,
        "eval.samples": 4,
    },
}
"""The settings with which a built-in task is learned. The user's own win, and a Config sets all."""

_loading: ContextVar[bool] = ContextVar("loading", default=False)
"""Whether a command is running a script only to read its experiment."""


@dataclass(frozen=True)
class Experiment:
    """A run as the user described it: settings by their dotted names, and perhaps an environment.

    The settings are not checked yet, so that their errors can be reported with all the others.
    """

    values: settings.Flat
    env: Environment | None = None
    on_step: OnStep | None = None
    folder: str | None = None
    """The folder of its file, if that is on this machine."""

    @staticmethod
    def of(
        config: Given,
        env: Environment | None,
        overrides: settings.Flat | None = None,
        on_step: OnStep | None = None,
    ) -> "Experiment":
        """Returns the experiment of a `Config` or a mapping, with the overrides on top."""
        if not isinstance(config, Config | Mapping):
            raise InputError(
                f"The config is {config!r:.60}.",
                "Make it a slicerl.Config, or a mapping of settings.",
            )
        if on_step is not None and not callable(on_step):
            raise InputError(f"on_step is {on_step!r:.60}.", "Give a function of a step's metrics.")
        values = settings.flatten(config, only_written=True) | (overrides or {})
        is_set = set(settings.flatten(config))
        if _optimizer_sets_the_rate(values):
            is_set.add("learner.learning_rate")
        for name, value in _TASK_DEFAULTS.get(str(values.get("env.type")), {}).items():
            if name not in is_set:
                values.setdefault(name, value)
        return Experiment(values, env, on_step)


@dataclass
class _ScriptExperiment(BaseException):
    """What a script defines. `slicerl.main` raises it, to leave a script that is being loaded."""

    config: Given
    env: Environment | None
    on_step: OnStep | None


def is_loading() -> bool:
    """Returns whether a command is running this script only to read its experiment."""
    return _loading.get()


def hand_over_if_loading(config: Given, env: Environment | None, on_step: OnStep | None) -> None:
    """Ends the script and gives these to `load`, if that is what runs the script."""
    if is_loading():
        raise _ScriptExperiment(config, env, on_step)


def load(path: str | None, overrides: settings.Flat | None = None) -> Experiment:
    """Reads an experiment from a file. With no path, it has only the overrides."""
    if path is None:
        return Experiment.of({}, None, overrides)
    if not path.lower().endswith(SUFFIXES):
        raise _no_experiment(path)
    try:
        data = storage.read(path, 0, parsing.MAX_BYTES + 1)
    except OSError as error:
        reason = error.strerror or "no such file"
        raise InputError(
            f"Cannot read the experiment {path}: {reason}.", "Check the path."
        ) from error
    if path.lower().endswith(".py"):
        script = _run_script(path)
        experiment = Experiment.of(script.config, script.env, overrides, script.on_step)
    else:
        experiment = Experiment.of(settings.from_yaml(path, data), None, overrides)
    return replace(experiment, folder=str(Path(path).parent) if storage.is_local(path) else None)


def _optimizer_sets_the_rate(values: settings.Flat) -> bool:
    """Returns whether `learner.optimizer` is an object, or a mapping with a rate of its own."""
    if f"{settings.OPTIMIZER}.learning_rate" in values:
        return True
    optimizer = values.get(settings.OPTIMIZER)
    if isinstance(optimizer, str | Mapping):
        return "learning_rate" in (settings.optimizer_fields(optimizer) or {})
    return optimizer is not None


def _no_experiment(path: str) -> InputError:
    from slicerl.checkpoints.origins import is_run

    remedy = "Give a Python script (.py) or a YAML file (.yaml)."
    if is_run(path):
        remedy += f" The run's own resumes it, and `--model.name {path}` starts from its weights."
    return InputError(f"{path} is not an experiment.", remedy)


def _run_script(path: str) -> _ScriptExperiment:
    """Runs a script until it calls `slicerl.main`, or else takes its `config` and `env`."""
    if not storage.is_local(path):
        raise InputError(
            f"The script {path} is not on this machine.", "Copy it here, or use a YAML file."
        )
    sys.path.insert(0, str(Path(path).resolve().parent))
    token = _loading.set(True)
    try:
        # The name cannot be imported, so cloudpickle sends the script's classes by value.
        names = runpy.run_path(path, run_name="__experiment__")
    except _ScriptExperiment as script:
        return script
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{_error_location(path, error)} raised {type(error).__name__}: {error}",
            f"Correct the script. `python {path}` shows the whole traceback.",
        ) from error
    finally:
        _loading.reset(token)
    if "config" not in names:
        raise InputError(
            f"{path} defines no `config`.", "Add `config = slicerl.Config(...)` at its top level."
        )
    on_step = names.get("on_step")
    return _ScriptExperiment(
        names["config"], names.get("env"), on_step if callable(on_step) else None
    )


def _error_location(script: str, error: Exception) -> str:
    """Returns the script's name, with its last line in the error's traceback."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == script:
            return f"{script}, line {frame.lineno}"
    return script
