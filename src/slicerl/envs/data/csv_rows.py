"""Rows from CSV and TSV as spreadsheets save them. Every cell stays text, so "007" stays "007"."""

import csv
import itertools
import re
from collections.abc import Iterator

from slicerl.envs.data.decoding import MAX_ROW_CHARACTERS
from slicerl.envs.data.fields import Row, Wanted, missing_field, plain_name
from slicerl.errors import InputError

HEADER_WITHIN = 50
_QUOTING = 'Put a cell in double quotes if it holds the separator, a quote or a line break, and write " in it as "".'
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+(\.\d{3})*,\d+")


def csv_rows(text: str, name: str, wanted: Wanted) -> Iterator[Row]:
    """The header is the line that names the wanted fields. That settles the separator and skips any title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiter, skipped, header = _find_header(text, name, wanted)
    while not header[-1]:
        header.pop()
    needed = {plain_name(field): setting for field, setting in wanted.items()}
    whole_row = "env.answer_field" not in needed.values()
    for key in header:
        if key and header.count(key) > 1 and (whole_row or plain_name(key) in needed):
            raise InputError(
                f"{name}, line {skipped + 1}: two columns are called {key!r}.", "Rename one."
            )
    answers = [
        key
        for key in header
        if delimiter == ";" and needed.get(plain_name(key)) == "env.answer_field"
    ]
    for line, cells in _records(text, name, delimiter, skipped):
        if not any(cells) or cells[: len(header)] == header:  # Joined files repeat their header.
            continue
        where = f"{name}, line {line}"
        if any(cells[len(header) :]):
            raise InputError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}.", _QUOTING
            )
        row = {
            key: cell
            for key, cell in zip(header, itertools.chain(cells, itertools.repeat("")), strict=False)
            if key
        }
        for key in answers:
            if _DECIMAL_COMMA.fullmatch(row[key]):
                raise InputError(
                    f"{where}: the answer {row[key]!r} could be a decimal number or a list.",
                    "Write decimals with a point, and lists with a space after each comma.",
                )
        yield where, row


def _lines(text: str) -> Iterator[str]:
    # Lazy, unlike splitlines(), which also splits at form feeds and U+2028.
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _cells(record: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in record]


def _records(text: str, name: str, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(_lines(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for record in reader:
            yield line, _cells(record)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is longer than the limit of {MAX_ROW_CHARACTERS:,} characters, or a quote is not closed"
        else:
            cause = f"a quote is not closed where its cell ends ({error})"
        raise InputError(f"{name}, line {line}: {cause}.", _QUOTING) from error


def _find_header(text: str, name: str, wanted: Wanted) -> tuple[str, int, list[str]]:
    """The separator, the number of lines above the header, and the header."""
    lines = [line[:100_000] for line in itertools.islice(_lines(text), HEADER_WITHIN)]
    delimiters = "\t,;|" if name.lower().removesuffix(".gz").endswith((".tsv", ".tab")) else ",\t;|"
    candidates = [
        (
            delimiter,
            index,
            _cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])),
        )
        for index, line in enumerate(lines)
        for delimiter in delimiters
    ]

    def absent(header: list[str]) -> list[str]:
        return [field for field in wanted if plain_name(field) not in map(plain_name, header)]

    def rank(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        _, index, header = candidate
        width = sum(map(bool, header))
        return len(absent(header)), width < 2, index, -width

    delimiter, index, header = min(candidates, key=rank)
    if missing := absent(header):
        raise missing_field(
            f"{name}, line {index + 1}", missing[0], wanted[missing[0]], filter(None, header)
        )
    return delimiter, index, header
