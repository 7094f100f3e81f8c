"""Compares stored fingerprints: what differs between two, and whether their scores can be compared.

A start or an evaluation stores its fingerprint as its `basis`. A part that one side lacks is not
known to differ: that side is older than the part, or has no such thing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from slicerl.checkpoints.changes import first_identity, lessons_in
from slicerl.config import settings
from slicerl.rundir.history import History
from slicerl.rundir.records import Record

EARLIER_DEFAULTS: settings.Flat = {
    "env.limit_reward": 0.0,
    "alarms.top_reward": 1.0,
    "env.prefill": True,
}
"""The defaults up to release 0.1.0 that have changed since. A run from then keeps them."""


class Part(NamedTuple):
    """One hash of a fingerprint: how a message names it, and the settings that point to it."""

    words: str
    settings: tuple[str, ...] = ()


PARTS = {
    "problems": Part("the evaluation set", ("env.eval",)),
    "eval_rows": Part("the evaluation set", ("env.eval",)),
    "data": Part("the training data", ("env.train",)),
    "train_rows": Part("a column of the training data"),
    "grader": Part("the grader", ("env.grader",)),
    "tools": Part("a tool"),
    "mixture": Part("the mixture"),
    "template": Part("the chat template", ("model.chat_template",)),
    "teacher": Part("the teacher", ("teacher.name", "teacher.revision", "teacher.base")),
    "reward_model": Part("the reward model", ("env.reward_model", "teacher.revision")),
    "loss": Part("learner.loss", ("learner.loss",)),
    "advantages": Part("learner.advantages", ("learner.advantages",)),
    "optimizer": Part("learner.optimizer", ("learner.optimizer",)),
}
OF_EACH_LESSON = ("grader", "tools")
"""The parts that each lesson has a hash of too."""
# An evaluation takes these from `sampling`, unless it has its own.
_OVERRIDDEN = ("temperature", "max_new_tokens")
_EVALUATION_SETTINGS = ("eval.temperature", "eval.max_new_tokens", "eval.top_p", "eval.top_k")
_PASS_SETTINGS = ("alarms.top_reward", "eval.pass_metric")
_EPISODE_SETTINGS = (
    *("sampling.temperature", "sampling.max_new_tokens", "sampling.thinking_tokens"),
    *("sampling.max_turns", "sampling.max_episode_tokens", "sampling.stop", "sampling.ignore_eos"),
    *("sampling.quantize_weights", "sampling.quantize_cache"),
    *("model.template_args", "env.limit_reward", "env.reward_model_weight", "learner.dpo_beta"),
)


class Bases:
    """Numbers the bases of one metric's scores. Scores with the same number can be compared."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._known: list[Record] = []

    def number(self, basis: Record | None) -> int:
        basis = basis or {}
        for number, known in reversed(list(enumerate(self._known))):
            if not score_differences(known, basis, self._metric):
                self._known[number] = (
                    known | basis
                )  # The newer may have parts that the older lacks.
                return number
        self._known.append(basis)
        return len(self._known) - 1


def compared_parts(before: Record, after: Record) -> dict[str, bool]:
    """Returns whether each part that both fingerprints have is the same in them."""
    old, new = lessons_in(before), lessons_in(after)
    if "hashes" in before and "hashes" in after:
        before, after = before["hashes"], after["hashes"]
    same = {name: before[name] == after[name] for name in PARTS if name in before and name in after}
    # A lesson that comes or goes is a change of the data, and not of the others' graders.
    if old.keys() != new.keys() and (common := old.keys() & new.keys()):
        for part in OF_EACH_LESSON:
            same[part] = all(old[name][part] == new[name][part] for name in common)
    return same


def score_differences(before: Record, after: Record, metric: str = "eval_reward") -> list[str]:
    """Names whatever makes a metric measure something else under the two fingerprints."""
    is_evaluation = metric.startswith(("eval_", "eval/"))
    parts = {"grader", "tools", "reward_model"}
    parts |= {"problems", "eval_rows"} if is_evaluation else {"data", "train_rows", "mixture"}
    if metric.endswith("teacher_kl"):
        parts.add("teacher")
    if metric.startswith("loss"):
        parts |= {"loss", "advantages", "teacher"}
    if before.get("hashes", {}).get("model") == after.get("hashes", {}).get("model"):
        parts.add("template")  # Two models may each have their own.
    compared = compared_parts(before, after)
    if not compared.get("data", True):
        parts.discard("train_rows")
    found = [PARTS[name].words for name in compared if name in parts and not compared[name]]
    if before.get("settings") and after.get("settings"):
        found += _setting_differences(before["settings"], after["settings"], is_evaluation)
        for name in _PASS_SETTINGS if "pass@" in metric else ():
            if stored_value(before["settings"], name) != stored_value(after["settings"], name):
                found.append(name)
    return list(dict.fromkeys(found))


def score_settings(flat: Mapping[str, object]) -> settings.Flat:
    """Returns those of a start's stored settings that decide a score."""
    names = _EVALUATION_SETTINGS + _EPISODE_SETTINGS + _PASS_SETTINGS
    return {name: stored_value(flat, name) for name in names}


def stored_value(flat: Mapping[str, object], name: str) -> object:
    """Returns a setting of a start. One that is newer than the run had its first default."""
    default = settings.SETTINGS[name].default if name in settings.SETTINGS else None
    return flat.get(name, EARLIER_DEFAULTS.get(name, default))


def start_of(history: History, version: int) -> int:
    """Returns the incarnation that made this version of the weights, or 0 if that is not known."""
    earlier = (
        number for number, start in history.starts.items() if start["step"] < max(version, 1)
    )
    return max(earlier, default=0)


def basis_of_step(history: History, step: int) -> Record:
    """Returns the fingerprint under which a step was made."""
    return basis_of_start(history, start_of(history, step + 1))


def basis_of_start(history: History, incarnation: int) -> Record:
    """Returns a start's fingerprint. If it names no data, that was the run's first."""
    basis = history.starts.get(incarnation, {}).get("basis", {})
    return {"data": first_identity(history.run)["data"]} | basis


def _setting_differences(old: settings.Flat, new: settings.Flat, is_evaluation: bool) -> list[str]:
    names = _EPISODE_SETTINGS + (_EVALUATION_SETTINGS if is_evaluation else ())
    values = {name: [stored_value(side, name) for side in (old, new)] for name in names}
    for name in _OVERRIDDEN if is_evaluation else ():
        own = values[f"eval.{name}"]
        if own != [None, None]:
            pairs = zip(own, values.pop(f"sampling.{name}"), strict=True)
            values[f"eval.{name}"] = [usual if one is None else one for one, usual in pairs]
    return [name for name, (before, after) in values.items() if before != after]
