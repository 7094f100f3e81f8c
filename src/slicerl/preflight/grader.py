"""Tries a dataset's grader on a sample of its problems before a run depends on it."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import Regex, WeightedSum, exact_match, math_answer, score_reply
from slicerl.envs.graders.calls import Call, Grader, GradingTimeout, name_of
from slicerl.envs.graders.numbers import as_text
from slicerl.envs.protocol import Environment
from slicerl.errors import GradingError, InputError
from slicerl.types import Problem

SECONDS = 1.0
PATIENCE_SECONDS = 8.0
BUILT_IN_PROBLEMS = 256
OWN_PROBLEMS = 4
"""Few, since a user's grader may be slow or cost money."""

log = logging.getLogger(__name__)


async def check_grader(
    env: Environment, problems: Sequence[Problem], call: Call
) -> list[InputError]:
    """At most one error for the grader, or for each of its parts. With no problems, it is only loaded.

    A slow grader is not an error: a run kills and counts each hang.
    """
    if not isinstance(env, Dataset):
        return []
    try:
        parts = _parts(env.grade)
    except InputError as error:
        return error.parts()
    sample = list(problems[:1])
    sample += random.Random(0).sample(problems, min(len(problems), BUILT_IN_PROBLEMS - 1))
    errors = await asyncio.gather(
        *(_try(part, sample, call, alone=len(parts) == 1) for part in parts)
    )
    return [error for error in errors if error]


def _parts(grader: Grader) -> list[Grader]:
    if isinstance(grader, WeightedSum):
        return [leaf for _, part in grader.parts.values() for leaf in _parts(part)]
    return [grader]


async def _try(grader: Grader, sample: list[Problem], call: Call, alone: bool) -> InputError | None:
    compares = grader in (math_answer, exact_match)
    # As one part of a sum, a pattern may well reward an empty reply, say for being short.
    must_fail_empty = compares or (isinstance(grader, Regex) and alone)
    deadline = None
    for problem in sample if compares else sample[:OWN_PROBLEMS]:
        answer = problem.answer
        gold = as_text(answer[0] if isinstance(answer, list | tuple) and answer else answer)
        about = f"problem {problem.id} (answer {answer!r:.80})"
        for reply in (gold, "") if compares else (gold, "", "I do not know."):
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    reward = (await score_reply(grader, reply, answer, call)).reward
            except (TimeoutError, GradingTimeout):
                log.warning(
                    "The grader %s did not answer in time on %s, so it is not checked.",
                    name_of(grader),
                    about,
                )
                return None
            except GradingError as error:
                return InputError(
                    f"The grader {error}. The reply was {reply!r:.80}, to {about}.",
                    "Make grade(response, answer) return a number for any reply, or None if it cannot be graded.",
                )
            if compares and reply and reward != 1:
                return InputError(
                    f"The grader {name_of(grader)} does not accept the gold answer of {about}.",
                    "Check env.answer_field. math_answer needs a number or a formula, exact_match needs text, and "
                    "anything else needs a grader of your own.",
                )
            if must_fail_empty and not reply and reward:
                return InputError(
                    f"The grader {name_of(grader)} gives an empty reply {reward:g} on {about}.",
                    "Correct the answer or the pattern, or the model will learn to say nothing.",
                )
            deadline = (
                deadline or time.monotonic() + SECONDS
            )  # The first call also starts a process.
            if reply != gold and time.monotonic() > deadline:
                return None
    return None
