"""What a finished run prints on standard output."""

import os
import shlex

from slicerl import storage
from slicerl.monitor.progress import scores_line
from slicerl.monitor.text import counted, harmless, transcript
from slicerl.rundir.history import History


def print_summary(history: History, report: str) -> None:
    steps = history.steps()
    failed, redone = (
        sum(step[name] for step in steps) for name in ("failed_groups", "redone_groups")
    )
    trained = sum(step["groups"] for step in steps) - failed
    causes = [
        start["cause"] or "the command was run again" for start in list(history.starts.values())[1:]
    ]
    print(
        f"\nFinished {counted(len(steps), 'step')}. Tickets: {trained} trained, {failed} failed, {redone} redone. "
        f"Restarts: {len(causes)}."
    )
    for cause in causes:
        print(f"  restart: {harmless(cause)}")
    for loss in history.failures():
        print(f"  rollout worker replaced: {harmless(loss['cause'])}")

    evaluations = history.evaluations()
    ends = {("Before" if record["version"] == 0 else "After"): record for record in evaluations}
    if ends:
        print()
    for label, record in ends.items():
        print(
            f"{label + ':':7} {harmless(scores_line(record['scores']))} "
            f"on {record['scores']['problems']} held-out problems"
        )
    for label, record in ends.items():
        for example in record["examples"][:1]:
            print(
                f"\nA reply {label.lower()} (reward {example['reward']}, finish: {example['finish']}):"
            )
            print(transcript(example["messages"]))

    run_dir = history.run_dir
    if storage.is_local(run_dir) and run_dir.startswith(os.getcwd() + os.sep):
        run_dir = os.path.relpath(run_dir)
    # uv sets this for what it runs, and its environment is not on the user's PATH.
    command = "uv run slicerl" if "UV_RUN_RECURSION_DEPTH" in os.environ else "slicerl"
    print(f"\nThe report is in {report}")
    print(
        f"Export the model with:\n  {command} export {shlex.join([run_dir, f'{run_dir}/export-{len(steps)}'])}"
    )
