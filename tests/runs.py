"""Tiny tasks, and whole runs of them in this process or through the command line."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import slicerl
from slicerl import cli
from slicerl.checkpoints import store, tensors
from slicerl.rundir.history import History
from slicerl.weights import pieces

ROOT = Path(__file__).parents[1]
QUESTIONS = [{"question": f"say a {number} times", "answer": number} for number in range(14)]
GRADER = f"{__file__.replace('runs.py', 'letters.py')}:share_of_a"


def values(model, folder, **changes):
    """A run that rewards the letter a, as flat settings. Two underscores in a name mean a dot."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", QUESTIONS[:10]), ("eval", QUESTIONS[10:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "run_dir": str(folder / "run"),
        "steps": 4,
        "model.name": model,
        "env.train": str(folder / "train.jsonl"),
        "env.eval": str(folder / "eval.jsonl"),
        "env.grader": GRADER,
        "env.grader_processes": 0,
        "sampling.max_prompt_tokens": 32,
        "sampling.max_new_tokens": 8,
        "learner.learning_rate": 0.01,
        "learner.microbatch_tokens": 128,
        "replay.max_lag": 0,
        "cluster.mode": "debug",
    } | {name.replace("__", "."): value for name, value in changes.items()}


def train(given, env=None):
    if env is not None:
        given = {
            name: value
            for name, value in given.items()
            if not name.startswith("env.") or "grader_" in name
        }
    slicerl.train(given, env)
    return History.open(given["run_dir"])


def command(capsys, *words, status=0):
    """Runs the command line in this process, and returns its output or its error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        cli.run([str(word) for word in words])
    out, err = capsys.readouterr()
    assert ended.value.code == status, err
    return out if status == 0 else err


def flags(given):
    words = []
    for name, value in given.items():
        words += [f"--{name}", "null" if value is None else str(value)]
    return words


def start(*words, devices=1, **options):
    """The command line, in a process group of its own, as a terminal would start it."""
    return subprocess.Popen(
        [sys.executable, "-m", "slicerl", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        **options,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def wait_for(condition, process=None, seconds=300, every=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(every)


def steps_logged(run_dir):
    return len(list(Path(run_dir).glob("incarnations/*/steps/*.json")))


def final_state(run_dir):
    """Every tensor of the newest checkpoint, as bytes."""
    checkpoint = store.newest(History.open(run_dir))
    saved = tensors.from_folder(checkpoint.folder, checkpoint.files)
    return {
        name: saved.read(name, pieces.whole(shape)).tobytes()
        for name, shape in saved.shapes().items()
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
