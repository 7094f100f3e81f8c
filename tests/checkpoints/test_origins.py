"""A run that is another's model or teacher is known by its weights, and keeps its format."""

import dataclasses
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import slicerl
from slicerl.checkpoints.export import own_weights
from slicerl.checkpoints.origins import find_model
from slicerl.config import ModelConfig, settings
from slicerl.preflight.check import Findings, check_model
from slicerl.rundir.history import incarnation_folder
from slicerl.rundir.records import write_record
from tests import engines, runs
from tests.checkpoints.handmade import run_with


def source_run(model, folder, change=0.0, **values):
    """Returns a run at step 3. All of them began at the same time, as copies of one run did."""
    weights = load_file(f"{model}/model.safetensors")
    trained = {name: array.astype("float32") + change for name, array in weights.items()}
    run_dir = run_with(model, trained, folder, **values)
    config = settings.as_record(engines.make_job(model, values).config)
    start = {"step": 0, "time": 1.0, "cause": None, "config": config}
    write_record(f"{incarnation_folder(run_dir, 1)}/start.json", start)
    return run_dir


@pytest.fixture
def derived(model, tmp_path):
    """A run directory that has trained from its copy of the run in a/."""
    run_dir = str(tmp_path / "derived")
    source = find_model(ModelConfig(name=source_run(model, tmp_path / "a")), run_dir=run_dir)
    own_weights(dataclasses.replace(engines.make_job(model, {"run_dir": run_dir}), source=source))
    (tmp_path / "derived/checkpoints/step-00000001-000001").mkdir(parents=True)
    return run_dir


def uses_its_copy(derived, name):
    return find_model(ModelConfig(name=str(name)), run_dir=derived).is_copied


def test_the_copy_stands_for_the_same_weights_under_any_name_and_for_no_others(
    model, derived, tmp_path
):
    assert uses_its_copy(derived, tmp_path / "a/run")
    assert not uses_its_copy(derived, source_run(model, tmp_path / "a2", change=1e-6))
    assert uses_its_copy(derived, shutil.move(tmp_path / "a/run", tmp_path / "moved"))
    assert uses_its_copy(derived, tmp_path / "a/run")
    assert not uses_its_copy(derived, shutil.move(tmp_path / "a2/run", tmp_path / "a/run"))


def model_config(name, values=None):
    found = Findings()
    check_model(found, settings.build({"model.name": name, **(values or {})}))
    return found.job.config.model


def test_a_run_is_prompted_as_it_was_trained_unless_the_user_says_otherwise(model, tmp_path):
    raw = source_run(model, tmp_path / "raw", **{"model.chat_template": "none"})
    assert model_config(raw).chat_template == "none"
    assert model_config(raw, {"model.chat_template": None}).chat_template is None
    quiet = source_run(model, tmp_path / "quiet", **{"model.template_args": {"think": False}})
    assert model_config(f"{quiet}@3").template_args == {"think": False}
    assert model_config(quiet, {"model.template_args": {}}).template_args == {}


@pytest.mark.slow
def test_a_resume_names_another_teacher_and_refuses_another_model(model, tmp_path, capsys):
    first, second = (source_run(model, tmp_path / f"a{n}", change=n / 100) for n in (1, 2))
    given = runs.values(first, tmp_path, steps=1, learner__algorithm="distill", teacher__name=first)
    slicerl.train(given)
    with pytest.raises(slicerl.InputError, match="another model"):
        slicerl.train(given | {"model.name": second, "steps": 2})
    with pytest.raises(slicerl.InputError, match=r"teacher\.name was"):
        slicerl.train(given | {"teacher.name": second})
    moved = str(shutil.copytree(first, tmp_path / "moved"))
    slicerl.train(given | {"model.name": moved, "teacher.name": moved})

    slicerl.train(given | {"teacher.name": second, "steps": 2})
    folder = slicerl.open_run(second).export(tmp_path / "teacher")
    copy = tmp_path / "run/origins/teacher/model.safetensors"
    assert copy.read_bytes() == (tmp_path / "teacher/model.safetensors").read_bytes()

    given |= {"teacher.name": folder, "steps": 2}
    slicerl.train(given)
    weights = load_file(copy)
    save_file({name: array * 2 for name, array in weights.items()}, f"{folder}/model.safetensors")
    with pytest.raises(slicerl.InputError, match=r"teacher\.name was"):
        slicerl.train(given)
    slicerl.train(given | {"steps": 3})
    save_file(weights, f"{folder}/model.safetensors")
    capsys.readouterr()
    slicerl.train(given | {"steps": 4})
    assert "the teacher has changed" in "".join(capsys.readouterr())
