"""Times experiments/grpo_loop.py beside the built-in synchronous loop, on the README's task.

    uv run benchmarks/own_loop.py [--steps 20] [--mode local]

Both make the first steps of the README's run, without the first of all, which compiles. Their
problems and replies differ, so the tokens that each sampled and trained are shown too. On a busy
machine, go by the CPU time.
"""

import argparse
import contextlib
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import slicerl

EXPERIMENT = Path(__file__).resolve().parents[1] / "experiments/grpo_loop.py"
LOOPS = ("built-in", "own")


class EnoughError(Exception):
    """Ends the loop of one's own after the steps that are timed."""


def clocks() -> tuple[float, float]:
    """Returns the time, and the CPU time of this process and of all below it."""
    used = 0.0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            used += sum(process.cpu_times()[:2])
    return time.monotonic(), used


def measure(loop: str, steps: int, mode: str, run_dir: str) -> dict[str, float]:
    """Runs one loop, and returns its figures for the mean step."""
    script = runpy.run_path(str(EXPERIMENT))
    config = script["config"] | {"run_dir": run_dir, "cluster.mode": mode, "checkpoint_every": 1000}
    readings = []
    figures = {}

    def is_last(_: object) -> bool:
        readings.append(clocks())
        return len(readings) == steps

    if loop == "built-in":
        slicerl.train(config | {"env.type": "arithmetic", "eval.problems": 0}, on_step=is_last)
    else:
        with slicerl.open_trainer(config) as trainer:
            log = trainer.log

            def log_and_time(metrics: dict[str, Any]) -> None:
                log(metrics)
                if is_last(metrics):
                    raise EnoughError

            trainer.log = log_and_time
            with contextlib.suppress(EnoughError):
                script["train"](trainer)
            if steps == config["steps"]:
                held_out = script["task"].problems("eval")
                figures["held_out_reward"] = script["play"](trainer, held_out, 4)[2].mean()
    rows = slicerl.open_run(run_dir).metrics()[1:]
    for name, first, last in zip(
        ("seconds", "cpu_seconds"), readings[0], readings[-1], strict=True
    ):
        figures[name] = (last - first) / len(rows)
    for name in "sampled_tokens", "trained_tokens", "reward":
        figures[name] = sum(row[name] for row in rows) / len(rows)
    return figures | {"last_rewards": sum(row["reward"] for row in rows[-10:]) / len(rows[-10:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, choices=range(2, 61), metavar="2..60")
    parser.add_argument("--mode", default="local", choices=("local", "debug"))
    parser.add_argument("--only", choices=LOOPS, help="run this loop alone, in this process")
    given = parser.parse_args()
    if given.only:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(given.only, given.steps, given.mode, f"{folder}/run")))
        return
    found = {}
    for loop in LOOPS:
        command = [sys.executable, *sys.argv, "--only", loop]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        found[loop] = json.loads(printed.splitlines()[-1])
        print(f"{loop}: " + ", ".join(f"{name} {one:.3f}" for name, one in found[loop].items()))
    for name in "seconds", "cpu_seconds":
        share = found["built-in"][name] / found["own"][name]
        print(f"By {name}, the loop of one's own runs at {share:.0%} of the built-in one's speed.")


if __name__ == "__main__":
    main()
