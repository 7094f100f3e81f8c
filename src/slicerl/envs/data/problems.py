"""Turns rows into problems. An id depends on what a row says, not on how its file was saved."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from slicerl.envs.data.fields import (
    ANSWER_FIELD,
    PROMPT_FIELD,
    PROMPT_TEMPLATE,
    Fields,
    Row,
    Wanted,
    lookup,
    missing_field,
    plain_name,
)
from slicerl.envs.data.formats import MAX_ROW_CHARACTERS, MAX_ROW_LEVELS, too_deep
from slicerl.envs.data.prompts import (
    PromptTemplate,
    conversation,
    holds_messages,
    named_fields,
    to_messages,
    with_parts_joined,
)
from slicerl.envs.graders.maths import is_maths
from slicerl.envs.graders.numbers import as_text
from slicerl.errors import InputError
from slicerl.types import Message, Problem

# Part: Gathers the rows that cannot be used, so that one message names them all.

_EXPLAINED = 20
_NAMED = 1000
_REMEDIES = 3


@dataclass
class BadRows:
    """The first few are explained. Of the others, only the places are kept."""

    count: int = 0
    errors: list[InputError] = field(default_factory=list)
    other_places: list[str] = field(default_factory=list)

    def add(self, where: str, error: InputError) -> None:
        self.count += 1
        if self.count <= _EXPLAINED:
            self.errors.append(error)
        elif self.count <= _NAMED:
            self.other_places.append(where)

    def refusal(self, split: str, good: int) -> InputError:
        remedies = list(dict.fromkeys(error.remedy for error in self.errors))[:_REMEDIES]
        if good:
            remedies.append("To go on without such rows, set env.bad_rows to drop.")
        if self.count == 1:
            cause = self.errors[0].cause
        elif good:
            cause = f"{self._share(split, good)} cannot be used:{self._listing()}"
        else:  # The fault is most likely in a setting, and the same for all.
            cause = f"None of the {self.count:,} {split} rows can be used. {self.errors[0].cause}"
        return InputError(cause, " ".join(remedies))

    def notice(self, split: str, good: int) -> str:
        return f"Dropped {self._share(split, good)}, as env.bad_rows says:{self._listing()}"

    def _share(self, split: str, good: int) -> str:
        return f"{self.count:,} of {self.count + good:,} {split} rows"

    def _listing(self) -> str:
        lines = [error.cause for error in self.errors]
        by_file: dict[str, list[str]] = {}
        for where in self.other_places:
            file, _, place = where.rpartition(", ")
            by_file.setdefault(file, []).append(place)
        for file, places in by_file.items():
            lines.append(f"Also {file}: {', '.join(places)}." if file else f"{', '.join(places)}.")
        if self.count > _NAMED:
            lines.append(f"And {self.count - _NAMED:,} more.")
        return "".join(f"\n    {line}" for line in lines)


_encode = json.JSONEncoder(sort_keys=True, default=str, ensure_ascii=False).encode
_CONTAINERS = (dict, list, tuple)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowFormat:
    """How a row becomes a problem. `prompt` is a field's name or a template."""

    prompt: str | PromptTemplate
    answer_field: str | None
    system_prompt: str | None
    needs_maths: bool = False
    keeps_rows: bool = False

    @property
    def wanted(self) -> Wanted:
        if isinstance(self.prompt, PromptTemplate):
            fields = dict.fromkeys(self.prompt.fields, PROMPT_TEMPLATE)
        else:
            fields = {self.prompt: PROMPT_FIELD}
        if self.answer_field is not None:
            fields[self.answer_field] = ANSWER_FIELD
        return fields

    @cached_property
    def system(self) -> list[Message]:
        return [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []

    @property
    def fields_in_system(self) -> list[str]:
        return named_fields(self.system_prompt or "")

    def messages(self, fields: Mapping[str, object], where: str) -> list[Message]:
        """The row's own messages, without the system prompt."""
        if isinstance(self.prompt, PromptTemplate):
            return conversation(_filled(self.prompt, fields, where))
        prompt = _needed(fields, where, self.prompt, "prompt")
        messages = to_messages(prompt, where)
        if messages[0]["content"] is not prompt:  # They may have been saved as text.
            _check_depth(messages, where)
        if self.system_prompt and messages[0]["role"] == "system":
            cause = f"{where} has a system message, and env.system_prompt gives another."
            raise InputError(cause, "Remove one of them.")
        return messages

    def prompt_of(self, problem: Problem) -> str | list[Message]:
        """Text if the problem's row gave text, and otherwise its messages."""
        given = None
        if problem.row is not None and isinstance(self.prompt, str):
            given = lookup(problem.row, self.prompt, problem.origin)
        return problem.messages if holds_messages(given) else problem.messages[-1]["content"]

    def answer(self, fields: Mapping[str, object], where: str) -> object:
        if self.answer_field is None:
            return Fields(fields)
        answer = _needed(fields, where, self.answer_field, "answer")
        if self.needs_maths and not is_maths(answer):
            cause = f"{where}: math_answer cannot grade the answer {answer!r:.80}."
            raise InputError(cause, "Check env.answer_field, or choose another env.grader.")
        return answer


def make_problems(rows: Iterable[Row], recipe: RowFormat, bad: BadRows) -> list[Problem]:
    """A row that cannot be used is added to `bad`."""
    problems: list[Problem] = []
    copies: dict[str, int] = {}
    for row in rows:
        try:
            problem = _problem(row, recipe)
        except InputError as error:
            bad.add(row.where, error)
            continue
        if problem is None:
            continue
        if not problems:
            _warn_of_fields_in_system(recipe, row)
        copy = copies.get(problem.id, 0) + 1
        copies[problem.id] = copy
        problems.append(problem if copy == 1 else replace(problem, id=f"{problem.id}-{copy}"))
    return problems


def _warn_of_fields_in_system(recipe: RowFormat, row: Row) -> None:
    assert isinstance(row.value, Mapping)
    for name in recipe.fields_in_system:
        if name in Fields(row.value):
            log.warning(
                "env.system_prompt is not a template: the model would see {%s} as it is written, "
                "and not the field of that name. For a system message from each row, make the "
                "prompt a list of messages.",
                name,
            )


def _problem(row: Row, recipe: RowFormat) -> Problem | None:
    """None for a blank row."""
    fields = row.value
    if isinstance(fields, InputError):
        raise fields
    _check_depth(fields, row.where)
    if not isinstance(fields, Mapping):
        raise InputError(
            f"{row.where}: the row is {fields!r:.60}, not an object.",
            'Give rows such as {"question": "...", "answer": "..."}.',
        )
    if all(map(_is_blank, fields.values())):
        return None
    messages = recipe.messages(fields, row.where)
    answer = recipe.answer(fields, row.where)
    return Problem(
        _digest(messages, answer, row.where),
        recipe.system + messages,
        answer,
        origin=row.where,
        row=Fields(fields) if recipe.keeps_rows else None,
    )


def _check_depth(value: object, where: str) -> None:
    """A level at a time, without recursion. A container that is met twice counts once."""
    level = {id(value): value} if isinstance(value, _CONTAINERS) else {}
    for _ in range(MAX_ROW_LEVELS):
        below = {}
        for container in level.values():
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, _CONTAINERS):
                    below[id(item)] = item
        if not below:
            return
        level = below
    raise too_deep(where)


