"""Measures how many cheap episodes a second a run gets through, in local mode.

    uv run benchmarks/episodes.py MODEL [--task own|built-in] [--episodes 64]

Give it a tiny model, so that the cost of an episode is not hidden behind that of the model. The
task `own` is a user's environment, whose episodes run in child processes. The task `built-in` does
the same work in the worker. It uses only the public API. Run nothing else meanwhile.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import time

import psutil

import slicerl

GROUP_SIZE = 8
WARM_UP_STEPS = 8
SUMS = slicerl.make_env(slicerl.EnvConfig(type="arithmetic"))


class OwnSums:
    def problems(self, split: str) -> list[slicerl.Problem]:
        return SUMS.problems(split)

    async def play(self, problem: slicerl.Problem, policy: slicerl.Policy) -> float:
        return len(set(await policy.reply(problem.messages)))


def cpu_seconds() -> float:
    """Returns the CPU time of the run's processes, which all work in its folder."""
    processes = psutil.process_iter(["cwd", "cpu_times"])
    times = [one.info["cpu_times"] for one in processes if one.info["cwd"] == os.getcwd()]
    return sum(used.user + used.system for used in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=os.path.abspath, help="its folder")
    parser.add_argument("--task", choices=["own", "built-in"], default="own")
    parser.add_argument("--episodes", type=int, default=64, help="in a step")
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    marks = []
    steps = itertools.count(1)

    def mark_time(_metrics: dict[str, object]) -> None:
        if next(steps) in (WARM_UP_STEPS, WARM_UP_STEPS + arguments.steps):
            marks.append((time.perf_counter(), cpu_seconds()))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = {
            "run_dir": f"{folder}/run",
            "steps": WARM_UP_STEPS + arguments.steps + 1,
            "checkpoint_every": 10**6,
            "model.name": arguments.model,
            "sampling.prompts_per_step": arguments.episodes // GROUP_SIZE,
            "sampling.group_size": GROUP_SIZE,
            "sampling.max_prompt_tokens": 32,
            "sampling.max_new_tokens": arguments.new_tokens,
            "eval.problems": 0,
            "alarms.no_signal_steps": 0,
            "cluster.mode": "local",
        }
        slicerl.train(config, OwnSums() if arguments.task == "own" else SUMS, on_step=mark_time)

    (began, cpu_before), (ended, cpu_after) = marks
    episodes = arguments.steps * arguments.episodes
    print(
        f"{arguments.task}: {episodes / (ended - began):.0f} episodes/s, "
        f"{1000 * (cpu_after - cpu_before) / episodes:.2f} ms of CPU time for each"
    )


if __name__ == "__main__":
    main()
