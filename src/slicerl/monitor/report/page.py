"""One self-contained HTML page about runs, live or finished. The template escapes all text."""

import base64
import bisect
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import distribution
from importlib.resources import files
from itertools import chain, count, pairwise
from pathlib import Path

import jinja2

from slicerl import storage
from slicerl.checkpoints.resume import changes_between
from slicerl.config import settings
from slicerl.errors import InputError, without_secrets
from slicerl.monitor import throughput
from slicerl.monitor.comparison import differences, incomparable
from slicerl.monitor.report import charts as curves
from slicerl.monitor.report import transcripts
from slicerl.monitor.report.charts import within_limit
from slicerl.monitor.report.run import ShownRun, named, packed
from slicerl.monitor.text import main_score, number, shortened
from slicerl.rundir.history import Cache, History
from slicerl.rundir.records import FORMAT, Record

# Part: What happened to a run besides its steps: restarts, changed settings and lost workers.

_LONGEST_CAUSE = 4000


@dataclass(frozen=True)
class Event:
    step: int
    minute: float
    """Since the run's first start."""
    title: str
    cause: str
    changes: list[str] = field(default_factory=list)


def timeline(run: ShownRun) -> list[Event]:
    if not run.history.starts:
        return []
    return sorted([*_restarts(run), *_failures(run)], key=lambda event: event.minute)


def _restarts(run: ShownRun) -> Iterator[Event]:
    history = run.history
    known, *later = history.starts
    for incarnation in later:
        start = history.starts[incarnation]
        changes = changes_between(history, known, incarnation)
        yield Event(
            start["step"],
            _minute(run, start["time"]),
            f"Restarted from step {start['step']}",
            _cause(start["cause"] or "The command was run again."),
            [without_secrets(str(change)) for change in changes],
        )
        # A start whose settings are lost must not hide what changed across it.
        if start["config"]:
            known = incarnation


def _failures(run: ShownRun) -> Iterator[Event]:
    for failure in run.history.failures():
        done = bisect.bisect(run.steps, failure["time"], key=lambda row: row["time"])
        step = run.steps[done - 1]["step"] + 1 if done else 0
        minute = _minute(run, failure["time"])
        yield Event(step, minute, "A rollout worker was replaced", _cause(failure["cause"]))


def _minute(run: ShownRun, time: float) -> float:
    return (time - next(iter(run.history.starts.values()))["time"]) / 60


def _cause(text: str) -> str:
    return shortened(without_secrets(text), _LONGEST_CAUSE)


def breaks(run: ShownRun) -> dict[int, str]:
    """The versions whose evaluation cannot be compared with the one before."""
    found = {}
    for before, after in pairwise(run.evaluations):
        if why := incomparable(run.history, before, after):
            found[after["version"]] = f"Not comparable with earlier evaluations: {why}"
    return found


# Part: The figures at the top of the page, and the settings.

_LONGEST_VALUE = 2000


@dataclass(frozen=True)
class Figure:
    value: str
    label: str


@dataclass(frozen=True)
class SettingRow:
    name: str
    values: list[str]
    """One for each run."""
    stands_out: bool
    """It differs between the runs, or for a single run, from the default."""


def tiles(run: ShownRun) -> Iterator[Figure]:
    yield Figure(progress(run), "steps")
    if held_out := held_out_tile(run):
        yield held_out
    if run.steps:
        yield Figure(f"{throughput.tokens_per_second(run.steps):,.0f}", "tokens a second")
        yield Figure(duration(run), "in its steps")


def progress(run: ShownRun) -> str:
    return f"{len(run.steps):,} of {run.settings.get('steps', 0):,}"


def duration(run: ShownRun) -> str:
    seconds = sum(row["step_seconds"] for row in run.steps)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def held_out_tile(run: ShownRun) -> Figure | None:
    if not run.evaluations:
        return None
    ends = [run.evaluations[0], *run.evaluations[1:][-1:]]
    last = ends[-1]["scores"]
    main = main_score(last)
    values = [number(record["scores"].get(main)) for record in ends]
    if why := incomparable(run.history, ends[0], ends[-1]):
        return Figure(" and ".join(values), f"held-out {main}, not comparable: {why}")
    error = "" if last.get("stderr") is None else f", ± {number(last['stderr'])} at the last"
    return Figure(" → ".join(values), f"held-out {main}{error}")


def verdict(run: ShownRun) -> str | None:
    return throughput.bottleneck(run.steps, run.settings.get("replay.max_lag", 0))


def caveats(runs: Sequence[ShownRun]) -> Iterator[str]:
    """Shared axes invite a comparison of held-out scores, also where none can be made."""
    evaluated = [run for run in runs if run.evaluations]
    for run in evaluated[1:]:
        first = evaluated[0]
        found = differences(first.history, first.evaluations[-1], run.history, run.evaluations[-1])
        if found:
            yield (
                f"The held-out scores of {first.name} and {run.name} are not comparable: "
                f"they differ in {' and '.join(found)}."
            )


