"""What makes a run the same run. A resume that differs in any of it is refused."""

import hashlib
import json
from collections.abc import Iterable

from slicerl.envs.data.prompts import with_parts_joined
from slicerl.errors import without_secrets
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
        "model_name": without_secrets(job.source.name),
        "model_commit": job.source.commit,
        "data": data.hexdigest(),
        "seed": job.config.seed,
        "prompts_per_step": job.config.sampling.prompts_per_step,
        "lora": job.lora and list(job.lora),
    }


def differences(stored: Record, wanted: Record) -> list[str]:
    """What the stored run was started with, where `wanted` has something else."""
    return [
        change.format(**stored).replace(", commit None", "")
        for name, change in _CHANGES.items()
        if stored[name] != wanted[name]
    ]


def _stable(value: object) -> object:
    """Stands in for what JSON cannot hold, with nothing that differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text
