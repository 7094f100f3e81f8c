"""Prepares an experiment for its recipe: reinforcement learning, fine-tuning, DPO or distillation.

A recipe decides some defaults, and whether replies are sampled and graded. Fine-tuning turns the
problems into demonstrations and DPO into pairs of them. Distillation needs a teacher that shares
the student's tokens.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from slicerl.algorithms.dpo import Pair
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
from slicerl.envs.code.task import Code
from slicerl.envs.data.fields import Fields, training_mark
from slicerl.envs.data.preferences import SIDES, SharedStart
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
_RAW_PAIRS = (
    "Some pairs are texts with no prompt. What both start with becomes a user's message. To train "
    "on the texts as they are written, as TRL does, set model.chat_template to none."
)
_TEACHER_SETTINGS = {name: f"teacher.{name}" for name in ("name", "base", "revision")}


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


def no_own_reward(response: str, answer: object) -> float:
    """Stands in for the grader of a dataset whose whole reward is the reward model's score."""
    return 0.0


def is_graded(env: Environment | None) -> bool:
    """Returns whether any lesson of the environment has a real grader."""
    if env is None:
        return True
    graders = [getattr(lesson.env, "grader", None) for lesson in lessons_of(env).values()]
    return any(grader is not no_grade and grader is not no_own_reward for grader in graders)


def env_for_recipe(env: Environment, config: Config, *, trains: bool) -> Environment:
    """Returns the environment with datasets that read the recipe's rows, and no needless grader."""
    is_rl = config.learner.learns_from_rewards
    if isinstance(env, Mixture) and (config.env.reward_model or not is_rl):
        lessons = {}
        for name, lesson in env.lessons.items():
            own = env_for_recipe(lesson.env, config, trains=trains)
            lessons[name] = dataclasses.replace(lesson, env=own)
        return dataclasses.replace(env, lessons=lessons)
    if isinstance(env, Code):
        if trains and config.learner.is_supervised:
            raise InputError(
                f"A code task's rows hold tests, and no replies for {config.learner.algorithm} "
                "to train on.",
                "Choose a learner.algorithm that learns from rewards, or set env.type to dataset.",
            )
        return env
    if isinstance(env, Dataset) and config.learner.algorithm == "dpo":
        env = dataclasses.replace(env, has_pairs=True)
    if type(env) is not Dataset or env.has_named_reward:
        return env
    if config.env.reward_model:
        return dataclasses.replace(env, grader=no_own_reward, answer_field=_answers(env, config))
    if not trains or is_rl:
        return env
    if env.has_pairs:
        return dataclasses.replace(env, grader=no_grade)
    return _with_grader_that_reads(env, config)


def _answers(env: Dataset, config: Config) -> str | None:
    """Returns the answer's field under a reward model. Only fine-tuning needs one."""
    return env.answer_field if config.learner.algorithm == "sft" else env.named_answer_field


def _with_grader_that_reads(env: Dataset, config: Config) -> Dataset:
    """Removes the default grader, unless it can read the dataset's answers."""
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


def job_for_recipe(job: Job, env: Environment | None, held_out: Sequence[Problem]) -> Job:
    """Returns the job with `is_graded` and `has_sampler` set for its recipe."""
    job = dataclasses.replace(job, is_graded=is_graded(env) or bool(job.config.env.reward_model))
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
    model = frozen_model(config, config.teacher.name)
    with about_model("The teacher", _TEACHER_SETTINGS):
        source = find_model(
            model, run_dir=config.run_dir, role="teacher", streams=job.source.streams
        )
        chat = own_chat(source, model)
    _check_vocabulary(chat, student, model.name)
    _check_end_of_turn(chat, student, warnings)
    with about_model("The teacher", _TEACHER_SETTINGS):
        raise_all(source.architecture.check_length(job.eval_tokens))
    return frozen_job(job, model, source, job.eval_tokens)


def frozen_model(config: Config, name: str) -> ModelConfig:
    """Returns the settings of a teacher or a reward model."""
    return ModelConfig(
        name=name,
        base=config.teacher.base,
        revision=config.teacher.revision,
        trust_remote_code=config.model.trust_remote_code,
        dtype=config.model.dtype,
        kernels=config.model.kernels,
    )


