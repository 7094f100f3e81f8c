"""Parses the bytes of a data file into rows: JSON, JSON Lines, CSV, TSV, Parquet or Arrow.

A fault that spoils only one row is yielded as that row's value, so that the caller can list or drop
such rows. A fault that could spoil other rows too is raised.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.envs.data.arrow import rows_of_batches
from slicerl.envs.data.fields import (
    ANSWER_FIELD,
    CHAT_COLUMNS,
    TRAINING_COLUMNS,
    RequiredFields,
    Row,
    missing_field,
    normalize_name,
    required_columns,
)
from slicerl.errors import InputError

MAX_FILE_BYTES = 2 * 2**30
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_ROW_LEVELS = 200

# The first bytes of files that are often given by mistake, so that the error can name them.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# Windows-1252 decodes nearly any bytes, so these would be garbled rather than refused.
_NOT_WINDOWS_1252 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}"  # UTF-8, so the file mixes encodings.
    rb"|[\x80-\xff]{4}"  # So many accented letters in a row are another script.
    rb"|[\x81\x8d\x8f\x90\x9d]"  # The five bytes that it does not define.
)
_STARTS_AS_JSON = re.compile(r'[\[\s]*\{\s*"')

_HEADER_SEARCH_LINES = 50
_LONGEST_HEADER = 100_000
_QUOTING_REMEDY = (
    "Put a cell in double quotes if it holds the separator, a quote or a line break, "
    'and write " in it as "".'
)
# A number such as 0,5 or 1.234,5. One such as 1,000 is always read as a thousand.
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+(\.\d{3})*,\d+")
_TOTAL = re.compile(r"((grand )?(sub-?)?totals?|sum|average)\s*:?", re.IGNORECASE)

# Byte-order marks are skipped, since files joined with `cat` have them in the middle.
_VALUE_START = re.compile(r"[^\s\ufeff]")
_LINE = re.compile(r".+")
_JSON_LINES_SAMPLE = 50

log = logging.getLogger(__name__)


def parse_rows(data: bytes, name: str, required: RequiredFields, *, whole: bool) -> Iterator[Row]:
    """Returns the rows in the bytes of the file `name`.

    Unless `whole` is set, a row may lack the fields that are not `required`.
    """
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(data, name)
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            remedy = "Use JSON Lines, JSON, CSV, TSV, Parquet or Arrow, plain or gzipped."
            raise InputError(f"{name} is {what}.", remedy)

    ending = file_ending(name)
    if data.startswith(b"PAR1") or ending == "parquet":
        return _parquet_rows(data, name, required, whole=whole)
    if data.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return _arrow_rows(data, name)

    # Python's csv module ends lines with \r\r\n on Windows, and `copy` ends a file with Ctrl-Z.
    text = re.sub(r"\r\r\n|\r\n?", "\n", _decode(data, name)).removesuffix("\x1a")
    if not text or text.isspace():
        return iter(())
    if ending in ("json", "jsonl", "ndjson") or _STARTS_AS_JSON.match(text):
        return _json_rows(text, name, required)
    return _csv_rows(text, name, required)


def file_ending(name: str) -> str:
    """Returns the ending that names a file's format, such as "csv" for Train.CSV.gz."""
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def check_file_size(size: int, name: str) -> None:
    """Refuses a file of `size` bytes if that is over the limit."""
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES / 2**30:g} GiB.",
            "Split it, and name the parts with a pattern such as train-*.jsonl.",
        )


def too_deep(where: str) -> InputError:
    """Returns the error for a row that is nested more deeply than the limit."""
    return InputError(
        f"{where}: lists and objects are nested deeper than the limit of {MAX_ROW_LEVELS} levels.",
        "Flatten the value, or store it as text.",
    )


def _gunzip(data: bytes, name: str) -> bytes:
    """Decompresses a file, unless its content is over the size limit."""
    file = gzip.GzipFile(fileobj=io.BytesIO(data))
    try:
        # Seeking stops at the end and keeps nothing, so a file over the limit costs no memory.
        check_file_size(file.seek(MAX_FILE_BYTES + 1), name)
        file.seek(0)
        return file.read()
    except (OSError, EOFError, zlib.error) as error:
        cause = f"{name} is a damaged gzip file: {error}"
        raise InputError(cause, "Copy or compress it again.") from error


