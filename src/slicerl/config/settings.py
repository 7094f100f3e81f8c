"""Reads settings from mappings and flags, and checks each against its type and range in `config.py`."""

import dataclasses
import difflib
import math
import operator
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import draccus
import yaml

from slicerl.config import Config
from slicerl.errors import InputError, raise_all

type Flat = dict[str, Any]
"""Values by dotted name."""

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping",
    list[int]: "a list of step numbers",
    list[str]: 'a list of texts that are not empty, such as ["a", "b"]',
}


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    kind: Any
    nullable: bool
    default: Any
    metadata: Mapping[str, Any]

    def checked(self, value: Any) -> Any:
        """`value` in this setting's type. Text is taken verbatim, and parsed only for a setting that is not text."""
        if self.metadata.get("code"):
            if isinstance(value, str | int | float | list | dict):
                raise InputError(
                    f"{self.name} is {value!r}.",
                    "Give it as a Python object, in an experiment script.",
                )
            return value
        if value is None and self.nullable:
            return None
        typed = self._typed(value)
        if typed is None:
            quote = " In YAML, put text in quotes." if self.kind in (str, list[str]) else ""
            allowed = _KINDS[self.kind] + (", or null" if self.nullable else "")
            raise InputError(f"{self.name} is {value!r}.", f"Make it {allowed}.{quote}")
        if "choices" in self.metadata and typed not in self.metadata["choices"]:
            raise InputError(
                f"{self.name} is {value!r}.", f"Use one of {', '.join(self.metadata['choices'])}."
            )
        for limit, (holds, words) in _LIMITS.items():
            if limit in self.metadata and not holds(typed, self.metadata[limit]):
                raise InputError(
                    f"{self.name} is {typed}.", f"Make it {words} {self.metadata[limit]}."
                )
        return typed

    def _typed(self, value: Any) -> Any:
        if self.kind is str:
            if isinstance(value, str | os.PathLike):
                return os.fspath(value)
            return None
        if self.kind == list[str]:
            texts = list(value) if isinstance(value, list | tuple) else [value]
            return texts if all(isinstance(text, str) and text for text in texts) else None
        try:
            if self.kind in (int, float):
                number = math.nan if isinstance(value, bool) else float(value)
                is_right = math.isfinite(number) and (self.kind is float or number.is_integer())
                return self.kind(number) if is_right else None
            value = yaml.safe_load(value) if isinstance(value, str) else value
        except (ValueError, TypeError, OverflowError, yaml.YAMLError):
            return None
        if self.kind == list[int]:
            value = list(value) if isinstance(value, list | tuple | range) else [value]
            return value if all(type(item) is int and item >= 0 for item in value) else None
        return value if isinstance(value, self.kind) else None


def _settings(section: type, prefix: str = "") -> Iterator[Setting]:
    defaults, hints = section(), typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        hint = hints[field.name]
        if dataclasses.is_dataclass(hint):
            yield from _settings(typing.cast(type, hint), f"{prefix}{field.name}.")
            continue
        nullable = type(None) in typing.get_args(hint)
        kind = typing.get_args(hint)[0] if nullable else hint
        default = getattr(defaults, field.name)
        if typing.get_origin(kind) is dict:
            kind = dict
        yield Setting(prefix + field.name, kind, nullable, default, field.metadata)


SETTINGS = {setting.name: setting for setting in _settings(Config)}
_SECTIONS = {name.rpartition(".")[0] for name in SETTINGS} - {""}


def flatten(given: Any, prefix: str = "") -> Flat:
    """The values of a `Config`, or of a mapping in its shape."""
    if dataclasses.is_dataclass(given):
        given = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    flat: Flat = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if name in _SECTIONS and (
            value is None or isinstance(value, Mapping) or dataclasses.is_dataclass(value)
        ):
            flat |= flatten(value or {}, f"{name}.")
        else:
            flat[name] = value
    return flat


def from_flags(words: Sequence[str]) -> Flat:
    """Reads `--dotted.name value` and `--dotted.name=value`. The word null clears a setting."""
    flat: Flat = {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--"):
            raise InputError(
                f"{word!r} is not a flag.",
                "Write settings as --dotted.name value, with text in quotes.",
            )
        name, has_value, attached = word[2:].partition("=")
        value = attached if has_value else next(remaining, None)
        if name in SETTINGS and (
            value is None
            or (
                not has_value and value[2:].partition("=")[0] in SETTINGS and value.startswith("--")
            )
        ):
            raise InputError(f"--{name} has no value.", f"Write --{name} VALUE.")
        flat[name] = None if value == "null" else value
        if name in SETTINGS and SETTINGS[name].kind == list[str] and str(value).startswith("["):
            try:
                flat[name] = yaml.load(str(value), yaml.BaseLoader)
            except yaml.YAMLError:
                remedy = f'Put each text in quotes: --{name} \'["a", "b"]\'.'
                raise InputError(f"--{name} {value} is not a list.", remedy) from None
    return flat


def build(flat: Flat) -> Config:
    """Reports every wrong name and value at once."""
    values, errors = sort_out(flat)
    raise_all(errors)
    code = {name: values.pop(name) for name in list(values) if SETTINGS[name].metadata.get("code")}
    config = draccus.decode(Config, _nested(values))
    learner = dataclasses.replace(config.learner, **_nested(code).get("learner", {}))
    return dataclasses.replace(config, learner=learner)


def sort_out(flat: Flat) -> tuple[Flat, list[InputError]]:
    """The values that are right, in their types, and an error for each of the others."""
    values, errors = {}, []
    for name, value in flat.items():
        try:
            if name not in SETTINGS:
                raise _unknown(name)
            values[name] = SETTINGS[name].checked(value)
        except InputError as error:
            errors.append(error)
    return values, errors


def as_plain(config: Config) -> dict[str, Any]:
    """For the record. Code is given by its name."""
    flat = flatten(config)
    for name, value in flat.items():
        if SETTINGS[name].metadata.get("code") and value is not None:
            flat[name] = getattr(value, "__qualname__", type(value).__name__)
    return _nested(flat)


def _nested(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, key = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[key] = value
    return nested


def _unknown(name: str) -> InputError:
    if name in _SECTIONS:
        example = next(known for known in SETTINGS if known.startswith(f"{name}."))
        return InputError(
            f"{name} is a group of settings, not a value.", f"Name one of them, such as {example}."
        )

    def likeness(known: str) -> float:
        pairs = (name, known), (name.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    remedy = f"Did you mean {max(SETTINGS, key=likeness)}? `slicerl train --help` lists them all."
    return InputError(f"{name} is not a setting.", remedy)
