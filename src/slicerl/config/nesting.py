"""The limit on nesting in YAML and JSON. Parsers, pickle and templates all recurse into it."""

from itertools import accumulate

from slicerl.errors import InputError

MOST_LEVELS = 100

_LEVEL_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def too_deep(name: str) -> InputError:
    return InputError(
        f"{name} is nested deeper than the limit of {MOST_LEVELS} levels.",
        "Flatten it, or check that it is the right file.",
    )


def check_json(name: str, data: bytes) -> None:
    """Counts brackets, since `json` has no limit to set and a tokenizer is slow to parse."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _OTHER_BYTES).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    levels = accumulate(map(_LEVEL_CHANGE.__getitem__, outside_strings))
    if any(level > MOST_LEVELS for level in levels):
        raise too_deep(name)
