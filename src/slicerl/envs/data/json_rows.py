"""Rows from JSON Lines, and from JSON in the shapes that people and pandas write."""

import json
import re
from collections.abc import Iterator
from typing import Any

from slicerl.envs.data.fields import Row, Wanted, plain_name
from slicerl.errors import InputError

_VALUE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` have byte-order marks in the middle.


def json_rows(text: str, name: str, wanted: Wanted) -> Iterator[Row]:
    """Reads one JSON value after another, so the file's name and its line breaks do not matter."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := _VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start, first = found.start(), end == 0
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            row = "" if error.lineno == line else f", in the value that starts on line {line}"
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: invalid JSON{row}: {error.msg}.",
                "Correct it. The file must hold one object on each line, or one list of objects.",
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, in the value that starts on line {line}: {error}.", "Correct it."
            ) from error
        rows = _table(value, name, wanted) if first and not _VALUE.search(text, end) else None
        if rows is None:
            yield f"{name}, line {line}", value
        else:
            yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return fields


def _table(value: Any, name: str, wanted: Wanted) -> list[Any] | None:
    """The rows in a file's only value, or None if it is a row itself."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    columns = list(value.values())
    if {plain_name(field.partition(".")[0]) for field in wanted} & set(map(plain_name, value)):
        if all(
            isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
        ):
            return [{key: column[index] for key, column in value.items()} for index in columns[0]]
        of_one_length = all(
            isinstance(column, list) and len(column) == len(columns[0]) for column in columns
        )
        if of_one_length and not any(
            isinstance(cell, dict) for column in columns for cell in column[:1]
        ):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
        return None
    lists = [
        key
        for key, rows in value.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    ]
    if len(lists) > 1:
        raise InputError(
            f"{name} holds several lists of rows: {', '.join(lists)}.",
            "Give each a file of its own.",
        )
    if lists:
        return value[lists[0]]
    return columns if columns and all(isinstance(row, dict) for row in columns) else None
