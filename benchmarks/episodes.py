"""Measures how many cheap episodes a second a run gets through, in local mode.

    uv run benchmarks/episodes.py MODEL [--task own|built-in] [--episodes 64]

Give it a tiny model, so that the cost of an episode is not hidden behind that of the model. The
task `own` is a user's environment, whose episodes run in child processes. The task `built-in` is
`arithmetic`, which runs in the worker, and whose steps a random model mostly gives no gradient.
It uses only the public API. Run nothing else meanwhile.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time

import psutil

import slicerl

GROUP_SIZE = 8
SPAN_STEPS = 20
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
    parser.add_argument("--spans", type=int, default=5, help=f"of {SPAN_STEPS} steps each")
    arguments = parser.parse_args()

    marks = []
    steps = itertools.count(1)

    def mark_time(_metrics: dict[str, object]) -> None:
        if next(steps) % SPAN_STEPS == 0:
            marks.append((time.perf_counter(), cpu_seconds()))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = {
            "run_dir": f"{folder}/run",
            "steps": SPAN_STEPS * (arguments.spans + 1) + 1,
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

    # Medians, since a program for a new shape may be compiled at any step.
    spans = list(itertools.pairwise(marks))
    seconds = statistics.median(end[0] - start[0] for start, end in spans)
    cpu = statistics.median(end[1] - start[1] for start, end in spans)
    episodes = SPAN_STEPS * arguments.episodes
    print(
        f"{arguments.task}: {episodes / seconds:.0f} episodes/s, "
        f"{1000 * cpu / episodes:.2f} ms of CPU time for each"
    )


if __name__ == "__main__":
    main()
