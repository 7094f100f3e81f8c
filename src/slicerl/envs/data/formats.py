"""From the bytes of a data file to its text, within the size limits."""

import codecs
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

from slicerl.envs.data.fields import (
    ANSWER_FIELD,
    Row,
    Wanted,
    missing_field,
    plain_name,
    wanted_columns,
)
from slicerl.envs.data.hub import USUAL_SPLITS
from slicerl.errors import InputError
from slicerl.types import Split

MAX_FILE_BYTES = 2 * 2**30
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_ROW_LEVELS = 200

_BEST_GZIP_RATIO = 1032
_GZIP_HEADER = re.compile(rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00\x02\x04]", re.DOTALL)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}"  # UTF-8, so the file is mixed.
    rb"|[\x80-\xff]{4}"  # So many accents in a row are another script.
    rb"|[\x81\x8d\x8f\x90\x9d]"  # Windows-1252 has no such characters.
)

log = logging.getLogger(__name__)


def check_file_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES / 2**30:g} GiB.",
            "Split it, and name the parts with a pattern such as train-*.jsonl.",
        )


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: lists and objects are nested deeper than the limit of {MAX_ROW_LEVELS} levels.",
        "Flatten the value, or store it as text.",
    )


def unpack(data: bytes, name: str) -> bytes:
    """Undoes gzip, whatever the file is called, and names the formats that are not read."""
    if data.startswith(b"\x1f\x8b"):
        try:
            _check_unpacked_size(data, name)
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            cause = f"{name} is a damaged gzip file: {error}"
            raise InputError(cause, "Copy or compress it again.") from error
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            remedy = "Use JSON Lines, JSON, CSV, TSV, Parquet or Arrow, plain or gzipped."
            raise InputError(f"{name} is {what}.", remedy)
    return data


def _check_unpacked_size(data: bytes, name: str) -> None:
    """Keeps nothing, so that a file past the limit costs no memory."""
    stated = _stated_size(data)
    if MAX_FILE_BYTES < stated <= _BEST_GZIP_RATIO * len(data):
        check_file_size(stated, f"{name} is cut short, or")
    file = gzip.GzipFile(fileobj=io.BytesIO(data))
    while file.read1(2**16):
        check_file_size(file.tell(), name)


def _stated_size(data: bytes) -> int:
    """Each member of a gzip file ends with its size modulo 4 GiB. Unpacking 2 GiB takes seconds."""
    ends = [len(data)]
    for header in _GZIP_HEADER.finditer(data, 1):
        start = data[header.start() : header.start() + 4096]
        member = zlib.decompressobj(wbits=31)
        # Compressed bytes can look like a header, but then what follows does not unpack.
        with contextlib.suppress(zlib.error):
            if member.decompress(start, max_length=2**14) or member.eof:
                ends.append(header.start())
    return sum(int.from_bytes(data[end - 4 : end], "little") for end in ends)


def decode(data: bytes, name: str) -> str:
    """The text, with \\n for every kind of line end."""
    # No detector serves: even held to these encodings, charset-normalizer takes some valid UTF-8
    # for Windows-1252, rows of GSM8K among it, and garbles a mixed file where it should refuse.
    encoding = _unicode_form(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or _NOT_WESTERN.search(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise InputError(
                f"{name}, line {line}: this is not {encoding.removesuffix('-sig').upper()}, "
                "and the file as a whole is not Windows-1252.",
                "Save the file as UTF-8.",
            ) from error
        log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
        text = data.decode("cp1252")
    if "\r" in text:
        text = re.sub(r"\r\r\n|\r\n?", "\n", text)  # Python's csv module writes \r\r\n on Windows.
    return text.removesuffix("\x1a")


def _unicode_form(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    for encoding, high_bytes in (("utf-16-le", data[1:512:2]), ("utf-16-be", data[0:512:2])):
        if high_bytes.count(0) > len(high_bytes) / 4:
            return encoding
    return "utf-8"


# Part: Reads Parquet files, and the Arrow files of a folder that `save_to_disk` wrote.

_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")


def saved_shards(names: list[str], folder: str, split: Split) -> list[str]:
    """Of a folder's files, those that hold this split. No file, if `save_to_disk` wrote none."""
    if "dataset_dict.json" not in names:
        return list(filter(_SHARD.fullmatch, names))
    by_split: dict[str, list[str]] = {}
    for name in names:
        subfolder, _, file = name.partition("/")
        if _SHARD.fullmatch(file):
            by_split.setdefault(subfolder, []).append(name)
    for usual in USUAL_SPLITS[split]:
        if usual in by_split:
            return by_split[usual]
    raise InputError(
        f"env.{split}: {folder} has no split {' or '.join(USUAL_SPLITS[split])}. "
        f"It has {', '.join(by_split) or 'none'}.",
        f"Name the folder of one split, as in {folder.rstrip('/')}/{next(iter(by_split), 'NAME')}.",
    )


def parquet_rows(data: bytes, name: str, wanted: Wanted, *, whole: bool) -> Iterator[Row]:
    import pyarrow.parquet

    with _reading(name, "Parquet"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        columns = None if whole else _columns_to_read(file.schema_arrow.names, wanted)
        yield from _numbered(file.iter_batches(batch_size=8192, columns=columns), name)


def arrow_rows(data: bytes, name: str) -> Iterator[Row]:
    import pyarrow.ipc

    with _reading(name, "Arrow"):
        open_format = (
            pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
        )
        yield from _numbered(open_format(data).read_all().to_batches(8192), name)


@contextlib.contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        cause = f"{name} is not a readable {kind} file: {error}"
        raise InputError(cause, "Copy or write it again.") from error


def _numbered(batches: Iterable[Any], name: str) -> Iterator[Row]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        yield Row(f"{name}, row {number}", row)


def _columns_to_read(names: list[str], wanted: Wanted) -> list[str] | None:
    """Unused columns may be large. None is all of them, for the grader or for an error to list."""
    needed = wanted_columns(wanted)
    columns = [column for column in names if plain_name(column) in needed]
    enough = ANSWER_FIELD in wanted.values() and len(columns) == len(needed)
    return columns if enough else None


# Part: Rows from CSV and TSV as spreadsheets save them. Every cell stays text, so "007" stays
# "007".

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


# Part: Rows from JSON Lines, and from JSON in the shapes that people and pandas write.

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
