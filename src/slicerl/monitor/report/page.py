"""One self-contained HTML page about a run, live or finished. The template escapes all text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, count, pairwise

import jinja2

from slicerl import storage
from slicerl.config import settings
from slicerl.errors import without_secrets
from slicerl.monitor.comparison import incomparable
from slicerl.monitor.report import curves, transcripts
from slicerl.monitor.text import number
from slicerl.rundir.history import Cache, History
from slicerl.rundir.records import FORMAT, Record

_OUR_MARK = b'<meta name="slicerl-format"'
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
    names = chain(["report.html"], (f"report-{number}.html" for number in count(2)))
    url = next(filter(_may_replace, (f"{history.run_dir}/{name}" for name in names)))
    storage.write(url, _page(history).encode(errors="backslashreplace"))
    return url


def _may_replace(url: str) -> bool:
    if not storage.exists(url):
        return True
    try:
        return _OUR_MARK in storage.read(url, 0, 1024)
    except (IsADirectoryError, PermissionError):
        return False


def _page(history: History) -> str:
    steps = history.steps()
    evaluations = history.evaluations()
    starts = list(history.starts.values())
    config = starts[-1]["config"] if starts else {}
    began = starts[0]["time"] if starts else 0.0
    events = _events(history, began) if starts else {}
    breaks = _breaks(history, evaluations)
    script = files(__package__).joinpath("page.js").read_text()
    return _TEMPLATES.get_template("page.html").render(
        format=FORMAT,
        name=history.run_dir.rpartition("/")[2],
        model=without_secrets(history.run["model_name"]),
        tiles=_tiles(history, steps, evaluations, config),
        charts=[*curves.by_step(steps, evaluations, breaks), curves.waits(steps, began, events)],
        events=events,
        # Earlier releases stored URLs as they were given.
        settings=json.dumps(settings.public(config), indent=2),
        transcripts=transcripts.embedded(transcripts.choose(history)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _tiles(
    history: History, steps: Sequence[Record], evaluations: Sequence[Record], config: Record
) -> dict[str, str]:
    tiles = {"steps": f"{len(steps):,} of {config.get('steps', 0):,}"}
    if evaluations:
        ends = [evaluations[0], *evaluations[1:][-1:]]
        rewards = [number(record["scores"]["reward"]) for record in ends]
        if why := incomparable(history, ends[0], ends[-1]):
            tiles[f"held-out reward, not comparable: {why}"] = " and ".join(rewards)
        else:
            tiles["held-out reward"] = " → ".join(rewards)
    if steps:
        seconds = sum(row["step_seconds"] for row in steps)
        waited = sum(row["learner_wait_seconds"] for row in steps)
        tiles["sampled tokens a second"] = f"{curves.tokens_per_second(steps):,.0f}"
        tiles["of the learner's time was waiting"] = f"{waited / seconds:.0%}"
    return tiles


def _breaks(history: History, evaluations: Sequence[Record]) -> dict[float, str]:
    """The versions whose evaluation cannot be compared with the one before."""
    breaks: dict[float, str] = {}
    for before, after in pairwise(evaluations):
        if why := incomparable(history, before, after):
            breaks[after["version"]] = f"Not comparable with earlier evaluations: {why}"
    return breaks


def _events(history: History, began: float) -> dict[float, str]:
    """Restarts and failures, by the minute of the run."""
    events = {}
    for start in list(history.starts.values())[1:]:
        cause = start["cause"] or "Run again."
        events[start["time"]] = f"Restarted from step {start['step']}. {cause}"
    for failure in history.failures():
        events[failure["time"]] = failure["cause"]
    return {(moment - began) / 60: without_secrets(text) for moment, text in sorted(events.items())}
