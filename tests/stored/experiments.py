"""The experiments whose runs are stored here, written against the public API alone.

`python tests/stored/experiments.py FOLDER` stores them as the installed slicerl makes them.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import optax

import slicerl

STORED = Path(__file__).parent
COMMON = {
    "model.name": "model",
    "sampling.max_prompt_tokens": 32,
    "sampling.max_new_tokens": 8,
    "learner.learning_rate": 0.01,
    "learner.microbatch_tokens": 128,
    "env.grader_processes": 0,
    "keep_checkpoints": 1,
    "cluster.mode": "debug",
}
GRADED = {"env.train": "train.jsonl", "env.eval": "eval.jsonl", "env.grader": "regex:[a-e]$"}
FINE_TUNING = {"env.train": "worked.jsonl", "learner.algorithm": "sft"}
SAMPLING = {
    "run": GRADED,
    "lora-run": {"learner.lora_rank": 2},
}
# These sample nothing, so that their next step can be held against the one that was stored.
SUPERVISED = {
    "derived-run": FINE_TUNING | {"model.name": "run@3", "learner.freeze": ["*.0.mlp.*"]},
    "optax-run": FINE_TUNING
    | {
        "learner.optimizer": optax.chain(
            optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(0.01, 0.001, 6))
        )
    },
    "adafactor-run": FINE_TUNING
    | {"learner.optimizer": optax.adafactor(0.01, min_dim_size_to_factor=16)},
}


def train(run_dir, changes):
    """Starts or resumes one of the experiments, in the working directory."""
    given = COMMON | (SAMPLING | SUPERVISED)[run_dir] | {"run_dir": run_dir} | changes
    if "learner.optimizer" in given:
        del given["learner.learning_rate"]
    return slicerl.train(given, _mixture() if run_dir == "lora-run" else None)


def _mixture():
    datasets = {
        "end": slicerl.Dataset(train="train.jsonl", grader="regex:[a-e]$"),
        "start": slicerl.Dataset(train="eval.jsonl", grader="regex:^[a-z]"),
    }
    lessons = {name: slicerl.Lesson(dataset) for name, dataset in datasets.items()}
    return slicerl.Mixture(lessons, adaptive=True)


def store(folder):
    folder = Path(folder).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write_inputs()
        for run_dir in SAMPLING | SUPERVISED:
            for steps in (2, 3):
                train(run_dir, {"steps": steps})
        for run_dir in SUPERVISED:
            _store_next_step(run_dir)
        for run_dir in SAMPLING | SUPERVISED:
            Path(run_dir, "report.html").unlink()
            for path in Path(run_dir).rglob("*"):
                if path.suffix == ".json":
                    _forget_the_machine(path)
        shutil.copytree(scratch, folder)


def _write_inputs():
    shutil.copytree(STORED / "format-1/model", "model")
    for name in ("train.jsonl", "eval.jsonl"):
        shutil.copy(STORED / "format-1" / name, name)
    rows = [{"question": f"say a {count} times", "answer": "a" * count} for count in range(1, 7)]
    Path("worked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _store_next_step(run_dir):
    """Keeps the weights that a fourth step gives, and leaves the run after its third."""
    Path("after-4-steps").mkdir(exist_ok=True)
    shutil.copytree(run_dir, "backup")
    train(run_dir, {"steps": 4}).export("exported")
    shutil.move("exported/model.safetensors", f"after-4-steps/{run_dir}.safetensors")
    shutil.rmtree("exported")
    shutil.rmtree(run_dir)
    shutil.move("backup", run_dir)


def _forget_the_machine(path):
    text = path.read_text().replace(f"{Path.cwd()}/", "")
    record = json.loads(text)
    if "pids" in record:
        text = json.dumps(record | {"host": "host", "pids": "host"})
    path.write_text(text)


if __name__ == "__main__":
    store(sys.argv[1])
