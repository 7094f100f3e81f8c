"""Decides whether an experiment may resume the run in its directory, and names what has changed.

A run's identity is its model, data, seed and the tensors that it trains. A resume that differs in
any of that is refused, but `resume_with_changes` allows other data and another size of step. Its
settings and its fingerprint may change, unless it has finished.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from slicerl import storage
from slicerl.checkpoints import released, store
from slicerl.checkpoints.basis import (
    EARLIER_DEFAULTS,
    PARTS,
    basis_of_start,
    compared_parts,
    start_of,
    stored_value,
)
from slicerl.checkpoints.changes import COURSE, lesson_changes
from slicerl.checkpoints.fingerprint import content_hash
from slicerl.checkpoints.manager import check_no_work_is_lost
from slicerl.checkpoints.origins import Origin, RunModel, has_copy
from slicerl.config import Config, settings
from slicerl.errors import InputError
from slicerl.redaction import without_secrets
from slicerl.rundir.history import (
    History,
    checkpoint_versions,
    copy_folder,
    entry_name,
    incarnation_folder,
    incarnations,
)
from slicerl.rundir.records import Record, as_stored
from slicerl.types import Problem
from slicerl.weights.source import AdaptedSource, ModelSource
from slicerl.worker.job import Job

# For each key of an identity, how a message names the stored value.
_IDENTITY_WORDS = {
    "model": "another model ({model_name}, commit {model_commit})",
    "data": "other training data or prompts",
    "content": "other training data or prompts",
    "seed": "seed {seed}",
    "prompts_per_step": (
        "sampling.prompts_per_step {prompts_per_step}, which decides the order of the data"
    ),
    "lora": "other LoRA settings (rank and alpha: {lora})",
    "freeze": "learner.freeze {freeze}",
    "lora_targets": "learner.lora_targets {lora_targets}",
}
_TO_CHANGE_COURSE = (
    "To go on with this change, and keep the optimiser and the step, set resume_with_changes: true."
)
# The first release stored none of these keys.
_IDENTITY_DEFAULTS: Record = {"origin": None, "freeze": [], "lora_targets": None}
_OF_THE_WEIGHTS = ("model", "lora", "freeze", "lora_targets")
"""The keys of an identity that decide what a checkpoint's tensors mean."""
# Settings that a finished run may change: they do not decide its results, or its identity has them.
_NEUTRAL_SETTINGS = re.compile(
    r"steps|epochs|checkpoint_\w+|keep_\w+|profile_steps|(cluster|trackers)\.\w+"
    r"|alarms\.(?!top_reward)\w+|model\.(name|revision|base|trust_remote_code|kernels)"
    r"|env\.(train|grader_processes|max_open_episodes)|\w+\.(slots|tensor_parallel|microbatch_tokens)"
    r"|sampling\.cache_tokens|teacher\.slice"
    r"|learner\.(sequence_parallel|expert_parallel|offload_activations|keep_activations)"
)
_EVALUATION_SETTINGS = re.compile(r"eval\.\w+|env\.eval|alarms\.top_reward|the evaluation set")
_GRADER = ("the grader", "env.grader", "env.grader_timeout")
_UNNAMED_SETTINGS = ("run_dir", "resume_with_changes")
_LONGEST_VALUE = 120


@dataclass(frozen=True)
class SettingChange:
    """A setting or a part of the fingerprint, which differs between two starts of a run."""

    name: str
    values: tuple[object, object] | None = None
    """The old and the new value, or None where only a hash shows the change."""
    is_same_content: bool = False
    """Whether the setting only points to something that is as it was, such as a moved file."""
    detail: str = ""
    """What has changed in a part of the fingerprint, where that can be told."""

    def __str__(self) -> str:
        if self.values is None:
            return self.detail or f"{self.name} has changed"
        old, new = map(_abbreviated, self.values)
        return f"{self.name} was {old}, and is now {new}"


def kept_settings(run_dir: str) -> settings.Flat:
    """Returns the settings that a resume takes from its run, unless it gives them.

    The default of `keep_checkpoints` would delete checkpoints, and a default that has changed since
    the run began would change what it learns.
    """
    starts = _starts_with_settings(run_dir)
    if not starts:
        return {}
    last = settings.flatten(starts[-1]["config"])
    kept = {"keep_checkpoints": stored_value(last, "keep_checkpoints")}
    if _is_of_a_release(starts[0]):
        for name, default in EARLIER_DEFAULTS.items():
            if stored_value(last, name) == default:
                kept[name] = default
    return kept


def keeps_released_rows(config: Config) -> bool:
    """Whether the run reads its rows as release 0.1.0 did, which began it.

    It has to only as long as its data must not change.
    """
    starts = _starts_with_settings(config.run_dir)
    has_changed = any(start["config"].get("resume_with_changes") for start in starts)
    if has_changed or config.resume_with_changes:
        return False
    return any(map(_is_of_a_release, starts[:1]))


