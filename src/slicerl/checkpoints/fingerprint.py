"""Makes a run's fingerprint, which covers all that decides its results and no setting shows.

That is the content of its data, its weights and its template, and the user's code. Each start and
each evaluation stores it as its `basis`, and `checkpoints/basis.py` compares two of them.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Sequence

from slicerl.checkpoints import released
from slicerl.checkpoints.basis import OF_EACH_LESSON, score_settings
from slicerl.checkpoints.code_hash import code_hashes, rewarding_parts
from slicerl.config import settings
from slicerl.envs.dataset import Dataset
from slicerl.envs.mixture import Lesson, lessons_of
from slicerl.envs.protocol import Environment
from slicerl.envs.tools import tool_schema
from slicerl.rundir.records import Record, as_stored
from slicerl.types import Problem
from slicerl.worker.job import Job

_CALLED_BY_SLICERL = ("play", "score_group", "max_turns", "grader_context")
# A row has a hash of its own, and the others say only where a problem is from, or follow from it.
_NOT_CONTENT = ("id", "origin", "row", "examples")


def fingerprint(
    job: Job, env: Environment, held_out: Sequence[Problem], training: Sequence[Problem] = ()
) -> Record:
    """Returns the fingerprint of a run, or with no training problems that of an evaluation."""
    config = job.config
    lessons = lessons_of(env)
    tools = {name: list(getattr(one.env, "tools", ())) for name, one in lessons.items()}
    shares = {
        name: (float(one.weight), dict(one.after), one.top_reward) for name, one in lessons.items()
    }
    code: Record = {
        "grader": {name: _rewarding(lesson.env) for name, lesson in lessons.items()},
        # The model reads a tool's name and docstring, so here they count.
        "tools": {name: (own, list(map(tool_schema, own))) for name, own in tools.items() if own},
        "mixture": (shares, getattr(env, "adaptive", False)),
        "loss": config.learner.loss,
        "advantages": config.learner.advantages,
        "optimizer": config.learner.optimizer,
    }
    for name in lessons if training else ():
        code |= {f"{part}/{name}": code[part].get(name) for part in OF_EACH_LESSON}
    hashes = code_hashes(code, _CALLED_BY_SLICERL)
    hashes["problems"] = content_hash(held_out)
    hashes |= _template_hash(job)
    for name, problems in ("eval_rows", held_out), ("train_rows", training):
        if rows := [dict(problem.row) for problem in problems if problem.row]:
            hashes[name] = _hash(rows)
    found: Record = {
        "problems": released.problems_hash(held_out),
        "grader": released.grader_hash(env),
        "hashes": hashes,
        "settings": score_settings(settings.flatten(as_stored(settings.as_record(config)))),
    }
    if training:
        described = [_describe(name, one, training, hashes) for name, one in lessons.items()]
        hashes["data"] = _hash(lesson["content"] for lesson in described)
        found["data"] = released.problems_hash(training)
        found |= {"lessons": described, "is_adaptive": bool(getattr(env, "adaptive", False))}
    return with_weights(found, job)


def own_loop_fingerprint(job: Job) -> Record:
    """Returns the fingerprint of a `Trainer`'s run, whose data and losses come with its calls."""
    hashes = code_hashes({"optimizer": job.config.learner.optimizer}) | _template_hash(job)
    return with_weights({"hashes": hashes}, job)


def _template_hash(job: Job) -> Record:
    return {"template": _hash([job.template or job.config.model.chat_template])}


def with_weights(found: Record, job: Job) -> Record:
    """Adds the hashes of the job's weights. Another run's checkpoint has one once it is copied."""
    weights = {"model": job.source.fingerprint, "reward_model": "none"}
    if job.teacher:
        weights[job.teacher_role.replace(" ", "_")] = job.teacher.source.fingerprint
    known = {name: value for name, value in weights.items() if value}
    return found | {"hashes": found["hashes"] | known}


def content_hash(problems: Iterable[Problem]) -> str:
    """Hashes all that the problems hold, apart from their rows."""
    return _hash(map(_content, problems))


def _describe(name: str, lesson: Lesson, training: Sequence[Problem], hashes: Record) -> Record:
    """Describes a lesson, so that a change can be named. It takes its own out of `hashes`."""
    problems = [problem for problem in training if problem.lesson == name or not name]
    return {
        "name": name,
        "problems": len(problems),
        "content": content_hash(problems),
        "weight": float(lesson.weight),
        "conditions": _hash([dict(lesson.after), lesson.top_reward]),
        **{part: hashes.pop(f"{part}/{name}") for part in OF_EACH_LESSON},
    }


def _content(problem: Problem) -> Record:
    names = [field.name for field in dataclasses.fields(problem) if field.name not in _NOT_CONTENT]
    # Empty fields are left out, so that a release which adds one changes no hash.
    values = {name: getattr(problem, name) for name in names}
    return {name: value for name, value in values.items() if name == "answer" or value}


def _rewarding(env: Environment) -> object:
    if not isinstance(env, Dataset):
        return env
    return rewarding_parts(env), None if type(env) is Dataset else env


def _hash(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value, default=_as_json).encode())
    return total.hexdigest()


def _as_json(value: object) -> object:
    """An answer may be any object, such as a function that checks the reply."""
    return code_hashes({"": value})[""] if callable(value) else released.reproducible_form(value)
