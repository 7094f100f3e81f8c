"""Converts between a `Config` and its values by dotted name, as files and flags give them.

draccus decodes the values and builds the dataclasses. By itself it converts too much (anything to
text, true to 1, null to any type), so a value's form is checked first. No decoder is registered
with it, since its registry also decodes Levanter's configs. It is imported on first use, which
spares `--help` and grader processes its 12 ms.
"""

import dataclasses
import difflib
import itertools
import json
import math
import operator
import os
import re
import reprlib
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

from slicerl.config import parsing
from slicerl.config.schema import SECTIONS, Config, Section
from slicerl.config.suggestions import suggest
from slicerl.errors import InputError, raise_all
from slicerl.redaction import redacted

type Flat = dict[str, Any]
"""Values by dotted name, such as {"learner.kl_coef": 0.04}."""

OPTIMIZER = "learner.optimizer"

_TYPE_NAMES: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping of names to values",
    list[int]: "a list of step numbers",
    list[str]: 'a list of texts that are not empty, such as ["a", "b"]',
}
# An evaluation set's name becomes part of a metric's name, between slashes.
_SET_NAME = re.compile(r"\w[\w.+-]*")
_MAX_SHOWN_CHARACTERS = 4096
_SHORT_REPR = reprlib.Repr(maxlevel=2, maxstring=_MAX_SHOWN_CHARACTERS, maxother=200)
_MAX_ERRORS_PER_BLOCK = 30


@dataclass(frozen=True)
class Setting:
    """One setting of the schema, with the rules that its value must meet."""

    name: str
    kind: Any
    """Its type, without `| None`."""
    nullable: bool
    default: object
    help: str
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    """What it takes in place of a number."""
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    python_only: bool = False
    """It is a Python object, which only a script can give."""
    sources: bool = False
    """It names rows of data, by a path or a list of paths."""
    by_name: bool = False
    """It also takes a mapping of names to such sources."""

    @property
    def is_text(self) -> bool:
        return self.kind in (str, list[str])

    @property
    def is_plain(self) -> bool:
        """Whether draccus can decode its field: it is neither an object nor a union of types.

        draccus caches a union's decoder whatever the order of its members, so decoding our
        `str | list[str]` would turn Levanter's `list[str] | str` into text.
        """
        return not (self.python_only or self.sources or self.words or self.name == OPTIMIZER)

    def decode(self, value: object) -> object:
        """Returns `value` in this setting's type, or raises an InputError that says what to do."""
        if self.name == OPTIMIZER:
            return self._decode_optimizer(value)
        if value is None and self.nullable:
            return None
        if isinstance(value, str) and value in self.words:
            return value
        if self.python_only:
            if isinstance(value, str | int | float | list | dict):
                raise self._error(value, "Give it as a Python object, in an experiment script.")
            return value
        if self.by_name and isinstance(value, dict):
            return self._decode_named_sources(value)
        if self.sources:
            return self._decode_sources(value)
        decoded = self._decode_plain(value)
        if self.choices and decoded not in self.choices:
            raise self._error(value, f"Use one of {', '.join(self.choices)}.")
        if isinstance(decoded, int | float):
            self._check_range(decoded)
        return decoded

    def _decode_plain(self, value: object) -> object:
        given = value
        if isinstance(given, os.PathLike) and self.kind is str:
            given = os.fspath(given)
        elif isinstance(given, str) and self.kind in (bool, dict, list[int]):
            given = parsing.parse(self.name, given)
        decoded = _decode(self.kind, given)
        if decoded is None:
            others = "".join(f", or {word}" for word in self.words + ("null",) * self.nullable)
            quotes = " In YAML, put text in quotes." if self.is_text else ""
            raise self._error(value, f"Make it {_TYPE_NAMES[self.kind]}{others}.{quotes}")
        return decoded

    def _check_range(self, number: float) -> None:
        for bound, holds, words in (
            (self.ge, operator.ge, "at least"),
            (self.gt, operator.gt, "above"),
            (self.le, operator.le, "at most"),
            (self.lt, operator.lt, "below"),
        ):
            if bound is not None and not holds(number, bound):
                raise self._error(number, f"Make it {words} {bound}.")

    def _decode_optimizer(self, value: object) -> object:
        """Returns an object as it is, and a mapping as JSON data. The learner checks its fields."""
        if not isinstance(value, str | int | float | list | Mapping):
            return value
        fields = optimizer_fields(value)
        if fields is None or not isinstance(fields.get("type"), str):
            raise self._error(value, "Name the optimiser's type, as in {type: muon}.")
        try:
            return json.loads(json.dumps(fields))
        except (TypeError, ValueError):
            remedy = "Keep to numbers, texts, lists and mappings, or give Levanter's own object."
            raise self._error(value, remedy) from None

    def _decode_named_sources(self, given: dict[object, object]) -> dict[object, object]:
        if not given or any(source is None for source in given.values()):
            raise self._error(given, "Give each name a path, as in {easy: a.jsonl}.")
        if not all(isinstance(name, str) and _SET_NAME.fullmatch(name) for name in given):
            raise self._error(given, "Make each name of letters, digits and _ . + -")
        return {name: self._decode_sources(source) for name, source in given.items()}

    def _decode_sources(self, given: object) -> str | list[str]:
        if isinstance(given, str | os.PathLike):
            return os.fspath(given)
        paths = given if isinstance(given, list | tuple) else ()
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            return list(map(os.fspath, paths))
        # The value is not shown, since it may be a whole data set.
        argument = self.name.removeprefix("env.")
        raise InputError(
            f"{self.name} is a {type(given).__name__}, not a path or a list of paths.",
            f"For rows in memory, make env = slicerl.Dataset({argument}=rows), "
            "and call slicerl.train(config, env).",
        )

    def _error(self, value: object, remedy: str) -> InputError:
        shown = _SHORT_REPR.repr(value)[:_MAX_SHOWN_CHARACTERS]
        return InputError(f"{self.name} is {shown}.", remedy)


