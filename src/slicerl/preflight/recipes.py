"""Prepares an experiment for its recipe: reinforcement learning, fine-tuning or distillation.

A recipe decides some defaults, and whether replies are sampled and graded. Fine-tuning turns the
problems into demonstrations, and distillation needs a teacher that shares the student's tokens.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence

from slicerl.chat.conversation import Chat
from slicerl.chat.demonstration import (
    DemonstrationEncoder,
    reply_positions,
)
from slicerl.chat.messages import is_continued, make_messages, text_of, with_reply
from slicerl.chat.template import Tools
from slicerl.checkpoints import released
from slicerl.checkpoints.origins import find_model
from slicerl.config import Config, LearnerConfig, ModelConfig, TeacherConfig, settings
from slicerl.envs.data.fields import Fields, training_mark
from slicerl.envs.data.prompts import holds_messages, to_messages
from slicerl.envs.dataset import Dataset
from slicerl.envs.graders.maths import is_maths
from slicerl.envs.graders.notation import as_text
from slicerl.envs.mixture import Mixture, lessons_of
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError, raise_all
from slicerl.preflight.problems import is_meant_as_prefill, usable
from slicerl.types import Demonstration, Message, Problem, Split
from slicerl.weights.source import ModelSource
from slicerl.worker.job import Job

# ScaleRL's paper lets a reply think for 12,288 of its 14,336 tokens.
_SHARE_FOR_THINKING = 6 / 7
# How many answers decide whether the default grader can read a dataset.
_ANSWERS_TRIED = 64


def with_defaults(values: settings.Flat) -> settings.Flat:
    """Adds an algorithm's defaults for settings outside `learner`. Given values win."""
    if values.get("learner.algorithm") != "scalerl":
        return values
    longest = settings.build(values).sampling.max_new_tokens
    defaults = {
        "replay.max_lag": 8,
        "replay.drop_solved": 0.9,
        "sampling.thinking_tokens": int(_SHARE_FOR_THINKING * longest) or None,
    }
    return defaults | values


def no_grade(response: str, answer: object) -> None:
    """Stands in for the grader of a dataset that needs none."""


def is_graded(env: Environment | None) -> bool:
    """Returns whether any lesson of the environment has a real grader."""
    if env is None:
        return True
    graders = [getattr(lesson.env, "grader", None) for lesson in lessons_of(env).values()]
    return any(grader is not no_grade for grader in graders)


def without_needless_grader(env: Environment, config: Config) -> Environment:
    """Removes the default grader for sft and distill, unless it can read the dataset's answers."""
    if config.learner.algorithm not in ("sft", "distill"):
        return env
    if isinstance(env, Mixture):
        lessons = {}
        for name, lesson in env.lessons.items():
            own = without_needless_grader(lesson.env, config)
            lessons[name] = dataclasses.replace(lesson, env=own)
        return dataclasses.replace(env, lessons=lessons)
    if type(env) is not Dataset or _has_named_grader(env, config):
        return env

    is_supervised = config.learner.algorithm == "sft"
    ungraded = dataclasses.replace(env, grader=no_grade)
    try:
        bad_rows = "drop" if config.env.bad_rows == "drop" else env.bad_rows
        rows = dataclasses.replace(ungraded, bad_rows=bad_rows)
        problems = rows.problems("eval" if is_supervised else "train")
    except InputError:  # Unless only the answers are missing, `check` meets this error again.
        has_default_field = env.answer_field == Dataset.answer_field and not is_supervised
        return dataclasses.replace(ungraded, answer_field=None) if has_default_field else ungraded
    answers = [problem.answer for problem in problems[:_ANSWERS_TRIED]]
    return env if answers and all(map(is_maths, answers)) else ungraded


def _has_named_grader(env: Dataset, config: Config) -> bool:
    is_written = "grader" in settings.written(config.env)
    return is_written or env.grader != Dataset.grader or bool(getattr(env, "reward_funcs", None))


def job_for_recipe(job: Job, env: Environment | None, held_out: Sequence[Problem]) -> Job:
    """Returns the job with `is_graded` and `has_sampler` set for its recipe."""
    job = dataclasses.replace(job, is_graded=is_graded(env))
    if not job.is_supervised:
        return job
    cluster = job.config.cluster
    can_be_placed = bool(cluster.rollout_slice or not cluster.learner_slice)
    samples = job.config.eval.by_sampling
    if samples is None:
        samples = job.is_graded and can_be_placed
    return dataclasses.replace(job, has_sampler=samples and bool(held_out))


