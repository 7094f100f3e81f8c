"""What a finished run or evaluation prints on standard output."""

import os
import shlex
from collections.abc import Iterator, Sequence

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.errors import without_secrets
from slicerl.monitor.comparison import incomparable
from slicerl.monitor.text import counted, harmless, number, scores_line, transcript
from slicerl.rundir.history import History
from slicerl.rundir.records import Record


def print_summary(history: History, report: str) -> None:
    steps = history.steps()
    best = store.best(history)
    lines = [
        *map(without_secrets, _work(history, steps)),
        *_before_and_after(history),
        f"\nThe report is in {without_secrets(report)}",
        f"Export the model with:\n  {_export_command(history.run_dir, str(len(steps)))}",
    ]
    if best:
        lines += [
            f"Best: {best.metric} {number(best.score)}, after {counted(best.step, 'step')}. "
            "Export those weights with:",
            f"  {_export_command(history.run_dir, 'best', '--step', 'best')}",
        ]
    print(harmless("\n".join(lines)))


def describe_evaluation(scores: Record) -> str:
    shares = []
    for name, value in scores.items():
        if name.startswith("pass@") or name == "truncated":
            shares.append(f"{name} {number(value)}")
    shares.append(f"{scores['ungraded']} not graded")
    return f"{scores_line(scores)} on {scores['problems']} problems\n{', '.join(shares)}"


def _work(history: History, steps: Sequence[Record]) -> Iterator[str]:
    failed = sum(step["failed_groups"] for step in steps)
    redone = sum(step["redone_groups"] for step in steps)
    trained = sum(step["groups"] for step in steps) - failed
    restarts = list(history.starts.values())[1:]
    yield (
        f"\nFinished {counted(len(steps), 'step')}. "
        f"Tickets: {trained} trained, {failed} failed, {redone} redone. Restarts: {len(restarts)}."
    )
    for restart in restarts:
        yield f"  restart: {restart['cause'] or 'the command was run again'}"
    for failure in history.failures():
        yield f"  rollout worker replaced: {failure['cause']}"


def _before_and_after(history: History) -> Iterator[str]:
    ends = {}
    for record in history.evaluations():
        ends["Before" if record["version"] == 0 else "After"] = record
    if ends:
        yield ""
    for label, record in ends.items():
        scores = record["scores"]
        size = counted(scores["problems"], "held-out problem")
        yield f"{label + ':':7} {scores_line(scores)} on {size}"
        for name, own in record.get("sets", {}).items():
            yield f"  {name}: {scores_line(own)} on {counted(own['problems'], 'problem')}"
    if len(ends) == 2 and (why := incomparable(history, ends["Before"], ends["After"])):
        yield f"These two are not comparable: {why} at a resume."
    for label, record in ends.items():
        for example in record.get("examples", [])[:1]:
            grade = "" if example["reward"] is None else f"reward {example['reward']}, "
            outcome = f"{grade}finish: {example['finish']}"
            yield f"\nA reply {label.lower()} ({outcome}):"
            yield transcript(example["messages"])


def _export_command(run_dir: str, name: str, *flags: str) -> str:
    run_dir = without_secrets(run_dir)
    if storage.is_local(run_dir) and run_dir.startswith(os.getcwd() + os.sep):
        run_dir = os.path.relpath(run_dir)
    words = ["slicerl", "export", run_dir, f"{run_dir}/export-{name}", *flags]
    # uv sets this for what it runs, and its environment is not on the user's PATH.
    if "UV_RUN_RECURSION_DEPTH" in os.environ:
        words = ["uv", "run", *words]
    return shlex.join(words)