def check_resume(config: Config, identity: Record, basis: Record) -> list[InputError]:
    """Returns the reasons why this experiment cannot use its run_dir. It only reads."""
    run_dir = config.run_dir
    if not storage.exists(f"{run_dir}/run.json"):
        return _check_is_unused(run_dir)
    history = History.open(run_dir)
    if not history.rollout_files() and not checkpoint_versions(run_dir):
        return []  # A run that never finished a step has nothing to contradict.
    remedy = "Set it back to resume that run, or use a new run_dir."
    if checkpoint_versions(run_dir):
        remedy += f" To start the new one from this one's weights, set model.name: {run_dir}"
    if history.run.get("origin") and has_copy(run_dir, "model"):
        remedy += f"\nThe weights that it began with are kept in {copy_folder(run_dir, 'model')}."
    has_own_loop = identity.get("own_loop", False)
    if history.run.get("own_loop", False) != has_own_loop:
        made_by = "slicerl's own loop" if has_own_loop else "slicerl.open_trainer"
        cause = f"The run in {run_dir} was made by {made_by}, and only that can resume it."
        return [InputError(cause, remedy.replace("Set it back to resume that run, or use", "Use"))]
    errors = []
    for difference, name in _identity_differences(history, identity).items():
        cause = f"The run in {run_dir} was started with {difference}."
        if name not in COURSE:
            errors.append(InputError(cause, remedy))
        elif not config.resume_with_changes:
            errors.append(InputError(cause, f"{_TO_CHANGE_COURSE}\n{remedy}"))
    if errors:
        return errors

    listing = store.list_checkpoints(history)
    check_no_work_is_lost(history, listing)
    if has_own_loop:  # It ends when it likes, whatever `steps` says.
        return []
    made = listing.usable[0].step if listing.usable else 0
    if made > config.steps and config.epochs is not None:
        cause = f"epochs is {config.epochs:g}, but the run in {run_dir} is past that already."
        return [InputError(cause, "Raise epochs, set steps in its place, or use a new run_dir.")]
    if made > config.steps:
        cause = f"steps is {config.steps}, but the run in {run_dir} has already made {made}."
        return [InputError(cause, f"Set steps to {made} or more, or use a new run_dir.")]
    return _check_finished(history, config, basis) if made == config.steps else []


def identity(job: Job, problems: Sequence[Problem]) -> Record:
    """Returns what makes a run the same run, as run.json stores it."""
    learner = job.config.learner
    found = {
        **model_identity(job.source),
        **_base_identity(job),
        "data": released.problems_hash(problems),
        "content": content_hash(problems),
        "seed": job.config.seed,
        "prompts_per_step": job.config.sampling.prompts_per_step,
        "lora": job.lora and list(job.lora),
        "freeze": sorted(learner.freeze),
        "lora_targets": learner.lora_targets and sorted(learner.lora_targets),
    }
    return found | {"own_loop": True, "prompts_per_step": None} if job.has_own_loop else found


def other_weights(history: History, wanted: Record) -> str | None:
    """Says how a run's checkpoints differ in kind from those of an identity, if they do."""
    differences = _identity_differences(history, wanted).items()
    return next((words for words, name in differences if name in _OF_THE_WEIGHTS), None)


def model_identity(source: ModelSource) -> Record:
    """Returns the part of an identity that changes once another run's checkpoint is copied."""
    return {
        "model": source.fingerprint,
        "model_name": source.name,
        "model_commit": source.commit,
        "origin": source.origin.as_record() if isinstance(source, RunModel) else None,
    }


def _base_identity(job: Job) -> Record:
    """Returns where the model's base is. An export reads an adapter's base again."""
    if isinstance(job.source, AdaptedSource):
        return {"model_base": job.source.base.name, "base_commit": job.source.base.commit}
    return {"model_base": job.config.model.base}


def changes(history: History, config: Config, basis: Record) -> list[SettingChange]:
    """Returns what has changed since the run was last started."""
    now = settings.flatten(as_stored(settings.as_record(config)))
    return _changes(history, max(history.starts, default=0), now, basis)


def changes_between(history: History, earlier: int, later: int) -> list[SettingChange]:
    """Returns what changed from the start of one incarnation to that of another."""
    basis = basis_of_start(history, later)
    return _changes(history, earlier, history.settings_of_start(later), basis)


def is_evaluated(history: History, version: int) -> bool:
    """Whether a version has an evaluation. One that tripped an alarm is made again."""
    records = history.evaluations()
    return any(record["version"] == version and not record.get("alarm") for record in records)


def _check_is_unused(run_dir: str) -> list[InputError]:
    """Refuses a directory with no run.json in which a run would overwrite something."""
    # A start that was cut off before run.json leaves base/, origins/ and an incarnation.
    folders = {"checkpoints"} if incarnations(run_dir) else {"base", "checkpoints", "origins"}
    return [
        InputError(
            f"{run_dir} holds {name}/ but no slicerl run: there is no run.json.",
            "Use a new run_dir, or restore that file from a copy.",
        )
        for name in sorted(folders.intersection(storage.names(run_dir)))[:1]
    ]


