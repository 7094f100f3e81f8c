"""An experiment: settings from a YAML file or a script, flags on top, and perhaps an env."""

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

# What a built-in task needs to be learned. These yield to whatever is set, and a Config sets all.
_RECIPES: dict[str, settings.Flat] = {
    "arithmetic": {
        "run_dir": "runs/arithmetic",
        "steps": 60,
        "sampling.max_prompt_tokens": 128,
        "sampling.max_new_tokens": 16,
        "learner.learning_rate": 1e-5,
        "eval.samples": 4,
    },
}

_loading: ContextVar[bool] = ContextVar("loading", default=False)


@dataclass(frozen=True)
class Experiment:
    """The settings are not checked yet, so that their faults are reported with all the others."""

    values: settings.Flat
    env: Environment | None = None
    on_step: OnStep | None = None
    folder: str | None = None
    """Where its file lies, if that is on this machine."""

    @staticmethod
    def of(
        config: Given,
        env: Environment | None,
        overrides: settings.Flat | None = None,
        on_step: OnStep | None = None,
    ) -> "Experiment":
        if not isinstance(config, Config | Mapping):
            raise InputError(
                f"The config is {config!r:.60}.",
                "Make it a slicerl.Config, or a mapping of settings.",
            )
        if on_step is not None and not callable(on_step):
            raise InputError(f"on_step is {on_step!r:.60}.", "Give a function of a step's metrics.")
        values = settings.flatten(config, only_written=True) | (overrides or {})
        is_set = settings.flatten(config)
        for name, value in _RECIPES.get(str(values.get("env.type")), {}).items():
            if name not in is_set:
                values.setdefault(name, value)
        return Experiment(values, env, on_step)


@dataclass
class _Handover(BaseException):
    """Carries what a script passed to `slicerl.main` out to the command that is loading it."""

    config: Given
    env: Environment | None
    on_step: OnStep | None


def hand_over_if_loading(config: Given, env: Environment | None, on_step: OnStep | None) -> None:
    if _loading.get():
        raise _Handover(config, env, on_step)


def load(path: str | None, overrides: settings.Flat | None = None) -> Experiment:
    if path is None:
        return Experiment.of({}, None, overrides)
    if not path.lower().endswith(SUFFIXES):
        raise _no_experiment(path)
    try:
        data = storage.read(path, 0, parsing.MOST_BYTES + 1)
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


def _no_experiment(path: str) -> InputError:
    from slicerl.checkpoints.origins import is_run

    remedy = "Give a Python script (.py) or a YAML file (.yaml)."
    if is_run(path):
        remedy += f" The run's own resumes it, and `--model.name {path}` starts from its weights."
    return InputError(f"{path} is not an experiment.", remedy)


def _run_script(path: str) -> _Handover:
    if not storage.is_local(path):
        raise InputError(
            f"The script {path} is not on this machine.", "Copy it here, or use a YAML file."
        )
    sys.path.insert(0, str(Path(path).resolve().parent))
    token = _loading.set(True)
    try:
        # Under a name that cannot be imported, so that its classes travel to the workers by value.
        names = runpy.run_path(path, run_name="__experiment__")
    except _Handover as handover:
        return handover
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{_place(path, error)} raised {type(error).__name__}: {error}",
            f"Correct the script. `python {path}` shows the whole traceback.",
        ) from error
    finally:
        _loading.reset(token)
    if "config" not in names:
        raise InputError(
            f"{path} defines no `config`.", "Add `config = slicerl.Config(...)` at its top level."
        )
    on_step = names.get("on_step")
    return _Handover(names["config"], names.get("env"), on_step if callable(on_step) else None)


def _place(script: str, error: Exception) -> str:
    """The script's last line that led to the error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == script:
            return f"{script}, line {frame.lineno}"
    return script
