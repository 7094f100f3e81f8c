"""Times saving and restoring a learner's state in a slow bucket, beside another source tree.

    python benchmarks/checkpoints.py --release ../slicerl-0.1.0

Each tree's own LearnerEngine runs in a process of its own, and each phase is a median of rounds.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from workloads import MODEL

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
        from slicerl import settings
        from slicerl.backend import configure_jax, keep_freed_memory
        from slicerl.job import Job
        from slicerl.model.source import resolve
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


class Phases:
    """Times each phase, and asks the parent what it cost the bucket."""

    def run[T](self, name: str, phase: Callable[..., T], *args: object) -> T:
        self._tell(None)
        began = time.perf_counter()
        began_cpu = time.process_time()
        result = phase(*args)
        seconds = time.perf_counter() - began
        self._tell({"phase": name, "seconds": seconds, "cpu": time.process_time() - began_cpu})
        return result

    def _tell(self, message: object) -> None:
        print(json.dumps(message), flush=True)
        input()


def run_rounds(model: str, bucket_url: str, rounds: int) -> None:
    engine = start_engine(model)
    from slicerl import storage
    from slicerl.rundir import checkpoints

    def inspect(checkpoint: Any) -> None:
        assert checkpoints.find_damage(checkpoint) is None
        assert checkpoints.has_finite_weights(checkpoint)

    phases = Phases()
    before = state_digest(engine)
    storage.write(f"{bucket_url}/run.json", b"{}")  # As in a run, the client has started.
    for step in range(rounds):
        folder = f"{bucket_url}/step-{step}"
        files = phases.run("save", engine.save, folder)
        checkpoint = checkpoints.Checkpoint(folder, step, tuple(files), {})
        if hasattr(checkpoints, "find_damage"):
            phases.run("read_back", inspect, checkpoint)  # The driver, while training goes on.
            phases.run("choose", inspect, checkpoint)  # The driver, before a restore.
        phases.run("restore", engine.restore, checkpoint)
        assert state_digest(engine) == before
        storage.remove(folder)


def measure(tree: Path, model: str, rounds: int) -> Figures:
    import slow_bucket

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with slow_bucket.serving() as bucket:
        words = [sys.executable, __file__, f"--model={model}", f"--rounds={rounds}"]
        variables = {name: value for name, value in os.environ.items() if "AWS_" not in name}
        variables |= bucket.environment | {"PYTHONPATH": str(tree / "src")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*words, f"--in-bucket={bucket.url}"], env=variables, **pipes) as run:
            before = bucket.counts()
            for line in run.stdout:
                now = bucket.counts()
                if message := json.loads(line):
                    phase = message.pop("phase")
                    for name, value in (message | (now - before)).items():
                        samples[phase][name].append(value)
                before = now
                print(file=run.stdin, flush=True)
    if run.returncode:
        sys.exit(f"The run of {tree} failed.")
    figures = {}
    for phase, by_name in samples.items():
        figures[phase] = {name: round(statistics.median(by_name[name]), 2) for name in by_name}
        figures[phase]["slowest"] = round(max(by_name["seconds"]), 2)
    return figures


def times_as_fast(ours: Figures, theirs: Figures) -> dict[str, float]:
    """What the driver reads counts too. The release's read nothing."""

    def ratio(*phases: str) -> float:
        def total(figures: Figures) -> float:
            return sum(figures[phase]["seconds"] for phase in phases if phase in figures)

        return round(total(theirs) / total(ours), 2)

    return {
        "save": ratio("save"),
        "restore": ratio("choose", "restore"),
        "both": ratio("save", "choose", "restore"),
        "both_with_read_back": ratio("save", "read_back", "choose", "restore"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--in-bucket", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.in_bucket:
        return run_rounds(given.model, given.in_bucket, given.rounds)
    ours = measure(THIS_TREE, given.model, given.rounds)
    print(json.dumps({"this_tree": ours}), flush=True)
    if given.release:
        theirs = measure(given.release, given.model, given.rounds)
        print(json.dumps({"release": theirs}))
        print(json.dumps({"times_as_fast": times_as_fast(ours, theirs)}))


if __name__ == "__main__":
    main()
