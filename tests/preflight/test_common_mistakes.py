"""What people who know other trainers write at first, and what `check` tells them."""

import pytest

from slicerl.driver.experiment import load
from slicerl.preflight.check import check

ROWS = """
import slicerl

rows = [{"question": f"row {n}", "answer": n, "persona": "be brief"} for n in range(99)]
"""
JUDGE = """
import threading

client = threading.Lock()


def grade(response, answer):
    with client:
        return 1
"""


@pytest.fixture
def checked(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def checked(script, flags=None):
        (tmp_path / "script.py").write_text(ROWS + script)
        given = {"model.name": model, "sampling.max_prompt_tokens": 64, "env.grader_processes": 0}
        experiment = load("script.py", given | (flags or {}))
        return check(experiment.values, experiment.env)

    return checked


@pytest.mark.parametrize("kind", ["Dataset", "EnvConfig"])
def test_rows_in_the_config_get_the_right_call_and_are_not_printed(checked, kind):
    (error,) = checked(f"config = slicerl.Config(env=slicerl.{kind}(train=rows))").errors
    assert "slicerl.train(config, env)" in error.remedy and "row 1" not in str(error)


def test_a_client_in_a_global_is_named_and_works_from_a_file(checked, tmp_path):
    task = "config = slicerl.Config()\nenv = slicerl.Dataset(train=rows, grader={})"
    (error,) = checked(JUDGE + task.format("grade")).errors
    assert "the global `client` that grade uses" in error.cause
    assert 'grader="judge.py:grade"' in error.remedy
    (tmp_path / "judge.py").write_text(JUDGE)
    assert checked(task.format('"judge.py:grade"')).errors == []


def test_an_unread_template_argument_and_a_field_in_the_system_prompt_are_named(checked):
    script = "config = {}\nenv = slicerl.Dataset(train=rows, system_prompt='{persona}')"
    first, second = checked(script, {"model.template_args": {"bos_tokn": 1}}).warnings
    assert "{persona}" in first
    assert "bos_tokn, which the chat template never reads. Did you mean bos_token?" in second
