"""Tries a dataset's grader on a sample of its problems before a run depends on it."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Sequence

from slicerl.config import Config
from slicerl.envs.code.task import Code
from slicerl.envs.dataset import Dataset
from slicerl.envs.graders.builtin import Regex, WeightedSum, exact_match, score_reply
from slicerl.envs.graders.calls import (
    CONTEXT_NAMES,
    NOT_FINITE,
    ContractError,
    Grader,
    GraderCall,
    GradingTimeout,
    check_list_lengths,
    missing_parameters,
    name_of,
    refuse_lists,
)
from slicerl.envs.graders.maths import is_gradable, math_answer
from slicerl.envs.graders.notation import as_text
from slicerl.envs.protocol import Environment
from slicerl.envs.resident import Resident
from slicerl.envs.tasks import top_rewards
from slicerl.errors import GradingError, InputError
from slicerl.monitor.text import NO_PASS_RATE
from slicerl.types import Problem, Score

_BUDGET_SECONDS = 1.0
"""The time after which no further problem is tried."""
PATIENCE_SECONDS = 8.0
"""How long a check waits for one call of a user's code."""
_BUILT_IN_PROBLEMS = 256
_USER_PROBLEMS = 4
"""A user's grader is tried on few problems, since it may be slow or cost money."""
_NAMED_ANSWERS = 20

log = logging.getLogger(__name__)


async def check_grader(
    env: Environment, problems: Sequence[Problem], call: GraderCall
) -> list[InputError]:
    """Returns at most one error for a dataset's grader, or for each part of a sum.

    With no problems, the grader is only loaded. A slow grader is not an error, since a run ends and
    counts each call that hangs.
    """
    if not isinstance(env, Dataset) or isinstance(env, Code) or env.reward_funcs:
        return []
    try:
        parts = _parts(env.grade)
    except InputError as error:
        return error.parts()
    for part in parts:
        _warn_of_one_line_thinking(part)
    sample = list(problems[:1])
    sample += random.Random(0).sample(problems, min(len(problems), _BUILT_IN_PROBLEMS - 1))
    is_alone = len(parts) == 1
    trials = [_try_grader(part, env, sample, call, is_alone) for part in parts]
    errors = await asyncio.gather(*trials)
    if parts == [math_answer] and errors[0]:
        errors[0] = _not_maths(problems) or errors[0]
    return [error for error in errors if error]


def has_pass_rate(config: Config, env: Environment) -> bool:
    """Whether the run can tell which replies pass."""
    try:
        return bool(config.eval.pass_metric) or None not in top_rewards(config, env).values()
    except InputError:  # `check_grader` reports a grader that cannot be loaded.
        return True


def check_passes(config: Config, env: Environment, warnings: list[str]) -> list[InputError]:
    """Returns an error, or appends a warning, for settings that need passes that cannot be told."""
    if has_pass_rate(config, env):
        return []
    if config.replay.drop_solved is not None:
        warnings.append(f"replay.drop_solved retires no problem of your own task. {NO_PASS_RATE}")
    if "pass@" in (config.keep_best or ""):
        return [InputError(f"keep_best is {config.keep_best}.", NO_PASS_RATE)]
    return []


def _parts(grader: Grader) -> list[Grader]:
    """Returns the graders in a weighted sum, at any depth, or else the grader itself."""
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


async def _try_grader(
    grader: Grader, env: Dataset, sample: list[Problem], call: GraderCall, is_alone: bool
) -> InputError | None:
    """Grades gold answers and wrong replies, and returns the first fault that shows."""
    compares_with_gold = grader in (math_answer, exact_match)
    # As one part of a sum, a pattern may well reward an empty reply, say for being short.
    must_fail_empty = compares_with_gold or (isinstance(grader, Regex) and is_alone)
    problems = sample if compares_with_gold else sample[:_USER_PROBLEMS]
    wrong_replies = [""] if compares_with_gold else ["", "I do not know."]
    resident_grader = Resident(grader)
    deadline = None
    for problem in problems:
        gold = _gold_reply(problem.answer)
        for reply in [gold, *wrong_replies]:
            context = env.grader_context(problem, tokens=len(reply.split()) + 1, truncated=False)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    score = await score_reply(resident_grader, reply, problem.answer, call, context)
                _check_lists(env, grader, score)
            except ContractError as error:
                return error
            except (TimeoutError, GradingTimeout):
                warning = "The grader %s did not answer in time on %s, so it is not checked."
                log.warning(warning, name_of(grader), _describe(problem))
                return None
            except GradingError as error:
                return _lacks_arguments(grader) or _failed(error, reply, problem)
            if compares_with_gold and reply and score.reward != 1:
                return _rejects_gold(grader, problem)
            if must_fail_empty and not reply and score.reward:
                return _rewards_empty_reply(grader, score.reward, problem)
            if deadline is None:  # The first call also starts a process, so it is not timed.
                deadline = time.monotonic() + _BUDGET_SECONDS
            if reply != gold and time.monotonic() > deadline:
                return None
    return None


def _check_lists(env: Dataset, grader: Grader, score: Score) -> None:
    """Raises ContractError if a grader's `reply_rewards` or `roles` cannot be those of a reply."""
    if score.error and score.error.startswith(NOT_FINITE):
        raise ContractError(score.error, "Give a number, or None if it is not to be trained.")
    who = f"The grader {name_of(grader)}"
    if isinstance(env.grade, WeightedSum):
        refuse_lists(score, who)
    if not env.tools:
        check_list_lengths(score, 1, who)


def _gold_reply(answer: object) -> str:
    if isinstance(answer, list | tuple) and answer:
        return as_text(answer[0])
    return as_text(answer)


def _describe(problem: Problem) -> str:
    return f"problem {problem.id} (answer {problem.answer!r:.80})"


def _lacks_arguments(grader: Grader) -> InputError | None:
    if not (names := missing_parameters(grader)):
        return None
    return InputError(
        f"The grader {name_of(grader)} needs {', '.join(names)}, which it would not be given.",
        f"After the reply and the answer, it may name {', '.join(CONTEXT_NAMES)}. "
        "Other fields are in row. "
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
        "Check env.answer_field. math_answer needs a number, a formula or a phrase, "
        "exact_match needs text, and anything else needs a grader of your own.",
    )


def _not_maths(problems: Sequence[Problem]) -> InputError | None:
    """Returns one error that names all the rows that math_answer cannot grade.

    Returns None if it can grade none of the first rows, since the setting is then the likely fault.
    """
    if not any(is_gradable(problem.answer) for problem in problems[:_BUILT_IN_PROBLEMS]):
        return None
    others = [problem for problem in problems if not is_gradable(problem.answer)]
    if not others:
        return None
    named = ", ".join(map(_describe, others[:_NAMED_ANSWERS]))
    return InputError(
        f"The grader math_answer does not accept the gold answer of {len(others):,} of "
        f"{len(problems):,} problems: {named}.",
        "It needs one number, formula or phrase. "
        "To go on without such rows, set env.bad_rows to drop.",
    )


def _rewards_empty_reply(grader: Grader, reward: float, problem: Problem) -> InputError:
    return InputError(
        f"The grader {name_of(grader)} gives an empty reply {reward:g} on {_describe(problem)}.",
        "Correct the answer or the pattern, or the model will learn to say nothing.",
    )
