"""Writes one self-contained HTML page about one or several runs, live or finished.

The template escapes all text, and the page's security policy lets only its own scripts run.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from importlib.resources import files
from itertools import chain, count
from pathlib import Path

import jinja2

from slicerl import storage
from slicerl.config import settings
from slicerl.errors import InputError
from slicerl.monitor.report.charts import comparison_charts, fit_to_page, run_charts
from slicerl.monitor.report.run import ShownRun, caveats, name_runs, winners
from slicerl.monitor.report.transcripts import choose_sheets, pack_json
from slicerl.monitor.text import truncate_middle
from slicerl.rundir.history import Cache, History
from slicerl.rundir.records import FORMAT

_REPORT_MARKER = b'<meta name="slicerl-format"'
_MAX_RUNS = 24
_MAX_EVENTS = 100
_MAX_VALUE_CHARACTERS = 2000
_PAGE_BYTES = 9_000_000
_TRANSCRIPT_BYTES = 6_000_000
_SCRIPTS = ("base.js", "plot.js", "charts.js", "board.js", "replies.js", "transcripts.js")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__), "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class _SettingRow:
    """One row of the table of settings."""

    name: str
    values: list[str]
    """One for each run."""
    differs: bool
    """Whether it differs between the runs, or for a single run, from the default."""


def write_report(run_dir: str, cache: Cache | None = None) -> str:
    """Writes a run's report into its directory, and returns the report's URL.

    It replaces an earlier report, but never a file of the user's.
    """
    history = History.open(run_dir, cache)
    return _write([history], _free_name(f"{history.run_dir}/report"))


def report_on(run_dirs: Sequence[str], out: str | None) -> str:
    """Writes the report of one run, or one that compares several, and returns its URL."""
    distinct = list(dict.fromkeys(map(storage.absolute, run_dirs)))
    if len(distinct) > _MAX_RUNS:
        cause = f"A report compares up to {_MAX_RUNS} runs, and these are {len(distinct)}."
        raise InputError(cause, "Compare fewer at a time.")
    if out is None and len(distinct) == 1:
        return write_report(distinct[0])
    url = _free_name(f"{os.getcwd()}/comparison") if out is None else storage.absolute(out)
    if not _may_replace(url):
        raise InputError(f"{url} exists, and is no report.", "Give --out the name of a new file.")
    return _write([History.open(run_dir) for run_dir in distinct], url)


def _free_name(stem: str) -> str:
    urls = chain([f"{stem}.html"], (f"{stem}-{index}.html" for index in count(2)))
    return next(filter(_may_replace, urls))


def _may_replace(url: str) -> bool:
    """Whether `url` is free, empty, or an earlier report."""
    if not storage.exists(url):
        return True
    if storage.is_folder(url):
        return False
    try:
        start = storage.read(url, 0, 1024)
    except PermissionError:
        return False
    return not start or _REPORT_MARKER in start


def _write(histories: Sequence[History], url: str) -> str:
    storage.write(url, _render(name_runs(histories)).encode(errors="backslashreplace"))
    return url


def _render(runs: Sequence[ShownRun]) -> str:
    all_charts = run_charts(runs[0]) if len(runs) == 1 else comparison_charts(runs)
    charts = fit_to_page(all_charts)
    data = pack_json(
        {"runs": [run.as_json() for run in runs], "charts": [chart.as_json() for chart in charts]}
    )
    own_script = "\n".join(files(__package__).joinpath(name).read_text() for name in _SCRIPTS)
    scripts = [*_bokeh_scripts(), own_script]

    budget = min(_TRANSCRIPT_BYTES, _PAGE_BYTES - len(data) - sum(map(len, scripts)))
    sheets = [choose_sheets(run, budget // len(runs), 1 / len(runs)) for run in runs]
    return _TEMPLATES.get_template("page.html").render(
        format=FORMAT,
        runs=runs,
        caveats=caveats(runs),
        winners=winners(runs),
        charts=charts,
        charts_left_out=len(all_charts) - len(charts),
        max_events=_MAX_EVENTS // len(runs),
        setting_rows=list(_setting_rows(runs)),
        data=data,
        sheets=sheets,
        scripts=scripts,
        script_hashes=[_hash(script) for script in scripts],
    )


def _setting_rows(runs: Sequence[ShownRun]) -> Iterator[_SettingRow]:
    for name in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        values = [run.settings.get(name) for run in runs]
        if len(runs) == 1 and name in settings.SETTINGS:
            reference = settings.SETTINGS[name].default
        else:
            reference = values[0]
        differs = name != "run_dir" and any(value != reference for value in values)
        yield _SettingRow(name, [_format_value(value) for value in values], differs)


def _format_value(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return truncate_middle(text, _MAX_VALUE_CHARACTERS)


def _bokeh_scripts() -> Iterator[str]:
    """Yields BokehJS from its package's files, without the slow import of that package."""
    for name in ("bokeh.min.js", "bokeh-api.min.js"):
        path = distribution("bokeh").locate_file(f"bokeh/server/static/js/{name}")
        yield Path(str(path)).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """Returns the hash by which the page's security policy allows a script."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
