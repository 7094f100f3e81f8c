"""Validates rows and turns them into problems.

A problem's id is a hash of its prompt and answer, so it does not depend on how the file was saved.
Stored runs hold these ids, so the hash must never change.
"""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from slicerl.chat.messages import TEMPLATE_ARGS, ConversationError, from_json, make_tools
from slicerl.envs.data.arrow import without_exported_padding
from slicerl.envs.data.fields import (
    ANSWER_FIELD,
    CHAT_COLUMNS,
    PAIRS,
    PROMPT_FIELD,
    PROMPT_TEMPLATE,
    SYSTEM_COLUMNS,
    Fields,
    RequiredFields,
    Row,
    as_written,
    lookup,
    missing_field,
    normalize_name,
    required_columns,
    training_mark,
)
from slicerl.envs.data.formats import MAX_ROW_CHARACTERS, MAX_ROW_LEVELS, too_deep
from slicerl.envs.data.preferences import SIDES, sides_of, with_explicit_prompt
from slicerl.envs.data.prompts import (
    PromptTemplate,
    conversation,
    holds_messages,
    named_fields,
    to_messages,
)
from slicerl.envs.graders.maths import is_gradable
from slicerl.envs.graders.notation import as_text
from slicerl.errors import InputError
from slicerl.types import Message, Problem

_MAX_EXPLAINED = 20
_MAX_NAMED = 1000
_MAX_REMEDIES = 3

