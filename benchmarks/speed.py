"""Times whole synchronous steps of `slicerl train`, beside its peers and the machine's limits.

    uv run benchmarks/speed.py GSM8K_TRAIN_JSONL --peers PYTHON_WITH_TORCH_AND_TRL

Run nothing else meanwhile, and compare only figures of one sitting.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from workloads import MODEL, WORKLOADS, Workload

from slicerl.config import ModelConfig
from slicerl.devices.backend import configure_jax
from slicerl.rundir.history import History
from slicerl.weights.source import read_architecture

HERE = Path(__file__).parent


def train(workload: Workload, gsm8k: Path, mode: str, steps: int) -> dict[str, float]:
    """The first step compiles, so the figures are medians over the others."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            json.dumps({"question": messages, "answer": 0})
            for messages in workload.conversations(gsm8k)
        ]
        Path(scratch, "rows.jsonl").write_text("\n".join(rows))
        settings = {
            "run_dir": f"{scratch}/run",
            "steps": steps,
            "model.name": MODEL,
            "env.train": f"{scratch}/rows.jsonl",
            "env.grader": f"{HERE / 'workloads.py'}:length",
            "sampling.prompts_per_step": workload.prompts,
            "sampling.group_size": workload.samples,
            "sampling.max_prompt_tokens": workload.longest_prompt,
            "sampling.max_new_tokens": workload.new_tokens,
            "sampling.ignore_eos": True,
            "replay.max_lag": 0,
            "cluster.mode": mode,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        began = time.time()
        process = subprocess.Popen(
            [sys.executable, "-m", "slicerl", "train", *flags], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The run failed.")
        history = History.open(f"{scratch}/run")
        first, *warm = history.steps()
        prompts = {row["index"]: row["sampled"].index(True) for row in history.rollouts(0)}

    def typical(name: str) -> float:
        return statistics.median(row[name] for row in warm)

    # Two operations for each weight, once forwards and twice backwards. Attention is not counted.
    model = read_architecture(ModelConfig(name=MODEL))
    head = model.vocab_size * model.hidden
    trained = typical("trained_tokens")
    useful = 6 * ((sum(prompts.values()) + trained) * (model.parameters - head) + trained * head)
    sampling = typical("learner_wait_seconds")
    return {
        "step_seconds": typical("step_seconds"),
        "tokens_per_second": workload.sampled_tokens / sampling,
        "learner_seconds": typical("train_seconds"),
        "learner_gflops": useful / typical("train_seconds") / 1e9,
        "peak_gib": usage.ru_maxrss / 2**20,
        # The first batch's arrival, less what sampling a batch takes: compiling counts as start-up.
        "start_seconds": first["time"] - first["train_seconds"] - sampling - began,
    }


def matrix_gflops(side: int = 2048) -> float:
    jax = configure_jax("cpu")
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    product = jax.jit(jax.numpy.matmul)
    seconds = min(
        timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=10)
    )
    return 2 * side**3 / seconds / 1e9


def peer(python: str, script: str, *words: object) -> dict[str, float]:
    result = subprocess.run(
        [python, HERE / script, *map(str, words)], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--peers", help="a Python that has torch and trl")
    parser.add_argument("--tunix", help="a Python that has google-tunix and jax")
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    parser.add_argument(
        "--modes", nargs="+", choices=("local", "debug"), default=["local", "debug"]
    )
    parser.add_argument("--repeats", type=int, default=3, help="steps that are timed")
    given = parser.parse_args()

    figures = {}

    def record(name: str, value: dict[str, float]) -> None:
        figures[name] = value
        print(json.dumps({name: value}), flush=True)

    # In this order, the debug run finds the compile cache warm.
    for mode in given.modes:
        record(mode, train(WORKLOADS[given.workload], given.gsm8k, mode, given.repeats + 1))
    record("machine", {"matrix_gflops": matrix_gflops()})
    ours = figures[given.modes[-1]]
    ratios = {
        "learner_of_matrix_rate": ours["learner_gflops"] / figures["machine"]["matrix_gflops"]
    }
    if {"local", "debug"} <= figures.keys():
        ratios["local_over_debug"] = (
            figures["local"]["step_seconds"] / figures["debug"]["step_seconds"]
        )
    if given.peers:
        for name in ("generate", "grpo"):
            record(
                name,
                peer(given.peers, "peers.py", name, given.workload, given.gsm8k, given.repeats),
            )
        ratios["step_times_trl"] = figures["grpo"]["step_seconds"] / ours["step_seconds"]
        ratios["sampling_times_generate"] = (
            ours["tokens_per_second"] / figures["generate"]["tokens_per_second"]
        )
        ratios["memory_of_trl"] = ours["peak_gib"] / figures["grpo"]["peak_gib"]
    if given.tunix:
        record(
            "tunix", peer(given.tunix, "peer_tunix.py", given.workload, given.gsm8k, given.repeats)
        )
        ratios["step_times_tunix"] = figures["tunix"]["step_seconds"] / ours["step_seconds"]
    record("ratios", ratios)


if __name__ == "__main__":
    main()