def _filled(template: PromptTemplate, fields: Mapping[str, object], where: str) -> str:
    values = [_field(fields, where, name, PROMPT_TEMPLATE) for name in template.fields]
    if all(map(_is_blank, values)):
        cause = f"{where}: every field of {PROMPT_TEMPLATE} is empty."
        raise InputError(cause, "Fill them in, or remove the row.")
    for name, value in zip(template.fields, values, strict=True):
        if holds_messages(value):
            raise InputError(
                f"{where}: the field {name!r} holds chat messages, "
                f"which {PROMPT_TEMPLATE} would show the model as Python prints them.",
                f"Set {PROMPT_FIELD} to {name}, and {PROMPT_TEMPLATE} to null.",
            )
    texts = ["" if _is_blank(value) else as_text(value) for value in values]
    return template.fill(texts)


def _field(fields: Mapping[str, object], where: str, name: str, setting: str) -> object:
    try:
        return lookup(fields, name, where)
    except KeyError:
        raise missing_field(where, name, setting, fields) from None


def _needed(fields: Mapping[str, object], where: str, name: str, purpose: str) -> object:
    value = _field(fields, where, name, f"env.{purpose}_field")
    if _is_blank(value):
        cause = f"{where}: the {purpose} (field {name!r}) is empty."
        raise InputError(cause, "Fill it in, or remove the row.")
    return value


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _digest(messages: list[Message], answer: object, where: str) -> str:
    if isinstance(answer, Fields):
        filled = [key for key in answer if not _is_blank(answer[key])]
        answer = {plain_name(key): _stable(answer[key]) for key in filled}
    # An id does not depend on the chat template, which decides how parts are joined.
    text = _encode([with_parts_joined(messages, ""), _stable(answer)])
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
            "Shorten it. A grader can read bulky material from a file that the row names.",
        )
    try:
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        cause = f"{where} holds half of a character, {half!r}, which no tokenizer can read."
        raise InputError(cause, "Remove it, or add the other half.") from error


def _stable(value: object) -> object:
    """`value` as JSON that is the same in every process: no set's order, no object's address."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _stable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(_encode(_stable(item)) for item in value)
    return as_text(value).partition(" at 0x")[0]
