"""The common task: rows of prompts and answers, and a function that grades one reply."""

import contextlib
import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

from slicerl.envs.data.fields import plain_name
from slicerl.envs.data.problems import BadRows, RowFormat, make_problems
from slicerl.envs.data.prompts import PromptTemplate, parse_template
from slicerl.envs.data.sources import Source, for_other_hosts, rereadable, rows_of
from slicerl.envs.graders.builtin import resident, score_reply
from slicerl.envs.graders.calls import Context, Grader, GraderCall, needs_rows
from slicerl.envs.graders.maths import math_answer
from slicerl.envs.graders.spec import load_grader
from slicerl.envs.protocol import Outcome, Policy, whole_reply
from slicerl.envs.reward_funcs import RewardFunc, RewardFuncs, check_reward_funcs, columns_of
from slicerl.envs.tools import Tool, reply_with_tools
from slicerl.errors import InputError, raise_all
from slicerl.types import Problem, Score, Split

# Part: Several evaluation sets in one split. Each problem carries the name of its own.

_NAME = re.compile(r"\w[\w.+-]*")


def is_named(source: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(source, Mapping) and bool(source)


def named_problems[Source](
    sources: Mapping[str, Source], read: Callable[[Source], Sequence[Problem]]
) -> list[Problem]:
    """An id begins with its set's name, since two sets may hold the same row."""
    problems = []
    errors = []
    for name, source in sources.items():
        try:
            _check_name(name)
            own = read(source)
        except InputError as error:
            errors.append(error)
            continue
        if not own:
            cause = f"The evaluation set {name} has no rows."
            errors.append(InputError(cause, "Give it some, or remove it."))
        for problem in own:
            problems.append(dataclasses.replace(problem, id=f"{name}/{problem.id}", eval_set=name))
    raise_all(errors)
    return problems


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"An evaluation set is named {name!r:.60}.",
            "Use letters, digits and _ . + -, since the name becomes part of a metric's.",
        )


def first_of_each(problems: Sequence[Problem], count: int | None) -> list[Problem]:
    """The first `count` problems of each set. None: all."""
    seen: Counter[str] = Counter()
    chosen = []
    for problem in problems:
        seen[problem.eval_set] += 1
        if count is None or seen[problem.eval_set] <= count:
            chosen.append(problem)
    return chosen


_TURNS_WITH_TOOLS = 4

log = logging.getLogger(__name__)


