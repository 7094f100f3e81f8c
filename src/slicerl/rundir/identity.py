"""What makes a run the same run. A resume that differs in any of it is refused."""

import hashlib
import json
from collections.abc import Iterable

from slicerl import storage
from slicerl.envs.data.prompts import with_parts_joined
from slicerl.errors import InputError
from slicerl.rundir import checkpoints
from slicerl.rundir.history import History, incarnations
from slicerl.rundir.records import Record
from slicerl.types import Problem
from slicerl.worker.job import Job

_CHANGES = {
    "model": "another model ({model_name}, commit {model_commit})",
    "data": "other training data or prompts",
    "seed": "seed {seed}",
    "prompts_per_step": (
        "sampling.prompts_per_step {prompts_per_step}, which decides the order of the data"
    ),
    "lora": "other LoRA settings (rank and alpha: {lora})",
}


def identity(job: Job, problems: Iterable[Problem]) -> Record:
    data = hashlib.sha256()
    for problem in problems:
        # Stored runs hold the hash of text parts with nothing between them.
        content = [with_parts_joined(problem.messages, ""), problem.answer, problem.lesson]
        data.update(json.dumps(content, default=_stable).encode())
    return {
        "model": job.source.fingerprint,
        "model_name": job.source.name,
        "model_commit": job.source.commit,
        "data": data.hexdigest(),
        "seed": job.config.seed,
        "prompts_per_step": job.config.sampling.prompts_per_step,
        "lora": job.lora and list(job.lora),
    }


def check_resume(run_dir: str, wanted: Record, steps: int) -> list[InputError]:
    """Reads only. A run that never finished a step has nothing to contradict."""
    if not storage.exists(f"{run_dir}/run.json"):
        foreign = {"base", "checkpoints"}.intersection(storage.names(run_dir))
        if foreign and not incarnations(run_dir):
            cause = f"{run_dir} holds {min(foreign)}/ but no slicerl run."
            return [InputError(cause, "Use a new run_dir.")]
        return []
    history = History.open(run_dir)
    if not history.rollout_files():
        return []
    errors = []
    for name, change in _CHANGES.items():
        if history.run[name] != wanted[name]:
            before = change.format(**history.run).replace(", commit None", "")
            cause = f"The run in {run_dir} was started with {before}."
            remedy = "Set it back to resume that run, or use a new run_dir."
            errors.append(InputError(cause, remedy))
    checkpoint = checkpoints.newest(history)
    if checkpoint and checkpoint.step > steps:
        cause = f"steps is {steps}, but the run in {run_dir} has already made {checkpoint.step}."
        errors.append(
            InputError(cause, f"Set steps to {checkpoint.step} or more, or use a new run_dir.")
        )
    return errors


def _stable(value: object) -> object:
    """Stands in for what JSON cannot hold, with nothing that differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text
