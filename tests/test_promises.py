"""Programs written against a release keep working, and so do its runs. See stored/README.md."""

import inspect
import json
import re
import shutil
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
from tests import runs
from tests.runs import command
from tests.stored.experiments import SAMPLING, STORED, SUPERVISED, train

RELEASES = ["format-1", "release-0.1.0"]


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


def enter_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / "stored"))


def resume(run_dir, changes, capsys):
    """Returns the run's history, and the names of all that the resume says has changed."""
    capsys.readouterr()
    train(run_dir, changes)
    output = "".join(capsys.readouterr())
    assert "grader changed" not in output
    changed = re.findall(r"Since the last start: (.+?) (?:was|has)", output)
    return History.open(run_dir), changed


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("run_dir", SAMPLING)
def test_a_stored_run_reports_exports_and_resumes(release, run_dir, tmp_path, monkeypatch, capsys):
    enter_copy(release, tmp_path, monkeypatch)
    rows = map(json.loads, command(capsys, "metrics", run_dir).splitlines())
    assert [row["step"] for row in rows] == [0, 1, 2]
    assert len(command(capsys, "rollouts", run_dir, "--json").splitlines()) == 3 * 32
    assert "3 of 3" in Path(command(capsys, "report", run_dir).strip()).read_text()

    (file,) = Path(run_dir).glob("checkpoints/*/*.safetensors")
    state = {key.partition("@")[0]: value for key, value in load_file(file).items()}
    command(capsys, "export", run_dir, "exported")
    exported = load_file("exported/model.safetensors")
    np.testing.assert_equal(exported, exported_weights(run_dir, state))

    # A finished run refuses any setting or grader that differs from the stored one.
    before = History.open(run_dir).steps()
    assert resume(run_dir, {"steps": 3}, capsys)[0].steps() == before

    # With a learning rate of 0, the weights that are saved next show which were loaded.
    resumed, changed = resume(run_dir, {"steps": 5, "learner.learning_rate": 0}, capsys)
    if (release, run_dir) == ("format-1", "run"):
        changed.remove("env.grader_processes")  # This one run was stored with the default.
    assert sorted(changed) == ["learner.learning_rate", "steps"]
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


@pytest.mark.parametrize("run_dir", SUPERVISED)
def test_a_stored_run_takes_the_step_that_its_release_took(run_dir, tmp_path, monkeypatch, capsys):
    """The step moves weights by about 0.01, and depends on all of the optimiser's state."""
    enter_copy("release-0.1.0", tmp_path, monkeypatch)
    shutil.rmtree("run")  # derived-run has a copy of the weights that it took from there.
    assert "3 of 3" in Path(command(capsys, "report", run_dir).strip()).read_text()

    _, changed = resume(run_dir, {"steps": 4}, capsys)
    assert changed == ["steps"]
    command(capsys, "export", run_dir, "exported")
    exported = load_file("exported/model.safetensors")
    expected = load_file(f"after-4-steps/{run_dir}.safetensors")
    assert exported.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(exported[name], weight, atol=2e-5, rtol=0, err_msg=name)
