"""Parses a reply into thinking, text and tool calls.

The model can write anything, so parsing takes time linear in the reply's length, and a malformed
call becomes a `BrokenCall` rather than an exception.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slicerl.chat.arguments import Schema, ValueType, gemma_object_as_json, parse_json, parse_python
from slicerl.chat.messages import CLOSING, OPENING, THINKING_TAGS, is_mention, split_thinking
from slicerl.errors import InputError
from slicerl.types import CalledFunction, MessageCall, well_formed

_DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"
_DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
_STARTS = {
    "xml": r"<function=(?P<xml>[^<>\n]{1,200})>",
    "named": r"\[TOOL_CALLS\]\s*+(?P<named>[\w.-]++)\s*+(?:\[CALL_ID\]\w++)?\[ARGS\]\s*+",
    "json": r"""(?=\{\s*+(?:["']|name\b))""",
    "invoke": r"<invoke name=(?P<invoke>[^<>\n]{1,200})>",
    "gemma": r"<\|tool_call>\s*+call:(?P<gemma>[\w.:-]++)\s*+(?=\{)",
    "kimi": r"<\|tool_call_begin\|>\s*+(?:functions\.)?(?P<kimi>[\w.-]++):\d++\s*+"
    r"<\|tool_call_argument_begin\|>",
    "deepseek": rf"{_DEEPSEEK_CALL}\s*+(?P<deepseek>[\w.-]++)\s*+{_DEEPSEEK_SEPARATOR}",
    "fenced": rf"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}(?P<fenced>[\w.-]++)\s*+```json",
}
"""The start of a call in each syntax that shows by itself, with the tool's name as its group.

`xml` is Qwen3.5's, `named` Mistral's, `invoke` MiniMax's, and `fenced` DeepSeek's before V3.1.
"""
CALL_OPENINGS = {
    "xml": "<function=",
    "invoke": "<invoke name=",
    "gemma": "<|tool_call>",
    "kimi": "<|tool_call_begin|>",
    "deepseek": _DEEPSEEK_CALL,
    "fenced": _DEEPSEEK_CALL,
}
"""The text with which each call of a syntax begins. With no call after it, it is a broken one."""
SYNTAXES = (*_STARTS, "python", "pairs")
"""All kinds of call. OLMo 3's `f(x=1)` and GLM's pairs of tags count only after their marker."""
_COMMON_KINDS = frozenset({"xml", "named", "json"})
_COMMON_MARKERS = ("<tool_call>", "[TOOL_CALLS]")
# These tokens are looser than JSON's, so that the parser can skip a whole broken call.
_TOKEN = re.compile(
    r"""\s*+(?:(?P<open>\{)|(?P<close>\})|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[-+.\w:,\[\]]++)""",
    re.DOTALL,
)
_NAME = re.compile(r"""\bname["']?\s*+:\s*+["']?([\w.-]*)""")
_ARGUMENTS_KEY = re.compile(r"""\b(?:arguments|parameters)["']?\s*+:""")
_COMMA = re.compile(r"\s*+,\s*+")
_OBJECT_START = re.compile(r"\s*+(?=\{)")

_PYTHON_CALL = re.compile(r"[\s,\[]*+([\w.-]++)\(")
_KEYWORD = re.compile(r"\s*+([\w.-]++)\s*+=")
_PYTHON_TOKEN = re.compile(
    r"""(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<comma>,)|[^"'()\[\]{},<]++"""
    r"""|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""",
    re.DOTALL,
)
_PYTHON_CALL_END = re.compile(r"\s*+\)")
_PAIRS_CALL = re.compile(r"\s*+([\w.-]++)\s*+(?=<arg_key>|</tool_call>)")
_PAIR_KEY = re.compile(r"\s*+<arg_key>([^<>\n]{1,200})</arg_key>\s*+<arg_value>")
_PAIR_END = re.compile(r"(?P<closed></arg_value>(?=\s*+(?:<arg_key>|</tool_call>)))|\Z")
_PAIRS_CALL_END = re.compile(r"\s*+</tool_call>")

_LEADING_OPENING = re.compile(rf"\s*+({OPENING.pattern})")
_TAG_START = re.compile(r"[<\[{]")
_LONGEST_TAG = 32
# Llama 3 may write this before a call, though its template does not.
_PYTHON_TAG = "<|python_tag|>"


class _XmlForm:
    """The patterns of a syntax that has a tag for the function, and one for each parameter.

    `naming` is the text between a tag's word and the name that it gives. `padding` is the text that
    the template writes on both sides of a value.
    """

    def __init__(self, function: str, naming: str, wrapper: str, padding: str) -> None:
        name = r"[^<>\n]{1,200}"
        self.padding = padding
        self.parameter = re.compile(rf"\s*+<parameter{naming}({name})>")
        self.function_end = re.compile(rf"\s*+</{function}>")
        # A tag inside a value is text. Only these can end one: the first rightly, and the others
        # too soon.
        self.value_end = re.compile(
            rf"(?P<closed></parameter>"
            rf"(?=\s*+(?:<parameter{naming}{name}>|</{function}>|</?{wrapper}>|\Z)))"
            rf"|</{function}>(?=\s*+(?:</?{wrapper}>|<{function}{naming}|\Z))"
            rf"|<parameter{naming}(?P<key>{name})>"
        )


_XML_FORMS = {
    "xml": _XmlForm("function", "=", "tool_call", "\n"),
    "invoke": _XmlForm("invoke", " name=", "minimax:tool_call", ""),
}


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call of a tool."""

    name: str
    arguments: Any
    """A dict. It can be text that is not JSON only if the request forced the call."""

    def in_message(self, call_id: str) -> MessageCall:
        """Returns the call as an entry of a message's `tool_calls`."""
        function: CalledFunction = {"name": self.name, "arguments": self.arguments}
        return {"id": call_id, "type": "function", "function": function}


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

    `kinds` are among `SYNTAXES`. `marker` is the text that announces a call, such as <tool_call>.
    """

    kinds: frozenset[str]
    marker: str = ""
    takes_bare_json: bool = False
    """Whether a JSON object counts without the marker. With no marker, it always does."""
    unknown_form: str = ""
    """A call as the template writes it, if that is in none of the known syntaxes."""

    def require_known(self) -> None:
        """Raises InputError if the model's calls cannot be read, and would pass for answers."""
        if self.unknown_form:
            raise InputError(
                f"The chat template writes tool calls in an unknown form: {self.unknown_form!r}.",
                "Read them in your own `play`, from `policy.reply(messages, tools)`, or set "
                "model.chat_template to a file with another template.",
            )

    @property
    def is_strict(self) -> bool:
        """Whether only the forms of one family count."""
        return not self.kinds.issuperset(_COMMON_KINDS)

    @property
    def needs_marker(self) -> bool:
        return self.is_strict and bool(self.marker) and not self.takes_bare_json

    def with_bare_json(self) -> "CallSyntax":
        """Returns this syntax, extended to JSON objects that no marker announces."""
        return replace(self, kinds=self.kinds | {"json"}, takes_bare_json=True)

    def earliest_call(self, text: str) -> int:
        """Returns the first position in `text` at which a call could begin."""
        for start in self.start.finditer(text):
            if not start["closing"] and (start.lastgroup or not self.needs_marker):
                return start.start()
        return len(text)

    @functools.cached_property
    def start(self) -> re.Pattern[str]:
        """The pattern that finds the next call, marker or end of thinking."""
        markers = [self.marker] if self.is_strict else [self.marker, *_COMMON_MARKERS]
        markers += [opening for kind, opening in CALL_OPENINGS.items() if kind in self.kinds]
        marker = "|".join(re.escape(marker) for marker in markers if marker) or "(?!)"
        starts = [f"(?P<closing>{CLOSING.pattern})"]
        starts += [pattern for kind, pattern in _STARTS.items() if kind in self.kinds]
        return re.compile("|".join([*starts, f"(?P<marker>{marker})"]))


ANY_SYNTAX = CallSyntax(_COMMON_KINDS)


def read_reply(text: str, tools: Sequence[Schema] | None, syntax: CallSyntax) -> ParsedReply:
    """Splits a finished reply. Calls are looked for only if `tools` are on offer."""
    thinking, content = split_thinking(text)
    if not tools:
        return ParsedReply(content, thinking)
    found = _CallParser(text, tools, syntax).read()
    calls = tuple(call for call in found.calls if isinstance(call, ToolCall))
    if calls:
        content = text[len(text) - len(content) : found.start]
        content = content.rstrip().removesuffix(_PYTHON_TAG).rstrip()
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
        self._position = _after_leading_thinking(text)
        self._has_value_end = True
        functions = (schema.get("function", schema) for schema in schemas)
        self._parameters = {function["name"]: function.get("parameters") for function in functions}

    def read(self) -> _FoundCalls:
        found = _FoundCalls([])
        no_call = BrokenCall("", "no complete call follows its opening tag")
        may_be_thinking = self._position == 0
        after_marker = False
        next_in_list = -1
        while start := self._syntax.start.search(self._text, self._position):
            self._position = start.end()
            if not (found.calls or after_marker):
                found.start = start.start()
            is_expected = after_marker or start.start() == next_in_list
            if start["closing"]:
                if may_be_thinking and not is_mention(start):
                    # The opening tag is missing, and everything up to here was thinking.
                    found.calls.clear()
                    may_be_thinking = after_marker = False
            elif start["marker"]:
                if after_marker:
                    found.calls.append(no_call)
                calls = self._calls_after_marker()
                found.calls += calls
                after_marker = not calls
            elif call := self._call(start, is_expected):
                found.calls.append(call)
                after_marker = False
                if is_expected and (comma := _COMMA.match(self._text, self._position)):
                    next_in_list = comma.end()
        if after_marker:
            found.calls.append(no_call)
        return found

    def _calls_after_marker(self) -> list[ToolCall | BrokenCall]:
        """Parses the calls that follow a marker, in the forms that have no start of their own."""
        calls: list[ToolCall | BrokenCall] = []
        try:
            while "python" in self._syntax.kinds and (start := self._take(_PYTHON_CALL)):
                calls.append(self._python_call(start[1]))
            if "pairs" in self._syntax.kinds and (start := self._take(_PAIRS_CALL)):
                calls.append(self._pairs_call(start[1]))
        except ValueError as error:
            calls.append(BrokenCall(start[1] if start else "", str(error)))
        return calls

    def _call(self, start: re.Match[str], after_marker: bool) -> ToolCall | BrokenCall | None:
        """Parses the call that begins at `start`. Returns None if the text is not a call."""
        if kind := start.lastgroup:
            name = _unquoted(start[kind])
            try:
                return self._named_call(kind, name)
            except ValueError as error:
                return BrokenCall(name, str(error))
        source = self._take_object()
        if self._syntax.needs_marker and not after_marker:
            return None
        return self._json_call(source, after_marker)

    def _named_call(self, kind: str, name: str) -> ToolCall:
        """Parses the arguments that follow a tool's name."""
        if not name:
            raise ValueError("it names no function")
        if kind in _XML_FORMS:
            return self._xml_call(name, _XML_FORMS[kind])
        if kind == "gemma":
            source, self._position = gemma_object_as_json(self._text, self._position)
        else:
            source = self._take_object()
        return self._typed_call(name, parse_json(source))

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
        if not isinstance(name, str) or not name:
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

    def _xml_call(self, name: str, form: _XmlForm) -> ToolCall:
        if self._take(_OBJECT_START):
            return self._typed_call(name, parse_json(self._take_object()))
        arguments = {}
        while parameter := self._take(form.parameter):
            key = _unquoted(parameter[1])
            text = self._take_xml_value(name, key, form)
            text = text.removeprefix(form.padding).removesuffix(form.padding)
            arguments[key] = self._argument(name, key, text)
        if not self._take(form.function_end):
            raise ValueError("the function is not closed")
        return ToolCall(name, arguments)

    def _take_xml_value(self, name: str, key: str, form: _XmlForm) -> str:
        """Consumes a parameter's text and its closing tag."""
        begin = self._position
        declared = self._type_of(name)
        for end in form.value_end.finditer(self._text, begin) if self._has_value_end else ():
            other = _unquoted(end["key"] or "")
            if end["key"] and (other == key or not declared.declares(other)):
                continue
            self._position = end.end()
            if end["closed"]:
                return self._text[begin : end.start()]
            break
        else:
            self._has_value_end = False  # To search again for each call would take quadratic time.
        raise ValueError(f"the parameter {key} is not closed")

    def _pairs_call(self, name: str) -> ToolCall:
        arguments = {}
        while pair := self._take(_PAIR_KEY):
            end = _PAIR_END.search(self._text, self._position)
            assert end is not None
            self._position = end.end()
            arguments[pair[1]] = self._argument(name, pair[1], self._text[pair.end() : end.start()])
        if not self._take(_PAIRS_CALL_END):
            raise ValueError("the call is not closed")
        return ToolCall(name, arguments)

    def _python_call(self, name: str) -> ToolCall:
        arguments = {}
        while keyword := self._take(_KEYWORD):
            try:
                arguments[keyword[1]] = parse_python(self._take_python_value())
            except ValueError as error:
                raise ValueError(f"the parameter {keyword[1]} {error}") from None
            self._take(_COMMA)
        if not self._take(_PYTHON_CALL_END):
            raise ValueError("its arguments are not a closed list of name=value")
        return self._typed_call(name, arguments)

    def _take_python_value(self) -> str:
        """Consumes the text up to the comma or the parenthesis that ends an argument."""
        begin = self._position
        depth = 0
        while token := _PYTHON_TOKEN.match(self._text, self._position):
            if depth == 0 and (token["close"] or token["comma"]):
                break
            depth += bool(token["open"]) - bool(token["close"])
            self._position = token.end()
        return self._text[begin : self._position]

    def _typed_call(self, name: str, arguments: object) -> ToolCall:
        if isinstance(arguments, str):  # OpenAI's API holds them as JSON in a string.
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not an object')
        return ToolCall(name, self._type_of(name).coerce(arguments))

    def _argument(self, name: str, key: str, text: str) -> object:
        """Returns the value that the bare text of an argument spells."""
        try:
            return self._type_of(name).field(key).parse(well_formed(text))
        except ValueError as error:
            raise ValueError(f"the parameter {key} {error}") from None

    def _type_of(self, name: str) -> ValueType:
        parameters = self._parameters.get(name)
        return ValueType([parameters], parameters)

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


def _unquoted(name: str) -> str:
    return name.strip("\"' ")


def _after_leading_thinking(text: str) -> int:
    """Returns where the blocks of thinking that start a text end. Later opening tags are text."""
    position = 0
    while opening := _LEADING_OPENING.match(text, position):
        closing = THINKING_TAGS[opening[1]]
        end = text.find(closing, opening.end())
        position = len(text) if end < 0 else end + len(closing)
    return position