def _decode(data: bytes, name: str) -> str:
    """Decodes Unicode as `json.loads` does, or else Windows-1252, in which Excel saves CSV."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or _NOT_WINDOWS_1252.search(data):
            line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
            raise InputError(
                f"{name}, line {line}: this is not {error.encoding.upper()}, "
                "and the file as a whole is not Windows-1252.",
                "Save the file as UTF-8.",
            ) from error
    log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    return data.decode("cp1252")


def _parquet_rows(
    data: bytes, name: str, required: RequiredFields, *, whole: bool
) -> Iterator[Row]:
    import pyarrow.parquet

    with _as_input_error(name, "Parquet"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        columns = None if whole else _columns_to_read(file.schema_arrow.names, required)
        yield from _rows_of_batches(file.iter_batches(batch_size=8192, columns=columns), name)


def _arrow_rows(data: bytes, name: str) -> Iterator[Row]:
    import pyarrow.ipc

    with _as_input_error(name, "Arrow"):
        open_format = (
            pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
        )
        yield from _rows_of_batches(open_format(data).read_all().to_batches(8192), name)


@contextlib.contextmanager
def _as_input_error(name: str, kind: str) -> Iterator[None]:
    """Turns pyarrow's errors about a damaged file into InputError."""
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        cause = f"{name} is not a readable {kind} file: {error}"
        raise InputError(cause, "Copy or write it again.") from error


def _rows_of_batches(batches: Iterable[Any], name: str) -> Iterator[Row]:
    for number, row in enumerate(rows_of_batches(batches), 1):
        yield Row(f"{name}, row {number}", row)


def _columns_to_read(names: list[str], required: RequiredFields) -> list[str] | None:
    """Returns the Parquet columns that are needed, since the others may be large.

    None means all of them: either the grader gets the whole row, or a field is missing and the
    error will list those that exist.
    """
    needed = required_columns(required)
    columns = [column for column in names if normalize_name(column) in needed]
    enough = ANSWER_FIELD in required.values() and len(columns) == len(needed)
    optional = set(map(normalize_name, CHAT_COLUMNS + TRAINING_COLUMNS)) - needed
    columns += [column for column in names if normalize_name(column) in optional]
    return columns if enough else None


@dataclass(frozen=True)
class _CsvHeader:
    """A candidate for the header: one line, split at one delimiter."""

    line: int
    delimiter: str
    columns: list[str]
    missing: list[str]
    """The required fields that it does not name."""

    def rank(self) -> tuple[int, ...]:
        """Returns a sort key, by which the best candidate is the lowest.

        The best names the most required fields. Among equals it has more than one column, unlike a
        title, then comes first, and then is widest.
        """
        width = sum(map(bool, self.columns))
        return len(self.missing), width < 2, self.line, -width


def _csv_rows(text: str, name: str, required: RequiredFields) -> Iterator[Row]:
    """Yields the rows of CSV or TSV. Every cell stays text, so "007" keeps its zeros."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(text, name, required)
    columns = header.columns
    width = len(columns)
    settings = {normalize_name(field): setting for field, setting in required.items()}
    _check_unique_columns(columns, settings, f"{name}, line {header.line}")
    answers = [key for key in columns if settings.get(normalize_name(key)) == ANSWER_FIELD]

    records = (record for record in _csv_records(text, name, header) if any(record[1]))
    # The last row is followed by a header too, as it would be if another file were joined on.
    pairs = itertools.pairwise(itertools.chain(records, [(0, columns)]))
    for (line, cells), (_, following) in pairs:
        if cells[:width] == columns:  # Joined files repeat their header.
            continue
        where = f"{name}, line {line}"
        fields = dict(itertools.zip_longest(columns, cells[:width], fillvalue=""))
        fields.pop("", None)  # Columns with no name are dropped.
        error = None
        if any(cells[width:]):
            cause = f"{where} has {len(cells)} cells, but the header has {width}."
            error = InputError(cause, _QUOTING_REMEDY)
        elif header.delimiter == ";" and answers:
            error = _decimal_comma_error([fields[key] for key in answers], where)
        is_total = following[:width] == columns and _TOTAL.fullmatch(next(filter(None, cells)))
        yield Row(where, error or fields, bool(is_total))


def _find_header(text: str, name: str, required: RequiredFields) -> _CsvHeader:
    """Finds the header and the delimiter, as the line and split that name the required fields.

    `csv.Sniffer` cannot use those names, and fails below a title or on a single column.
    """
    delimiters = "\t,;|" if file_ending(name) in ("tsv", "tab") else ",\t;|"
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(text), _HEADER_SEARCH_LINES), 1):
        for delimiter in delimiters:
            columns = _column_names(line, delimiter)
            named = set(map(normalize_name, columns))
            missing = [field for field in required if normalize_name(field) not in named]
            candidates.append(_CsvHeader(number, delimiter, columns, missing))

    header = min(candidates, key=_CsvHeader.rank)
    if header.missing:
        field = header.missing[0]
        where = f"{name}, line {header.line}"
        raise missing_field(where, field, required[field], filter(None, header.columns))
    return header


def _column_names(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    columns = _stripped_cells(next(reader, []))
    while columns and not columns[-1]:
        columns.pop()
    return columns


def _csv_records(text: str, name: str, header: _CsvHeader) -> Iterator[tuple[int, list[str]]]:
    """Yields each record from the header on, as the number of its first line and its cells."""
    lines = itertools.islice(_lines(text), header.line - 1, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line
    try:
        for record in reader:
            yield line, _stripped_cells(record)
            line = header.line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
            cause = f"a cell is longer than {limit}, or a quote is not closed"
        else:
            cause = f"a quote is not closed where its cell ends ({error})"
        raise InputError(f"{name}, line {line}: {cause}.", _QUOTING_REMEDY) from error


def _lines(text: str) -> Iterator[str]:
    """Yields the lines lazily. `str.splitlines` would also split at form feeds and U+2028."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _stripped_cells(record: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in record]


