"""One self-contained HTML page about a run, live or finished. The template escapes all text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from slicerl import storage
from slicerl.monitor.report import curves, transcripts
from slicerl.monitor.text import number
from slicerl.rundir.history import History
from slicerl.rundir.records import FORMAT, Record

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__), "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(run_dir: str) -> str:
    """Returns where the page is."""
    history = History.open(run_dir)
    url = f"{history.run_dir}/report.html"
    storage.write(url, _page(history).encode(errors="backslashreplace"))
    return url


def _page(history: History) -> str:
    steps = history.steps()
    evaluations = history.evaluations()
    starts = list(history.starts.values())
    config = starts[-1]["config"] if starts else {}
    began = starts[0]["time"] if starts else 0.0
    events = _events(history, began) if starts else {}
    script = files(__package__).joinpath("page.js").read_text()
    return _TEMPLATES.get_template("page.html").render(
        format=FORMAT,
        name=history.run_dir.rpartition("/")[2],
        model=history.run["model_name"],
        tiles=_tiles(steps, evaluations, config),
        charts=[*curves.by_step(steps, evaluations), curves.waits(steps, began, events)],
        events=events,
        settings=json.dumps(config, indent=2),
        transcripts=transcripts.embedded(transcripts.choose(history)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _tiles(
    steps: Sequence[Record], evaluations: Sequence[Record], config: Record
) -> dict[str, str]:
    tiles = {"steps": f"{len(steps):,} of {config.get('steps', 0):,}"}
    if evaluations:
        ends = [evaluations[0], *evaluations[1:][-1:]]
        rewards = [number(record["scores"]["reward"]) for record in ends]
        tiles["held-out reward"] = " → ".join(rewards)
    if steps:
        seconds = sum(row["step_seconds"] for row in steps)
        waited = sum(row["learner_wait_seconds"] for row in steps)
        tiles["sampled tokens a second"] = f"{curves.tokens_per_second(steps):,.0f}"
        tiles["of the learner's time was waiting"] = f"{waited / seconds:.0%}"
    return tiles


def _events(history: History, began: float) -> dict[float, str]:
    """Restarts and failures, by the minute of the run."""
    events = {}
    for start in list(history.starts.values())[1:]:
        cause = start["cause"] or "Run again."
        events[start["time"]] = f"Restarted from step {start['step']}. {cause}"
    for failure in history.failures():
        events[failure["time"]] = failure["cause"]
    return {(moment - began) / 60: text for moment, text in sorted(events.items())}
