"""Finds and checks the model of `env.reward_model`."""

import dataclasses
from collections.abc import Iterable

from slicerl.envs.protocol import Environment
from slicerl.errors import InputError, raise_all
from slicerl.learner.reward_model import ScoredText
from slicerl.preflight.recipes import about_model, frozen_job, frozen_model, is_graded, own_chat
from slicerl.types import Message, Problem
from slicerl.weights.source import resolve_classifier
from slicerl.worker.job import Job

# Another tokenizer and template make more tokens of the same conversation. These bound how many.
_LENGTH_FACTOR = 2
_TEMPLATE_TOKENS = 256
_REPLY: Message = {"role": "assistant", "content": "a"}
_SETTINGS = {"name": "env.reward_model", "revision": "teacher.revision"}


def with_reward_model(
    job: Job, env: Environment | None, problems: Iterable[Problem], warnings: list[str]
) -> Job:
    """Returns the job with its reward model in the teacher's place, if it has one.

    The model must be able to read each of the `problems` whole.
    """
    name = job.config.env.reward_model
    if name is None:
        return job
    with about_model("The reward model", _SETTINGS):
        model = frozen_model(job.config, name)
        source = resolve_classifier(model, streams=job.source.streams)
        raise_all(source.architecture.check_length(job.eval_tokens))
        if own_chat(source, model).template.text is None:
            warnings.append("The reward model has no chat template, so it scores raw text.")
            model = dataclasses.replace(model, chat_template="none")
        longest = _LENGTH_FACTOR * job.eval_tokens + _TEMPLATE_TOKENS
        scorer = frozen_job(job, model, source, min(longest, source.architecture.context))
        text = ScoredText(scorer)
    for problem in problems:
        is_prefill = problem.messages[-1]["role"] == "assistant"
        try:
            text.check(problem.messages if is_prefill else [*problem.messages, _REPLY])
        except InputError as error:
            where = problem.origin or f"problem {problem.id}"
            cause = f"The reward model cannot read {where}. {error.cause}"
            raise InputError(cause, "Change such rows, or use another reward model.") from None
    return dataclasses.replace(job, teacher=scorer, has_own_reward=is_graded(env))