def _decode(kind: Any, value: object) -> Any:
    """Returns `value` decoded as `kind`, or None if that would change what it means."""
    import draccus

    if kind in (list[int], list[str]):
        (item_kind,) = typing.get_args(kind)
        given = value if isinstance(value, list | tuple | range) else [value]
        items = [_decode(item_kind, item) for item in given]
        if None in items or "" in items:
            return None
        return None if item_kind is int and min(items, default=0) < 0 else items
    if kind in (int, float):
        if isinstance(value, bool) or not isinstance(value, str | SupportsFloat):
            return None
        try:
            number = draccus.decode(float, value)  # Also for an int, which may be written 1e3.
        except draccus.ParsingError:
            return None
        is_valid = math.isfinite(number) and (kind is float or number.is_integer())
        return kind(number) if is_valid else None
    if not isinstance(value, kind):
        return None
    if isinstance(value, str):
        return str.__str__(value)  # draccus would call str(), which gives an enum member's name.
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return None
    return draccus.decode(kind, value)


def _list_settings(section: type[Section], prefix: str = "") -> Iterator[Setting]:
    defaults = section()
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if name in SECTIONS:
            yield from _list_settings(SECTIONS[name], f"{name}.")
            continue
        kind: Any = field.type
        nullable = type(None) in typing.get_args(kind)
        if nullable:
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is dict:
            kind = dict
        yield Setting(name, kind, nullable, getattr(defaults, field.name), **field.metadata)


SETTINGS = {setting.name: setting for setting in _list_settings(Config)}


def from_yaml(path: str, data: bytes) -> Flat:
    """Returns the unchecked values of a YAML file. Text settings stay text, even `007` or `no`."""
    typed = parsing.parse(path, data)
    if typed is None:
        return {}
    verbatim = parsing.parse(path, data, as_text=True)
    if not (isinstance(typed, dict) and isinstance(verbatim, dict)):
        raise InputError(f"{path} does not hold settings.", "Write one `name: value` on each line.")
    flat = flatten(typed)
    for name, text in flatten(verbatim).items():
        if name in SETTINGS and SETTINGS[name].is_text:
            flat[name] = text
    return flat


def build(flat: Flat) -> Config:
    """Returns the `Config` with these values, or raises one error that lists all mistakes."""
    import draccus

    values, errors = validate(flat)
    raise_all(errors)
    plain = {name: value for name, value in values.items() if SETTINGS[name].is_plain}
    config = draccus.decode(Config, _nest(plain))
    others = {name: value for name, value in values.items() if name not in plain}
    for name, changes in _nest(others).items():
        config = _with_written(config, {name: _with_written(getattr(config, name), changes)})
    return config


def validate(flat: Flat) -> tuple[Flat, list[InputError]]:
    """Returns the valid values in their types, and an error for each wrong name or value."""
    values: Flat = {}
    errors = []
    for name, value in _merge_optimizer_fields(flat).items():
        if name not in SETTINGS:
            errors += _unknown_name_errors(name, value)
        elif _is_indented_eval_block(name, value):
            errors.append(_indentation_error(name))
        else:
            try:
                values[name] = SETTINGS[name].decode(value)
            except InputError as error:
                errors.append(error)
    return values, errors


def flatten(
    given: Section | Mapping[str, Any], prefix: str = "", *, only_written: bool = False
) -> Flat:
    """Returns the values of a `Config`, or of a mapping in its shape, by dotted name."""
    if isinstance(given, Section):
        sections = {name: getattr(given, name) for name in SECTIONS if isinstance(given, Config)}
        given = (written(given) if only_written else _field_values(given)) | sections
    flat: Flat = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if name in SECTIONS and isinstance(value, Section | Mapping | None):
            flat |= flatten(value or {}, f"{name}.", only_written=only_written)
        else:
            flat[name] = value
    return flat


