"""The graders of text, weighted sums of graders, and the function that applies any grader.

Stored runs identify a built-in grader by its function's name and its fields' values. Changing those
would make a resume report another grader.
"""

import copy
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.chat.messages import after_thinking, is_still_thinking
from slicerl.envs.graders.calls import (
    Grader,
    GraderCall,
    GraderContext,
    WithKeywords,
    as_score,
    context_names,
    refuse_lists,
)
from slicerl.envs.graders.maths import math_answer
from slicerl.envs.graders.notation import as_text
from slicerl.envs.resident import Resident
from slicerl.errors import InputError
from slicerl.types import Score


def exact_match(response: str, answer: object) -> float | None:
    """Returns 1 if the whole reply equals `answer`, or one of a list of answers, and 0 if not.

    Thinking and differences in white space are ignored.
    """
    answers = answer if isinstance(answer, list | tuple | set | frozenset) else [answer]
    if not answers or any(entry is None or isinstance(entry, Mapping) for entry in answers):
        return None
    accepted = [_normalized(as_text(entry)) for entry in answers]
    return float(_normalized(after_thinking(response)) in accepted)


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass(frozen=True)
class Regex:
    """The grader that `regex` returns."""

    pattern: re.Pattern[str]
    __name__ = "regex"

    def __call__(self, response: str, answer: object) -> float | None:
        if not self.pattern.groups:
            return float(self.pattern.search(response) is not None)
        if is_still_thinking(response):
            return 0.0
        matches = list(self.pattern.finditer(response))
        return exact_match(matches[-1][1] or "", answer) if matches else 0.0


def regex(pattern: str | re.Pattern[str]) -> Regex:
    """Returns a grader that gives 1 if `pattern` is found in the reply.

    If the pattern has a group, the first group of its last match must equal the answer.
    """
    try:
        return Regex(re.compile(pattern))
    except re.error as error:
        raise InputError(
            f"env.grader: {pattern!r} is not a regular expression: {error}.",
            "Write it in Python's syntax.",
        ) from error


@dataclass(frozen=True)
class WeightedSum:
    """The grader that `weighted_sum` returns."""

    parts: Mapping[str, tuple[float, Grader]]
    __name__ = "weighted_sum"

    @property
    def graders(self) -> list[Grader]:
        return [grader for _, grader in self.parts.values()]

    @property
    def context_names(self) -> list[str]:
        """The context fields that any of the parts asks for."""
        return sorted(set().union(*map(context_names, self.graders)))

    def __call__(self, response: str, answer: object, **context: object) -> Score:
        scores = []
        for grader in self.graders:
            wanted = {name: context[name] for name in context_names(grader) if name in context}
            scores.append(as_score(grader(response, copy.deepcopy(answer), **wanted), grader))
        return self.total(scores)

    def total(self, scores: list[Score]) -> Score:
        """Combines the parts' scores, which are in the order of `parts`."""
        reward = 0.0
        metrics: dict[str, float] = {}
        for name, score in zip(self.parts, scores, strict=True):
            refuse_lists(score, f"The grader {name}")
            metrics |= {f"{name}_{key}": value for key, value in score.metrics.items()}
            if score.reward is not None:
                weight, _ = self.parts[name]
                reward += weight * score.reward
                metrics[name] = score.reward
        ungraded = next((score for score in scores if score.reward is None), None)
        return Score(None, metrics, error=ungraded.error) if ungraded else Score(reward, metrics)


def weighted_sum(**parts: tuple[float, Grader]) -> WeightedSum:
    """Returns a grader that adds up parts, which are given as `name=(weight, grader)`.

    Each part is logged under its name, before weighting. If one part gives None, so does the sum.
    """
    usage = 'Write it as in weighted_sum(right=(0.9, math_answer), boxed=(0.1, regex("boxed"))).'
    if not parts:
        raise InputError("weighted_sum has no parts.", usage)
    for name, part in parts.items():
        match part:
            case (int() | float() as weight, grader) if math.isfinite(weight) and callable(grader):
                continue
        raise InputError(f"The part {name} of weighted_sum is not a weight and a function.", usage)
    return WeightedSum(parts)


def reward_range(grader: Grader) -> tuple[float, float] | None:
    """Returns the lowest and highest reward of a grader whose parts are all built in, or None."""
    if grader in (math_answer, exact_match) or isinstance(grader, Regex):
        return 0.0, 1.0
    if not isinstance(grader, WeightedSum):
        return None
    lowest = highest = 0.0
    for weight, part in grader.parts.values():
        if (bounds := reward_range(part)) is None:
            return None
        lowest += min(weight * bound for bound in bounds)
        highest += max(weight * bound for bound in bounds)
    return lowest, highest


async def score_reply(
    grader: Grader,
    response: str,
    answer: object,
    call: GraderCall,
    context: GraderContext | None = None,
) -> Score:
    """Grades one reply by running the grader through `call`.

    Each part of a sum is a call of its own, so a sum can mix plain and async graders.
    """
    if isinstance(grader, WeightedSum):
        scores = []
        for part in grader.graders:
            scores.append(await score_reply(part, response, answer, call, context))
        return grader.total(scores)
    if context and (keywords := context.keywords_for(grader)):
        grader = WithKeywords(grader, keywords)
    # A grader that runs in this process could change the answer for the group's other replies.
    return as_score(await call(grader, response, copy.deepcopy(answer)), grader)


def as_resident(grader: Grader) -> Grader:
    """Returns the grader with each part marked to stay in the processes that run it."""
    if not isinstance(grader, WeightedSum):
        return Resident(grader)
    parts = {name: (weight, as_resident(part)) for name, (weight, part) in grader.parts.items()}
    return WeightedSum(parts)
