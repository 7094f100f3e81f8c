"""Finds the fields of a row by name, ignoring case, spaces, hyphens and underscores."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from slicerl.chat.messages import JoinedParts
from slicerl.errors import InputError

PROMPT_FIELD = "env.prompt_field"
PROMPT_TEMPLATE = "env.prompt_template"
ANSWER_FIELD = "env.answer_field"
PAIRS = "learner.algorithm is dpo"

SYSTEM_COLUMNS = ("system", "system_prompt")
CHAT_COLUMNS = (*SYSTEM_COLUMNS, "tools", "chat_template_kwargs", "enable_thinking")
"""The columns that belong to a row's conversation, unless a setting names them."""
TRAINING_COLUMNS = (
    *("loss_mask", "completion_mask", "assistant_masks", "train_on_what"),
    *("weight", "label"),
)
"""The columns with which other trainers choose what to learn of a row."""
_MARKING_VALUES = {"weight": ("0", "0.0", "false"), "label": ("false",)}

type RequiredFields = Mapping[str, str]
"""The fields that every row needs, each mapped to the setting that names it."""


@dataclass(slots=True)
class Row:
    """One row as it was read, before it is validated."""

    where: str
    """Its place, for messages, such as "train.csv, line 3"."""
    value: object
    """Its fields, if the row is well formed, or an InputError if it could not be parsed."""
    is_total: bool = False
    """Whether it looks like the line of sums that ends a spreadsheet."""


class Fields(dict[str, object]):
    """A whole row, as a grader gets it. `row["answer"]` also finds a column called "Answer "."""

    def __missing__(self, name: str) -> object:
        return lookup(self, name, "The row")

    def __contains__(self, name: object) -> bool:
        return any(normalize_name(key) == normalize_name(name) for key in self)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


class Cleaned(dict[str, Any]):
    """An object that was changed while it was read, and that remembers how it was written.

    Ids and the hash of a run's data are made from values as they were written. Stored runs hold
    those, so they must not depend on how well a release cleans its rows.
    """

    written: object

    @classmethod
    def of(cls, fields: Mapping[str, Any], written: object) -> "Cleaned":
        cleaned = cls(fields)
        cleaned.written = written
        return cleaned


def as_written(value: Any) -> Any:
    """Returns a value as it is hashed: not cleaned, and with nothing between parts of a text."""
    if isinstance(value, str):
        return "".join(value.parts) if isinstance(value, JoinedParts) else value
    if isinstance(value, Cleaned):
        return value.written
    if isinstance(value, dict):
        return {key: as_written(item) for key, item in value.items()}
    return list(map(as_written, value)) if isinstance(value, list) else value


def lookup(row: Mapping[str, object], name: str, where: str) -> object:
    """Returns a row's field, or raises KeyError. `a.b` reaches into a nested object.

    An exact match wins. Otherwise only one field may match the normalized name.
    """
    if name in row.keys():  # noqa: SIM118 (`in` would match loosely for Fields)
        return row[name]
    keys = [key for key in row if normalize_name(key) == normalize_name(name)]
    if len(keys) > 1:
        cause = f"{where}: both {keys[0]!r} and {keys[1]!r} could be the field {name!r}."
        raise InputError(cause, "Rename one.")
    if keys:
        return row[keys[0]]
    outer, _, inner = name.partition(".")
    if inner and isinstance(nested := lookup(row, outer, where), Mapping):
        return lookup(nested, inner, where)
    raise KeyError(name)


@functools.lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """Returns a field's name in lower case, without spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


def required_columns(required: RequiredFields) -> set[str]:
    """Returns the normalized names of the columns to read. The field `a.b` is in the column `a`."""
    return {normalize_name(field.partition(".")[0]) for field in required}


def training_mark(row: Mapping[str, object], answer: object) -> str | None:
    """Returns a column that would keep another trainer from learning all of a row's replies.

    That is a mask, a weight of 0, or the false label that KTO gives to a bad reply.
    """
    for key, value in row.items():
        if not _is_training_column(key) or value is None or value is answer:
            continue
        text = str(value).strip().lower()  # A CSV has only text.
        marking = _MARKING_VALUES.get(normalize_name(key))
        if text in marking if marking else text not in ("", "nan"):
            return key
    return None


@functools.lru_cache(maxsize=4096)
def _is_training_column(name: object) -> bool:
    return normalize_name(name) in map(normalize_name, TRAINING_COLUMNS)


def missing_field(where: str, name: str, setting: str, present: Iterable[str]) -> InputError:
    """Returns the error for a row that lacks the field `name`, which `setting` asks for."""
    names = [str(key) for key in present]
    shown = ", ".join(f"{key!r:.40}" for key in names[:20])
    cause = f"{where}: there is no field {name!r} ({setting}). The fields are {shown}."
    if setting == PROMPT_TEMPLATE:
        remedy = f"Name one of those in {setting}, or write {{{{{name}}}}} for literal braces."
    elif setting == PAIRS:
        remedy = "Give each row 'chosen' and 'rejected', as text or as messages."
    else:
        remedy = f"Set {setting} to one of those, or add the field."
    if setting == ANSWER_FIELD:
        remedy += (
            " If the rows have no answer, set it to null, and give a grader of your own, "
            "which then gets the whole row."
        )
    if close := difflib.get_close_matches(name, names, n=1):
        remedy = f"Did you mean {close[0]!r}? {remedy}"
    return InputError(cause, remedy)