def setting_rows(runs: Sequence[ShownRun]) -> Iterator[SettingRow]:
    for name in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        values = [run.settings.get(name) for run in runs]
        if len(runs) == 1 and name in settings.SETTINGS:
            usual = settings.SETTINGS[name].default
        else:
            usual = values[0]
        stands_out = name != "run_dir" and any(value != usual for value in values)
        yield SettingRow(name, [_shown(value) for value in values], stands_out)


def _shown(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return shortened(text, _LONGEST_VALUE)


_OUR_MARK = b'<meta name="slicerl-format"'
_MOST_RUNS = 24
_MOST_EVENTS = 100
_PAGE_BYTES = 9_000_000
_TRANSCRIPT_BYTES = 6_000_000
_SCRIPTS = ("base.js", "plot.js", "charts.js", "replies.js", "transcripts.js")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__), "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(run_dir: str, cache: Cache | None = None) -> str:
    """Returns where the page is. It replaces an earlier report, but no file of the user's."""
    history = History.open(run_dir, cache)
    return _write([history], _free_name(f"{history.run_dir}/report"))


def report_on(run_dirs: Sequence[str], out: str | None) -> str:
    """The page of one run, or the one that compares several. Returns where it is."""
    distinct = list(dict.fromkeys(map(storage.absolute, run_dirs)))
    if len(distinct) > _MOST_RUNS:
        cause = f"A report compares up to {_MOST_RUNS} runs, and these are {len(distinct)}."
        raise InputError(cause, "Compare fewer at a time.")
    if out is None and len(distinct) == 1:
        return write_report(distinct[0])
    url = _free_name(f"{os.getcwd()}/comparison") if out is None else storage.absolute(out)
    if not _may_replace(url):
        raise InputError(f"{url} exists, and is no report.", "Give --out the name of a new file.")
    return _write([History.open(run_dir) for run_dir in distinct], url)


def _free_name(stem: str) -> str:
    urls = chain([f"{stem}.html"], (f"{stem}-{number}.html" for number in count(2)))
    return next(filter(_may_replace, urls))


def _may_replace(url: str) -> bool:
    if not storage.exists(url):
        return True
    if storage.is_folder(url):
        return False
    try:
        start = storage.read(url, 0, 1024)
    except PermissionError:
        return False
    return not start or _OUR_MARK in start


def _write(histories: Sequence[History], url: str) -> str:
    storage.write(url, _page(named(histories)).encode(errors="backslashreplace"))
    return url


def _page(runs: Sequence[ShownRun]) -> str:
    wanted = curves.of_run(runs[0]) if len(runs) == 1 else curves.compared(runs)
    charts = within_limit(wanted)
    events = [timeline(run) for run in runs]
    described = [_describe(run, own) for run, own in zip(runs, events, strict=True)]
    data = packed({"runs": described, "charts": [chart.as_json() for chart in charts]})
    own_script = "\n".join(files(__package__).joinpath(name).read_text() for name in _SCRIPTS)
    scripts = [*_chart_library(), own_script]

    room = min(_TRANSCRIPT_BYTES, _PAGE_BYTES - len(data) - sum(map(len, scripts)))
    sheets = [transcripts.choose(run, room // len(runs), 1 / len(runs)) for run in runs]
    return _TEMPLATES.get_template("page.html").render(
        format=FORMAT,
        runs=runs,
        caveats=caveats,
        tiles=tiles,
        verdict=verdict,
        held_out_tile=held_out_tile,
        progress=progress,
        duration=duration,
        charts=charts,
        charts_left_out=len(wanted) - len(charts),
        events=events,
        most_events=_MOST_EVENTS // len(runs),
        setting_rows=list(setting_rows(runs)),
        data=data,
        sheets=sheets,
        scripts=scripts,
        script_hashes=[_hash(script) for script in scripts],
    )


def _describe(run: ShownRun, events: Sequence[Event]) -> Record:
    """What the scripts need to know of a run."""
    marks = []
    for event in events:
        text = "; ".join([event.title, *event.changes])
        marks.append({"step": event.step, "text": shortened(text, 300), "isHeldOut": False})
    for version, text in breaks(run).items():
        marks.append({"step": version, "text": text, "isHeldOut": True})
    return {
        "name": run.name,
        "folder": without_secrets(run.history.run_dir),
        "stored": {"train": len(run.steps), "eval": len(run.evaluations)},
        "marks": marks,
    }


def _chart_library() -> Iterator[str]:
    """BokehJS, from its package's files. Importing that package would only cost time."""
    for name in ("bokeh.min.js", "bokeh-api.min.js"):
        path = distribution("bokeh").locate_file(f"bokeh/server/static/js/{name}")
        yield Path(str(path)).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