def frozen_job(job: Job, model: ModelConfig, source: ModelSource, longest: int) -> Job:
    """Returns the job of a teacher or a reward model, for sequences of up to `longest` tokens."""
    config = job.config
    # It runs in a learner's engine, so the learner's settings place it.
    cluster = dataclasses.replace(config.cluster, rollout_slice=None)
    if config.teacher.slice:
        cluster = dataclasses.replace(cluster, learner_slice=config.teacher.slice, learner_slices=1)
    own = dataclasses.replace(
        config,
        model=model,
        sampling=dataclasses.replace(config.sampling, max_episode_tokens=longest),
        learner=LearnerConfig(replay_routing=False),
        teacher=TeacherConfig(),
        cluster=cluster,
    )
    return dataclasses.replace(job, config=own, source=source, template=None, is_teacher=True)


def own_chat(source: ModelSource, model: ModelConfig) -> Chat:
    """Returns a model's tokenizer with its own template, or with raw text if it has none."""
    try:
        return Chat(source.files, model)
    except InputError:  # A base model has no template. Any other fault comes up again.
        return Chat(source.files, dataclasses.replace(model, chat_template="none"))


@contextlib.contextmanager
def about_model(who: str, own_settings: Mapping[str, str]) -> Iterator[None]:
    """Rewords the block's errors, so that they name another model's settings for `model`'s."""

    def renamed(text: str) -> str:
        return re.sub(r"\bmodel\.(\w+)", lambda name: own_settings.get(name[1], name[0]), text)

    try:
        yield
    except InputError as error:
        parts = error.parts()
        raise_all(InputError(f"{who}: {renamed(one.cause)}", renamed(one.remedy)) for one in parts)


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
    """Turns the problems of a fine-tuning run into demonstrations, or of DPO into pairs.

    `tools` are by lesson. A row that is malformed or too long is refused or dropped, and never cut.
    """
    make: Callable[[Problem, DemonstrationEncoder, Tools], Demonstration]
    make = functools.partial(_demonstration, config=job.config)
    if released.is_in_force():
        rows = released.Demonstrations(make, chat, tools, job.episode_tokens)
        found = usable(problems, rows.as_released, split, job.config, warnings)
        return rows.corrected(_within_limit(found, split, job, warnings), problems, split)
    encoder = DemonstrationEncoder(chat)
    if job.config.learner.algorithm == "dpo":
        make = functools.partial(_pair, config=job.config, chat=chat)
        if chat.template.text and _RAW_PAIRS not in warnings and any(map(_was_one_text, problems)):
            warnings.append(_RAW_PAIRS)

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


def _pair(
    problem: Problem, encoder: DemonstrationEncoder, tools: Tools, config: Config, chat: Chat
) -> Pair:
    row = problem.row or problem.answer
    if not isinstance(row, Mapping) or any(row.get(side) is None for side in SIDES):
        raise InputError(
            "It is no preference pair, which dpo needs.",
            'Use rows of pairs, or give each problem the answer {"chosen": ..., "rejected": ...}.',
        )
    if is_continued(problem.messages) and not is_meant_as_prefill(problem, config):
        raise InputError(
            "The prompt ends with a reply of the assistant.",
            "Remove it. If chosen and rejected continue it, set env.prefill to true.",
        )
    sides = []
    for side in SIDES:
        reply = row[side]
        if isinstance(reply, str):  # TRL's texts may bring their own end.
            reply = reply.removesuffix(chat.tokenizer.eos_token or "")
        try:
            # Saying nothing is a fault that a rejected reply may well have.
            if side == "rejected" and _says_nothing(_completion(reply)):
                encoder = DemonstrationEncoder(chat, is_strict=False)
            one = dataclasses.replace(problem, answer=reply)
            sides.append(_demonstration(one, encoder, tools, config))
        except InputError as error:
            raise InputError(f"The {side} side: {error.cause}", error.remedy) from None
    chosen, rejected = sides
    if _token_lists(chosen) == _token_lists(rejected):
        cause = "The chosen and the rejected reply are the same to the model."
        raise InputError(cause, "Remove the row.")
    return Pair(
        **{field.name: getattr(problem, field.name) for field in dataclasses.fields(Problem)},
        conversation=chosen.conversation,
        rejected=rejected.conversation,
        examples=chosen.examples + rejected.examples,
        chosen_examples=len(chosen.examples),
    )


def _was_one_text(problem: Problem) -> bool:
    return any(isinstance(value, SharedStart) for value in (problem.row or {}).values())


def _says_nothing(messages: list[Message]) -> bool:
    first, *others = messages
    return not (others or first["content"].strip() or first.keys() - {"role", "content"})


def _token_lists(demonstration: Demonstration) -> list[list[int]]:
    return [example.tokens.tolist() for example in demonstration.examples]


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
