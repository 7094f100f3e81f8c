"""`Dataset`, the most common kind of task: rows of prompts and answers, and a grader."""

import contextlib
import logging
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from slicerl.envs.data.fields import normalize_name
from slicerl.envs.data.preferences import PROMPT
from slicerl.envs.data.problems import ROW_FORMAT, BadRows, RowFormat, make_problems
from slicerl.envs.data.prompts import PromptTemplate, parse_template
from slicerl.envs.data.sources import Source, for_other_hosts, read_rows, rereadable
from slicerl.envs.graders.builtin import as_resident, score_reply
from slicerl.envs.graders.calls import Grader, GraderCall, GraderContext, needs_rows
from slicerl.envs.graders.maths import math_answer
from slicerl.envs.graders.spec import load_grader
from slicerl.envs.protocol import Outcome, Policy, whole_reply
from slicerl.envs.reward_funcs import (
    RewardFunc,
    RewardFuncs,
    check_reward_funcs,
    columns_of,
    with_every_column,
)
from slicerl.envs.tools import Tool, reply_with_tools
from slicerl.errors import InputError, raise_all
from slicerl.types import Problem, Score, Split

_EVAL_SET_NAME = re.compile(r"\w[\w.+-]*")
_MAX_TURNS_WITH_TOOLS = 4

log = logging.getLogger(__name__)


