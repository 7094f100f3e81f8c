"""Reads the arguments of a tool call, and gives them the types that the tool's schema declares.

Every value that comes out is plain JSON of bounded depth, so it can be rendered, pickled and stored
whatever the model wrote.
"""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from slicerl.types import well_formed

type Schema = dict[str, Any]
"""A JSON schema, of a tool or of one of its parameters."""

MOST_LEVELS = 64
_TOO_DEEP = f"its JSON is nested too deeply, by more than {MOST_LEVELS} levels"
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Gemma 4's strings have no escapes, so a quote ends one only where a value or a key can end.
_GEMMA_TOKEN = re.compile(
    r"""\s*+(?:<\|"\|>(?P<string>.*?)(?:<\|"\|>(?=\s*+[,:}\]])|\Z)"""
    r"|(?P<open>[{\[])|(?P<close>[}\]])|[,:]|(?P<bare>[^{}\[\],:<]++)(?P<colon>:)?)",
    re.DOTALL,
)


def parse_json(source: str, *, allow_nan: bool = False) -> Any:
    """Parses JSON from the model or a client, and replaces lone surrogates. Raises ValueError."""
    try:
        # The value is serialized again, since an escape such as \ud83d hides a lone surrogate.
        spelled_out = json.dumps(json.loads(source), ensure_ascii=False, allow_nan=allow_nan)
        value = json.loads(well_formed(spelled_out))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"its JSON is not valid ({error})") from None
    if is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def is_too_deep(value: object) -> bool:
    """Returns whether lists and dicts are nested more than `MOST_LEVELS` deep in a value."""
    level: list[Any] = [[value]]
    for _ in range(MOST_LEVELS + 1):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def parse_python(source: str) -> Any:
    """Parses a value that is spelt as JSON or as a literal of Python. Raises ValueError."""
    with contextlib.suppress(ValueError):
        return parse_json(source)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as "\d".
            return parse_json(json.dumps(ast.literal_eval(source.strip())))
    except (ValueError, TypeError, SyntaxError, ArithmeticError, MemoryError, RecursionError):
        raise ValueError("is not a literal value") from None


def gemma_object_as_json(text: str, start: int) -> tuple[str, int]:
    """Respells the object at `start` as JSON, and returns that and where the object ends.

    Gemma 4 writes keys bare, and strings between two <|"|>. A malformed object gives bad JSON.
    """
    pieces = []
    position, depth = start, 0
    while token := _GEMMA_TOKEN.match(text, position):
        position = token.end()
        if token["string"] is not None:
            pieces.append(json.dumps(token["string"]))
        elif token["colon"]:
            pieces.append(json.dumps(token["bare"].strip().strip('"')) + ":")
        else:
            # Its earlier templates print Python's name for null.
            pieces.append("null" if token[0].strip() == "None" else token[0])
        depth += bool(token["open"]) - bool(token["close"])
        if depth <= 0:
            break
    return "".join(pieces), position


class ValueType:
    """What some schemas allow for one value, with their references and alternatives resolved.

    `root` is the schema that a `$ref` points into: a tool's `parameters`.
    """

    def __init__(self, schemas: Iterable[object], root: object) -> None:
        self._root = root
        self._options = list(_alternatives(schemas, root))
        self._members = [member for option in self._options for member in _members(option)]
        names = [name for option in self._options for name in _type_names(option)]
        self._names = [name for name in _TYPE_NAMES.values() if name in names]

    def declares(self, key: str) -> bool:
        """Returns whether an object of this type has a property of this name."""
        return any(key in _properties(option) for option in self._options)

    def fits(self, arguments: object) -> bool:
        """Returns whether a call's arguments are an object with the keys and types of this one."""
        if not isinstance(arguments, dict):
            return False
        required = [key for option in self._options for key in _as_list(option.get("required"))]
        is_open = any(option.get("additionalProperties") for option in self._options)
        return all(key in arguments for key in map(str, required)) and all(
            (is_open or self.declares(key)) and self.field(key)._accepts(value)
            for key, value in arguments.items()
        )

    def field(self, key: str) -> "ValueType":
        """Returns the type of one property of an object of this type."""
        schemas = [
            _properties(option).get(key, option.get("additionalProperties"))
            for option in self._options
        ]
        return ValueType(schemas, self._root)

    def coerce(self, value: Any) -> Any:
        """Converts a JSON value to this type, such as "1" to 1, as far as it can."""
        if not self._options:
            return value
        if isinstance(value, dict):
            return {key: self.field(key).coerce(item) for key, item in value.items()}
        if isinstance(value, list):
            items = ValueType([option.get("items") for option in self._options], self._root)
            return list(map(items.coerce, value))
        if value is not None and not self._accepts(value):
            with contextlib.suppress(ValueError):
                return self.parse(str(value))
        return value

    def parse(self, text: str) -> Any:
        """Returns the value of this type that bare text spells. Raises ValueError.

        With no declared type, the text is read as JSON if it is valid JSON.
        """
        if text in self._members:
            return text
        names = self._names
        value = _parse_literal(text, is_number="integer" in names or "number" in names)
        if not names:
            return value
        if isinstance(value, float) and value.is_integer() and "integer" in names:
            return int(value)
        if type(value) is int and "number" in names and "integer" not in names:
            return float(text) if math.isfinite(float(text)) else value
        if not isinstance(value, str) and self._allows(value):
            return self.coerce(value)
        if "string" in names:
            return text
        raise ValueError(f"is not of the type {' or '.join(names)}")

    def _accepts(self, value: object) -> bool:
        return not self._names or self._allows(value)

    def _allows(self, value: object) -> bool:
        name = _TYPE_NAMES[type(value)]
        return name in self._names or (name == "integer" and "number" in self._names)


def _alternatives(schemas: Iterable[object], root: object) -> Iterator[Schema]:
    """Yields the schemas, and all that they refer to or combine. A cycle is followed once."""
    waiting = list(schemas)
    seen: set[int] = set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:  # `true` is a schema too.
            continue
        seen.add(id(schema))
        yield schema
        waiting.append(_referred_to(schema.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _as_list(schema.get(keyword))


def _referred_to(reference: object, root: object) -> object:
    """Returns the part of `root` that a reference such as "#/$defs/Port" names, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found = root
    for step in reference.split("/")[1:]:
        parts = dict(found) if isinstance(found, dict) else {}
        parts |= {str(index): item for index, item in enumerate(_as_list(found))}
        found = parts.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _type_names(schema: Schema) -> list[object]:
    names = _as_list(schema.get("type")) or [schema.get("type")]
    if "type" not in schema:
        names = [_TYPE_NAMES.get(type(member)) for member in _members(schema)]
    return [*names, "null"] if schema.get("nullable") else names


def _members(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _properties(schema: Schema) -> dict[str, object]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else []


def _parse_literal(text: str, is_number: bool) -> object:
    """Returns the value that `text` spells, or else `text` itself.

    Beyond JSON it accepts `True` and `None`, and with `is_number` also `007` and `.5`.
    """
    if (word := text.strip().lower()) in _CONSTANTS:
        return _CONSTANTS[word]
    for read in (parse_json, int, float) if is_number else (parse_json,):
        with contextlib.suppress(ValueError):
            value = read(text)
            return text if isinstance(value, float) and not math.isfinite(value) else value
    return text
