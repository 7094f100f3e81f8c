"""What a grader is, and what it may return."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from slicerl.errors import GradingError
from slicerl.types import Message, Score

type Grader = Callable[..., Any]
"""`grade(response, answer)`, plain or async. It returns a number, a Score, or None for no grade."""

type GraderCall = Callable[..., Awaitable[Any]]
"""`call(function, *args)`, as `Policy.run` and `GradingPool.run` are."""


class GradingTimeout(GradingError):
    """A grader or tool ran out of time."""


@dataclass(frozen=True)
class WithKeywords:
    """For one call. A functools.partial would unwrap a `Resident`, and so send it every time."""

    func: Grader
    keywords: Mapping[str, object]

    def load_before_call(self) -> None:
        if hasattr(self.func, "load_before_call"):
            self.func.load_before_call()

    def __call__(self, response: str, answer: object) -> object:
        return self.func(response, answer, **self.keywords)


def is_async(function: Callable[..., object]) -> bool:
    if isinstance(function, functools.partial | WithKeywords):
        return is_async(function.func)
    call_method = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method)


def name_of(function: Callable[..., object]) -> str:
    while isinstance(function, functools.partial | WithKeywords):  # They have no name.
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def as_score(result: Any, source: Callable[..., object]) -> Score:
    """Checks what a grader or `play` returned, and gives it in plain floats.

    NaN and infinity mean what None does: no grade, or for a part, no value in this episode.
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
        number = _finite(_from_text(value), f"{returned} a Score whose part {name!r} is")
        if number is not None:
            parts[str(name)] = number
    return Score(reward, parts)


def _from_text(part: object) -> object:
    """A part is only logged, so it may be a number in text, as a judge's reply holds one."""
    with contextlib.suppress(ValueError):
        return float(part) if isinstance(part, str) else part
    return part


def _finite(value: object, what: str) -> float | None:
    if value is None:
        return None
    # float() alone would also take the text "1".
    if hasattr(value, "__float__") and not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            return number if math.isfinite(number) else None
    raise GradingError(f"{what} {value!r:.80}, which is not a number")


# Part: What a grader gets beside the reply and the answer, if it has parameters of these names.

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Context:
    prompt: str | list[Message]
    row: Mapping[str, Any] | None
    tokens: int
    truncated: bool

    def wanted_by(self, grader: Grader) -> dict[str, object]:
        """Copies, since a grader that runs in this process could change them for the group."""
        return {name: copy.deepcopy(getattr(self, name)) for name in names_in(grader)}


NAMES = tuple(field.name for field in dataclasses.fields(Context))


def needs_rows(grader: Grader) -> bool:
    """A prompt's form, text or messages, is also known only from its row."""
    return not {"prompt", "row"}.isdisjoint(names_in(grader))


def names_in(grader: Grader) -> list[str]:
    if isinstance(grader, functools.partial) and not grader.args:
        return [name for name in names_in(grader.func) if name not in grader.keywords]
    # A grader that stands for others tells for them.
    if (told := getattr(grader, "context_names", None)) is not None:
        return list(told)
    return [parameter.name for parameter in _further(grader) if _asks_for_context(parameter)]


def unfilled(grader: Grader) -> list[str]:
    """The parameters that no call would give a value."""
    if hasattr(grader, "load_before_call") and hasattr(grader, "load"):
        grader = grader.load()
    needed = [each.name for each in _further(grader) if each.default is each.empty]
    return [name for name in needed if name not in NAMES]


def _further(grader: Grader) -> list[inspect.Parameter]:
    """Its parameters after the reply and the answer."""
    try:
        own = inspect.signature(grader, follow_wrapped=False).parameters.values()
        # Only a decorator that hands keywords on can be given what the function under it names.
        hands_on = any(each.kind is each.VAR_KEYWORD for each in own)
        parameters = list(inspect.signature(grader).parameters.values() if hands_on else own)
    except (TypeError, ValueError):
        return []
    taken = [parameter for parameter in parameters if parameter.kind in _POSITIONAL][:2]
    return [each for each in parameters[len(taken) :] if each.kind in _NAMED]


def _asks_for_context(parameter: inspect.Parameter) -> bool:
    """One with a real default, such as a judge's own `prompt`, keeps it."""
    default = parameter.default
    is_placeholder = isinstance(default, str | int | None) and not default
    return parameter.name in NAMES and (default is parameter.empty or is_placeholder)
