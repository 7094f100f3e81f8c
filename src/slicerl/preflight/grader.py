"""Tries a dataset's grader on a sample of its problems before a run depends on it."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Sequence

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import Regex, WeightedSum, exact_match, math_answer, score_reply
from slicerl.envs.graders.calls import (
    NAMES,
    Context,
    Grader,
    GraderCall,
    GradingTimeout,
    name_of,
    unfilled,
)
from slicerl.envs.graders.maths import is_maths
from slicerl.envs.graders.numbers import as_text
from slicerl.envs.protocol import Environment
from slicerl.envs.resident import Resident
from slicerl.errors import GradingError, InputError
from slicerl.types import Problem

SECONDS = 1.0
PATIENCE_SECONDS = 8.0
BUILT_IN_PROBLEMS = 256
OWN_PROBLEMS = 4
"""Few, since a user's grader may be slow or cost money."""
_NAMED_ANSWERS = 20

log = logging.getLogger(__name__)


async def check_grader(
    env: Environment, problems: Sequence[Problem], call: GraderCall
) -> list[InputError]:
    """At most one error for the grader, or for each part. With no problems, it is only loaded.

    A slow grader is not an error: a run kills and counts each hang.
    """
    if not isinstance(env, Dataset) or env.reward_funcs:
        return []
    try:
        parts = _parts(env.grade)
    except InputError as error:
        return error.parts()
    for part in parts:
        _warn_of_one_line_thinking(part)
    sample = list(problems[:1])
    sample += random.Random(0).sample(problems, min(len(problems), BUILT_IN_PROBLEMS - 1))
    trials = [_try(part, env, sample, call, alone=len(parts) == 1) for part in parts]
    errors = await asyncio.gather(*trials)
    if parts == [math_answer] and errors[0]:
        errors[0] = _not_maths(problems) or errors[0]
    return [error for error in errors if error]


def _parts(grader: Grader) -> list[Grader]:
    if not isinstance(grader, WeightedSum):
        return [grader]
    parts = []
    for part in grader.graders:
        parts += _parts(part)
    return parts


def _warn_of_one_line_thinking(grader: Grader) -> None:
    if not isinstance(grader, Regex) or grader.pattern.flags & re.DOTALL:
        return
    if re.search(r"<think>\(?\.[*+]", grader.pattern.pattern):
        log.warning(
            "The pattern %s matches only thinking with no line break in it. "
            "Start it with (?s) to let . match those too.",
            grader.pattern.pattern,
        )


async def _try(
    grader: Grader, env: Dataset, sample: list[Problem], call: GraderCall, alone: bool
) -> InputError | None:
    compares = grader in (math_answer, exact_match)
    # As one part of a sum, a pattern may well reward an empty reply, say for being short.
    must_fail_empty = compares or (isinstance(grader, Regex) and alone)
    problems = sample if compares else sample[:OWN_PROBLEMS]
    wrong_replies = [""] if compares else ["", "I do not know."]
    sent_once = Resident(grader)
    deadline = None
    for problem in problems:
        gold = _gold_reply(problem.answer)
        for reply in [gold, *wrong_replies]:
            context = Context(
                env._recipe().prompt_of(problem), problem.row, len(reply.split()) + 1, False
            )
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    score = await score_reply(sent_once, reply, problem.answer, call, context)
            except (TimeoutError, GradingTimeout):
                warning = "The grader %s did not answer in time on %s, so it is not checked."
                log.warning(warning, name_of(grader), _describe(problem))
                return None
            except GradingError as error:
                return _lacks_arguments(grader) or _failed(error, reply, problem)
            if compares and reply and score.reward != 1:
                return _rejects_gold(grader, problem)
            if must_fail_empty and not reply and score.reward:
                return _rewards_silence(grader, score.reward, problem)
            if deadline is None:  # The first call also starts a process, so it is not timed.
                deadline = time.monotonic() + SECONDS
            if reply != gold and time.monotonic() > deadline:
                return None
    return None


def _gold_reply(answer: object) -> str:
    if isinstance(answer, list | tuple) and answer:
        return as_text(answer[0])
    return as_text(answer)


def _describe(problem: Problem) -> str:
    return f"problem {problem.id} (answer {problem.answer!r:.80})"


def _lacks_arguments(grader: Grader) -> InputError | None:
    if not (names := unfilled(grader)):
        return None
    return InputError(
        f"The grader {name_of(grader)} needs {', '.join(names)}, which it would not be given.",
        f"After the reply and the answer, it may name {', '.join(NAMES)}. Other fields are in row. "
        "A reward function written for TRL goes in slicerl.Dataset(reward_funcs=[...]).",
    )


def _failed(error: GradingError, reply: str, problem: Problem) -> InputError:
    return InputError(
        f"The grader {error}. The reply was {reply!r:.80}, to {_describe(problem)}.",
        "Make grade(response, answer) return a number for any reply, "
        'or None if it cannot be graded. Parts go in slicerl.Score(reward, {"name": number}).',
    )


def _rejects_gold(grader: Grader, problem: Problem) -> InputError:
    return InputError(
        f"The grader {name_of(grader)} does not accept the gold answer of {_describe(problem)}.",
        "Check env.answer_field. math_answer needs a number or a formula, exact_match needs text, "
        "and anything else needs a grader of your own.",
    )


def _not_maths(problems: Sequence[Problem]) -> InputError | None:
    """Names at once the rows that math_answer cannot grade, unless that is all of them."""
    if not any(is_maths(problem.answer) for problem in problems[:BUILT_IN_PROBLEMS]):
        return None
    others = [problem for problem in problems if not is_maths(problem.answer)]
    if not others:
        return None
    named = ", ".join(map(_describe, others[:_NAMED_ANSWERS]))
    return InputError(
        f"The grader math_answer does not accept the gold answer of {len(others):,} of "
        f"{len(problems):,} problems: {named}.",
        "It needs a number, a formula, or words in \\text{}. "
        "To go on without such rows, set env.bad_rows to drop.",
    )


def _rewards_silence(grader: Grader, reward: float, problem: Problem) -> InputError:
    return InputError(
        f"The grader {name_of(grader)} gives an empty reply {reward:g} on {_describe(problem)}.",
        "Correct the answer or the pattern, or the model will learn to say nothing.",
    )
