"""Parses a reply into thinking, text and tool calls.

The model can write anything, so parsing takes time linear in the reply's length, and a malformed
call becomes a `BrokenCall` rather than an exception.
"""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.chat.messages import CLOSING, OPENING, split_thinking
from slicerl.types import well_formed

type Schema = dict[str, Any]
"""A JSON schema, of a tool or of one of its parameters."""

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

SYNTAXES = {
    "xml": r"<function=(?P<xml>[^<>\n]{1,200})>",
    "named": r"\[TOOL_CALLS\]\s*+(?P<named>[\w.-]++)\s*+(?:\[CALL_ID\]\w++)?\[ARGS\]\s*+",
    "json": r"""(?=\{\s*+(?:["']|name\b))""",
}
"""The start of a call in each syntax: Qwen3.5's XML, Mistral's newer form, and a JSON object."""
_COMMON_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
# These tokens are looser than JSON's, so that the parser can skip a whole broken call.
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

_TAG_START = re.compile(r"[<\[{]")
_LONGEST_TAG = 32
# Llama 3 may write this before a call, though its template does not.
_PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call of a tool."""

    name: str
    arguments: Any
    """A dict. It can be text that is not JSON only if the request forced the call."""


@dataclass(frozen=True)
class BrokenCall:
    """Text that was meant as a tool call and cannot be parsed. `name` is "" if unknown."""

    name: str
    fault: str


@dataclass(frozen=True)
class ParsedReply:
    """A reply, split into its thinking, its text and its tool calls.

    If there are calls, `content` is the text before the first. A reply whose calls are all broken
    keeps them in `content`.
    """

    content: str
    thinking: str | None = None
    calls: tuple[ToolCall, ...] = ()
    broken_calls: int = 0


@dataclass(frozen=True)
class CallSyntax:
    """The forms of text that count as a tool call.

    `kinds` are keys of `SYNTAXES`. `marker` is the text that announces a call, such as <tool_call>.
    """

    kinds: frozenset[str]
    marker: str = ""
    takes_bare_json: bool = False
    """Whether a JSON object counts without the marker. With no marker, it always does."""

    @property
    def is_strict(self) -> bool:
        """Whether only some of the known syntaxes count."""
        return len(self.kinds) < len(SYNTAXES)

    @property
    def needs_marker(self) -> bool:
        return self.is_strict and bool(self.marker) and not self.takes_bare_json

    def with_bare_json(self) -> "CallSyntax":
        """Returns this syntax, extended to JSON objects that no marker announces."""
        return CallSyntax(self.kinds | {"json"}, self.marker, takes_bare_json=True)

    def earliest_call(self, text: str) -> int:
        """Returns the first position in `text` at which a call could begin."""
        for start in self.start.finditer(text):
            if start.lastgroup or not self.needs_marker:
                return start.start()
        return len(text)

    @functools.cached_property
    def start(self) -> re.Pattern[str]:
        """The pattern that finds the next call, marker or tag of thinking."""
        markers = [self.marker] if self.is_strict else [self.marker, *_COMMON_MARKERS]
        if "xml" in self.kinds:
            markers.append("<function=")
        marker = "|".join(re.escape(marker) for marker in markers if marker) or "(?!)"
        starts = [f"(?P<opening>{OPENING.pattern})", f"(?P<closing>{CLOSING.pattern})"]
        starts += [pattern for kind, pattern in SYNTAXES.items() if kind in self.kinds]
        return re.compile("|".join([*starts, f"(?P<marker>{marker})"]))


ANY_SYNTAX = CallSyntax(frozenset(SYNTAXES))


def read_reply(text: str, tools: Sequence[Schema] | None, syntax: CallSyntax) -> ParsedReply:
    """Splits a finished reply. Calls are looked for only if `tools` are on offer."""
    thinking, content = split_thinking(text)
    if not tools:
        return ParsedReply(content, thinking)
    found = _CallParser(content, tools, syntax).read()
    calls = tuple(call for call in found.calls if isinstance(call, ToolCall))
    if calls:
        content = content[: found.start].rstrip().removesuffix(_PYTHON_TAG).rstrip()
    return ParsedReply(content, thinking, calls, len(found.calls) - len(calls))


def read_unfinished(
    text: str,
    tools: Sequence[Schema] | None,
    syntax: CallSyntax,
    stops: Sequence[str],
    *,
    is_plain: bool = False,
) -> ParsedReply:
    """Splits a reply that is still being sampled, for streaming.

    The result holds only text that the finished reply will hold too. Anything that could be the
    start of a stop string, a tag or a call is held back. With `is_plain`, tags are ordinary text.
    """
    text = text.rstrip("\ufffd")  # A character may take several tokens.
    held_back = max((_partial_stop_length(text, stop) for stop in stops), default=0)
    text = text[: len(text) - held_back].rstrip()
    if is_plain:
        return ParsedReply(text)
    if tag := _TAG_START.search(text, max(0, len(text) - _LONGEST_TAG)):
        text = text[: tag.start()]
    thinking, content = split_thinking(text)
    if tools:
        content = content[: syntax.earliest_call(content)].partition(_PYTHON_TAG)[0]
    return ParsedReply(content.rstrip(), thinking)


def find_calls(
    reply: str, schemas: Sequence[Schema] = (), syntax: CallSyntax = ANY_SYNTAX
) -> list[ToolCall | BrokenCall]:
    """Returns the tool calls outside any thinking, in order.

    `schemas` describe the tools on offer, and give the arguments their types.
    """
    return _CallParser(reply, schemas, syntax).read().calls


def parse_json(source: str) -> Any:
    """Parses JSON that the model wrote, and replaces lone surrogates. Raises ValueError."""
    try:
        # The value is serialized again, since an escape such as \ud83d hides a lone surrogate.
        spelled_out = json.dumps(json.loads(source), ensure_ascii=False)
        return json.loads(well_formed(spelled_out))
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"its JSON is not valid ({error})") from None


def _partial_stop_length(text: str, stop: str) -> int:
    """Returns how many characters at the end of `text` could be the start of `stop`."""
    sizes = range(min(len(stop), len(text)), 0, -1)
    return next((size for size in sizes if text.endswith(stop[:size])), 0)


@dataclass
class _FoundCalls:
    """The tool calls in one reply."""

    calls: list[ToolCall | BrokenCall]
    start: int = 0
    """The position of the first call, or of its marker."""


class _CallParser:
    """Finds the calls in one reply. It only moves forward, so it takes linear time."""

    def __init__(self, text: str, schemas: Sequence[Schema], syntax: CallSyntax) -> None:
        self._text = text
        self._syntax = syntax
        self._position = 0
        self._parameters: dict[str, Schema] = {}
        for schema in schemas:
            function = schema.get("function", schema)
            declared = function.get("parameters", {}).get("properties", {})
            self._parameters[function["name"]] = declared if isinstance(declared, dict) else {}

    def read(self) -> _FoundCalls:
        found = _FoundCalls([])
        no_call = BrokenCall("", "no complete call follows its opening tag")
        after_marker = False
        next_in_list = -1
        while start := self._syntax.start.search(self._text, self._position):
            self._position = start.end()
            if not (found.calls or after_marker):
                found.start = start.start()
            is_expected = after_marker or start.start() == next_in_list
            if start["opening"]:
                closing = CLOSING.search(self._text, self._position)
                self._position = closing.end() if closing else len(self._text)
            elif start["closing"]:
                # The prompt opened this block, so everything up to here was thinking.
                found.calls.clear()
                after_marker = False
            elif start["marker"]:
                if after_marker:
                    found.calls.append(no_call)
                after_marker = True
            elif call := self._call(start, is_expected):
                found.calls.append(call)
                after_marker = False
                if is_expected and (comma := _COMMA.match(self._text, self._position)):
                    next_in_list = comma.end()
        if after_marker:
            found.calls.append(no_call)
        return found

    def _call(self, start: re.Match[str], after_marker: bool) -> ToolCall | BrokenCall | None:
        """Parses the call that begins at `start`. Returns None if the text is not a call."""
        name = start[start.lastgroup].strip("\"' ") if start.lastgroup else ""
        try:
            if start.lastgroup == "xml":
                return self._xml_call(name)
            if start.lastgroup == "named":
                return self._typed_call(name, parse_json(self._take_object()))
        except ValueError as error:
            return BrokenCall(name, str(error))
        source = self._take_object()
        if self._syntax.needs_marker and not after_marker:
            return None
        return self._json_call(source, after_marker)

    def _json_call(self, source: str, after_marker: bool) -> ToolCall | BrokenCall | None:
        """Parses a JSON object as a call. Returns None if it is other JSON, such as an answer."""
        named = _NAME.search(source)
        if named is None:
            return None
        is_intended = after_marker or named[1] in self._parameters
        has_arguments = bool(_ARGUMENTS_KEY.search(source))
        try:
            value = parse_json(source)
        except ValueError as error:
            return BrokenCall(named[1], str(error)) if is_intended or has_arguments else None

        if "name" not in value and isinstance(value.get("function"), dict):
            value = value["function"]
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters"))
        if not isinstance(name, str):
            return None
        if (
            after_marker
            and arguments is None
            and value.keys() <= {"name", "arguments", "parameters"}
        ):
            return ToolCall(name, {})
        try:
            return self._typed_call(name, arguments)
        except ValueError as error:
            is_broken = after_marker or (is_intended and has_arguments)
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
                arguments[key] = _parse_argument(text, self._schema(name, key))
            except ValueError as error:
                raise ValueError(f"the parameter {key} {error}") from None
        if not self._take(_FUNCTION_END):
            raise ValueError("the function is not closed")
        return ToolCall(name, arguments)

    def _typed_call(self, name: str, arguments: object) -> ToolCall:
        if isinstance(arguments, str):  # OpenAI's API holds them as JSON in a string.
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not an object')
        typed = {key: _coerce(arguments[key], self._schema(name, key)) for key in arguments}
        return ToolCall(name, typed)

    def _schema(self, name: str, key: str) -> Schema:
        schema = self._parameters.get(name, {}).get(key)
        return schema if isinstance(schema, dict) else {}

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consumes the text that `pattern` matches at the current position, if it does."""
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _take_object(self) -> str:
        """Consumes the text up to the matching brace, or for as long as it resembles JSON."""
        start = self._position
        depth = 0
        while token := self._take(_TOKEN):
            depth += bool(token["open"]) - bool(token["close"])
            if depth <= 0:
                break
        return self._text[start : self._position]