class _Default(str):
    """Marks the default of an argument, since `reward_funcs` changes only those not given."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A task that consists of rows of prompts and answers, and a grader that scores one reply.

    The arguments mean the same as the `env` settings. Rows may also be a list or a table, and the
    grader may be a function.

    Creating a dataset reads no file, so that `slicerl check` can report a bad file and a bad grader
    together.
    """

    train: Source | None = field(default=None, repr=False)
    eval: Source | Mapping[str, Source] | None = field(default=None, repr=False)
    prompt_field: str = _Default("question")
    prompt_template: str | None = None
    answer_field: str | None = _Default("answer")
    system_prompt: str | None = None
    grader: str | Grader = _Default("math_answer")
    tools: Sequence[Tool] = ()
    """Functions that the model may call. The grader gets the first reply that calls none."""
    bad_rows: str = "refuse"
    reward_funcs: Sequence[RewardFunc] = ()
    """Reward functions in TRL's form, used instead of a grader. Each is called once a group."""
    reward_weights: Sequence[float] | None = None
    has_pairs: bool = False
    """Whether the rows are preference pairs. A run of dpo sets it."""

    def __post_init__(self) -> None:
        if self.bad_rows not in ("refuse", "drop"):
            raise InputError(f"bad_rows is {self.bad_rows!r:.60}.", "Use refuse or drop.")
        object.__setattr__(self, "train", rereadable(self.train))
        if type(self.eval) is dict:
            sets = {name: rereadable(rows) for name, rows in self.eval.items()}
            object.__setattr__(self, "eval", sets)
        object.__setattr__(self, "eval", rereadable(self.eval))
        if self.reward_funcs or self.reward_weights is not None:
            self._check_reward_funcs()
        if self.reward_funcs or self.has_pairs:  # The defaults become TRL's column names.
            if isinstance(self.prompt_field, _Default):
                object.__setattr__(self, "prompt_field", _Default(PROMPT))
            object.__setattr__(self, "answer_field", self.named_answer_field)

    @property
    def named_answer_field(self) -> str | None:
        """The answer's field if the user named one, and None in place of the default."""
        return None if isinstance(self.answer_field, _Default) else self.answer_field

    @property
    def has_named_reward(self) -> bool:
        """Whether the user named a grader or gave `reward_funcs`."""
        return bool(self.reward_funcs) or not isinstance(self.grader, _Default)

    def _check_reward_funcs(self) -> None:
        if not isinstance(self.grader, _Default):
            raise InputError("There is a grader, and there are reward_funcs.", "Give one of them.")
        functions = self.reward_funcs
        if not isinstance(functions, list | tuple):
            object.__setattr__(self, "reward_funcs", [functions])
        check_reward_funcs(self.reward_funcs, self.reward_weights)

    @cached_property
    def _rewards(self) -> RewardFuncs:
        return RewardFuncs(self.reward_funcs, self.reward_weights)

    @property
    def max_turns(self) -> int:
        return _MAX_TURNS_WITH_TOOLS if self.tools else 1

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
        return as_resident(self.grade)

    def __getstate__(self) -> dict[str, object]:
        """Loads the grader before pickling, since only this host is sure to have its file."""
        rows = {"train": for_other_hosts(self.train), "eval": for_other_hosts(self.eval)}
        return {**vars(self), **rows, "grade": self.grade}

    def problems(self, split: Split) -> list[Problem]:
        """Reads the split's problems anew. A split that is not set has none."""
        source = self.train if split == "train" else self.eval
        if source is None:
            return []
        if split == "eval" and isinstance(source, Mapping) and source:
            return self._read_eval_sets(source)
        return self._read(source, split)

    def _read_eval_sets(self, sources: Mapping[str, Any]) -> list[Problem]:
        """Reads several named sets. Ids start with the set's name, since two may share a row."""
        problems = []
        errors = []
        for name, source in sources.items():
            try:
                _check_eval_set_name(name)
                in_set = self._read(source, "eval")
            except InputError as error:
                errors.append(error)
                continue
            if not in_set:
                cause = f"The evaluation set {name} has no rows."
                errors.append(InputError(cause, "Give it some, or remove it."))
            for problem in in_set:
                problems.append(replace(problem, id=f"{name}/{problem.id}", eval_set=name))
        raise_all(errors)
        return problems

    def _read(self, source: Source, split: Split) -> list[Problem]:
        row_format = self._row_format()
        bad = BadRows()
        problems = make_problems(read_rows(source, split, row_format), row_format, bad)
        if bad.count and (self.bad_rows == "refuse" or not problems):
            raise bad.refusal(split, good=len(problems))
        if bad.count:
            log.warning("%s", bad.notice(split, good=len(problems)))
        if not problems and isinstance(source, str | os.PathLike):
            cause = f"env.{split}: {source} is empty: it has no rows."
            raise InputError(cause, "Name a file that has some.")
        return with_every_column(problems) if self.reward_funcs else problems

    async def play(self, problem: Problem, policy: Policy) -> Score:
        """Samples one reply, after any tool calls, and grades it."""
        if self.tools:
            reply = await reply_with_tools(policy, problem.messages, self.tools)
        elif problem.tools:  # They are only shown. The grader gets the reply that calls them.
            reply = await policy.reply(problem.messages, problem.tools)
        else:
            reply = await policy.reply(problem.messages)
        if self.reward_funcs:
            return Score(None)  # `score_group` gives the reward.
        context = self.grader_context(problem, policy.sampled_tokens, policy.truncated)
        whole = whole_reply(policy, reply)
        return await score_reply(self._resident_grader, whole, problem.answer, policy.run, context)

    def grader_context(self, problem: Problem, tokens: int, truncated: bool) -> GraderContext:
        """Returns what the grader may ask for besides the reply and the answer."""
        return GraderContext(self._row_format().prompt_of(problem), problem.row, tokens, truncated)

    @property
    def score_group(self) -> Callable[..., Awaitable[list[Score]]] | None:
        """The method that scores a whole group with `reward_funcs`, or None without them."""
        return self._score_group if self.reward_funcs else None

    async def _score_group(
        self, problem: Problem, outcomes: list[Outcome], run: GraderCall
    ) -> list[Score]:
        prompt = self._row_format().prompt_of(problem)
        columns = columns_of(problem, prompt, self.prompt_field, outcomes)
        return await self._rewards.score(columns, run)

    @cached_property
    def _keeps_rows(self) -> bool:
        with contextlib.suppress(InputError):  # `check_grader` reports a broken grader.
            return self.has_pairs or bool(self.reward_funcs) or needs_rows(self.grade)
        return self.has_pairs

    def _row_format(self) -> RowFormat:
        # A row whose answer math_answer cannot grade is bad only if bad rows are dropped.
        # Otherwise it stays, and its replies get no grade.
        needs_maths = self.bad_rows == "drop" and self.grader in ("math_answer", math_answer)
        prompt: str | PromptTemplate = self.prompt_field
        if self.prompt_template is not None:
            prompt = parse_template(self.prompt_template)
            self._check_template(prompt)
        return ROW_FORMAT.get()(
            prompt,
            self.answer_field,
            self.system_prompt,
            needs_maths,
            keeps_rows=self._keeps_rows,
            has_pairs=self.has_pairs,
        )

    def _check_template(self, template: PromptTemplate) -> None:
        """Refuses a template that ignores a chosen prompt field, or that reveals the answer."""
        used = set(map(normalize_name, template.fields))
        prompt = self.prompt_field
        is_chosen = prompt != Dataset.prompt_field and not isinstance(prompt, _Default)
        if is_chosen and normalize_name(prompt) not in used:
            raise InputError(
                f"env.prompt_field is {prompt!r}, but env.prompt_template does not use that field.",
                f"Put {{{prompt}}} in the template, or remove one of the two settings.",
            )
        answer = self.answer_field
        if answer is not None and normalize_name(answer) in used:
            raise InputError(
                f"env.prompt_template would show the model the answer, through {{{answer}}}.",
                f"Write {{{{{answer}}}}} for literal braces. "
                "If it is meant, set env.answer_field to null.",
            )


def first_of_each(problems: Sequence[Problem], count: int | None) -> list[Problem]:
    """Returns the first `count` problems of each evaluation set, or all if `count` is None."""
    seen: Counter[str] = Counter()
    chosen = []
    for problem in problems:
        seen[problem.eval_set] += 1
        if count is None or seen[problem.eval_set] <= count:
            chosen.append(problem)
    return chosen


def _check_eval_set_name(name: object) -> None:
    if not isinstance(name, str) or not _EVAL_SET_NAME.fullmatch(name):
        raise InputError(
            f"An evaluation set is named {name!r:.60}.",
            "Use letters, digits and _ . + -, since the name becomes part of a metric's.",
        )
