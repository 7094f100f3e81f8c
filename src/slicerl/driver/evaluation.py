"""`slicerl eval`: scores a model on the evaluation split, alone or against another."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping

from slicerl import storage
from slicerl.checkpoints.export import borrowed_weights
from slicerl.checkpoints.fingerprint import fingerprint
from slicerl.checkpoints.origins import RunModel
from slicerl.concurrency import run_blocking
from slicerl.config import LearnerConfig
from slicerl.driver.experiment import Experiment
from slicerl.driver.launch import check_or_raise, open_runtime
from slicerl.errors import InputError
from slicerl.monitor import comparison
from slicerl.monitor.alarms import warn_of_weak_scores
from slicerl.monitor.metrics import mean_of_sets, set_name, stderr_of_sets
from slicerl.monitor.progress import describe_evaluation, showing_logs
from slicerl.monitor.text import format_number, ungraded_note
from slicerl.preflight.check import Findings
from slicerl.redaction import redacted, remember_secrets
from slicerl.rundir.records import Record
from slicerl.weights.source import takes_base

type Rewards = Mapping[str, float | None]
"""Each problem's mean reward, by its id."""

_MOST_RESULT_BYTES = 2**30
_WORST_SHOWN = 5
_NOT_COMPARABLE = (
    "These scores are not comparable unless both were sampled alike, and the saved result does not "
    "say how it was. To be sure, give --against that model's name."
)

log = logging.getLogger(__name__)


def evaluate(experiment: Experiment, against: str | None = None) -> Record:
    """Evaluates the experiment's model, and returns the record that `--json` prints.

    `against` is a model to compare with, or a JSON file that holds such a record.
    """
    with showing_logs():
        found = check_or_raise(experiment, trains=False)
        if against is None:
            return _run_evaluation(found)
        if against.lower().endswith(".json"):
            other = _read_result(against, found)
        else:
            values = experiment.values | {"model.name": against}
            if not takes_base(against):
                values |= {"model.revision": None, "model.base": None}
            other = _run_evaluation(
                check_or_raise(dataclasses.replace(experiment, values=values), trains=False)
            )
        result = _run_evaluation(found)
        other.pop("examples", None)
        difference = _difference(other, result, found)
        # Release 0.1.0 did not store how it sampled.
        difference["comparable"] = "settings" in other["basis"]
        return result | {"against": other, "difference": difference}


def describe(result: Record) -> str:
    """Returns a result of `evaluate` as text for the terminal."""
    lines = [describe_evaluation(result)]
    for name, scores in result.get("sets", {}).items():
        lines.append(f"\n{name}: {describe_evaluation(scores)}")
    if "against" not in result:
        return "\n".join(lines)
    other = result["against"]
    difference = result["difference"]
    reward = format_number(other["reward"])
    if note := ungraded_note(other):
        reward += f" ({note})"
    lines.append(f"\nAgainst {other['model']}, with reward {reward}:")
    if not difference["comparable"]:
        lines.append(f"  {_NOT_COMPARABLE}")
    lines.append(f"  {_difference_line(difference)}")
    for name, own in difference.get("sets", {}).items():
        lines.append(f"  {name}: {_difference_line(own)}")
    changes = difference["by_problem"]
    worst = sorted((problem for problem in changes if changes[problem] < 0), key=changes.get)
    for problem in worst[:_WORST_SHOWN]:
        old = format_number(other["by_problem"][problem])
        new = format_number(result["by_problem"][problem])
        lines.append(f"  problem {problem} fell from {old} to {new}")
    return "\n".join(lines)


def _run_evaluation(found: Findings) -> Record:
    assert found.job and found.env is not None
    config = found.job.config
    remember_secrets(config.env.task_args)
    problems = found.problems["eval"]
    # The sampler is sized by the batch, and here the batch is the whole evaluation.
    size = max(2, config.eval.samples)
    prompts = math.ceil(len(problems) * config.eval.samples / size)
    sampling = dataclasses.replace(config.sampling, group_size=size, prompts_per_step=prompts)
    config = dataclasses.replace(
        config, sampling=sampling, learner=LearnerConfig(), profile_steps=[]
    )
    source = found.job.source
    name = str(source.origin) if isinstance(source, RunModel) else config.model.name
    about = {"model": name, "basis": fingerprint(found.job, found.env, problems)}
    log.info("Evaluating %s on %d problems.", name, len(problems))
    job = dataclasses.replace(found.job, config=config, has_sampler=True)
    with borrowed_weights(job) as job, open_runtime(config) as runtime:
        record = run_blocking(runtime.evaluate(job, found.env, problems))
    warn_of_weak_scores(config, record)
    kept = {key: record[key] for key in ("sets", "by_problem", "examples") if key in record}
    return redacted(record["scores"] | about | kept)


def _read_result(path: str, found: Findings) -> Record:
    """Reads a saved result, and refuses one that cannot be compared before anything is sampled."""
    assert found.job and found.env is not None
    remedy = "Save one with `slicerl eval EXPERIMENT --json > FILE.json`, or name a model."
    try:
        result = json.loads(storage.read(path, 0, _MOST_RESULT_BYTES))
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror or 'no such file'}."
        raise InputError(cause, remedy) from error
    except (ValueError, RecursionError):
        result = None
    if not _is_result(result):
        raise InputError(f"{path} is not a result of `slicerl eval --json`.", remedy)
    problems = found.problems["eval"]
    if not any(problem.id in result["by_problem"] for problem in problems):
        raise InputError(
            f"{path} has none of this experiment's evaluation problems.",
            "Evaluate both models on the same set, under the same name.",
        )
    comparison.check_comparable(path, result["basis"], fingerprint(found.job, found.env, problems))
    return result


def _is_result(result: object) -> bool:
    kinds = {"model": str, "basis": dict, "by_problem": dict, "reward": int | float | None}
    kinds |= dict.fromkeys(("problems", "episodes", "ungraded"), int)
    if not isinstance(result, dict) or not result.keys() >= kinds.keys():
        return False
    if not all(isinstance(result[key], kind) for key, kind in kinds.items()):
        return False
    return all(isinstance(reward, int | float | None) for reward in result["by_problem"].values())


def _difference(other: Record, result: Record, found: Findings) -> Record:
    """Returns how `result` differs from `other`, problem by problem and for each evaluation set."""
    before: Rewards = other["by_problem"]
    after: Rewards = result["by_problem"]
    overall = dataclasses.asdict(comparison.difference(before, after))
    overall["by_problem"] = comparison.changes(before, after)
    if "sets" not in result:
        return overall
    set_of = {problem.id: set_name(problem) for problem in found.problems["eval"]}
    sets = {}
    for name in result["sets"]:
        own = {problem: reward for problem, reward in after.items() if set_of[problem] == name}
        sets[name] = dataclasses.asdict(comparison.difference(before, own))
    return overall | {
        "mean": mean_of_sets([own["mean"] for own in sets.values()]),
        "stderr": stderr_of_sets([own["stderr"] for own in sets.values()]),
        "sets": sets,
    }


def _difference_line(difference: Record) -> str:
    if difference["mean"] is None:
        return "no difference can be given: too few problems have a grade on both sides"
    error = "" if difference["stderr"] is None else f" ± {format_number(difference['stderr'])}"
    return (
        f"difference {difference['mean']:+.3f}{error} on {difference['problems']} problems: "
        f"{difference['better']} better, {difference['worse']} worse"
    )