def _check_finished(history: History, config: Config, basis: Record) -> list[InputError]:
    """Refuses changed settings for a finished run, whose results would pass for theirs."""
    # The last start may have made nothing, so these are the starts whose results would be shown.
    now = settings.flatten(as_stored(settings.as_record(config)))
    found = _changes(history, start_of(history, config.steps), now, basis)
    evaluator = _evaluator(history, config.steps)
    # Without an evaluation, one is still to come and follows the new settings.
    found = [change for change in found if not _EVALUATION_SETTINGS.fullmatch(change.name)]
    if evaluator:
        # The remedy for an evaluation that tripped an alarm is another grader.
        found = [change for change in found if change.name not in _GRADER]
    if evaluator and is_evaluated(history, config.steps):
        found += [
            change for change in _changes(history, evaluator, now, basis) if change not in found
        ]
    unmet = [change for change in found if not change.is_same_content]
    unmet = [change for change in unmet if not _NEUTRAL_SETTINGS.fullmatch(change.name)]
    if not unmet:
        return []
    cause = (
        f"The run in {config.run_dir} has made its {config.steps} steps already, so nothing was "
        f"trained with these settings: {'; '.join(map(str, unmet))}."
    )
    length = "steps" if config.epochs is None else "epochs"
    return [InputError(cause, f"Use a new run_dir, or a larger `{length}` to go on with them.")]


def _evaluator(history: History, version: int) -> int | None:
    """Returns the incarnation that last evaluated this version of the weights, if any did."""
    name = f"evals/{entry_name('evals', version)}"
    for number in reversed(history.starts):
        is_current = history.last_version(number) >= version
        if is_current and storage.exists(f"{incarnation_folder(history.run_dir, number)}/{name}"):
            return number
    return None


def _identity_differences(history: History, wanted: Record) -> dict[str, str]:
    """Maps words for what the stored run has, wherever `wanted` differs, to the identity's key."""
    stored = _IDENTITY_DEFAULTS | {"content": wanted["content"]} | history.run
    if stored["origin"]:
        origin = Origin(**stored["origin"])
        stored["model_name"] = str(origin)
        is_to_be_copied = wanted["origin"] and not wanted["model"]  # So it has no fingerprint.
        is_namesake = is_to_be_copied and origin.is_like(Origin(**wanted["origin"]))
        if is_namesake and not has_copy(history.run_dir, "model"):
            stored["model"] = wanted["model"]  # It is compared once the copy is made again.
    return {
        change.format(**stored).replace(", commit None", ""): name
        for name, change in _IDENTITY_WORDS.items()
        if stored[name] != wanted[name]
    }


def _changes(
    history: History, incarnation: int, now: settings.Flat, basis: Record
) -> list[SettingChange]:
    before = history.settings_of_start(incarnation)
    if not before:
        return []
    earlier = basis_of_start(history, incarnation)
    compared = compared_parts(earlier, basis)
    changed = {name: PARTS[name] for name in compared if not compared[name]}
    is_released = _is_of_a_release(history.starts[incarnation])
    # A release's hashes see too little to vouch for a setting.
    vouched = {name for part in compared for name in PARTS[part].settings if not is_released}
    vouched -= {name for part in changed.values() for name in part.settings}
    found = []
    for name, new in now.items():
        old = stored_value(before, name)
        is_same = old == new or (is_released and _without_queries(old) == _without_queries(new))
        if not is_same and name not in _UNNAMED_SETTINGS:
            found.append(SettingChange(name, (old, new), is_same_content=name in vouched))
    named = {change.name for change in found}
    details = lesson_changes(earlier, basis)
    of_parts = []
    for name, part in changed.items():
        if name in details:
            of_parts += [SettingChange(part.words, detail=detail) for detail in details[name]]
        elif name == "data" or named.isdisjoint(part.settings):
            of_parts.append(SettingChange(part.words))
    return found + list(dict.fromkeys(of_parts))


def _starts_with_settings(run_dir: str) -> list[Record]:
    if not storage.exists(f"{run_dir}/run.json"):
        return []
    return [start for start in History.open(run_dir).starts.values() if start["config"]]


def _is_of_a_release(start: Record) -> bool:
    """Whether release 0.1.0 or an earlier one made this start."""
    return "hashes" not in start.get("basis", {})


def _without_queries(value: object) -> object:
    """The releases cut the login and the query off every URL, even one inside a prompt."""
    if isinstance(value, dict):
        return {key: _without_queries(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_queries, value))
    return without_secrets(value) if isinstance(value, str) else value


def _abbreviated(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]} [...] {text[-half:]}"
