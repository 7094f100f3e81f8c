"""Programs written against a release keep working, and so do its runs. See stored/README.md."""

import contextlib
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
import pytest
from safetensors.numpy import load_file

import slicerl
from slicerl.cli import commands
from slicerl.config import settings
from slicerl.envs import graders
from slicerl.rundir.history import History
from slicerl.rundir.records import FORMAT
from tests import runs, tiny
from tests.runs import command

STORED = Path(__file__).parent / "stored"
SMALL = {
    "model.name": "model",
    "sampling.max_prompt_tokens": 32,
    "sampling.max_new_tokens": 8,
    "learner.learning_rate": 0.01,
    "learner.microbatch_tokens": 128,
    "env.grader_processes": 0,
    "keep_checkpoints": 1,
    "cluster.mode": "debug",
}
DATA = {"env.train": "train.jsonl", "env.eval": "eval.jsonl", "env.grader": "regex:[a-e]$"}
LESSONS = {
    "end": slicerl.Dataset(train="train.jsonl", grader="regex:[a-e]$"),
    "start": slicerl.Dataset(train="eval.jsonl", grader="regex:^[a-z]"),
}


def train(run_dir, changes):
    if run_dir == "run":
        return runs.train(SMALL | DATA | {"run_dir": run_dir} | changes)
    lessons = {name: slicerl.Lesson(env) for name, env in LESSONS.items()}
    given = SMALL | {"run_dir": run_dir, "learner.lora_rank": 2}
    return runs.train(given | changes, slicerl.Mixture(lessons, adaptive=True))


def python_surface():
    named = {f"slicerl.{name}": getattr(slicerl, name) for name in slicerl.__all__}
    for name in ("math_answer", "exact_match", "regex", "weighted_sum"):
        named[f"graders.{name}"] = getattr(graders, name)
    for protocol in (slicerl.Policy, slicerl.Environment):
        for name, member in vars(protocol).items():
            if not name.startswith("_"):
                named[f"{protocol.__name__}.{name}"] = member
    for name, value in named.items():
        yield name
        if callable(value) and not name.endswith(("Config", "Error", "Policy", "Environment")):
            yield from arguments(name, value)


def arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        at = "" if argument.kind is argument.KEYWORD_ONLY else f" at {place}"
        yield f"{name}({argument.name}{at})"
        if isinstance(argument.default, str | int | float | tuple | None):
            yield f"{name}({argument.name}) defaults to {json.dumps(argument.default)}"


def command_surface():
    for name, setting in settings.SETTINGS.items():
        yield f"--{name} defaults to {json.dumps(setting.default)}"
        yield from (f"--{name} {choice}" for choice in setting.choices)
    for name, own in commands.slicerl.commands.items():
        yield f"slicerl {name} --help"
        if isinstance(own, commands.SettingsCommand):
            yield f"slicerl {name} experiment"
        for parameter in own.params:
            line = f"slicerl {name} {parameter.opts[-1]}"
            yield line
            if isinstance(parameter.type, click.Choice):
                yield from (f"{line} {choice}" for choice in parameter.type.choices)


def test_the_public_surface_is_what_was_promised():
    surface = {*python_surface(), *command_surface()}
    released = set((STORED / "public.txt").read_text().splitlines())
    assert released - surface == set()
    assert surface - released == set((STORED / "added.txt").read_text().splitlines())


def exported_weights(run_dir, state):
    """What an export must hold, from the checkpoint's own file."""
    if run_dir == "run":
        return {name: value for name, value in state.items() if not name.startswith("optimizer/")}
    weights = load_file("model/model.safetensors")
    for name in weights:
        down, up = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
        if down in state:
            weights[name] = weights[name] + 2 * state[up] @ state[down]
    return weights


@pytest.mark.parametrize("format_version", range(1, FORMAT + 1))
@pytest.mark.parametrize("run_dir", ["run", "lora-run"])
def test_a_stored_run_reports_exports_and_resumes(
    format_version, run_dir, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{format_version}", tmp_path / "stored"))
    rows = map(json.loads, command(capsys, "metrics", run_dir).splitlines())
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert len(command(capsys, "rollouts", run_dir, "--json").splitlines()) == 3 * 32
    assert "3 of 3" in Path(command(capsys, "report", run_dir).strip()).read_text()

    (file,) = Path(run_dir).glob("checkpoints/*/*.safetensors")
    state = {key.partition("@")[0]: value for key, value in load_file(file).items()}
    command(capsys, "export", run_dir, "exported")
    exported = load_file("exported/model.safetensors")
    np.testing.assert_equal(exported, exported_weights(run_dir, state))

    # With a learning rate of 0, the weights that are saved next show which were loaded.
    before = History.open(run_dir).steps()
    resumed = train(run_dir, {"steps": 5, "learner.learning_rate": 0})
    steps = resumed.steps()
    assert (steps[:3], len(steps)) == (before, 5)
    assert [start["step"] for start in resumed.starts.values()] == [0, 2, 3]
    after = runs.final_state(run_dir)
    assert after.keys() == state.keys()
    for name, value in state.items():
        if not name.startswith("optimizer/"):
            assert after[name] == value.tobytes()
    (count, *_) = (name for name in state if name.endswith("count"))
    assert np.frombuffer(after[count], np.int32) == sum(step["updated"] for step in steps)


def store_this_format():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runs.values(tiny.make_model("model"), Path(scratch))
        for run_dir in ("run", "lora-run"):
            for steps in (2, 3):
                train(run_dir, {"steps": steps})
            Path(run_dir, "report.html").unlink()
            for path in Path(run_dir).rglob("*.json"):
                forget_the_machine(path)
        shutil.copytree(scratch, STORED / f"format-{FORMAT}")


def forget_the_machine(path):
    text = path.read_text().replace(f"{Path.cwd()}/", "")
    record = json.loads(text)
    if "pids" in record:
        text = json.dumps(record | {"host": "host", "pids": "host"})
    path.write_text(text)


if __name__ == "__main__":
    store_this_format()
