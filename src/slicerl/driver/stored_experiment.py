"""The experiment of `slicerl eval RUN_DIR`, made from the settings that the run stored.

The directory may come from someone else. So a setting that runs code or contacts an address counts
only if the user repeats it as a flag.
"""

import json
import os
import re
import shlex

from slicerl import storage
from slicerl.checkpoints.origins import reference
from slicerl.config import settings
from slicerl.config.schema import SUPERVISED
from slicerl.driver.experiment import SUFFIXES, Experiment
from slicerl.envs.graders.spec import names_code
from slicerl.errors import InputError
from slicerl.redaction import REDACTED
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.rundir.untrusted import is_foreign_address, is_private

_INHERITED_SETTINGS = re.compile(
    r"seed|(env|sampling|eval|alarms|cluster)\.\w+|model\.(?!revision|base|name)\w+"
)
"""The names of the stored settings that an evaluation of a run takes over."""
_PROMPT_SETTINGS = ("env.system_prompt", "env.prompt_template", "model.template_args")
_REWARDS = {"env.grader", "env.reward_model"}
_RUNS_CODE = "runs code"
_WAS_REDACTED = "was stored without its secrets"


def of_run(name: str, overrides: settings.Flat) -> Experiment | None:
    """Returns the experiment that evaluates a run's checkpoint, with the run's stored settings.

    `name` is written as in `model.name`. The result is None if it does not name a run.
    """
    named = None if name.lower().endswith(SUFFIXES) else reference(name)
    if named is None:
        return None
    history = History.open(named.run_dir)
    last = max(history.starts, default=0)
    stored = history.settings_of_start(last)
    is_of_script = stored.get("env.type", "dataset") == "dataset" and not stored.get("env.train")
    if is_of_script and not overrides.keys() & {"env.grader", "env.type"}:
        raise InputError(
            f"The task of {named.run_dir} was defined by a script, and is not stored with it.",
            f"Run `slicerl eval SCRIPT --model.name {shlex.quote(name)}`.",
        )
    start = history.starts.get(last, {})
    if not start.get("is_graded", True) and not overrides.keys() & _REWARDS:
        raise InputError(
            f"{named.run_dir} was trained with no grader, so its replies have no score.",
            "Name one with --env.grader. `slicerl metrics` has its eval_loss or eval_teacher_kl.",
        )
    # A setting at its default is kept if the user wrote it, or a built-in task's own would win.
    written = {f"env.{own}" for own in start.get("env_written", ())}
    values = {}
    for setting, value in stored.items():
        known = settings.SETTINGS.get(setting)
        is_set = known and (value != known.default or setting in written)
        if is_set and _INHERITED_SETTINGS.fullmatch(setting) and setting not in overrides:
            values[setting] = value
    if values.get("env.reward_model") and stored.get("teacher.revision"):
        values["teacher.revision"] = stored["teacher.revision"]
    # Without this, each conversation's last reply would be part of its prompt.
    if stored.get("learner.algorithm") in SUPERVISED:
        values["learner.algorithm"] = stored["learner.algorithm"]
    template = values.get("model.chat_template", "none")
    if template != "none" and not _holds_template(str(template), history):
        del values["model.chat_template"]  # The checkpoint has a copy of the template.
    _check_flags(values, (values | overrides).get("env.type"), start, history.run_dir)
    return Experiment(values | {"run_dir": named.run_dir, "model.name": name} | overrides)


def _holds_template(path: str, history: History) -> bool:
    """Whether a file on this machine still holds the template that the run was trained with."""
    template = history.run.get("template")
    if not isinstance(template, str) or not os.path.isfile(path):
        return False
    return storage.read(os.path.abspath(path), 0, len(template.encode()) + 1) == template.encode()


def _check_flags(values: settings.Flat, env_type: object, start: Record, run_dir: str) -> None:
    """Raises InputError, with the flags to give, if stored values cannot be used as they are."""
    causes = []
    flags = []
    for name, value in values.items():
        if reason := _why_not_used(name, value, env_type, start, run_dir):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            causes.append(f"{name} {reason}")
            flags.append(f"--{name} {shlex.quote(text)}")
    if causes:
        raise InputError(
            f"Some settings are not taken from {run_dir}, since a run directory may come from "
            f"anyone and holds no secrets: {'; '.join(causes)}.",
            f"If you trust them, add these flags, with any secret put back: {' '.join(flags)}",
        )


def _why_not_used(
    name: str, value: object, env_type: object, start: Record, run_dir: str
) -> str | None:
    """Returns why a stored value must be given again, or None if it need not be."""
    if not value or name == "env.train":  # Those rows are not read.
        return None
    if name in start.get("redacted", ()) or REDACTED in str(value):
        return _WAS_REDACTED
    # The release that wrote env_written and no list of the redacted cut the URLs in prompts too.
    may_be_cut = "env_written" in start and "redacted" not in start
    if may_be_cut and name in _PROMPT_SETTINGS and "://" in str(value):
        return "was stored without the queries of its URLs"
    if name in ("model.trust_remote_code", "env.task"):
        return _RUNS_CODE
    if name == "env.grader" and names_code(str(value)):
        return _RUNS_CODE
    if name == "env.task_args" and env_type == "verifiers":
        return "can name code and addresses"
    for location in _locations(value) if name in ("env.eval", "env.reward_model") else ():
        if is_foreign_address(location, run_dir):
            return "names a web address"
        if is_private(location, run_dir):
            return "reads a hidden or a system folder"
    return None


def _locations(sources: object) -> list[str]:
    if isinstance(sources, dict):
        sources = list(sources.values())
    if isinstance(sources, list):
        return [location for source in sources for location in _locations(source)]
    return [str(sources)]
