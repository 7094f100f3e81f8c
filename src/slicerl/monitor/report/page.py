"""One self-contained HTML page about a run, live or finished."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files

from slicerl import storage
from slicerl.monitor.report import transcripts
from slicerl.monitor.report.charts import Points, line_chart
from slicerl.monitor.text import number
from slicerl.rundir.history import History
from slicerl.rundir.records import FORMAT, Record


def write_report(run_dir: str) -> str:
    """Returns where the page is."""
    history = History.open(run_dir)
    url = f"{history.run_dir}/report.html"
    storage.write(url, _page(history).encode(errors="backslashreplace"))
    return url


def _page(history: History) -> str:
    steps, evaluations = history.steps(), history.evaluations()
    config: Record = next((start["config"] for start in reversed(history.starts.values())), {})
    events = _events(history)
    style, script = (
        files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js")
    )
    # Only this page's own script may run, whatever a model or a data file has written.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    name = escape(history.run_dir.rpartition("/")[2])
    tiles = "".join(
        f"<div><b>{value}</b>{label}</div>" for label, value in _tiles(steps, evaluations, config)
    )
    listed = "".join(
        f"<li>At {minute:.1f} min: {escape(text)}</li>"
        for minute, text in list(events.items())[-100:]
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<meta name="slicerl-format" content="{FORMAT}"><title>{name}: slicerl</title><style>{style}</style></head><body>
<h1>{name} <small>{escape(history.run["model_name"])}</small></h1>
<div class="tiles">{tiles}</div>
<div class="charts">{"".join(_charts(history, steps, evaluations, events)) or "<p>No step has finished yet.</p>"}</div>
{f"<h2>Restarts and losses</h2><ul>{listed}</ul>" if listed else ""}
<h2>Transcripts</h2>
<div class="controls">
<label>Step <select id="step"></select></label>
<label>Show <select id="show"><option value="all">all groups</option><option value="signal">groups with signal</option>
<option value="flat">flat groups</option></select></label>
<label>Order <select id="order"><option value="-1">highest reward first</option>
<option value="1">lowest reward first</option></select></label>
<span>A long run shows a part. <code>slicerl rollouts</code> has them all.</span>
</div>
<div id="groups"></div>
<details><summary>Settings</summary><pre>{escape(json.dumps(config, indent=2))}</pre></details>
<script type="application/json" id="data">{transcripts.embedded(transcripts.choose(history))}</script>
<script>{script}</script></body></html>
"""


def _tiles(
    steps: Sequence[Record], evaluations: Sequence[Record], config: Record
) -> Iterator[tuple[str, str]]:
    yield "steps", f"{len(steps):,} of {config.get('steps', 0):,}"
    if evaluations:
        ends = [evaluations[0], *evaluations[1:][-1:]]
        yield "held-out reward", " → ".join(number(record["scores"]["reward"]) for record in ends)
    if steps:
        seconds = sum(row["step_seconds"] for row in steps)
        yield (
            "sampled tokens a second",
            f"{sum(row['sampled_tokens'] for row in steps) / seconds:,.0f}",
        )
        yield (
            "of the learner's time was waiting",
            f"{sum(row['learner_wait_seconds'] for row in steps) / seconds:.0%}",
        )


def _minutes(history: History, moment: float) -> float:
    return (moment - next(iter(history.starts.values()))["time"]) / 60


def _events(history: History) -> dict[float, str]:
    events = {
        _minutes(
            history, start["time"]
        ): f"Restarted from step {start['step']}. {start['cause'] or 'Run again.'}"
        for start in list(history.starts.values())[1:]
    }
    if history.starts:
        events |= {_minutes(history, loss["time"]): loss["cause"] for loss in history.failures()}
    return dict(sorted(events.items()))


def _charts(
    history: History, steps: Sequence[Record], evaluations: Sequence[Record], events: dict
) -> Iterator[str]:
    def curve(name: str) -> Points:
        return [(row["step"], row[name]) for row in steps if row.get(name) is not None]

    def held_out(name: str) -> Points:
        return [
            (e["version"], e["scores"][name])
            for e in evaluations
            if e["scores"].get(name) is not None
        ]

    def over_time(name: str) -> Points:
        return [(_minutes(history, row["time"]), row[name]) for row in steps]

    names = dict.fromkeys(name for row in steps for name in row)
    lessons = {
        name.split("/")[1]: curve(name)
        for name in names
        if re.fullmatch("lesson/[^/]*/reward", name)
    }
    parts = {name.removeprefix("env/"): curve(name) for name in names if name.startswith("env/")}
    passes = {
        name: held_out(name)
        for record in evaluations[-1:]
        for name in record["scores"]
        if "pass@" in name
    }
    lags = sorted({lag for row in steps for lag in row["mismatch_by_lag"]}, key=int)
    mismatch = {
        f"lag {lag}": [
            (row["step"], kl)
            for row in steps
            if (kl := row["mismatch_by_lag"].get(lag)) is not None
        ]
        for lag in lags[:12]
    }
    # Over windows, since one step that was waiting in the buffer takes no time at all.
    windows = [steps[max(0, end - 10) : end] for end in range(1, len(steps) + 1)]
    rate = [
        (w[-1]["step"], sum(r["sampled_tokens"] for r in w) / sum(r["step_seconds"] for r in w))
        for w in windows
    ]
    waits = {
        "learner, for rollouts": over_time("learner_wait_seconds"),
        "a worker, for the learner": over_time("rollout_wait_seconds"),
        "training": over_time("train_seconds"),
    }
    idle = {
        "truncated": curve("truncated"),
        "flat groups": [(r["step"], r["flat_groups"] / r["groups"]) for r in steps],
    }

    yield line_chart(
        "Reward",
        "Mean, by step",
        {"training": curve("reward"), "held out": held_out("reward"), **lessons},
    )
    yield line_chart("Evaluation", "On held-out problems, by step", passes)
    yield line_chart("Parts of the reward", "Mean, by step", dict(list(parts.items())[:12]))
    yield line_chart(
        "Reply length", "Mean tokens in an episode, by step", {"": curve("reply_tokens")}
    )
    yield line_chart("Wasted samples", "Share, by step", idle)
    yield line_chart("Entropy", "Nats a token, by step", {"": curve("entropy")})
    yield line_chart("Mismatch", "KL between sampler and learner, by step", mismatch)
    yield line_chart("Throughput", "Sampled tokens a second over ten steps, by step", {"": rate})
    yield line_chart(
        "Who waited for whom", "Seconds in a step, by minute. Dashes mark restarts", waits, events
    )
