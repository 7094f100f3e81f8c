"""Whole runs whose scores would mislead: few grades, no known top, a baseline that is cut off."""

import asyncio
import json
import signal

import pytest

import slicerl
from slicerl.checkpoints import store
from slicerl.learner.evaluations import Evaluations
from slicerl.rundir.history import History
from tests import runs
from tests.letters import share_of_a

pytestmark = pytest.mark.slow


def failing_on_held_out(response, answer):
    if answer > 10:
        raise ValueError("no such answer")
    return 1.0 if answer == 10 else share_of_a(response, answer)


def test_a_mostly_ungraded_evaluation_alarms_and_a_resume_repeats_it(model, tmp_path):
    given = runs.values(model, tmp_path, steps=1, keep_best="eval_reward")
    with pytest.raises(slicerl.AlarmError, match=r"3 of its 4 gradings failed.*no such answer"):
        runs.train(given | {"env.grader": f"{__file__}:failing_on_held_out"})
    assert store.best(History.open(given["run_dir"])) is None
    evaluations = runs.train(given).evaluations()
    assert [(one["version"], one["scores"]["ungraded"]) for one in evaluations] == [(0, 0), (1, 0)]


def test_a_wrong_reply_in_the_right_format_is_not_solved(model, tmp_path):
    def accuracy(completions):
        return [0] * len(completions)

    def tidy(completions, trainer_state):
        assert trainer_state.epoch == trainer_state.global_step * 4 / 8
        return [1] * len(completions)

    rows = [{"prompt": row["question"]} for row in runs.QUESTIONS]
    env = slicerl.Dataset(train=rows[:8], eval=rows[8:10], reward_funcs=[accuracy, tidy])
    history = runs.train(runs.values(model, tmp_path, steps=2, learner__algorithm="scalerl"), env)
    assert [(step["reward"], step["solved_problems"]) for step in history.steps()] == [(1, 0)] * 2
    scores = history.evaluations()[-1]["scores"]
    assert scores["reward"] == 1 and "pass@1" not in scores


@pytest.mark.parametrize("rank", [0, 2])
def test_a_baseline_that_a_stop_cuts_off_is_scored_on_the_resume(
    model, tmp_path, monkeypatch, rank
):
    async def stopped_after_a_step(self, *arguments):
        while not self._training.unsaved.is_set():
            await asyncio.sleep(0.01)
        self._training.stop.set()
        await asyncio.Future()

    given = runs.values(model, tmp_path, steps=4, replay__max_lag=2, learner__lora_rank=rank)
    with monkeypatch.context() as patch, pytest.raises(slicerl.RunError, match="Stopped"):
        patch.setattr(Evaluations, "_evaluate", stopped_after_a_step)
        runs.train(given)
    saved = store.newest(History.open(given["run_dir"])).step
    weights = runs.final_state(given["run_dir"])
    assert saved > 0

    # With a learning rate of 0, the weights that are saved next show which were trained on.
    before, after = runs.train(given | {"learner.learning_rate": 0}).evaluations()
    untrained, _ = runs.train(
        given | {"run_dir": str(tmp_path / "other"), "steps": 1}
    ).evaluations()
    assert (before["version"], after["version"]) == (0, 4)
    assert before["examples"] == untrained["examples"]
    for name, value in runs.final_state(given["run_dir"]).items():
        assert name.startswith("optimizer/") or value == weights[name]


def test_a_sigterm_during_the_first_evaluation_loses_no_baseline(model, tmp_path):
    began = tmp_path / "began"
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def grade(response, answer):\n"
        f"    began = pathlib.Path({str(began)!r})\n"
        "    if not began.exists() and (began.parent / 'run/run.json').exists():\n"
        "        began.touch()\n"
        "        time.sleep(4)\n"
        "    return len(response)\n"
    )
    given = runs.values(model, tmp_path, steps=2, replay__max_lag=2)
    given["env.grader"] = f"{tmp_path}/slow.py:grade"
    process = runs.start("train", *runs.flags(given))
    runs.wait_for(began.exists, process)
    process.send_signal(signal.SIGTERM)
    assert "Stopped." in runs.finish(process, status=1)[1]
    assert not History.open(given["run_dir"]).evaluations()
    assert [one["version"] for one in runs.train(given).evaluations()] == [0, 2]


def test_a_later_evaluation_that_a_stop_cuts_off_is_made_up_for(model, tmp_path, monkeypatch):
    evaluate = Evaluations._evaluate

    async def endless(self, tickets, *arguments):
        if tickets[0].step:
            await asyncio.Future()
        await evaluate(self, tickets, *arguments)

    def stop_at_four(self, version):
        if version == 4:
            self._training.stop.set()
        return tickets(self, version)

    tickets = Evaluations.tickets
    given = runs.values(model, tmp_path, steps=7, replay__max_lag=2, eval__every=3)
    with monkeypatch.context() as patch, pytest.raises(slicerl.RunError, match="Stopped"):
        patch.setattr(Evaluations, "_evaluate", endless)
        patch.setattr(Evaluations, "tickets", stop_at_four)
        runs.train(given)
    saved = store.newest(History.open(given["run_dir"])).step
    assert saved in (4, 5)
    assert [one["version"] for one in runs.train(given).evaluations()] == [0, saved, 6, 7]


def declining_on_held_out(response, answer):
    """It grades the check's trial replies, which are the answers."""
    return 1.0 if answer == 10 or response == str(answer) else None


def test_eval_says_that_most_replies_had_no_grade(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, env__grader=f"{__file__}:declining_on_held_out")
    assert "3 of 4 replies" in runs.command(capsys, "eval", *runs.flags(given))
    result = json.loads(runs.command(capsys, "eval", "--json", *runs.flags(given)))
    assert (result["ungraded"], result["graded_problems"], result["problems"]) == (3, 1, 4)
