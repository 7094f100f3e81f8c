"""The calling convention of graders: which arguments they get, and what they may return.

Grader processes import this module, so it must stay quick to import.
"""

import contextlib
import copy
import enum
import functools
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slicerl.errors import GradingError, InputError
from slicerl.types import Message, Score

type Grader = Callable[..., Any]
"""`grade(response, answer)`, plain or async. It returns a number, a Score, or None for no grade."""

type GraderCall = Callable[..., Awaitable[Any]]
"""An async `call(function, *args)` that runs a grader, such as `Policy.run`."""

CONTEXT_NAMES = ("prompt", "row", "tokens", "truncated")
"""The fields of `GraderContext`."""
NOT_FINITE = "reply_rewards must be finite"
"""Begins the error of a score that has lost its reward for that reason."""
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class GradingTimeout(GradingError):
    """A grader or tool ran out of time."""


class ContractError(InputError):
    """A user's function takes or returns the wrong kind of thing, which no reply can excuse."""


@dataclass(frozen=True)
class GraderContext:
    """What a grader gets besides the reply and the answer, if it has parameters of these names."""

    prompt: str | list[Message]
    row: Mapping[str, Any] | None
    tokens: int
    truncated: bool

    def keywords_for(self, grader: Grader) -> dict[str, object]:
        """Returns the fields that the grader asks for.

        They are copies, since a grader that runs in this process could change them for the rest of
        the group.
        """
        return {name: copy.deepcopy(getattr(self, name)) for name in context_names(grader)}


@dataclass(frozen=True)
class WithKeywords:
    """A grader with the keyword arguments of one call.

    `functools.partial` cannot serve: it would unwrap a `Resident`, whose function would then be
    sent with every call.
    """

    func: Grader
    keywords: Mapping[str, object]

    def load_before_call(self) -> None:
        if hasattr(self.func, "load_before_call"):
            self.func.load_before_call()

    def __call__(self, response: str, answer: object) -> object:
        return self.func(response, answer, **self.keywords)


def as_score(result: Any, source: Callable[..., object]) -> Score:
    """Validates what the function `source` returned, and converts it to a Score of floats.

    A reward of NaN or infinity leaves the reply with no grade, and the score's `error` says so. A
    part with such a value is not logged, and one in `reply_rewards` costs the episode its grade.
    Raises GradingError for anything that is not a number.
    """
    score = result if isinstance(result, Score) else Score(result)
    returned = f"{name_of(source)} returned"
    if isinstance(result, Mapping):
        raise GradingError(
            f"{returned} {result!r:.80}, which is not a number. "
            "For a reward with parts, return slicerl.Score(reward, parts)"
        )
    reward = _finite(score.reward, returned)
    if not isinstance(score.metrics, Mapping):
        raise GradingError(
            f"{returned} a Score whose parts are {score.metrics!r:.80}, not a dict of numbers"
        )
    parts = {}
    for name, value in score.metrics.items():
        number = _finite(_number_from_text(value), f"{returned} a Score whose part {name!r} is")
        if number is not None:
            parts[str(name)] = number
    error = (score.error or f"The grader returned {score.reward}.") if reward is None else None
    if not isinstance(score.extra, Mapping):
        raise GradingError(f"{returned} a Score whose extra is {score.extra!r:.80}, not a dict")
    extra = {str(name): str(text) for name, text in score.extra.items()}
    checked = Score(reward, parts, error=error and str(error), extra=extra)
    return _with_lists(checked, score, returned) if has_lists(score) else checked


def has_lists(score: Score) -> bool:
    """Returns whether a score gives its replies rewards or roles of their own."""
    return score.reply_rewards is not None or score.roles is not None


def check_list_lengths(score: Score, replies: int, who: str) -> None:
    """Raises ContractError unless each list of the score has an entry for each reply."""
    for name, entries in (("reply_rewards", score.reply_rewards), ("roles", score.roles)):
        if entries is not None and len(entries) != replies:
            raise ContractError(
                f"{who} returned a Score whose {name} has length {len(entries)}, "
                f"but the episode has {replies} {'reply' if replies == 1 else 'replies'}.",
                "Give an entry for each reply, and None for one that is not to be trained. "
                "`await policy.replies()` and `outcome.replies` list them.",
            )


def refuse_lists(score: Score, who: str) -> None:
    """Raises ContractError if a part of a sum has lists, since the sum would lose them."""
    if has_lists(score):
        raise ContractError(
            f"{who} returned a Score with reply_rewards or roles, which a sum of rewards lacks.",
            "Return those from an environment's play or score_group.",
        )


