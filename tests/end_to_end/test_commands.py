"""`eval`, `init`, the trackers, and what a run says."""

import json
import os
import struct
import sys

import numpy as np
import pytest

from slicerl import cli
from slicerl.rundir.history import History
from slicerl.weights import pieces
from tests import engines, oracle, runs, tiny
from tests.runs import command

STARTERS_OWN = ("run_dir", "env.")


def test_eval_repeats_a_runs_own_evaluation_and_its_greedy_replies_are_the_likeliest(
    model, tmp_path, capsys
):
    given = runs.values(model, tmp_path, steps=1, eval__samples=4, env__grader_processes=0)
    before = runs.train(given).evaluations()[0]["scores"]
    flags = runs.flags(given | {"env.train": None, "run_dir": "/no/such/folder"})
    scores = json.loads(command(capsys, "eval", *flags, "--json"))
    assert {name: scores[name] for name in before} == before
    assert "pass@4" in command(capsys, "eval", *flags, "--alarms.top_reward", 1)

    job = engines.make_job(model)
    chat = job.chat()
    weights = engines.read_all(pieces.from_model_files(job.source.tensors()))
    greedy = json.loads(command(capsys, "eval", *flags, "--eval.temperature", 0, "--json"))
    assert len(greedy["examples"]) == 4
    for example in greedy["examples"]:
        asked = chat.encode(example["messages"][:-1])
        said = []
        while len(said) < 8 and not set(said) & set(tiny.STOP_IDS):
            logits = oracle.logits(job, weights, asked + said)[-1]
            said.append(int(np.argmax(logits[: tiny.TOKENS])))
        assert example["messages"][-1]["content"] == chat.decode(said)
    assert "no eval problems" in command(capsys, "eval", *flags, "--env.eval", "null", status=2)


@pytest.mark.slow
def test_eval_on_ray_gives_debug_modes_scores(model, tmp_path, capsys):
    flags = runs.flags(runs.values(model, tmp_path, eval__samples=4))
    on_ray = runs.start("eval", *flags, "--cluster.mode", "local", "--json")
    out, _ = runs.finish(on_ray)
    assert json.loads(out) == json.loads(command(capsys, "eval", *flags, "--json"))


def test_init_writes_an_experiment_that_trains_and_replaces_nothing(model, tmp_path, capsys):
    command(capsys, "init", tmp_path / "mine")
    given = runs.values(model, tmp_path, steps=1, eval__problems=2)
    flags = runs.flags({name: given[name] for name in given if not name.startswith(STARTERS_OWN)})
    assert "Finished 1 step." in command(capsys, "train", tmp_path / "mine/experiment.py", *flags)
    assert (tmp_path / "mine/run/report.html").exists()
    assert "exists already" in command(capsys, "init", tmp_path / "mine", status=2)


def test_trackers_see_one_run_across_restarts(model, tmp_path, monkeypatch):
    from tensorboardX.proto.event_pb2 import Event

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "API_KEY": "s3cret" * 7,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sys, "exit", sys.exit)  # wandb replaces it for good.
    monkeypatch.setenv("HOME", str(tmp_path))
    given = runs.values(model, tmp_path, trackers__wandb_project="sums", trackers__tensorboard=True)
    given["env.grader_processes"] = 0
    runs.train(given | {"steps": 2})
    history = runs.train(given)

    logs = list(tmp_path.glob("run/wandb/offline-run-*/run-*.wandb"))
    assert (len(logs), len({log.name for log in logs})) == (2, 1)
    assert all(b"train/reward" in log.read_bytes() for log in logs)
    assert not any(b"s3cret" in data for data in runs.contents(tmp_path / "run").values())

    rewards = {}
    for path in sorted(tmp_path.glob("run/tensorboard/*")):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                if value.tag == "train/reward":
                    rewards[event.step] = value.simple_value
    assert rewards == pytest.approx({row["step"]: row["reward"] for row in history.steps()})


def test_a_tracker_that_fails_does_not_stop_training(model, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").write_text("a file in the way")
    given = runs.values(model, tmp_path, trackers__tensorboard=True, env__grader_processes=0)
    assert len(runs.train(given).steps()) == 4
    assert "TensorBoard failed, and the run goes on" in capsys.readouterr().err


SHAPED = """
import slicerl

def grade(response, answer):
    print(response, flush=True)
    return slicerl.Score(WEIGHT + 0.1 * ("a" in response), {"right": 1})
"""


def test_a_run_outlives_a_closed_output_and_says_what_its_scores_do_not_show(
    model, tmp_path, capsys
):
    grader = tmp_path / "shaped.py"
    grader.write_text(SHAPED.replace("WEIGHT", "0.8"))
    given = runs.values(model, tmp_path, env__grader=f"{grader}:grade", env__grader_processes=0)
    train = ["train", *runs.flags(given), "--alarms.top_reward", "1", "--steps"]

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        patch.setattr(sys, "stderr", closed)
        with pytest.raises(SystemExit, match="0"):
            cli.run([*train, "1"])
    (step,) = History.open(given["run_dir"]).steps()
    assert step["ungraded"] == 0

    grader.write_text(SHAPED.replace("WEIGHT", "0.5"))
    with pytest.raises(SystemExit, match="0"):
        cli.run([*train, "2"])
    out, err = capsys.readouterr()
    assert "--eval.pass_metric right" in err
    for text in (out, (tmp_path / "run/report.html").read_text()):
        assert "not comparable: the grader changed" in text
