"""Reads the tool calls in a reply, in one pass, and gives their arguments the declared types.

transformers' response parser needs a schema that few tokenizers ship, and reports no broken call.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.envs.thinking import CLOSING, OPENING
from slicerl.types import well_formed

type Schema = dict[str, Any]

_START = re.compile(
    rf"(?P<thinking>{OPENING.pattern}) | (?P<thought>{CLOSING.pattern})"
    r"""
    | <function=(?P<xml>[^<>\n]{1,200})>
    | \[TOOL_CALLS\]\s*+(?P<named>[\w.-]++)\s*+(?:\[CALL_ID\]\w++)?\[ARGS\]\s*+
    | (?P<marker><tool_call>|\[TOOL_CALLS\]|<function=)
    | (?=\{\s*+(?:["']|name\b))
    """,
    re.VERBOSE,
)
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
_OBJECT_START = re.compile(r"\s*+(?=\{)")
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


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, object]


@dataclass(frozen=True)
class BrokenCall:
    """Something that was meant as a call. `name` is empty if it cannot be told."""

    name: str
    fault: str


def find_calls(reply: str, schemas: Sequence[Schema] = ()) -> list[ToolCall | BrokenCall]:
    """The calls outside any thinking, in order. `schemas` describe the tools on offer."""
    return _Reader(reply, schemas).calls()


class _Reader:
    """`_position` only moves forward, and so the time is linear whatever the text."""

    def __init__(self, text: str, schemas: Sequence[Schema]) -> None:
        self._text = text
        self._position = 0
        self._parameters: dict[str, Schema] = {}
        for schema in schemas:
            function = schema.get("function", schema)
            declared = function.get("parameters", {}).get("properties", {})
            self._parameters[function["name"]] = declared

    def calls(self) -> list[ToolCall | BrokenCall]:
        calls: list[ToolCall | BrokenCall] = []
        no_call = BrokenCall("", "no complete call follows its opening tag")
        announced = False
        while start := _START.search(self._text, self._position):
            self._position = start.end()
            if start["thinking"]:
                closing = CLOSING.search(self._text, self._position)
                self._position = closing.end() if closing else len(self._text)
            elif start["thought"]:  # The prompt opened this block, so all before was thinking.
                calls.clear()
                announced = False
            elif start["marker"]:
                if announced:
                    calls.append(no_call)
                announced = True
            elif call := self._call(start, announced):
                calls.append(call)
                announced = False
        return [*calls, no_call] if announced else calls

    def _call(self, start: re.Match[str], announced: bool) -> ToolCall | BrokenCall | None:
        name = (start["xml"] or start["named"] or "").strip("\"' ")
        try:
            if start["xml"]:
                return self._xml_call(name)
            if start["named"]:
                return self._typed_call(name, _parse(self._take_object()))
        except ValueError as error:
            return BrokenCall(name, str(error))
        return self._json_call(self._take_object(), announced)

    def _json_call(self, source: str, announced: bool) -> ToolCall | BrokenCall | None:
        """None for an object that is no call, as a reply's answer may be."""
        named = _NAME.search(source)
        if named is None:
            return None
        is_meant = announced or named[1] in self._parameters
        has_arguments = bool(_ARGUMENTS_KEY.search(source))
        try:
            value = _parse(source)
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
            return self._typed_call(name, _parse(self._take_object()))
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
                arguments[key] = _from_text(text, self._schema(name, key))
            except ValueError as error:
                raise ValueError(f"the parameter {key} {error}") from None
        if not self._take(_FUNCTION_END):
            raise ValueError("the function is not closed")
        return ToolCall(name, arguments)

    def _typed_call(self, name: str, arguments: object) -> ToolCall:
        if isinstance(arguments, str):  # As OpenAI's API writes them.
            arguments = _parse(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not an object')
        typed = {key: _converted(arguments[key], self._schema(name, key)) for key in arguments}
        return ToolCall(name, typed)

    def _schema(self, name: str, key: str) -> Schema:
        return self._parameters.get(name, {}).get(key, {})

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


def _parse(source: str) -> Any:
    try:
        # Written out again, since an escape such as \ud83d hides a lone surrogate.
        spelled_out = json.dumps(json.loads(source), ensure_ascii=False)
        return json.loads(well_formed(spelled_out))
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"its JSON is not valid ({error})") from None


def _declared_types(schema: Schema) -> list[str]:
    declared = schema.get("type", [])
    types = [declared] if isinstance(declared, str) else list(declared)
    for option in schema.get("anyOf", ()):
        types += _declared_types(option)
    if schema.get("nullable"):
        types.append("null")
    return [name for name in types if name in _JSON_TYPES]


def _converted(value: object, schema: Schema) -> object:
    """A JSON value in a declared type if it can be read as one, as "1" can for an integer."""
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [_converted(item, schema["items"]) for item in value]
    types = _declared_types(schema)
    if not types or any(type(value) in _JSON_TYPES[name] for name in types):
        return value
    if not isinstance(value, str | int | float):
        return value
    try:
        return _from_text(str(value), schema)
    except ValueError:
        return value


def _from_text(text: str, schema: Schema) -> object:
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
        return _converted(value, schema)
    if "string" in types:
        return text
    raise ValueError(f"is not of the type {' or '.join(types)}")


def _literal(text: str, is_number: bool) -> object:
    """The value that `text` spells, or else `text`. JSON has no `True`, `007` or `.5`."""
    if (word := text.strip().lower()) in _CONSTANTS:
        return _CONSTANTS[word]
    for read in (_parse, int, float) if is_number else (_parse,):
        with contextlib.suppress(ValueError):
            return read(text)
    return text