_to_json = json.JSONEncoder(sort_keys=True, default=str, ensure_ascii=False).encode
_CONTAINERS = (dict, list, tuple)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowFormat:
    """The settings that say how a row becomes a problem."""

    prompt: str | PromptTemplate
    """The name of the prompt's field, or a template over several fields."""
    answer_field: str | None
    """The name of the answer's field. With None, the whole row is the answer."""
    system_prompt: str | None
    needs_maths: bool = False
    """Whether a row is bad if `math_answer` cannot grade its answer."""
    keeps_rows: bool = False
    """Whether each problem keeps its whole row, for a grader that asks for it."""
    has_pairs: bool = False
    """Whether each row is a preference pair, whose prompt may be implicit."""

    @property
    def required(self) -> RequiredFields:
        if isinstance(self.prompt, PromptTemplate):
            fields = dict.fromkeys(self.prompt.fields, PROMPT_TEMPLATE)
        else:
            fields = {} if self.has_pairs else {self.prompt: PROMPT_FIELD}
        if self.has_pairs:
            fields |= dict.fromkeys(SIDES, PAIRS)
        if self.answer_field is not None:
            fields[self.answer_field] = ANSWER_FIELD
        return fields

    @cached_property
    def system_messages(self) -> list[Message]:
        return [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []

    @cached_property
    def _chat_columns(self) -> dict[str, str]:
        named = required_columns(self.required)
        if isinstance(self.prompt, str):
            named |= required_columns({self.prompt: PROMPT_FIELD})
        columns = {normalize_name(name): name for name in CHAT_COLUMNS}
        return {key: name for key, name in columns.items() if key not in named}

    def chat_columns(self, fields: Mapping[str, object]) -> dict[str, Any]:
        """Returns those of a row's `CHAT_COLUMNS` that are filled, and that no setting names."""
        return {
            name: value
            for key, value in fields.items()
            if (name := self._chat_columns.get(normalize_name(key))) and not _is_blank(value)
        }

    @property
    def fields_in_system_prompt(self) -> list[str]:
        """The names in braces in the system prompt, which the user may have meant as fields."""
        return named_fields(self.system_prompt or "")

    def explicit(self, fields: Mapping[str, object], where: str) -> Mapping[str, object]:
        """Returns a row in which the prompt has a field of its own, if it is a pair's."""
        if not self.has_pairs:
            return fields
        if isinstance(self.prompt, str):
            return with_explicit_prompt(fields, self.prompt, where)
        sides_of(Fields(fields), where)
        return fields

    def messages(self, fields: Mapping[str, object], where: str) -> list[Message]:
        """Returns the row's own messages, without the system prompt."""
        if isinstance(self.prompt, PromptTemplate):
            return conversation(_fill_template(self.prompt, fields, where))
        prompt = _filled_field(fields, where, self.prompt, "prompt")
        messages = self.to_messages(prompt, where)
        if messages[0]["content"] is not prompt:  # They may have been parsed from text.
            _check_depth(messages, where)
        if self.system_prompt and messages[0]["role"] == "system":
            cause = f"{where} has a system message, and env.system_prompt gives another."
            raise InputError(cause, "Remove one of them.")
        return messages

    def to_messages(self, prompt: object, where: str) -> list[Message]:
        return to_messages(prompt, where)

    def refuse_total(self, where: str) -> None:
        raise InputError(
            f"{where}: the last row looks like a spreadsheet's total, not like a problem.",
            "Remove it. If it is a problem, move it up.",
        )

    def prompt_of(self, problem: Problem) -> str | list[Message]:
        """Returns the prompt as a grader gets it: text if the row gave text, or else messages."""
        given = None
        if problem.row is not None and isinstance(self.prompt, str):
            given = lookup(problem.row, self.prompt, problem.origin)
        return problem.messages if holds_messages(given) else problem.messages[-1]["content"]

    def answer(self, fields: Mapping[str, object], where: str) -> object:
        """Returns the row's answer, or the whole row if there is no answer field."""
        if self.answer_field is None:
            return Fields(fields)
        answer = _filled_field(fields, where, self.answer_field, "answer")
        if self.needs_maths and not is_gradable(answer):
            cause = f"{where}: math_answer cannot grade the answer {answer!r:.80}."
            raise InputError(cause, "Check env.answer_field, or choose another env.grader.")
        return answer


ROW_FORMAT = ContextVar("ROW_FORMAT", default=RowFormat)
"""The class by which datasets read rows. A run that an earlier release began has its own."""


@dataclass
class BadRows:
    """Collects the rows that cannot be used, so that one message can name them all.

    The first few keep their errors. Later ones keep only their places, and beyond a limit they are
    only counted.
    """

    count: int = 0
    errors: list[InputError] = field(default_factory=list)
    other_places: list[str] = field(default_factory=list)

    def add(self, where: str, error: InputError) -> None:
        self.count += 1
        if self.count <= _MAX_EXPLAINED:
            self.errors.append(error)
        elif self.count <= _MAX_NAMED:
            self.other_places.append(where)

    def refusal(self, split: str, good: int) -> InputError:
        """Returns the error that refuses the split. `good` is the number of usable rows."""
        remedies = list(dict.fromkeys(error.remedy for error in self.errors))[:_MAX_REMEDIES]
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
        """Returns the warning that names the dropped rows."""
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
        if self.count > _MAX_NAMED:
            lines.append(f"And {self.count - _MAX_NAMED:,} more.")
        return "".join(f"\n    {line}" for line in lines)


def make_problems(rows: Iterable[Row], row_format: RowFormat, bad: BadRows) -> list[Problem]:
    """Returns a problem for each usable row, and adds the other rows to `bad`.

    Blank rows are skipped. Copies of a row get the suffixes -2, -3 and so on after their id.
    """
    problems: list[Problem] = []
    copies: dict[str, int] = {}
    for row in rows:
        try:
            problem = _make_problem(row, row_format)
        except InputError as error:
            bad.add(row.where, error)
            continue
        if problem is None:
            continue
        if not problems:
            _warn_of_fields_in_system_prompt(row_format, row)
        copy = copies.get(problem.id, 0) + 1
        copies[problem.id] = copy
        problems.append(problem if copy == 1 else replace(problem, id=f"{problem.id}-{copy}"))
    return problems


def _make_problem(row: Row, row_format: RowFormat) -> Problem | None:
    """Returns the row's problem, or None if the row is blank."""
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
    fields = row_format.explicit(without_exported_padding(fields), row.where)
    messages = row_format.messages(fields, row.where)
    answer = row_format.answer(fields, row.where)
    if row.is_total:
        row_format.refuse_total(row.where)
    whole = row_format.system_messages + messages
    tools = None
    added: list[object] = []
    if columns := row_format.chat_columns(fields):
        try:
            tools = make_tools(columns.get("tools"))
            with_columns = _with_template_args(_with_system(whole, columns), columns)
        except ConversationError as error:
            remedy = f"{error.remedy} If the column means something else, rename it."
            raise InputError(f"{row.where}: {error.cause}", remedy) from None
        if (tools or with_columns != whole) and not isinstance(answer, Fields):
            added = [_canonical(columns)]
        whole = with_columns
    return Problem(
        _problem_id(messages, answer, added, row.where),
        whole,
        answer,
        origin=row.where,
        row=Fields(fields) if row_format.keeps_rows or training_mark(fields, answer) else None,
        tools=tools,
    )


def hashed_content(problem: Problem) -> list[object]:
    """Returns what the hash of a run's data takes from a problem. Stored runs hold that hash."""
    content = [as_written(problem.messages), as_written(problem.answer), problem.lesson]
    has_other_tools = problem.tools and not isinstance(problem.answer, Fields)
    return [*content, problem.tools] if has_other_tools else content


def _with_system(messages: list[Message], columns: Mapping[str, Any]) -> list[Message]:
    """Returns the messages after the system prompt that a column gives."""
    for name in filter(columns.__contains__, SYSTEM_COLUMNS):
        text = columns[name]
        if not isinstance(text, str):
            raise ConversationError(f"the column {name!r} is {text!r:.60}.", "Give it text.")
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": text}, *messages]
        elif messages[0]["content"].strip() != text.strip():
            raise ConversationError(
                f"the column {name!r} gives a system prompt, and the row's messages or "
                "env.system_prompt give another.",
                "Remove one of them.",
            )
    return messages


def _with_template_args(messages: list[Message], columns: Mapping[str, Any]) -> list[Message]:
    """Returns the messages with the row's variables for the chat template in the first."""
    variables = from_json(columns.get(TEMPLATE_ARGS, {}))
    if not isinstance(variables, Mapping):
        cause = f"the column {TEMPLATE_ARGS!r} is {variables!r:.60}."
        raise ConversationError(cause, 'Give an object such as {"enable_thinking": false}.')
    if (thinks := columns.get("enable_thinking")) is not None:  # As verl's rows have it.
        thinks = from_json(str(thinks).lower())
        if thinks not in (True, False):
            cause = f"the column 'enable_thinking' is {thinks!r:.60}."
            raise ConversationError(cause, "Give true or false.")
        variables = {"enable_thinking": bool(thinks), **variables}
    if not variables:
        return messages
    return [{**messages[0], TEMPLATE_ARGS: dict(variables)}, *messages[1:]]


def _warn_of_fields_in_system_prompt(row_format: RowFormat, row: Row) -> None:
    assert isinstance(row.value, Mapping)
    for name in row_format.fields_in_system_prompt:
        if name in Fields(row.value):
            log.warning(
                "env.system_prompt is not a template: the model would see {%s} as it is written, "
                "and not the field of that name. For a system message from each row, make the "
                "prompt a list of messages.",
                name,
            )


def _check_depth(value: object, where: str) -> None:
    """Refuses a value that is nested more deeply than the limit.

    It goes level by level, so it needs no recursion. A container that is shared within a level is
    visited once.
    """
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


def _fill_template(template: PromptTemplate, fields: Mapping[str, object], where: str) -> str:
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


def _filled_field(fields: Mapping[str, object], where: str, name: str, purpose: str) -> object:
    """Returns the field for the `purpose` "prompt" or "answer", and refuses an empty one."""
    value = _field(fields, where, name, f"env.{purpose}_field")
    if _is_blank(value):
        cause = f"{where}: the {purpose} (field {name!r}) is empty."
        raise InputError(cause, "Fill it in, or remove the row.")
    return value


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _problem_id(messages: list[Message], answer: object, added: list[object], where: str) -> str:
    """Returns a hash of the prompt, the answer and what columns add, and refuses too long a row."""
    written = as_written(answer)
    if isinstance(answer, Fields):
        filled = [key for key in written if not _is_blank(written[key])]
        written = {normalize_name(key): _canonical(written[key]) for key in filled}
    text = _to_json([as_written(messages), _canonical(written), *added])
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


def _canonical(value: object) -> object:
    """Returns `value` in a form for JSON that has no set's order and no object's address in it."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(_to_json(_canonical(item)) for item in value)
    return as_text(value).partition(" at 0x")[0]
