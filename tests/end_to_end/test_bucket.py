"""Whole runs whose storage is a bucket, or fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from slicerl import cli, storage
from tests import s3, tiny

ROWS = "".join(
    json.dumps({"question": f"say {number}", "answer": "1"}) + "\n" for number in range(8)
).encode()


@pytest.fixture
def bucket():
    with s3.serving() as bucket:
        yield bucket


@pytest.fixture
def slicerl(capsys):
    def run(*words, status=0):
        with pytest.raises(SystemExit) as ending:
            cli.run(words)
        output = capsys.readouterr()
        assert ending.value.code == status, output.err
        return output

    return run


def stock(folder, scratch):
    """Puts a model and data into `folder`, and returns the command that trains on them there."""
    for file in Path(tiny.make_model(scratch / "tiny")).iterdir():
        storage.write(f"{folder}/model/{file.name}", file.read_bytes())
    storage.write(f"{folder}/data/train-0.jsonl", ROWS)
    settings = {
        "run_dir": f"{folder}/run",
        "checkpoint_every": 1,
        "keep_checkpoints": 1,
        "model.name": f"{folder}/model",
        "env.train": f"{folder}/data/train-*.jsonl",
        "env.grader": "regex:^[a-z]",
        "env.grader_processes": 0,
        # The sizes and the rate of `runs.values`, whose programs are compiled already.
        "sampling.max_prompt_tokens": 32,
        "sampling.max_new_tokens": 8,
        "learner.learning_rate": 0.01,
        "learner.microbatch_tokens": 128,
        "replay.max_lag": 0,
        "cluster.mode": "debug",
    }
    return ["train", *(f"--{name}={value}" for name, value in settings.items())]


def weights(folder):
    return load(storage.read(f"{folder}/model.safetensors"))


def test_a_run_on_a_bucket_outlives_outages_and_resumes(bucket, slicerl, tmp_path, monkeypatch):
    train, run_dir = stock(bucket.url, tmp_path), f"{bucket.url}/run"

    # The server is away for a moment in the first save, and for good before the second's commit.
    blips = ["drop"]

    def fault(method, path):
        if method == "PUT" and "step-00000001" in path and blips:
            return blips.pop()
        if method == "PUT" and "step-00000002" in path and path.endswith("checkpoint.json"):
            return "drop"
        return None

    bucket.fault = fault
    monkeypatch.setattr(storage.files, "RETRY_SECONDS", 1)
    message = slicerl(*train, "--steps=3", status=1).err.splitlines()[-1]
    assert not blips and message.startswith(
        f"slicerl: Cannot write {run_dir}/checkpoints/step-00000002"
    )

    changes = []
    bucket.fault = lambda method, path: changes.append(method) if "step-00000002" in path else None
    slicerl(*train, "--steps=3")
    assert changes.index("DELETE") < changes.index("PUT"), (
        "the half-written save must make room for the next"
    )
    rows = [json.loads(line) for line in slicerl("metrics", run_dir).out.splitlines()]
    assert [(row["step"], row["incarnation"]) for row in rows] == [(0, 1), (1, 2), (2, 2)]
    assert storage.names(f"{run_dir}/checkpoints") == ["step-00000003-000002"]
    assert len(slicerl("rollouts", run_dir, "--json").out.splitlines()) == 3 * 4 * 8

    slicerl("export", run_dir, f"{bucket.url}/out")
    trained, base = weights(f"{bucket.url}/out"), weights(f"{bucket.url}/model")
    assert 0 < np.abs(trained["lm_head.weight"] - base["lm_head.weight"]).max() < 10 * 0.01


@pytest.mark.slow
def test_a_run_resumed_on_a_bucket_ends_with_the_bits_of_one_on_a_disk(bucket, slicerl, tmp_path):
    for folder, legs in ((bucket.url, (1, 3)), (tmp_path, (3,))):
        for steps in legs:
            slicerl(*stock(folder, tmp_path), f"--steps={steps}")
        slicerl("export", f"{folder}/run", f"{folder}/out")
    assert storage.names(f"{bucket.url}/out") == storage.names(f"{tmp_path}/out")
    np.testing.assert_equal(weights(f"{bucket.url}/out"), weights(f"{tmp_path}/out"))


def test_each_command_names_a_missing_bucket_or_missing_credentials(
    bucket, slicerl, tmp_path, monkeypatch
):
    train, missing = stock(tmp_path, tmp_path), "s3://no-such-bucket/x"
    for setting in ("run_dir", "model.name", "env.train"):
        message = slicerl(*train, f"--{setting}={missing}", status=2).err
        assert "s3://no-such-bucket" in message and message.count("Fix:") == 1
    assert (
        "The bucket s3://no-such-bucket does not exist" in slicerl("metrics", missing, status=2).err
    )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    s3.forget_clients()
    url = f"{bucket.url}/x"
    commands = [
        [*train, f"--{setting}={url}"] for setting in ("run_dir", "model.name", "env.train")
    ]
    for command in [*commands, ["metrics", url], ["export", url, f"{tmp_path}/out"]]:
        message = slicerl(*command, status=2).err
        assert "Unable to locate credentials" in message and "AWS_ACCESS_KEY_ID" in message
        assert message.count("Fix:") == 1


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_one_message_and_the_run_resumes(slicerl, tmp_path):
    train = stock(tmp_path, tmp_path)
    slicerl(*train, "--steps=1")
    (saved,) = (tmp_path / "run/checkpoints").iterdir()
    before = {file.name: file.read_bytes() for file in saved.iterdir()}
    limit = max(map(len, before.values())) // 2

    code = (
        "import resource, slicerl.cli;"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); slicerl.cli.run()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, *train, "--steps=2"],
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(
        f"slicerl: Cannot write {tmp_path}/run/checkpoints/step-00000002"
    )
    assert {file.name: file.read_bytes() for file in saved.iterdir()} == before

    slicerl(*train, "--steps=2")
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-00000002-000003"]
