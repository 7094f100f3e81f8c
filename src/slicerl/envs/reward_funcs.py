"""Runs reward functions that were written for TRL. Each is called once for a group, with lists."""

import asyncio
import copy
import inspect
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from slicerl.chat.messages import is_continued
from slicerl.envs.data.fields import Fields, normalize_name
from slicerl.envs.graders.calls import (
    ContractError,
    GraderCall,
    as_score,
    is_async,
    name_of,
    refuse_lists,
)
from slicerl.envs.protocol import Outcome
from slicerl.envs.resident import Resident
from slicerl.errors import GradingError, InputError
from slicerl.types import Message, Problem, Score

type RewardFunc = Callable[..., Any]
type Columns = Mapping[str, Any]
"""A reward function's keyword arguments. All but `trainer_state` have an entry for each reply."""

_LOGGERS = ("log_metric", "log_extra")


class RewardFuncs:
    """A weighted sum of reward functions, each of which is logged under its name."""

    def __init__(self, functions: Sequence[RewardFunc], weights: Sequence[float] | None) -> None:
        self._weights = [1.0] * len(functions) if weights is None else list(weights)
        self._functions: dict[str, Resident] = {}
        self._required: dict[str, list[str]] = {}
        for number, function in enumerate(functions, 1):
            name = name_of(function)
            if name in self._functions:
                name = f"{name}_{number}"
            kind = _AsyncColumnCaller if is_async(function) else _ColumnCaller
            self._functions[name] = Resident(kind(function, name))
            self._required[name] = _required_arguments(function)

    async def score(self, columns: Columns, run: GraderCall) -> list[Score]:
        """Returns a score for each reply. A function's None is left out of that reply's sum.

        If a function fails, or gives NaN or an infinity, there is no grade, since the others alone
        would reward something else.
        """
        calls = [self._rewards_from(name, columns, run) for name in self._functions]
        parts = await asyncio.gather(*calls)
        return [self._total(rewards) for rewards in zip(*parts, strict=True)]

    async def _rewards_from(self, name: str, columns: Columns, run: GraderCall) -> list[Score]:
        """Returns one function's score for each reply. It has an error unless it was a None."""
        who = f"The reward function {name}"
        given = [*columns, *_LOGGERS]
        if missing := [argument for argument in self._required[name] if argument not in given]:
            raise ContractError(
                f"{who} needs {', '.join(missing)}, which no row has.",
                f"It can be given {', '.join(given)}.",
            )
        replies = len(columns["completions"])
        # A function that runs in this process could change the lists for the other functions.
        results, logged = await run(self._functions[name], copy.deepcopy(columns))
        scores = []
        for index, result in enumerate(one_for_each(results, replies, who)):
            try:
                score = as_score(result, self._functions[name])
            except GradingError as error:
                remedy = "Return a number or None for each reply."
                raise ContractError(f"The reward function {error}.", remedy) from None
            refuse_lists(score, who)
            number = result.reward if isinstance(result, Score) else result
            is_fault = score.reward is None and number is not None
            fault = f"{who} returned {number}." if is_fault else None
            scores.append(
                Score(score.reward, logged.means(), error=fault, extra=logged.texts(index))
            )
        return scores

    def _total(self, scores: Sequence[Score]) -> Score:
        terms = []
        parts: dict[str, float] = {}
        logged: dict[str, float] = {}
        extra: dict[str, str] = {}
        for name, weight, score in zip(self._functions, self._weights, scores, strict=True):
            logged |= score.metrics
            extra |= score.extra
            if score.reward is not None:
                terms.append(weight * score.reward)
                parts[name] = score.reward
        error = next((score.error for score in scores if score.error), None)
        if not terms and not error:
            error = "Every reward function returned None."
        return Score(None if error else sum(terms), logged | parts, error=error, extra=extra)