class _Default(str):
    """The value of an argument that was not given. With reward_funcs, another takes its place."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The arguments mean what the `env` settings mean.

    Rows may also be a list of dicts, and the grader a function. Making one reads nothing, so that
    a check can report a bad file and a bad grader together.
    """

    train: Source | None = field(default=None, repr=False)
    eval: Source | Mapping[str, Source] | None = field(default=None, repr=False)
    prompt_field: str = _Default("question")
    prompt_template: str | None = None
    answer_field: str | None = _Default("answer")
    system_prompt: str | None = None
    grader: str | Grader = _Default("math_answer")
    tools: Sequence[Tool] = ()
    """Functions that the model may call. The grader gets its first reply that calls none."""
    bad_rows: str = "refuse"
    reward_funcs: Sequence[RewardFunc] = ()
    """In place of a grader: functions as TRL takes them, each called once for a group."""
    reward_weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.bad_rows not in ("refuse", "drop"):
            raise InputError(f"bad_rows is {self.bad_rows!r:.60}.", "Use refuse or drop.")
        object.__setattr__(self, "train", rereadable(self.train))
        if type(self.eval) is dict:
            sets = {name: rereadable(rows) for name, rows in self.eval.items()}
            object.__setattr__(self, "eval", sets)
        object.__setattr__(self, "eval", rereadable(self.eval))
        if self.reward_funcs or self.reward_weights is not None:
            self._use_reward_funcs()

    def _use_reward_funcs(self) -> None:
        if not isinstance(self.grader, _Default):
            raise InputError("There is a grader, and there are reward_funcs.", "Give one of them.")
        functions = self.reward_funcs
        if not isinstance(functions, list | tuple):
            object.__setattr__(self, "reward_funcs", [functions])
        if isinstance(self.prompt_field, _Default):
            object.__setattr__(self, "prompt_field", _Default("prompt"))
        if isinstance(self.answer_field, _Default):
            object.__setattr__(self, "answer_field", None)
        check_reward_funcs(self.reward_funcs, self.reward_weights)

    @cached_property
    def _rewards(self) -> RewardFuncs:
        return RewardFuncs(self.reward_funcs, self.reward_weights)

    @property
    def max_turns(self) -> int:
        return _TURNS_WITH_TOOLS if self.tools else 1

    @cached_property
    def grade(self) -> Grader:
        """The grader as a function. Raises InputError if it cannot be loaded."""
        if isinstance(self.grader, str):
            return load_grader(self.grader)
        if not callable(self.grader):
            cause = f"The grader is {self.grader!r:.60}."
            raise InputError(cause, "Give a function, or the name of a grader.")
        return self.grader

    @cached_property
    def _resident_grader(self) -> Grader:
        return resident(self.grade)

    def __getstate__(self) -> dict[str, object]:
        """Loads the grader here, where its file is."""
        rows = {"train": for_other_hosts(self.train), "eval": for_other_hosts(self.eval)}
        return {**vars(self), **rows, "grade": self.grade}

    def problems(self, split: Split) -> list[Problem]:
        """Reads the split anew. One that is not set is empty, but an empty file is an error."""
        source = self.train if split == "train" else self.eval
        if source is None:
            return []
        if split == "eval" and is_named(source):
            return named_problems(source, lambda of_set: self._read(of_set, split))
        return self._read(source, split)

    def _read(self, source: Source, split: Split) -> list[Problem]:
        recipe = self._recipe()
        bad = BadRows()
        problems = make_problems(rows_of(source, split, recipe), recipe, bad)
        if bad.count and (self.bad_rows == "refuse" or not problems):
            raise bad.refusal(split, good=len(problems))
        if bad.count:
            log.warning("%s", bad.notice(split, good=len(problems)))
        if not problems and isinstance(source, str | os.PathLike):
            cause = f"env.{split}: {source} is empty: it has no rows."
            raise InputError(cause, "Name a file that has some.")
        return problems

    async def play(self, problem: Problem, policy: Policy) -> Score:
        if self.tools:
            reply = await reply_with_tools(policy, problem.messages, self.tools)
        else:
            reply = await policy.reply(problem.messages)
        if self.reward_funcs:
            return Score(None)
        context = Context(
            self._recipe().prompt_of(problem),
            problem.row,
            getattr(policy, "sampled_tokens", 0),
            getattr(policy, "truncated", False),
        )
        whole = whole_reply(policy, reply)
        return await score_reply(self._resident_grader, whole, problem.answer, policy.run, context)

    @property
    def score_group(self) -> Callable[..., Awaitable[list[Score]]] | None:
        return self._score_group if self.reward_funcs else None

    async def _score_group(
        self, problem: Problem, outcomes: list[Outcome], run: GraderCall
    ) -> list[Score]:
        prompt = self._recipe().prompt_of(problem)
        columns = columns_of(problem, prompt, self.prompt_field, outcomes)
        return await self._rewards.score(columns, run)

    @cached_property
    def _needs_rows(self) -> bool:
        with contextlib.suppress(InputError):  # The check of the grader reports it.
            return bool(self.reward_funcs) or needs_rows(self.grade)
        return False

    def _recipe(self) -> RowFormat:
        # Unless they are dropped, such rows stay, and their replies get no grade.
        needs_maths = self.bad_rows == "drop" and self.grader in ("math_answer", math_answer)
        prompt: str | PromptTemplate = self.prompt_field
        if self.prompt_template is not None:
            prompt = parse_template(self.prompt_template)
            self._check_template(prompt)
        return RowFormat(
            prompt, self.answer_field, self.system_prompt, needs_maths, keeps_rows=self._needs_rows
        )

    def _check_template(self, template: PromptTemplate) -> None:
        used = set(map(plain_name, template.fields))
        prompt = self.prompt_field
        is_chosen = prompt != Dataset.prompt_field and not isinstance(prompt, _Default)
        if is_chosen and plain_name(prompt) not in used:
            raise InputError(
                f"env.prompt_field is {prompt!r}, but env.prompt_template does not use that field.",
                f"Put {{{prompt}}} in the template, or remove one of the two settings.",
            )
        answer = self.answer_field
        if answer is not None and plain_name(answer) in used:
            raise InputError(
                f"env.prompt_template would show the model the answer, through {{{answer}}}.",
                f"Write {{{{{answer}}}}} for literal braces. "
                "If it is meant, set env.answer_field to null.",
            )
