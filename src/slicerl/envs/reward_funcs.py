"""Runs reward functions that were written for TRL. Each is called once for a group, with lists."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.chat.messages import is_continued
from slicerl.envs.data.fields import normalize_name
from slicerl.envs.graders.calls import GraderCall, as_score, is_async, name_of
from slicerl.envs.protocol import Outcome
from slicerl.envs.resident import Resident
from slicerl.errors import GradingError, InputError
from slicerl.types import Message, Problem, Score

type RewardFunc = Callable[..., Any]
type Columns = Mapping[str, list[Any]]
"""A reward function's keyword arguments. Each is a list with one entry for each reply."""


class RewardFuncs:
    """A weighted sum of reward functions, each of which is logged under its name."""

    def __init__(self, functions: Sequence[RewardFunc], weights: Sequence[float] | None) -> None:
        self._weights = [1.0] * len(functions) if weights is None else list(weights)
        self._functions: dict[str, Resident] = {}
        for number, function in enumerate(functions, 1):
            name = name_of(function)
            if name in self._functions:
                name = f"{name}_{number}"
            kind = _AsyncColumnCaller if is_async(function) else _ColumnCaller
            self._functions[name] = Resident(kind(function, name))

    async def score(self, columns: Columns, run: GraderCall) -> list[Score]:
        """Returns a score for each reply. A function's None is left out of that reply's sum.

        If one function fails, no reply gets a grade, since the others alone would reward something
        else.
        """
        calls = [self._rewards_from(name, columns, run) for name in self._functions]
        parts = await asyncio.gather(*calls)
        return [self._total(rewards) for rewards in zip(*parts, strict=True)]

    async def _rewards_from(
        self, name: str, columns: Columns, run: GraderCall
    ) -> list[float | None]:
        function = self._functions[name]
        # A function that runs in this process could change the lists for the other functions.
        results = await run(function, copy.deepcopy(columns))
        results = one_for_each(results, len(columns["completions"]), f"The reward function {name}")
        try:
            return [as_score(result, function).reward for result in results]
        except GradingError as error:
            raise InputError(
                f"The reward function {error}.", "Return a number or None for each reply."
            ) from None

    def _total(self, numbers: Sequence[float | None]) -> Score:
        reward = 0.0
        parts = {}
        for name, weight, number in zip(self._functions, self._weights, numbers, strict=True):
            if number is not None:
                reward += weight * number
                parts[name] = number
        return Score(reward if parts else None, parts)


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
        columns["completions"] = [outcome.messages[start:] for outcome in outcomes]
    return columns


def one_for_each(results: Any, replies: int, who: str) -> list[Any]:
    """Returns a list or an array as a list, and refuses any other length than `replies`.

    `who` names the function that returned it, for the error.
    """
    results = results.tolist() if hasattr(results, "tolist") else results
    remedy = "Return a list with one score for each reply, in their order."
    if not isinstance(results, list | tuple):
        cause = f"{who} returned 1 value, {results!r:.60}, and no list, for {replies} replies."
        raise InputError(cause, remedy)
    if len(results) != replies:
        scores = "1 score" if len(results) == 1 else f"{len(results)} scores"
        raise InputError(f"{who} returned {scores} for {replies} replies.", remedy)
    return list(results)


def check_reward_funcs(functions: Sequence[RewardFunc], weights: Sequence[float] | None) -> None:
    """Refuses anything but functions, with either no weights or one finite weight for each."""
    for function in functions:
        if not callable(function):
            raise InputError(
                f"reward_funcs holds {function!r:.60}, which is not a function.",
                "Give functions. For a reward model, write one that loads it on first use.",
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


@dataclass(frozen=True)
class _ColumnCaller:
    """Calls a reward function with those columns that its signature accepts."""

    function: RewardFunc
    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def _accepted(self, columns: Columns) -> Columns:
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return columns
        return {name: column for name, column in columns.items() if name in parameters}

    def __call__(self, columns: Columns) -> Any:
        return self.function(**self._accepted(columns))


class _AsyncColumnCaller(_ColumnCaller):
    """The same, for an `async def` function."""

    async def __call__(self, columns: Columns) -> Any:
        return await self.function(**self._accepted(columns))
