"""Whole runs that change course with `resume_with_changes`."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import optax
import pytest

import slicerl
from slicerl import Dataset, Lesson, Mixture
from slicerl.checkpoints import resume
from slicerl.monitor.comparison import incomparable
from slicerl.monitor.report.run import ShownRun
from slicerl.preflight.check import check
from slicerl.rundir.history import History
from tests import runs
from tests.letters import share_of_a
from tests.stored import experiments

FLAG = {"resume_with_changes": True}


def rows(numbers, answer=str):
    return [{"question": f"say a {one} times", "answer": answer(one)} for one in numbers]


def write_rows(path, numbers, answer=str):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows(numbers, answer)))


def tickets(history, first=0):
    """The problem of each ticket from step `first` on, by the stored transcripts."""
    found = {(one["step"], one["index"]): one["problem"] for one in history.rollouts()}
    return [problem for (step, _), problem in found.items() if step >= first]


def refusal(given):
    return "\n".join(map(str, check(given).errors))


def test_fine_tuning_takes_more_rows_and_larger_steps(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, learner__algorithm="sft", epochs=0.8, keep_checkpoints=9)
    del given["steps"], given["env.grader"], given["env.eval"]
    given |= {"env.grader_processes": 0, "eval.problems": 0, "checkpoint_every": 1}
    runs.train(given)
    write_rows(given["env.train"], range(20), int)
    changed = given | {"sampling.prompts_per_step": 6, "epochs": 1}
    assert refusal(changed).count("set resume_with_changes: true") == 2
    assert "seed 0" in refusal(changed | FLAG | {"seed": 1})
    assert "another optimiser" in refusal(changed | FLAG | {"learner.optimizer": {"type": "lion"}})
    assert "nothing was trained" in refusal(changed | FLAG | {"epochs": 0.4})
    assert "past that already" in refusal(changed | FLAG | {"epochs": 0.1})

    capsys.readouterr()
    history = runs.train(changed | FLAG)
    log = "".join(capsys.readouterr())
    named = [
        "sampling.prompts_per_step was 4, and is now 6",
        "the training data has changed: it had 10 problems, and now has 20",
    ]
    assert all(f"Since the last start: {change}." in log for change in named)
    assert "pass 1, which has 12 of its 20 problems still to come" in log
    assert len(tickets(history)) == len(set(tickets(history))) == 20
    assert [row["epoch"] for row in history.steps()] == [0.4, 0.8, 0.7, 1]
    state = runs.final_state(given["run_dir"])
    (count,) = (name for name in state if name.endswith("count"))
    assert np.frombuffer(state[count], np.int32) == 4

    shown = ShownRun("run", history)
    (mark,) = shown.as_json()["marks"]
    assert mark["step"] == 2 and all(change in mark["text"] for change in named)
    assert named[1] in Path(given["run_dir"], "report.html").read_text()
    assert "not comparable: the training data changed" in shown.training.label

    # The flag is not needed again, and the old data is now the change.
    assert refusal(changed) == ""
    assert len(runs.train(changed | {"epochs": 1.3}).steps()) == 5
    write_rows(given["env.train"], range(10), int)
    assert "other training data" in refusal(changed | {"epochs": 9})


def mixture(**weights):
    tasks = {
        "a": Dataset(train=rows(range(7)), eval=rows([30, 31]), grader=share_of_a),
        "b": Dataset(train=rows(range(10, 15)), grader=share_of_a),
        "c": Dataset(train=rows(range(20, 26)), grader="regex:a"),
    }
    return Mixture({name: Lesson(tasks[name], weight) for name, weight in weights.items()})


class Crash(BaseException):
    """Ends a run with nothing saved."""


def crash(metrics):
    raise Crash


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 2])
def test_a_crash_just_after_a_change_of_lessons_costs_no_ticket(model, tmp_path, lag):
    given = runs.values(model, tmp_path, steps=8, replay__max_lag=lag, learner__kl_coef=0.1)
    given = {name: given[name] for name in given if name not in ("env.train", "env.eval")}
    del given["env.grader"]
    given |= {"replay.reuse_age": lag, "alarms.no_signal_steps": 0}
    slicerl.train(given, mixture(a=1, b=1), on_step=lambda metrics: metrics["step"] == 1)
    whole = {"run_dir": str(shutil.copytree(given["run_dir"], tmp_path / "whole"))}

    changed = given | {"sampling.prompts_per_step": 3, "sampling.group_size": 4}
    with pytest.raises(Crash):
        slicerl.train(changed | FLAG, mixture(a=2, c=1), on_step=crash)
    history = runs.train(changed, mixture(a=2, c=1))
    assert [start["step"] for start in history.starts.values()] == [0, 2, 2]
    counts = Counter(tickets(history))
    by_lesson = {name: sorted(counts[one] for one in counts if one[0] == name) for name in "abc"}
    assert by_lesson == {"a": [2, 2, 2, 2, 2, 3, 3], "b": [1] * 4, "c": [1] * 6}
    assert history.steps()[2]["kl"] > 1e-4  # The reference is still the first model.
    assert list(map(str, resume.changes_between(history, 1, 2)))[2:] == [
        "the lesson b was dropped",
        "the lesson c was added, with 6 problems and the weight 1",
        "the weight of the lesson a was 1, and is now 2",
    ]
    assert incomparable(history, history.evaluations()[0], history.evaluations()[-1]) is None
    if not lag:
        runs.train(changed | FLAG | whole, mixture(a=2, c=1))
        assert runs.final_state(whole["run_dir"]) == runs.final_state(given["run_dir"])


@pytest.mark.parametrize(
    "release", [pytest.param("format-1", marks=pytest.mark.slow), "release-0.1.0"]
)
def test_a_stored_run_takes_more_rows(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(experiments.STORED / release, tmp_path / "stored"))
    with open("train.jsonl", "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(range(50, 54)))
    changes = {"steps": 5, "sampling.prompts_per_step": 6}
    with pytest.raises(slicerl.InputError, match="resume_with_changes"):
        experiments.train("run", changes)
    experiments.train("run", changes | FLAG | {"steps": 4})
    experiments.train("run", changes)
    history = History.open("run")
    second_pass = tickets(history)[10:]
    assert len(second_pass) == len(set(second_pass)) == 14
    assert "the training data has changed" in ShownRun("run", history).events[1].changes


@pytest.mark.parametrize("run_dir", ["optax-run", "adafactor-run"])
def test_check_refuses_another_optimiser_for_a_stored_run(run_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(experiments.STORED / "release-0.1.0", tmp_path / "stored"))
    given = experiments.COMMON | experiments.SUPERVISED[run_dir] | {"run_dir": run_dir, "steps": 4}
    del given["learner.learning_rate"]
    assert refusal(given) == ""
    for other in (None, optax.sgd(0.1)):
        assert "another optimiser" in refusal(given | FLAG | {"learner.optimizer": other})
