"""Turns rows into problems, with ids that depend on what a row says and not on how its file was saved."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from slicerl.envs.data.decoding import MAX_ROW_CHARACTERS
from slicerl.envs.data.fields import Fields, Row, Wanted, lookup, missing_field, plain_name
from slicerl.envs.data.prompts import Template, to_messages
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
            fields = dict.fromkeys(self.prompt.fields, "env.prompt_template")
        else:
            fields = {self.prompt: "env.prompt_field"}
        return (
            fields
            if self.answer_field is None
            else {**fields, self.answer_field: "env.answer_field"}
        )


def make_problems(rows: Iterable[Row], recipe: Recipe) -> list[Problem]:
    problems = []
    copies: dict[str, int] = {}
    system = [{"role": "system", "content": recipe.system_prompt}] if recipe.system_prompt else []
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(
                f"{where}: the row is {row!r:.60}, not an object.",
                'Give rows such as {"question": "...", "answer": "..."}.',
            )
        if all(map(_is_blank, row.values())):
            continue
        messages = _messages(row, where, recipe)
        if system and messages[0]["role"] == "system":
            raise InputError(
                f"{where} has a system message, and env.system_prompt gives another.",
                "Remove one of them.",
            )
        answer = (
            Fields(row)
            if recipe.answer_field is None
            else _needed(row, where, recipe.answer_field, "answer")
        )
        digest = _digest(messages, answer, where)
        copy = copies[digest] = copies.get(digest, 0) + 1
        problems.append(
            Problem(digest if copy == 1 else f"{digest}-{copy}", system + messages, answer)
        )
    return problems


def _messages(row: Mapping[str, Any], where: str, recipe: Recipe) -> list[Message]:
    if not isinstance(recipe.prompt, Template):
        return to_messages(_needed(row, where, recipe.prompt, "prompt"), where)
    values = [_field(row, where, name, "env.prompt_template") for name in recipe.prompt.fields]
    if all(map(_is_blank, values)):
        raise InputError(
            f"{where}: every field of env.prompt_template is empty.",
            "Fill them in, or remove the row.",
        )
    texts = ["" if _is_blank(value) else as_text(value) for value in values]
    return [{"role": "user", "content": recipe.prompt.fill(texts)}]


def _field(row: Mapping[str, Any], where: str, name: str, setting: str) -> Any:
    try:
        return lookup(row, name, where)
    except KeyError:
        raise missing_field(where, name, setting, row) from None


def _needed(row: Mapping[str, Any], where: str, name: str, purpose: str) -> Any:
    value = _field(row, where, name, f"env.{purpose}_field")
    if _is_blank(value):
        raise InputError(
            f"{where}: the {purpose} (field {name!r}) is empty.", "Fill it in, or remove the row."
        )
    return value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _digest(messages: list[Message], answer: Any, where: str) -> str:
    if isinstance(answer, Fields):
        answer = {
            plain_name(key): _stable(value) for key, value in answer.items() if not _is_blank(value)
        }
    text = _encode([messages, _stable(answer)])
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
            "Shorten it. A grader can read bulky material from a file that the row names.",
        )
    try:
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} holds half of a character, {error.object[error.start]!r}, which no tokenizer can read.",
            "Remove it, or add the other half.",
        ) from error


def _stable(value: Any) -> Any:
    """`value` as JSON that is the same in every process: no order of a set, and no address of an object."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _stable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(_encode(_stable(item)) for item in value)
    text = as_text(value)
    return text.partition(" at 0x")[0]