def _check_unique_columns(columns: list[str], settings: dict[str, str], where: str) -> None:
    """Refuses two columns with one name if that column is used."""
    grader_gets_whole_row = ANSWER_FIELD not in settings.values()
    for key in filter(None, columns):
        used = grader_gets_whole_row or normalize_name(key) in settings
        if used and columns.count(key) > 1:
            raise InputError(f"{where}: two columns are called {key!r}.", "Rename one.")


def _decimal_comma_error(answers: list[str], where: str) -> InputError | None:
    """Returns the error for an ambiguous answer such as 0,5, or None if there is none."""
    for answer in filter(_DECIMAL_COMMA.fullmatch, answers):
        return InputError(
            f"{where}: the answer {answer!r} could be a decimal number or a list.",
            "Write decimals with a point, and lists with a space after each comma.",
        )
    return None


def _json_rows(text: str, name: str, required: RequiredFields) -> Iterator[Row]:
    """Yields the rows of JSON or JSON Lines.

    It parses one value after another, so the file's ending and line breaks do not matter. pandas
    and Arrow are not used, since they force one type on a column of mixed answers.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
    line = 1
    start = end = 0
    while found := _VALUE_START.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not _is_json_lines(text):
                raise _invalid_json(error, name, line) from error
            # Each JSONDecodeError counts the lines before it, so many would take quadratic time.
            # The rest is parsed line by line instead. The spaces keep its columns right.
            line_start = text.rfind("\n", 0, start) + 1
            rest = " " * (start - line_start) + text[start:]
            for number, one_line in enumerate(rest.split("\n"), line):
                yield from _json_rows_of_line(decoder, one_line, name, number)
            return

        is_whole_file = is_first and not _VALUE_START.search(text, end)
        table = _rows_of_only_value(value, name, required) if is_whole_file else None
        if table is None:
            yield Row(f"{name}, line {line}", value)
        else:
            for number, row in enumerate(table, 1):
                yield Row(f"{name}, row {number}", row)


def _is_json_lines(text: str) -> bool:
    """Returns whether the text looks like JSON Lines, where a syntax error spoils only one row."""
    lines = [line[0].strip() for line in itertools.islice(_LINE.finditer(text), _JSON_LINES_SAMPLE)]
    whole = [line for line in lines if line.startswith("{") and line.endswith("}")]
    is_list = lines[0].endswith("[") or any(line.endswith("},") for line in lines[:2])
    return not is_list and 4 * len(whole) >= len(lines)


def _json_rows_of_line(decoder: json.JSONDecoder, text: str, name: str, line: int) -> list[Row]:
    where = f"{name}, line {line}"
    rows = []
    end = 0
    while found := _VALUE_START.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            return [Row(where, _invalid_json(error, name, line, lines_above=line - 1))]
        rows.append(Row(where, value))
    return rows


def _object_with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return fields


def _invalid_json(error: Exception, name: str, line: int, lines_above: int = 0) -> InputError:
    """Returns the error for the value that starts on `line`.

    `lines_above` is the number of lines in the file before the text that was parsed.
    """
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


def _rows_of_only_value(
    value: object, name: str, required: RequiredFields
) -> Sequence[object] | None:
    """Returns the rows in a file's only JSON value, or None if that value is itself a row."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    if required_columns(required) & set(map(normalize_name, value)):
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
    """Returns the rows of an object of columns, or None if it is not one.

    The columns must all be objects with the same keys, as pandas writes them, or all be lists of
    one length.
    """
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
