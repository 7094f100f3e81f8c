"""The common task: rows of prompts and answers, and a function that grades one reply."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from slicerl.envs.data.bad_rows import BadRows
from slicerl.envs.data.fields import Row, Wanted, plain_name
from slicerl.envs.data.files import read_rows
from slicerl.envs.data.problems import Recipe, make_problems
from slicerl.envs.data.prompts import Template, parse_template
from slicerl.envs.graders.builtin import resident, score_reply
from slicerl.envs.graders.calls import Grader
from slicerl.envs.graders.maths import math_answer
from slicerl.envs.graders.spec import load_grader
from slicerl.envs.protocol import Policy, whole_reply
from slicerl.envs.tools import Tool, reply_with_tools
from slicerl.errors import InputError
from slicerl.types import Problem, Score, Split

_TURNS_WITH_TOOLS = 4

type Source = str | os.PathLike[str] | Sequence[Mapping[str, object]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The arguments mean what the `env` settings mean.

    Rows may also be a list of dicts, and the grader a function. Making one reads nothing, so that
    a check can report a bad file and a bad grader together.
    """

    train: Source | None = None
    eval: Source | None = None
    prompt_field: str = "question"
    prompt_template: str | None = None
    answer_field: str | None = "answer"
    system_prompt: str | None = None
    grader: str | Grader = "math_answer"
    tools: Sequence[Tool] = ()
    """Functions that the model may call. The grader gets its first reply that calls none."""
    bad_rows: str = "refuse"

    def __post_init__(self) -> None:
        if self.bad_rows not in ("refuse", "drop"):
            raise InputError(f"bad_rows is {self.bad_rows!r:.60}.", "Use refuse or drop.")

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
        return {**vars(self), "grade": self.grade}

    def problems(self, split: Split) -> list[Problem]:
        """Reads the split anew. One that is not set is empty, but an empty file is an error."""
        source = self.train if split == "train" else self.eval
        if source is None:
            return []
        recipe = self._recipe()
        bad = BadRows()
        problems = make_problems(_rows(source, split, recipe.wanted), recipe, bad)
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
        whole = whole_reply(policy, reply)
        return await score_reply(self._resident_grader, whole, problem.answer, policy.run)

    def _recipe(self) -> Recipe:
        # Unless they are dropped, such rows stay, and their replies get no grade.
        needs_maths = self.bad_rows == "drop" and self.grader in ("math_answer", math_answer)
        if self.prompt_template is None:
            return Recipe(self.prompt_field, self.answer_field, self.system_prompt, needs_maths)
        template = parse_template(self.prompt_template)
        self._check_template(template)
        return Recipe(template, self.answer_field, self.system_prompt, needs_maths)

    def _check_template(self, template: Template) -> None:
        used = set(map(plain_name, template.fields))
        prompt = self.prompt_field
        if prompt != Dataset.prompt_field and plain_name(prompt) not in used:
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


def _rows(source: Source, split: Split, wanted: Wanted) -> Iterable[Row]:
    if isinstance(source, str | os.PathLike):
        return read_rows(os.fspath(source), split, wanted)
    if iter(source) is source:
        raise InputError(f"The {split} rows can be read only once.", "Give them as a list.")
    return (Row(f"{split}[{index}]", row) for index, row in enumerate(source))
