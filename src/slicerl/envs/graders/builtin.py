"""Graders of text, and sums of graders. Each is `grade(response, answer)`, or makes one."""

import copy
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.chat.thinking import after_thinking, is_still_thinking
from slicerl.envs.graders.calls import Context, Grader, GraderCall, WithKeywords, as_score, names_in
from slicerl.envs.graders.numbers import as_text
from slicerl.envs.resident import Resident
from slicerl.errors import InputError
from slicerl.types import Score


def exact_match(response: str, answer: object) -> float | None:
    """1 if the whole reply is `answer`, or one of a list of answers, else 0.

    Only white space is forgiven.
    """
    answers = answer if isinstance(answer, list | tuple | set | frozenset) else [answer]
    if not answers or any(entry is None or isinstance(entry, Mapping) for entry in answers):
        return None
    accepted = [_tidy(as_text(entry)) for entry in answers]
    return float(_tidy(after_thinking(response)) in accepted)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass(frozen=True)
class Regex:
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
    """A grader that gives 1 if `pattern` is in the reply.

    If it has a group, its last match must be the answer.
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
    parts: Mapping[str, tuple[float, Grader]]
    __name__ = "weighted_sum"

    @property
    def graders(self) -> list[Grader]:
        return [grader for _, grader in self.parts.values()]

    @property
    def context_names(self) -> list[str]:
        return sorted(set().union(*map(names_in, self.graders)))

    def __call__(self, response: str, answer: object, **context: object) -> Score:
        scores = []
        for grader in self.graders:
            wanted = {name: context[name] for name in names_in(grader) if name in context}
            scores.append(as_score(grader(response, copy.deepcopy(answer), **wanted), grader))
        return self.total(scores)

    def total(self, scores: list[Score]) -> Score:
        reward = 0.0
        metrics: dict[str, float] = {}
        for name, score in zip(self.parts, scores, strict=True):
            metrics |= {f"{name}_{key}": value for key, value in score.metrics.items()}
            if score.reward is not None:
                weight, _ = self.parts[name]
                reward += weight * score.reward
                metrics[name] = score.reward
        graded = all(score.reward is not None for score in scores)
        return Score(reward if graded else None, metrics)


def weighted_sum(**parts: tuple[float, Grader]) -> WeightedSum:
    """A grader made of `name=(weight, grader)` parts, each logged before weighting.

    If one gives None, so does the sum.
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


async def score_reply(
    grader: Grader, response: str, answer: object, call: GraderCall, context: Context | None = None
) -> Score:
    """Grades through `call`. Each part of a sum is its own call, so plain and async parts mix."""
    if isinstance(grader, WeightedSum):
        scores = []
        for part in grader.graders:
            scores.append(await score_reply(part, response, answer, call, context))
        return grader.total(scores)
    if context and (keywords := context.wanted_by(grader)):
        grader = WithKeywords(grader, keywords)
    # A grader that runs in this process could change the answer for the group's other replies.
    return as_score(await call(grader, response, copy.deepcopy(answer)), grader)


def resident(grader: Grader) -> Grader:
    """The same grader, with each part marked to stay in the processes that run it."""
    if not isinstance(grader, WeightedSum):
        return Resident(grader)
    parts = {name: (weight, resident(part)) for name, (weight, part) in grader.parts.items()}
    return WeightedSum(parts)
