"""Times experiments/grpo_loop.py beside the built-in synchronous loop, on the README's task.

    uv run benchmarks/own_loop.py [--steps 20] [--mode local]

Both make the first steps of the README's run, on the same problems and from the same seeds, so they
sample and train the same tokens until rounding parts them. The first step compiles, and is left
out. It takes about four minutes on two cores. On a busy machine, go by the CPU time.
"""

import argparse
import contextlib
import multiprocessing
import runpy
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import slicerl

EXPERIMENT = Path(__file__).resolve().parents[1] / "experiments/grpo_loop.py"


class EnoughError(Exception):
    """Ends the loop of one's own after the steps that are timed."""


def clocks() -> tuple[float, float]:
    """Returns the time, and the CPU time of this process and of all below it."""
    used = 0.0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            used += sum(process.cpu_times()[:2])
    return time.monotonic(), used


def run_built_in(config: dict[str, Any], is_last: Callable[[object], bool]) -> None:
    slicerl.train(config | {"env.type": "arithmetic", "eval.problems": 0}, on_step=is_last)


def run_own(config: dict[str, Any], is_last: Callable[[object], bool], built_in: str) -> None:
    """Runs the script's loop as it is, but on the problems that the built-in loop took."""
    script = runpy.run_path(str(EXPERIMENT))["train"].__globals__
    problems = {problem.id: problem for problem in script["task"].problems("train")}
    taken: dict[int, dict[int, slicerl.Problem]] = defaultdict(dict)
    for row in slicerl.open_run(built_in).rollouts():
        taken[row["step"]][row["index"]] = problems[row["problem"]]
    play = script["play"]
    script["play"] = lambda trainer, _, n: play(trainer, list(taken[trainer.step].values()), n)
    with slicerl.open_trainer(config) as trainer, contextlib.suppress(EnoughError):
        log = trainer.log

        def log_and_time(metrics: dict[str, Any]) -> None:
            log(metrics)
            if is_last(metrics):
                raise EnoughError

        trainer.log = log_and_time
        script["train"](trainer)


def measure(loop: str, steps: int, mode: str, folder: str) -> dict[str, float]:
    """Runs one loop, and returns its figures for the mean step."""
    config = runpy.run_path(str(EXPERIMENT))["config"]
    config |= {"run_dir": f"{folder}/{loop}", "cluster.mode": mode, "checkpoint_every": 1000}
    readings = []

    def is_last(_: object) -> bool:
        readings.append(clocks())
        return len(readings) == steps

    if loop == "built-in":
        run_built_in(config, is_last)
    else:
        run_own(config, is_last, f"{folder}/built-in")
    rows = slicerl.open_run(config["run_dir"]).metrics()[1:]
    ends = zip(("seconds", "cpu_seconds"), readings[0], readings[-1], strict=True)
    figures = {name: (last - first) / len(rows) for name, first, last in ends}
    for name in "sampled_tokens", "trained_tokens", "reward":
        figures[name] = sum(row[name] for row in rows) / len(rows)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, choices=range(2, 60), metavar="2..59")
    parser.add_argument("--mode", default="local", choices=("local", "debug"))
    given = parser.parse_args()
    found = {}
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for loop in "built-in", "own":
            with ProcessPoolExecutor(1, spawn) as process:
                found[loop] = process.submit(
                    measure, loop, given.steps, given.mode, folder
                ).result()
    for loop, figures in found.items():
        print(f"{loop}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    for name in "seconds", "cpu_seconds":
        share = found["built-in"][name] / found["own"][name]
        print(f"By {name}, the loop of one's own runs at {share:.0%} of the built-in one's speed.")


if __name__ == "__main__":
    main()
