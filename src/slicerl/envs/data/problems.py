"""Turns rows into problems. An id depends on what a row says, not on how its file was saved."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from slicerl.envs.data.decoding import MAX_ROW_CHARACTERS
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
from slicerl.envs.data.prompts import Template, conversation, to_messages
from slicerl.envs.graders.numbers import as_text
from slicerl.errors import InputError
from slicerl.types import Message, Problem

_encode = json.JSONEncoder(sort_keys=True, default=str, ensure_ascii=False).encode


@dataclass(frozen=True)
class Recipe:
    """How a row becomes a problem. `prompt` is a field's name or a template."""

    prompt: str | Template
    answer_field: str | None
    system_prompt: str | None

    @property
    def wanted(self) -> Wanted:
        if isinstance(self.prompt, Template):
            fields = dict.fromkeys(self.prompt.fields, PROMPT_TEMPLATE)
        else:
            fields = {self.prompt: PROMPT_FIELD}
        if self.answer_field is not None:
            fields[self.answer_field] = ANSWER_FIELD
        return fields

    def messages(self, fields: Mapping[str, object], where: str) -> list[Message]:
        """The row's own messages, without the system prompt."""
        if isinstance(self.prompt, Template):
            return conversation(_filled(self.prompt, fields, where))
        messages = to_messages(_needed(fields, where, self.prompt, "prompt"), where)
        if self.system_prompt and messages[0]["role"] == "system":
            cause = f"{where} has a system message, and env.system_prompt gives another."
            raise InputError(cause, "Remove one of them.")
        return messages

    def answer(self, fields: Mapping[str, object], where: str) -> object:
        if self.answer_field is None:
            return Fields(fields)
        return _needed(fields, where, self.answer_field, "answer")


def make_problems(rows: Iterable[Row], recipe: Recipe) -> list[Problem]:
    problems = []
    copies: dict[str, int] = {}
    system = [{"role": "system", "content": recipe.system_prompt}] if recipe.system_prompt else []
    for row in rows:
        fields = row.value
        if not isinstance(fields, Mapping):
            raise InputError(
                f"{row.where}: the row is {fields!r:.60}, not an object.",
                'Give rows such as {"question": "...", "answer": "..."}.',
            )
        if all(map(_is_blank, fields.values())):
            continue
        messages = recipe.messages(fields, row.where)
        answer = recipe.answer(fields, row.where)
        digest = _digest(messages, answer, row.where)
        copy = copies.get(digest, 0) + 1
        copies[digest] = copy
        problem_id = digest if copy == 1 else f"{digest}-{copy}"
        problems.append(Problem(problem_id, system + messages, answer))
    return problems


def _filled(template: Template, fields: Mapping[str, object], where: str) -> str:
    values = [_field(fields, where, name, PROMPT_TEMPLATE) for name in template.fields]
    if all(map(_is_blank, values)):
        cause = f"{where}: every field of {PROMPT_TEMPLATE} is empty."
        raise InputError(cause, "Fill them in, or remove the row.")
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
    text = _encode([messages, _stable(answer)])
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