def final_job(
    job: Job, chat: Chat, problems: Sequence[Problem], offset: int, warnings: list[str]
) -> Job:
    """Returns the job with its number of steps and its teacher.

    The training problems must be final. `offset` is that of their schedule.
    """
    config = job.config
    if config.epochs is not None and problems:
        tickets = config.epochs * len(problems) - offset
        # Rounded first, since 1.1 * 100 is a little more than 110.
        steps = math.ceil(round(tickets / config.sampling.prompts_per_step, 6))
        job = dataclasses.replace(job, config=dataclasses.replace(config, steps=max(1, steps)))
    if config.learner.algorithm == "distill" and config.teacher.name:
        job = dataclasses.replace(job, teacher=_find_teacher(job, chat, warnings))
    return job


def _find_teacher(job: Job, student: Chat, warnings: list[str]) -> Job:
    """Checks the teacher, and returns the job of the engine that scores the student's replies."""
    config = job.config
    assert config.teacher.name
    model = ModelConfig(
        name=config.teacher.name,
        base=config.teacher.base,
        revision=config.teacher.revision,
        trust_remote_code=config.model.trust_remote_code,
        dtype=config.model.dtype,
        kernels=config.model.kernels,
    )
    try:
        source = find_model(
            model, run_dir=config.run_dir, role="teacher", streams=job.source.streams
        )
        chat = _teacher_chat(source, model)
    except InputError as error:
        raise_all(_about_teacher(part) for part in error.parts())
        raise
    _check_vocabulary(chat, student, model.name)
    _check_end_of_turn(chat, student, warnings)
    raise_all(map(_about_teacher, source.architecture.check_length(job.eval_tokens)))

    # The teacher runs in a learner's engine, so the learner's settings place it.
    cluster = dataclasses.replace(config.cluster, rollout_slice=None)
    if config.teacher.slice:
        cluster = dataclasses.replace(cluster, learner_slice=config.teacher.slice, learner_slices=1)
    teacher_config = dataclasses.replace(
        config,
        model=model,
        sampling=dataclasses.replace(config.sampling, max_episode_tokens=job.eval_tokens),
        learner=LearnerConfig(replay_routing=False),
        teacher=TeacherConfig(),
        cluster=cluster,
    )
    return dataclasses.replace(job, config=teacher_config, source=source, is_teacher=True)


def _teacher_chat(source: ModelSource, model: ModelConfig) -> Chat:
    try:
        return Chat(source.files, model)
    except InputError:  # A base model has no template. Any other fault comes up again.
        return Chat(source.files, dataclasses.replace(model, chat_template="none"))


def _about_teacher(error: InputError) -> InputError:
    """Rewords an error about a model so that it names the teacher's settings."""

    def renamed(text: str) -> str:
        return re.sub(r"model\.(name|base|revision)", r"teacher.\1", text)

    return InputError(f"The teacher: {renamed(error.cause)}", renamed(error.remedy))


def _check_vocabulary(teacher: Chat, student: Chat, name: str) -> None:
    """Checks that each id is the same token to both. Their embeddings' padding may differ."""
    theirs = _vocabulary(teacher)
    ours = _vocabulary(student)
    differing = [
        token for token in theirs.keys() | ours.keys() if theirs.get(token) != ours.get(token)
    ]
    if not differing:
        return
    first = min(differing)
    there, here = (repr(side[first]) if first in side else "no token" for side in (theirs, ours))
    raise InputError(
        f"The teacher {name} has another vocabulary than the student: {len(differing):,} ids "
        f"differ. Id {first} is {there} to the teacher, and {here} to the student.",
        "Choose a teacher with the student's tokenizer: it is given the student's ids.",
    )


def _vocabulary(chat: Chat) -> dict[int, str]:
    vocabulary = chat.tokenizer.get_vocab()
    return {token: text for text, token in vocabulary.items() if token < chat.vocab_size}


def _check_end_of_turn(teacher: Chat, student: Chat, warnings: list[str]) -> None:
    """Checks that the student stops on the teacher's end of turn, which it will learn to write."""
    theirs = _stop_tokens(teacher)
    ours = _stop_tokens(student)
    missing = [token for token in theirs if token not in ours]
    if not missing or not ours:
        return
    written = DemonstrationEncoder(teacher).written_end
    remedy = f"Set model.stop_tokens to {json.dumps(missing, ensure_ascii=False)}."
    only = f"which does not stop the student: it stops on {' and '.join(ours)}"
    if written in ours:
        warnings.append(f"The teacher may end a turn on {' or '.join(missing)}, {only}. {remedy}")
        return
    raise InputError(
        f"The teacher ends its turn on {written or ' or '.join(missing)}, {only}. "
        "The student would learn never to finish.",
        remedy,
    )


