"""Finds the tool calls in a reply, in time linear in its length."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.chat.thinking import CLOSING, OPENING
from slicerl.types import well_formed

# Part: Gives the arguments of a tool call the types that the tool declares.

type Schema = dict[str, Any]

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (float, int),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def parse_json(source: str) -> Any:
    try:
        # Written out again, since an escape such as \ud83d hides a lone surrogate.
        spelled_out = json.dumps(json.loads(source), ensure_ascii=False)
        return json.loads(well_formed(spelled_out))
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"its JSON is not valid ({error})") from None


def _declared_types(schema: object) -> list[str]:
    if not isinstance(schema, dict):  # `true` is a schema too.
        return []
    declared = schema.get("type", [])
    types = list(declared) if isinstance(declared, list | tuple) else [declared]
    options = schema.get("anyOf")
    for option in options if isinstance(options, list | tuple) else ():
        types += _declared_types(option)
    if schema.get("nullable"):
        types.append("null")
    return [name for name in types if isinstance(name, str) and name in _JSON_TYPES]


def converted(value: object, schema: Schema) -> object:
    """A JSON value in a declared type if it can be read as one, as "1" can for an integer."""
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [converted(item, schema["items"]) for item in value]
    types = _declared_types(schema)
    if not types or any(type(value) in _JSON_TYPES[name] for name in types):
        return value
    if not isinstance(value, str | int | float):
        return value
    try:
        return from_text(str(value), schema)
    except ValueError:
        return value


def from_text(text: str, schema: Schema) -> object:
    """With no declared type, the text is JSON if it can be."""
    types = _declared_types(schema)
    value = _literal(text, is_number=bool({"integer", "number"} & set(types)))
    if not types:
        return value
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        return int(value)
    if type(value) is int and "number" in types and "integer" not in types:
        return float(text)
    if not isinstance(value, str) and any(type(value) in _JSON_TYPES[name] for name in types):
        return converted(value, schema)
    if "string" in types:
        return text
    raise ValueError(f"is not of the type {' or '.join(types)}")


def _literal(text: str, is_number: bool) -> object:
    """The value that `text` spells, or else `text`. JSON has no `True`, `007` or `.5`."""
    if (word := text.strip().lower()) in _CONSTANTS:
        return _CONSTANTS[word]
    for read in (parse_json, int, float) if is_number else (parse_json,):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


SYNTAXES = {
    "xml": r"<function=(?P<xml>[^<>\n]{1,200})>",
    "named": r"\[TOOL_CALLS\]\s*+(?P<named>[\w.-]++)\s*+(?:\[CALL_ID\]\w++)?\[ARGS\]\s*+",
    "json": r"""(?=\{\s*+(?:["']|name\b))""",
}
"""How a call begins: in Qwen3.5's XML, in Mistral's newer form, and as an object with a name."""
_COMMON_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
# Looser than JSON, so that a broken call is passed over whole.
_TOKEN = re.compile(
    r"""\s*+(?:(?P<open>\{)|(?P<close>\})|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[-+.\w:,\[\]]++)""",
    re.DOTALL,
)
_NAME = re.compile(r"""\bname["']?\s*+:\s*+["']?([\w.-]*)""")
_ARGUMENTS_KEY = re.compile(r"""\b(?:arguments|parameters)["']?\s*+:""")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]{1,200})>")
_PARAMETER_TAG = re.compile(r"</parameter>|<parameter=|</function>")
_FUNCTION_END = re.compile(r"\s*+</function>")
_COMMA = re.compile(r"\s*+,\s*+")
_OBJECT_START = re.compile(r"\s*+(?=\{)")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    """A dict. Only where a call is forced on the model can it be text that is no JSON."""


@dataclass(frozen=True)
class BrokenCall:
    """Something that was meant as a call. `name` is empty if it cannot be told."""

    name: str
    fault: str


@dataclass(frozen=True)
class Syntax:
    """What counts as a call. `kinds` are keys of SYNTAXES, and `marker` announces a call."""

    kinds: frozenset[str]
    marker: str = ""
    takes_bare_json: bool = False
    """Whether an object counts that no marker announces. It does where there is no marker."""

    @property
    def is_strict(self) -> bool:
        return len(self.kinds) < len(SYNTAXES)

    @property
    def needs_marker(self) -> bool:
        return self.is_strict and bool(self.marker) and not self.takes_bare_json

    def with_bare_json(self) -> "Syntax":
        return Syntax(self.kinds | {"json"}, self.marker, takes_bare_json=True)

    def first_hint(self, text: str) -> int:
        """No call begins before this position."""
        for start in self.start.finditer(text):
            if start.lastgroup or not self.needs_marker:
                return start.start()
        return len(text)

    @functools.cached_property
    def start(self) -> re.Pattern[str]:
        markers = [self.marker] if self.is_strict else [self.marker, *_COMMON_MARKERS]
        markers += ["<function="] * ("xml" in self.kinds)
        marker = "|".join(re.escape(marker) for marker in markers if marker) or "(?!)"
        starts = [f"(?P<thinking>{OPENING.pattern})", f"(?P<thought>{CLOSING.pattern})"]
        starts += [pattern for kind, pattern in SYNTAXES.items() if kind in self.kinds]
        return re.compile("|".join([*starts, f"(?P<marker>{marker})"]))


ANY_SYNTAX = Syntax(frozenset(SYNTAXES))


@dataclass
class Calls:
    calls: list[ToolCall | BrokenCall]
    start: int = 0
    """Where the first begins, with its marker."""


def read_calls(reply: str, schemas: Sequence[Schema], syntax: Syntax) -> Calls:
    """The calls outside any thinking, in order. `schemas` describe the tools on offer."""
    return _Reader(reply, schemas, syntax).read()


def find_calls(
    reply: str, schemas: Sequence[Schema] = (), syntax: Syntax = ANY_SYNTAX
) -> list[ToolCall | BrokenCall]:
    return read_calls(reply, schemas, syntax).calls


class _Reader:
    """`_position` only moves forward, and so the time is linear whatever the text."""

    def __init__(self, text: str, schemas: Sequence[Schema], syntax: Syntax) -> None:
        self._text = text
        self._syntax = syntax
        self._position = 0
        self._parameters: dict[str, Schema] = {}
        for schema in schemas:
            function = schema.get("function", schema)
            declared = function.get("parameters", {}).get("properties", {})
            self._parameters[function["name"]] = declared if isinstance(declared, dict) else {}

    def read(self) -> Calls:
        found = Calls([])
        no_call = BrokenCall("", "no complete call follows its opening tag")
        announced = False
        next_in_list = -1
        while start := self._syntax.start.search(self._text, self._position):
            self._position = start.end()
            if not (found.calls or announced):
                found.start = start.start()
            is_expected = announced or start.start() == next_in_list
            if start["thinking"]:
                closing = CLOSING.search(self._text, self._position)
                self._position = closing.end() if closing else len(self._text)
            elif start["thought"]:  # The prompt opened this block, so all before was thinking.
                found.calls.clear()
                announced = False
            elif start["marker"]:
                if announced:
                    found.calls.append(no_call)
                announced = True
            elif call := self._call(start, is_expected):
                found.calls.append(call)
                announced = False
                if is_expected and (comma := _COMMA.match(self._text, self._position)):
                    next_in_list = comma.end()
        found.calls += [no_call] * announced
        return found

    def _call(self, start: re.Match[str], announced: bool) -> ToolCall | BrokenCall | None:
        name = start[start.lastgroup].strip("\"' ") if start.lastgroup else ""
        try:
            if start.lastgroup == "xml":
                return self._xml_call(name)
            if start.lastgroup == "named":
                return self._typed_call(name, parse_json(self._take_object()))
        except ValueError as error:
            return BrokenCall(name, str(error))
        source = self._take_object()
        if self._syntax.needs_marker and not announced:
            return None
        return self._json_call(source, announced)

    def _json_call(self, source: str, announced: bool) -> ToolCall | BrokenCall | None:
        """None for an object that is no call, as a reply's answer may be."""
        named = _NAME.search(source)
        if named is None:
            return None
        is_meant = announced or named[1] in self._parameters
        has_arguments = bool(_ARGUMENTS_KEY.search(source))
        try:
            value = parse_json(source)
        except ValueError as error:
            return BrokenCall(named[1], str(error)) if is_meant or has_arguments else None

        if "name" not in value and isinstance(value.get("function"), dict):
            value = value["function"]
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters"))
        if not isinstance(name, str):
            return None
        if announced and arguments is None and value.keys() <= {"name", "arguments", "parameters"}:
            return ToolCall(name, {})
        try:
            return self._typed_call(name, arguments)
        except ValueError as error:
            is_broken = announced or (is_meant and has_arguments)
            return BrokenCall(name, str(error)) if is_broken else None

    def _xml_call(self, name: str) -> ToolCall:
        if self._take(_OBJECT_START):
            return self._typed_call(name, parse_json(self._take_object()))
        arguments = {}
        while parameter := self._take(_PARAMETER):
            key = parameter[1].strip("\"' ")
            tag = _PARAMETER_TAG.search(self._text, self._position)
            self._position = tag.end() if tag else len(self._text)
            if tag is None or tag[0] != "</parameter>":
                raise ValueError(f"the parameter {key} is not closed")
            text = self._text[parameter.end() : tag.start()]
            text = well_formed(text.removeprefix("\n").removesuffix("\n"))
            try:
                arguments[key] = from_text(text, self._schema(name, key))
            except ValueError as error:
                raise ValueError(f"the parameter {key} {error}") from None
        if not self._take(_FUNCTION_END):
            raise ValueError("the function is not closed")
        return ToolCall(name, arguments)

    def _typed_call(self, name: str, arguments: object) -> ToolCall:
        if isinstance(arguments, str):  # As OpenAI's API writes them.
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not an object')
        typed = {key: converted(arguments[key], self._schema(name, key)) for key in arguments}
        return ToolCall(name, typed)

    def _schema(self, name: str, key: str) -> Schema:
        schema = self._parameters.get(name, {}).get(key)
        return schema if isinstance(schema, dict) else {}

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _take_object(self) -> str:
        """The text up to the matching brace, or as far as it is anything like JSON."""
        start = self._position
        depth = 0
        while token := self._take(_TOKEN):
            depth += bool(token["open"]) - bool(token["close"])
            if depth <= 0:
                break
        return self._text[start : self._position]
