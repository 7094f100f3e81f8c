"""Times saving and restoring a learner's state in a slow bucket, beside another source tree.

    python benchmarks/checkpoints.py --release ../slicerl-0.1.0

Each tree's own LearnerEngine runs in a process of its own, and the two take turns.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from workloads import MODEL

from slicerl import storage
from slicerl.checkpoints import store

if TYPE_CHECKING:
    from slow_bucket import SlowBucket

PHASES = ("copy", "save", "read_back", "choose", "restore")
THIS_TREE = Path(__file__).resolve().parents[1]
type Figures = dict[str, dict[str, float]]


def start_engine(model: str) -> Any:
    """Release 0.1.0 had the same parts under other names."""
    if importlib.util.find_spec("slicerl.weights"):
        from slicerl.config import settings
        from slicerl.devices.backend import configure_jax, keep_freed_memory
        from slicerl.weights.source import resolve
        from slicerl.worker.job import Job
    else:
        from slicerl.backend import configure_jax, keep_freed_memory
        from slicerl.job import Job
        from slicerl.model.source import resolve

        from slicerl import settings
    keep_freed_memory()
    devices = configure_jax("cpu").devices()
    from slicerl.learner.engine import LearnerEngine

    config = settings.build({"model.name": model})
    source = resolve(config.model)
    job = Job(config, source, None, (0,), source.architecture.vocab_size, 1)
    engine = LearnerEngine(job, devices, None)
    engine.restore(None)
    return engine


def state_digest(engine: Any) -> str:
    digest = xxhash.xxh3_64()
    for _, array in sorted((engine._trained | engine._moments).items()):
        digest.update(np.asarray(array).reshape(-1).view(np.uint8))
    return digest.hexdigest()


class Learner:
    """In the tree's own process. It runs the phase that each line of its input names."""

    def __init__(self, model: str, folder: str) -> None:
        self._engine = start_engine(model)
        self._digest = state_digest(self._engine)
        self._folder = folder

    def serve(self) -> None:
        for line in sys.stdin:
            began = time.perf_counter()
            began_cpu = time.process_time()
            getattr(self, line.strip())()
            seconds = time.perf_counter() - began
            cpu_seconds = time.process_time() - began_cpu
            print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds}), flush=True)

    def copy(self) -> None:
        """What one copy of the state to host memory costs. On CPU the engine makes none."""
        state = self._engine._trained | self._engine._moments
        assert [np.array(array) for array in state.values()]

    def save(self) -> None:
        if hasattr(self._engine, "set_aside"):
            self._engine.set_aside()
        files = self._engine.save(self._folder)
        self._checkpoint = store.Checkpoint(self._folder, 1, tuple(files), {})

    def read_back(self) -> None:
        """The driver's work while training goes on. Release 0.1.0 had none."""
        if hasattr(store, "read_back"):
            assert store.read_back(self._checkpoint)

    def choose(self) -> None:
        """The driver makes the same checks at a start, before the hosts restore."""
        self.read_back()

    def restore(self) -> None:
        self._engine.restore(self._checkpoint)

    def finish(self) -> None:
        assert state_digest(self._engine) == self._digest
        storage.remove(self._folder)


def environment_for(root: Path, bucket: "SlowBucket") -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if "AWS_" not in name}
    return variables | bucket.environment | {"PYTHONPATH": str(root / "src")}


class Tree:
    """Drives the `Learner` of one source tree."""

    def __init__(self, root: Path, model: str, bucket: "SlowBucket") -> None:
        self._bucket = bucket
        self.samples: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.process = subprocess.Popen(
            [sys.executable, __file__, f"--model={model}", f"--serve={bucket.url}/checkpoint"],
            env=environment_for(root, bucket),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run_round(self) -> None:
        for phase in PHASES:
            before = self._bucket.counts()
            cost = self._run(phase)
            self.samples[phase].append(cost | (self._bucket.counts() - before))
        self._run("finish")

    def _run(self, phase: str) -> dict[str, float]:
        print(phase, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(f"{phase} failed."))

    def figures(self) -> Figures:
        """Medians, without the first round, in which the process takes its memory."""
        figures = {}
        for phase, (first, *later) in self.samples.items():
            figures[phase] = {"first_seconds": round(first["seconds"], 2)}
            for name in later[0]:
                figures[phase][name] = round(statistics.median(one[name] for one in later), 2)
        return figures


def times_as_fast(ours: Figures, theirs: Figures) -> dict[str, float]:
    """What the driver reads counts too."""

    def ratio(*phases: str) -> float:
        def total(figures: Figures) -> float:
            return sum(figures[phase]["seconds"] for phase in phases)

        return round(total(theirs) / total(ours), 2)

    return {
        "save": ratio("save"),
        "restore": ratio("choose", "restore"),
        "both": ratio("save", "choose", "restore"),
        "both_with_read_back": ratio("save", "read_back", "choose", "restore"),
    }


def report(trees: dict[str, Tree]) -> None:
    figures = {name: tree.figures() for name, tree in trees.items()}
    for name, of_tree in figures.items():
        print(json.dumps({name: of_tree}))
    if "release" in figures:
        print(json.dumps({"times_as_fast": times_as_fast(figures["this"], figures["release"])}))


def waits_of_a_run(model: str, bucket: "SlowBucket") -> list[dict[str, float]]:
    """Four steps of the first example, with a checkpoint after every second."""
    run_dir = f"{bucket.url}/run"
    settings = [f"--run_dir={run_dir}", f"--model.name={model}", "--cluster.mode=debug"]
    settings += ["--steps=4", "--checkpoint_every=2", "--eval.problems=0"]

    def slicerl(*words: str) -> str:
        command = [sys.executable, "-m", "slicerl", *words]
        return subprocess.check_output(command, env=environment_for(THIS_TREE, bucket), text=True)

    slicerl("train", str(THIS_TREE / "experiments/arithmetic.py"), *settings)
    steps = map(json.loads, slicerl("metrics", run_dir).splitlines())
    shown = ("checkpoint_wait_seconds", "train_seconds", "step_seconds")
    return [{name: round(step[name], 3) for name in shown} for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return Learner(given.model, given.serve).serve()
    import slow_bucket  # It needs this tree.

    with slow_bucket.serving() as bucket, contextlib.ExitStack() as running:
        trees = {}
        for name, root in {"this": THIS_TREE, "release": given.release}.items():
            if root:
                trees[name] = Tree(root, given.model, bucket)
                running.enter_context(trees[name].process)
        for _ in range(1 + given.rounds):
            for tree in trees.values():
                tree.run_round()
    report(trees)
    with slow_bucket.serving() as bucket:
        print(json.dumps({"whole_run": waits_of_a_run(given.model, bucket)}))


if __name__ == "__main__":
    main()
