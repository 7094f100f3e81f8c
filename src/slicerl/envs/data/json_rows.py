"""Rows from JSON Lines, and from JSON in the shapes that people and pandas write."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from slicerl.envs.data.decoding import too_deep
from slicerl.envs.data.fields import Row, Wanted, plain_name, wanted_columns
from slicerl.errors import InputError

_VALUE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` have byte-order marks in the middle.
_LINE = re.compile(r".+")
_LINES_TO_TELL_BY = 50


def json_rows(text: str, name: str, wanted: Wanted) -> Iterator[Row]:
    """Reads one JSON value after another, so the file's name and its line breaks do not matter."""
    # Not pandas or Arrow: they give a column one type, so they change or refuse mixed answers.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line = 1
    start = end = 0
    while found := _VALUE.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not _is_json_lines(text):
                raise _invalid(error, name, line) from error
            # A syntax error costs as much as the text before it, so go on a line at a time.
            line_start = text.rfind("\n", 0, start) + 1
            rest = " " * (start - line_start) + text[start:]
            for number, one_line in enumerate(rest.split("\n"), line):
                yield from _rows_of_line(decoder, one_line, name, number)
            return

        is_whole_file = is_first and not _VALUE.search(text, end)
        table = _table(value, name, wanted) if is_whole_file else None
        if table is None:
            yield Row(f"{name}, line {line}", value)
        else:
            for number, row in enumerate(table, 1):
                yield Row(f"{name}, row {number}", row)


def _is_json_lines(text: str) -> bool:
    """Only there does a syntax error spoil one row and no other."""
    lines = [line[0].strip() for line in itertools.islice(_LINE.finditer(text), _LINES_TO_TELL_BY)]
    whole = [line for line in lines if line.startswith("{") and line.endswith("}")]
    is_list = lines[0].endswith("[") or any(line.endswith("},") for line in lines[:2])
    return not is_list and 4 * len(whole) >= len(lines)


def _rows_of_line(decoder: json.JSONDecoder, text: str, name: str, line: int) -> list[Row]:
    where = f"{name}, line {line}"
    rows = []
    end = 0
    while found := _VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            return [Row(where, _invalid(error, name, line, lines_above=line - 1))]
        rows.append(Row(where, value))
    return rows


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return fields


def _invalid(error: Exception, name: str, line: int, lines_above: int = 0) -> InputError:
    in_value = f", in the value that starts on line {line}"
    if isinstance(error, RecursionError):
        return too_deep(name + in_value)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{name}{in_value}: {error}.", "Correct it.")
    error_line = lines_above + error.lineno
    where = f"{name}, line {error_line}, column {error.colno}"
    return InputError(
        f"{where}: invalid JSON{'' if error_line == line else in_value}: {error.msg}.",
        "Correct it. The file must hold one object on each line, or one list of objects.",
    )


def _table(value: object, name: str, wanted: Wanted) -> Sequence[object] | None:
    """The rows in a file's only value, or None if it is a row itself."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    if wanted_columns(wanted) & set(map(plain_name, value)):
        return _rows_from_columns(value)

    lists = [key for key in value if _is_list_of_objects(value[key])]
    if len(lists) > 1:
        cause = f"{name} holds several lists of rows: {', '.join(lists)}."
        raise InputError(cause, "Give each a file of its own.")
    if lists:
        return value[lists[0]]
    keyed_by_id = value and all(isinstance(row, dict) for row in value.values())
    return list(value.values()) if keyed_by_id else None


def _rows_from_columns(table: dict[str, Any]) -> Sequence[object] | None:
    """Columns are all objects with the same keys, or all plain lists of one length."""
    columns = list(table.values())
    first = columns[0]
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in columns):
        indices = first.keys()
    elif all(_is_plain_list(column) and len(column) == len(first) for column in columns):
        indices = range(len(first))
    else:
        return None

    def row(index: str | int) -> dict[str, object]:
        return {key: column[index] for key, column in table.items()}

    return [row(index) for index in indices]


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_plain_list(value: object) -> bool:
    return isinstance(value, list) and not _is_list_of_objects(value)
