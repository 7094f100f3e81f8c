"""Whole runs of sft."""

import json

import pytest

from slicerl.driver import debug
from slicerl.rundir.history import History
from tests import reference, runs, tiny
from tests.end_to_end.recipes import HELD_OUT, on_conversations
from tests.runs import command


def test_the_loss_is_transformers_and_falls_with_no_sampler_and_through_a_resume(
    model, tmp_path, monkeypatch
):
    monkeypatch.delattr(debug.Process, "sampler")
    whole = on_conversations(model, tmp_path / "whole")
    history = runs.train(whole)
    rows = history.metrics()
    assert rows[0]["loss"] == pytest.approx(float(reference.load("updates")["sft/loss"]), abs=1e-5)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5
    assert rows[-1]["eval_loss"] < rows[0]["eval_loss"]
    learned = sum(sum(sequence["sampled"]) for sequence in history.rollouts(0))
    assert rows[0]["trained_tokens"] == learned and rows[0]["reward"] is None

    parts = on_conversations(model, tmp_path / "parts")
    runs.train(parts | {"steps": 2})
    runs.train(parts)
    assert runs.final_state(parts["run_dir"]) == runs.final_state(whole["run_dir"])


def test_each_named_set_has_its_own_held_out_loss(model, tmp_path, capsys):
    given = on_conversations(model, tmp_path, steps=1, learner__learning_rate=0.0)
    (trained,) = runs.train(given | {"run_dir": str(tmp_path / "first")}).metrics()
    # A run refuses to evaluate its own training rows, so a second one evaluates the first's.
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    (tmp_path / "second.jsonl").write_text(json.dumps({"messages": messages}))
    sets = {"same": given["env.train"], "other": given["env.eval"]}
    given |= {"env.train": str(tmp_path / "second.jsonl"), "env.eval": sets}
    (row,) = runs.train(given).metrics()
    assert row["eval/same/loss"] == pytest.approx(trained["loss"], abs=1e-5)
    assert row["eval_loss"] == pytest.approx((row["eval/same/loss"] + row["eval/other/loss"]) / 2)
    assert row["eval_loss_before"] == row["eval_loss"]
    run_dir = given["run_dir"]
    assert {row["answer"] for row in History.open(run_dir).rollouts(0)} == {None}
    assert "trained with no grader" in command(capsys, "eval", run_dir, status=2)
    for flag in ("--eval", "--regressed"):
        assert "sampled no replies" in command(capsys, "rollouts", run_dir, flag, status=2)


def test_eval_of_the_run_asks_for_the_last_reply_and_does_not_show_it(model, tmp_path, capsys):
    changes = {"env__grader": runs.GRADER, "env__grader_processes": 0, "eval__by_sampling": False}
    changes |= {"sampling__max_prompt_tokens": 32, "sampling__max_new_tokens": 8}
    given = on_conversations(model, tmp_path, steps=1, keep_best="eval_reward", **changes)
    runs.train(given)
    assert "no such metric so far. Did you mean eval_loss?" in capsys.readouterr().err
    words = ["eval", given["run_dir"], "--json", "--env.grader", runs.GRADER]
    (example,) = json.loads(command(capsys, *words))["examples"]
    asked, reply = example["messages"]
    assert asked == HELD_OUT[0] and not reply["content"].startswith(HELD_OUT[1]["content"])


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rank"), [("debug", 4), ("local", 0)])
def test_with_a_grader_it_also_evaluates_by_sampling(model, tmp_path, mode, rank):
    changes = {"learner__algorithm": "sft", "learner__lora_rank": rank, "cluster__mode": mode}
    given = runs.values(model, tmp_path, steps=30, eval__every=15, replay__max_lag=2, **changes)
    rows = [row | {"answer": "aaaaaaa"} for row in runs.QUESTIONS]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows[:10])))
    (tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, rows[10:])))
    runs.finish(runs.start("train", *runs.flags(given)))
    history = History.open(given["run_dir"])
    first, _, last = (record["scores"] for record in history.evaluations())
    assert last["reward"] > first["reward"] + 0.2 and last["loss"] < first["loss"]
    first_row = next(history.rollouts(0))
    assert first_row["tokens"][-8:] == [*tiny.ids("aaaaaaa"), tiny.END]
    assert sum(first_row["sampled"]) == 8