def columns_of(
    problem: Problem, prompt: str | list[Message], prompt_field: str, outcomes: Sequence[Outcome]
) -> Columns:
    """Returns the keyword arguments that TRL would pass for this group.

    A completion is text if the prompt is text. Otherwise it is the messages after the prompt.
    """
    row = problem.row or {}
    others = [name for name in row if normalize_name(name) != normalize_name(prompt_field)]
    shared = {str(name): row[name] for name in others} | {"prompts": prompt}
    columns = {name: [value] * len(outcomes) for name, value in shared.items()}
    columns["completion_ids"] = [outcome.tokens for outcome in outcomes]
    if isinstance(prompt, str):
        columns["completions"] = [outcome.reply for outcome in outcomes]
    else:
        start = len(prompt) - 1 if is_continued(prompt) else len(prompt)
        columns["completions"] = [
            (outcome.parsed_messages or outcome.messages)[start:] for outcome in outcomes
        ]
    return columns | {"trainer_state": outcomes[0].trainer_state}


def with_every_column(problems: Sequence[Problem]) -> list[Problem]:
    """Gives each problem's row None for the columns that only other rows have, as a table would."""
    blank = dict.fromkeys(name for problem in problems for name in problem.row or ())
    filled = []
    for problem in problems:
        row = dict(problem.row or {})
        missing = {name: None for name in blank if name not in row}
        filled.append(replace(problem, row=Fields(row | missing)) if missing else problem)
    return filled


def one_for_each(results: Any, replies: int, who: str) -> list[Any]:
    """Returns a list or an array as a list, and refuses any other length than `replies`.

    `who` names the function that returned it, for the error.
    """
    results = results.tolist() if hasattr(results, "tolist") else results
    remedy = "Return a list with one score for each reply, in their order."
    if not isinstance(results, list | tuple):
        cause = f"{who} returned 1 value, {results!r:.60}, and no list, for {replies} replies."
        raise ContractError(cause, remedy)
    if len(results) != replies:
        scores = "1 score" if len(results) == 1 else f"{len(results)} scores"
        raise ContractError(f"{who} returned {scores} for {replies} replies.", remedy)
    return list(results)


def check_reward_funcs(functions: Sequence[RewardFunc], weights: Sequence[float] | None) -> None:
    """Refuses anything but functions, with either no weights or one finite weight for each."""
    for function in functions:
        if not callable(function):
            raise InputError(
                f"reward_funcs holds {function!r:.60}, which is not a function.",
                "Give functions. Name a reward model in env.reward_model.",
            )
    if weights is None:
        return
    if len(weights) != len(functions):
        raise InputError(
            f"There are {len(weights)} reward_weights for {len(functions)} reward_funcs.",
            "Give one weight for each function, or none.",
        )
    if not all(hasattr(weight, "__float__") and math.isfinite(weight) for weight in weights):
        raise InputError(f"reward_weights is {weights!r:.80}.", "Give finite numbers.")


def _required_arguments(function: RewardFunc) -> list[str]:
    """Returns the parameters with no default. A decorator may fill those of what it wraps."""
    return [
        name
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


class _Logged:
    """What one call of a reward function has logged. It travels back with the rewards."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extra: dict[str, list[str]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        self._extra[str(column)] += map(str, values)

    def means(self) -> dict[str, float]:
        return {name: statistics.mean(values) for name, values in self._metrics.items()}

    def texts(self, reply: int) -> dict[str, str]:
        return {name: texts[reply] for name, texts in self._extra.items() if reply < len(texts)}


@dataclass(frozen=True)
class _ColumnCaller:
    """Calls a reward function with those arguments that its signature accepts."""

    function: RewardFunc
    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def _call(self, columns: Columns, logged: _Logged) -> Any:
        arguments = {**columns, **{name: getattr(logged, name) for name in _LOGGERS}}
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return self.function(**arguments)

    def __call__(self, columns: Columns) -> Any:
        logged = _Logged()
        return self._call(columns, logged), logged


class _AsyncColumnCaller(_ColumnCaller):
    """The same, for an `async def` function."""

    async def __call__(self, columns: Columns) -> Any:
        logged = _Logged()
        return await self._call(columns, logged), logged
