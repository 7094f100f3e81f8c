"""Parses the YAML of experiments and flags, and limits the size and nesting of YAML and JSON.

PyYAML follows YAML 1.1, where 010 is 8, 1:30 is 90, 1e-5 is text and 2024-01-01 is a date. Here
numbers follow YAML 1.2, and booleans YAML 1.1. A YAML 1.2 parser would read `enable_thinking: no`
as text, which a chat template takes for true.
"""

import re
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import ClassVar

import yaml

from slicerl.errors import InputError

MAX_BYTES = 2**20
_MAX_LEVELS = 100
"""The limit on nesting. Parsers, pickle and templates all recurse, and would run out of stack."""

_LEVEL_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_KEYWORD_PATTERNS = {
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "bool": "true|True|TRUE|false|False|FALSE",
}
_VALUE_PATTERNS = _KEYWORD_PATTERNS | {
    "bool": _KEYWORD_PATTERNS["bool"] + "|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": f"[-+]?({_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.inf)|\.nan",
}


def parse(name: str, text: str | bytes, *, as_text: bool = False) -> object:
    """Returns the value of a YAML document. `name` says where it came from, for errors.

    With `as_text`, every scalar but null, true and false stays the text that was written.
    """
    if len(text) > MAX_BYTES:
        raise _too_large(name)
    loader = _TextLoader if as_text else _Loader
    try:
        return loader(text, name).get_single_data()
    # The built-in errors come from a tag that does not fit its value, such as `!!int x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise InputError(
            f"{where} is not valid YAML: {problem}.{_quoted_line(mark)}",
            "Use UTF-8 and plain spaces with no tabs, leave out all but the settings, "
            "and quote text that holds a colon, a bracket or a #.",
        ) from error


def check_json(name: str, data: bytes) -> None:
    """Raises InputError if the JSON is nested too deeply.

    It counts brackets, since `json` has no limit to set and a tokenizer's file is slow to parse.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _OTHER_BYTES).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    levels = accumulate(map(_LEVEL_CHANGE.__getitem__, outside_strings))
    if any(level > _MAX_LEVELS for level in levels):
        raise _too_deep(name)


@dataclass(frozen=True)
class _Extent:
    """The size and depth of a node, with its aliases expanded."""

    characters: int
    levels: int


class _Loader(yaml.SafeLoader):
    """A safe loader with our scalar patterns, which refuses duplicate keys and oversized nodes."""

    patterns: ClassVar[dict[str, str]] = _VALUE_PATTERNS

    def __init__(self, text: str | bytes, name: str) -> None:
        super().__init__(text)
        self._name = name
        self._level = 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is not yaml.ScalarNode:
            return super().resolve(kind, value, implicit)
        is_unquoted, _ = implicit
        for name, pattern in self.patterns.items():
            if is_unquoted and re.fullmatch(pattern, value):
                return _TAG + name
        return _TAG + "str"

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        # YAML would take the rest of `End with #### 5` for a comment.
        if self.prefix(2) == "##" and self.line == token.end_mark.line:
            problem = "the text would be cut off at ##"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.end_mark)
        return token

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self._level > _MAX_LEVELS:
            raise _too_deep(self._name)
        is_alias = self.check_event(yaml.AliasEvent)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        assert node is not None
        if not is_alias:
            self._extents[node] = self._measure(node)
        elif node not in self._extents:  # The alias is inside the node that it refers to.
            raise _too_deep(self._name)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(characters=len(node.value) + 1, levels=0)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = list(chain.from_iterable(node.value))
        extents = [self._extents[child] for child in children]
        characters = 1 + sum(extent.characters for extent in extents)
        levels = 1 + max((extent.levels for extent in extents), default=0)
        if levels > _MAX_LEVELS:
            raise _too_deep(self._name)
        if characters > MAX_BYTES:
            raise _too_large(f"{self._name}, with its aliases written out,")
        return _Extent(characters, levels)

    def compose_mapping_node(self, anchor: dict) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key is not text", problem_mark=key.start_mark)
            if key.value in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            if key.tag == _TAG + "bool":  # A name such as `on`.
                key.tag = _TAG + "str"
        return node

    def _construct_int(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 0 if re.search("0[xob]", digits) else 10)

    def _construct_str(self, node: yaml.ScalarNode) -> str:
        # JSON writes an emoji as two escapes, which PyYAML leaves apart.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


_Loader.add_constructor(_TAG + "int", _Loader._construct_int)
_Loader.add_constructor(_TAG + "str", _Loader._construct_str)


class _TextLoader(_Loader):
    """A loader that reads no numbers, and no booleans but true and false."""

    patterns = _KEYWORD_PATTERNS


def _too_deep(name: str) -> InputError:
    return InputError(
        f"{name} is nested deeper than the limit of {_MAX_LEVELS} levels.",
        "Flatten it, or check that it is the right file.",
    )


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB.",
        "Keep only settings in it, and put data in a file of its own.",
    )


def _quoted_line(mark: yaml.Mark | None) -> str:
    """Returns a sentence with the line at `mark`. Its repr shows a tab or a no-break space."""
    if mark is None or not mark.buffer:
        return ""
    start = mark.buffer.rfind("\n", 0, mark.pointer) + 1
    line = mark.buffer[start:].partition("\n")[0].rstrip("\0")
    return f" The line is {line[:100]!r}."