def written(section: Section) -> dict[str, Any]:
    """Returns the values that the user set in a file, a flag or a script, even to their default.

    For example, `written(config.env)` is `{"type": "math", "eval": None}`.
    """
    defaults = _field_values(type(section)())
    return {
        name: value
        for name, value in _field_values(section).items()
        if name in vars(section)["_named"] or _differs(value, defaults[name])
    }


def as_record(config: Config) -> dict[str, Any]:
    """Returns the settings as JSON data to store: objects by name, and no secrets."""
    flat = flatten(config)
    for name, value in flat.items():
        may_be_object = SETTINGS[name].python_only or name == OPTIMIZER
        if may_be_object and not isinstance(value, dict | None):
            flat[name] = getattr(value, "__qualname__", type(value).__name__)
    return _nest(redacted(flat))


def optimizer_fields(value: object) -> dict[str, Any] | None:
    """Returns the fields of an optimiser given as a mapping, as YAML or by name, or else None."""
    if isinstance(value, str):
        value = parsing.parse(OPTIMIZER, value)
    if isinstance(value, str):
        return {"type": value}
    return dict(value) if isinstance(value, Mapping) else None


def _merge_optimizer_fields(flat: Flat) -> Flat:
    """Merges names such as learner.optimizer.momentum into the mapping of learner.optimizer."""
    names = [name for name in flat if name.startswith(f"{OPTIMIZER}.")]
    if not names:
        return flat
    fields = optimizer_fields(flat.get(OPTIMIZER)) or {}
    for name in names:
        fields = _with_field(fields, name.split(".")[2:], flat[name])
    return {name: flat[name] for name in flat if name not in names} | {OPTIMIZER: fields}


def _with_field(fields: object, path: list[str], value: object) -> Any:
    """Returns a copy of the nested mapping `fields`, with `value` at `path`."""
    if not path:
        return value
    mapping = dict(fields) if isinstance(fields, Mapping) else {}
    return mapping | {path[0]: _with_field(mapping.get(path[0]), path[1:], value)}


def _nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = defaultdict(dict)
    for name, value in flat.items():
        section, _, key = name.rpartition(".")
        holder = nested[section] if section else nested
        holder[key] = value
    return dict(nested)


def _with_written[S: Section](section: S, changes: dict[str, Any]) -> S:
    """Returns a copy of `section` with these changes, which count as written by the user."""
    named = vars(section)["_named"].union(changes)
    return dataclasses.replace(section, **changes, _named=named)


def _field_values(section: Section) -> dict[str, Any]:
    return {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}


def _differs(value: object, default: object) -> bool:
    # Types are compared first, since an unchecked value may be an array, whose != gives no bool.
    return type(value) is not type(default) or value != default


def _unknown_name_errors(name: str, value: object) -> list[InputError]:
    """Returns the errors for a name that is not a setting: one for each leaf, if it is a block."""
    last = name.rpartition(".")[2]
    if name in SECTIONS:
        return [_section_value_error(name, value)]
    if not isinstance(value, Mapping) or not value:
        return [InputError(f"{name:.200} is not a setting.", suggest(name, SETTINGS))]
    if last in SECTIONS:
        return [_indentation_error(name)]
    if close := difflib.get_close_matches(last, SECTIONS, n=1, cutoff=0.8):
        return [InputError(f"{name} is not a group of settings.", f"Did you mean {close[0]}?")]
    errors = []
    for key, inner in itertools.islice(value.items(), _MAX_ERRORS_PER_BLOCK):
        errors += _unknown_name_errors(f"{name}.{key}", inner)
    return errors[:_MAX_ERRORS_PER_BLOCK]


def _section_value_error(section: str, value: object) -> InputError:
    if section == "env" and hasattr(value, "play"):
        return InputError(
            f"env is a {type(value).__name__}, but a config holds only the settings of a task.",
            "Give the environment beside the config, as in slicerl.train(config, env), "
            "or define `env` in the script.",
        )
    example = next(known for known in SETTINGS if known.startswith(f"{section}."))
    cause = f"{section} is a group of settings, not a value."
    return InputError(cause, f"Name one of them, such as {example}.")


def _indentation_error(name: str) -> InputError:
    outer, _, section = name.rpartition(".")
    return InputError(
        f"The block `{section}:` stands inside `{outer}:`.",
        f"It belongs at the top level: start `{section}:` in the first column.",
    )


def _is_indented_eval_block(name: str, value: object) -> bool:
    """Whether env.eval holds the `eval:` section, which would pass for sets named "every" etc."""
    if name != "env.eval" or not isinstance(value, Mapping) or not value:
        return False
    _, errors = validate({f"eval.{key}": inner for key, inner in value.items()})
    return not errors