def _coerce(value: object, schema: Schema) -> object:
    """Converts a JSON value to a type that `schema` declares, such as "1" to 1, if it can."""
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [_coerce(item, schema["items"]) for item in value]
    types = _declared_types(schema)
    if not types or any(type(value) in _JSON_TYPES[name] for name in types):
        return value
    if not isinstance(value, str | int | float):
        return value
    try:
        return _parse_argument(str(value), schema)
    except ValueError:
        return value


def _parse_argument(text: str, schema: Schema) -> object:
    """Returns the value that `text` spells, in a type that `schema` declares.

    With no declared type, the text is read as JSON if it is valid JSON.
    """
    types = _declared_types(schema)
    value = _parse_literal(text, is_number=bool({"integer", "number"} & set(types)))
    if not types:
        return value
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        return int(value)
    if type(value) is int and "number" in types and "integer" not in types:
        return float(text)
    if not isinstance(value, str) and any(type(value) in _JSON_TYPES[name] for name in types):
        return _coerce(value, schema)
    if "string" in types:
        return text
    raise ValueError(f"is not of the type {' or '.join(types)}")


def _parse_literal(text: str, is_number: bool) -> object:
    """Returns the value that `text` spells, or else `text` itself.

    Beyond JSON it accepts `True` and `None`, and with `is_number` also `007` and `.5`.
    """
    if (word := text.strip().lower()) in _CONSTANTS:
        return _CONSTANTS[word]
    for read in (parse_json, int, float) if is_number else (parse_json,):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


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
