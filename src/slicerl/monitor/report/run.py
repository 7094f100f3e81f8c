"""A run as the report needs it, read once."""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from slicerl.config import settings
from slicerl.errors import without_secrets
from slicerl.rundir.history import History
from slicerl.rundir.records import Record


@dataclass(frozen=True)
class ShownRun:
    name: str
    history: History

    @cached_property
    def steps(self) -> list[Record]:
        return self.history.steps()

    @cached_property
    def evaluations(self) -> list[Record]:
        return sorted(self.history.evaluations(), key=lambda record: record["version"])

    @cached_property
    def settings(self) -> settings.Flat:
        """Of the newest start that recorded them. One that is newer than the run is its default."""
        for incarnation in reversed(self.history.starts):
            if stored := self.history.settings_of_start(incarnation):
                defaults = {name: setting.default for name, setting in settings.SETTINGS.items()}
                return defaults | stored
        return {}

    @property
    def model(self) -> str:
        return without_secrets(self.settings.get("model.name") or self.history.run["model_name"])


def named(histories: Sequence[History]) -> list[ShownRun]:
    """Each by as much of the end of its path as tells them all apart."""
    paths = [without_secrets(history.run_dir).split("/") for history in histories]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-length:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return [ShownRun(name, history) for name, history in zip(names, histories, strict=True)]


# Part: Data as it stands in the page. base.js reads it.

_LONGEST_PLAIN = 20_000


def packed(value: object) -> Markup:
    """JSON that cannot end its script element. Long JSON is gzipped, and is then one string."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    if len(text) > _LONGEST_PLAIN:
        value = base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
    return htmlsafe_json_dumps(value, separators=(",", ":"))
