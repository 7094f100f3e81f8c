"""Offers every setting as a flag. Click passes each value on as text, for the setting to decode."""

import contextlib
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import click

from slicerl.config import parsing
from slicerl.config.settings import OPTIMIZER, SETTINGS, Flat, Setting, optimizer_fields
from slicerl.config.suggestions import suggest
from slicerl.errors import InputError

if TYPE_CHECKING:
    from slicerl.driver.experiment import Experiment

# A setting in the style of Hydra, `name=value`. A path may hold an equals sign, but after a slash.
_WITHOUT_DASHES = re.compile(r"[-+]*(?P<name>[\w.]+)(?:=(?P<value>.*))?", re.DOTALL)
# [END] and [/INST] are single texts. [</answer>] is a list: a shell strips the quotes from one.
_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:["'].*|\]|<.*>\s*\]|[^,]*,.*\])\s*""", re.DOTALL)
_MAPPING = re.compile(r"\s*\{.*:.*\}\s*", re.DOTALL)


@dataclass
class Flags:
    """The words that follow a command.

    Mistakes in them are raised by its methods, not during parsing, so that `check` can list them.
    """

    texts: dict[str, str] = field(default_factory=dict)
    """The text of each setting's flag, by the setting's name."""
    rest: list[str] = field(default_factory=list)
    """The other words: the experiment's path, the optimiser's fields, and unknown flags."""

    def experiment(self) -> "Experiment":
        """Loads the experiment that the words name, with the flags on top."""
        from slicerl.driver.experiment import load

        overrides = self.overrides()
        path = next(iter(self.paths(at_most=1)), None)
        with contextlib.redirect_stdout(sys.stderr):  # A script's prints stay out of the JSON.
            return load(path, overrides)

    def overrides(self) -> Flat:
        """Returns the flags' values. Unknown names are kept, to be reported with other errors."""
        values: Flat = {}
        for name, text in self.texts.items():
            if _flag_name(text) in SETTINGS:
                raise _no_value(name)
            values[name] = _flag_value(SETTINGS[name], text)
        # A mapping is split into its fields, so that they merge over those of the experiment.
        if fields := optimizer_fields(values.get(OPTIMIZER)):
            del values[OPTIMIZER]
            values |= {f"{OPTIMIZER}.{name}": value for name, value in fields.items()}
        for word, following in pairwise([*self.rest, "--"]):
            if (other := _flag_name(word)) is not None:
                is_field = other.startswith(f"{OPTIMIZER}.")
                values[other] = _optimizer_field_value(other, word, following) if is_field else None
        return values

    def paths(self, at_most: int) -> list[str]:
        """Returns the words that are neither a flag nor a flag's value."""
        paths = []
        for before, word in pairwise(["", *self.rest]):
            is_value = before.startswith("--") and "=" not in before
            if not is_value and not word.startswith("--"):
                _refuse_setting_without_dashes(word)
                paths.append(word)
        if len(paths) > at_most:
            raise InputError(
                f"{paths[at_most]!r} is not a flag.",
                "Write settings as --dotted.name value, with text in quotes.",
            )
        return paths


class SettingsCommand(click.Command):
    """A command that takes any setting as a flag. Its function gets them as `flags`."""

    allow_extra_args = True
    ignore_unknown_options = True

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *_OPTIONS.values()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = Flags(rest=super().parse_args(ctx, args))
        for name, option in _OPTIONS.items():
            text = ctx.params.pop(str(option.name))
            if text is not None:
                flags.texts[name] = text
        ctx.params["flags"] = flags
        return []


def _flag_name(word: str) -> str | None:
    return word[2:].partition("=")[0] if word.startswith("--") else None


def _flag_value(setting: Setting, text: str) -> object:
    """Returns None for `null`, a list or mapping of texts if it is one, and else the text."""
    if text == "null":
        return None
    is_list = (setting.sources or setting.kind == list[str]) and _LIST_OF_TEXTS.fullmatch(text)
    is_mapping = setting.by_name and _MAPPING.fullmatch(text)
    return parsing.parse(setting.name, text, as_text=True) if is_list or is_mapping else text


def _optimizer_field_value(name: str, word: str, following: str) -> object:
    """Returns the value of `--name=value` or `--name value`, read as YAML."""
    _, equals, text = word.partition("=")
    if not equals and following.startswith("--"):
        raise _no_value(name)
    return parsing.parse(name, text if equals else following)


def _no_value(name: str) -> InputError:
    return InputError(f"--{name} has no value.", f"Write --{name} VALUE.")


def _refuse_setting_without_dashes(word: str) -> None:
    match = _WITHOUT_DASHES.fullmatch(word)
    if match is None or os.path.exists(word):
        return
    name = match["name"]
    if name in SETTINGS:
        remedy = f"Write it with two dashes: --{name} {shlex.quote(match['value'] or 'VALUE')}"
    elif match["value"] is not None:
        remedy = f"Write settings as --dotted.name value. {suggest(name, SETTINGS)}"
    else:
        return
    raise InputError(f"{word!r:.200} is not a flag.", remedy)


def _option(setting: Setting) -> click.Option:
    return click.Option(
        [f"--{setting.name}", setting.name.replace(".", "__")],
        type=click.UNPROCESSED,
        metavar="|".join(setting.choices) or "VALUE",
        help=f"{setting.help} [default: {json.dumps(setting.default)}]",
        hidden=setting.python_only,
    )


_OPTIONS = {name: _option(setting) for name, setting in SETTINGS.items()}