def is_async(function: Callable[..., object]) -> bool:
    """Returns whether calling `function` gives a coroutine, looking through wrappers."""
    if isinstance(function, functools.partial | WithKeywords):
        return is_async(function.func)
    call_method = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method)


def name_of(function: Callable[..., object]) -> str:
    """Returns the name under which a function is logged, looking through wrappers."""
    while isinstance(function, functools.partial | WithKeywords):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def needs_rows(grader: Grader) -> bool:
    """Returns whether problems must keep their rows for this grader.

    `prompt` needs the row too, since only the row tells whether the prompt was text or messages.
    """
    return not {"prompt", "row"}.isdisjoint(context_names(grader))


def context_names(grader: Grader) -> list[str]:
    """Returns the names of the `GraderContext` fields that a grader asks for."""
    if isinstance(grader, functools.partial) and not grader.args:
        return [name for name in context_names(grader.func) if name not in grader.keywords]
    # A wrapper, such as a weighted sum, declares the names that its inner graders take.
    if (declared := getattr(grader, "context_names", None)) is not None:
        return list(declared)
    return [
        parameter.name for parameter in _extra_parameters(grader) if _asks_for_context(parameter)
    ]


def missing_parameters(grader: Grader) -> list[str]:
    """Returns the names of the grader's required parameters that no call would fill."""
    if hasattr(grader, "load_before_call") and hasattr(grader, "load"):
        grader = grader.load()
    return [
        parameter.name
        for parameter in _extra_parameters(grader)
        if parameter.default is parameter.empty and parameter.name not in CONTEXT_NAMES
    ]


def _with_lists(checked: Score, given: Score, returned: str) -> Score:
    """Returns `checked` with the lists of `given`, as floats and as text."""
    rewards = roles = None
    if given.roles is not None:
        what = f"{returned} a Score whose roles"
        roles = [_role(role, f"{what} hold") for role in _entries(given.roles, what)]
    if given.reply_rewards is not None:
        what = f"{returned} a Score whose reply_rewards"
        entries = _entries(given.reply_rewards, what)
        rewards = [_finite(entry, f"{what} hold") for entry in entries]
        for entry, reward in zip(entries, rewards, strict=True):
            if reward is None and entry is not None:
                error = f"{NOT_FINITE}, and {returned} {entry} among them."
                return replace(checked, reward=None, error=error)
    return replace(checked, reply_rewards=rewards, roles=roles)


def _entries(value: Any, what: str) -> Sequence[object]:
    """Returns a list or an array as a list. Text, a set or a dict has no order of replies."""
    entries = np.asarray(value).tolist() if hasattr(value, "__array__") else value
    if isinstance(entries, str | bytes) or not isinstance(entries, Sequence):
        raise GradingError(f"{what} are {value!r:.80}, not a list with an entry for each reply")
    return entries


def _role(value: object, what: str) -> str | None:
    if not isinstance(value, str | numbers.Integral | enum.Enum | None):
        raise GradingError(f"{what} {value!r:.80}, which is neither text nor a whole number")
    return None if value is None else str(value)


def _number_from_text(part: object) -> object:
    """Converts a number in text, such as a judge writes, to a float. Only parts may be text."""
    with contextlib.suppress(ValueError):
        return float(part) if isinstance(part, str) else part
    return part


def _finite(value: object, what: str) -> float | None:
    """Returns `value` as a float, or None if it is not finite. `what` starts the error."""
    if value is None:
        return None
    # float() alone would also take the text "1".
    if hasattr(value, "__float__") and not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            return number if math.isfinite(number) else None
    raise GradingError(f"{what} {value!r:.80}, which is not a number")


def _extra_parameters(grader: Grader) -> list[inspect.Parameter]:
    """Returns the grader's parameters after the reply and the answer."""
    try:
        own = inspect.signature(grader, follow_wrapped=False).parameters.values()
        # The wrapped function's parameters count only if its decorator passes keywords on.
        forwards_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own)
        parameters = list(
            inspect.signature(grader).parameters.values() if forwards_keywords else own
        )
    except (TypeError, ValueError):
        return []
    positional = sum(parameter.kind in _POSITIONAL for parameter in parameters)
    others = parameters[min(positional, 2) :]
    return [parameter for parameter in others if parameter.kind in _NAMED]


def _asks_for_context(parameter: inspect.Parameter) -> bool:
    """Returns whether a parameter should be filled from the context.

    One with a real default, such as a judge's own `prompt`, keeps that default.
    """
    default = parameter.default
    is_placeholder = isinstance(default, str | int | None) and not default
    return parameter.name in CONTEXT_NAMES and (default is parameter.empty or is_placeholder)
