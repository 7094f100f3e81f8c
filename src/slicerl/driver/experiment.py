"""An experiment is settings from a YAML file or a Python script, flags on top, and perhaps an environment."""

import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from slicerl import storage
from slicerl.config import Config, settings
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError

# What a built-in task needs to be learned. They stand in for the defaults, so they yield to whatever is set.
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
    """The settings are not checked yet, so that their faults can be reported with all the others."""

    values: settings.Flat
    env: Environment | None = None

    @staticmethod
    def of(
        config: Config | Mapping[str, Any], env: Environment | None, flags: Sequence[str] = ()
    ) -> "Experiment":
        if not isinstance(config, Config | Mapping):
            raise InputError(
                f"The config is {config!r:.60}.",
                "Make it a slicerl.Config, or a mapping of settings.",
            )
        values = settings.flatten(config) | settings.from_flags(flags)
        return Experiment(_RECIPES.get(str(values.get("env.type")), {}) | values, env)


class _Handover(BaseException):
    """Carries what a script passed to `slicerl.main` out to the command that is loading it."""


def hand_over_if_loading(config: Any, env: Any) -> None:
    if _loading.get():
        raise _Handover(config, env)


def load(path: str | None, flags: Sequence[str]) -> Experiment:
    if path is None:
        return Experiment.of({}, None, flags)
    if not path.lower().endswith((".py", ".yaml", ".yml", ".json")):
        raise InputError(
            f"{path} is not an experiment.", "Give a Python script (.py) or a YAML file (.yaml)."
        )
    try:
        data = storage.read(path)
    except OSError as error:
        raise InputError(
            f"Cannot read the experiment {path}: {error.strerror or 'no such file'}.",
            "Check the path.",
        ) from error
    config, env = (
        _run_script(path) if path.lower().endswith(".py") else (_parse_yaml(path, data), None)
    )
    return Experiment.of(config, env, flags)


class _SettingsLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        # YAML would take the rest of `End with #### 5` for a comment, and drop it in silence.
        if self.prefix(2) == "##" and self.line == token.end_mark.line:
            raise yaml.MarkedYAMLError(
                problem="the text would be cut off at ##", problem_mark=token.end_mark
            )
        return token


def _parse_yaml(path: str, data: bytes) -> Mapping[str, Any]:
    try:
        values = yaml.load(data, _SettingsLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        remedy = "Save it as UTF-8, indent with spaces, and quote text that holds a colon or a #."
        raise InputError(f"{where} is not valid YAML: {problem}.", remedy) from error
    if not isinstance(values, Mapping | None):
        raise InputError(f"{path} does not hold settings.", "Write one `name: value` on each line.")
    return values or {}


def _run_script(path: str) -> tuple[Any, Any]:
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
        return handover.args[0], handover.args[1]
    except InputError:
        raise
    except Exception as error:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == path
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        remedy = f"Correct the script. `python {path}` shows the whole traceback."
        raise InputError(f"{where} raised {type(error).__name__}: {error}", remedy) from error
    finally:
        _loading.reset(token)
    if "config" not in names:
        raise InputError(
            f"{path} defines no `config`.", "Add `config = slicerl.Config(...)` at its top level."
        )
    return names["config"], names.get("env")
