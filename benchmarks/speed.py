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
from dataclasses import dataclass
from pathlib import Path

from workloads import MODEL, WORKLOADS, Workload

from slicerl.config import ModelConfig
from slicerl.devices.backend import configure_jax
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.weights.source import read_architecture

HERE = Path(__file__).resolve().parent

type Figures = dict[str, float]


@dataclass(frozen=True)
class Run:
    warm_steps: list[Record]
    """All but the first, which compiles."""
    prompt_tokens: int
    peak_gib: float
    seconds_to_first_batch: float


def train(checkout: Path, workload: Workload, gsm8k: Path, mode: str, steps: int) -> Run:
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
            [sys.executable, "-m", "slicerl", "train", *flags],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": str(checkout / "src")},
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The run failed.")
        history = History.open(f"{scratch}/run")
        first, *warm = history.steps()
        prompts = {row["index"]: row["sampled"].index(True) for row in history.rollouts(0)}
    return Run(
        warm_steps=warm,
        prompt_tokens=sum(prompts.values()),
        peak_gib=usage.ru_maxrss / 2**20,
        seconds_to_first_batch=first["time"] - first["train_seconds"] - began,
    )


def summary(runs: list[Run], workload: Workload) -> Figures:
    def typical(name: str) -> float:
        return statistics.median(row[name] for run in runs for row in run.warm_steps)

    # Two operations for each weight, once forwards and twice backwards. Attention is not counted.
    model = read_architecture(ModelConfig(name=MODEL))
    head = model.vocab_size * model.hidden
    trained = typical("trained_tokens")
    useful = 6 * ((runs[0].prompt_tokens + trained) * (model.parameters - head) + trained * head)
    sampling = typical("learner_wait_seconds")
    return {
        "step_seconds": typical("step_seconds"),
        "tokens_per_second": workload.sampled_tokens / sampling,
        "learner_seconds": typical("train_seconds"),
        "learner_gflops": useful / typical("train_seconds") / 1e9,
        # Of the last run, for which the others have filled the compile cache.
        "peak_gib": runs[-1].peak_gib,
        "start_seconds": runs[-1].seconds_to_first_batch - sampling,
    }


def matrix_gflops(side: int = 2048) -> float:
    jax = configure_jax("cpu")
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    product = jax.jit(jax.numpy.matmul)
    seconds = min(
        timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=10)
    )
    return 2 * side**3 / seconds / 1e9


def peer(python: str, script: str, *words: object) -> Figures:
    result = subprocess.run(
        [python, HERE / script, *map(str, words)], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def record(name: str, figures: Figures) -> Figures:
    print(json.dumps({name: figures}), flush=True)
    return figures


def time_slicerl(given: argparse.Namespace) -> dict[str, Figures]:
    """Returns the figures of each mode and the baseline. They take turns, since machines drift."""
    workload = WORKLOADS[given.workload]
    entrants = {mode: (HERE.parent, mode) for mode in given.modes}
    if given.baseline:
        entrants["baseline"] = given.baseline, given.modes[-1]
    runs: dict[str, list[Run]] = {name: [] for name in entrants}
    for _ in range(given.rounds):
        for name, (checkout, mode) in entrants.items():
            runs[name].append(train(checkout, workload, given.gsm8k, mode, given.repeats + 1))
    return {name: record(name, summary(runs[name], workload)) for name in runs}


def compare(given: argparse.Namespace, figures: dict[str, Figures]) -> Figures:
    """Times the machine and the peers, and gives the last mode's ratios to everything."""
    ours = figures[given.modes[-1]]
    machine = record("machine", {"matrix_gflops": matrix_gflops()})
    ratios = {"learner_of_matrix_rate": ours["learner_gflops"] / machine["matrix_gflops"]}

    def add_trainer(name: str, theirs: Figures) -> None:
        ratios[f"step_times_{name}"] = theirs["step_seconds"] / ours["step_seconds"]
        ratios[f"memory_of_{name}"] = ours["peak_gib"] / theirs["peak_gib"]

    def add_sampler(name: str, tokens_per_second: float) -> None:
        ratios[f"sampling_times_{name}"] = ours["tokens_per_second"] / tokens_per_second

    if {"local", "debug"} <= figures.keys():
        ratios["local_over_debug"] = (
            figures["local"]["step_seconds"] / figures["debug"]["step_seconds"]
        )
    if given.baseline:
        add_trainer("baseline", figures["baseline"])
        add_sampler("baseline", figures["baseline"]["tokens_per_second"])
    task = given.workload, given.gsm8k
    if given.llama_cpp:
        speeds = peer(given.peers, "peer_llama_cpp.py", given.llama_cpp, *task)
        for name, speed in record("llama_cpp", speeds).items():
            add_sampler(f"llama_cpp_{name}", speed)
    if given.peers:
        generate = peer(given.peers, "peers.py", "generate", *task, given.repeats)
        add_sampler("generate", record("generate", generate)["tokens_per_second"])
        grpo = peer(given.peers, "peers.py", "grpo", *task, given.repeats)
        add_trainer("trl", record("grpo", grpo))
    if given.tunix:
        tunix = peer(given.tunix, "peer_tunix.py", *task, given.repeats)
        add_trainer("tunix", record("tunix", tunix))
    return ratios


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--baseline", type=Path, help="another checkout of slicerl")
    parser.add_argument("--peers", help="a Python that has torch's CPU build, trl and gguf")
    parser.add_argument(
        "--llama-cpp", type=Path, help="a folder with llama-batched-bench and llama-quantize"
    )
    parser.add_argument("--tunix", help="a Python that has google-tunix and jax")
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    # In this order, the debug run finds the compile cache warm.
    parser.add_argument(
        "--modes", nargs="+", choices=("local", "debug"), default=["local", "debug"]
    )
    parser.add_argument("--repeats", type=int, default=3, help="steps that are timed in a run")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each mode and checkout")
    given = parser.parse_args()
    if given.baseline and not (given.baseline / "src" / "slicerl").is_dir():
        parser.error(f"--baseline: {given.baseline} has no src/slicerl.")
    if given.llama_cpp and not given.peers:
        parser.error("--llama-cpp needs --peers, whose Python converts the model.")
    return given


if __name__ == "__main__":
    chosen = arguments()
    record("ratios", compare(chosen, time_slicerl(chosen)))