def _stop_tokens(chat: Chat) -> list[str]:
    possible = [token for token in chat.stop_ids if 0 <= token < chat.vocab_size]
    return [chat.tokenizer.decode([token]) for token in possible]


def demonstrations(
    problems: Sequence[Problem],
    split: Split,
    job: Job,
    chat: Chat,
    tools: Mapping[str, Tools],
    warnings: list[str],
) -> list[Demonstration]:
    """Turns the problems of a fine-tuning run into demonstrations. `tools` are by lesson.

    A row that is malformed or too long is refused or dropped, and never cut.
    """
    make = functools.partial(_demonstration, config=job.config)
    if released.is_in_force():
        rows = released.Demonstrations(make, chat, tools, job.episode_tokens)
        found = usable(problems, rows.as_released, split, job.config, warnings)
        return rows.corrected(_within_limit(found, split, job, warnings), problems, split)
    encoder = DemonstrationEncoder(chat)

    def demonstration(problem: Problem) -> Demonstration:
        return make(problem, encoder, problem.tools or tools.get(problem.lesson))

    found = usable(problems, demonstration, split, job.config, warnings)
    return _within_limit(found, split, job, warnings)


def _demonstration(
    problem: Problem, encoder: DemonstrationEncoder, tools: Tools, config: Config
) -> Demonstration:
    row = problem.answer if isinstance(problem.answer, Fields) else problem.row
    if mark := training_mark(row or {}, problem.answer):
        raise InputError(
            f"The column {mark!r} seems to say what to learn, or to leave this row out.",
            'Remove the row, or give a reply\'s message "weight": 0. '
            "If the column means something else, rename it.",
        )
    prompt = problem.messages
    if problem.answer is None or isinstance(problem.answer, Fields):
        conversation = make_messages(prompt)
        examples = encoder.encode_conversation(conversation, tools)
        prompt = prompt[: reply_positions(conversation)[-1]]
    elif is_continued(prompt):
        if not is_meant_as_prefill(problem, config):
            raise InputError(
                "The prompt ends with a reply of the assistant, and env.answer_field gives "
                "another, so it is not clear which to learn.",
                "To learn the conversation's replies, set env.answer_field to null. If the answer "
                "continues the last one, set env.prefill to true.",
            )
        reply, *others = _completion(problem.answer)
        if others:
            raise InputError("Several messages continue a prefill.", "Give the answer as text.")
        examples = (encoder.encode_reply(prompt, reply, tools),)
        conversation = with_reply(prompt, text_of(reply))
    else:
        conversation = [*prompt, *_completion(problem.answer)]
        examples = encoder.encode_conversation(conversation, tools, start=len(prompt))
    if any(example.trained[0] for example in examples):
        raise InputError("A reply has no prompt before it.", "Give it one.")
    given = {field.name: getattr(problem, field.name) for field in dataclasses.fields(Problem)}
    given["messages"] = prompt
    return Demonstration(**given, conversation=conversation, examples=examples)


def _completion(answer: object) -> list[Message]:
    """Returns a row's answer as messages, of which the first is the assistant's."""
    if not holds_messages(answer):
        if isinstance(answer, Mapping | list | tuple):
            cause = f"The reply to learn is {answer!r:.60}."
            raise InputError(cause, "Give it as text, or as messages of the assistant.")
        return [{"role": "assistant", "content": as_text(answer)}]
    messages = to_messages([answer] if isinstance(answer, Mapping) else answer, "the answer")
    if messages[0]["role"] != "assistant":
        raise InputError(
            "The answer does not start with a message of the assistant.",
            "Put the whole conversation in env.prompt_field, and set env.answer_field to null.",
        )
    return messages


def _within_limit(
    found: list[Demonstration], split: Split, job: Job, warnings: list[str]
) -> list[Demonstration]:
    limit = job.episode_tokens
    kept = [one for one in found if _length(one) <= limit]
    too_long = len(found) - len(kept)
    if not too_long:
        return kept
    share = f"{too_long:,} of {len(found):,} {split} rows"
    if kept and "drop" in (job.config.sampling.long_prompts, job.config.env.bad_rows):
        warnings.append(f"Dropped {share} that are longer than {limit:,} tokens.")
        return kept
    longest = max(found, key=_length)
    drop = ", or set sampling.long_prompts to drop" if kept else ""
    raise InputError(
        f"{share} are longer than {limit:,} tokens, and none is cut. "
        f"The longest, {longest.origin or f'problem {longest.id}'}, has {_length(longest):,}.",
        f"Raise sampling.max_episode_tokens to {_length(longest)}{drop}.",
    )


def _length(demonstration: Demonstration) -> int:
    return max(len(example.tokens) for example in demonstration.examples)
