"""One setting: its type and range, and how a value that a user gave is held to them."""

import json
import math
import operator
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slicerl.config import parsing
from slicerl.errors import InputError

OPTIMIZER = "learner.optimizer"

_KINDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping",
    list[int]: "a list of step numbers",
    list[str]: 'a list of texts that are not empty, such as ["a", "b"]',
}
# Not [END] or [/INST], which are texts. A shell leaves [</answer>] of an unquoted ["</answer>"].
_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:["'].*|\]|<.*>\s*\]|[^,]*,.*\])\s*""", re.DOTALL)
_MAPPING = re.compile(r"\s*\{.*:.*\}\s*", re.DOTALL)
# It becomes part of a metric's name, between slashes.
_NAME = re.compile(r"\w[\w.+-]*")
_BRIEFLY = reprlib.Repr(maxlevel=2, maxstring=4096, maxother=200)
_LONGEST_SHOWN = 4096


@dataclass(frozen=True)
class Setting:
    name: str
    kind: object
    nullable: bool
    default: object
    help: str
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    code: bool = False
    rows: bool = False
    by_name: bool = False

    @property
    def is_text(self) -> bool:
        return self.kind in (str, list[str])

    def from_flag(self, text: str) -> object:
        """The word null clears a setting. Texts come alone, or as a list in brackets."""
        if text == "null":
            return None
        is_list = (self.rows or self.kind == list[str]) and _LIST_OF_TEXTS.fullmatch(text)
        is_mapping = self.by_name and _MAPPING.fullmatch(text)
        return parsing.parse(self.name, text, as_text=True) if is_list or is_mapping else text

    def checked(self, value: object) -> object:
        """`value` in this setting's type. Text is parsed only for a setting that is not text."""
        if self.code:
            if isinstance(value, str | int | float | list | dict):
                raise self._refusal(value, "Give it as a Python object, in an experiment script.")
            return value
        if self.name == OPTIMIZER:
            return self._optimizer(value)
        if value is None and self.nullable:
            return None
        if self.by_name and isinstance(value, dict):
            return self._named_sources(value)
        if self.rows:
            return self._sources(value)
        typed = self._typed(value)
        if typed is None:
            or_null = ", or null" if self.nullable else ""
            quotes = " In YAML, put text in quotes." if self.is_text else ""
            raise self._refusal(value, f"Make it {_KINDS[self.kind]}{or_null}.{quotes}")
        if self.choices and typed not in self.choices:
            raise self._refusal(value, f"Use one of {', '.join(self.choices)}.")
        if isinstance(typed, int | float):
            self._check_range(typed)
        return typed

    def _optimizer(self, value: object) -> object:
        if not isinstance(value, str | int | float | list | Mapping):
            return value
        fields = optimizer_fields(value)
        if fields is None or not isinstance(fields.get("type"), str):
            raise self._refusal(value, "Name the optimiser's type, as in {type: muon}.")
        try:
            return json.loads(json.dumps(fields))
        except (TypeError, ValueError):
            raise self._refusal(
                value, "Keep to numbers, texts, lists and mappings, or give Levanter's own object."
            ) from None

    def _named_sources(self, given: dict[object, object]) -> dict[object, object]:
        if not given or any(source is None for source in given.values()):
            raise self._refusal(given, "Give each name a path, as in {easy: a.jsonl}.")
        if not all(isinstance(name, str) and _NAME.fullmatch(name) for name in given):
            raise self._refusal(given, "Make each name of letters, digits and _ . + -")
        return {name: self._sources(source) for name, source in given.items()}

    def _sources(self, given: object) -> str | list[str]:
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

    def _typed(self, value: object) -> object:
        """None if `value` is not of this kind."""
        if self.kind is str:
            return os.fspath(value) if isinstance(value, str | os.PathLike) else None
        if self.kind == list[str]:
            texts = list(value) if isinstance(value, list | tuple) else [value]
            return texts if all(isinstance(text, str) and text for text in texts) else None
        if self.kind is float:
            return _number(value)
        if self.kind is int:
            return _whole_number(value)
        if isinstance(value, str):
            value = parsing.parse(self.name, value)
        if self.kind == list[int]:
            items = value if isinstance(value, list | tuple | range) else [value]
            steps = [_whole_number(item) for item in items]
            return steps if all(step is not None and step >= 0 for step in steps) else None
        if self.kind is bool:
            return value if isinstance(value, bool) else None
        return value if isinstance(value, dict) else None

    def _check_range(self, number: float) -> None:
        for bound, holds, words in (
            (self.least, operator.ge, "at least"),
            (self.above, operator.gt, "above"),
            (self.most, operator.le, "at most"),
            (self.below, operator.lt, "below"),
        ):
            if bound is not None and not holds(number, bound):
                raise self._refusal(number, f"Make it {words} {bound}.")

    def _refusal(self, value: object, remedy: str) -> InputError:
        return InputError(f"{self.name} is {_BRIEFLY.repr(value)[:_LONGEST_SHOWN]}.", remedy)


def optimizer_fields(value: object) -> dict[str, Any] | None:
    """Returns the fields of an optimiser given as a mapping or as text, or else None."""
    if isinstance(value, str):
        value = parsing.parse(OPTIMIZER, value)
    if isinstance(value, str):
        return {"type": value}
    return dict(value) if isinstance(value, Mapping) else None


def _whole_number(value: object) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None


def _number(value: object) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (ValueError, TypeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
