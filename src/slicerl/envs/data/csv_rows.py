"""Rows from CSV and TSV as spreadsheets save them. Every cell stays text, so "007" stays "007"."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from slicerl.envs.data.decoding import MAX_ROW_CHARACTERS
from slicerl.envs.data.fields import ANSWER_FIELD, Row, Wanted, missing_field, plain_name
from slicerl.errors import InputError

HEADER_WITHIN = 50
_LONGEST_HEADER = 100_000
_QUOTING = (
    "Put a cell in double quotes if it holds the separator, a quote or a line break, "
    'and write " in it as "".'
)
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+(\.\d{3})*,\d+")


@dataclass(frozen=True)
class _Header:
    """One line, split at one separator. `missing` are the wanted fields that it does not name."""

    line: int
    delimiter: str
    columns: list[str]
    missing: list[str]

    def rank(self) -> tuple[int, ...]:
        """The lowest is best: names the most fields, is no lone title, comes first, is widest."""
        width = sum(map(bool, self.columns))
        return len(self.missing), width < 2, self.line, -width


def csv_rows(text: str, name: str, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(text, name, wanted)
    columns = header.columns
    width = len(columns)
    settings = {plain_name(field): setting for field, setting in wanted.items()}
    _check_no_repeats(columns, settings, f"{name}, line {header.line}")
    answers = [key for key in columns if settings.get(plain_name(key)) == ANSWER_FIELD]

    for line, cells in _records(text, name, header):
        if not any(cells) or cells[:width] == columns:  # Joined files repeat their header.
            continue
        where = f"{name}, line {line}"
        fields = dict(itertools.zip_longest(columns, cells[:width], fillvalue=""))
        fields.pop("", None)  # A column with no name.
        fault = None
        if any(cells[width:]):
            cause = f"{where} has {len(cells)} cells, but the header has {width}."
            fault = InputError(cause, _QUOTING)
        elif header.delimiter == ";" and answers:
            fault = _decimal_comma([fields[key] for key in answers], where)
        yield Row(where, fault or fields)


def _find_header(text: str, name: str, wanted: Wanted) -> _Header:
    # The line that names the wanted fields settles the separator. csv.Sniffer, which pandas uses
    # too, cannot be told those names, and finds no separator under a title or in a single column.
    tabbed = name.lower().removesuffix(".gz").endswith((".tsv", ".tab"))
    delimiters = "\t,;|" if tabbed else ",\t;|"
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(text), HEADER_WITHIN), 1):
        for delimiter in delimiters:
            columns = _column_names(line, delimiter)
            named = set(map(plain_name, columns))
            missing = [field for field in wanted if plain_name(field) not in named]
            candidates.append(_Header(number, delimiter, columns, missing))

    header = min(candidates, key=_Header.rank)
    if header.missing:
        field = header.missing[0]
        where = f"{name}, line {header.line}"
        raise missing_field(where, field, wanted[field], filter(None, header.columns))
    return header


def _column_names(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    columns = _stripped(next(reader, []))
    while columns and not columns[-1]:
        columns.pop()
    return columns


def _records(text: str, name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record from the header on, numbered by the line on which it starts."""
    lines = itertools.islice(_lines(text), header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line
    try:
        for record in reader:
            yield line, _stripped(record)
            line = header.line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
            cause = f"a cell is longer than {limit}, or a quote is not closed"
        else:
            cause = f"a quote is not closed where its cell ends ({error})"
        raise InputError(f"{name}, line {line}: {cause}.", _QUOTING) from error


def _lines(text: str) -> Iterator[str]:
    # Lazy, unlike splitlines(), which also splits at form feeds and U+2028.
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _stripped(record: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in record]


def _check_no_repeats(columns: list[str], settings: dict[str, str], where: str) -> None:
    grader_gets_whole_row = ANSWER_FIELD not in settings.values()
    for key in filter(None, columns):
        used = grader_gets_whole_row or plain_name(key) in settings
        if used and columns.count(key) > 1:
            raise InputError(f"{where}: two columns are called {key!r}.", "Rename one.")


def _decimal_comma(answers: list[str], where: str) -> InputError | None:
    for answer in filter(_DECIMAL_COMMA.fullmatch, answers):
        return InputError(
            f"{where}: the answer {answer!r} could be a decimal number or a list.",
            "Write decimals with a point, and lists with a space after each comma.",
        )
    return None
