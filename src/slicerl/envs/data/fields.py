"""Finds a row's fields by name, whatever their letter case, spaces, hyphens and underscores."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from slicerl.errors import InputError

type Row = tuple[str, Mapping[str, Any]]
"""Where a row is, as in "train.csv, line 3", and its fields."""

type Wanted = Mapping[str, str]
"""The fields that every row needs, each with the setting that asks for it."""


@functools.lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


class Fields(dict[str, Any]):
    """A whole row, as a grader gets it. `row["answer"]` also finds a column called "Answer "."""

    def __missing__(self, name: str) -> Any:
        return lookup(self, name, "The row")

    def __contains__(self, name: object) -> bool:
        return any(plain_name(key) == plain_name(name) for key in self)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def lookup(row: Mapping[str, Any], name: str, where: str) -> Any:
    """Raises KeyError if there is no such field. `a.b` reaches into a nested object."""
    if name in row.keys():  # noqa: SIM118 (`in row` is loose for Fields)
        return row[name]
    keys = [key for key in row if plain_name(key) == plain_name(name)]
    if len(keys) > 1:
        raise InputError(
            f"{where}: both {keys[0]!r} and {keys[1]!r} could be the field {name!r}.", "Rename one."
        )
    if keys:
        return row[keys[0]]
    outer, _, inner = name.partition(".")
    if inner and isinstance(nested := lookup(row, outer, where), Mapping):
        return lookup(nested, inner, where)
    raise KeyError(name)


def missing_field(where: str, name: str, setting: str, present: Iterable[str]) -> InputError:
    names = [str(key) for key in present]
    guess = "".join(
        f"Did you mean {match!r}? " for match in difflib.get_close_matches(name, names, n=1)
    )
    remedy = f"Set {setting} to one of those, or add the field."
    if setting == "env.prompt_template":
        remedy = f"Name one of those in {setting}, or write {{{{{name}}}}} for literal braces."
    shown = ", ".join(f"{key!r:.40}" for key in names[:20])
    return InputError(
        f"{where}: there is no field {name!r} ({setting}). The fields are {shown}.", guess + remedy
    )
