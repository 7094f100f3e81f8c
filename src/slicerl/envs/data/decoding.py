"""From the bytes of a data file to its text, within the size limits."""

import codecs
import gzip
import io
import logging
import re
import zlib

from slicerl.errors import InputError

MAX_FILE_BYTES = 2 * 2**30
MAX_ROW_CHARACTERS = 16 * 2**20

# UTF-32's mark starts with UTF-16's, so the order matters.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# Western text has accents here and there. A UTF-8 sequence means a mixed file, and a long run another script.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]"
)

log = logging.getLogger(__name__)


def check_file_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES / 2**30:g} GiB.",
            "Split it, and name the parts with a pattern such as train-*.jsonl.",
        )


def unpack(data: bytes, name: str) -> bytes:
    """Undoes gzip, whatever the file is called, and refuses by name the formats that are not read."""
    if data.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(io.BytesIO(data)) as file:
                blocks = []
                while block := file.read(2**24):
                    blocks.append(block)
                    check_file_size(sum(map(len, blocks)), name)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                f"{name} is a damaged gzip file: {error}", "Copy or compress it again."
            ) from error
        data = b"".join(blocks)
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(
                f"{name} is {what}.", "Use JSON Lines, JSON, CSV, TSV or Parquet, plain or gzipped."
            )
    return data


def decode(data: bytes, name: str) -> str:
    """The text, with \\n for every kind of line end."""
    encoding = _encoding(data)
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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 4:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 4 else "utf-8"
