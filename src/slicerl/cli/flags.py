"""Every setting as a flag. Click hands each value over verbatim, and the setting gives its type."""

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
from slicerl.config.setting import OPTIMIZER, Setting, optimizer_fields
from slicerl.config.settings import SETTINGS, Flat
from slicerl.config.suggestions import advice
from slicerl.errors import InputError

if TYPE_CHECKING:
    from slicerl.driver.experiment import Experiment

# As Hydra and OmegaConf take a setting. A path may hold an equals sign, but after a slash.
_WITHOUT_DASHES = re.compile(r"[-+]*(?P<name>[\w.]+)(?:=(?P<value>.*))?", re.DOTALL)


@dataclass
class Flags:
    """What follows a command. Its faults are raised on reading, where `check` can list them."""

    texts: dict[str, str] = field(default_factory=dict)
    rest: list[str] = field(default_factory=list)
    """The experiment, and the flags that are no settings."""

    def experiment(self) -> "Experiment":
        from slicerl.driver.experiment import load

        overrides = self.overrides()
        path = next(iter(self.paths(most=1)), None)
        with contextlib.redirect_stdout(sys.stderr):  # A script's prints stay out of the JSON.
            return load(path, overrides)

    def overrides(self) -> Flat:
        """Unknown names are kept, to be reported with the rest."""
        values: Flat = {}
        for name, text in self.texts.items():
            if _flag_name(text) in SETTINGS:
                raise InputError(f"--{name} has no value.", f"Write --{name} VALUE.")
            values[name] = SETTINGS[name].from_flag(text)
        # Field by field, so that they go on top of the experiment's own mapping.
        if fields := optimizer_fields(values.get(OPTIMIZER)):
            del values[OPTIMIZER]
            values |= {f"{OPTIMIZER}.{name}": value for name, value in fields.items()}
        for word, after in pairwise([*self.rest, "--"]):
            if (other := _flag_name(word)) is not None:
                is_field = other.startswith(f"{OPTIMIZER}.")
                values[other] = _field_value(other, word, after) if is_field else None
        return values

    def paths(self, most: int) -> list[str]:
        """The words that are neither a flag nor its value."""
        paths = []
        for before, word in pairwise(["", *self.rest]):
            is_value = before.startswith("--") and "=" not in before
            if not is_value and not word.startswith("--"):
                _check_is_no_setting(word)
                paths.append(word)
        if len(paths) > most:
            raise InputError(
                f"{paths[most]!r} is not a flag.",
                "Write settings as --dotted.name value, with text in quotes.",
            )
        return paths


class SettingsCommand(click.Command):
    """A command that takes any setting. Its function gets them as `flags`."""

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


def _check_is_no_setting(word: str) -> None:
    match = _WITHOUT_DASHES.fullmatch(word)
    if match is None or os.path.exists(word):
        return
    name = match["name"]
    if name in SETTINGS:
        remedy = f"Write it with two dashes: --{name} {shlex.quote(match['value'] or 'VALUE')}"
    elif match["value"] is not None:
        remedy = f"Write settings as --dotted.name value. {advice(name, SETTINGS)}"
    else:
        return
    raise InputError(f"{word!r:.200} is not a flag.", remedy)


def _field_value(name: str, word: str, after: str) -> object:
    _, equals, text = word.partition("=")
    if not equals and after.startswith("--"):
        raise InputError(f"--{name} has no value.", f"Write --{name} VALUE.")
    return parsing.parse(name, text if equals else after)


def _flag_name(word: str) -> str | None:
    return word[2:].partition("=")[0] if word.startswith("--") else None


def _option(setting: Setting) -> click.Option:
    return click.Option(
        [f"--{setting.name}", setting.name.replace(".", "__")],
        type=click.UNPROCESSED,
        metavar="|".join(setting.choices) or "VALUE",
        help=f"{setting.help} [default: {json.dumps(setting.default)}]",
        hidden=setting.code,
    )


_OPTIONS = {name: _option(setting) for name, setting in SETTINGS.items()}
