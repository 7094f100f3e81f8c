"""What a grader is, and what it may return."""

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any

from slicerl.errors import GradingError
from slicerl.types import Score

type Grader = Callable[[str, Any], Any]
"""`grade(response, answer)`, plain or async. It returns a number, a Score, or None for no grade."""

type Call = Callable[..., Awaitable[Any]]
"""`call(function, *args)`, as `Policy.run` and `GradingPool.run` are."""


class GradingTimeout(GradingError):
    """A grader or tool ran out of time."""


def is_async(function: Callable[..., object]) -> bool:
    call_method = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method)


def name_of(function: Callable[..., object]) -> str:
    function = getattr(function, "func", function)  # A functools.partial has no name.
    return getattr(function, "__name__", type(function).__name__)


def as_score(result: Any, grader: Grader) -> Score:
    """Checks what `grader` returned. NaN and infinity mean "could not be graded", as None does."""
    score = result if isinstance(result, Score) else Score(result)
    reward = math.nan if score.reward is None else _number(score.reward, grader)
    metrics = {name: _number(value, grader) for name, value in score.metrics.items()}
    return Score(reward if math.isfinite(reward) else None, metrics)


def _number(value: object, grader: Grader) -> float:
    try:
        # float() alone would also take the text "1".
        if hasattr(value, "__float__") and not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise GradingError(f"{name_of(grader)} returned {value!r:.80}, which is not a number")
