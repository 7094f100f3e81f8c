"""Between a `Config` and its values by dotted name, as files and flags give them."""

import dataclasses
import difflib
import itertools
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from slicerl.config import parsing
from slicerl.config.schema import Config, Section
from slicerl.config.setting import OPTIMIZER, Setting, optimizer_fields
from slicerl.config.suggestions import advice
from slicerl.errors import InputError, raise_all, without_secrets

type Flat = dict[str, Any]
"""Values by dotted name."""

_MOST_OF_A_BLOCK = 30
_SECTIONS: dict[str, type[Section]] = {
    name: hint
    for name, hint in typing.get_type_hints(Config).items()
    if isinstance(hint, type) and issubclass(hint, Section)
}


def _settings(section: type[Section], prefix: str = "") -> Iterator[Setting]:
    defaults = section()
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if name in _SECTIONS:
            yield from _settings(_SECTIONS[name], f"{name}.")
            continue
        kind = hints[field.name]
        nullable = type(None) in typing.get_args(kind)
        if nullable:
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is dict:
            kind = dict
        yield Setting(name, kind, nullable, getattr(defaults, field.name), **field.metadata)


SETTINGS = {setting.name: setting for setting in _settings(Config)}


def advice_for_argument(section: type[Section], argument: str) -> str:
    prefixes = [f"{name}." for name, known in _SECTIONS.items() if issubclass(section, known)]
    return advice("".join(prefixes) + argument, SETTINGS)


def written(section: Section) -> dict[str, Any]:
    """The values that the user set in a file, a flag or a script, also those equal to the default.

    For example, `written(config.env)` is `{"type": "math", "eval": None}`.
    """
    defaults = _values(type(section)())
    return {
        name: value
        for name, value in _values(section).items()
        if name in vars(section)["_named"] or _differs(value, defaults[name])
    }


def _differs(value: object, default: object) -> bool:
    # An unchecked value may be an array, whose comparison is no bool.
    return type(value) is not type(default) or value != default


def _values(section: Section) -> dict[str, Any]:
    return {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}


def flatten(
    given: Section | Mapping[str, Any], prefix: str = "", *, only_written: bool = False
) -> Flat:
    """The values of a `Config`, or of a mapping in its shape."""
    if isinstance(given, Section):
        sections = {name: getattr(given, name) for name in _SECTIONS if isinstance(given, Config)}
        given = (written(given) if only_written else _values(given)) | sections
    flat: Flat = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if name in _SECTIONS and isinstance(value, Section | Mapping | None):
            flat |= flatten(value or {}, f"{name}.", only_written=only_written)
        else:
            flat[name] = value
    return flat


def from_yaml(path: str, data: bytes) -> Flat:
    """A text setting keeps what was written, also where it looks like a number."""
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
    """Reports every wrong name and value at once."""
    values, errors = sort_out(flat)
    raise_all(errors)
    nested = _nested(values)
    for name, section in _SECTIONS.items():
        nested[name] = section(**nested.get(name, {}))
    return Config(**nested)


def sort_out(flat: Flat) -> tuple[Flat, list[InputError]]:
    """The values that are right, in their types, and an error for each of the others."""
    values: Flat = {}
    errors = []
    for name, value in _with_optimizer_merged(flat).items():
        if name not in SETTINGS:
            errors += _unknown(name, value)
            continue
        if _is_eval_block(name, value):
            errors.append(_indented(name))
            continue
        try:
            values[name] = SETTINGS[name].checked(value)
        except InputError as error:
            errors.append(error)
    return values, errors


def _with_optimizer_merged(flat: Flat) -> Flat:
    """Lays names such as learner.optimizer.momentum over the mapping of learner.optimizer."""
    names = [name for name in flat if name.startswith(f"{OPTIMIZER}.")]
    if not names:
        return flat
    fields = optimizer_fields(flat.get(OPTIMIZER)) or {}
    for name in names:
        fields = _with_field(fields, name.split(".")[2:], flat[name])
    return {name: flat[name] for name in flat if name not in names} | {OPTIMIZER: fields}


def _with_field(fields: object, path: list[str], value: object) -> Any:
    if not path:
        return value
    mapping = dict(fields) if isinstance(fields, Mapping) else {}
    return mapping | {path[0]: _with_field(mapping.get(path[0]), path[1:], value)}


def as_plain(config: Config) -> dict[str, Any]:
    """For the record. Code is given by its name, and a URL without its secrets."""
    flat = flatten(config)
    for name, value in flat.items():
        is_code = SETTINGS[name].code or name == OPTIMIZER
        if is_code and not isinstance(value, dict | None):
            flat[name] = getattr(value, "__qualname__", type(value).__name__)
    return _nested(public(flat))


def public(value: Any) -> Any:
    """Settings, with each URL in them rid of its secrets."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def _nested(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = defaultdict(dict)
    for name, value in flat.items():
        section, _, key = name.rpartition(".")
        holder = nested[section] if section else nested
        holder[key] = value
    return dict(nested)


def _unknown(name: str, value: object) -> list[InputError]:
    last = name.rpartition(".")[2]
    if name in _SECTIONS:
        return [_no_value(name, value)]
    if not isinstance(value, Mapping) or not value:
        return [InputError(f"{name:.200} is not a setting.", advice(name, SETTINGS))]
    if last in _SECTIONS:
        return [_indented(name)]
    if close := difflib.get_close_matches(last, _SECTIONS, n=1, cutoff=0.8):
        return [InputError(f"{name} is not a group of settings.", f"Did you mean {close[0]}?")]
    errors = []
    for key, inner in itertools.islice(value.items(), _MOST_OF_A_BLOCK):
        errors += _unknown(f"{name}.{key}", inner)
    return errors[:_MOST_OF_A_BLOCK]


def _no_value(section: str, value: object) -> InputError:
    if section == "env" and hasattr(value, "play"):
        return InputError(
            f"env is a {type(value).__name__}, but a config holds only the settings of a task.",
            "Give the environment beside the config, as in slicerl.train(config, env), "
            "or define `env` in the script.",
        )
    example = next(known for known in SETTINGS if known.startswith(f"{section}."))
    cause = f"{section} is a group of settings, not a value."
    return InputError(cause, f"Name one of them, such as {example}.")


def _indented(name: str) -> InputError:
    outer, _, section = name.rpartition(".")
    return InputError(
        f"The block `{section}:` stands inside `{outer}:`.",
        f"It belongs at the top level: start `{section}:` in the first column.",
    )


def _is_eval_block(name: str, value: object) -> bool:
    """Indented under env, it would pass for evaluation sets called "every" and "samples"."""
    if name != "env.eval" or not isinstance(value, Mapping) or not value:
        return False
    _, errors = sort_out({f"eval.{key}": inner for key, inner in value.items()})
    return not errors
