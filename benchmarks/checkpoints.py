"""Times saving and restoring a learner's state in a slow bucket, and a run's waits for saves.

    uv run benchmarks/checkpoints.py

The bucket is a loopback S3 server in a process of its own. See `slow_bucket.py`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import slow_bucket
import xxhash
from harness import checked_job
from workloads import MODEL

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.devices.backend import configure_jax, keep_freed_memory

EXAMPLE = Path(__file__).resolve().parents[1] / "experiments/arithmetic.py"


class Timings:
    """The seconds that each phase took in each round, and what it asked of the bucket."""

    def __init__(self, bucket: slow_bucket.SlowBucket) -> None:
        self._bucket = bucket
        self._samples: dict[str, list[dict[str, float]]] = defaultdict(list)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before = self._bucket.counts()
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._samples[name].append({"seconds": seconds} | (self._bucket.counts() - before))

    def medians(self) -> dict[str, dict[str, float]]:
        """Returns the medians over all rounds but the first, which also allocates memory."""
        return {
            phase: {key: round(statistics.median(one[key] for one in later), 2) for key in later[0]}
            for phase, (_, *later) in self._samples.items()
        }


def time_phases(model: str, bucket: slow_bucket.SlowBucket, rounds: int) -> Timings:
    keep_freed_memory()
    devices = configure_jax("cpu").devices()
    from slicerl.learner.engine import LearnerEngine

    engine = LearnerEngine(checked_job({"model.name": model}), devices, None)
    engine.restore(None)

    def copy_of_state() -> list[np.ndarray]:
        state = engine._trained | engine._optimizer_state
        return [np.array(state[name]) for name in sorted(state)]

    expected = [xxhash.xxh3_64_digest(array.tobytes()) for array in copy_of_state()]
    folder = f"{bucket.url}/checkpoint"
    timings = Timings(bucket)
    for _ in range(1 + rounds):
        with timings.phase("copy"):
            copy_of_state()
        with timings.phase("save"):
            engine.set_aside()
            checkpoint = store.Checkpoint(folder, 1, tuple(engine.save(folder)), {})
        with timings.phase("read_back"):
            assert store.read_back(checkpoint)
        with timings.phase("restore"):
            engine.restore(checkpoint)
        assert [xxhash.xxh3_64_digest(array.tobytes()) for array in copy_of_state()] == expected
        storage.remove(folder)
    return timings


def waits_of_a_run(model: str, run_dir: str) -> list[dict[str, float]]:
    """Returns the times of four steps of the first example, with a save after every second."""
    settings = [f"--run_dir={run_dir}", f"--model.name={model}", "--cluster.mode=debug"]
    settings += ["--steps=4", "--checkpoint_every=2", "--eval.problems=0"]

    def slicerl(*words: str) -> str:
        return subprocess.check_output([sys.executable, "-m", "slicerl", *words], text=True)

    slicerl("train", str(EXAMPLE), *settings)
    steps = map(json.loads, slicerl("metrics", run_dir).splitlines())
    shown = ("checkpoint_wait_seconds", "train_seconds", "step_seconds")
    return [{name: round(step[name], 3) for name in shown} for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with slow_bucket.serving() as bucket:
        # The user's own credentials must not reach the loopback server.
        for name in [name for name in os.environ if "AWS_" in name]:
            del os.environ[name]
        os.environ.update(bucket.environment)
        print(json.dumps(time_phases(given.model, bucket, given.rounds).medians()), flush=True)
        print(json.dumps({"whole_run": waits_of_a_run(given.model, f"{bucket.url}/run")}))


if __name__ == "__main__":
    main()
