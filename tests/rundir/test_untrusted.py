"""A run directory from someone else runs no code, and none of its names leads out of it."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import slicerl
from slicerl.driver.stored_experiment import of_run
from slicerl.rundir.history import History
from tests.runs import command

STORED = Path(__file__).parents[1] / "stored/release-0.1.0"
START = "incarnations/000002/start.json"
MARKER = "checkpoints/step-00000003-000002/checkpoint.json"


@pytest.fixture
def given(tmp_path, monkeypatch):
    shutil.copytree(STORED / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def store_settings(run_dir, values):
    config = json.loads((run_dir / START).read_text())["config"]
    for name, value in values.items():
        section, key = name.split(".")
        config[section][key] = value
    edit(run_dir / START, config=config)


@pytest.mark.parametrize("name", ["../outside.txt", "/outside.txt", "a/../../b", "a::file://b", 1])
@pytest.mark.parametrize(("record", "key"), [("run.json", "base_files"), (MARKER, "files")])
def test_a_name_that_leads_out_of_its_folder_is_refused(given, record, key, name, capsys):
    (given / "outside.txt").write_text("theirs")
    Path("outside.txt").write_text("mine")
    edit(given / record, **{key: [*json.loads((given / record).read_text())[key], name]})
    assert "no name within its folder" in command(capsys, "export", given, "out", status=2)
    assert Path("outside.txt").read_text() == "mine" and not Path("out").exists()


@pytest.mark.parametrize("name", ["base/tokenizer.json", "base", MARKER, START, "run.json"])
def test_a_link_that_leads_out_is_refused(given, name):
    (given / name).rename("outside")
    (given / name).symlink_to(Path("outside").resolve())
    with pytest.raises(slicerl.InputError, match="no plain file or folder of its run"):
        slicerl.open_run(given)


def test_a_link_to_the_run_and_a_users_own_links_in_it_are_allowed(given):
    (given / "data").symlink_to(given.parent)
    Path("latest").symlink_to(given)
    (given / "checkpoints").symlink_to((given / "checkpoints").rename("large-disk").resolve())
    assert slicerl.open_run("latest").checkpoints() == [3]
    os.mkfifo(given / "base/vocab.txt")
    with pytest.raises(slicerl.InputError, match=r"vocab\.txt is no plain file"):
        slicerl.open_run("latest")


def test_eval_does_not_run_the_file_that_the_run_names(given, capsys):
    (given / "grader.py").write_text("open('ran', 'w')\ndef grade(response, answer): return 1")
    store_settings(given, {"env.grader": "run/grader.py:grade"})
    assert "--env.grader run/grader.py:grade" in command(capsys, "eval", given, status=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "values",
    [
        {"env.grader": "os:system"},
        {"env.grader": "0.5*regex:a + 0.5*grader.py:grade"},
        {"model.trust_remote_code": True},
        {"env.task": "package", "env.task_args": {"id": "other"}, "env.type": "verifiers"},
        {"env.task": "chain_sum", "env.type": "reasoning_gym"},
        {"env.eval": {"a": ["eval.jsonl", "http://127.0.0.1:1/eval.jsonl"]}},
        {"env.eval": "simplecache::gs://bucket/eval.jsonl"},
        {"env.eval": ".config/credentials.json"},
        {"env.eval": "?config/*.json"},
        {"model.template_args": {"api_key": "[redacted]"}},
        {"env.system_prompt": "That release cut http://a.b/search"},
    ],
)
def test_eval_names_the_flags_for_what_it_does_not_take_from_the_run(given, values):
    Path(".config").mkdir()
    Path(".config/credentials.json").write_text("{}")
    store_settings(given, values)
    with pytest.raises(slicerl.InputError) as refused:
        of_run(str(given), {})
    flags = {name: value for name, value in values.items() if name != "env.type"}
    assert set(shlex.split(refused.value.remedy.partition(": ")[2])[::2]) == {
        f"--{name}" for name in flags
    }
    assert of_run(str(given), flags).values.items() >= values.items()


def test_eval_needs_no_flag_for_built_in_graders_and_plain_data(given):
    values = {"env.grader": "0.9*math_answer + 0.1*regex:a.py:b", "env.eval": ["a.csv", "hub:a/b"]}
    Path("private.txt").write_text("Not the template.")
    store_settings(given, values | {"model.chat_template": "private.txt"})
    found = of_run(str(given), {}).values
    assert found.items() >= values.items() and "model.chat_template" not in found


def test_an_initial_model_is_not_fetched_from_an_address_that_the_run_names(given):
    edit(given / "run.json", model_name="http://127.0.0.1:1/model")
    with pytest.raises(slicerl.InputError, match="not read on the word of a run directory"):
        History.open(str(given)).initial_model_name()
