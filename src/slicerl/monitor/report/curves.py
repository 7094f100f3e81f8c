"""Which charts a report has, and the points of each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from slicerl.monitor.report.charts import Chart, Point
from slicerl.monitor.text import lesson_name
from slicerl.rundir.records import Record

_MOST_LINES = 12
_WINDOW = 10


def by_step(
    steps: Sequence[Record], evaluations: Sequence[Record], breaks: Mapping[float, str]
) -> Iterator[Chart]:
    """`breaks` are the steps at which evaluation began to measure something else."""

    def curve(name: str) -> list[Point]:
        return [Point(row["step"], row[name]) for row in steps if row.get(name) is not None]

    def held_out(name: str) -> list[Point]:
        scored = [record for record in evaluations if record["scores"].get(name) is not None]
        return [Point(record["version"], record["scores"][name]) for record in scored]

    rewards = {"training": curve("reward"), "held out": held_out("reward")}
    parts: dict[str, list[Point]] = {}
    for name in dict.fromkeys(chain.from_iterable(steps)):
        if (lesson := lesson_name(name)) is not None:
            rewards[lesson] = curve(name)
        elif name.startswith("env/") and len(parts) < _MOST_LINES:
            parts[name.removeprefix("env/")] = curve(name)
    last_scores = evaluations[-1]["scores"] if evaluations else {}
    passes = {name: held_out(name) for name in last_scores if "pass@" in name}
    flat = [Point(row["step"], row["flat_groups"] / row["groups"]) for row in steps]
    wasted = {"truncated": curve("truncated"), "flat groups": flat}

    dashes = ". Held-out scores are not comparable across dashes" if breaks else ""
    yield Chart("Reward", f"Mean, by step{dashes}", rewards, breaks)
    yield Chart("Evaluation", f"On held-out problems, by step{dashes}", passes, breaks)
    yield Chart("Parts of the reward", "Mean, by step", parts)
    yield Chart("Reply length", "Mean tokens in an episode, by step", {"": curve("reply_tokens")})
    yield Chart("Wasted samples", "Share, by step", wasted)
    yield Chart("Entropy", "Nats a token, by step", {"": curve("entropy")})
    yield Chart("Mismatch", "KL between sampler and learner, by step", _mismatch(steps))
    yield Chart("Throughput", "Sampled tokens a second over ten steps, by step", {"": _rate(steps)})


def waits(steps: Sequence[Record], began: float, events: Mapping[float, str]) -> Chart:
    def by_minute(name: str) -> list[Point]:
        return [Point((row["time"] - began) / 60, row[name]) for row in steps]

    series = {
        "learner, for rollouts": by_minute("learner_wait_seconds"),
        "a worker, for the learner": by_minute("rollout_wait_seconds"),
        "training": by_minute("train_seconds"),
    }
    note = "Seconds in a step, by minute. Dashes mark restarts"
    return Chart("Who waited for whom", note, series, events)


def tokens_per_second(steps: Sequence[Record]) -> float:
    tokens = sum(row["sampled_tokens"] for row in steps)
    return tokens / sum(row["step_seconds"] for row in steps)


def _rate(steps: Sequence[Record]) -> list[Point]:
    """Over windows, since one step that was waiting in the buffer takes no time at all."""
    points = []
    for end, row in enumerate(steps, 1):
        window = steps[max(0, end - _WINDOW) : end]
        points.append(Point(row["step"], tokens_per_second(window)))
    return points


def _mismatch(steps: Sequence[Record]) -> dict[str, list[Point]]:
    by_lag = defaultdict(list)
    for row in steps:
        for lag, kl in row["mismatch_by_lag"].items():
            if kl is not None:
                by_lag[int(lag)].append(Point(row["step"], kl))
    return {f"lag {lag}": by_lag[lag] for lag in islice(sorted(by_lag), _MOST_LINES)}
